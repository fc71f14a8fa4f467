"""The matrix `C` for which `W(x) C W(u)'` is nearest to the kernel, in mean square over the box.

What such a projection leaves out is of high frequency, so it reaches a fit's error only at second
order. The kernel's values at the knots would be off at first order.
"""

import abc
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int
from numpy.polynomial import legendre
lazy from scipy.fft import next_fast_len

from ..._core.hardware import tile_rows
from ..._core.numerics import matmul
from ..._core.transforms import map_rows
from ..._core.workarounds import scan_tiles
from ..._kernels.algebra import Kernel
from ..._kernels.operator import Stored
from ..._kernels.pairwise import Points, by_coordinate, gram_tile
from .splines import PIECES, Splines, overlap_add
from .stationary import pairs_at_lags, with_stationary_derivatives

Vectors = Float[Array, "terms *columns"]

# The taps on either side of the filter that inverts the splines' own Gram matrix twice.
_REACH = 10
# The panels on either side of the lag 0, where a cusp lies. Each is a quarter of the last.
_GRADED_PANELS = {1: 10, 2: 8, 3: 5}
# Gauss nodes in a cell are as many as these numbers of the kernel's values allow.
_PROFILE_VALUES, _PAIR_VALUES = 2**24, 2**28


class Core(eqx.Module):
    @abc.abstractmethod
    def times(self, v: Vectors) -> Vectors: ...

    @abc.abstractmethod
    def transposed_times(self, v: Vectors) -> Vectors: ...

    @abc.abstractmethod
    def entries(self, i: Int[Array, "..."], j: Int[Array, "..."]) -> Array: ...


