"""The solver of a pure function, from shapes and the kernel's type alone."""

import math
from typing import Any

import numpy as np

from .._core.checks import is_traced
from .._core.hardware import require_memory
from .._kernels.algebra import Kernel
from .base import Job, Solver
from .dense import Dense
from .krylov import Krylov
from .low_rank import LowRank

# Up to this size the default is a solver that serves every lam.
_ALWAYS_QUADRATIC = 8192
_KRYLOV = Krylov()
_LINEAR_TIME = (
    "solvers.LowRank() takes linear time for a smooth kernel in up to three dimensions, and "
    "LowRank(tol=1e-3) for a rough one in one dimension"
)


def require_solver(solver: Any) -> None:
    if not isinstance(solver, Solver | None):
        raise TypeError(
            f"solver must be None, solvers.Dense(), Krylov() or LowRank(), got {solver!r}"
        )


def resolve(solver: Solver | None, kernel: Kernel, job: Job) -> Solver:
    require_solver(solver)
    if solver is not None:
        return solver
    if job.size > _ALWAYS_QUADRATIC:
        return LowRank() if (kernel.rank(job.dim) or math.inf) <= 1024 else _KRYLOV
    # Krylov needs a run for each output; one factorization serves them all.
    return Dense() if job.outputs > max(8, job.size // 16) else _KRYLOV


def admit(solver: Solver, job: Job, why_not_low_rank: str = "") -> None:
    """Refuse a request that would exceed the memory or take hours."""
    # The estimates would take longer than so small a fit.
    if job.size <= 1024 and job.replicates == job.outputs == 1:
        return
    what = f"{type(solver).__name__} at size {job.size}"
    remedy = why_not_low_rank or _LINEAR_TIME
    require_memory(solver.memory(job), what, f"Krylov(store=False) holds no matrix; {remedy}")
    hours = job.replicates * solver.seconds(job) / 3600
    if hours > solver.hours_allowed:
        raise ValueError(
            f"{what} would take about {hours:.3g} hours; {remedy}. "
            "To run it anyway, pass solver=solvers.Krylov(max_hours=math.inf)"
        )


def smallest(lam: Any) -> float:
    """The smallest `lam` to plan for; NaN if it is traced, and so left to the solve to check."""
    return np.nan if is_traced(lam) else float(np.min(np.asarray(lam)))
