"""The request for a fit in linear time, and which method meets it."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np

from .._core import checks
from .._core.checks import Box
from .._core.function import stage
from .._core.placement import on_device_of_data
from .._kernels.algebra import Kernel, KernelLike, as_kernel
from .._sampling.source import Given, Sample, Source
from .base import Job, Solver
from .derivative import Lams
from .expansion import MAX_DIM, NotExpandableError, expand_smooth
from .fits import Fit
from .grid.resolution import MAX_CELLS, Survey
from .grid.solver import OnGrid
from .streamed import OnExpansion, OnOwnFeatures

MAX_FEATURES = 4096


class LowRank(Solver):
    """The fit from a sample's moments. Time linear in `T`, and memory independent of it.

    A kernel of finite rank is solved exactly. A smooth kernel in up to three dimensions is
    expanded on a box, and each call checks the expansion on a million pairs of points or more.
    Calls build the expansion themselves when the kernel and the box are concrete; otherwise pass
    the result of `prepare` or of `solvers.choose`. Over chosen centres, it serves any kernel.

    Args:
        tol: admits any other continuous kernel in up to three dimensions, on a grid of splines, at
            this relative error. Every call estimates that error, and eager calls and drivers refine
            the grid until it is met.
        box: `(low, high)`, each a number or one per dimension. By default, the range of `x` or
            the support of the problem's marginals, or else a box that their draws seldom leave.
        terms: with `tol`, the fewest cells of the grid. By default they follow from the kernel.
    """

    streams: ClassVar[bool] = True
    takes_centres: ClassVar[bool] = True
    tol: float | None = eqx.field(static=True)
    box: tuple[tuple[float, ...], ...] | None = eqx.field(static=True)
    terms: int | None = eqx.field(static=True)
    # What `prepare` or `choose` built.
    method: Solver | None = eqx.field(repr=False)

    def __init__(
        self, *, tol: float | None = None, box: Any = None, terms: int | None = None
    ) -> None:
        self.tol = None if tol is None else checks.parameter("tol", tol, checks.POSITIVE)
        self.box = None if box is None else checks.box(box)
        self.terms = None if terms is None else checks.count("terms", terms, minimum=8)
        if (self.terms or 0) > MAX_CELLS:
            raise ValueError(f"terms must be at most {MAX_CELLS}, got {terms}")
        self.method = None

    @on_device_of_data
    def prepare(self, kernel: KernelLike, x: Any, lam: Any) -> LowRank:
        """Build the expansion once, for many calls or for use under `jit`.

        It serves this kernel and nearby ones, points in `box` or else in the range of `x`, and
        every `lam` from the smallest given.
        """
        x = checks.points("x", x)
        checks.require("x", x, checks.FINITE)
        job = Job.of(len(x), x.shape[1], checks.working_dtype(x), checks.regularization("lam", lam))
        kernel = stage(as_kernel(kernel), job.dim, job.dtype)
        source = Given(checks.cast(x, job.dtype), x, None, len(x))
        return self.holding(self.for_job(kernel, source, source.box(), job))

    def holding(self, method: Solver) -> LowRank:
        return eqx.tree_at(lambda s: s.method, self, method, is_leaf=lambda node: node is None)

    def for_job(self, kernel: Kernel, source: Source, box: Box | None, job: Job) -> Solver:
        if self.method:
            return self.method.for_job(kernel, source, box, job)
        rank = kernel.rank(job.dim) or 0
        own = OnOwnFeatures(rank) if 0 < rank <= MAX_FEATURES else None
        box = box if self.box is None else checks.box_in(self.box, job.dim)
        # Streaming through pieces costs less than rank**2 a draw, so it pays on long samples.
        if own and (box is None or checks.is_traced(kernel) or not job.nodes or job.dim > 1):
            return own
        if box is None:
            raise NotExpandableError(
                "LowRank needs a box that holds every point, and none is known for these: "
                "pass solver=solvers.LowRank(box=(low, high))"
            )
        if checks.is_traced(kernel):
            raise NotExpandableError(
                "LowRank needs a concrete kernel to build its expansion: pass the result of "
                "LowRank().prepare(kernel, x, lam)"
            )
        try:
            with jax.core.eval_context():
                return OnExpansion(expand_smooth(kernel, with_volume(box), job))
        except NotExpandableError as error:
            if own:
                return own
            if self.tol is None or job.dim > MAX_DIM:
                way = "; solvers.LowRank(tol=1e-3) approximates it" * (job.dim <= MAX_DIM)
                raise NotExpandableError(
                    f"LowRank cannot serve this kernel exactly: {error}{way}"
                ) from None
        survey = Survey.of(kernel, source, with_volume(box), job.size)
        grid = survey.grid(job, self.tol, self.terms)[0]
        return OnGrid(grid, self.tol).for_job(kernel, source, box, job)

    @property
    def tolerance(self) -> float:
        return self.method.tolerance if self.method else self.tol or 0.0

    def solve(self, sample: Sample, lams: Lams) -> Fit:
        raise TypeError("LowRank must first see the kernel; pass it as solver=, or call prepare")


def with_volume(box: Box) -> Box:
    low, high = box
    return low, np.where(high > low, high, low + np.maximum(np.abs(low), 1) * 1e-3)
