"""Refusing a job that would exceed the memory or take hours, with the way on."""

import numpy as np

from .._core import hardware
from .base import Job, Solver
from .expansion import MAX_DIM
from .krylov import Krylov

_TILED = Krylov(store=False)
_NYSTROM = "fewer centres, by centres= or estimators.Nystrom(1000), give another fit in linear time"


def admit(solver: Solver, job: Job, obstacle: str = "") -> Solver:
    """The solver, unless the job would exceed the memory or take hours."""
    if job.nodes:
        what = f"the error of {job.lams} values of lam at {job.nodes} nodes"
        hardware.require_memory(
            job.result_bytes - job.held, what, "pass lam in parts, or lower the nodes"
        )
    # The estimates would take longer than so small a fit.
    if (
        max(job.size, job.columns) <= 1024
        and job.replicates == job.outputs == 1
        and job.held < 2**28
    ):
        return solver
    what, remedy = f"{solver.name} at size {job.size}", obstacle or _linear_time(job.dim)
    if job.power == 2:
        remedy = "choose fewer centres" if job.centres else f"{remedy}; {_NYSTROM}"
    hours = job.replicates * job.solves * solver.seconds(job) / 3600
    if hours > solver.hours_allowed:
        raise ValueError(
            f"{what} would take about {hours:.3g} hours; {remedy}. "
            "To run it anyway, pass solver=solvers.Krylov(max_hours=math.inf)"
        )
    if _TILED.memory(job) + job.result_bytes < hardware.memory():
        remedy = f"Krylov(store=False) holds no matrix; {remedy}"
    hardware.require_memory(solver.memory(job) + job.result_bytes, what, solver.remedy or remedy)
    return solver


def _linear_time(dim: int) -> str:
    if dim > MAX_DIM:
        return f"in {dim} dimensions, this fit takes linear time only for a kernel of finite rank"
    return "solvers.LowRank(tol=1e-3) takes linear time"


def no_grid_serves(job: Job, tol: float, likely_error: float) -> str:
    reason = f"no grid is fine enough for this kernel and lam to {tol:g}"
    if (loose := round_up(likely_error)) >= 1:
        return f"{reason}; raise lam"
    way = f"tol={loose:g}" if job.is_study else f"solver=solvers.LowRank(tol={loose:g})"
    return f"{reason}; raise lam, or pass {way}"


def round_up(tol: float) -> float:
    return float(10 ** np.ceil(np.log10(tol)))
