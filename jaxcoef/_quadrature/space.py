"""Rules in two dimensions or more, and for a law that can only be drawn from.

Each starts from plain nodes, and looks at the target on far more points. If those show what the
plain nodes would miss, half of the nodes move there, by importance sampling from that pool.
"""

import functools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtr
from jax.scipy.stats import norm as normal
from jaxtyping import Array, Bool, Float, Int
from numpy.polynomial import legendre
lazy from scipy.stats import qmc

from .._core import tolerances
from .._core.checks import is_traced
from .._core.hardware import power_of_two
from .._core.numerics import fixed_key, matmul, nonzero, norm
from .._sampling.laws import CubeImage, Law, Uniform
from .._sampling.rows import Row
from .rule import Rule, Target, image, shells_of, tabulated

_GROUPS = 8
# A pool has this many points for each node, within a cap on its numbers.
_POOL, _POOL_NUMBERS = 32, 2**23
# The least side of the grid on which a plane is scanned.
_SIDE = 512
# The fewest plain nodes that the target's extreme values may rest on.
_FEWEST_NODES = 8

Pool = Float[Array, "groups pool"]


def plane_rule(law: CubeImage, target: Target, count: int, dtype: np.dtype) -> tuple[Rule, Array]:
    """The rule, and whether it differs from the plain one."""
    order = math.isqrt(count // 4) + 2
    side = max(_SIDE, power_of_two(8 * order))
    plain, tails, unresolved = _gauss_grids(law, target, order, side, dtype)
    rule = _either(
        unresolved,
        lambda: _on_features(law, target, tails, _cells(side), order, dtype),
        lambda: plain,
    )
    return rule, tails | unresolved


def cube_rule(law: CubeImage, target: Target, count: int, dtype: np.dtype) -> tuple[Rule, Array]:
    """The same for three dimensions or more."""
    each = 2 ** round(math.log2(count / _GROUPS))
    pool = each * max(min(_POOL, power_of_two(_POOL_NUMBERS / (count * law.dim))), 1)
    return _from_cube(law, target, sobol(law.dim, _GROUPS, pool, dtype), each)


@partial(jax.jit, static_argnums=(2, 3))
def sampler_rule(law: Law, target: Target, count: int, dtype: np.dtype) -> tuple[Rule, Array]:
    """The same from draws alone, under a key that no user is likely to sample with."""
    each, key = count // _GROUPS, fixed_key(0x5EED5EED)
    pool = each * max(min(_POOL, _POOL_NUMBERS // (count * law.dim)), 1)

    def draws(law: Law, numbers: Array) -> Array:
        return tabulated(lambda i: law.draw(Row.of(key, i[0], dtype)), numbers.reshape(-1, 1))

    x = draws(lax.stop_gradient(law), jnp.arange(_GROUPS * pool))
    values = tabulated(lax.stop_gradient(target), x).reshape(_GROUPS, pool)
    # Rank each draw by its most remote coordinate, keeping the side that it lies on.
    scaled = in_spreads(x, x[:1024])
    remote = jnp.take_along_axis(scaled, jnp.abs(scaled).argmax(1)[:, None], 1)
    by_rank = 1 + np.minimum(np.arange(pool), np.arange(pool)[::-1])
    depth = jnp.asarray(by_rank, dtype)[remote.reshape(values.shape).argsort(1).argsort(1)]
    # A quarter of the nodes go to the target's extremes, and a quarter to the tails, equally many
    # for each doubling of their depth.
    extreme = _unit_mean(_excess(values, each, 0.01)) + _unit_mean(_excess(values, each, 0.1))
    extreme += _unit_mean(_off_trend(x, values, each))
    scores = extreme / 3 + 2 + _unit_mean(1 / depth)
    # Each node stands for draws that lie close together, so it has nearly their accuracy.
    order = z_order(scaled).reshape(values.shape).argsort(1)
    ranks, weights = _systematic(jnp.take_along_axis(scores, order, 1), each)
    picks = jnp.take_along_axis(order, ranks, 1)
    numbers = picks + pool * jnp.arange(_GROUPS)[:, None]
    depths = jnp.take_along_axis(depth, picks, 1)
    shells = jnp.stack([depths <= 4, (depths > 4) & (depths <= 64)])
    x = draws(law, numbers)
    rule = Rule.of(x, _unit_sum(weights), tabulated(target, x), shells)
    return rule._replace(draws=jnp.array(_GROUPS * pool, dtype)), jnp.array(True)


@partial(jax.jit, static_argnums=(2, 3, 4))
def _gauss_grids(
    law: CubeImage, target: Target, order: int, side: int, dtype: np.dtype
) -> tuple[Rule, Array, Array]:
    """Four Gauss grids; whether there are tails; and whether the grids miss some of the target.

    No two sides share an order, or a symmetric problem would hide its error.
    """
    tails = has_tails(law, target, dtype)

    def warp(t: Array) -> tuple[Array, Array]:
        if isinstance(law, Uniform):
            return _into_tails(t, tails, 2)
        # A law that is not uniform has a steep quantile function at its ends.
        graded = t**3 * (10 - 15 * t + 6 * t**2), 30 * (t * (1 - t)) ** 2
        return jax.tree.map(partial(jnp.where, tails), _into_tails(t, tails, 2), graded)

    def axis(fewer: int) -> tuple[np.ndarray, np.ndarray]:
        z, w = legendre.leggauss(order - fewer)
        return np.pad((z + 1) / 2, (0, fewer), "edge"), np.pad(w / 2, (0, fewer))

    # Each pair of parities occurs once, since orders of one parity err alike near the middle.
    axes = jnp.array([[axis(n) for n in pair] for pair in [(0, 6), (7, 1), (3, 4), (2, 5)]], dtype)
    nodes, slopes = warp(axes[:, :, 0])
    unit, weights = jax.vmap(_product)(nodes, slopes * axes[:, :, 1])
    missed = norm(_residual(law, target, warp, order - 8, side, dtype).ravel())
    return _rule(law, target, unit, weights), tails, missed > tolerances.UNRESOLVED_TARGET(dtype)


@partial(jax.jit, static_argnums=(4, 5))
def _on_features(
    law: CubeImage,
    target: Target,
    tails: Array,
    cells: Int[Array, "4 pool 2"],
    order: int,
    dtype: np.dtype,
) -> Rule:
    side = math.isqrt(cells.shape[1])
    warp = partial(_into_tails, tails=tails, dim=2)
    squares = jnp.square(_residual(law, target, warp, order // 2, side, dtype))
    # The scan sees a feature only at the middles of the cells, so its neighbours count too.
    squares = lax.reduce_window(squares, -jnp.inf, lax.max, (3, 3), (1, 1), "SAME")
    picks, weights = _half_and_half(squares[cells[..., 0], cells[..., 1]], order**2)
    # Each group's pool is a regular grid, at an offset of its own.
    offsets = np.array([[1, 3], [3, 7], [5, 1], [7, 5]], dtype)[:, None] / 8
    unit, slopes = warp((jnp.take_along_axis(cells, picks[..., None], 1) + offsets) / side)
    return _rule(law, target, unit, _unit_sum(weights * slopes.prod(-1)))


@partial(jax.jit, static_argnums=3)
def _from_cube(
    law: CubeImage, target: Target, pool: Float[Array, "groups pool d"], each: int
) -> tuple[Rule, Array]:
    tails = has_tails(law, target, pool.dtype)
    unit, slopes = lax.cond(
        tails, lambda: _into_tails(pool, tails, law.dim), lambda: (pool, jnp.ones_like(pool))
    )
    masses = slopes.prod(-1)
    x = lax.stop_gradient(image(law, unit))
    values = lax.stop_gradient(tabulated(target, x)).reshape(masses.shape)
    extremes, strays = _unit_mean(_excess(values, each, 0.01) * masses), _off_trend(x, values, each)
    is_rare = jnp.square(extremes).mean() > _GROUPS * each / _FEWEST_NODES
    # More nodes than that are still too few for a feature that holds much of the target's variance.
    is_rare |= _variance_beyond(values, masses, each, 0.01) > 0.01
    is_tall = _variance_beyond(values, masses, each, 0.1) > 0.5
    # In the tails every target leaves its trend, and the nodes go there anyway.
    has_strays = (strays * (masses > 0.1)).any()
    peaked = is_rare | is_tall | has_strays
    scores = is_rare * extremes + has_strays * _unit_mean(strays * masses)
    scores += is_tall * _unit_mean(_excess(values, each, 0.1) * masses)
    picks, weights = _half_and_half(scores, each)
    picks = jnp.where(peaked, picks, jnp.arange(each)[None])
    weights = jnp.where(peaked, weights, 1) * jnp.take_along_axis(masses, picks, 1)
    unit = jnp.take_along_axis(unit, picks[..., None], 1)
    return _rule(law, target, unit, _unit_sum(weights)), tails | peaked


def _rule(law: CubeImage, target: Target, unit: Array, weights: Array) -> Rule:
    x = image(law, unit)
    return Rule.of(x, weights, tabulated(target, x), shells_of(unit))


def _either(condition: Array, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """`lax.cond`, which compiles only the branch that runs if the condition is known."""
    if is_traced(condition):
        return lax.cond(condition, first, second)
    return first() if condition else second()


def has_tails(law: CubeImage, target: Target, dtype: np.dtype) -> Bool[Array, ""]:
    """Whether the point or the target still grows in the last 1e-4 of any axis of the cube."""
    along = np.array([0, 1e-4, 0.01, 0.99, 1 - 1e-4, 1])[:, None, None]
    axes = np.vstack([np.eye(law.dim), np.ones(law.dim)])[None]
    x = lax.stop_gradient(image(law, jnp.asarray(axes * along + (1 - axes) * 0.4, dtype)))
    point, value = (v.reshape(6, law.dim + 1, -1) for v in (x, tabulated(target, x)))

    def growth(v: Array) -> Array:
        return jnp.maximum(norm(v[0] - v[1]), norm(v[5] - v[4]))

    unbounded = law.bounds() is None and (growth(point) > 0.25 * norm(point[3] - point[2])).any()
    return unbounded | (growth(value) > jnp.abs(value[1:5]).max()).any()


def _into_tails(t: Array, tails: Array, dim: int) -> tuple[Array, Array]:
    """If there are `tails`, a map of [0, 1] that sends a share of it to every depth that the
    dtype reaches, and its slope. The share is small in many dimensions, where slopes multiply."""
    reach, share = tolerances.NORMAL_REACH(t.dtype), 1.5 / dim
    span = math.asinh(reach / 2)
    table = jnp.linspace(-reach, reach, 2**15, dtype=t.dtype)
    places = (1 - share) * ndtr(table) + share * (1 + jnp.arcsinh(table / 2) / span) / 2
    z = jnp.interp(t, places, table)
    slope = 1 / (1 - share + share / (2 * span * jnp.hypot(2, z) * normal.pdf(z)))
    return jnp.where(tails, ndtr(z), t), jnp.where(tails, slope, 1)


def _product(nodes: Float[Array, "2 n"], weights: Float[Array, "2 n"]) -> tuple[Array, Array]:
    return jnp.stack(jnp.meshgrid(*nodes, indexing="ij"), -1).reshape(-1, 2), jnp.kron(*weights)


def _residual(
    law: CubeImage, target: Target, warp: Callable, degree: int, side: int, dtype: np.dtype
) -> Float[Array, "side side"]:
    """On a fine grid, what polynomials of this degree miss of the target, over its norm."""
    middles = (np.arange(side) + 0.5) / side
    nodes, slopes = warp(jnp.asarray(np.stack([middles, middles]), dtype))
    unit, weights = _product(nodes, slopes)
    values = lax.stop_gradient(tabulated(target, image(law, unit))) * jnp.sqrt(weights)
    values = (values / nonzero(norm(values))).reshape(side, side)
    basis = np.linalg.qr(legendre.legvander(2 * middles - 1, degree)).Q.astype(dtype)
    return values - matmul(basis, matmul(matmul(matmul(basis.T, values), basis), basis.T))


def _excess(values: Pool, each: int, share: float) -> Pool:
    """The square of how far each value lies past the quantiles of the first ones at this share."""
    low, high = jnp.quantile(values[:, :each], jnp.array([share, 1 - share], values.dtype))
    excess = jnp.nan_to_num(values - jnp.clip(values, low, high), posinf=0, neginf=0)
    return jnp.square(excess / nonzero(jnp.abs(excess).max()))


def _variance_beyond(values: Pool, masses: Pool, each: int, share: float) -> Array:
    """What lies past the quantiles at this share, over the variance of what lies within them."""
    low, high = jnp.quantile(values[:, :each], jnp.array([share, 1 - share], values.dtype))
    usual = jnp.clip(values, low, high)
    beyond, within = (
        (jnp.square(v) * masses).sum() for v in (values - usual, usual - usual.mean())
    )
    return jnp.where(beyond > 0, beyond / within, 0)


def _off_trend(x: Float[Array, "groups*pool d"], values: Pool, each: int) -> Pool:
    """The square of how far each value strays from a quartic trend, past what is usual."""
    usual = x.reshape(*values.shape, -1)[0, :each]
    middle = usual.mean(0)
    spread = nonzero(jnp.abs(usual - middle[None]).mean(0))
    directions = np.random.default_rng(0).normal(size=(x.shape[1], 64)) / math.sqrt(x.shape[1])

    def terms(point: Array) -> Array:
        z = (point - middle) / spread
        z = z / jnp.hypot(z, 6)
        ridges = (0.5 + matmul(z, directions.astype(x.dtype))) ** 4
        return jnp.hstack([1, ridges, *(z[:32] ** power for power in (1, 2, 3))])

    values = jnp.nan_to_num(values - values[0, :each].mean(), posinf=0, neginf=0)
    # A tall feature must not bend the trend.
    low, high = jnp.quantile(values[0, :each], jnp.array([0.05, 0.95], x.dtype))
    tamed = jnp.clip(values[0, :each], 2 * low - high, 2 * high - low)
    trend = jnp.linalg.lstsq(jax.vmap(terms)(usual), tamed)[0]
    strays = jnp.abs(values - tabulated(lambda p: matmul(terms(p), trend), x).reshape(values.shape))
    # A trend is worst in the corners, and is never better than rounding.
    least = 16 * jnp.quantile(strays[:, :each], 0.95) + 1e-3 * (high - low)
    return jnp.square(jnp.maximum(strays - least, 0) / nonzero(strays.max()))


def in_spreads(x: Float[Array, "n d"], usual: Float[Array, "m d"]) -> Float[Array, "n d"]:
    """From the median of the usual points, in units of the range that holds most of them."""
    low, middle, high = jnp.quantile(usual, jnp.array([0.05, 0.5, 0.95], x.dtype), 0)[:, None]
    return (x - middle) / nonzero(high - low)


def z_order(scaled: Float[Array, "n d"]) -> Int[Array, " n"]:
    """Each point's place on a curve that fills space: its coordinates' bits, interleaved."""
    unit, dim = 0.5 + 0.5 * scaled / (0.25 + jnp.abs(scaled)), scaled.shape[1]
    cells = jnp.minimum(unit * 2**30, 2**30 - 128).astype(jnp.int32)
    bits = [(cells[:, i % dim] >> (29 - i // dim) & 1) << (29 - i) for i in range(30)]
    return sum(bits[1:], bits[0])


def _half_and_half(scores: Pool, count: int) -> tuple[Int[Array, "groups count"], Array]:
    """The first points of each pool and as many again by their scores, with their weights."""
    scores, plain = _unit_mean(scores), count // 2
    first = jnp.broadcast_to(jnp.arange(plain), (len(scores), plain))
    picks = jnp.hstack([first, _systematic(scores, count - plain)[0]])
    return picks, 1 / (plain + (count - plain) * jnp.take_along_axis(scores, picks, 1))


def _systematic(scores: Pool, count: int) -> tuple[Int[Array, "groups count"], Array]:
    """One point from each equal part of the scores' sum, and the inverse of its score."""
    jitter = np.random.default_rng(0).random((len(scores), count))
    steps, sums = ((np.arange(count) + jitter) / count).astype(scores.dtype), scores.cumsum(1)
    picks = jnp.minimum(jax.vmap(jnp.searchsorted)(sums, steps * sums[:, -1:]), sums.shape[1] - 1)
    return picks, 1 / jnp.take_along_axis(scores, picks, 1)


def _unit_mean(scores: Pool) -> Pool:
    mean = scores.mean(1, keepdims=True)
    return jnp.where(mean > 0, scores / nonzero(mean), 1)


def _unit_sum(weights: Array) -> Array:
    return weights / weights.sum(1, keepdims=True)


@functools.lru_cache(4)
def sobol(dim: int, groups: int, count: int, dtype: np.dtype) -> np.ndarray:
    """Independently scrambled Sobol points. The first half of a set is a set too."""
    return np.array([qmc.Sobol(dim, rng=seed).random(count) for seed in range(groups)], dtype)


def _cells(side: int) -> np.ndarray:
    """Every cell of the grid once, in orders whose first cells are spread evenly."""
    return (sobol(2, 4, side**2, np.dtype(float)) * side).astype(np.int16)
