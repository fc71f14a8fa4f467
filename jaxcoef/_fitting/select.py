"""Choosing `lam` from the data alone."""

import contextlib
import dataclasses
from typing import Any

import jax
import numpy as np

from .._core import checks
from .._core.placement import on_device_of_data
from .._kernels.algebra import KernelLike
from .._solvers import moments, operator
from .._solvers.base import Solver
from .._solvers.default import require_solver
from .._solvers.dense import Dense
from .._solvers.expansion import NotExpandableError
from .._solvers.krylov import Krylov
from .._solvers.low_rank import LowRank
from .arguments import Arguments
from .fit import fit
from .model import Model
from .positive import kernel_scale
from .scores import gcv_error, loo_error

_SCORES = {"loo": loo_error, "gcv": gcv_error}
# Beyond this size a factorization takes longer than five fits.
_LARGEST_DENSE = 4096
# The longest that one fit may take, by estimate, in a search of smaller lam.
_PATIENCE_SECONDS = 120


@dataclasses.dataclass(frozen=True, eq=False)
class Selection:
    """The `lam` of least score, the fit there, and how it was chosen.

    Attributes:
        lam: the chosen value.
        lams: the grid.
        scores: the mean squared error of prediction at each of `lams`.
        model: the fit of all the data at `lam`. It predicts NumPy arrays, in the dtype of the fit.
        criterion: the criterion that was used.
    """

    lam: float
    lams: np.ndarray = dataclasses.field(repr=False)
    scores: np.ndarray = dataclasses.field(repr=False)
    model: Model = dataclasses.field(repr=False)
    criterion: str

    @property
    def at_edge(self) -> bool:
        """Whether `lam` is an end of the grid, so that a better one may lie beyond it."""
        return self.lam in (self.lams.min(), self.lams.max())


@on_device_of_data
def select(
    kernel: KernelLike,
    x: Any,
    y: Any,
    lams: Any = None,
    criterion: str = "loo",
    *,
    weights: Any = None,
    folds: int = 5,
    holdout: float = 0.2,
    solver: Solver | None = None,
    dtype: Any = np.float64,
) -> Selection:
    """Choose `lam` by cross-validation, and fit there.

    Args:
        kernel: as in `fit`, like `x`, `y` and `weights`.
        lams: the grid. By default, four values a decade from `sup|k|**2` down to 1e-12 of it.
            Past 4096 rows it stops near 1e-9, and goes on if the best lies there and a fit is
            estimated to take under two minutes.
        criterion: "loo", "gcv", "kfold", or "holdout", which scores on the latest rows and so suits
            drifting data. "loo" and "gcv" need a dense factorization: past 4096 rows they give way
            to "kfold", unless `solver` is `Dense()`.
        folds: for "kfold". The folds are random, with a fixed seed.
        holdout: for "holdout", the fraction of the rows to score on.
        solver: by default, `LowRank` on a large sample if the kernel allows, and else as in `fit`.
        dtype: float64 or float32, whatever JAX's own setting is.
    """
    if criterion not in ("loo", "gcv", "kfold", "holdout"):
        raise ValueError(f"criterion must be 'loo', 'gcv', 'kfold' or 'holdout', got {criterion!r}")
    require_solver(solver)
    dtype = checks.driver_dtype(dtype)
    with checks.precision(dtype):
        x, y = (np.asarray(checks.real_array(*named), float) for named in (("x", x), ("y", y)))
        grid = None if lams is None else np.ravel(np.asarray(checks.regularization("lams", lams)))
        given = Arguments.checked(kernel, x, y, 1.0, weights)
        size, is_automatic = len(x), lams is None and solver is None
        large = size > _LARGEST_DENSE and not isinstance(solver, Dense)
        if large and criterion in _SCORES:
            criterion = "kfold"
        scale = float(kernel_scale(given.kernel, given.x))
        if large and solver is None:
            lowest = _grid(scale, LowRank(), dtype, large) if grid is None else grid
            with contextlib.suppress(NotExpandableError):
                solver = LowRank().prepare(given.kernel, given.x, lowest)

        def score(grid: np.ndarray, solver: Solver | None) -> Any:
            if criterion in _SCORES:
                return _SCORES[criterion](
                    given.kernel, given.x, given.y, grid, weights=given.weights
                )
            splits = _folds(size, folds) if criterion == "kfold" else _latest(size, holdout)
            return _cross_validate(given, grid, splits, solver)

        grid = _grid(scale, solver, dtype, large) if grid is None else grid
        scores = score(grid, solver)
        if large and is_automatic and np.argmin(scores) == 0:
            # The quick grid was too short. A kernel that expands takes few steps at any lam.
            job = given.job._replace(smallest_lam=1e-6 if solver else 1e-12)
            if Krylov().seconds(job) <= _PATIENCE_SECONDS:
                grid, solver = _grid(scale, None, dtype, large=False), None
                scores = score(grid, solver)
        lam = float(grid[np.argmin(np.asarray(scores))])
        model = fit(given.kernel, given.x, given.y, lam, weights=given.weights, solver=solver)
        return Selection(lam, grid, np.asarray(scores), jax.device_get(model), criterion)


def _grid(scale: float, solver: Solver | None, dtype: np.dtype, large: bool) -> np.ndarray:
    if isinstance(solver, LowRank):
        floor = 10 * moments.FLOOR[dtype.itemsize]
    else:
        floor = max(10 * operator.FLOOR[dtype.itemsize], 1e-8 if large else 1e-12)
    return scale * np.geomspace(floor, 1, 1 - 4 * round(np.log10(floor)))


def _folds(size: int, folds: int) -> list[np.ndarray]:
    if checks.count("folds", folds, 2) > size:
        raise ValueError(f"folds must be at most the {size} rows, got {folds}")
    return np.array_split(np.random.default_rng(0).permutation(size), folds)


def _latest(size: int, holdout: float) -> list[np.ndarray]:
    first = size - max(round(checks.parameter("holdout", holdout, checks.OPEN_UNIT) * size), 1)
    if first < 1:
        raise ValueError(f"holdout = {holdout} leaves none of the {size} rows to fit")
    return [np.arange(first, size)]


def _cross_validate(
    given: Arguments, lams: np.ndarray, splits: list[np.ndarray], solver: Solver | None
) -> np.ndarray:
    x, y = given.x, given.y
    weights = np.ones(len(x)) if given.weights is None else np.asarray(given.weights)
    if not any(weights[held].any() for held in splits):
        raise ValueError("weights are 0 on every held-out row, so there is nothing to score")
    total = np.zeros(len(lams))
    for held in splits:
        # Every fold has the first one's shapes, so the fit compiles once.
        order = np.append(np.delete(np.arange(len(x)), held), held)[: len(x) - len(splits[-1])]
        chosen = None if given.weights is None else weights[order]
        size = len(x) - len(held)
        model = fit(
            given.kernel, x[order], y[order], lams, weights=chosen, size=size, solver=solver
        )
        squares = np.square(np.asarray(model(x[held])) - y[held]).reshape(len(lams), len(held), -1)
        total += squares.mean(2) @ weights[held]
    return total / sum(map(len, splits))
