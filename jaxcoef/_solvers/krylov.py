"""The fit by a Krylov method."""

from typing import Any

import equinox as eqx
import numpy as np
from jax import lax

from .._core import hardware
from .._core.checks import Domain, count, parameter
from .._kernels.operator import Operator, Tiled
from .._sampling.source import Sample
from .base import Job, Solver
from .derivative import Lams
from .fits import Fit
from .golub_kahan import USUAL_STEPS
from .krylov_systems import Forms, KrylovKernelRidge, KrylovRidge
from .runs import LANES, capacity
from .skeleton import skeleton

# From this size, passes over the matrix cost enough to look for low rank.
_RANK_PAYS = 2048


class Krylov(Solver):
    """One Krylov run for all `lam`. Time `steps * T**2`, for any kernel in any dimension.

    The steps depend on `lam` and on the kernel's spectrum, and hardly on `T`. Left to reach `T`
    steps, the run is a complete factorization, so it always ends with the answer.

    Args:
        store: whether to hold the Gram matrix rather than recompute it in tiles at each step.
            By default, it is held if it takes at most a quarter of the device's memory.
        max_steps: a cap on the steps, and so on the `max_steps * T` numbers of the basis.
            By default, `T` or what fits in an eighth of the memory.
        max_hours: requests estimated to take longer are refused.
    """

    store: bool | None = eqx.field(static=True)
    max_steps: int | None = eqx.field(static=True)
    max_hours: float = eqx.field(static=True)

    def __init__(
        self, *, store: bool | None = None, max_steps: int | None = None, max_hours: float = 2.0
    ) -> None:
        self.store = store
        self.max_steps = None if max_steps is None else count("max_steps", max_steps)
        self.max_hours = parameter("max_hours", max_hours, Domain("positive", lambda v: v > 0))

    def solve(self, sample: Sample, lams: Lams) -> Fit:
        return self._fit(KrylovRidge, sample, lams)

    def kernel_ridge(self, sample: Sample, lams: Lams) -> Fit:
        return self._fit(KrylovKernelRidge, sample, lams)

    def _fit(self, system: Any, sample: Sample, lams: Lams) -> Fit:
        data = sample.whole()
        size, gram = len(data.x), Tiled(sample.kernel, data.x, data.x)
        store, fixed = self._stores(size, data.x.dtype), lax.stop_gradient(gram)
        form: Operator
        if size >= _RANK_PAYS:
            form, error = skeleton(fixed, _skeleton_rank(size), hardware.current().stride)
        else:
            form, error = fixed.stored() if store else fixed, None
        forms = Forms(form, error, store, self.max_steps or size)
        return system(gram, *system.terms(data), forms).fit(sample, data, lams)

    def memory(self, job: Job) -> float:
        lanes = min(job.outputs, LANES)
        basis = lanes * capacity(self.max_steps or job.size, job.size, lanes, job.dtype)
        matrix = job.size if self._stores(job.size, job.dtype) else 0
        # A skeleton's factors, and the start of each basis while it is copied into a longer one.
        others = min(2 * _skeleton_rank(job.size) + lanes * USUAL_STEPS, job.size)
        # Arnoldi's small matrix, and its copy.
        others += 2 * basis**2 // (lanes * job.size) * (job.power == 1)
        numbers = (matrix + basis + others) * float(job.size)
        return numbers * job.dtype.itemsize + job.bytes_over_centres

    def seconds(self, job: Job) -> float:
        steps = min(job.size, job.krylov_steps) * -(-job.outputs // LANES)
        evaluations = 1 if self._stores(job.size, job.dtype) else steps
        nanoseconds = evaluations * (0.6 + 0.03 * job.dim) + 0.2 * steps
        solving = hardware.seconds(job.size**2 * nanoseconds, job.dtype, gpu_gain=100)
        return solving + job.seconds_over_centres

    @property
    def hours_allowed(self) -> float:
        return self.max_hours

    def _stores(self, size: int, dtype: np.dtype) -> bool:
        fits = size**2 * dtype.itemsize <= hardware.memory() / 4
        return fits if self.store is None else self.store


def _skeleton_rank(size: int) -> int:
    return 64 if size <= 8192 else 192
