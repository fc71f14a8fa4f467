"""Noise laws, all centred. `scale` is a number, or a function of the point."""

import abc
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .._core.checks import NON_NEGATIVE, POSITIVE, Domain, Number, parameter
from .._core.function import Function, Signature, wrap
from .._core.numerics import poison
from .._kernels.algebra import Point, Scalar
from .rows import Row

Scale = Number | Callable[[Point], Scalar]


class Noise(eqx.Module):
    """The base class of laws of `y - target(x)`, given `x`. A subclass defines `draw`."""

    @abc.abstractmethod
    def draw(self, row: Row, x: Point) -> Scalar: ...

    @property
    def tail_index(self) -> Number | None:
        """Moments below this order are finite, and no others. None if unknown."""
        return None

    def variance(self, x: Point) -> Scalar:
        """NaN if unknown."""
        return jnp.nan * x[0]


class Scaled(Noise):
    scale: Any

    @abc.abstractmethod
    def standard(self, row: Row) -> Scalar:
        """A draw at scale 1."""

    @property
    def tail_index(self) -> Number:
        return math.inf

    @abc.abstractmethod
    def standard_variance(self) -> Number: ...

    def variance(self, x: Point) -> Scalar:
        return self.scale_at(x) ** 2 * jnp.asarray(self.standard_variance(), x.dtype)

    def scale_at(self, x: Point) -> Scalar:
        if not isinstance(self.scale, Function):
            return self.scale
        scale = self.scale(x)
        return poison(scale, scale >= 0)

    def draw(self, row: Row, x: Point) -> Scalar:
        return self.scale_at(x) * self.standard(row)


def _scale(scale: Scale) -> Any:
    if callable(scale):
        return wrap(scale, Signature("scale", ("point",), "scalar"))
    return parameter("scale", scale, NON_NEGATIVE)


class _ScaleOnly(Scaled):
    def __init__(self, scale: Scale = 1.0) -> None:
        self.scale = _scale(scale)


class Uniform(_ScaleOnly):
    """Bounded noise, which is uniform on `[-scale, scale]`.

    Its variance is `scale**2 / 3`. `scale` is a number, or a JAX function of the point.
    """

    def standard(self, row: Row) -> Scalar:
        return 2 * row.uniform() - 1

    def standard_variance(self) -> Number:
        return 1 / 3


class Gaussian(_ScaleOnly):
    """Normal noise, with mean 0 and standard deviation `scale`.

    `scale` is a number, or a JAX function of the point.
    """

    def standard(self, row: Row) -> Scalar:
        return row.normal()

    def standard_variance(self) -> Number:
        return 1.0


class Laplace(_ScaleOnly):
    """Noise of density `exp(-abs(e) / scale) / (2 * scale)`.

    Its variance is `2 * scale**2`. `scale` is a number, or a JAX function of the point.
    """

    def standard(self, row: Row) -> Scalar:
        return jnp.log(row.child(0).uniform() / row.child(1).uniform())

    def standard_variance(self) -> Number:
        return 2.0


class StudentT(Scaled):
    """Noise that is `scale` times Student's t with `df` degrees of freedom.

    Its variance is `scale**2 * df / (df - 2)`. At `df <= 2` that is infinite, and a sweep reports
    medians. At `df <= 1` it has no mean either. `scale` is a number, or a JAX function of the
    point.
    """

    df: Number

    def __init__(self, df: Number, scale: Scale = 1.0) -> None:
        self.df = parameter("df", df, POSITIVE)
        self.scale = _scale(scale)

    @property
    def tail_index(self) -> Number:
        return self.df

    def standard(self, row: Row) -> Scalar:
        # Bailey's polar form is exact and, unlike `jax.random.t`, has no rejection loop.
        exponential, sine = row.polar()
        return jnp.sqrt(self.df * jnp.expm1(2 * exponential / self.df)) * sine

    def standard_variance(self) -> Number:
        return self.df / jnp.maximum(self.df - 2, 0)


class Pareto(Scaled):
    """Skewed noise, `scale * (p - mean(p))`, where `P(p > t) = t**-shape` for `t >= 1`.

    `shape` must be above 1. At `shape <= 2` the variance is infinite, and a sweep reports medians.
    `scale` is a number, or a JAX function of the point.
    """

    shape: Number

    def __init__(self, shape: Number, scale: Scale = 1.0) -> None:
        has_mean = Domain("above 1 and finite", lambda v: (v > 1) & POSITIVE.contains(v))
        self.shape = parameter("shape", shape, has_mean)
        self.scale = _scale(scale)

    @property
    def tail_index(self) -> Number:
        return self.shape

    def standard(self, row: Row) -> Scalar:
        return jnp.expm1(-jnp.log(row.uniform()) / self.shape) - 1 / (self.shape - 1)

    def standard_variance(self) -> Number:
        return self.shape / ((self.shape - 1) ** 2 * jnp.maximum(self.shape - 2, 0))


class LogNormal(Scaled):
    """Skewed noise, `scale * (exp(sigma * z) - exp(sigma**2 / 2))` for a standard normal `z`.

    All its moments are finite. `scale` is a number, or a JAX function of the point.
    """

    sigma: Number

    def __init__(self, sigma: Number = 1.0, scale: Scale = 1.0) -> None:
        self.sigma = parameter("sigma", sigma, POSITIVE)
        self.scale = _scale(scale)

    def standard(self, row: Row) -> Scalar:
        return jnp.expm1(self.sigma * row.normal()) - jnp.expm1(self.sigma**2 / 2)

    def standard_variance(self) -> Number:
        return jnp.exp(self.sigma**2) * jnp.expm1(self.sigma**2)


class Sampler(Noise):
    """The law of `sampler(key, x)`, a JAX function that draws one number at the point `x`.

    It should have mean zero, which is not checked. A sweep estimates from draws whether its
    variance is finite. The theory does not know that variance, and refuses whatever needs it.
    """

    sampler: Function

    def __init__(self, sampler: Callable[[jax.Array, Point], Scalar]) -> None:
        self.sampler = wrap(sampler, Signature("the noise's sampler", ("key", "point"), "scalar"))

    def draw(self, row: Row, x: Point) -> Scalar:
        return self.sampler(row.key(), x)
