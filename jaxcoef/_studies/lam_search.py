"""A grid of `lam` that holds the best one at every size, found by a short sweep."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from .._core import checks, tolerances
from .._core.function import replaced
from .._fitting.scale import lam_scale
from .._sampling.problem import sample
from . import hosts
from .grid import Grid, make_grid
from .plan import Arm, Method, Request, plan

# The trial and the study have equally many values, so they share their compilation.
_COLUMNS, _REPLICATES = 25, 8
_TRIAL_TOL = 5e-2


class _Search(NamedTuple):
    # The ranges to try in turn, in decades from the scale of lam.
    ranges: list[tuple[float, float]]
    # The decades to keep below the trial's best values.
    margin: float
    # The longest that a replicate may take, by estimate, in a search below the first range.
    seconds: float


# A grid's cost rises steeply as lam falls, so that search goes down only as far as it must.
_ON_A_GRID = _Search([(-6.0, 2.0), (-8.0, -2.0), (-9.75, -3.75)], 1.0, 300.0)
_MARGIN, _QUICK_SECONDS = 1.5, 30.0


def limit_scale(key: jax.Array, arm: Arm, dtype: np.dtype) -> float:
    """The scale of `lam` under the limit marginal."""
    with checks.precision(dtype):
        limit = replaced(arm.problem, marginal=arm.problem.marginal.settled(), noise=None)
        return float(lam_scale(arm.estimator, limit.kernel, *sample(key, limit, 512)))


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
        studies = trial.values() if isinstance(trial, Mapping) else [trial]
        return np.log10([lams[study.best_column] for study in studies])

    def seconds_between(low: float, high: float) -> float:
        grid = make_grid(sizes, np.logspace(low, high, _COLUMNS))
        plans = _plans(arms, grid, request)
        pairs = (pair for methods in plans for pair in zip(methods, grid.sizes, strict=True))
        return sum(method.seconds(size, grid.lams) for method, size in pairs) or np.inf

    # Hosts may round differently, and all must sweep one grid.
    scale = _in_quarters(np.log10(hosts.gather(max(limit_scale(key, a, dtype) for a in arms))[0]))
    search = _Search(tolerances.SEARCHED_DECADES(dtype), _MARGIN, _QUICK_SECONDS)
    if may_approximate(arms, sizes, 10 ** (scale + np.array(search.ranges[0])), request):
        search = _ON_A_GRID
    ranges = scale + np.array(search.ranges)
    if least := min(arm.estimator.floor(dtype) for arm in arms):
        ranges = np.maximum(ranges[:1], scale + np.log10(least))
    (low, high), *deeper = ranges
    best = best_between(low, high)
    for floor, ceiling in deeper:
        is_low = best < low + search.margin
        if is_low.any() and seconds_between(floor, ceiling) < search.seconds:
            best, low = np.where(is_low, best_between(floor, ceiling), best), floor
    low, high = _in_quarters(np.array([max(best.min() - search.margin, low), best.max() + _MARGIN]))
    return hosts.gather(np.logspace(low, high, _COLUMNS))[0]


def may_approximate(arms: list[Arm], sizes: Any, lams: np.ndarray, request: Request) -> bool:
    """Whether a study would take a grid, or else be refused."""
    if not (request.solver.tolerance if request.solver else request.tol):
        return False
    plans = _plans(arms, make_grid(sizes, lams), request)
    return not plans or any(method.solver.tolerance for methods in plans for method in methods)


def _plans(arms: list[Arm], grid: Grid, request: Request) -> list[list[Method]]:
    """There are none if the trial would be refused."""
    try:
        return plan(arms, grid.sizes, grid.lams, request, _REPLICATES)
    except ValueError:
        return []


def _in_quarters(decades: np.ndarray) -> np.ndarray:
    """Rounded, so that a change in the last digits does not change the grid."""
    return np.round(4 * decades) / 4
