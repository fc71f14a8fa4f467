"""The fit in time linear in the sample size."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .._core import checks, hardware
from .._core.checks import Box
from .._core.function import stage
from .._core.numerics import nonzero, norm
from .._core.placement import on_device_of_data
from .._core.status import Status, first_failure, flag
from .._core.transforms import split_rows
from .._kernels.algebra import Kernel, KernelLike, as_kernel
from .base import Data, Job, Solution, Solver
from .derivative import Lams
from .expansion import Expansion, NotExpandableError, expand_rough, expand_smooth, factorize
from .factors import Block, ChebyshevFactors, Factors, accumulate, exact_factors
from .misfit import Misfit
from .series import Series, Shortcut
from .shortcut import Expanded, OwnFeatures

MAX_FEATURES = 4096
MAX_ROUGH_TERMS = 1024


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

    tol: float | None = eqx.field(static=True)
    box: tuple[tuple[float, ...], ...] | None = eqx.field(static=True)
    terms: int = eqx.field(static=True)
    # None before `prepare`; then none for exact features, one if smooth, and two if rough.
    expansions: tuple[Expansion, ...] | None = eqx.field(repr=False)

    def __init__(self, *, tol: float | None = None, box: Any = None, terms: int = 128) -> None:
        self.tol = None if tol is None else checks.parameter("tol", tol, checks.POSITIVE)
        self.box = None if box is None else _checked_box(box)
        self.terms = checks.count("terms", terms, minimum=8)
        if self.terms > MAX_ROUGH_TERMS:
            raise ValueError(f"terms must be at most {MAX_ROUGH_TERMS}, got {terms}")
        self.expansions = None

    @on_device_of_data
    def prepare(self, kernel: KernelLike, x: Any, lam: Any) -> "LowRank":
        """Build the expansion once, for many calls or for use under `jit`.

        It serves this kernel and nearby ones, points in `box` or else in the range of `x`, and
        every `lam` from the smallest given.
        """
        x = checks.points("x", x)
        checks.require("x", x, checks.FINITE)
        dtype = checks.working_dtype(x)
        job = Job(len(x), x.shape[1], dtype, np.min(checks.regularization("lam", lam)))
        return self.prepared(stage(as_kernel(kernel), job.dim, dtype), range_of(x), job, True)

    def prepared(
        self, kernel: Kernel, support: Box | None, job: Job, exact_coef: bool
    ) -> "LowRank":
        """`prepare` for a staged kernel. `exact_coef` is for fits, whose coefficients are read."""
        if self.expansions is not None:
            return self
        exact = 0 < (kernel.rank(job.dim) or 0) <= MAX_FEATURES
        box = support if self.box is None else self._box_in(job.dim)
        if box is None or checks.is_traced(kernel):
            if exact:
                return self.with_expansions(())
            if box is None:
                raise NotExpandableError(
                    "LowRank needs a box that holds every point, and none is known for these: "
                    "pass solver=solvers.LowRank(box=(low, high))"
                )
            raise NotExpandableError(
                "LowRank needs a concrete kernel to build its expansion: pass the result of "
                "LowRank().prepare(kernel, x, lam)"
            )
        # Streaming through pieces costs less than rank**2 a draw, so it pays on long samples.
        if exact and (exact_coef or job.dim > 1):
            return self.with_expansions(())
        low, high = box
        box = low, np.where(high > low, high, low + np.maximum(np.abs(low), 1) * 1e-3)
        with jax.core.eval_context():
            try:
                return self.with_expansions(
                    (expand_smooth(kernel, box, job.dtype, job.smallest_lam, exact_coef),)
                )
            except NotExpandableError as error:
                if exact:
                    return self.with_expansions(())
                if self.tol is None or job.dim > 1:
                    way = "; solvers.LowRank(tol=1e-3) approximates it" * (job.dim == 1)
                    raise NotExpandableError(
                        f"LowRank cannot serve this kernel exactly: {error}{way}"
                    ) from None
            ranks = self.terms, self.terms // 2
            return self.with_expansions(
                tuple(expand_rough(kernel, box, job.dtype, rank) for rank in ranks)
            )

    def refined(self, kernel: Kernel) -> "LowRank | None":
        """The same with twice the terms, if it approximates a rough kernel and has room."""
        if not self.is_approximate or checks.is_traced(kernel, self):
            return None
        assert self.expansions
        basis = self.expansions[0].basis
        if 2 * basis.panels > MAX_ROUGH_TERMS:
            return None
        with jax.core.eval_context():
            box = np.asarray(basis.low), np.asarray(basis.high)
            finer = expand_rough(kernel, box, box[0].dtype, 2 * basis.panels)
        return self.with_expansions((finer, self.expansions[0]))

    @property
    def is_approximate(self) -> bool:
        return len(self.expansions or ()) == 2

    def rank(self, kernel: Kernel, dim: int) -> int:
        return self.expansions[0].psi.shape[1] if self.expansions else kernel.rank(dim) or 0

    def factors(self, kernel: Kernel, dim: int, dtype: np.dtype) -> tuple[Factors, ...]:
        if not self.expansions:
            return (exact_factors(kernel, self.rank(kernel, dim), dtype),)
        low = self.expansions[0].basis.low
        if (len(low), low.dtype) != (dim, dtype):
            raise ValueError(
                f"solver was prepared for {low.dtype} points of dimension {len(low)}, "
                f"got {dtype} points of dimension {dim}"
            )
        return tuple(factorize(expansion, kernel) for expansion in self.expansions)

    def solve(self, kernel: Kernel, data: Data, lam: Lams) -> Solution:
        fine, *coarse = self.factors(kernel, data.x.shape[1], data.x.dtype)
        coef, series, status = _fit(fine, data, lam)
        approximation = jnp.zeros_like(lam)
        if coarse:
            approximation = _approximation(kernel, data, lam, fine, coarse[0], coef, series)
        shortcut: Shortcut = OwnFeatures()
        if self.expansions and isinstance(fine, ChebyshevFactors):
            shortcut = Expanded(self.expansions[0], fine.error)
        return Solution(coef, self.judged(status, approximation), approximation, series, shortcut)

    def judged(self, status: Array, relative_error: Array) -> Array:
        return first_failure(status, flag(relative_error > (self.tol or 0), Status.ABOVE_TOLERANCE))

    def memory(self, job: Job) -> float:
        terms = math.prod(self.expansions[0].basis.orders) if self.expansions else 1024
        return (3.0 * terms**2 + (2**22 if hardware.on_cpu() else 2**18)) * job.dtype.itemsize

    def seconds(self, job: Job) -> float:
        nanoseconds = 1e5 + 300.0 * job.size
        if self.expansions:
            basis, (terms, rank) = self.expansions[0].basis, self.expansions[0].psi.shape
            per_draw = 70 + 0.05 * 2**job.dim * math.prod(basis.orders)
            nanoseconds = 1e5 + per_draw * job.size + 0.6 * rank**3 + 0.1 * terms * rank**2
        return hardware.seconds(nanoseconds, job.dtype, gpu_gain=50)

    def with_expansions(self, expansions: tuple[Expansion, ...]) -> "LowRank":
        return eqx.tree_at(lambda s: s.expansions, self, expansions, is_leaf=lambda n: n is None)

    def _box_in(self, dim: int) -> Box:
        assert self.box
        if len(self.box[0]) not in (1, dim):
            raise ValueError(f"box has {len(self.box[0])} dimensions, but the points have {dim}")
        return np.resize(self.box[0], dim), np.resize(self.box[1], dim)


def range_of(x: Any) -> Box | None:
    return None if checks.is_traced(x) else (np.min(np.asarray(x), 0), np.max(np.asarray(x), 0))


def _checked_box(box: Any) -> tuple[tuple[float, ...], ...]:
    if not hasattr(box, "__len__") or len(box) != 2:
        raise ValueError(f"box must be a pair (low, high), got {box!r}")
    low, high = np.broadcast_arrays(*(checks.parameter("box", side, max_ndim=1) for side in box))
    checks.require("box's high - low", high - low, checks.POSITIVE)
    return tuple(np.ravel(low).tolist()), tuple(np.ravel(high).tolist())


def _fit(factors: Factors, data: Data, lam: Lams) -> tuple[Array, Series, Array]:
    weights = [data.counted] if data.weights is None else [data.weights, data.counted]
    x = split_rows(data.x, factors.block_rows())
    counts, weighted_y = (
        split_rows(columns, factors.block_rows(), "constant")
        for columns in (jnp.stack(weights, 1), data.y * weights[0][:, None])
    )
    sums = accumulate(lambda i: factors.sums(Block(x[i], counts[i].T, weighted_y[i].T)), len(x))
    t, w, status = factors.solve(sums, data.size, lam)
    coef = factors.psi.combine(t / data.size.astype(t.dtype))(data.x) * data.counted[:, None]
    return coef.T.reshape(*t.shape[:2], -1), factors.phi.combine(w), status


def _approximation(
    kernel: Kernel, data: Data, lam: Lams, fine: Factors, coarse: Factors, coef: Array, fit: Series
) -> Array:
    """The estimated relative error of the fitted values: by a coarser expansion, and by what both
    leave out of the kernel."""
    kernel, data, lam, coarse, coef, fit = lax.stop_gradient((kernel, data, lam, coarse, coef, fit))
    weights, size = (
        data.counted if data.weights is None else data.weights,
        data.size.astype(lam.dtype),
    )
    fitted, rival = (s(data.x).T.reshape(coef.shape) for s in (fit, _fit(coarse, data, lam)[1]))

    def length(values: Array, factors: Array = data.counted) -> Array:
        return norm((values * factors[None, None]).reshape(len(lam), -1))

    misfit = Misfit.of(kernel, fine, data.x, data.size)
    unseen = misfit.in_fitted(size, lam, length(coef), length(data.y.T[None] - fitted, weights))
    return (length(fitted - rival) + unseen) / nonzero(length(fitted))
