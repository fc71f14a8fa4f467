"""The solver and the dtype for each arm of a study, at each size."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from .._core import checks
from .._core.function import Function, is_opaque
from .._fitting.estimators import Estimator, with_solver
from .._fitting.users_function import as_estimator
from .._sampling.problem import Problem, require_problem, sample_size, staged
from .._sampling.source import Drawn
from .._solvers.auto import AutoSolver, share_one_shape
from .._solvers.base import Job, Solver
from .._solvers.low_rank import LowRank

FLOAT64 = np.dtype(np.float64)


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
        return self.auto.job._replace(size=int(size), smallest_lam=float(lams.min()))

    def seconds(self, size: int, lams: np.ndarray) -> float:
        return self.solver.seconds(self.job(size, lams))

    def after_failure(self, size: int, lams: np.ndarray, misses_tol: bool) -> "Method | None":
        with checks.precision(self.dtype):
            solver = self.auto.after_failure(self.solver, self.job(size, lams), misses_tol)
        return dataclasses.replace(self, solver=solver) if solver else None


def choose(problem: Problem, size: int, lam: Any, *, estimator: Any = None) -> Solver:
    """The solver that `sweep` would use, in JAX's current dtype, to pass to a pure function.

    A `LowRank` comes prepared for this problem and estimator, and for every `lam` from the smallest
    given.
    """
    lam = checks.regularization("lam", lam)
    if checks.is_traced(require_problem(problem), lam):
        raise TypeError("choose probes the kernel, so problem and lam must be concrete, not traced")
    sizes, lams = np.array([sample_size("size", size)]), np.reshape(np.asarray(lam), (1, -1))
    with jax.core.eval_context():
        arm = Arm(problem, as_estimator(estimator))
        [[method]] = plan([arm], sizes, lams, None, checks.default_dtype(), 1, widen=False)
    return LowRank().holding(method.solver) if method.solver.streams else method.solver


def plan(
    arms: list[Arm],
    sizes: np.ndarray,
    lams: np.ndarray,
    solver: Solver | None,
    dtype: np.dtype,
    replicates: int,
    widen: bool = True,
) -> list[list[Method]]:
    """A method for each arm and size. With `widen`, moments may leave float32 if they must."""

    def in_dtype(arm: Arm, dtype: np.dtype) -> tuple[Arm, AutoSolver]:
        with checks.precision(dtype):
            # Tied to no device or mesh, whether its arrays are leaves or in closures.
            problem = jax.device_get(staged(jax.device_get(arm.problem), dtype))
            job = Job.of(sizes.max(), problem.dim, dtype, lams, nodes=problem.nodes, is_study=True)
            job = job._replace(lams=lams.shape[1], replicates=replicates)
            estimator, source = jax.device_get(arm.estimator), Drawn(None, problem, 0, dtype)
            auto = with_solver(estimator, solver, problem.kernel, source, job)[1]
        return Arm(problem, arm.estimator), auto

    options = [[in_dtype(arm, dtype)] for arm in arms]
    for arm, found in zip(arms, options, strict=True):
        if found[0][1].obstacle and widen and dtype != FLOAT64 and not _has_sampler(arm.problem):
            found.append(in_dtype(arm, FLOAT64))
    share_one_shape([found[-1][1] for found in options])
    return [_by_size(found, sizes, lams) for found in options]


def _by_size(options: list[tuple[Arm, AutoSolver]], sizes: np.ndarray, lams: np.ndarray) -> list:
    """The last option where it streams, and else the first. The largest size is refused first."""
    methods = {}
    for index in np.argsort(-sizes):
        for arm, auto in reversed(options):
            job = auto.job._replace(size=int(sizes[index]), smallest_lam=float(lams[index].min()))
            methods[index] = method = Method(arm, auto, auto.choose(job))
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
