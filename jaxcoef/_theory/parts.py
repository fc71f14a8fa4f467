"""A fixed law as nodes and weights: few enough for an SVD, and placed to suit the target."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import legendre

from .._core.hardware import power_of_two
from .._quadrature.choice import rule_in_space
from .._quadrature.line import ORDER, SCAN_CELLS, feature_edges, gauss_panels, graded_edges
from .._quadrature.rule import Target, image, tabulated
from .._sampling.laws import CubeImage, Law
from .host import FLOAT

# On a line the nodes increase, and this many at either end lie far in the tails.
TAIL = 24
MOST_NODES = 8192
# The orders of the panels on a line: in the middle, and in the tails.
_MIDDLE, _ENDS = 12, 6
# A panel is cut while its integrals miss the fine rule's by this fraction of their whole size.
_TOLERANCE = 1e-8


class Part(NamedTuple):
    points: np.ndarray
    weights: np.ndarray


def part_of(law: Law, target: Target, nodes: int) -> Part:
    if isinstance(law, CubeImage) and law.dim == 1:
        unit, weights = _on_a_line(law, target, nodes)
    else:
        count = nodes if isinstance(law, CubeImage) else 4 * nodes
        rule, is_adapted = rule_in_space(law, target, max(count, 256), FLOAT)
        if is_adapted or law.dim > 2:
            weights = np.ravel(rule.weights) / np.sum(rule.weights)
            return Part(np.asarray(rule.points)[weights > 0], weights[weights > 0])
        # One Gauss grid is far more accurate than four with as many nodes in all.
        z, w = legendre.leggauss(math.isqrt(nodes))
        unit, weights = (np.stack(np.meshgrid(z, z), -1) + 1) / 2, np.kron(w, w)
    return Part(np.asarray(_image(law, unit)), weights.ravel() / weights.sum())


_image = jax.jit(image)


def _on_a_line(law: CubeImage, target: Target, nodes: int) -> tuple[np.ndarray, np.ndarray]:
    panels = max(nodes // _MIDDLE - 16, 4)
    edges = graded_edges(panels, deep=law.bounds() is None)
    ends = (len(edges) - panels - 5) // 2
    middle = _resolved(law, target, edges[ends:-ends])
    pieces = (edges[: ends + 1], _ENDS), (middle, _MIDDLE), (edges[-ends - 1 :], _ENDS)
    unit, weights = map(np.hstack, zip(*(gauss_panels(*piece) for piece in pieces), strict=True))
    return unit[weights > 0], weights[weights > 0]


def _resolved(law: CubeImage, target: Target, edges: np.ndarray) -> np.ndarray:
    """These edges, and those of a sweep's fine rule that it takes to give that rule's integrals."""
    cuts = np.asarray(feature_edges(law, target, SCAN_CELLS, FLOAT))
    fine = np.concatenate([edges, cuts, np.linspace(0, 1, 4097)])
    fine = np.unique(fine[(fine >= edges[0]) & (fine <= edges[-1])])
    exact = _integrals(law, target, fine, ORDER)
    sums, allowed = np.vstack([0 * exact[0], exact.cumsum(0)]), _TOLERANCE * np.abs(exact).sum(0)
    kept = np.searchsorted(fine, edges)
    while _MIDDLE * len(kept) <= 2 * MOST_NODES:
        misses = _integrals(law, target, fine[kept], _MIDDLE) - np.diff(sums[kept], axis=0)
        wrong = (np.abs(misses) > allowed).any(1) & (np.diff(kept) > 1)
        if not wrong.any():
            return fine[kept]
        kept = np.union1d(kept, (kept[:-1] + kept[1:])[wrong] // 2)
    raise ValueError(f"the target has too many jumps or spikes for {MOST_NODES} nodes")


def _integrals(law: CubeImage, target: Target, edges: np.ndarray, order: int) -> np.ndarray:
    # Padded to a few lengths, so that few programs are compiled.
    padding = max(2 * power_of_two(len(edges)), 1024) - len(edges)
    return np.asarray(_by_panel(law, target, np.pad(edges, (0, padding), "edge"), order))[
        : len(edges) - 1
    ]


@partial(jax.jit, static_argnums=3)
def _by_panel(law: CubeImage, target: Target, edges: jax.Array, order: int) -> jax.Array:
    """Each panel's integrals of the point, the target and its square."""
    unit, weights = gauss_panels(edges, order)
    x = image(law, unit)
    values = tabulated(target, x)
    return (jnp.stack([x[:, 0], values, values**2]) * weights).reshape(3, -1, order).sum(2).T
