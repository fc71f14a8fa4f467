"""Chebyshev polynomials on a box: piecewise in one dimension, a tensor product in more.

A product of two of them is the mean of two others, `T_a T_b = (T_(a+b) + T_|a-b|) / 2`, so a
sample's `2 n` sums give all `n**2` entries of its Gram matrix. Pieces keep `n` small however fine
the kernel is.
"""

import math
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int
from numpy.polynomial import chebyshev, legendre

from .._core.hardware import on_cpu
from .._core.numerics import einsum, matmul, powers
from .._core.transforms import split_rows
from .._core.workarounds import materialized, with_row
from .._kernels.gram import Points

Coefficients = Float[Array, "terms functions"]

# A GPU scatters by atomic additions, which collide on few panels and round differently each run.
_MOST_MASKED_PANELS = 64
_COPIES = 32


class Chebyshev(eqx.Module):
    low: Float[Array, " d"]
    high: Float[Array, " d"]
    # Polynomials per axis, on each panel. Only one-dimensional bases have several panels.
    orders: tuple[int, ...] = eqx.field(static=True)
    panels: int = eqx.field(static=True, default=1)

    @property
    def terms(self) -> int:
        return self.panels * math.prod(self.orders)

    def contains(self, x: Points) -> Bool[Array, " n"]:
        return ((x >= self.low[None]) & (x <= self.high[None])).all(1)

    def quadrature(self) -> tuple[np.ndarray, np.ndarray]:
        """Gauss nodes in the unit cube, and weights that sum to 1."""
        rules = [legendre.leggauss(order) for order in self.orders]
        starts = np.arange(self.panels)[:, None]
        axes = [((starts + (z + 1) / 2) / self.panels).ravel() for z, _ in rules]
        weights: np.ndarray = np.ones(1)
        for _, w in rules:
            weights = np.kron(weights, np.tile(w, self.panels) / (2 * self.panels))
        return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(len(weights), -1), weights

    def place(self, unit: np.ndarray) -> Points:
        """Points of the unit cube, moved into the box."""
        x = self.low[None] + unit.astype(self.low.dtype) * (self.high - self.low)[None]
        return jnp.minimum(x, self.high[None])

    def project(self, values: Float[Array, "nodes functions"]) -> Coefficients:
        """The nearest series, in mean square, to functions given at the quadrature nodes."""
        values = values.reshape(self.panels, *self.orders, -1)
        for axis, order in enumerate(self.orders, 1):
            z, w = legendre.leggauss(order)
            fitter = np.linalg.pinv(np.sqrt(w)[:, None] * chebyshev.chebvander(z, order - 1))
            values = _along(axis, fitter * np.sqrt(w), values)
        return values.reshape(self.terms, -1)

    def evaluate(self, coefficients: Coefficients, x: Points) -> Float[Array, "n functions"]:
        panel, z = self._locate(x)
        if self.panels == 1:
            factors = list(map(_table, z, self.orders, strict=True))
            return einsum("an,af->nf", _tensor_product(factors), coefficients)
        by_degree = coefficients.reshape(self.panels, self.orders[0], -1).swapaxes(0, 1)
        pairs = zip(_polynomials(z[0], self.orders[0]), by_degree, strict=True)
        terms = [t[:, None] * jnp.take(local, panel, 0, mode="clip") for t, local in pairs]
        return sum(terms[1:], terms[0])

    def sums(self, x: Points, values: Float[Array, "k n"], squared: bool) -> Array:
        """`sum_t values[:, t] * T_a(x_t)`, for every term or for every term of their products."""
        orders = tuple(2 * n - 1 for n in self.orders) if squared else self.orders
        panel, z = self._locate(x)
        if self.panels == 1:
            *leading, last = map(_table, z, orders, strict=True)
            sums = einsum("an,bn->ab", _tensor_product([materialized(values), *leading]), last)
            return sums.reshape(len(values), 1, *orders)
        # Powers cost half as much, and lose nothing: on a short panel, high degrees weigh little.
        terms = values.T[:, :, None] * powers(z[0], np.arange(orders[0]))[:, None, :]
        sums = _sum_by_panel(terms.reshape(len(x), -1), panel, self.panels)
        sums = sums.reshape(self.panels, *terms.shape[1:])
        return einsum("pkb,ab->kpa", sums, _in_powers(orders[0]).astype(sums.dtype))

    def gram(self, sums: Array, first: Coefficients, second: Coefficients) -> Array:
        """The sums of products of pairs of series, from one row of `sums(..., squared=True)`."""
        *leading, last = self.orders
        # Along every axis but the last, the sample becomes weights on a few nodes that give the
        # same sums. The matrix between all the terms is then never formed.
        tables = [chebyshev.chebvander(chebyshev.chebpts1(2 * n - 1), 2 * n - 2) for n in leading]
        images = second.reshape(self.panels, *self.orders, -1)
        for axis, (table, order) in enumerate(zip(tables, leading, strict=True), 1):
            sums = _along(axis, np.linalg.inv(table).T, sums)
            images = _along(axis, table[:, :order], images)
        a, b = np.indices((last, last))
        images = matmul((sums[..., a + b] + sums[..., abs(a - b)]) / 2, images)
        for axis, (table, order) in enumerate(zip(tables, leading, strict=True), 1):
            images = _along(axis, table[:, :order].T, images)
        return einsum("ar,as->rs", first, images.reshape(second.shape))

    def _locate(self, x: Points) -> tuple[Int[Array, " n"], Float[Array, "d n"]]:
        """Each point's panel, and its coordinates there, in [-1, 1]."""
        unit = (x - self.low[None]) / (self.high - self.low)[None]
        # Points outside are flagged by the caller; here they must only stay harmless.
        unit = jnp.where((unit < 0) | (unit > 1), 0, unit) * self.panels
        panel = jnp.clip(unit[:, 0].astype(jnp.int32), 0, self.panels - 1)
        return panel, 2 * (unit.T - panel[None].astype(x.dtype)) - 1


