"""What a replicate costs, and so how many to run at once."""

from .._core import hardware
from .._sampling.problem import Problem
from .._solvers.base import Job, Solver
from .._solvers.default import admit
from .._solvers.features import OnFeatures
from .._solvers.low_rank import LowRank

# Long enough to fill a GPU, and short enough that idle lanes cost far less than a compilation.
_BATCH_SECONDS = 0.25


def seconds(problem: Problem, solver: Solver, job: Job) -> float:
    """A fit that is no series must also be summed at every node."""
    has_series = isinstance(solver, LowRank | OnFeatures)
    pairs = 0 if has_series else float(job.size) * min(problem.nodes, 8192)
    return solver.seconds(job) + hardware.seconds(2 * pairs, job.dtype, gpu_gain=100)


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
    """Replicates to run at once, however many are asked for, so that one program serves all."""
    here = hardware.current()
    affordable = here.memory / 4 / memory(problem, solver, job)
    timely = _BATCH_SECONDS / seconds(problem, solver, job)
    return hardware.power_of_two(min(affordable, timely, here.lanes))
