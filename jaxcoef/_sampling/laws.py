"""Marginals that do not drift. Their parameters are numbers, or one number per dimension."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special

from .._core.checks import FINITE, POSITIVE, Box, Domain, Number, count, parameter
from .._core.function import Function, Signature, wrap
from .._kernels.algebra import Point
from .beta import beta_quantile
from .rows import Row

Bounds = tuple[Point, Point]


class Marginal(eqx.Module):
    """The base class of the laws `rho_t` of the points, for `t = 1, 2, ...`.

    A subclass defines `draw` and `settled`, and may define `bounds`.
    """

    dim: int = eqx.field(static=True)

    @abc.abstractmethod
    def draw(self, row: Row) -> Point:
        """A point from `rho_t`, at the row's `t`."""

    @abc.abstractmethod
    def settled(self) -> Law:
        """The limit `rho`, under which errors are measured."""

    def bounds(self) -> Bounds | None:
        """A box that holds every `rho_t`, if one is known."""
        return None

    @property
    def parts(self) -> list[Marginal]:
        """Those among its fields."""
        return [field for field in vars(self).values() if isinstance(field, Marginal)]

    @property
    def is_dependent(self) -> bool:
        """If so, it defines `bridge`, `given` and `independent`, and is never drawn from itself."""
        return False


class Law(Marginal):
    """The base class of marginals that do not drift. A subclass defines `draw`."""

    def settled(self) -> Law:
        return self


class CubeImage(Law):
    """The base class of images of the uniform law on the unit cube. A subclass defines `transform`.

    Quadrature rules can follow such a law, so its errors are integrated more accurately.
    """

    @abc.abstractmethod
    def transform(self, unit: Point) -> Point: ...

    def draw(self, row: Row) -> Point:
        return self.transform(row.uniforms(self.dim))


class _OnBox(CubeImage):
    low: Number
    high: Number

    @abc.abstractmethod
    def fraction(self, unit: Point) -> Point:
        """How far from `low` to `high` the image lies."""

    def transform(self, unit: Point) -> Point:
        return jnp.minimum(self.low + (self.high - self.low) * self.fraction(unit), self.high)

    def bounds(self) -> Bounds:
        return jnp.broadcast_to(self.low, self.dim), jnp.broadcast_to(self.high, self.dim)


def _box(low: Any, high: Any, dim: int, **others: Number) -> tuple[Number, Number, int]:
    low, high = parameter("low", low, max_ndim=1), parameter("high", high, max_ndim=1)
    dim = count("dim", dim)
    for name, value in {"low": low, "high": high, **others}.items():
        dim = matching_dim(name, value, dim if dim > 1 else jnp.size(value))
    parameter("high - low", high - low, POSITIVE, max_ndim=1)
    return low, high, dim


def matching_dim(name: str, value: Number, dim: int) -> int:
    if jnp.size(value) not in (1, dim):
        raise ValueError(f"{name} has {jnp.size(value)} entries, but the dimension is {dim}")
    return dim


class Uniform(_OnBox):
    """The uniform law on the box from `low` to `high`.

    `low` and `high` are numbers, or one for each dimension. If they are lists, `dim` follows from
    them.
    """

    def __init__(self, low: Number = 0.0, high: Number = 1.0, dim: int = 1) -> None:
        self.low, self.high, self.dim = _box(low, high, dim)

    def fraction(self, unit: Point) -> Point:
        return unit


class Beta(_OnBox):
    """Independent coordinates of density proportional to `t**(a - 1) * (1 - t)**(b - 1)`.

    Each `t` in [0, 1] is stretched over the box from `low` to `high`. `a` and `b` are positive, and
    every parameter may have an entry for each dimension. The quantiles are accurate to 1e-6.
    """

    a: Number
    b: Number

    def __init__(
        self, a: Number, b: Number, low: Number = 0.0, high: Number = 1.0, dim: int = 1
    ) -> None:
        self.a = parameter("a", a, POSITIVE, max_ndim=1)
        self.b = parameter("b", b, POSITIVE, max_ndim=1)
        self.low, self.high, self.dim = _box(low, high, dim, a=self.a, b=self.b)

    def fraction(self, unit: Point) -> Point:
        return jnp.vectorize(beta_quantile)(*jnp.broadcast_arrays(self.a, self.b, unit))


