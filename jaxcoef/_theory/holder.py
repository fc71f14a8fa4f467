"""Hölder norms of functions, and their dual norm on measures."""

from collections.abc import Callable
from typing import Any

import numpy as np
lazy from scipy import optimize, sparse

from .._core import checks
from .._core.checks import Box
from .._solvers.expansion import spread
from .host import in_float64, of_a_point, tabulate

EXPONENTS = checks.Domain("in (0, 1]", lambda v: (v > 0) & (v <= 1))

_MOST_POINTS = 400


def probes(box: Box, count: int) -> np.ndarray:
    """Points spread over a box, with its two extreme corners."""
    low, high = box
    unit = np.linspace(0, 1, count)[:, None] if len(low) == 1 else spread(count, len(low))
    unit[0], unit[-1] = 0, 1
    return low + (high - low) * unit


def seminorm(
    values: Callable[[np.ndarray], np.ndarray], box: Box, s: float, count: int = 1025
) -> float:
    """The largest `|f(x) - f(u)| / |x - u|**s` over the columns of `values`, on pairs at many
    distances. It is infinite if it still grows at the shortest."""
    x, (low, high) = probes(box, count), box
    at_x, rng, quotients = values(x), np.random.default_rng(0), []
    for scale in 2.0 ** -np.append(np.arange(0, 6, 0.25), np.arange(6, 25, 2)):
        direction = rng.standard_normal(x.shape)
        direction *= np.linalg.norm(high - low) / np.linalg.norm(direction, axis=1, keepdims=True)
        for sign in 1, -1:
            u = np.clip(x + sign * scale * direction, low, high)
            distance = np.linalg.norm(x - u, axis=1)
            rise = np.abs(values(u) - at_x).reshape(len(x), -1).max(1)
            quotients.append((rise[distance > 0] / distance[distance > 0] ** s).max(initial=0))
    return np.inf if max(quotients[-2:]) > 1.2 * max(quotients[:-6]) else float(max(quotients))


@in_float64
def holder_norm(f: Any, s: float = 1.0, low: Any = 0.0, high: Any = 1.0) -> float:
    """An estimate from below of `sup|f| + |f|_s`, for a function of one point of a box.

    Here `|f|_s` is the largest `|f(x) - f(u)| / |x - u|**s`, for `s` in (0, 1]. It is tried on
    pairs at many distances, and is infinite if it still grows at the shortest.
    """
    s = checks.parameter("s", s, EXPONENTS)
    corners = (
        np.ravel(checks.parameter(*named, max_ndim=1)) for named in (("low", low), ("high", high))
    )
    low, high = np.broadcast_arrays(*corners)
    checks.require("high - low", high - low, checks.POSITIVE)
    function = of_a_point(f, len(low))
    largest = np.abs(tabulate(function, probes((low, high), 4097))).max()
    return float(largest) + seminorm(lambda x: tabulate(function, x), (low, high), s, 4097)


def dual_norm(points: Any, weights: Any, s: float = 1.0) -> float:
    """The largest `sum(weights * f(points))` with `sup|f| + |f|_s <= 1`, by a linear program.

    Every pair of points is a constraint, so at most 400 distinct points are allowed, except in one
    dimension with `s = 1`, where neighbours suffice.
    """
    s, points = (
        checks.parameter("s", s, EXPONENTS),
        np.asarray(checks.points("points", points), float),
    )
    weights = np.ravel(checks.real_array("weights", weights))
    if len(weights) != len(points):
        raise ValueError(
            f"weights must have one entry for each of {len(points)} points, got {len(weights)}"
        )
    checks.require("points", points, checks.FINITE)
    checks.require("weights", weights, checks.FINITE)
    points, index = np.unique(points, axis=0, return_inverse=True)
    weights, n = np.bincount(index.ravel(), weights), len(points)
    if not weights.any():
        return 0.0
    if points.shape[1] == 1 and s == 1:
        first, second = np.arange(n - 1), np.arange(1, n)
    elif n <= _MOST_POINTS:
        first, second = np.triu_indices(n, 1)
    else:
        raise ValueError(f"points must hold at most {_MOST_POINTS} distinct points, got {n}")

    # The unknowns are f at each point, then its bound b, then its seminorm l.
    eye, reach = (
        sparse.eye_array(n, format="csr"),
        np.linalg.norm(points[first] - points[second], axis=1) ** s,
    )
    blocks = [[sign * eye, -np.ones((n, 1)), None] for sign in (1, -1)]
    blocks += [[sign * (eye[first] - eye[second]), None, -reach[:, None]] for sign in (1, -1)]
    matrix = sparse.block_array([*blocks, [None, np.ones((1, 1)), np.ones((1, 1))]])
    scale = np.abs(weights).max()
    result = optimize.linprog(
        np.append(-weights / scale, [0, 0]),
        matrix,
        np.append(np.zeros(matrix.shape[0] - 1), 1.0),
        bounds=[(None, None)] * n + [(0, None)] * 2,
    )
    return float(-result.fun * scale)


def binned_dual_norm(points: np.ndarray, weights: np.ndarray, s: float) -> float:
    """`dual_norm` of a measure on the line with many atoms, each shared between two grid points."""
    cells = 1024 if s == 1 else 96
    position = (points[:, 0] - points.min()) / (np.ptp(points) or 1) * cells
    below = np.minimum(position.astype(int), cells - 1)
    up = weights * (position - below)
    binned = np.bincount(below, weights - up, cells + 1) + np.bincount(below + 1, up, cells + 1)
    return dual_norm(np.linspace(points.min(), points.max(), cells + 1), binned, s)
