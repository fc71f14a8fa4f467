"""Kernels of the distance between two points, measured in units of `width`.

`width` is a number, or one number per dimension.
"""

import math

import equinox as eqx
import jax.numpy as jnp

from .._core.checks import POSITIVE, Domain, Number, parameter
from .._core.numerics import nonzero, safe_sqrt, sin_pi
from .algebra import Kernel, Point, Scalar


def per_dimension(name: str, value: Number, x: Point) -> Number:
    if len(getattr(x, "shape", ())) != 1:
        raise TypeError("a kernel takes two arrays of shape (d,); for others, use jaxcoef.gram")
    if jnp.shape(value) not in ((), (1,), x.shape):
        raise ValueError(
            f"{name} has {len(value)} entries, but the points have {len(x)} dimensions"
        )
    return value


def _width(value: Number) -> Number:
    return parameter("width", value, POSITIVE, max_ndim=1)


def _scaled_sum(terms: Point, width: Number, power: int) -> Scalar:
    """`sum(terms / width**power)`. With one width, kernels in a sum share their distances."""
    scale = 1 / per_dimension("width", width, terms) ** power
    return terms.sum() * scale if jnp.ndim(scale) == 0 else (terms * scale).sum()


def _squared_distance(x: Point, u: Point, width: Number) -> Scalar:
    # Subtracting first keeps the digits of points far from the origin.
    return _scaled_sum((x - u) ** 2, width, 2)


def _distance(x: Point, u: Point, width: Number) -> Scalar:
    if len(x) == 1:
        return _scaled_sum(jnp.abs(x - u), width, 1)
    return safe_sqrt(_squared_distance(x, u, width))


class _Radial(Kernel):
    width: Number

    def __init__(self, width: Number = 1.0) -> None:
        self.width = _width(width)


class Gaussian(_Radial):
    """The Gaussian kernel `exp(-r**2 / 2)`, where `r = |x - u| / width`.

    It is positive and smooth, so `LowRank` fits it in linear time in up to three dimensions.
    `width` is a positive number, or one for each dimension.

    Example:
        >>> import jaxcoef as jc
        >>> kernel = jc.kernels.Gaussian(1.0) - 0.5 * jc.kernels.Gaussian(2.0)
        >>> float(jc.gram(kernel, [0.0])[0, 0])
        0.5
    """

    def __call__(self, x: Point, u: Point) -> Scalar:
        return jnp.exp(-0.5 * _squared_distance(x, u, self.width))


class Laplace(_Radial):
    """The Laplace kernel `exp(-r)`, where `r = |x - u| / width`.

    It is positive and has a kink at its centre, so linear time needs `LowRank(tol=...)`. `width` is
    a positive number, or one for each dimension.
    """

    def __call__(self, x: Point, u: Point) -> Scalar:
        return jnp.exp(-_distance(x, u, self.width))


class Epanechnikov(_Radial):
    """The kernel `max(0, 1 - r**2)`, where `r = |x - u| / width`.

    It is indefinite. Its kink at `r = 1` leaves an expected error with only one derivative in the
    width. `width` is a positive number, or one for each dimension.
    """

    def __call__(self, x: Point, u: Point) -> Scalar:
        return jnp.maximum(0, 1 - _squared_distance(x, u, self.width))


class TruncatedL1(_Radial):
    """The truncated l1 kernel `max(0, 1 - sum(|x - u| / width))`.

    It is positive on a line and indefinite in more dimensions, and it has kinks. `width` is a
    positive number, or one for each dimension.
    """

    def __call__(self, x: Point, u: Point) -> Scalar:
        return jnp.maximum(0, 1 - _scaled_sum(jnp.abs(x - u), self.width, 1))


class Multiquadric(_Radial):
    """The multiquadric kernel `sqrt(1 + r**2)`, where `r = |x - u| / width`.

    It is smooth and indefinite, and it grows with the distance, so a fit grows away from its data.
    `width` is a positive number, or one for each dimension.
    """

    def __call__(self, x: Point, u: Point) -> Scalar:
        return jnp.sqrt(1 + _squared_distance(x, u, self.width))


class Matern(Kernel):
    """The Matérn kernel, which is a polynomial in `s = sqrt(2 nu) |x - u| / width` times `exp(-s)`.

    At the default order it is `(1 + s) exp(-s)`. It is positive, and smoother as `nu` rises. `nu`
    must be one of 0.5, 1.5, ..., 20.5, and 0.5 gives `Laplace`. `width` is a positive number, or
    one for each dimension.
    """

    width: Number
    nu: float = eqx.field(static=True)

    def __init__(self, width: Number = 1.0, nu: float = 1.5) -> None:
        self.width = _width(width)
        orders = Domain("one of 0.5, 1.5, ..., 20.5", lambda v: (v % 1 == 0.5) & (v > 0) & (v < 21))
        self.nu = parameter("nu", nu, orders)

    def __call__(self, x: Point, u: Point) -> Scalar:
        p = int(self.nu)
        r = math.sqrt(2 * self.nu) * _distance(x, u, self.width)
        series = sum(math.comb(p, k) * 2**k / math.perm(2 * p, k) * r**k for k in range(p + 1))
        if p == 0 or len(x) == 1:
            return series * jnp.exp(-r)
        # The square root would lose the curvature at the centre.
        squared = _squared_distance(x, u, self.width)
        parabola = 1 - self.nu / (2 * self.nu - 2) * squared
        return jnp.where(squared < jnp.finfo(r.dtype).eps, parabola, series * jnp.exp(-r))


class Holder(Kernel):
    """The kernel `1 - r**exponent`, where `r = |x - u| / width`.

    It is indefinite. For an exponent of at most 1, it is Hölder continuous of that order and no
    smoother, which tests the theory's assumptions. `width` is a positive number, or one for each
    dimension.
    """

    exponent: Number
    width: Number

    def __init__(self, exponent: Number = 0.5, width: Number = 1.0) -> None:
        self.exponent = parameter("exponent", exponent, POSITIVE)
        self.width = _width(width)

    def __call__(self, x: Point, u: Point) -> Scalar:
        squared = _squared_distance(x, u, self.width)
        # exp and log are vectorized on a CPU; the general power is not.
        power = jnp.exp(0.5 * self.exponent * jnp.log(nonzero(squared)))
        # At the centre, only a parabola has a curvature that is finite and not 0.
        return 1 - jnp.where(squared == 0, jnp.where(self.exponent == 2, squared, 0), power)


class Periodic(Kernel):
    """The periodic kernel `exp(-2 sum(sin(pi (x - u) / period)**2 / width**2))`.

    It is positive and smooth. `width` and `period` are each a positive number, or one for each
    dimension.
    """

    width: Number
    period: Number

    def __init__(self, width: Number = 1.0, period: Number = 1.0) -> None:
        self.width = _width(width)
        self.period = parameter("period", period, POSITIVE, max_ndim=1)

    def __call__(self, x: Point, u: Point) -> Scalar:
        chord = sin_pi((x - u) / per_dimension("period", self.period, x))
        return jnp.exp(-2 * _scaled_sum(chord**2, self.width, 2))
