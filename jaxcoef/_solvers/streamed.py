"""The solvers that `LowRank` becomes once it has seen the kernel."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import hardware
from .._core.numerics import matmul
from .._core.status import Status, first_failure, flag
from .._core.workarounds import rerun_if
from .._kernels.algebra import Kernel
from .._kernels.pairwise import Points
from .._sampling.data import Data
from .._sampling.source import Sample, Source
from .base import Directions, Job, Solver, unless_outside
from .dense import Modes
from .derivative import Lams, Path, solve
from .expansion import Expansion, factorize
from .factors import ExactFactors, Sums
from .fits import Fit, InSeries, OverCentres, Values, streamed_sum
from .series import Shortcut
from .shortcut import Expanded, OwnFeatures


class Streamed(Solver):
    """The fit from a sample's moments, for a kernel `phi(x) @ psi(u)`."""

    streams: ClassVar[bool] = True
    takes_filters: ClassVar[bool] = True
    # The `Factors`, after `set_up`.
    factors: Any = eqx.field(default=None, kw_only=True)
    # What takes over, within the compiled call, at a `lam` that is too small for moments.
    fallback: Solver | None = eqx.field(default=None, kw_only=True)

    @abc.abstractmethod
    def shortcut(self) -> Shortcut: ...

    @property
    def name(self) -> str:
        return "LowRank"

    def sums(self, block: Data, power: int) -> Sums:
        return self.factors.sums(block, power)

    def block_rows(self, lanes: int) -> int:
        return self.factors.block_rows(lanes)

    def covers(self, points: Points) -> Array:
        return self.factors.phi.covers(points).all()

    def tabulate(self, points: Points) -> Array:
        return self.factors.phi(points)

    def modes(self, clean: Sample, noisy: Sample) -> Modes:
        plain, weighted = (self.factors.moments(s.sums.over(s.size)) for s in (clean, noisy))
        squares, root, *_ = plain.diagonalize()
        spread = matmul(root.T, matmul(weighted.left, root)) / clean.size.astype(root.dtype)
        functions = InSeries(jnp.zeros(len(root), jnp.int8), self.factors.phi, root.T[:, None])
        return Modes(functions, squares, matmul(plain.cross[0], root), spread)

    def directions(self, sample: Sample, lams: Lams) -> Directions:
        moments = self.factors.moments(sample.sums.over(sample.size))
        squares, root, inverse_root, _ = moments.diagonalize()
        left, right = self.factors.phi.combine(root.T), self.factors.psi.combine(inverse_root.T)
        alone = dataclasses.replace(self, fallback=None)
        status = alone.solve(sample._replace(wants_coef=False), lams).status
        return Directions(jnp.maximum(squares, 0), left, right, matmul(moments.cross, root), status)

    def solve(self, sample: Sample, lams: Lams) -> Fit:
        moments = self.factors.moments(sample.sums.over(sample.size))
        t, status = solve(moments, lams, sample.filter)

        def coef(data: Data) -> Values:
            series = self.factors.psi.combine(t / sample.size.astype(t.dtype))
            return series(data.x) * data.centre_weights[:, None]

        fit = self._fit(sample, lams, 2, status, matmul(t, moments.right), coef)
        if fallback := self.fallback:
            return rerun_if(
                fit.status == Status.BELOW_EXPANSION, lambda: fallback.solve(sample, lams), fit
            )
        return fit

    def kernel_ridge(self, sample: Sample, lams: Lams) -> Fit:
        weights, status = solve(self.factors.mixed_moments(sample.sums.over(sample.size)), lams)

        def coef(data: Data) -> Values:
            fitted = self.factors.phi.combine(weights)(data.x).reshape(len(data.x), len(lams), -1)
            shares = jnp.outer(data.row_weights, 1 / (lams * sample.size.astype(lams.dtype)))
            return ((data.y[:, None] - fitted) * shares[..., None]).reshape(len(data.x), -1)

        return self._fit(sample, lams, 1, status, weights, coef)

    def _fit(
        self,
        sample: Sample,
        lams: Lams,
        power: int,
        status: Array,
        weights: Path,
        coef: Callable,
    ) -> Fit:
        """`coef(data)` gives the coefficients of any rows of the sample."""
        phi, smallest = self.factors.phi, self.factors.smallest_lam(power)
        status = first_failure(
            flag(jnp.isnan(smallest), Status.NOT_FINITE),
            unless_outside(sample, status),
            flag(lams < smallest, Status.BELOW_EXPANSION),
        )
        if sample.wants_coef:
            data, series = sample.whole(), phi.combine(weights)
            columns = coef(data).T.reshape(*weights.shape[:2], -1)
            return OverCentres(sample.kernel, data.x, columns, status, series, self.shortcut())

        summed = streamed_sum(sample, coef, self.block_rows(1)) if self.has_smooth_fits else None
        return InSeries(status, phi, weights, summed)


class OnOwnFeatures(Streamed):
    """For a kernel of finite rank."""

    rank: int = eqx.field(static=True)

    def set_up(self, kernel: Kernel, source: Source) -> OnOwnFeatures:
        return dataclasses.replace(self, factors=ExactFactors(kernel, self.rank, source.dtype))

    def shortcut(self) -> Shortcut:
        return OwnFeatures()

    def seconds(self, job: Job) -> float:
        return hardware.seconds(1e5 + 300.0 * job.size, job.dtype, gpu_gain=50)

    def memory(self, job: Job) -> float:
        return self.fallback.memory(job) if self.fallback else _memory(3 * 1024**2, job.dtype)


class OnExpansion(Streamed):
    """For a smooth kernel on a box."""

    expansion: Expansion

    @property
    def rank(self) -> int:
        return self.expansion.psi.shape[1]

    def set_up(self, kernel: Kernel, source: Source) -> OnExpansion:
        source.require_like(self.expansion.basis.low)
        return dataclasses.replace(self, factors=factorize(self.expansion, kernel))

    def shortcut(self) -> Shortcut:
        return Expanded(self.expansion, self.factors.error)

    @property
    def has_smooth_fits(self) -> bool:
        return True

    def seconds(self, job: Job) -> float:
        basis, (terms, rank) = self.expansion.basis, self.expansion.psi.shape
        per_draw = 70 + 0.05 * 2**job.dim * math.prod(basis.orders)
        nanoseconds = 1e5 + per_draw * job.size + 0.6 * rank**3 + 0.1 * terms * rank**2
        return hardware.seconds(nanoseconds, job.dtype, gpu_gain=50)

    def memory(self, job: Job) -> float:
        terms, rank = self.expansion.psi.shape
        return _memory(2**job.dim * terms * rank + 8 * rank**2, job.dtype)


def _memory(numbers: int, dtype: np.dtype) -> float:
    """Those of the solve, and a block of rows."""
    return (numbers + (2**22 if hardware.on_cpu() else 2**18)) * dtype.itemsize
