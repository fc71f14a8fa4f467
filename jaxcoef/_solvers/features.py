"""Krylov on a finite-rank kernel's own features, for a `lam` that moments cannot resolve."""

import equinox as eqx
import jax
from jax import lax

from .._core import hardware
from .._core.numerics import einsum
from .._kernels.algebra import Kernel
from .base import Data, Job, Solution, Solver
from .derivative import Lams
from .factors import exact_factors
from .krylov import KrylovRidge
from .operator import ridge_terms, solve_ridge
from .shortcut import OwnFeatures
from .skeleton import Skeleton


class OnFeatures(Solver):
    """As accurate as `Krylov`, in time and memory linear in `T`."""

    rank: int = eqx.field(static=True)

    def solve(self, kernel: Kernel, data: Data, lam: Lams) -> Solution:
        gram = Skeleton(*jax.vmap(kernel.features, out_axes=1)(data.x))
        system = KrylovRidge(
            gram, *ridge_terms(data), lax.stop_gradient(gram), None, False, self.rank + 8
        )
        solution = solve_ridge(system, lam)
        phi = exact_factors(kernel, self.rank, data.x.dtype).phi
        return solution._replace(
            series=phi.combine(einsum("lmt,rt->lmr", solution.coef, gram.right)),
            shortcut=OwnFeatures(),
        )

    def memory(self, job: Job) -> float:
        return (3.0 + min(job.outputs, 8)) * (self.rank + 8) * job.size * job.dtype.itemsize

    def seconds(self, job: Job) -> float:
        nanoseconds = job.outputs * job.size * (self.rank + 8) ** 2
        return hardware.seconds(nanoseconds, job.dtype, gpu_gain=50)
