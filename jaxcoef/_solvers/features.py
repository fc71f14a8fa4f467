"""Krylov on a kernel's features, for a `lam` that moments cannot resolve."""

from typing import ClassVar

import equinox as eqx
import jax
from jax import lax

from .._core import hardware
from .._core.numerics import einsum
from .._core.status import Status, first_failure, flag
from .._kernels.operator import Skeleton
from .._sampling.source import Sample
from .base import Job, Solver
from .derivative import Lams
from .expansion import Expansion
from .factors import ExactFactors
from .fits import Fit, InSeries, OverCentres
from .krylov_systems import Forms, KrylovRidge
from .series import Series, Shortcut
from .shortcut import Expanded, OwnFeatures


class KrylovOnFeatures(Solver):
    """As accurate as `Krylov`, in time and memory linear in `T`."""

    takes_filters: ClassVar[bool] = True
    rank: int = eqx.field(static=True)
    # For a smooth kernel, an expansion that is exact to rounding.
    expansion: Expansion | None = None

    def solve(self, sample: Sample, lams: Lams) -> Fit:
        kernel, data = sample.kernel, sample.whole()
        shortcut: Shortcut
        if self.expansion is None:
            gram = Skeleton(*jax.vmap(kernel.features, out_axes=1)(data.x))
            phi: Series = ExactFactors(kernel, self.rank, data.x.dtype).phi
            shortcut, status = OwnFeatures(), flag(False, Status.OK)
        else:
            factors = self.expansion.factors(kernel)
            phi, gram = factors.phi, Skeleton(factors.phi(data.x).T, factors.psi(data.x).T)
            shortcut = Expanded(self.expansion, factors.error)
            status = first_failure(
                flag(~phi.covers(data.x).all(), Status.OUTSIDE_BOX),
                flag(lams < factors.disturbed_below(2), Status.BELOW_EXPANSION),
            )
        forms = Forms(lax.stop_gradient(gram), None, False, self.rank + 8)
        system = KrylovRidge(gram, *KrylovRidge.terms(data), forms)
        fit = system.fit(sample.gram(data), lams, sample.filter)
        weights = einsum("lmt,rt->lmr", fit.coef, gram.right)
        status = first_failure(fit.status, status)
        if not sample.wants_coef and self.expansion is None:
            return InSeries(status, phi, weights)
        return OverCentres(kernel, data.x, fit.coef, status, phi.combine(weights), shortcut)

    @property
    def name(self) -> str:
        return "Krylov"

    def memory(self, job: Job) -> float:
        return (3.0 + min(job.outputs, 8)) * (self.rank + 8) * job.size * job.dtype.itemsize

    def seconds(self, job: Job) -> float:
        nanoseconds = job.outputs * job.size * (self.rank + 8) ** 2
        return hardware.seconds(nanoseconds, job.dtype, gpu_gain=50)
