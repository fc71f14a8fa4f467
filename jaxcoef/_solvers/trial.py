"""Trying an expansion against a dense solve, on the first rows of a problem.

Those of a drifting sample are the most crowded, and the hardest to expand.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import checks, tolerances
from .._core.numerics import fixed_key, norm, poison
from .._kernels.algebra import Kernel
from .._sampling.problem import Problem
from .._sampling.source import Drawn, Sample
from .base import Job, Solver
from .dense import Dense
from .expansion import NotExpandableError
from .fits import Nodes

_TRIAL_SIZE = 256


def require_match(solver: Solver, kernel: Kernel, problem: Problem, job: Job) -> None:
    if checks.is_traced(problem):
        raise NotExpandableError("LowRank cannot be checked on a traced problem; choose it first")
    lam = np.array([job.smallest_lam], job.dtype)
    with jax.core.eval_context():
        fast, exact = jax.device_get(_trial(solver, kernel, problem, lam, job.power))
    if not np.abs(fast - exact) <= tolerances.ACCURACY(job.dtype) * exact:
        raise NotExpandableError(
            f"LowRank cannot serve this problem: at lam = {lam[0]:.2g} in {job.dtype}, "
            "it does not match a dense solve"
        )


@partial(jax.jit, static_argnums=4)
def _trial(solver: Solver, kernel: Kernel, problem: Problem, lam: Array, power: int) -> list:
    """The errors of this solver and of a dense one, at the points of the pilot."""
    source = Drawn(fixed_key(), problem, _TRIAL_SIZE, lam.dtype)
    x, errors = source.pilot(2048).x, []
    for each in solver.set_up(kernel, source), Dense():
        sums = each.sums(source.rows(None, source.capacity), power)
        sample = Sample(kernel, source, jnp.array(source.capacity), sums)
        fit = each.solve(sample, lam) if power == 2 else each.kernel_ridge(sample, lam)
        error = norm(fit.at(Nodes(x, each.tabulate(x)))[:, 0] - jax.vmap(problem.target)(x))
        errors.append(poison(error, (fit.status[0] == 0) & each.covers(x)))
    return errors
