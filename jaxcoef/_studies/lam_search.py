"""A grid of `lam` that holds the best one at every size, found by a short sweep."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._core import checks
from .._fitting.positive import kernel_scale
from .._sampling.problem import Problem, sample, staged

# The trial and the study have equally many values, so they share their compilation.
_COLUMNS, REPLICATES = 25, 8
# Decades of `lam / sup|k|**2` to try, by bytes per number. Moments serve the first range.
_RANGES = {8: [(-9.75, 2.25), (-14.0, -2.0)], 4: [(-6.0, 3.0)]}
# Decades to keep on either side of the trial's best values.
_MARGIN = 1.5


def limit_scale(key: jax.Array, problem: Problem, dtype: np.dtype) -> float:
    """`sup|k|**2` under the limit marginal."""
    with checks.precision(dtype):
        limit = Problem(problem.kernel, lambda x: x[0], problem.marginal.settled())
        return float(kernel_scale(staged(problem, dtype).kernel, sample(key, limit, 512)[0]))


def best_grid(
    trial: Callable[[np.ndarray], list[Any]],
    is_quick: Callable[[np.ndarray], bool],
    scale: float,
    dtype: np.dtype,
) -> np.ndarray:
    """`trial(lams)` gives a `Sweep` for each problem. Smaller `lam` are tried if `is_quick`."""
    # Quarter decades, so that rounding in a scale does not change the grid.
    unit = np.round(4 * np.log10(scale)) / 4
    (low, high), *deeper = [(unit + a, unit + b) for a, b in _RANGES[dtype.itemsize]]
    best = _best(trial, low, high)
    for floor, ceiling in deeper:
        if best.min() < low + _MARGIN and is_quick(np.logspace(floor, ceiling, _COLUMNS)):
            best, low = np.where(best < low + _MARGIN, _best(trial, floor, ceiling), best), floor
    low, high = np.round(4 * np.array([max(best.min() - _MARGIN, low), best.max() + _MARGIN])) / 4
    return np.logspace(low, high, _COLUMNS)


def _best(trial: Callable[[np.ndarray], list[Any]], low: float, high: float) -> np.ndarray:
    lams = np.logspace(low, high, _COLUMNS)
    return np.log10([lams[study.best_column] for study in trial(lams)])
