"""Choosing a width and `lam` for raw data, by leave-one-out among the fits that stay tame."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import pdist

from .._core import hardware
from .._core.status import raise_if_failed
from .._fitting.arguments import Arguments
from .._fitting.estimators import Tikhonov
from .._fitting.fit import fit_with, require_success
from .._fitting.influence import spectral_influence
from .._kernels.algebra import Kernel
from .._kernels.operator import Tiled
from .._sampling.data import Data
from .._solvers.auto import AutoSolver
from .._solvers.base import Job
from .._solvers.dense import DenseRidge

# Multiples of the median distance between points, and of the kernel's mean square.
WIDTHS = 2.0 ** np.arange(-7, 4)
LAMS = np.geomspace(1e-15, 1e2, 35)
# With more distinct points than this, the search runs on a sample of them.
LARGEST_SEARCH = 3000
# A fit is wild if, near the data, it leaves the range of y by this multiple of that range.
_WILD = 1.0


class Table(NamedTuple):
    """Rows with equal points, merged. Weights count repeats, of the row and of its centre."""

    x: np.ndarray
    # The weighted mean of each point's rows, and their weight, with mean 1.
    y: np.ndarray
    weights: np.ndarray
    # Each distinct row: the index of its point, its y and its weight.
    point: np.ndarray
    row_y: np.ndarray
    row_weights: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> "Table":
        kept = weights > 0
        rows, index = np.unique(np.hstack([x, y])[kept], axis=0, return_inverse=True)
        row_y, row_weights = rows[:, x.shape[1] :], np.bincount(index.ravel(), weights[kept])
        points, point = np.unique(rows[:, : x.shape[1]], axis=0, return_inverse=True)
        point, row_weights = point.ravel(), row_weights * len(points) / row_weights.sum()
        totals = np.bincount(point, row_weights)
        means = np.stack([np.bincount(point, row_weights * column) for column in row_y.T], 1)
        return cls(points, means / totals[:, None], totals, point, row_y, row_weights)

    def thinned(self, size: int) -> "Table":
        if len(self.x) <= size:
            return self
        kept = np.random.default_rng(0).permutation(len(self.x))[self.point] < size
        return Table.of(self.x[self.point], self.row_y, self.row_weights * kept)

    def data(self) -> Data:
        return _data(padded(self.x), padded(self.y), padded(self.weights), len(self.x))


def padded(array: np.ndarray, mode: Any = "edge") -> np.ndarray:
    """Rows added up to one of a few lengths, so that cross-validation reuses its compilations."""
    return np.pad(array, [(0, -len(array) % 64)] + [(0, 0)] * (array.ndim - 1), mode)


@jax.jit
def _data(x: jax.Array, y: jax.Array, weights: jax.Array, size: int) -> Data:
    return Data(x, y, weights, size, repeats=True)


class Candidate(NamedTuple):
    score: float
    lam: float
    kernel: Kernel
    coef: np.ndarray


def median_distance(x: np.ndarray) -> float:
    return float(np.median(pdist(x[:: -(-len(x) // 1000)]))) if len(x) > 1 else 1.0


def best_fit(
    kernel: Kernel, table: Table, lams: np.ndarray | None, reach: float | None
) -> Candidate:
    """The fit of least score. With `reach`, fits that are wild within it of the data are out."""
    data, size = table.data(), len(table.x)
    rng = np.random.default_rng(0)
    extremes = np.append(table.x.argmin(0), table.x.argmax(0))
    starts = table.x[np.append(rng.integers(size, size=256), np.resize(extremes, 256))]
    steps = rng.standard_normal(starts.shape)
    probes = (
        starts
        + (reach or 0) * rng.random((512, 1)) * steps / np.linalg.norm(steps, axis=1)[:, None]
    )
    grid = LAMS if lams is None else lams
    grid, status, residual, slack, left_out, coef, probed = jax.device_get(
        _diagnose(kernel, data, grid, lams is None, probes)
    )
    raise_if_failed(status, grid)

    # A row that shares its point leaves the centre behind, and only its own part of the leverage.
    share = table.row_weights / table.weights[table.point]
    fitted = table.y.T[:, table.point] - residual[..., table.point]
    shared = (table.row_y.T - fitted) / (1 - share + share * slack[..., table.point])
    errors = np.where(share < 1, shared, left_out[..., table.point])
    variance = np.average(table.row_y**2, 0, table.row_weights)
    scores = (errors**2 @ table.row_weights / np.where(variance > 0, variance, 1)).mean(1)
    if reach is not None:
        low, high = np.minimum(table.row_y.min(0), 0), np.maximum(table.row_y.max(0), 0)
        margin = _WILD * (high - low)
        wild = ((probed < low - margin) | (probed > high + margin)).any((0, 2))
        scores = np.where(wild, np.inf, scores)
    # Of fits that tie to rounding, take the smoothest.
    best = np.flatnonzero(scores <= scores.min() * (1 + 1e-9))[-1]
    return Candidate(scores[best] / size, float(grid[best]), kernel, coef[best, :, :size].T)


@jax.jit
def _diagnose(
    kernel: Kernel, data: Data, lams: jax.Array, relative: bool, probes: jax.Array
) -> tuple:
    system = DenseRidge.of(kernel, data)
    columns = system.columns
    norm = system.norm()
    lams = lams * jnp.where(relative & (norm > 0), norm**2, 1)
    influence, root = spectral_influence(system, lams), columns * data.size
    coef = influence.solution * columns[None, None] / jnp.sqrt(lams)[:, None, None]
    probed = Tiled(kernel, probes, data.x).times(coef.reshape(-1, len(root)).T)
    residual, left_out = (r / root[None, None] for r in (influence.residual, influence.left_out()))
    status = system.status(norm, lams)
    return (
        lams,
        status,
        residual,
        influence.slack,
        left_out,
        coef,
        probed.reshape(-1, *coef.shape[:2]),
    )


def large_fit(kernel: Kernel, table: Table, lam: float) -> np.ndarray:
    """The coefficients at one `lam`, without a dense factorization."""
    job = Job.of(len(table.x), table.x.shape[1], np.dtype(float), lam, outputs=table.y.shape[1])
    given = Arguments(kernel, table.x, table.y, np.asarray(lam), table.weights, job.size, job)
    # Recomputing a matrix of over 4 GiB is slower than storing it, and leaves room for the user.
    here = hardware.current()
    with hardware.planned_for(here._replace(memory=min(here.memory, 2**34))):
        auto = AutoSolver(None, kernel, given.source, job)
        # Below this lam, a Gaussian's steps grow far more slowly than the estimate of time assumes.
        auto.job = job._replace(smallest_lam=max(lam, 1e-8))
        model = fit_with(auto, Tikhonov(), given, repeats=True)
    require_success(model, lam)
    return np.asarray(model.coef)
