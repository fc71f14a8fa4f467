"""The automatic solver. It alone chooses, checks, refines and retries, for every entry point."""

import contextlib
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import checks, hardware, tolerances
from .._core.numerics import fixed_key, norm, poison
from .._core.status import Status
from .._kernels.algebra import Kernel
from .._sampling.problem import Problem
from .._sampling.source import Drawn, Sample, Source
from .base import Job, Solver
from .dense import Dense
from .expansion import MAX_DIM, NotExpandableError, expand_like
from .features import KrylovOnFeatures
from .fits import Nodes
from .krylov import Krylov
from .low_rank import LowRank
from .projection import OnProjection
from .streamed import OnExpansion, OnOwnFeatures

WORTH_RETRYING = [
    Status.OUT_OF_STEPS,
    Status.OUTSIDE_BOX,
    Status.BELOW_EXPANSION,
    Status.ABOVE_TOLERANCE,
]
# Up to these sizes moments do not repay their set-up: in one call, and in a study on a line or not.
_SMALL_CALL, _SMALL_STUDY_ON_A_LINE, _SMALL_STUDY = 8192, 256, 2048
# By dimension, the seconds that building and compiling an expansion may take.
_SET_UP_SECONDS = {1: 2.0, 2: 10.0, 3: 60.0}
# An exact replicate this quick is better than building and compiling a finer expansion.
_QUICK_SECONDS = 0.1
# Beyond this size a dense factorization takes longer than five other fits.
_LARGEST_FACTORIZED = 4096
_MOST_FEATURES, _TRIAL_SIZE = 1024, 256
_KRYLOV, _TILED, _DENSE, _LOW_RANK = Krylov(), Krylov(store=False), Dense(), LowRank()


