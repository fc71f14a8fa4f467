"""Which solver serves which size. Only here is a kernel probed unasked."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._core import checks, hardware
from .._core.function import Function
from .._core.numerics import poison
from .._core.status import Status
from .._montecarlo import cost
from .._montecarlo.experiment import Experiment, rules_for, set_up
from .._sampling.laws import support
from .._sampling.problem import Problem, require_problem, sample_size, staged
from .._solvers.base import Job, Solver
from .._solvers.default import fallback, require_solver
from .._solvers.dense import Dense
from .._solvers.expansion import NotExpandableError, expand_like
from .._solvers.features import OnFeatures
from .._solvers.krylov import Krylov
from .._solvers.low_rank import LowRank

FLOAT64 = np.dtype(np.float64)
# Up to these sizes, in one dimension and in more, an expansion does not repay its set-up.
_SMALL_ON_A_LINE, _SMALL = 256, 2048
# The trial against a dense solve, and the agreement it needs, by bytes per number.
_TRIAL_SIZE = 256
_AGREEMENT = {8: 1e-6, 4: 1e-3}
# An exact replicate this quick is better than building and compiling a finer expansion.
_QUICK_SECONDS = 0.1


class Method(NamedTuple):
    """A solver, and the problem staged in the dtype that it works in."""

    problem: Problem
    solver: Solver
    dtype: np.dtype

    def precision(self) -> Any:
        return checks.precision(self.dtype)

    def experiment(self) -> Experiment:
        with self.precision():
            rules = jax.device_put(rules_for(self.problem, self.solver, self.dtype))
            return set_up(self.problem, self.solver, rules, reversible=False)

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
        if solver is None and isinstance(candidate, str) and candidate:
            candidate = _on_features(quadratic, sizes, lams) or candidate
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


def _on_features(method: Method, sizes: np.ndarray, lams: np.ndarray) -> Method | None:
    """For a smooth kernel on a line, at a `lam` too small for moments."""
    problem, job = method.problem, method.job(sizes.max(), lams)
    if problem.dim > 1 or method.dtype != FLOAT64:
        return None
    with method.precision(), contextlib.suppress(NotExpandableError):
        box, any_lam = support(problem.marginal), job._replace(smallest_lam=np.nan)
        for expansion in LowRank().prepared(problem.kernel, box, any_lam, False).expansions or ():
            solver = OnFeatures(expansion.psi.shape[1], expansion)
            if expansion.kind == "tight" and solver.memory(job) <= hardware.memory() / 2:
                return method._replace(solver=solver)
    return None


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
    fast, exact = jax.device_get(_trial(method.experiment(), key, lam))
    if not (np.abs(fast - exact) <= _AGREEMENT[method.dtype.itemsize] * exact).all():
        raise NotExpandableError(
            f"LowRank cannot serve this problem: at lam = {lams.min():.2g} in {method.dtype}, "
            "it does not match a dense solve"
        )


@jax.jit
def _trial(experiment: Experiment, key: jax.Array, lam: jax.Array) -> tuple[jax.Array, jax.Array]:
    dense = set_up(experiment.problem, Dense(), experiment.rules, reversible=False)
    sizes = jnp.array([_TRIAL_SIZE])
    fast, exact = (e.run(key, sizes, lam, _TRIAL_SIZE) for e in (experiment, dense))
    # A doubt about the integral falls on every solver alike.
    return poison(
        fast.norms.value, jnp.isin(fast.status, jnp.array([0, Status.UNRESOLVED]))
    ), exact.norms.value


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


def stronger(
    method: Method, refine: Callable[[], Method | None], size: int, lams: np.ndarray
) -> Method | None:
    """The cheapest method to try after a failure, if any can be afforded."""
    if isinstance(method.solver, Dense):
        return None
    solvers: list[Solver | None] = [Krylov() if isinstance(method.solver, OnFeatures) else Dense()]
    if isinstance(method.solver, LowRank):
        solvers = [Krylov(), fallback(None, method.problem.kernel, method.job(size, lams))]
    options = [method._replace(solver=solver) for solver in solvers if solver]
    if options[0].seconds(size, lams) > _QUICK_SECONDS and (refined := refine()):
        options.append(refined)
    for option in sorted(options, key=lambda option: option.seconds(size, lams)):
        with contextlib.suppress(ValueError):
            option.admit(size, lams)
            return option
    return None
