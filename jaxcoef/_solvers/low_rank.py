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
from .._sampling.source import Given, Sample
from .base import Job, Solver
from .derivative import Lams
from .expansion import NotExpandableError, expand_smooth
from .fits import Fit
from .projection import MAX_TERMS, OnProjection
from .streamed import OnExpansion, OnOwnFeatures

MAX_FEATURES = 4096


class LowRank(Solver):
    """The fit from a sample's moments. Time linear in `T`, and memory independent of it.

    A kernel of finite rank is solved exactly. A smooth kernel in up to three dimensions is
    expanded on a box, and each call checks the expansion on a million pairs of points or more.
    Calls build the expansion themselves when the kernel and the box are concrete; otherwise pass
    the result of `prepare` or of `solvers.choose`.

    Args:
        tol: admits a rough kernel in one dimension, at this relative error. The error is estimated
            by solving again with half the terms, and from what the terms leave out of the kernel.
        box: `(low, high)`, each a number or one per dimension. By default, the range of `x` or
            the support of the problem's marginals.
        terms: with `tol`, the terms to start from. Eager calls and drivers double them as needed.
    """

    streams: ClassVar[bool] = True
    tol: float | None = eqx.field(static=True)
    box: tuple[tuple[float, ...], ...] | None = eqx.field(static=True)
    terms: int = eqx.field(static=True)
    # What `prepare` or `choose` built.
    method: Solver | None = eqx.field(repr=False)

    def __init__(self, *, tol: float | None = None, box: Any = None, terms: int = 128) -> None:
        self.tol = None if tol is None else checks.parameter("tol", tol, checks.POSITIVE)
        self.box = None if box is None else checks.box(box)
        self.terms = checks.count("terms", terms, minimum=8)
        if self.terms > MAX_TERMS:
            raise ValueError(f"terms must be at most {MAX_TERMS}, got {terms}")
        self.method = None

    @on_device_of_data
    def prepare(self, kernel: KernelLike, x: Any, lam: Any) -> "LowRank":
        """Build the expansion once, for many calls or for use under `jit`.

        It serves this kernel and nearby ones, points in `box` or else in the range of `x`, and
        every `lam` from the smallest given.
        """
        x = checks.points("x", x)
        checks.require("x", x, checks.FINITE)
        job = Job.of(len(x), x.shape[1], checks.working_dtype(x), checks.regularization("lam", lam))
        kernel = stage(as_kernel(kernel), job.dim, job.dtype)
        return self.holding(self.for_job(kernel, Given(x, x, None, len(x)).box(), job))

    def holding(self, method: Solver) -> "LowRank":
        return eqx.tree_at(lambda s: s.method, self, method, is_leaf=lambda node: node is None)

    def for_job(self, kernel: Kernel, box: Box | None, job: Job) -> Solver:
        if self.method:
            return self.method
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
        low, high = box
        box = low, np.where(high > low, high, low + np.maximum(np.abs(low), 1) * 1e-3)
        try:
            with jax.core.eval_context():
                return OnExpansion(expand_smooth(kernel, box, job))
        except NotExpandableError as error:
            if own:
                return own
            if self.tol is None or job.dim > 1:
                way = "; solvers.LowRank(tol=1e-3) approximates it" * (job.dim == 1)
                raise NotExpandableError(
                    f"LowRank cannot serve this kernel exactly: {error}{way}"
                ) from None
        return OnProjection.of(kernel, box, job.dtype, self.terms, self.tol)

    def solve(self, sample: Sample, lams: Lams) -> Fit:
        raise TypeError("LowRank must first see the kernel; pass it as solver=, or call prepare")