class AutoSolver:
    """The solvers for one staged kernel on one source, for jobs that are no harder than `job`.

    `asked` is the user's own choice, or None.
    """

    def __init__(self, asked: Solver | None, kernel: Kernel, source: Source, job: Job) -> None:
        if not isinstance(asked, Solver | None):
            raise TypeError(
                f"solver must be None, solvers.Dense(), Krylov() or LowRank(), got {asked!r}"
            )
        self.asked, self.kernel, self.source, self.job = asked, kernel, source, job
        # Why no solver of linear time serves, if one was looked for.
        self.obstacle = ""
        self._finer: dict[int, Solver | None] = {}
        # A solver of linear time that has passed its checks, if one was asked for or would pay.
        self.linear = self._linear()

    def run(self, call: Callable[[Solver], Any]) -> Any:
        """`call(solver)`, and again with stronger solvers while an eager result's status fails."""
        solver: Solver | None = self.admitted(self.choose(self.job), self.job)
        while solver:
            result = call(solver)
            status = 0 if checks.is_traced(result.status) else np.asarray(result.status)
            is_mendable = np.any(status) and np.isin(status, WORTH_RETRYING).any()
            misses_tol = np.any(status == Status.ABOVE_TOLERANCE)
            solver = self.after_failure(solver, self.job, misses_tol) if is_mendable else None
        return result

    def choose(self, job: Job) -> Solver:
        if self.asked and not self.asked.streams:
            return self.asked
        # Krylov needs a run for each output, where one factorization serves them all.
        has_many = job.size <= _SMALL_CALL and job.outputs > max(8, job.size // 16)
        exact = _DENSE if has_many else _KRYLOV
        if self.linear and (self.asked or self.linear.seconds(job) < exact.seconds(job)):
            return self.linear
        return exact

    def after_failure(self, solver: Solver, job: Job, misses_tol: Any) -> Solver | None:
        """The cheapest solver to try next, if any can be afforded."""
        # A study must not lose a replicate. A single call keeps to the solver that it was given.
        may_change = job.is_study or not self.asked
        options = self._stronger(solver, job) if may_change else []
        if misses_tol and not any(option.seconds(job) <= _QUICK_SECONDS for option in options):
            options += filter(None, [self._refined(solver)])
        for option in sorted(options, key=lambda option: option.seconds(job)):
            with contextlib.suppress(ValueError):
                return self.admitted(option, job._replace(replicates=1) if job.is_study else job)
        return None

    def admitted(self, solver: Solver, job: Job) -> Solver:
        return admit(solver, job, self.obstacle)

    @property
    def factorizes(self) -> bool:
        """Whether a dense factorization, which gives leave-one-out, is in order."""
        return self.job.size <= _LARGEST_FACTORIZED or isinstance(self.asked, Dense)

    def _linear(self) -> Solver | None:
        job, asked = self.job, self.asked
        if asked and not asked.streams:
            return None
        is_probed = bool(asked) or self._expansion_pays()
        if not is_probed and not self._features_pay():
            return None
        box = self.source.box() if is_probed else None
        try:
            return self._checked((asked or _LOW_RANK).for_job(self.kernel, box, job))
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
        if job.size <= _SMALL_CALL or np.isnan(job.smallest_lam) or checks.is_traced(self.kernel):
            return False
        seconds = job.replicates * _KRYLOV.seconds(job)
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
        is_doubtful = is_loose or (job.dtype.itemsize < 8 and not isinstance(solver, OnProjection))
        if is_doubtful and job.nodes and (job.is_study or is_chosen):
            self._try_against_dense(solver)
        return solver

    def _try_against_dense(self, solver: Solver) -> None:
        """The first rows of a drifting sample are the most crowded, and the hardest to expand."""
        job, source = self.job, self.source
        assert isinstance(source, Drawn)
        if checks.is_traced(source.problem):
            raise NotExpandableError(
                "LowRank cannot be checked on a traced problem; choose it first"
            )
        lam = np.array([job.smallest_lam], job.dtype)
        with jax.core.eval_context():
            fast, exact = jax.device_get(
                _trial(solver, self.kernel, source.problem, lam, job.power)
            )
        if not np.abs(fast - exact) <= tolerances.ACCURACY(job.dtype) * exact:
            raise NotExpandableError(
                f"LowRank cannot serve this problem: at lam = {lam[0]:.2g} in {job.dtype}, "
                "it does not match a dense solve"
            )

    def _on_tight_expansion(self, box: checks.Box | None) -> Solver | None:
        """For a smooth kernel on a line, at a `lam` that is too small for moments."""
        job = self.job
        if job.dim == 1 and job.dtype.itemsize == 8 and job.power == 2:
            with contextlib.suppress(NotExpandableError):
                solver = _LOW_RANK.for_job(self.kernel, box, job._replace(smallest_lam=np.nan))
                if isinstance(solver, OnExpansion) and solver.expansion.kind == "tight":
                    return _in_memory(KrylovOnFeatures(solver.rank, solver.expansion), job)
        return None

    def _on_features(self, job: Job) -> Solver | None:
        rank = self.kernel.rank(job.dim) or 0
        is_served = job.power == 2 and 0 < rank <= _MOST_FEATURES and job.size > _SMALL_CALL
        return _in_memory(KrylovOnFeatures(rank), job) if is_served else None

    def _stronger(self, solver: Solver, job: Job) -> list[Solver]:
        if solver.streams:
            return [_KRYLOV, *filter(None, [self._on_features(job)])]
        if isinstance(solver, KrylovOnFeatures):
            return [_KRYLOV]
        return [_DENSE] if isinstance(solver, Krylov) else []

    def _refined(self, solver: Solver) -> Solver | None:
        if not isinstance(solver, OnProjection) or checks.is_traced(self.kernel, solver):
            return None
        if id(solver) not in self._finer:
            self._finer[id(solver)] = solver.refined(self.kernel)
        return self._finer[id(solver)]


def _in_memory(solver: Solver, job: Job) -> Solver | None:
    return solver if solver.memory(job) <= hardware.memory() / 2 else None


@partial(jax.jit, static_argnums=4)
def _trial(solver: Solver, kernel: Kernel, problem: Problem, lam: Array, power: int) -> list:
    """The errors of this solver and of a dense one, at the points of the pilot."""
    source = Drawn(fixed_key(), problem, _TRIAL_SIZE, lam.dtype)
    x, errors = source.pilot().x, []
    for each in solver.set_up(kernel, source), _DENSE:
        sums = each.sums(source.rows(None, source.capacity), power)
        sample = Sample(kernel, source, jnp.array(source.capacity), sums)
        fit = each.solve(sample, lam) if power == 2 else each.kernel_ridge(sample, lam)
        error = norm(fit.at(Nodes(x, each.tabulate(x)))[:, 0] - jax.vmap(problem.target)(x))
        errors.append(poison(error, fit.status[0] == 0))
    return errors


def share_one_shape(autos: list[AutoSolver]) -> None:
    """Enlarge the smooth expansions of several problems to one shape, so that they compile once."""
    smooth = [(a, a.linear.expansion) for a in autos if isinstance(a.linear, OnExpansion)]
    for auto, expansion in smooth:
        alike = [other for a, other in smooth if a.job.dim == auto.job.dim]
        with checks.precision(auto.job.dtype):
            auto.linear = OnExpansion(expand_like(auto.kernel, expansion, alike))


def admit(solver: Solver, job: Job, obstacle: str = "") -> Solver:
    """The solver, unless the job would exceed the memory or take hours."""
    if job.nodes:
        what = f"the error of {job.lams} values of lam at {job.nodes} nodes"
        hardware.require_memory(job.result_bytes, what, "pass lam in parts, or lower the nodes")
    # The estimates would take longer than so small a fit.
    if job.size <= 1024 and job.replicates == job.outputs == 1:
        return solver
    what, remedy = f"{solver.name} at size {job.size}", obstacle or _linear_time(job.dim)
    hours = job.replicates * solver.seconds(job) / 3600
    if hours > solver.hours_allowed:
        raise ValueError(
            f"{what} would take about {hours:.3g} hours; {remedy}. "
            "To run it anyway, pass solver=solvers.Krylov(max_hours=math.inf)"
        )
    if _TILED.memory(job) + job.result_bytes < hardware.memory():
        remedy = f"Krylov(store=False) holds no matrix; {remedy}"
    hardware.require_memory(solver.memory(job) + job.result_bytes, what, remedy)
    return solver


def _linear_time(dim: int) -> str:
    if dim > MAX_DIM:
        return f"in {dim} dimensions, only a kernel of finite rank takes linear time"
    rough = ", and LowRank(tol=1e-3) for a rough one" * (dim == 1)
    return f"solvers.LowRank() takes linear time for a smooth kernel{rough}"
