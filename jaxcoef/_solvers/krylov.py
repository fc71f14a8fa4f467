"""The fit by a Krylov method."""

from typing import Any, ClassVar

import equinox as eqx
import numpy as np
from jax import lax

from .._core import hardware
from .._core.checks import Domain, count, parameter
from .._core.placement import SPREADING_PAYS, mesh_of
from .._kernels.operator import Operator, Tiled
from .._kernels.sharded import Sharded
from .._sampling.source import Sample
from . import preconditioned
from .base import Job, Solver
from .derivative import Lams
from .fits import Fit
from .golub_kahan import USUAL_STEPS
from .krylov_systems import Forms, KrylovKernelRidge, KrylovRidge
from .preconditioned import PreconditionedRidge
from .ridge import OnMatrix
from .runs import LANES, capacity
from .skeleton import skeleton

# From this size, passes over the matrix cost enough to look for low rank.
_RANK_PAYS = 2048


class Krylov(Solver):
    """One Krylov run for all `lam`. Time `steps * T**2`, for any kernel in any dimension.

    The steps depend on `lam` and on the kernel's spectrum, and hardly on `T`. Left to reach `T`
    steps, the run is a complete factorization, so it always ends with the answer. For a large
    matrix, a sketch preconditions blocks of directions, which takes about ten passes in all.

    Args:
        store: whether to hold the Gram matrix rather than recompute it in tiles at each step.
            By default, it is held if it takes at most a quarter of the device's memory.
        max_steps: a cap on the steps, and so on the `max_steps * T` numbers of the basis.
            By default, `T` or what fits in an eighth of the memory.
        max_hours: requests estimated to take longer are refused.
    """

    takes_centres: ClassVar[bool] = True
    takes_filters: ClassVar[bool] = True
    spreads: ClassVar[bool] = True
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
        gram, fields = self._prepared(sample)
        if preconditioned.pays(len(gram.x), len(gram.u)):
            return PreconditionedRidge(*fields, lax.stop_gradient(gram)).fit(
                gram, lams, sample.filter
            )
        return KrylovRidge(*fields).fit(gram, lams, sample.filter)

    def kernel_ridge(self, sample: Sample, lams: Lams) -> Fit:
        gram, fields = self._prepared(sample)
        return KrylovKernelRidge(*fields).fit(gram, lams)

    def _prepared(self, sample: Sample) -> tuple[Tiled, tuple[Any, Any, Any, Any, Forms]]:
        """The matrix, and the fields of a system on it."""
        data = sample.whole()
        gram = sample.gram(data)
        rows, centres = len(gram.x), len(gram.u)
        mesh = mesh_of(data.x) if rows >= SPREADING_PAYS else None
        whole = Sharded.of(gram, mesh) if mesh else gram
        store = self._stores(_share(rows * centres, mesh.size if mesh else 1), data.x.dtype)
        fixed = lax.stop_gradient(whole)
        form: Operator
        if min(rows, centres) >= _RANK_PAYS:
            form, error = skeleton(lax.stop_gradient(gram), fixed, _skeleton_rank(centres))
        else:
            form, error = fixed.stored() if store else fixed, None
        forms = Forms(form, error, store, self.max_steps or centres)
        return gram, (whole, *OnMatrix.terms(data, sample.centres), forms)

    def memory(self, job: Job) -> float:
        rows, centres, lanes = job.size, job.columns, min(job.outputs, LANES)
        basis = lanes * capacity(self.max_steps or centres, centres, lanes, job.dtype)
        entries = _share(rows * centres, job.devices)
        # A skeleton's factors, and the start of each basis while it is copied into a longer one.
        others = min(2 * _skeleton_rank(centres) + lanes * USUAL_STEPS, centres)
        # Arnoldi's small matrix, and its copy.
        others += 2 * basis**2 // (lanes * centres) * (job.power == 1)
        numbers: float = basis * centres + others * max(rows, centres)
        if self._is_preconditioned(job):
            numbers += preconditioned.numbers(job)
        numbers *= job.devices if hardware.on_cpu() else 1
        numbers += entries * self._stores(entries, job.dtype)
        return numbers * job.dtype.itemsize + job.bytes_over_centres

    def seconds(self, job: Job) -> float:
        entries = _share(job.size * job.columns, job.devices)
        passes: float = min(job.columns, job.krylov_steps)
        if self._is_preconditioned(job):
            passes = preconditioned.likely_passes(job) or passes
        passes *= -(-job.outputs // LANES)
        evaluations = 1 if self._stores(entries, job.dtype) else passes
        nanoseconds = evaluations * (0.6 + 0.03 * job.dim) + 0.2 * passes
        solving = hardware.seconds(entries * nanoseconds, job.dtype, gpu_gain=100)
        return solving + job.seconds_over_centres

    def _is_preconditioned(self, job: Job) -> bool:
        return job.power == 2 and preconditioned.pays(job.size, job.columns)

    @property
    def hours_allowed(self) -> float:
        return self.max_hours

    def _stores(self, entries: float, dtype: np.dtype) -> bool:
        fits = entries * dtype.itemsize <= hardware.memory() / 4
        return fits if self.store is None else self.store


def _share(entries: int, devices: int) -> float:
    """Those that fall to one memory and one processor. A CPU's devices share both."""
    return entries / (1 if hardware.on_cpu() else devices)


def _skeleton_rank(size: int) -> int:
    return 64 if size <= 8192 else 192
