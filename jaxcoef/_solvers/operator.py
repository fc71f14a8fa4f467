"""The fit as a ridge problem in `A = sqrt(weights) K / T`, stored or recomputed in tiles.

Its solution is `T` times the coefficients, and `A`'s norm is bounded whatever `T` is.
"""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._core.hardware import tile_rows
from .._core.numerics import matmul, nonzero, underflow
from .._core.status import Status, first_failure, flag
from .._core.transforms import scan_tiles, split_rows
from .._kernels.algebra import Adjoint, Kernel, Product
from .._kernels.gram import by_coordinate, gram_matrix, gram_product, gram_tile
from .base import Data, Solution
from .derivative import Lams, System, solve

Vector = Float[Array, " T"]

# Rounding moves predictions by about eps / sqrt(lam / |A|^2). These floors on lam / |A|^2, by
# bytes per number, keep that under 1e-6 in float64 and 1e-3 in float32.
FLOOR = {8: 1e-17, 4: 1e-7}


class Gram(eqx.Module):
    """`K`, in some form."""

    @abc.abstractmethod
    def times(self, v: Vector) -> Vector: ...

    @abc.abstractmethod
    def transposed_times(self, p: Vector) -> Vector: ...

    @abc.abstractmethod
    def squares(self, rows: Vector, columns: Vector) -> Float[Array, ""]:
        """`rows @ K**2 @ columns`."""

    def there_and_back(self, v: Vector, rows: Vector, offset: Vector) -> tuple[Vector, Vector]:
        """`p = rows * (K v) + offset`, and `K' p`."""
        p = rows * self.times(v) + offset
        return p, self.transposed_times(p)


class Stored(Gram):
    matrix: Float[Array, "T T"]

    def times(self, v: Vector) -> Vector:
        return matmul(self.matrix, v)

    def transposed_times(self, p: Vector) -> Vector:
        return matmul(p, self.matrix)

    def squares(self, rows: Vector, columns: Vector) -> Float[Array, ""]:
        return (jnp.square(self.matrix) * rows[:, None] * columns[None]).sum()


class Tiled(Gram):
    kernel: Kernel
    x: Float[Array, "T d"]

    def stored(self) -> Stored:
        # A GPU would fuse the entries into the sum for their norm, at a fraction of the speed.
        return Stored(lax.optimization_barrier(gram_matrix(self.kernel, self.x, self.x)))

    def times(self, v: Vector) -> Vector:
        return gram_product(self.kernel, self.x, self.x, v)

    def transposed_times(self, p: Vector) -> Vector:
        return gram_product(Adjoint(self.kernel), self.x, self.x, p)

    def squares(self, rows: Vector, columns: Vector) -> Float[Array, ""]:
        by_row = gram_product(Product(self.kernel, self.kernel), self.x, self.x, columns)
        return matmul(rows, by_row)

    def there_and_back(self, v: Vector, rows: Vector, offset: Vector) -> tuple[Vector, Vector]:
        centres, height = by_coordinate(self.x), tile_rows(len(v))

        # Each tile serves both products, which halves the kernel evaluations.
        def visit(total: Vector, tile: tuple[Array, Array, Array]) -> tuple[Vector, Array]:
            p, back = Stored(gram_tile(self.kernel, tile[0], centres)).there_and_back(v, *tile[1:])
            return total + back, p

        padded = (split_rows(vector, height, "constant") for vector in (rows, offset))
        back, p = scan_tiles(visit, jnp.zeros_like(v), (split_rows(self.x, height), *padded))
        return p.ravel()[: len(v)], back


def probes(size: int, count: int, dtype: np.dtype) -> Float[Array, "size count"]:
    """Fixed random vectors of unit variance, whose image has the Frobenius norm of a matrix."""
    key = jax.random.key(0, impl="threefry2x32")
    return jax.random.uniform(key, (size, count), dtype, -(3**0.5), 3**0.5)


class Ridge(System):
    """`(A'A + lam) t = A' sqrt(weights) y`, for `A = diag(sqrt(weights)) K diag(columns)`.

    What is differentiated takes no square root, so a weight of 0 has a derivative too.
    """

    gram: Gram
    weights: Vector
    columns: Vector
    y: Float[Array, "outputs T"]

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

    def norm(self) -> Float[Array, ""]:
        """`A`'s Frobenius norm, which for unit weights is the root mean square of `K`."""
        return jnp.sqrt(self.gram.squares(self.weights, self.columns**2))

    def status(self, norm: Array, lam: Lams) -> Int[Array, " lams"]:
        # A norm of 0 may be a sum of squares that each underflowed.
        lost = underflow(lam.dtype) * jnp.where(norm == 0, float(len(self.columns)) ** 2, 1)
        return first_failure(
            flag(~(jnp.isfinite(norm) & jnp.isfinite(self.y).all()), Status.NOT_FINITE),
            flag(lam < FLOOR[lam.dtype.itemsize] * norm**2 + lost, Status.BELOW_PRECISION),
        )


def ridge_terms(data: Data) -> tuple[Vector, Vector, Array]:
    """The fields of a `Ridge` after its matrix."""
    weights = data.counted if data.weights is None else data.weights
    columns = jnp.sqrt(weights) if data.repeats else data.counted
    return (
        weights,
        columns / data.size.astype(weights.dtype),
        data.y.T,
    )


def solve_ridge(system: Ridge, lam: Lams) -> Solution:
    t, status = solve(system, lam)
    return Solution(t * system.columns[None, None], status, jnp.zeros_like(lam))
