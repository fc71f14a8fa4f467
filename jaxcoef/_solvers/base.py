"""What a solver is asked, and what it must be able to do."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Array, Float, Int

from .._core import checks, hardware
from .._core.status import Status, first_failure, flag
from .._kernels.algebra import Kernel
from .._kernels.pairwise import Points
from .._sampling.data import Data
from .._sampling.source import Sample, Source
from .derivative import Lams
from .fits import Fit
from .series import Series

# Long enough to fill a GPU, and short enough that idle lanes cost far less than a compilation.
_BATCH_SECONDS = 0.25


class Job(NamedTuple):
    """The shape of a request, from which its cost follows."""

    size: int
    dim: int
    dtype: np.dtype
    # NaN if `lam` is traced, and so left to the solve to check.
    smallest_lam: float
    outputs: int = 1
    replicates: int = 1
    lams: int = 1
    # The points at which each fit's error is integrated. With none, its coefficients are read.
    nodes: int = 0
    # `lam` is added to this power of the matrix: 2 in the paper's estimator, 1 in kernel ridge.
    power: int = 2
    # Whether a driver on the host shares the set-up among replicates, and reruns those that fail.
    is_study: bool = False
    # The relative error that a solver may add to a replicate's error, unasked.
    tol: float = 0.0
    # Whether a measure needs the fit's modes, and so a dense factorization.
    needs_modes: bool = False
    # The number of centres, if they are chosen and not the rows.
    centres: int = 0
    # The devices that one fit may spread its rows over.
    devices: int = 1
    # The solves that the estimator makes of one sample, and the bytes that it holds beside them.
    solves: float = 1
    held: float = 0
    # Whether a gradient in the kernel may be taken, which holds each tile's cotangent too.
    has_gradient: bool = False

    @classmethod
    def of(cls, size: int, dim: int, dtype: np.dtype, lam: Any, **others: Any) -> Job:
        smallest = np.nan if checks.is_traced(lam) else float(np.min(np.asarray(lam)))
        return cls(int(size), dim, dtype, smallest, lams=np.size(lam), **others)

    def at(self, size: int, lams: np.ndarray) -> Job:
        """The job at one of a study's sizes, before its estimator has made it its own."""
        return self._replace(size=int(size), smallest_lam=float(lams.min()), solves=1, held=0)

    @property
    def columns(self) -> int:
        """The number of centres, chosen or not."""
        return self.centres or self.size

    @property
    def krylov_steps(self) -> float:
        """Roughly the steps of one run, for a kernel of size 1."""
        lam = float(np.nan_to_num(self.smallest_lam, nan=1e-4))
        return 5 + 2 * lam ** -(0.25 if self.power == 2 else 0.4)

    @property
    def result_bytes(self) -> float:
        """The fits at the nodes; or else the data and the coefficients, and a copy of each."""
        given = 2.0 * self.columns * (self.dim + self.outputs * (1 + self.lams))
        return (float(self.nodes) * self.lams or given) * self.dtype.itemsize + self.held

    @property
    def seconds_over_centres(self) -> float:
        """The time to sum a fit over its centres at every node."""
        return hardware.seconds(
            2.0 * self.columns * min(self.nodes, 8192), self.dtype, gpu_gain=100
        )

    @property
    def bytes_over_centres(self) -> float:
        """The coefficients and the tiles of that sum."""
        tile = min(self.nodes, hardware.tile_rows(self.columns))
        numbers = self.lams + tile * (1 + self.has_gradient)
        return bool(self.nodes) * float(self.columns) * numbers * self.dtype.itemsize


