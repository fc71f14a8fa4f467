"""The fit of one target: its loss, its predictions and its intervals."""

from typing import Any, NamedTuple

import numpy as np

from .._kernels.algebra import Kernel
from .scaling import quantiles
from .search import Candidate, Search, Shape, reach
from .smoothers import solved, values
from .table import Table

# Huber's scale over the median absolute residual. Under Gaussian noise it keeps 95% efficiency.
_HUBER = 1.345 / 0.6745
_HUBER_STEPS = 50
# Predictions may leave the range of `y` by this fraction of it.
_OVERSHOOT = 0.25
_ANYWHERE = -np.inf, np.inf


class Target(NamedTuple):
    """Its `shape` holds no kernel, since a traced one cannot be pickled."""

    shape: Shape
    # As the kernel sees them.
    centres: np.ndarray
    coef: np.ndarray
    intercept: float
    # What keeps predictions tame: a box for the points as the kernel sees them, and a range.
    box: tuple = _ANYWHERE
    limits: tuple = _ANYWHERE
    # The rows' leave-one-out residuals, their weights, and how many observations they are.
    misses: Any = None

    def predict(self, kernel: Kernel, x: np.ndarray) -> np.ndarray:
        points = np.clip(self.shape(x), *self.box)
        return self.finished(values(kernel, points, self.centres, self.coef[None])[0])

    def finished(self, sums: np.ndarray) -> np.ndarray:
        return np.clip(sums, *self.limits) + self.intercept

    def interval(self, level: float) -> tuple[float, float]:
        """The residuals between which a new one falls with this chance, if it is like them."""
        misses, weights, count = self.misses
        if (share := (1 + level) / 2 * (1 + 1 / count)) > 1:
            return _ANYWHERE
        return -quantiles(-misses, weights, share).item(), quantiles(misses, weights, share).item()


class Found(NamedTuple):
    target: Target
    lam: float
    # The points that are its centres, as they were given.
    centres: np.ndarray
    # For each row that was given, its prediction by the fit without it.
    left_out: np.ndarray
    huber_scale: float


def fit_target(search: Search, table: Table, has_intercept: bool, is_robust: bool) -> Found:
    observed, scale = table.y, np.inf
    y = _fenced(observed, table.weights) if is_robust else observed
    intercept = float(np.average(y, 0, table.weights)) * has_intercept
    # In units of its size, so that no square overflows.
    unit = np.abs(y - intercept).max() or 1.0
    observed, y = (observed - intercept) / unit, (y - intercept) / unit
    best = search.best(table._replace(y=y))
    if is_robust:
        starts = [_cleaned(search, best, y, observed)]
        # Values beyond the fences may be no outliers, if the features predict them.
        if (y != (whole := observed.clip(-1e6, 1e6))).any():
            starts.append(_cleaned(search, search.best(table._replace(y=whole)), whole, observed))
        # Least squares on these values has the solution of Huber's loss on the observed ones.
        y = min(starts, key=lambda start: start.loss).y
        best = search.best(table._replace(y=y))
        y, scale, lam, _ = _cleaned(search, best, y, observed)
        best = best._replace(lam=lam)
        y = _at_optimum(best, y, observed, scale)
    smoother, kept = best.smoother, slice(None) if best.centres is None else best.centres
    (coef,), _, (left_out,), _ = smoother.path(y, np.array([best.lam]))
    if best.centres is not None and (search.exact or search.lams is not None):
        kept, centres = (slice(None), None) if search.exact else (kept, smoother.centres)
        search.say("solving")
        coef = solved(smoother.kernel, smoother.table._replace(y=y), best.lam, centres)

    points = smoother.table.points
    target = Target(best.shape._replace(kernel=None), points[kept], unit * coef, intercept)
    if search.keeps_tame:
        ends = np.array([min(y.min(), 0), max(y.max(), 0)])
        limits = unit * (ends + _OVERSHOOT * np.ptp(ends) * np.array([-1, 1]))
        target = target._replace(box=reach(points, best.unexplained), limits=tuple(limits))
    left_out = target.finished(unit * left_out)
    # The search has made these residuals small, by about this much for each number that it chose.
    freedom = best.freedom + (search.finds_width + (search.lams is None)) / table.observations
    misses = (table.y - left_out) * min(np.exp(1.5 * freedom), 1.5)
    target = target._replace(misses=(misses, table.votes, table.observations))
    return Found(target, best.lam, table.points[kept], left_out[table.row], unit * scale)


def _fenced(y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    low, high = quantiles(y, weights, [0.1, 0.9])
    return y.clip(2 * low - high, 2 * high - low) if high > low else y


class _Cleaned(NamedTuple):
    # Each value, moved to within the scale of what the others predict.
    y: np.ndarray
    scale: float
    lam: float
    # The mean size of the leave-one-out residuals.
    loss: float


def _cleaned(search: Search, best: Candidate, y: np.ndarray, observed: np.ndarray) -> _Cleaned:
    lam, weights = best.lam, best.smoother.table.weights
    for _ in range(4):
        left_out = best.smoother.path(y, np.array([lam])).left_out[0]
        scale = _HUBER * quantiles(np.abs(observed - left_out), weights, 0.5).item()
        y = left_out + np.clip(observed - left_out, -scale, scale)
        lam = search.scored(best.shape, best.smoother, y).lam
    return _Cleaned(y, scale, lam, weights @ np.abs(observed.clip(-1e6, 1e6) - left_out))


def _at_optimum(best: Candidate, y: np.ndarray, observed: np.ndarray, scale: float) -> np.ndarray:
    for _ in range(_HUBER_STEPS):
        fitted = best.smoother.fitted(y, best.lam)
        last, y = y, fitted + np.clip(observed - fitted, -scale, scale)
        if np.abs(y - last).mean() <= 1e-6 * scale:
            break
    return y