class Toeplitz(Core):
    """For a kernel of `x - u`. A product is a convolution, by FFT."""

    # The entries, by the difference of their places on the grid.
    lags: Float[Array, "*lags"]
    # The real and the imaginary part of their transform.
    symbol: Float[Array, "2 *frequencies"]

    def __init__(self, kernel: Kernel, splines: Splines) -> None:
        self.lags = _projected_profile(with_stationary_derivatives(kernel, splines), splines)
        symbol = jnp.fft.rfftn(self.lags, self.period)
        self.symbol = jnp.stack([symbol.real, symbol.imag])

    @property
    def sides(self) -> tuple[int, ...]:
        return tuple((length + 1) // 2 for length in self.lags.shape)

    @property
    def period(self) -> tuple[int, ...]:
        return tuple(2 * next_fast_len(side, real=True) for side in self.sides)

    def times(self, v: Vectors) -> Vectors:
        if v.ndim > 1:
            return map_rows(jax.vmap(self.times), v.T, tile_rows(math.prod(self.period))).T
        spectrum = jnp.fft.rfftn(v.reshape(self.sides), self.period) * lax.complex(*self.symbol)
        inside = tuple(slice(side - 1, 2 * side - 1) for side in self.sides)
        return jnp.fft.irfftn(spectrum, self.period)[inside].ravel()

    def transposed_times(self, v: Vectors) -> Vectors:
        return self.times(v[::-1])[::-1]

    def entries(self, i: Array, j: Array) -> Array:
        places = zip(*(jnp.unravel_index(k, self.sides) for k in (i, j)), self.sides, strict=True)
        return self.lags[tuple(a - b + side - 1 for a, b, side in places)]


class Full(Core):
    """For any other kernel."""

    stored: Stored

    def __init__(self, kernel: Kernel, splines: Splines) -> None:
        self.stored = Stored(_projected_pairs(kernel, splines))

    def times(self, v: Vectors) -> Vectors:
        return self.stored.times(v)

    def transposed_times(self, v: Vectors) -> Vectors:
        return self.stored.transposed_times(v)

    def entries(self, i: Array, j: Array) -> Array:
        return self.stored.matrix[i, j]


def _projected_profile(kernel: Kernel, splines: Splines) -> Array:
    dim, dtype = len(splines.cells), splines.low.dtype
    reaches = [side + _REACH + 2 for side in splines.sides]
    order = int(np.clip((_PROFILE_VALUES / math.prod(reaches)) ** (1 / dim) / 2, 3, 8))
    plain = _gauss(order, np.array([0.0, 1.0]))
    graded = _gauss(order, np.append(0, 4.0 ** np.arange(-_GRADED_PANELS[dim], 1)))
    mirrored = 1 - graded[0], graded[1]

    def lags(axis: int) -> Array:
        even = jnp.arange(-reaches[axis], reaches[axis], dtype=dtype)[:, None] + plain[0][
            None
        ].astype(dtype)
        central = np.append(-graded[0], graded[0]).astype(dtype)
        return jnp.append(even, central) * splines.steps[axis]

    def projected(values: Array) -> Array:
        """Along the last axis: integrals against two splines, and then the filter."""
        even, below, above = jnp.split(
            values, values.shape[-1] - len(graded[0]) * np.array([2, 1]), -1
        )
        local = matmul(even.reshape(*even.shape[:-1], -1, order), _overlaps(*plain, dtype))
        middle = local.shape[-2] // 2
        local = local.at[..., middle - 1, :].set(matmul(below, _overlaps(*mirrored, dtype)))
        local = local.at[..., middle, :].set(matmul(above, _overlaps(*graded, dtype)))
        integrals = overlap_add(local)[..., 5:-5]
        length = integrals.shape[-1] - 2 * _REACH
        terms = (tap * integrals[..., i : i + length] for i, tap in enumerate(_taps().tolist()))
        return sum(terms, next(terms))

    others = [lags(axis) for axis in range(1, dim)]

    def slab(first: Array) -> Array:
        x, u = pairs_at_lags(splines, first, _product(others, dtype))
        values = gram_tile(kernel, x, by_coordinate(u)).reshape(len(x), *map(len, others))
        for _ in others:
            values = jnp.moveaxis(projected(values), -1, 1)
        return values

    slabs = map_rows(slab, lags(0), tile_rows(math.prod(map(len, others))))
    return jnp.moveaxis(projected(jnp.moveaxis(slabs, 0, -1)), -1, 0)


def _overlaps(nodes: np.ndarray, weights: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Weights for the overlap of two splines, a quintic, at the six lags that meet a cell."""
    past = np.maximum(nodes[:, None, None] + 5 - np.arange(6)[:, None] - np.arange(7), 0)
    signs = np.array([(-1) ** j * math.comb(6, j) for j in range(7)])
    return (past**5 @ signs / 120 * weights[:, None]).astype(dtype)


def _taps() -> np.ndarray:
    """At every frequency, the filter's error is small beside what the splines lose there anyway."""
    angles = np.linspace(0, np.pi, 512)[:, None]
    gram = (66 + 52 * np.cos(angles) + 2 * np.cos(2 * angles)) / 120
    lost = (angles / (2 * np.pi - angles)) ** 6 + 1e-11
    waves = np.cos(angles * np.arange(_REACH + 1))
    half = np.linalg.lstsq(waves * gram**2 / lost, 1 / lost[:, 0], rcond=1e-15)[0] / 2
    return np.pad(half, (_REACH, 0)) + np.pad(half[::-1], (0, _REACH))


def pair_orders(cells: tuple[int, ...]) -> tuple[int, int]:
    """Gauss nodes in a cell for points and for centres. They differ, so none meets the diagonal."""
    order = int(np.clip((_PAIR_VALUES**0.5 / math.prod(cells)) ** (1 / len(cells)) - 0.5, 2, 6))
    return order, order + 1


def _projected_pairs(kernel: Kernel, splines: Splines) -> Array:
    dim, dtype = len(splines.cells), splines.low.dtype
    for_x, for_u = (_Fitter(order, splines) for order in pair_orders(splines.cells))
    centres = by_coordinate(_product([for_u.nodes(axis) for axis in range(dim)], dtype))

    def rows(x: Points) -> Array:
        values = gram_tile(kernel, x, centres)
        return for_u.integrals(values, splines.cells).reshape(len(x), -1)

    def add_layer(total: Array, layer: tuple[Array, Array]) -> tuple[Array, None]:
        """The points in one cell of the first axis."""
        x = _product([layer[1], *(for_x.nodes(axis) for axis in range(1, dim))], dtype)
        by_centre = map_rows(rows, x, tile_rows(centres.shape[1])).T
        more = jnp.moveaxis(for_x.integrals(by_centre, (1, *splines.cells[1:])), 0, -1)
        more += lax.dynamic_slice_in_dim(total, layer[0], 3)
        return lax.dynamic_update_slice_in_dim(total, more, layer[0], 0), None

    layers = jnp.arange(splines.cells[0]), for_x.nodes(0).reshape(splines.cells[0], -1)
    zero = jnp.zeros((*splines.sides, splines.terms), dtype)
    matrix = scan_tiles(add_layer, zero, layers)[0]
    for fitter in for_x, for_u:
        for count in splines.cells:
            # Each product moves the first axis to the end, so all are back in place at last.
            matrix = matmul(matrix.reshape(count + 2, -1).T, fitter.inverse_gram(count))
    return matrix.reshape(splines.terms, -1)


class _Fitter:
    """Least squares by splines, on Gauss nodes in each cell."""

    def __init__(self, order: int, splines: Splines) -> None:
        self._splines, self._dtype = splines, splines.low.dtype
        self._unit, weights = _gauss(order, np.array([0.0, 1.0]))
        values = np.stack([piece(self._unit - 0.5) for piece in PIECES], 1)
        self._weighted = (values * weights[:, None]).astype(self._dtype)
        self._local = (values.T @ (values * weights[:, None])).astype(self._dtype)

    def nodes(self, axis: int) -> Array:
        starts = jnp.arange(self._splines.cells[axis], dtype=self._dtype)[:, None]
        scaled = (starts + self._unit[None].astype(self._dtype)).ravel()
        return self._splines.low[axis] + scaled * self._splines.steps[axis]

    def integrals(self, values: Float[Array, "k nodes"], cells: tuple[int, ...]) -> Array:
        values = values.reshape(len(values), *(count * len(self._unit) for count in cells))
        for count in reversed(cells):
            local = matmul(values.reshape(*values.shape[:-1], count, -1), self._weighted)
            values = jnp.moveaxis(overlap_add(local), -1, 1)
        return values

    def inverse_gram(self, count: int) -> Array:
        places = jnp.arange(count)[:, None] + jnp.arange(3)[None]
        gram = jnp.zeros((count + 2, count + 2), self._dtype)
        return jnp.linalg.inv(gram.at[places[:, :, None], places[:, None]].add(self._local[None]))


def _gauss(order: int, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    (z, w), half = legendre.leggauss(order), np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half * (1 + z)).ravel(), (half * w).ravel()


def _product(axes: list[Any], dtype: np.dtype) -> Points:
    """Every point with these coordinates. With no axis, that is one point."""
    if not axes:
        return jnp.zeros((1, 0), dtype)
    return jnp.stack(jnp.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))
