"""The fit as a ridge problem in `A = sqrt(weights) K / T`, stored or recomputed in tiles.

Its solution is `T` times the coefficients, and `A`'s norm is bounded whatever `T` is.
"""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._core.hardware import tile_rows
from .._core.numerics import matmul
from .._core.status import Status, first_failure, flag
from .._core.transforms import scan_tiles, split_rows
from .._kernels.algebra import Kernel
from .._kernels.gram import by_coordinate, gram_matrix, gram_product, gram_tile
from .base import Data, Solution
from .derivative import Lams, System, solve

Vector = Float[Array, " T"]

# Rounding moves predictions by about eps / sqrt(lam / |A|^2). These floors on lam / |A|^2, by
# bytes per number, keep that under 1e-6 in float64 and 1e-3 in float32.
_FLOOR = {8: 1e-17, 4: 1e-7}


class Operator(eqx.Module):
    """`diag(rows) K diag(columns)`."""

    rows: Vector
    columns: Vector

    @abc.abstractmethod
    def there_and_back(self, v: Vector, offset: Vector) -> tuple[Vector, Vector]:
        """`p = A v + offset`, and `A' p`."""

    @abc.abstractmethod
    def norm(self) -> Float[Array, ""]:
        """The Frobenius norm, which for unit weights is the root mean square of `K`."""


class Stored(Operator):
    gram: Float[Array, "T T"]

    def there_and_back(self, v: Vector, offset: Vector) -> tuple[Vector, Vector]:
        p, back = _there_and_back(self.gram, self.rows, self.columns * v, offset)
        return p, self.columns * back

    def norm(self) -> Float[Array, ""]:
        return jnp.sqrt((jnp.square(self.rows[:, None] * self.gram) * self.columns[None]).sum())

    def matrix(self) -> Float[Array, "T T"]:
        return self.rows[:, None] * self.gram * self.columns[None]


class Tiled(Operator):
    kernel: Kernel
    x: Float[Array, "T d"]

    def there_and_back(self, v: Vector, offset: Vector) -> tuple[Vector, Vector]:
        centres, v = by_coordinate(self.x), self.columns * v

        # Each tile serves both products, which halves the kernel evaluations.
        def visit(total: Vector, tile: tuple[Array, Array, Array]) -> tuple[Vector, Array]:
            x, rows, offset = tile
            p, back = _there_and_back(gram_tile(self.kernel, x, centres), rows, v, offset)
            return total + back, p

        height = tile_rows(len(v))
        tiles = split_rows(self.x, height), *(
            split_rows(vector, height, "constant") for vector in (self.rows, offset)
        )
        back, p = scan_tiles(visit, jnp.zeros_like(v + offset), tiles)
        return p.ravel()[: len(v)], self.columns * back

    def norm(self) -> Float[Array, ""]:
        by_row = gram_product(lambda x, u: self.kernel(x, u) ** 2, self.x, self.x, self.columns)
        return jnp.sqrt(matmul(self.rows**2, by_row))


def _there_and_back(gram: Array, rows: Array, v: Array, offset: Array) -> tuple[Array, Array]:
    p = rows * matmul(gram, v) + offset
    return p, matmul(rows * p, gram)


class Ridge(System):
    """`(A'A + lam) t = A' y`."""

    operator: Operator
    y: Float[Array, "outputs T"]

    def rhs(self) -> Float[Array, "outputs T"]:
        return jax.vmap(lambda y: self.operator.there_and_back(jnp.zeros_like(y), y)[1])(self.y)

    def apply(self, t: Vector) -> Vector:
        return self.operator.there_and_back(t, jnp.zeros_like(t))[1]

    def status(self, norm: Array, lam: Lams) -> Int[Array, " lams"]:
        return first_failure(
            flag(~(jnp.isfinite(norm) & jnp.isfinite(self.y).all()), Status.NOT_FINITE),
            flag(lam < _FLOOR[lam.dtype.itemsize] * norm**2, Status.BELOW_PRECISION),
        )


def ridge_terms(kernel: Kernel, data: Data, store: bool) -> tuple[Operator, Array]:
    """The operator and the right-hand sides of a `Ridge`."""
    root = data.counted if data.weights is None else _root(data.weights, data.counted)
    rows = root / data.size.astype(root.dtype)
    if store:
        operator: Operator = Stored(rows, data.counted, gram_matrix(kernel, data.x, data.x))
    else:
        operator = Tiled(rows, data.counted, kernel, data.x)
    return operator, data.y.T * root[None]


def _root(weights: Vector, counted: Vector) -> Vector:
    return jnp.sqrt(jnp.where(counted > 0, weights, 1)) * counted


def solve_ridge(system: Ridge, data: Data, lam: Lams) -> Solution:
    t, status = solve(system, lam)
    scale = data.counted / data.size.astype(t.dtype)
    return Solution(t * scale[None, None], status, jnp.zeros_like(lam))
