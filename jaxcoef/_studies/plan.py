"""Which solver serves which size. Only here is a kernel probed unasked."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._core import checks
from .._core.function import Function
from .._montecarlo import cost
from .._montecarlo.experiment import Experiment, set_up
from .._sampling.laws import support
from .._sampling.problem import Problem, require_problem, sample_size, staged
from .._solvers.base import Job, Solver
from .._solvers.default import require_solver
from .._solvers.dense import Dense
from .._solvers.expansion import NotExpandableError, expand_like
from .._solvers.krylov import Krylov
from .._solvers.low_rank import LowRank

FLOAT64 = np.dtype(np.float64)
# Up to these sizes, in one dimension and in more, an expansion does not repay its set-up.
_SMALL_ON_A_LINE, _SMALL = 256, 2048
# The trial against a dense solve, and the agreement it needs, by bytes per number.
_TRIAL_SIZE = 256
_AGREEMENT = {8: 1e-6, 4: 1e-3}


class Method(NamedTuple):
    """A solver, and the problem staged in the dtype that it works in."""

    problem: Problem
    solver: Solver
    dtype: np.dtype

    def precision(self) -> Any:
        return checks.precision(self.dtype)

    def experiment(self) -> Experiment:
        with self.precision():
            return set_up(self.problem, self.solver, self.dtype, reversible=False)

    def job(self, size: int, lams: np.ndarray, replicates: int = 1) -> Job:
        return Job(
            int(size),
            self.problem.dim,
            self.dtype,
            float(lams.min()),
            1,
            replicates,
            lams.shape[-1],
        )

    def seconds(self, size: int, lams: np.ndarray) -> float:
        return cost.seconds(self.problem, self.solver, self.job(size, lams))

    def admit(self, size: int, lams: np.ndarray, replicates: int = 1, why: str = "") -> None:
        cost.admit_replicates(self.problem, self.solver, self.job(size, lams, replicates), why)


def choose(problem: Problem, size: int, lam: Any) -> Solver:
    """The solver that `sweep` would use, in JAX's current dtype, to pass to a pure function.

    A `LowRank` comes prepared for this problem and for every `lam` from the smallest given.
    """
    lam = checks.regularization("lam", lam)
    if checks.is_traced(require_problem(problem), lam):
        raise TypeError("choose probes the kernel, so problem and lam must be concrete, not traced")
    sizes, lams = np.array([sample_size("size", size)]), np.reshape(np.asarray(lam), (1, -1))
    with jax.core.eval_context():
        [[method]] = plan([problem], sizes, lams, None, checks.default_dtype(), 1, widen=False)
    return method.solver


def plan(
    problems: list[Problem],
    sizes: np.ndarray,
    lams: np.ndarray,
    solver: Solver | None,
    dtype: np.dtype,
    replicates: int,
    widen: bool = True,
) -> list[list[Method]]:
    """A method for each problem and size. With `widen`, `LowRank` may leave float32 if it must."""
    require_solver(solver)
    exact = Krylov() if solver is None or isinstance(solver, LowRank) else solver
    candidates: list[Method | str] = [""] * len(problems)
    if solver is None or isinstance(solver, LowRank):
        found = [_low_rank(problem, sizes, lams, solver, dtype, widen) for problem in problems]
        candidates = _in_one_shape(found)
    plans = []
    for problem, candidate in zip(problems, candidates, strict=True):
        quadratic = Method(_on_host(problem, dtype), exact, dtype)
        methods = []
        for size, row in zip(sizes, lams, strict=True):
            if isinstance(candidate, Method) and (
                solver or candidate.seconds(size, row) < quadratic.seconds(size, row)
            ):
                methods.append(candidate)
            else:
                methods.append(quadratic)
        for index in np.argsort(-sizes):
            method, why = methods[index], candidate if isinstance(candidate, str) else ""
            method.admit(sizes[index], lams[index], replicates, why)
        plans.append(methods)
    return plans


def _low_rank(
    problem: Problem,
    sizes: np.ndarray,
    lams: np.ndarray,
    solver: LowRank | None,
    dtype: np.dtype,
    widen: bool,
) -> Method | str:
    """A `LowRank` that has passed its checks, or the reason that there is none."""
    if solver is None and sizes.max() <= (_SMALL_ON_A_LINE if problem.dim == 1 else _SMALL):
        return ""
    dtypes = [dtype] + [FLOAT64] * (widen and dtype != FLOAT64 and not _has_sampler(problem))
    reason = ""
    for dtype in dtypes:
        with checks.precision(dtype):
            ready = _on_host(problem, dtype)
            job = Job(int(sizes.max()), problem.dim, dtype, float(lams.min()))
            try:
                prepared = (solver or LowRank()).prepared(
                    ready.kernel, support(ready.marginal), job, False
                )
                method = Method(ready, prepared, dtype)
                kinds = {expansion.kind for expansion in prepared.expansions or ()}
                if "loose" in kinds or (dtype != FLOAT64 and "rough" not in kinds):
                    _try_against_dense(method, lams)
                return method
            except NotExpandableError as error:
                reason = str(error)
    return reason


def _on_host(problem: Problem, dtype: np.dtype) -> Problem:
    """Staged and tied to no device or mesh, whether its arrays are leaves or in closures."""
    return jax.device_get(staged(jax.device_get(problem), dtype))


def _has_sampler(problem: Problem) -> bool:
    """Whether a user's function draws numbers, which would not be the same in another dtype."""
    nodes = jax.tree.leaves(problem, is_leaf=lambda node: isinstance(node, Function))
    return any(isinstance(node, Function) and "key" in node.signature.takes for node in nodes)