def _along(axis: int, matrix: np.ndarray, values: Array) -> Array:
    """The product with the matrix along one axis."""
    # As a batch of products, because XLA may fail to tile a transposed single one for a GPU.
    before, after = values.shape[:axis], values.shape[axis + 1 :]
    matrices = jnp.broadcast_to(matrix.astype(values.dtype), (*before, *matrix.shape))
    values = matmul(matrices, values.reshape(*before, matrix.shape[1], -1))
    return values.reshape(*before, len(matrix), *after)


def _sum_by_panel(
    terms: Float[Array, "n k"], panel: Array, panels: int
) -> Float[Array, "panels k"]:
    add = partial(jax.ops.segment_sum, mode="promise_in_bounds")
    if on_cpu():
        return add(terms, panel, panels)
    if panels > _MOST_MASKED_PANELS:
        # Neighbouring rows go to different copies of the sums, and so seldom collide.
        copy = jnp.arange(len(terms), dtype=panel.dtype) % _COPIES
        return (
            add(terms, copy * panels + panel, _COPIES * panels).reshape(_COPIES, panels, -1).sum(0)
        )
    masks = jax.nn.one_hot(panel, panels, dtype=terms.dtype)
    # In pieces, since one product with so small a result could leave the device idle.
    return einsum("cnp,cnk->cpk", *(split_rows(a, 2048, "constant") for a in (masks, terms))).sum(0)


def _in_powers(order: int) -> np.ndarray:
    """Row `a` holds the coefficients of `T_a` in powers."""
    return np.array([np.pad(chebyshev.cheb2poly(row), (0, order))[:order] for row in np.eye(order)])


def _polynomials(z: Float[Array, " n"], order: int) -> Float[Array, "order n"]:
    """Each degree from its binary digits, by the doubling formulas: one fused loop, not `order`."""
    degree, z = np.arange(order)[:, None], z[None]
    this, above = jnp.ones_like(z), z
    for place in reversed(range(max(order - 1, 1).bit_length())):
        is_set = degree >> place & 1 == 1
        odd, even = 2 * this * above - z, 2 * jnp.where(is_set, above, this) ** 2 - 1
        this, above = jnp.where(is_set, odd, even), jnp.where(is_set, even, odd)
    return this


def _table(z: Float[Array, " n"], order: int) -> Float[Array, "order n"]:
    """The same, to be held in memory. On a CPU the plain recurrence is ten times as fast."""
    if not on_cpu():
        return _polynomials(z, order)

    def extend(a: Array, table: Array) -> Array:
        return with_row(table, a, 2 * z * table[a - 1] - table[a - 2])

    start = jnp.ones_like(z, shape=(max(order, 2), *z.shape)).at[1].set(z)
    # Unsigned, an index need not be tested for counting from the end.
    return lax.fori_loop(np.uint32(2), np.uint32(order), extend, start)[:order]


def _tensor_product(factors: list[Array]) -> Array:
    product = factors[0]
    for factor in factors[1:]:
        product = (product[:, None] * factor[None]).reshape(-1, factor.shape[1])
    return product
