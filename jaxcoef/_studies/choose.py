"""The drivers' choice of a solver, for pure functions."""

from typing import Any

import jax
import numpy as np

from .._core import checks
from .._core.numerics import fixed_key
from .._core.status import Status
from .._fitting.users_function import as_estimator
from .._sampling.problem import Problem, require_problem, sample_size
from .._solvers.auto import mendable
from .._solvers.base import Solver
from .._solvers.low_rank import LowRank
from .extras import Extras
from .grid import Grid, make_grid
from .plan import Arm, Method, Request, plan
from .runner import Runner

# Compiled code cannot try again, so a grid must meet its tolerance with room for other replicates.
_ROOM, _TRIED = 3, np.arange(2, dtype=np.uint32)


def choose(
    problem: Problem, size: int, lam: Any, *, estimator: Any = None, tol: float = 1e-3
) -> Solver:
    """The solver that `sweep` would use, in JAX's current dtype, to pass to a pure function.

    A `LowRank` comes prepared for this problem and estimator, and for every `lam` from the smallest
    given. It may approximate within `tol`, as in `sweep`, and is then tried on two samples first.

    Use it before `jit` or `grad`, which hide the values that the automatic choice needs. It cannot
    be traced itself.
    """
    lam = checks.regularization("lam", lam)
    if checks.is_traced(require_problem(problem), lam):
        raise TypeError("choose probes the kernel, so problem and lam must be concrete, not traced")
    grid = make_grid([sample_size("size", size)], np.ravel(np.asarray(lam)))
    request = Request.of(None, checks.default_dtype(), tol)
    with jax.core.eval_context():
        arm = Arm(problem, as_estimator(estimator))
        [[method]] = plan([arm], grid.sizes, grid.lams, request, 1, widen=False)
        while method.solver.tolerance and (cause := _shortfall(method, grid)):
            if not (stronger := method.after_failure(grid.sizes[0], grid.lams[0], cause)):
                raise ValueError(f"no solver serves this problem: {cause.advice}")
            method = stronger
    return LowRank().holding(method.solver) if method.solver.streams else method.solver


def _shortfall(method: Method, grid: Grid) -> Status:
    runner = Runner(fixed_key(), [[method]], grid, method.dtype, len(_TRIED), Extras.of([], False))
    (outcome,) = runner.stages()[0].run(_TRIED)
    is_close = _ROOM * outcome.approximation > method.solver.tolerance * outcome.error
    failure = mendable(np.asarray(outcome.status)).max()
    return Status.ABOVE_TOLERANCE if is_close.any() and not failure else Status(failure)
