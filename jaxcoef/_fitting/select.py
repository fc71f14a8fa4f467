"""Choosing `lam` from the data alone."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._core import checks, tolerances
from .._core.placement import on_device_of_data
from .._core.status import raise_if_failed
from .._kernels.algebra import KernelLike
from .._solvers.auto import AutoSolver
from .._solvers.base import Solver
from .arguments import Arguments
from .centres import over
from .estimators import Estimator, with_solver
from .fit import fit_with, require_success
from .folds import Folds, Latest, Part
from .influence import CLOSED_FORMS, require_criterion
from .scale import lam_scale
from .scores import score as closed_form
from .scores import streamed_score
from .users_function import as_estimator

# The longest that one fit may take, by estimate, in a search of smaller lam.
_PATIENCE_SECONDS = 120


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """The `lam` of least score, the fit there, and how it was chosen.

    Attributes:
        lam: the chosen value.
        lams: the grid.
        scores: the mean squared error of prediction at each of `lams`, or for `Huber` its own
            loss. It is NaN where a fit on the default grid failed.
        model: the fit of all the data at `lam`. It predicts NumPy arrays, in the dtype of the fit.
        criterion: the criterion that was used.
    """

    lam: float
    lams: np.ndarray
    scores: np.ndarray
    model: Any
    criterion: str

    @property
    def at_edge(self) -> bool:
        """Whether `lam` is an end of the values served, so that a better one may lie beyond."""
        served = self.lams[~np.isnan(self.scores)]
        return self.lam in (served.min(), served.max())

    def __repr__(self) -> str:
        edge = ", at an end of the grid" * self.at_edge
        return f"Selection(lam={self.lam:.3g}{edge}, criterion={self.criterion!r})"


@on_device_of_data
def select(
    kernel: KernelLike,
    x: Any,
    y: Any,
    lams: Any = None,
    criterion: str = "loo",
    *,
    weights: Any = None,
    centres: Any = None,
    folds: int = 5,
    holdout: float = 0.2,
    solver: Solver | None = None,
    estimator: Any = None,
    dtype: Any = np.float64,
) -> Selection:
    """Choose `lam` by cross-validation, and fit there.

    It runs on the host, so it cannot be traced. Inside a compiled call, use `estimators.Selected`.

    Args:
        kernel: as in `fit`, like `x`, `y`, `weights` and `centres`.
        lams: the grid. By default, four values a decade from `sup|k|**2` down to 1e-12 of it.
            Past 4096 rows it stops near 1e-9, and goes on if the best lies there and a fit is
            estimated to take under two minutes.
        criterion: "loo", "gcv", "kfold", or "holdout", which scores on the latest rows and so suits
            drifting data. "loo" and "gcv" are exact up to 4096 rows or centres, and at any size
            with `solver=Dense()` or where `LowRank()` serves the whole grid. Elsewhere they give
            way to "kfold".
        folds: for "kfold". Each run of that many rows gives one to each fold, in a random turn.
        holdout: for "holdout", the fraction of the rows to score on.
        solver: as in `fit`, like `estimator`. For an estimator other than the default and
            `Nystrom`, "loo" and "gcv" give way to "kfold", and the default grid stops at 1e-9 of
            its own scale.
        dtype: float64 or float32, whatever JAX's own setting is.

    Returns:
        A `Selection`, with the chosen `lam`, every score, and the model.

    Example:
        >>> import jaxcoef as jc, numpy as np
        >>> x = np.linspace(0, 1, 32)
        >>> chosen = jc.select(jc.kernels.Gaussian(0.3), x, x**2 + 0.01 * (-1) ** np.arange(32))
        >>> chosen.criterion, round(float(chosen.model(0.5)), 2)
        ('loo', 0.25)
    """
    dtype, estimator = checks.driver_dtype(dtype), over(centres, as_estimator(estimator))
    criterion = require_criterion(criterion)
    if estimator.selects:
        raise ValueError(f"{estimator.name} picks its own lam; pass it to fit")
    with checks.precision(dtype):
        x, y = (np.asarray(a) if isinstance(a, jax.Array) else a for a in (x, y))
        given = Arguments.checked(kernel, x, y, 1.0, weights, estimator=estimator, dtype=dtype)
        rows = given.job.size
        some = slice(None, None, rows // 2**20 + 1)
        scale = float(lam_scale(estimator, given.kernel, given.x[some], given.y[some]))
        fits = checks.count("folds", folds, 2) + 1

        def solver_for(grid: np.ndarray) -> AutoSolver:
            job = given.job._replace(smallest_lam=grid.min(), lams=len(grid), replicates=fits)
            return with_solver(estimator, solver, given.kernel, given.source, job)[1]

        if lams is None:
            grid, auto, deeper = _default_grids(scale, estimator, dtype, solver_for)
        else:
            grid = np.ravel(np.asarray(checks.regularization("lams", lams)))
            auto, deeper = solver_for(grid), None

        def score(grid: np.ndarray, auto: AutoSolver) -> tuple[np.ndarray, str]:
            """The scores, and the criterion that gave them."""
            if (form := CLOSED_FORMS.get(criterion)) and estimator.is_tikhonov:
                if auto.factorizes:
                    values, status = closed_form(form, estimator, given.at(grid))
                    if lams is not None or status.all():
                        raise_if_failed(status, grid)
                    return np.asarray(values), criterion
                if linear := auto.exact_moments():
                    values, status = streamed_score(
                        form, linear, given.kernel, given.source, given.at(grid).lam
                    )
                    if not np.any(status):
                        return np.asarray(values), criterion
            splits = _latest(rows, holdout) if criterion == "holdout" else _folds(rows, folds)
            held_out = _cross_validate(given, grid, splits, estimator, auto, lams is None)
            return held_out, "holdout" if criterion == "holdout" else "kfold"

        scores, used = score(grid, auto)
        if deeper is not None and np.nanargmin(scores) == 0:
            # The quick grid was too short. A kernel that expands takes few steps at any lam.
            patient = solver_for(deeper)
            job = patient.job._replace(smallest_lam=1e-6 * scale) if auto.linear else patient.job
            if patient.choose(job).seconds(job) <= _PATIENCE_SECONDS:
                grid, auto = deeper, patient
                scores, used = score(grid, auto)
        lam = float(grid[np.nanargmin(scores)])
        model = _fit(given, lam, estimator, auto)
        require_success(model, lam)
        return Selection(lam, grid, scores, jax.device_get(model), used)


def _default_grids(
    scale: float, estimator: Estimator, dtype: np.dtype, solver_for: Callable[..., AutoSolver]
) -> tuple[np.ndarray, AutoSolver, np.ndarray | None]:
    """A grid and its solver; and if that grid was cut short to save time, the whole one."""

    def down_to(floor: float) -> np.ndarray:
        floor = max(floor, estimator.floor(dtype))
        return scale * np.geomspace(floor, 1, 1 - 4 * round(np.log10(floor)))

    by_moments = 10 * tolerances.MOMENTS_FLOOR(dtype)
    least, quick = (
        (tolerances.ALWAYS_SERVED(dtype), 1e-8) if estimator.power == 2 else (by_moments, 1e-6)
    )
    grid, auto = down_to(by_moments), solver_for(down_to(by_moments))
    if not auto.choose(auto.job).streams:
        grid = down_to(least if auto.factorizes else max(least, quick))
        auto = solver_for(grid)
    whole = down_to(least)
    return grid, auto, whole if len(whole) > len(grid) and not auto.asked else None


def _fit(given: Arguments, lam: Any, estimator: Estimator, auto: AutoSolver) -> Any:
    given = given.at(lam).cut_for(estimator)
    return fit_with(auto, estimator.staged(given.job), given)


def _folds(size: int, folds: int) -> Folds:
    if folds > size:
        raise ValueError(f"folds must be at most the {size} rows, got {folds}")
    return Folds(checks.count("folds", folds, 2))


def _latest(size: int, holdout: float) -> Latest:
    latest = Latest(checks.parameter("holdout", holdout, checks.OPEN_UNIT))
    if latest.kept(0, size).size < 1:
        raise ValueError(f"holdout = {holdout} leaves none of the {size} rows to fit")
    return latest


def _rows(part: Part, most: int) -> np.ndarray:
    return np.asarray(_places(part.places, most))[: int(part.size)]


@partial(jax.jit, static_argnums=1)
def _places(places: Any, count: int) -> jax.Array:
    return places(jnp.arange(count))


def _cross_validate(
    given: Arguments,
    lams: np.ndarray,
    splits: Folds | Latest,
    estimator: Estimator,
    auto: AutoSolver,
    skips_failures: bool,
) -> np.ndarray:
    x, y = given.x, given.y
    weights = np.ones(len(x)) if given.weights is None else np.asarray(given.weights[:])
    kept = splits.kept(0, len(x)).size
    held_out = [_rows(splits.held(fold, len(x)), len(x) - kept) for fold in range(splits.count)]
    if not any(weights[held].any() for held in held_out):
        raise ValueError("weights are 0 on every held-out row, so there is nothing to score")
    total, staged = np.zeros(len(lams)), estimator.staged(given.job._replace(size=kept))
    for fold, held in enumerate(held_out):
        model = _fit(
            _only(given, weights, _rows(splits.kept(fold, len(x)), kept)), lams, estimator, auto
        )
        if not (skips_failures and model.ok.any()):
            require_success(model, lams)
        for rows in np.array_split(held, -(-len(held) // 2**16)):
            misses = (np.asarray(model(x[rows])) - y[rows]).reshape(len(lams), len(rows), -1)
            total += (
                np.asarray(staged.held_out_loss(x[rows], misses.swapaxes(0, 1))).T @ weights[rows]
            )
    if np.isnan(total).all():
        raise ValueError("no lam gives finite predictions on every held-out row")
    return total / sum(map(len, held_out))


def _only(given: Arguments, weights: np.ndarray, rows: np.ndarray) -> Arguments:
    if given.job.centres:
        # The rows may be in a file, and the centres stay, so a weight of 0 leaves a row out.
        kept = np.zeros(len(weights), given.job.dtype)
        kept[rows] = weights[rows] * (len(weights) / len(rows))
        return given._replace(weights=kept)
    chosen = None if given.weights is None else weights[rows].astype(given.job.dtype)
    return given._replace(x=given.x[rows], y=given.y[rows], weights=chosen, size=len(rows))
