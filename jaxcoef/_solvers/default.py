"""The solver of a pure function, from shapes and the kernel's type alone."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from .._core.checks import is_traced
from .._core.hardware import memory, require_memory
from .._core.status import Status
from .._core.transforms import any_in_batch
from .._kernels.algebra import Kernel
from .base import Job, Solver
from .dense import Dense
from .expansion import MAX_DIM
from .features import OnFeatures
from .krylov import Krylov
from .low_rank import LowRank

# Up to this size the default is a solver that serves every lam.
_ALWAYS_QUADRATIC = 8192
_KRYLOV, _TILED = Krylov(), Krylov(store=False)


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


def fallback(asked: Solver | None, kernel: Kernel, job: Job) -> Solver | None:
    """What stands behind a default `LowRank`, so that a larger sample does not refuse a `lam`."""
    if asked is None and isinstance(resolve(None, kernel, job), LowRank):
        solver = OnFeatures(kernel.rank(job.dim) or 0)
        return solver if solver.memory(job) <= memory() / 2 else None
    return None


def unless_too_fine(result: Any, status: Array, retry: Callable[[], Any]) -> Any:
    """`retry()` if any `lam` is below what `LowRank` resolves."""
    # A gradient would otherwise fill the retry's residuals with zeros, even when it does not run.
    retry = jax.checkpoint(retry, prevent_cse=False)
    return lax.cond(any_in_batch(status == Status.BELOW_EXPANSION), retry, lambda: result)


def admit(solver: Solver, job: Job, why_not_low_rank: str = "", beside: float = 0) -> None:
    """Refuse a request that would exceed the memory, with the bytes `beside` it, or take hours."""
    # The estimates would take longer than so small a fit.
    if job.size <= 1024 and job.replicates == job.outputs == 1:
        return
    what = f"{type(solver).__name__} at size {job.size}"
    remedy = why_not_low_rank or _linear_time(job.dim)
    hours = job.replicates * solver.seconds(job) / 3600
    if hours > solver.hours_allowed:
        raise ValueError(
            f"{what} would take about {hours:.3g} hours; {remedy}. "
            "To run it anyway, pass solver=solvers.Krylov(max_hours=math.inf)"
        )
    if _TILED.memory(job) + beside < memory():
        remedy = f"Krylov(store=False) holds no matrix; {remedy}"
    require_memory(solver.memory(job) + beside, what, remedy)


def _linear_time(dim: int) -> str:
    if dim > MAX_DIM:
        return f"in {dim} dimensions, only a kernel of finite rank takes linear time"
    rough = ", and LowRank(tol=1e-3) for a rough one" * (dim == 1)
    return f"solvers.LowRank() takes linear time for a smooth kernel{rough}"


def smallest(lam: Any) -> float:
    """The smallest `lam` to plan for; NaN if it is traced, and so left to the solve to check."""
    return np.nan if is_traced(lam) else float(np.min(np.asarray(lam)))