def _try_against_dense(method: Method, lams: np.ndarray) -> None:
    """The first rows of a drifting sample are the most crowded, and so the hardest to expand."""
    key, lam = jax.random.key(0), np.array([[lams.min(), lams.max()]], method.dtype)
    fast, exact = _trial(method.experiment(), key, lam)
    if not (np.abs(fast - exact) <= _AGREEMENT[method.dtype.itemsize] * exact).all():
        raise NotExpandableError(
            f"LowRank cannot serve this problem: at lam = {lams.min():.2g} in {method.dtype}, "
            "it does not match a dense solve"
        )


@jax.jit
def _trial(experiment: Experiment, key: jax.Array, lam: jax.Array) -> tuple[jax.Array, jax.Array]:
    dense = Experiment(experiment.problem, Dense(), experiment.rules, (), [], False)
    sizes = jnp.array([_TRIAL_SIZE])
    fast, exact = (e.run(key, sizes, lam, _TRIAL_SIZE).error for e in (experiment, dense))
    return fast, exact


def _in_one_shape(candidates: list[Method | str]) -> list[Method | str]:
    """Give the smooth expansions of a grid of problems one shape, so that they compile once."""
    smooth = {
        index: (method, method.solver, method.solver.expansions[0])
        for index, method in enumerate(candidates)
        if isinstance(method, Method)
        and isinstance(method.solver, LowRank)
        and method.solver.expansions
        and not method.solver.is_approximate
    }
    candidates = list(candidates)
    for index, (method, solver, expansion) in smooth.items():
        alike = [e for m, _, e in smooth.values() if m.problem.dim == method.problem.dim]
        with method.precision():
            enlarged = expand_like(method.problem.kernel, expansion, alike)
        candidates[index] = method._replace(solver=solver.with_expansions((enlarged,)))
    return candidates


def finer(method: Method) -> Method | None:
    if not isinstance(method.solver, LowRank):
        return None
    with method.precision():
        solver = method.solver.refined(method.problem.kernel)
    return None if solver is None else method._replace(solver=solver)


def stronger(method: Method, refined: Method | None, size: int, lams: np.ndarray) -> Method | None:
    """The cheapest method to try after a failure, if any can be afforded."""
    if isinstance(method.solver, Dense):
        return None
    exact = method._replace(solver=Krylov() if isinstance(method.solver, LowRank) else Dense())
    for option in sorted(filter(None, [exact, refined]), key=lambda m: m.seconds(size, lams)):
        with contextlib.suppress(ValueError):
            option.admit(size, lams)
            return option
    return None
