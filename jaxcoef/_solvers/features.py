"""Krylov on a kernel's features, for a `lam` that moments cannot resolve."""

import equinox as eqx
import jax
from jax import lax

from .._core import hardware
from .._core.numerics import einsum
from .._core.status import Status, first_failure, flag
from .._kernels.algebra import Kernel
from .base import Data, Job, Solution, Solver
from .derivative import Lams
from .expansion import Expansion, disturbed_below
from .factors import exact_factors
from .krylov import KrylovRidge
from .operator import ridge_terms, solve_ridge
from .series import Series, Shortcut
from .shortcut import Expanded, OwnFeatures
from .skeleton import Skeleton


class OnFeatures(Solver):
    """As accurate as `Krylov`, in time and memory linear in `T`."""

    rank: int = eqx.field(static=True)
    # For a smooth kernel, an expansion that is exact to rounding.
    expansion: Expansion | None = None

    def solve(self, kernel: Kernel, data: Data, lam: Lams) -> Solution:
        shortcut: Shortcut
        if self.expansion is None:
            gram = Skeleton(*jax.vmap(kernel.features, out_axes=1)(data.x))
            phi: Series = exact_factors(kernel, self.rank, data.x.dtype).phi
            shortcut, status = OwnFeatures(), flag(False, Status.OK)
        else:
            factors = self.expansion.factors(kernel)
            phi, gram = factors.phi, Skeleton(factors.phi(data.x).T, factors.psi(data.x).T)
            shortcut = Expanded(self.expansion, factors.error)
            status = first_failure(
                flag(~phi.covers(data.x).all(), Status.OUTSIDE_BOX),
                flag(lam < disturbed_below(factors.error), Status.BELOW_EXPANSION),
            )
        system = KrylovRidge(
            gram, *ridge_terms(data), lax.stop_gradient(gram), None, False, self.rank + 8
        )
        solution = solve_ridge(system, lam)
        return solution._replace(
            status=first_failure(solution.status, status),
            series=phi.combine(einsum("lmt,rt->lmr", solution.coef, gram.right)),
            shortcut=shortcut,
        )

    def memory(self, job: Job) -> float:
        return (3.0 + min(job.outputs, 8)) * (self.rank + 8) * job.size * job.dtype.itemsize

    def seconds(self, job: Job) -> float:
        nanoseconds = job.outputs * job.size * (self.rank + 8) ** 2
        return hardware.seconds(nanoseconds, job.dtype, gpu_gain=50)
