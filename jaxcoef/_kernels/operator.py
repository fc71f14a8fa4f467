"""The kernel's matrix between points and centres, as an operator on vectors or blocks of them."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._core.hardware import tile_rows
from .._core.numerics import einsum, matmul
from .._core.transforms import map_rows, split_rows
from .._core.workarounds import scan_tiles
from .algebra import Adjoint, Kernel, Product
from .gram import gram_matrix
from .pairwise import Points, by_coordinate, gram_tile

Vector = Float[Array, " n"]
AtPoints = Float[Array, "points *columns"]
AtCentres = Float[Array, "centres *columns"]


class Operator(eqx.Module):
    """`K[i, j] = kernel(x[i], u[j])`, in some form."""

    @property
    def is_recomputed(self) -> bool:
        """Whether each product evaluates the kernel again."""
        return False

    @abc.abstractmethod
    def times(self, v: AtCentres) -> AtPoints: ...

    @abc.abstractmethod
    def transposed_times(self, p: AtPoints) -> AtCentres: ...

    @abc.abstractmethod
    def squares(self, rows: Vector, columns: Vector) -> Float[Array, ""]:
        """`rows @ K**2 @ columns`."""

    def there_and_back(
        self, v: AtCentres, rows: Vector, offset: AtPoints
    ) -> tuple[AtPoints, AtCentres]:
        """`p = diag(rows) K v + offset`, and `K' p`."""
        p = jnp.expand_dims(rows, range(1, v.ndim)) * self.times(v) + offset
        return p, self.transposed_times(p)


class Stored(Operator):
    matrix: Float[Array, "points centres"]

    def times(self, v: AtCentres) -> AtPoints:
        return matmul(self.matrix, v)

    def transposed_times(self, p: AtPoints) -> AtCentres:
        # On a CPU, each of these forms is nearly twice as fast as a plain `p.T @ matrix`.
        if p.ndim == 1:
            return einsum("nm,n->m", self.matrix, p)
        return matmul(by_coordinate(p), self.matrix).T

    def squares(self, rows: Vector, columns: Vector) -> Float[Array, ""]:
        return (jnp.square(self.matrix) * rows[:, None] * columns[None]).sum()


class Skeleton(Operator):
    """A matrix of low rank, `left.T @ right`."""

    left: Float[Array, "rank points"]
    right: Float[Array, "rank centres"]

    def times(self, v: AtCentres) -> AtPoints:
        return Stored(self.left).transposed_times(matmul(self.right, v))

    def transposed_times(self, p: AtPoints) -> AtCentres:
        return Skeleton(self.right, self.left).times(p)

    def squares(self, rows: Vector, columns: Vector) -> Float[Array, ""]:
        left = einsum("at,bt->ab", self.left * rows[None], self.left)
        return (left * einsum("at,bt->ab", self.right * columns[None], self.right)).sum()


class Tiled(Operator):
    """Recomputed a few rows at a time, and never held."""

    kernel: Kernel
    # Points and centres, of shapes `(n, d)` and `(m, d)`, in JAX or in NumPy.
    x: Any
    u: Any

    @property
    def is_recomputed(self) -> bool:
        return True

    def stored(self) -> Stored:
        # A GPU would fuse the entries into the sum for their norm, at a fraction of the speed.
        return Stored(lax.optimization_barrier(gram_matrix(self.kernel, self.x, self.u)))

    def times(self, v: AtCentres | np.ndarray) -> AtPoints:
        return _product(self.kernel, self.x, self.u, v)

    def transposed_times(self, p: AtPoints | np.ndarray) -> AtCentres:
        return _product(Adjoint(self.kernel), self.u, self.x, p)

    def squares(self, rows: Vector, columns: Vector) -> Float[Array, ""]:
        return matmul(rows, _product(Product(self.kernel, self.kernel), self.x, self.u, columns))

    def there_and_back(
        self, v: AtCentres, rows: Vector, offset: AtPoints
    ) -> tuple[AtPoints, AtCentres]:
        centres, height = by_coordinate(self.u), tile_rows(len(v))
        # Each tile adds a whole block to the total, so it needs several rows for each vector.
        height = max(height, 4 * v.size // len(v))

        # Each tile serves both products, which halves the kernel evaluations.
        def visit(total: Array, tile: tuple[Array, Array, Array]) -> tuple[Array, Array]:
            p, back = Stored(gram_tile(self.kernel, tile[0], centres)).there_and_back(v, *tile[1:])
            return total + back, p

        padded = (split_rows(array, height, "constant") for array in (rows, offset))
        back, p = scan_tiles(visit, jnp.zeros_like(v), (split_rows(self.x, height), *padded))
        return p.reshape(-1, *v.shape[1:])[: len(rows)], back


@jax.jit
def _product(kernel: Kernel, x: Points, u: Points, v: AtCentres) -> AtPoints:
    centres = by_coordinate(u)
    return map_rows(lambda tile: matmul(gram_tile(kernel, tile, centres), v), x, tile_rows(len(u)))
