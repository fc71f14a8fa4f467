"""Quadratic B-splines on an even grid, and a sample's sums against them.

`W` is the matrix of the splines at some points. On each cell they are polynomials, so `W'W` and
`W'y` follow from the sums of powers in each cell. Those sums serve a coarser grid too.
"""

import math
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int
from numpy.polynomial import Polynomial

from ..._core.hardware import tile_rows
from ..._core.numerics import matmul, powers
from ..._core.transforms import map_rows, split_rows
from ..._core.workarounds import materialized, scan_tiles
from ..._kernels.pairwise import Points
from ..series import Series, Values

# The three splines that meet a cell, in a coordinate that runs from -1/2 to 1/2 across it.
PIECES = [Polynomial(c) for c in ([1 / 8, -1 / 2, 1 / 2], [3 / 4, 0, -1], [1 / 8, 1 / 2, 1 / 2])]

CellSums = Float[Array, "*cells columns*powers"]


class Rows(NamedTuple):
    """Rows of `W`: the splines that meet each point, and their values there."""

    indices: Int[Array, "n 3**d"]
    values: Float[Array, "n 3**d"]

    def times(self, coefficients: Float[Array, "terms k"]) -> Float[Array, "n k"]:
        def tile(rows: Rows) -> Array:
            near = coefficients.at[rows.indices].get(mode="promise_in_bounds")
            terms = (rows.values[:, a, None] * near[:, a] for a in range(near.shape[1]))
            return sum(terms, next(terms))

        return map_rows(tile, self, tile_rows(4 * self.indices.shape[1] * coefficients.shape[1]))

    def transposed_times(self, columns: Float[Array, "n k"], terms: int) -> Float[Array, "terms k"]:
        zero = jnp.zeros_like(columns, shape=(terms, columns.shape[1]))
        return zero.at[self.indices].add(self.values[..., None] * columns[:, None])


class Banded(eqx.Module):
    """`W'W`. A spline overlaps those up to two places from it along each axis."""

    # An axis of five offsets for each dimension, and then the axes of the grid.
    bands: Float[Array, "..."]

    def times(self, v: Float[Array, " terms"]) -> Float[Array, " terms"]:
        dim = self.bands.ndim // 2
        sides = self.bands.shape[dim:]
        padded = jnp.pad(v.reshape(sides), 2)
        terms = (
            self.bands[offset] * lax.dynamic_slice(padded, offset, sides)
            for offset in np.ndindex(self.bands.shape[:dim])
        )
        return sum(terms, next(terms)).ravel()


