"""The solver and the dtype for each arm of a study, at each size."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from .._core import checks
from .._core.function import Function, is_opaque
from .._core.status import Status
from .._fitting.estimators import Estimator, with_solver
from .._sampling.problem import Problem, staged
from .._sampling.source import Drawn
from .._solvers.auto import AutoSolver, Kind, share_one_shape
from .._solvers.base import Job, Solver

FLOAT64 = np.dtype(np.float64)

# For each size.
Kinds = list[Kind | None]


class Arm(NamedTuple):
    """One curve of a study."""

    problem: Problem
    estimator: Estimator


@dataclasses.dataclass(frozen=True, eq=False)
class Method:
    """An arm with its problem staged in some dtype, and a solver for it."""

    arm: Arm
    auto: AutoSolver
    solver: Solver

    @property
    def dtype(self) -> np.dtype:
        return self.auto.job.dtype

    def job(self, size: int, lams: np.ndarray) -> Job:
        return self.arm.estimator.job(self.auto.job.at(size, lams))

    @property
    def streams(self) -> bool:
        return self.arm.estimator.streams_with(self.solver)

    def seconds(self, size: int, lams: np.ndarray) -> float:
        job = self.job(size, lams)
        return job.solves * self.solver.seconds(job)

    def after_failure(self, size: int, lams: np.ndarray, cause: Status) -> Method | None:
        with checks.precision(self.dtype):
            solver = self.auto.after_failure(self.solver, self.job(size, lams), cause)
        return dataclasses.replace(self, solver=solver) if solver else None


class Request(NamedTuple):
    """What a study asks of its solvers."""

    solver: Solver | None
    dtype: np.dtype
    tol: float
    needs_modes: bool = False

    @classmethod
    def of(cls, solver: Any, dtype: np.dtype, tol: Any, needs_modes: bool = False) -> Request:
        tol = checks.parameter("tol", tol, checks.NON_NEGATIVE)
        if tol == 0 and getattr(solver, "tolerance", 0):
            raise ValueError(f"tol=0 demands an exact solver, and {solver!r} has a tol of its own")
        return cls(solver, dtype, tol, needs_modes)


def plan(
    arms: list[Arm],
    sizes: np.ndarray,
    lams: np.ndarray,
    request: Request,
    replicates: int,
    begun: list[Kinds] | None = None,
    widen: bool = True,
) -> list[list[Method]]:
    """A method for each arm and size. With `widen`, moments may leave float32 if they must.

    A study that has `begun` keeps the kind of solver that each arm had at each size.
    """

    def in_dtype(arm: Arm, dtype: np.dtype, kinds: Kinds) -> tuple[Arm, AutoSolver]:
        with checks.precision(dtype):
            # Tied to no device or mesh, whether its arrays are leaves or in closures.
            problem = jax.device_get(staged(jax.device_get(arm.problem), dtype))
            job = Job.of(sizes.max(), problem.dim, dtype, lams, nodes=problem.nodes, is_study=True)
            job = job._replace(
                lams=lams.shape[1],
                replicates=replicates,
                tol=request.tol if kinds[0] is None else tol_of(kinds),
                needs_modes=request.needs_modes,
            )
            estimator, source = jax.device_get(arm.estimator), Drawn(None, problem, 0, dtype)
            auto = with_solver(estimator, request.solver, problem.kernel, source, job)[1]
        return Arm(problem, arm.estimator), auto

    begun = begun or [[None] * len(sizes)] * len(arms)
    options = [
        [in_dtype(arm, request.dtype, kinds)] for arm, kinds in zip(arms, begun, strict=True)
    ]
    for arm, kinds, found in zip(arms, begun, options, strict=True):
        is_narrow = request.dtype != FLOAT64 and not _has_sampler(arm.problem)
        if found[0][1].obstacle and widen and is_narrow:
            found.append(in_dtype(arm, FLOAT64, kinds))
    share_one_shape([found[-1][1] for found in options])
    return [_by_size(*pair, sizes, lams) for pair in zip(options, begun, strict=True)]


def tol_of(kinds: Kinds) -> float:
    return max([kind for kind in kinds if isinstance(kind, float)], default=0.0)


def _by_size(
    options: list[tuple[Arm, AutoSolver]], kinds: Kinds, sizes: np.ndarray, lams: np.ndarray
) -> list:
    """The last option where it streams, and else the first. The largest size is refused first."""
    methods = {}
    for index in np.argsort(-sizes):
        for arm, auto in reversed(options):
            job = arm.estimator.job(auto.job.at(sizes[index], lams[index]))
            with checks.precision(job.dtype):
                solver = auto.of_kind(kind, job) if (kind := kinds[index]) else auto.choose(job)
            methods[index] = method = Method(arm, auto, solver)
            if method.solver.streams:
                break
        options[-1][1].admitted(method.solver, job)
    return [methods[index] for index in range(len(sizes))]


def _has_sampler(problem: Problem) -> bool:
    """Whether a user's code draws numbers, which need not be the same in another dtype."""
    parts = problem.marginal, problem.noise
    nodes = jax.tree.leaves(parts, is_leaf=lambda node: isinstance(node, Function))
    is_sampler = (isinstance(node, Function) and "key" in node.signature.takes for node in nodes)
    return any(is_sampler) or is_opaque(parts)
