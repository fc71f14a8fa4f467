"""What a replicate costs, and so how many to run at once."""

from .._core import hardware
from .._sampling.problem import Problem
from .._solvers.base import Job, Solver
from .._solvers.default import admit
from .._solvers.low_rank import LowRank

_MOST_LANES = 1024
# Progress and checkpoints wait for a whole batch.
_BATCH_SECONDS = 1.0


def seconds(problem: Problem, solver: Solver, job: Job) -> float:
    """A fit that is not streamed must also be evaluated at every node."""
    pairs = 0 if isinstance(solver, LowRank) else float(job.size) * min(problem.nodes, 8192)
    return solver.seconds(job) + pairs * (2e-9 if hardware.on_cpu() else 2e-11)


def memory(problem: Problem, solver: Solver, job: Job) -> float:
    """The solver's bytes, and those of every fit at the nodes."""
    numbers = problem.nodes * job.lams
    if not isinstance(solver, LowRank):
        numbers += job.size * (job.lams + min(problem.nodes, hardware.tile_rows(job.size)))
    return solver.memory(job) + float(numbers) * job.dtype.itemsize


def admit_replicates(
    problem: Problem, solver: Solver, job: Job, why_not_low_rank: str = ""
) -> None:
    admit(solver, job, why_not_low_rank)
    hardware.require_memory(
        memory(problem, solver, job),
        f"the error of {job.lams} values of lam at {problem.nodes} nodes",
        "pass lam in parts, or lower the problem's nodes",
    )


def lanes(problem: Problem, solver: Solver, job: Job) -> int:
    """Replicates to run at once. A CPU is fastest with one, which stays in its cache."""
    if hardware.on_cpu():
        return 1
    affordable = hardware.free_memory() / 2 / memory(problem, solver, job)
    timely = _BATCH_SECONDS / seconds(problem, solver, job)
    return min(job.replicates, hardware.power_of_two(min(affordable, timely, _MOST_LANES)))