class Splines(eqx.Module):
    # The box's corners, of shape `(d,)`, in JAX or in NumPy.
    low: Any
    high: Any
    cells: tuple[int, ...] = eqx.field(static=True)

    @property
    def sides(self) -> tuple[int, ...]:
        """The number of splines along each axis."""
        return tuple(count + 2 for count in self.cells)

    @property
    def terms(self) -> int:
        return math.prod(self.sides)

    @property
    def steps(self) -> Float[Array, " d"]:
        return (self.high - self.low) / np.array(self.cells, self.low.dtype)

    def coarser(self) -> Splines:
        return Splines(self.low, self.high, tuple(count // 2 for count in self.cells))

    def contains(self, x: Points) -> Bool[Array, " n"]:
        return ((x >= self.low[None]) & (x <= self.high[None])).all(1)

    def knots(self) -> Points:
        unit = jnp.indices([count + 1 for count in self.cells], self.low.dtype)
        x = self.low[None] + unit.reshape(len(self.cells), -1).T * self.steps[None]
        return jnp.minimum(x, self.high[None])

    def rows(self, x: Points) -> Rows:
        cells, places = self._locate(x)
        corners = np.indices((3,) * len(places), np.int32).reshape(len(places), 1, -1)
        pieces = (
            jnp.where(
                a == 1,
                0.75 - t[:, None] ** 2,
                (0.5 + (a - 1).astype(t.dtype) * t[:, None]) ** 2 / 2,
            )
            for t, a in zip(places, corners, strict=True)
        )
        indices = _flat(
            [cell[:, None] + a for cell, a in zip(cells, corners, strict=True)], self.sides
        )
        return Rows(indices, math.prod(pieces, start=next(pieces)))

    def sums(self, x: Points, columns: Float[Array, "n k"], degree: int) -> CellSums:
        """In each cell, the sums of each column times the powers up to this degree on each axis."""
        dim, split = len(self.cells), len(self.cells) // 2
        shape = columns.shape[1] * (degree + 1) ** split, (degree + 1) ** (dim - split)

        def monomials(places: list[Array]) -> Any:
            degrees = np.indices((degree + 1,) * len(places))
            return math.prod(powers(t, d.ravel()) for t, d in zip(places, degrees, strict=True))

        def add(total: Array, tile: tuple[Array, Array]) -> tuple[Array, None]:
            (cells, places), rows = self._locate(tile[0]), len(tile[0])
            left = tile[1][:, :, None] * (monomials(places[:split])[:, None] if split else 1)
            # From two small factors in memory, a CPU adds the terms twice as fast.
            left, right = map(materialized, (left.reshape(rows, -1), monomials(places[split:])))
            terms = left[:, :, None] * right[:, None]
            return total.at[_flat(cells, self.cells)].add(terms, mode="promise_in_bounds"), None

        height = tile_rows(256 * columns.shape[1] * max(dim - 1, 1))
        tiles = split_rows(x, height), split_rows(columns, height, "constant")
        zero = jnp.zeros_like(columns, shape=(math.prod(self.cells), *shape))
        return scan_tiles(add, zero, tiles)[0].reshape(*self.cells, -1)

    def cross(self, sums: CellSums) -> Float[Array, "k terms"]:
        """`W'` times each column, from sums of degree 2 on this grid or a finer one."""
        return self._assembled(sums, [[piece] for piece in PIECES], 2).reshape(-1, self.terms)

    def gram(self, sums: CellSums) -> list[Banded]:
        """`W' diag(column) W` for each column, from sums of degree 4."""
        zero = Polynomial([0])
        padded = [zero, zero, *PIECES, zero, zero]
        products = [
            [piece * other for other in padded[a : a + 5]] for a, piece in enumerate(PIECES)
        ]
        return list(map(Banded, self._assembled(sums, products, 4)))

    def _assembled(self, sums: CellSums, polynomials: list[list[Polynomial]], degree: int) -> Array:
        """The sums of `polynomials[a][b]` in each cell, gathered at `b` and its spline `a`."""
        dim, parts = len(self.cells), sums.shape[0] // self.cells[0]
        places = [Polynomial([part - (parts - 1) / 2, 1]) / parts for part in range(parts)]
        table = np.zeros((parts, degree + 1, 3, len(polynomials[0])), sums.dtype)
        for part, a, b in np.ndindex(parts, *table.shape[2:]):
            coef = polynomials[a][b](places[part]).coef
            table[part, : len(coef), a, b] = coef
        sums = sums.reshape(*sums.shape[:-1], -1, *(degree + 1,) * dim)
        sums = jnp.moveaxis(sums, range(dim), range(-dim, 0))
        for axis in range(dim):
            pair = 1 + dim + axis, 1 + axis
            local = jnp.moveaxis(sums, pair, (-2, -1))
            local = local.reshape(*local.shape[:-2], self.cells[axis], -1)
            local = matmul(local, table.reshape(local.shape[-1], -1))
            local = local.reshape(*local.shape[:-1], 3, -1)
            sums = jnp.moveaxis(overlap_add(jnp.moveaxis(local, -1, -3)), (-1, -2), pair)
        return sums

    def _locate(self, x: Points) -> tuple[list[Array], list[Array]]:
        """Along each axis, each point's cell and its coordinate there."""
        cells, places = [], []
        for axis, count in enumerate(self.cells):
            scaled = (x[:, axis] - self.low[axis]) * (1 / self.steps[axis])
            # Points outside are flagged by the caller; here they must only stay harmless.
            scaled = jnp.where((scaled < -1) | (scaled > count + 1), 0, scaled)
            cells.append(jnp.clip(scaled.astype(jnp.int32), 0, count - 1))
            places.append(scaled - cells[-1].astype(x.dtype) - 0.5)
        return cells, places


class SplineSeries(Series):
    basis: Splines

    def __call__(self, x: Points) -> Values:
        row_length = max(3 ** x.shape[1], self.coefficients.shape[1])
        return map_rows(
            lambda tile: self.basis.rows(tile).times(self.coefficients), x, tile_rows(row_length)
        )

    def covers(self, x: Points) -> Bool[Array, " n"]:
        return self.basis.contains(x)


def overlap_add(local: Float[Array, "... cells k"]) -> Float[Array, "... cells+k-1"]:
    """Add each cell's entry `a` to the place that is `a` further on."""
    count, others = local.shape[-1], [(0, 0)] * (local.ndim - 2)
    terms = (jnp.pad(local[..., a], [*others, (a, count - 1 - a)]) for a in range(count))
    return sum(terms, next(terms))


def _flat(indices: list[Array], shape: tuple[int, ...]) -> Array:
    flat = indices[0]
    for index, length in zip(indices[1:], shape[1:], strict=True):
        flat = flat * length + index
    return flat
