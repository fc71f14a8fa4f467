"""A fixed law as nodes and weights: few enough for an SVD, and placed to suit the target."""

import math
from typing import NamedTuple

import jax
import numpy as np
from numpy.polynomial import legendre

from .._core.hardware import power_of_two
from .._quadrature.choice import rule_in_space
from .._quadrature.line import (
    ORDER,
    SCAN_CELLS,
    feature_edges,
    gauss_panels,
    graded_edges,
    interpolated,
)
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
# It is also cut while its polynomial misses this fraction of the target's variation, in L2.
_UNSEEN = 1e-6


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
    unit, weights, values = _panels(law, target, fine, ORDER)
    exact = (values * weights).sum(2).T
    sums, allowed = np.vstack([0 * exact[0], exact.cumsum(0)]), _TOLERANCE * np.abs(exact).sum(0)
    variation = np.sum((values[1] - exact[:, 1].sum() / weights.sum()) ** 2 * weights)
    visible = _UNSEEN**2 * variation + 1e-24 * exact[:, 2].sum()
    kept = np.searchsorted(fine, edges)
    while _MIDDLE * len(kept) <= 2 * MOST_NODES:
        _, masses, coarse = _panels(law, target, fine[kept], _MIDDLE)
        misses = (coarse * masses).sum(2).T - np.diff(sums[kept], axis=0)
        # Integrals alone would hide a small feature that rises as much as it falls.
        seen = interpolated(fine[kept], coarse[1], unit.ravel(), np)
        unseen = seen.reshape(unit.shape) - values[1]
        is_blind = np.add.reduceat((unseen**2 * weights).sum(1), kept[:-1]) > visible
        wrong = ((np.abs(misses) > allowed).any(1) | is_blind) & (np.diff(kept) > 1)
        if not wrong.any():
            return fine[kept]
        kept = np.union1d(kept, (kept[:-1] + kept[1:])[wrong] // 2)
    raise ValueError(f"the target has too many jumps or spikes for {MOST_NODES} nodes")


def _panels(law: CubeImage, target: Target, edges: np.ndarray, order: int) -> tuple:
    """By panel: the nodes, their weights, and there the point, the target and its square."""
    unit, weights = (part.reshape(-1, order) for part in gauss_panels(edges, order))
    # Padded to a few lengths, so that few programs are compiled.
    padded = np.resize(unit, max(2 * power_of_two(unit.size), 2**16))
    x, values = (np.asarray(v)[: unit.size].reshape(unit.shape) for v in _at(law, target, padded))
    return unit, weights, np.stack([x, values, values**2])


@jax.jit
def _at(law: CubeImage, target: Target, unit: jax.Array) -> tuple[jax.Array, jax.Array]:
    x = image(law, unit)
    return x[:, 0], tabulated(target, x)