class TruncatedNormal(_OnBox):
    """Independent normal coordinates, conditioned to lie in the box from `low` to `high`.

    `mean` and `scale` are those before the conditioning, and every parameter may have an entry for
    each dimension. The box must come within 12 times `scale` of `mean`.
    """

    mean: Number
    scale: Number

    def __init__(
        self, mean: Number, scale: Number, low: Number = 0.0, high: Number = 1.0, dim: int = 1
    ) -> None:
        self.mean = parameter("mean", mean, FINITE, max_ndim=1)
        self.scale = parameter("scale", scale, POSITIVE, max_ndim=1)
        self.low, self.high, self.dim = _box(low, high, dim, mean=self.mean, scale=self.scale)
        # Further out, the box's probability underflows in float32.
        gap = (
            abs(self.mean - (self.low + self.high) / 2) - (self.high - self.low) / 2
        ) / self.scale
        near = Domain("at most 12", lambda v: v <= 12)
        parameter("the distance from mean to the box over scale", gap, near, max_ndim=1)

    def fraction(self, unit: Point) -> Point:
        a, b = (self.low - self.mean) / self.scale, (self.high - self.mean) / self.scale
        # Each form keeps its digits where the others lose theirs: in a tail, or near the mean.
        below = (1 - unit) * special.ndtr(a) + unit * special.ndtr(b)
        above = (1 - unit) * special.ndtr(-a) + unit * special.ndtr(-b)
        centred = (1 - unit) * special.erf(a * 0.5**0.5) + unit * special.erf(b * 0.5**0.5)
        is_central = jnp.abs(centred) < 0.5
        z = jnp.where(
            is_central,
            2**0.5 * special.erfinv(jnp.where(is_central, centred, 0)),
            -jnp.sign(centred) * special.ndtri(jnp.minimum(below, above)),
        )
        return jnp.maximum((z - a) / (b - a), 0)


class Transformed(CubeImage):
    """The law of `function(u)`, where `u` is uniform on the unit cube.

    `function` is a JAX function from a point of shape `(dim,)` to another, such as a quantile
    function. The law may be unbounded. Errors are integrated as accurately as under a built-in law.
    """

    function: Function

    def __init__(self, function: Callable[[Point], Point], dim: int = 1) -> None:
        self.function = wrap(function, Signature("the marginal's function", ("point",), "point"))
        self.dim = count("dim", dim)

    def transform(self, unit: Point) -> Point:
        return self.function(unit)


class Sampler(Law):
    """The law of `sampler(key)`, a JAX function that draws one point of shape `(dim,)`.

    Errors are integrated by Monte Carlo, to about 1e-3 or 1e-2, and its draws may differ between
    dtypes. If you know the quantile function, prefer `Transformed`.
    """

    sampler: Function

    def __init__(self, sampler: Callable[[jax.Array], Point], dim: int = 1) -> None:
        self.sampler = wrap(sampler, Signature("the marginal's sampler", ("key",), "point"))
        self.dim = count("dim", dim)

    def draw(self, row: Row) -> Point:
        return self.sampler(row.key())


def require_marginal(name: str, value: Any) -> Marginal:
    if not isinstance(value, Marginal):
        raise TypeError(
            f"{name} must be one of jaxcoef.marginals, such as Uniform() or Sampler(function), "
            f"got {value!r}"
        )
    return value


def support(marginal: Marginal) -> Box | None:
    """`bounds` on the host, for concrete parameters."""
    with jax.core.eval_context():
        bounds = marginal.bounds()
    return bounds and (np.asarray(bounds[0]), np.asarray(bounds[1]))
