"""Gauss panels on the unit interval, cut wherever the target or the law has a narrow feature."""

import functools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from numpy.polynomial import legendre

from .._core import tolerances
from .._core.checks import is_traced
from .._core.numerics import nonzero, norm
from .._sampling.laws import CubeImage
from .rule import Rule, Target, image, shells_of, tabulated

ORDER = 8
# The scan reads four points in each of at least this many cells, and keeps the roughest.
SCAN_CELLS, _KEPT = 2**15, 256
# Each round of refinement cuts this many intervals in four.
_ROUNDS, _CUT = 5, 128
# The panels and the order of each of the quick rule's two groups.
_QUICK = (31, 10), (38, 9)


def line_rules(
    law: CubeImage, target: Target, count: int, dtype: np.dtype, quick: bool
) -> tuple[Rule, ...]:
    """A rule of about `count` nodes and more at any features, after a `quick` one if asked."""
    cuts = feature_edges(law, target, max(count, SCAN_CELLS), dtype)
    edges = graded_edges(count // ORDER, deep=True).astype(dtype)
    units, weights = _nodes(edges, cuts)
    short, plain, cut, is_plain = _candidates(edges, units, weights, *_sampled(law, target, units))
    full = plain if not is_traced(is_plain) and is_plain else cut
    return (short, full) if quick else (full,)


@jax.jit
def _nodes(edges: Array, cuts: Array) -> tuple[list[Array], list[Array]]:
    """Places and weights: for the quick rule, and for the full one without and with the cuts."""
    quick = [gauss_panels(graded_edges(panels), order) for panels, order in _QUICK]
    rules = (
        jnp.array(np.concatenate(quick, 1), cuts.dtype),
        gauss_panels(edges, ORDER),
        gauss_panels(jnp.sort(jnp.append(edges, cuts)), ORDER),
    )
    return [rule[0] for rule in rules], [rule[1] for rule in rules]


@jax.jit
def _sampled(law: CubeImage, target: Target, units: list[Array]) -> tuple[Array, Array]:
    """Apart from the rest, which then need not be compiled again for another problem."""
    x = image(law, jnp.concatenate([unit.ravel() for unit in units]))
    return x, tabulated(target, x)


@jax.jit
def _candidates(
    edges: Array, units: list[Array], weights: list[Array], x: Array, values: Array
) -> tuple[Rule, Rule, Rule, Array]:
    """The three rules, and whether the cuts change nothing."""
    ends = np.cumsum([unit.size for unit in units])[:-1]
    shells = [None] + [shells_of(unit[..., None]) for unit in units[1:]]
    points, targets = jnp.split(x, ends), jnp.split(values, ends)
    short, plain, cut = map(Rule.of, points, weights, targets, shells, strict=True)
    null = jnp.asarray(legendre.legval(legendre.leggauss(ORDER)[0], np.eye(ORDER)[-1]), edges.dtype)
    plain, cut = plain._replace(null=null), cut._replace(null=null)

    def unseen(rule: Rule, edges: Array) -> Array:
        """The L2 norm of what the first group's panels miss of the target. Means alone would
        hide a small feature that rises as much as it falls."""
        values = rule.target[: rule.weights.shape[1]].reshape(len(edges) - 1, -1)
        missed = interpolated(edges, values, units[2][0]) - cut.target[:, 0]
        missed = lax.stop_gradient(missed * jnp.sqrt(cut.weights[0]))
        return jnp.where(_alike(rule, cut), norm(missed), jnp.inf)

    short = short._replace(
        unseen=unseen(short, jnp.asarray(graded_edges(_QUICK[0][0]), edges.dtype))
    )
    return short, plain, cut, ~cut.doubts(cut.size, unseen(plain, edges), 0.0)


def interpolated(edges: Any, values: Any, unit: Any, xp: Any = jnp) -> Any:
    """At these places, each panel's polynomial through its row of values at Gauss nodes."""
    order = values.shape[1]
    to_powers = np.linalg.inv(np.vander(legendre.leggauss(order)[0])).astype(edges.dtype)
    panel = xp.clip(xp.searchsorted(edges, unit) - 1, 0, len(values) - 1)
    widths = xp.diff(edges)
    place = 2 * (unit - edges[panel]) / xp.where(widths > 0, widths, 1)[panel] - 1
    # Less their mean, since powers amplify rounding.
    means = values.mean(1, keepdims=True)
    powers = ((values - means)[:, None] * to_powers[None]).sum(-1)[panel]
    return functools.reduce(lambda total, term: total * place + term, powers.T) + means[panel, 0]


def _alike(rule: Rule, reference: Rule) -> Array:
    """Whether each group gives the reference's means of the target, of the point, and of their
    squares. The point passes through `arctan`, so that a law's tails do not take over."""
    rule, reference = lax.stop_gradient((rule, reference))
    size = nonzero(reference.size)
    low, high = reference.points[np.array([1, 3]) * len(reference.points) // 4, 0]

    def means(rule: Rule) -> Array:
        place = jnp.arctan((rule.points[:, 0] - low) / nonzero(high - low))
        values = jnp.stack([rule.target[:, 0] / size, place]).reshape(2, *rule.weights.shape)
        return (jnp.vstack([values, values**2]) * rule.weights[None]).sum(-1)

    return (jnp.abs(means(rule) - means(reference)) <= tolerances.ALIKE_RULES(size.dtype)).all()


@partial(jax.jit, static_argnums=(2, 3))
def feature_edges(law: CubeImage, target: Target, cells: int, dtype: np.dtype) -> Array:
    """Edges in the unit interval that close in on jumps, cusps and spikes."""
    law, target = lax.stop_gradient((law, target))
    steps = np.linspace(0, 1, 5, dtype=dtype)[None]

    def watched(probes: Float[Array, "n 5"]) -> Float[Array, "n 5 2"]:
        x = image(law, probes)
        return jnp.stack([x[:, 0], tabulated(target, x)], 1).reshape(*probes.shape, 2)

    def roughest(probes: Array, values: Array, count: int) -> Array:
        roughness = jnp.nan_to_num(jnp.abs(jnp.diff(values, 4, axis=1))[:, 0] / sizes).sum(1)
        return probes[lax.top_k(roughness, count)[1]]

    def refine(probes: Float[Array, "cut 5"], _: None) -> tuple[Array, Array]:
        quarters = probes[:, :-1].reshape(-1, 1) + jnp.diff(probes).reshape(-1, 1) * steps
        return roughest(quarters, watched(quarters), _CUT), probes[:, 1:-1]

    probes = (jnp.arange(cells, dtype=dtype)[:, None] + steps) / cells
    values = watched(probes)
    # Each value is measured by its own variation, so that the units of x and y do not matter.
    middles = values[:, 2]
    sizes = nonzero(jnp.abs(middles - middles.mean(0, keepdims=True)).mean(0, keepdims=True))
    kept = roughest(probes, values, _KEPT)
    return jnp.append(kept[:, ::4], lax.scan(refine, kept[:_CUT], length=_ROUNDS)[1])


def graded_edges(panels: int, deep: bool = False) -> np.ndarray:
    """Equal panels of [0, 1], and ever shorter ones at the ends, where a law has its tails.

    `deep` ones go on to the last number before 1.
    """
    fourths = np.arange(3, (54 - np.log2(panels)) / 2 if deep else 15)
    tails = np.concatenate([2.0 ** -np.arange(1, 5), 4.0**-fourths]) / panels
    return np.sort(np.concatenate([np.linspace(0, 1, panels + 1), tails, 1 - tails]))


def gauss_panels(edges: Any, order: int) -> tuple[Any, Any]:
    z, w = (v.astype(edges.dtype)[None] for v in legendre.leggauss(order))
    half = (edges[1:] - edges[:-1])[:, None] / 2
    return (edges[:-1, None] + half * (1 + z)).reshape(1, -1), (half * w).reshape(1, -1)
