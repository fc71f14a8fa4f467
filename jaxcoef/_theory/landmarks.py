"""The singular functions of `L_K` under each mean marginal, from one factorization.

All the marginals live on one set of points: the nodes of `rho`, and some of those of the other
laws. A node that is left out gives its weight to the nearest one that is kept.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
lazy from scipy.spatial import KDTree

from .._core.hardware import require_memory
from .._sampling.problem import Problem
from .discrete import Discrete
from .host import FLOAT, noise_variance, table, tabulate
from .jumps import jumps_of

# Below this fraction of the largest, a singular value is mostly rounding.
_ROUNDING = 1e-13
# So many terms are always kept.
_CHEAP = 64

AtPoints = Float[np.ndarray, " n"]
Functions = Float[np.ndarray, "n modes"]


class Basis(NamedTuple):
    """`K(x, u) = sum(values * left(x) * right(u))`, with both sides orthonormal under `weights`."""

    weights: AtPoints
    values: Float[np.ndarray, " modes"]
    left: Functions
    right: Functions


class Landmarks:
    """A problem at those points, with at most `rank` terms of its kernel."""

    def __init__(self, problem: Problem, marginal: Discrete, rank: int) -> None:
        self.marginal, x = marginal, _points(marginal)
        require_memory(3 * len(x) ** 2 * FLOAT.itemsize, f"{len(x)} nodes", "lower nodes")
        nearest = KDTree(x).query
        self._parts = np.array([np.bincount(nearest(u)[1], w, len(x)) for u, w in marginal.parts])
        self.limit = marginal.limit @ self._parts
        self.target = tabulate(problem.target, x)
        self.variance = np.asarray(noise_variance(problem, x))
        self.jumps = jumps_of(problem.noise)
        everywhere = (self.limit + self._parts.mean(0)) / 2
        self.common = _basis(table(problem.kernel, x, x), everywhere, rank)
        # Whether more nodes would show more terms.
        self.is_full = 2 * len(self.common.values) > rank

    def weights(self, excess: np.ndarray) -> AtPoints:
        # Interpolation between the positions of a moved law can dip just below 0.
        weights = np.maximum((self.marginal.limit + excess) @ self._parts, 0)
        return weights / weights.sum()

    def basis(self, excess: np.ndarray, least: float) -> Basis:
        """Under the mean marginal with this excess, from the terms of at least this size."""
        _, values, left, right = self.common
        if len(self._parts) == 1:
            return self.common
        rank, weights = max(int(np.count_nonzero(values >= least)), _CHEAP), self.weights(excess)
        values, left, right = values[:rank], left[:, :rank], right[:, :rank]
        a, b = np.asarray(np.linalg.qr(np.sqrt(weights)[:, None] * np.stack([left, right]), "r"))
        u, s, vt = np.linalg.svd(a * values @ b.T)
        rank = _rank(s)
        u, s, vt = u[:, :rank], s[:rank], vt[:rank]
        # As integrals of the kernel, they are right where these weights have no mass too.
        to_left, to_right = (values[:, None] * side / _nonzero(s) for side in (b.T @ vt.T, a.T @ u))
        return Basis(weights, s, left @ to_left, right @ to_right)


def _points(marginal: Discrete) -> np.ndarray:
    own = marginal.measure(marginal.limit).points
    pairs = zip(marginal.parts, marginal.limit, strict=True)
    others = np.concatenate([own[:0], *(part.points for part, share in pairs if not share)])
    step = max(round(len(others) / len(own)), 1)
    return np.unique(np.vstack([own, others[np.argsort(others[:, 0])][::step]]), axis=0)


def _basis(kernel: np.ndarray, weights: AtPoints, rank: int) -> Basis:
    """By a randomized SVD, with one power step."""
    root = np.sqrt(weights)[:, None]
    matrix = root * kernel * root.T
    span = np.random.default_rng(0).standard_normal((len(matrix), min(rank, len(matrix))))
    for side in matrix, matrix.T, matrix:
        span = np.linalg.qr(side @ span)[0]
    u, s, vt = np.linalg.svd(span.T @ matrix, full_matrices=False)
    kept = slice(_rank(s))
    left, right = kernel @ (root * vt[kept].T), kernel.T @ (root * (span @ u[:, kept]))
    return Basis(weights, s[kept], left / _nonzero(s[kept]), right / _nonzero(s[kept]))


def _rank(values: np.ndarray) -> int:
    return int(np.count_nonzero(values > _ROUNDING * values[0])) or 1


def _nonzero(values: np.ndarray) -> np.ndarray:
    return np.where(values == 0, 1, values)