class Solver(eqx.Module):
    """The base class of solvers. A subclass defines `solve`, and may state its own costs."""

    # Whether it reads a sample only in blocks, and so in constant memory.
    streams: ClassVar[bool] = False
    # Whether it heeds `sample.centres`, and `sample.filter`.
    takes_centres: ClassVar[bool] = False
    takes_filters: ClassVar[bool] = False
    # Whether it spreads one fit over a mesh of devices.
    spreads: ClassVar[bool] = False

    @abc.abstractmethod
    def solve(self, sample: Sample, lams: Lams) -> Fit:
        """The fits `coef = (K'WK + lam T**2)**-1 K'W y`, for the weights `W` of the rows."""

    def kernel_ridge(self, sample: Sample, lams: Lams) -> Fit:
        """The fits `coef = (WK + lam T)**-1 W y`. A subclass need not offer them."""
        raise TypeError(f"{self.name} does not solve kernel ridge regression; use another solver")

    def seconds(self, job: Job) -> float:
        """Roughly the time that one replicate takes. By default, that of a dense factorization."""
        work = 0.3 * job.size * job.columns * min(job.size, job.columns)
        return hardware.seconds(work, job.dtype, 15) + job.seconds_over_centres

    def memory(self, job: Job) -> float:
        """Roughly the bytes that one replicate needs. By default, those of such a factorization."""
        return 9.0 * job.size * job.columns * job.dtype.itemsize + job.bytes_over_centres

    def lanes(self, job: Job) -> int:
        """Replicates to run at once, however many are asked for, so that one program serves all."""
        here = hardware.current()
        affordable = here.memory / 4 / (self.memory(job) + job.result_bytes)
        return hardware.power_of_two(
            min(affordable, _BATCH_SECONDS / (job.solves * self.seconds(job)), here.lanes)
        )

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def hours_allowed(self) -> float:
        return np.inf

    @property
    def remedy(self) -> str:
        """The way on when a job is too large for it, if another solver is none."""
        return ""

    def for_one_lam(self) -> Solver:
        """What serves the many trial fits of a search, each of which has one `lam`."""
        return self

    # The rest serves solvers that stream or approximate.

    def for_job(self, kernel: Kernel, source: Source, box: checks.Box | None, job: Job) -> Solver:
        """On the host: the solver that does this job, for a staged kernel and points in `box`."""
        return self

    def set_up(self, kernel: Kernel, source: Source) -> Solver:
        """In compiled code: the same, holding the work that all samples of the source share."""
        return self

    def mended(self, cause: Status, kernel: Kernel, source: Source, job: Job) -> Solver | None:
        """On the host: the same method, changed to meet this cause of failure, if it can be."""
        return None

    def sums(self, block: Data, power: int) -> Any:
        """What it keeps of a block of rows. Its totals come back as `sample.sums`."""
        return None

    def block_rows(self, lanes: int) -> int:
        """The rows in a block, when this many samples are read at once."""
        return 1

    def directions(self, sample: Sample, lams: Lams) -> Directions | None:
        """The singular functions of the sample's matrix, if its sums give them exactly."""
        return None

    def covers(self, points: Points) -> Any:
        """Whether its box holds all these points."""
        return True

    def tabulate(self, points: Points) -> Any:
        """What its fits can share at points that it covers, as `Nodes.table`."""
        return None

    @property
    def has_smooth_fits(self) -> bool:
        return False

    @property
    def tolerance(self) -> float:
        """The relative error that it may add, or 0 if it is exact."""
        return 0.0

    @property
    def approximation(self) -> Approximation | None:
        """After `set_up`."""
        return None


class Directions(NamedTuple):
    """`K / T` is `left(x) @ right(u).T / T`. The left ones have these mean squares, by the rows'
    weights, and the right ones are orthonormal."""

    squares: Float[Array, " rank"]
    left: Series
    right: Series
    # The weighted means of `y` times the left ones.
    cross: Float[Array, "outputs rank"]
    # Whether they are accurate enough for each `lam`.
    status: Int[Array, " lams"]


class Approximation(eqx.Module):
    """How to estimate the error of a solver that is not exact."""

    tol: float = eqx.field(static=True)
    # A coarser solver, which reads the same sums. Its difference is one part of the estimate.
    rival: Solver

    @abc.abstractmethod
    def share(self, power: int) -> Any:
        """The error, as a fraction of that difference."""

    @abc.abstractmethod
    def in_fitted(self, fit: Fit, rival: Fit, data: Data, is_tikhonov: bool) -> Lams:
        """The whole estimate for the fitted values, relative to their size."""

    @abc.abstractmethod
    def in_error(
        self, fit: Fit, size: Any, lams: Lams, power: int, noise: Any, error: Lams
    ) -> Lams:
        """What both solvers miss alike in the L2 error, given the noise's root mean square."""

    @abc.abstractmethod
    def at_centres(self, fit: Fit, size: Any, lams: Lams, power: int, residual: Lams) -> Lams:
        """What they miss in the fit's value at a centre."""


def unless_outside(sample: Sample, status: Any) -> Any:
    """The status of a solve from sums, which count the points that lay outside the solver's box."""
    is_outside = (sample.sums.outside > 0) & (status != Status.NOT_FINITE)
    return first_failure(flag(is_outside, Status.OUTSIDE_BOX), status)
