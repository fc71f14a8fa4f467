"""The equations of a fit in the matrix `K / T`, whose norm is bounded whatever `T` is.

Their solution `t` is `T` times the coefficients.
"""

import abc

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._core import tolerances
from .._core.filters import TIKHONOV, Filter
from .._core.numerics import nonzero, norm, underflow
from .._core.status import Status, first_failure, flag
from .._core.workarounds import all_finite
from .._kernels.operator import Operator, Tiled, Vector
from .._sampling.data import Centres, Data
from .derivative import Lams, Path, System, solve
from .fits import OverCentres


class OnMatrix(System):
    gram: Operator
    weights: Vector
    # What turns `t` into the coefficients.
    columns: Vector
    y: Float[Array, "outputs T"]

    @staticmethod
    def terms(data: Data, centres: Centres | None = None) -> tuple[Vector, Vector, Array]:
        """The fields after the matrix."""
        if centres:
            return data.row_weights, centres.columns(data.size), data.y.T
        columns = jnp.sqrt(data.centre_weights) if data.repeats else data.counted
        return data.row_weights, columns / data.size.astype(columns.dtype), data.y.T

    def norm(self) -> Float[Array, ""]:
        """For unit weights, the root mean square of `K`."""
        return jnp.sqrt(self.gram.squares(self.weights, self.columns**2))

    @abc.abstractmethod
    def status(self, norm: Array, lam: Lams) -> Int[Array, " lams"]: ...

    def divisor(self, lam: Lams) -> tuple[Array, Array]:
        """What gives the matrix the norm 1, and the status of each `lam`."""
        norm = self.norm()
        return nonzero(norm), self.status(norm, lam)

    def fit(self, gram: Tiled, lam: Lams, filter: Filter = TIKHONOV) -> OverCentres:
        t, status = solve(self, lam, filter)
        return OverCentres(gram.kernel, gram.u, t * self.columns[None, None], status)


class Ridge(OnMatrix):
    """`(A'A + lam) t = A' sqrt(weights) y`, for `A = diag(sqrt(weights)) K diag(columns)`.

    What is differentiated takes no square root, so a weight of 0 has a derivative too.
    """

    def residual(self, t: Vector, output: Array | None) -> Vector:
        offset = self.weights * (0 if output is None else self.y[output])
        return self.columns * self.gram.there_and_back(-self.columns * t, self.weights, offset)[1]

    def times(self, v: Vector) -> Vector:
        """`A v`."""
        return jnp.sqrt(self.weights) * self.gram.times(self.columns * v)

    def transposed_times(self, p: Vector) -> Vector:
        return self.columns * self.gram.transposed_times(jnp.sqrt(self.weights) * p)

    def there_and_back(self, v: Vector, offset: Vector) -> tuple[Vector, Vector]:
        """`p = A v + offset`, and `A' p`. `offset` must be 0 wherever the weight is."""
        root = jnp.sqrt(self.weights)
        p, back = self.gram.there_and_back(self.columns * v, self.weights, root * offset)
        return p / nonzero(root), self.columns * back

    def weighted_y(self) -> Float[Array, "outputs T"]:
        return self.y * jnp.sqrt(self.weights)[None]

    def status(self, norm: Array, lam: Lams) -> Int[Array, " lams"]:
        return ridge_status(norm, lam, all_finite(self.y), len(self.columns))


class KernelRidgeSystem(OnMatrix):
    """`(B + lam) t = weights * y`, for `B = diag(weights) K diag(columns)`."""

    def residual(self, t: Vector, output: Array | None) -> Vector:
        return self.weights * (0 if output is None else self.y[output]) - self.times(t)

    def times(self, v: Vector) -> Vector:
        return self.weights * self.gram.times(self.columns * v)

    def transposed_times(self, p: Vector) -> Vector:
        return self.columns * self.gram.transposed_times(self.weights * p)

    def weighted_y(self) -> Float[Array, "outputs T"]:
        return self.y * self.weights[None]

    def norm(self) -> Float[Array, ""]:
        return jnp.sqrt(self.gram.squares(self.weights**2, self.columns**2))

    def status(self, norm: Array, lam: Lams) -> Int[Array, " lams"]:
        floor = tolerances.MOMENTS_FLOOR(lam.dtype) * norm
        return _status(norm, lam, floor, all_finite(self.y), len(self.columns))


def ridge_status(norm: Array, lam: Lams, is_finite: Array, centres: int) -> Int[Array, " lams"]:
    return _status(norm, lam, tolerances.MATRIX_FLOOR(lam.dtype) * norm**2, is_finite, centres)


def _status(norm: Array, lam: Lams, floor: Array, is_finite: Array, centres: int) -> Array:
    # A norm of 0 may be a sum of squares that each underflowed.
    lost = underflow(lam.dtype) * jnp.where(norm == 0, float(centres) ** 2, 1)
    return first_failure(
        flag(~(jnp.isfinite(norm) & is_finite), Status.NOT_FINITE),
        flag(lam < floor + lost, Status.BELOW_PRECISION),
    )


def effective_lam(lam: Lams, b: Float[Array, "outputs n"], t: Path) -> Lams:
    """The `lam` at which a positive kernel is as sensitive as this solution of kernel ridge.

    An indefinite kernel has poles in `lam`. A large solution shows that one is near.
    """
    growth = (lam[:, None] * norm(t) / nonzero(norm(b))[None]).max(1)
    return lam / jnp.maximum(growth, 1)


def probes(size: int, count: int, dtype: np.dtype) -> Float[Array, "size count"]:
    """Fixed random vectors of unit variance, whose image has the Frobenius norm of a matrix."""
    # MurmurHash3's last step. It is one short loop, where JAX's own generator compiles several.
    bits = jnp.arange(1, size * count + 1, dtype=np.uint32)
    for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1):
        bits = (bits ^ bits >> shift) * np.uint32(factor)
    return (bits.astype(dtype) * 2.0**-32 - 0.5).reshape(size, count) * 12**0.5
