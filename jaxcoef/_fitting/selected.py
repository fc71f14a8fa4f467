"""Choosing `lam` from each sample, inside a compiled call."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._core import hardware
from .._core.function import replaced
from .._core.numerics import matmul
from .._core.status import Status, first_failure, flag
from .._sampling.data import Data
from .._sampling.source import Sample
from .._sampling.views import Picked
from .._solvers.auto import LARGEST_FACTORIZED
from .._solvers.base import Job, Solver
from .._solvers.derivative import Lams
from .._solvers.fits import Fit, Nodes
from .estimators import Estimator, Training
from .folds import Folds, Latest, Part
from .influence import CLOSED_FORMS, require_criterion, scored, totals_along
from .users_function import as_estimator
from .wrappers import Wrapper


class Selected(Wrapper):
    """An estimator that picks its own `lam` from the grid, by cross-validation on each sample.

    It gives one fit, however many values the grid has, and reports the choice as the extra "lam".
    A sweep of it has one column. The choice is discrete, so `expected_error` has no derivative.

    Args:
        criterion: as in `select`, with 5 folds, or the latest fifth held out. "loo" and "gcv"
            serve the paper's estimator and `Nystrom`. They give way to "kfold" for any other, on a
            grid of splines, and past 4096 rows unless `LowRank` serves.
        estimator: by default, the paper's.

    Example:
        >>> import jaxcoef as jc, numpy as np
        >>> x, own = np.linspace(0, 1, 30), jc.estimators.Selected("loo")
        >>> model = jc.fit(jc.kernels.Gaussian(0.3), x, x**2, [1e-4, 1e-2, 1], estimator=own)
        >>> f"{model.extras['lam']:.0e}"
        '1e-04'
    """

    selects = True
    derivatives = 0
    criterion: str = eqx.field(static=True)
    # If the estimator is staged for one size: the same, for the rows that a split keeps.
    trial: Estimator | None = eqx.field(repr=False)

    def __init__(self, criterion: str = "loo", estimator: Any = None) -> None:
        self.criterion, self.estimator = require_criterion(criterion), as_estimator(estimator)
        self.trial = None
        if self.estimator.selects:
            raise ValueError(f"{self.estimator.name} picks its own lam already")

    @property
    def name(self) -> str:
        runs = "holdout" if self.criterion == "holdout" else "kfold"
        return (
            f"Selected({self.criterion if self._has_closed_form else runs}, {self.estimator.name})"
        )

    @property
    def _splits(self) -> Folds | Latest:
        return Latest(0.2) if self.criterion == "holdout" else Folds(5)

    def _may_factorize(self, size: int, centres: int) -> bool:
        is_small = min(size, centres or size) <= LARGEST_FACTORIZED
        return self._has_closed_form and is_small

    @property
    def _has_closed_form(self) -> bool:
        return self.criterion in CLOSED_FORMS and self.estimator.is_tikhonov

    def unselected(self) -> Estimator:
        return self.estimator

    def program_at(self, size: int) -> Any:
        return self.estimator.program_at(size), self._may_factorize(size, self.centre_count(size))

    def job(self, job: Job) -> Job:
        inner = self.estimator.job(job)._replace(devices=1)
        if not self._may_factorize(job.size, inner.centres):
            return inner._replace(solves=inner.solves * (self._splits.count + 1))
        side = min(job.size, inner.columns)
        held = inner.held + 9.0 * side**2 * job.dtype.itemsize
        return inner._replace(solves=2 if inner.centres else 2 + side / 20, held=held)

    def staged(self, job: Job) -> Estimator:
        if not self.reads_rows:
            return self._staged(job, estimator=job)
        kept = job._replace(size=max(self._splits.kept(0, job.size).size, 1))
        return self._staged(job, estimator=job._replace(lams=1), trial=kept)

    def fit(self, sample: Training, lams: Lams) -> Fit:
        whole, solver = sample.sample, sample.solver
        if whole.known:
            lam, status = whole.known["lam"], flag(False, Status.OK)
        else:
            scores, status = self._scores(*_fixed(whole, lams, solver))
            best = jnp.where(jnp.isfinite(scores), scores, jnp.inf).argmin()
            lost = flag(~jnp.isfinite(scores[best]), Status.BELOW_PRECISION)
            lam, status = lams[best][None], first_failure(status.max(), lost)
        fit = self.estimator.fitted(whole, lam, solver)
        extras = fit.extras | {"lam": lam}
        return replaced(fit, status=first_failure(status, fit.status), extras=extras)

    def _scores(self, sample: Sample, lams: Lams, solver: Solver) -> tuple[Lams, Array]:
        centres = len(sample.centres.points) if sample.centres else 0
        if self._has_closed_form and (directions := solver.directions(sample, lams)):
            totals, status = totals_along(directions, sample, lams), directions.status
        elif self._may_factorize(sample.source.capacity, centres) and not solver.tolerance:
            totals, status = (fits := scored(sample)).by_spectrum(lams), fits.status(lams)
        else:
            return self._cross_validated(sample, lams, solver)
        return CLOSED_FORMS[self.criterion](totals), status

    def _cross_validated(self, sample: Sample, lams: Lams, solver: Solver) -> tuple[Lams, Array]:
        splits, capacity = self._splits, sample.source.capacity
        estimator = lax.stop_gradient(self.trial or self.estimator)

        def rows_of(part: Part, most: int) -> Sample:
            return sample.of_rows(Picked(sample.source, *part[:2], max(most, 1)), part.size)

        def one(fold: Array) -> tuple[Lams, Array]:
            kept = rows_of(splits.kept(fold, sample.size), splits.kept(0, capacity).size)
            fit = estimator.refitted(kept._replace(size=jnp.maximum(kept.size, 1)), lams, solver)

            def term(block: Data) -> Lams:
                misses = (
                    fit.at(Nodes(block.x)).reshape(len(block.x), len(lams), -1) - block.y[:, None]
                )
                return matmul(block.row_weights, estimator.held_out_loss(block.x, misses))

            held = rows_of(splits.held(fold, sample.size), capacity - kept.source.capacity + 1)
            return held.total(term, hardware.tile_rows(128)), fit.status

        scores, status = lax.map(one, jnp.arange(splits.count))
        return scores.sum(0), status


def _fixed(sample: Sample, lams: Lams, solver: Solver) -> tuple[Sample, Lams, Solver]:
    """With no derivative, and for the fitted functions alone."""
    moving = sample.kernel, sample.source, sample.sums, sample.centres, lams, solver
    kernel, source, sums, centres, lams, solver = lax.stop_gradient(moving)
    return (
        Sample(kernel, source, sample.size, sums, centres=centres, reversible=False),
        lams,
        solver,
    )
