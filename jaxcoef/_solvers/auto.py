"""The automatic solver. It alone chooses, checks, refines and retries, for every entry point."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .._core import checks, hardware, tolerances
from .._core.status import Status
from .._kernels.algebra import Kernel
from .._sampling.source import Drawn, Source
from .admission import admit, no_grid_serves
from .base import Job, Solver
from .centres import OnCentres
from .dense import Dense
from .expansion import MAX_DIM, NotExpandableError, expand_like
from .features import KrylovOnFeatures
from .grid.resolution import Survey
from .grid.solver import OnGrid
from .krylov import Krylov
from .low_rank import LowRank, with_volume
from .streamed import OnExpansion, OnOwnFeatures
from .trial import require_match

_WORTH_RETRYING = [
    Status.OUT_OF_STEPS,
    Status.OUTSIDE_BOX,
    Status.BELOW_EXPANSION,
    Status.ABOVE_TOLERANCE,
]
# Up to these sizes moments do not repay their set-up: in one call, and in a study on a line or not.
_SMALL_CALL, _SMALL_STUDY_ON_A_LINE, _SMALL_STUDY = 8192, 256, 2048
# By dimension, the seconds that building and compiling an expansion may take.
_SET_UP_SECONDS = {1: 2.0, 2: 10.0, 3: 60.0}
# A grid is considered where an exact replicate or fit takes this long on a CPU. It is taken where
# that is this many times its own time, unless it is likely to miss its tolerance by this factor.
_SLOW_REPLICATE_SECONDS, _SLOW_FIT_SECONDS, _MUCH_SLOWER, _HOPELESS = 0.2, 5.0, 3, 30
# An exact replicate this quick is better than building and compiling a finer grid.
_QUICK_SECONDS = 0.1
# Beyond this size a dense factorization takes longer than five other fits.
LARGEST_FACTORIZED = 4096
_MOST_FEATURES = 1024
_KRYLOV, _DENSE, _LOW_RANK = Krylov(), Dense(), LowRank()

# A grid's tolerance; or for an exact solver, "moments" if it streams, "whole" if not, or "exact".
Kind = float | str


class AutoSolver:
    """The solvers for one staged kernel on one source, for jobs that are no harder than `job`.

    `asked` is the user's own choice, or None.
    """

    def __init__(self, asked: Solver | None, kernel: Kernel, source: Source, job: Job) -> None:
        if not isinstance(asked, Solver | None):
            raise TypeError(
                f"solver must be None, solvers.Dense(), Krylov() or LowRank(), got {asked!r}"
            )
        if job.centres and asked and not asked.takes_centres:
            raise TypeError(f"{asked.name} does not fit over chosen centres; use another solver")
        self.asked, self.kernel, self.source, self.job = asked, kernel, source, job
        # Why no exact solver of linear time serves, if one was looked for.
        self.obstacle = ""
        self._successors: dict[tuple[int, Status], Solver | None] = {}
        # A solver of linear time that has passed its checks, if one was asked for or would pay.
        self.linear = self._linear()

    def run(self, call: Callable[[Solver], Any]) -> Any:
        """`call(solver)`, and again with stronger solvers while an eager result's status fails."""
        solver: Solver | None = self.admitted(self.choose(self.job), self.job)
        while solver:
            result = call(solver)
            if not checks.is_traced(result.status):
                cause = Status(mendable(np.asarray(result.status)).max(initial=0))
                solver = self.after_failure(solver, self.job, cause) if cause else None
            elif solver.tolerance and not self.asked:
                # Whether it met its tolerance is unknown here, and it could not be tried again.
                solver = self.admitted(self.exact(self.job), self.job)
            else:
                break
        return result

    def choose(self, job: Job) -> Solver:
        exact = self.exact(job)
        if self.asked or exact.streams or not self._grid_may_pay(exact, job) or not self.grid:
            return exact
        # No exact solver has modes at this size.
        pays = job.needs_modes or _MUCH_SLOWER * self.grid.seconds(job) < exact.seconds(job)
        return self.grid if pays else exact

    def of_kind(self, kind: Kind, job: Job) -> Solver:
        """The solver for a study that began with one of this kind."""
        exact = self.exact(job)
        if self.asked:
            return exact
        if isinstance(kind, float):
            return self.grid or exact
        whole = self._quadratic(job) if exact.streams else exact
        return {"whole": whole, "moments": self.linear}.get(kind) or exact

    def exact(self, job: Job) -> Solver:
        """The quickest solver that does not approximate unasked."""
        if self.asked and not self.asked.streams:
            return self.asked
        quadratic = self._quadratic(job)
        # Over a few chosen centres, memory must not grow with the rows.
        is_tall = 0 < job.centres <= min(job.size / 16, _SMALL_CALL)
        if self.linear and (
            self.asked or is_tall or self.linear.seconds(job) < quadratic.seconds(job)
        ):
            return self.linear
        return quadratic

    def _quadratic(self, job: Job) -> Solver:
        # Krylov needs a run for each output, where one factorization serves them all.
        is_small = max(job.size, job.columns) <= _SMALL_CALL
        has_many = is_small and job.outputs > max(8, job.size // 16)
        return _DENSE if has_many else _KRYLOV

    @functools.cached_property
    def grid(self) -> Solver | None:
        """The grid, if it has a chance. A fit takes it only at the accuracy of an exact solver."""
        job = self.job
        tol = job.tol if job.nodes else tolerances.ACCURACY(job.dtype)
        if self._box is None:
            return None
        survey = Survey.of(self.kernel, self.source, with_volume(self._box), job.size)
        grid, excess = survey.grid(job, tol)
        solver = OnGrid(grid, tol, is_uniform=not job.nodes)
        if job.smallest_lam < (floor := 2 * solver.floor(job.dtype) * survey.size**job.power):
            self.obstacle = f"in {job.dtype}, a method of linear time needs lam >= {floor:.2g}"
        elif excess > _HOPELESS:
            self.obstacle = no_grid_serves(job, tol, tol * excess)
        else:
            return solver.for_job(self.kernel, self.source, self._box, job)
        return None

    def after_failure(self, solver: Solver, job: Job, cause: Status) -> Solver | None:
        """The cheapest solver to try next, if any can be afforded."""
        # A study must not lose a replicate. A single call keeps to the solver that it was given.
        may_change = job.is_study or not self.asked
        options = self._stronger(solver, job) if may_change else []
        if not any(option.seconds(job) <= _QUICK_SECONDS for option in options):
            options += filter(None, [self._mended(solver, cause)])
        # What fails one replicate on a grid fails most of them. Other failures are rare.
        again = job._replace(replicates=1) if job.is_study and not solver.tolerance else job
        for option in sorted(options, key=lambda option: option.seconds(job)):
            with contextlib.suppress(ValueError):
                return self.admitted(option, again)
        return None

    def admitted(self, solver: Solver, job: Job) -> Solver:
        return admit(solver, job, self.obstacle)

    @property
    def factorizes(self) -> bool:
        """Whether a dense factorization, which gives leave-one-out, is in order."""
        side = min(self.job.size, self.job.columns)
        return side <= LARGEST_FACTORIZED or isinstance(self.asked, Dense)

    def exact_moments(self) -> Solver | None:
        """A solver by exact moments of the rows, if one serves, however long its set-up takes."""
        if self.job.centres:
            return None
        solver = self.linear
        if not solver and not self.asked:
            with contextlib.suppress(NotExpandableError):
                solver = _LOW_RANK.for_job(self.kernel, self.source, self._box, self.job)
        return solver if isinstance(solver, OnExpansion | OnOwnFeatures) else None

    def _linear(self) -> Solver | None:
        job, asked = self.job, self.asked
        if asked and not asked.streams:
            return None
        if job.centres:
            return OnCentres()
        is_probed = bool(asked) or self._expansion_pays()
        if not is_probed and not self._features_pay():
            return None
        box = self._box if is_probed else None
        try:
            return self._checked((asked or _LOW_RANK).for_job(self.kernel, self.source, box, job))
        except NotExpandableError as error:
            if asked and not job.is_study:
                raise
            self.obstacle = str(error)
        return None if asked else self._on_tight_expansion(box)

    def _expansion_pays(self) -> bool:
        job = self.job
        if job.is_study:
            # Not by the replicates, so that extending a study does not change its solvers.
            return job.size > (_SMALL_STUDY_ON_A_LINE if job.dim == 1 else _SMALL_STUDY)
        if not self._is_large_call:
            return False
        seconds = _total_seconds(_KRYLOV, job)
        return seconds > _SET_UP_SECONDS.get(job.dim, np.inf) and not self._features_pay()

    def _features_pay(self) -> bool:
        job = self.job
        return job.size > _SMALL_CALL and 0 < (self.kernel.rank(job.dim) or 0) <= _MOST_FEATURES

    def _checked(self, solver: Solver) -> Solver:
        job, is_chosen = self.job, not self.asked
        if isinstance(solver, OnOwnFeatures) and is_chosen and not job.is_study:
            # The call may be compiled, and could then not be tried again.
            return dataclasses.replace(solver, fallback=self._on_features(job))
        is_loose = isinstance(solver, OnExpansion) and solver.expansion.kind == "loose"
        if is_loose and is_chosen and not job.nodes:
            raise NotExpandableError("solvers.LowRank() serves, but with less exact coefficients")
        is_doubtful = is_loose or (job.dtype.itemsize < 8 and not solver.tolerance)
        if is_doubtful and job.nodes and (job.is_study or is_chosen):
            assert isinstance(self.source, Drawn)
            require_match(solver, self.kernel, self.source.problem, job)
        return solver

    def _on_tight_expansion(self, box: checks.Box | None) -> Solver | None:
        """For a smooth kernel on a line, at a `lam` that is too small for moments."""
        job = self.job
        if job.dim == 1 and job.dtype.itemsize == 8 and job.power == 2:
            with contextlib.suppress(NotExpandableError):
                any_lam = job._replace(smallest_lam=np.nan)
                solver = _LOW_RANK.for_job(self.kernel, self.source, box, any_lam)
                if isinstance(solver, OnExpansion) and solver.expansion.kind == "tight":
                    return _in_memory(KrylovOnFeatures(solver.rank, solver.expansion), job)
        return None

    def _on_features(self, job: Job) -> Solver | None:
        rank = self.kernel.rank(job.dim) or 0
        is_served = (
            job.power == 2
            and not job.centres
            and 0 < rank <= _MOST_FEATURES
            and job.size > _SMALL_CALL
        )
        return _in_memory(KrylovOnFeatures(rank), job) if is_served else None

    def _stronger(self, solver: Solver, job: Job) -> list[Solver]:
        if solver.streams:
            return [_KRYLOV, *filter(None, [self._on_features(job)])]
        if isinstance(solver, KrylovOnFeatures):
            return [_KRYLOV]
        return [_DENSE] if isinstance(solver, Krylov) else []

    def _grid_may_pay(self, exact: Solver, job: Job) -> bool:
        """Whether to look at a grid at all. That takes a compilation."""
        if job.dim > MAX_DIM or job.centres:
            return False
        if job.nodes:
            slow = hardware.seconds(_SLOW_REPLICATE_SECONDS * 1e9, job.dtype, gpu_gain=100)
            is_factorized = job.needs_modes and job.size <= _SMALL_CALL
            return job.tol > 0 and exact.seconds(job) > slow and not is_factorized
        return self._is_large_call and _total_seconds(exact, job) > _SLOW_FIT_SECONDS

    @property
    def _is_large_call(self) -> bool:
        """Whether one call is large enough, and concrete enough, for a set-up on the host."""
        job = self.job
        return job.size > _SMALL_CALL and not (
            np.isnan(job.smallest_lam) or checks.is_traced(self.kernel)
        )

    @functools.cached_property
    def _box(self) -> checks.Box | None:
        """The source's own box, or a guess where a point outside it is tried again or asked for."""
        box, may_guess = self.source.box(), self.job.is_study or self.asked
        if box is None and may_guess and self.job.dim <= MAX_DIM:
            return self.source.likely_box()
        return box

    def _mended(self, solver: Solver, cause: Status) -> Solver | None:
        """The same method, changed to meet this cause. All sizes share it, and so its set-up."""
        if checks.is_traced(self.kernel, solver):
            return None
        if (known := (id(solver), cause)) not in self._successors:
            self._successors[known] = (
                self._widened(solver)
                if cause == Status.OUTSIDE_BOX
                else solver.mended(cause, self.kernel, self.source, self.job)
            )
        return self._successors[known]

    def _widened(self, solver: Solver) -> Solver | None:
        """As accurate a solver on twice the box, once, if the box was a guess."""
        is_given = self.source.box() is not None or getattr(self.asked, "box", None)
        if is_given or self._box is None or self._is_wide(solver):
            return None
        (low, high), request = self._box, LowRank(tol=solver.tolerance or None)
        box = low - (high - low) / 2, high + (high - low) / 2
        with contextlib.suppress(NotExpandableError):
            return self._checked(request.for_job(self.kernel, self.source, box, self.job))
        return None

    def _is_wide(self, solver: Solver) -> bool:
        assert self._box
        low, high = self._box
        beyond: Any = high + (high - low) / 4
        return bool(solver.covers(beyond[None]))


def kind_of(solver: Solver) -> Kind:
    return solver.tolerance or ("moments" if solver.streams else "whole")


def mendable(status: np.ndarray) -> np.ndarray:
    """The codes that another solver may mend, and 0 in place of the others."""
    return status * np.isin(status, _WORTH_RETRYING) if status.any() else status


def _total_seconds(solver: Solver, job: Job) -> float:
    return job.replicates * job.solves * solver.seconds(job)


def _in_memory(solver: Solver, job: Job) -> Solver | None:
    return solver if solver.memory(job) <= hardware.memory() / 2 else None


def share_one_shape(autos: list[AutoSolver]) -> None:
    """Enlarge the smooth expansions of several problems to one shape, so that they compile once."""
    smooth = [(a, a.linear.expansion) for a in autos if isinstance(a.linear, OnExpansion)]
    for auto, expansion in smooth:
        alike = [other for a, other in smooth if a.job.dim == auto.job.dim]
        with checks.precision(auto.job.dtype):
            auto.linear = OnExpansion(expand_like(auto.kernel, expansion, alike))
