"""`(N + lam) t = g` for every `lam` and output, in a few passes over the matrix.

A preconditioner depends on `lam`, but one subspace can serve all. Each round preconditions every
residual, keeps the leading directions of those, and takes their products with `N` in one pass.
Every `lam` is then solved by Galerkin's method on all the directions so far.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core import progress, tolerances
from .._core.filters import Filter
from .._core.numerics import matmul, nonzero, norm
from .._core.workarounds import any_in_batch, product_after_loop
from .derivative import Lams, Path
from .ridge import probes
from .spectrum import Spectrum, eigh, row_products, survives_squaring, tikhonov, whitener

Rows = Float[Array, "width n"]

# The most values of lam whose residuals guide a fit.
_GUIDES = 96
# A filter's error is a sum of its residuals at all larger lam. This many stand for those.
_LARGER = 12


class _State(NamedTuple):
    passes: Array
    basis: Float[Array, "capacity n"]
    # The products of the basis with `N`, and with those.
    images: Float[Array, "capacity n"]
    small: Float[Array, "capacity capacity"]
    weights: Float[Array, "count lams outputs capacity"]
    residuals: Float[Array, "count lams outputs n"]
    # Each residual over what it may be.
    excess: Float[Array, "count lams outputs"]


def width(filter: Filter, lams: int, outputs: int) -> int:
    """The directions in a pass. On a CPU, eight cost about as much as two."""
    return min(8 * min(outputs, 4), filter.count * (lams + _LARGER * (filter.order > 1)) * outputs)


def galerkin(
    times: Callable[[Rows], Rows],
    spectrum: Spectrum,
    g: Path,
    scales: Float[Array, " outputs"],
    lam: Lams,
    filter: Filter,
    passes: int,
) -> tuple[Float[Array, "count lams outputs n"], Bool[Array, "lams outputs"]]:
    """The filter's rows for `b = g`, and whether each converged.

    Args:
        times: the products with `N`, which is symmetric and has a norm of about 1 at most.
        spectrum: roughly that of `N`.
        g: the right sides, for all `lam` or for each, with entries of moderate size.
        scales: the first power's error is small beside these, as well as beside its own length.
        lam: the shifts. If any is too small, no pass is made.
        filter: what to apply.
        passes: the most passes.
    """
    outputs, n = g.shape[1:]
    # The solution is smooth in lam, so a long path needs no more directions than a short one.
    is_long = len(lam) > _GUIDES and len(g) == 1
    guides, goal = (jnp.geomspace(lam.min(), lam.max(), _GUIDES), 0.3) if is_long else (lam, 1)
    if filter.order > 1:
        guides = jnp.append(guides, jnp.geomspace(2 * lam.min(), 1e3 * lam.max(), _LARGER))
    shape, directions = (filter.count, len(guides), outputs), width(filter, len(lam), outputs)
    capacity, threshold = directions * passes, tolerances.SUBSPACE_STOP(lam.dtype) * lam.min()

    def step(s: _State) -> _State:
        corrections = spectrum.preconditioned(s.residuals, guides)
        rows = _directions(s.basis, corrections, s.excess / goal, directions)
        s = _solved(_extended(s, rows, times(rows)), g, scales, guides, filter)
        progress.report_digits(s.excess.max() * threshold, threshold)
        return s

    def zeros(*shape: int) -> Array:
        return jnp.zeros_like(g, shape=shape)

    start = _State(
        passes=jnp.zeros((), jnp.int32),
        basis=zeros(capacity, n),
        images=zeros(capacity, n),
        small=zeros(capacity, capacity),
        weights=zeros(*shape, capacity),
        residuals=zeros(*shape, n) + g[None],
        excess=zeros(*shape) + 2,
    )
    most = jnp.where(any_in_batch(~survives_squaring(lam)), 0, passes)
    end = lax.while_loop(lambda s: (s.passes < most) & any_in_batch(s.excess > goal), step, start)
    if guides is not lam:
        end = _solved(end, g, scales, lam, filter)
    return product_after_loop(end.weights, end.basis), (end.excess <= 1).all(0)


def _directions(basis: Array, corrections: Array, excess: Array, count: int) -> Rows:
    """Orthonormal, and orthogonal to the basis. Those that add nothing are 0."""

    def beyond_basis(rows: Array) -> Array:
        return rows - matmul(row_products(rows, basis), basis)

    rows = corrections.reshape(-1, corrections.shape[-1])
    rows = beyond_basis(rows / nonzero(norm(rows))[:, None])
    # The residuals that have furthest to go lead, but must not drown the others.
    excess = jnp.nan_to_num(excess.ravel())
    urgency = jnp.where(excess > 1, (excess / excess.max()) ** 0.25, 0)
    rows *= (urgency / nonzero(jnp.linalg.norm(rows, axis=1)))[:, None]
    if len(rows) > 8 * count:
        rows = matmul(probes(8 * count, len(rows), rows.dtype), rows)
    rows = beyond_basis(matmul(whitener(row_products(rows, rows), count), rows))
    return matmul(whitener(row_products(rows, rows), count, least=0.25), rows)


def _extended(s: _State, rows: Rows, images: Rows) -> _State:
    def put(whole: Array, part: Array, axis: int = 0) -> Array:
        return lax.dynamic_update_slice_in_dim(whole, part, s.passes * len(rows), axis)

    basis = put(s.basis, rows)
    products = row_products(images, basis)
    small = put(put(s.small, products), products.T, 1)
    return s._replace(passes=s.passes + 1, basis=basis, images=put(s.images, images), small=small)


def _solved(s: _State, g: Path, scales: Array, lam: Lams, filter: Filter) -> _State:
    squares, vectors = eigh(s.small)
    along, gains = row_products(g, s.basis), tikhonov(squares, filter.pole(lam)[:, None])
    rows = filter.rows(matmul(along, vectors) * gains, lambda t: t * gains, lam)
    stacked = row_products(rows, vectors)
    # Within the subspace the equations hold, so a residual is what lies outside it.
    inside = matmul(stacked, s.small).at[0].subtract(along)
    residuals = (matmul(inside, s.basis) - matmul(stacked, s.images)).at[0].add(g)

    # The error is at most the residual over lam.
    lengths, stop = norm(stacked), tolerances.SUBSPACE_STOP(lam.dtype)
    allowed = stop * lam[None, :, None] * lengths.at[0].min(scales[None])
    # A residual at rounding level is as small as that of any other method.
    allowed = jnp.maximum(allowed, 16 * jnp.finfo(lam.dtype).eps * lengths)
    misses = norm(residuals)
    excess = jnp.where(misses == 0, 0, misses / allowed)
    return s._replace(weights=stacked, residuals=residuals, excess=excess)
