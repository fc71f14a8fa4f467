"""A grid of `lam` that holds the best one at every size, found by a short sweep."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .._core import checks, tolerances
from .._fitting.scale import lam_scale
from .._sampling.problem import Problem, sample
from . import hosts
from .grid import make_grid
from .plan import Arm, Request, plan

# The trial and the study have equally many values, so they share their compilation.
_COLUMNS, _REPLICATES = 25, 8
# Decades to keep on either side of the trial's best values.
_MARGIN = 1.5
_TRIAL_TOL = 2e-2
# The longest that a replicate may take, by estimate, in a search below the first range.
_QUICK_SECONDS = 30.0


def limit_scale(key: jax.Array, arm: Arm, dtype: np.dtype) -> float:
    """The scale of `lam` under the limit marginal."""
    with checks.precision(dtype):
        limit = Problem(arm.problem.kernel, lambda x: x[0], arm.problem.marginal.settled())
        return float(lam_scale(arm.estimator, limit.kernel, sample(key, limit, 512)[0]))


def searched_lams(
    sweep: Callable[..., Any],
    key: jax.Array,
    arms: list[Arm],
    sizes: Any,
    request: Request,
    max_seconds: float | None,
) -> np.ndarray:
    """One grid for all the arms and sizes. Each trial gets a quarter of `max_seconds`."""
    # A trial only has to find the best lam, which so small a change in the error does not move.
    request = request._replace(tol=request.tol and max(request.tol, _TRIAL_TOL), needs_modes=False)
    solver, dtype, tol, _ = request
    options = {"solver": solver, "dtype": dtype, "tol": tol, "progress": False}
    options["max_seconds"] = max_seconds and max_seconds / 4

    def best_between(low: float, high: float) -> np.ndarray:
        lams = np.logspace(low, high, _COLUMNS)
        # A trial's own failures are no news: they mark where the grid must end.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            trial = sweep(lams, _REPLICATES, **options)
        return np.log10([lams[study.best_column] for study in trial.values()])

    def is_quick(low: float, high: float) -> bool:
        grid = make_grid(sizes, np.logspace(low, high, _COLUMNS))
        try:
            plans = plan(arms, grid.sizes, grid.lams, request, _REPLICATES)
        except ValueError:
            return False
        pairs = (pair for methods in plans for pair in zip(methods, grid.sizes, strict=True))
        return sum(method.seconds(size, grid.lams) for method, size in pairs) < _QUICK_SECONDS

    # Hosts may round differently, and all must sweep one grid.
    scale = hosts.gather(max(limit_scale(key, arm, dtype) for arm in arms))[0]
    (low, high), *deeper = _in_quarters(np.log10(scale)) + np.array(
        tolerances.SEARCHED_DECADES(dtype)
    )
    best = best_between(low, high)
    for floor, ceiling in deeper:
        if (is_low := best < low + _MARGIN).any() and is_quick(floor, ceiling):
            best, low = np.where(is_low, best_between(floor, ceiling), best), floor
    low, high = _in_quarters(np.array([max(best.min() - _MARGIN, low), best.max() + _MARGIN]))
    return hosts.gather(np.logspace(low, high, _COLUMNS))[0]


def _in_quarters(decades: np.ndarray) -> np.ndarray:
    """Rounded, so that a change in the last digits does not change the grid."""
    return np.round(4 * decades) / 4
