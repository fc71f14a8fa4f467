"""The arguments that `fit`, the scores and `select` share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .._core import checks
from .._core.function import stage
from .._core.hardware import require_memory
from .._core.placement import SPREADING_PAYS, idle_devices, mesh_of
from .._core.status import Status, flag
from .._kernels.algebra import Kernel, KernelLike, as_kernel
from .._kernels.general import require_points
from .._sampling.mapped import Mapped, is_mapped
from .._sampling.source import Given
from .._solvers.base import Job
from .estimators import Estimator


class Arguments(NamedTuple):
    """Checked, staged and cast."""

    kernel: Kernel
    x: Any
    y: Any
    lam: Any
    weights: Any
    size: Any
    job: Job

    @property
    def traced(self) -> tuple:
        """What a compiled call takes."""
        return self[:-1]

    @property
    def source(self) -> Given:
        return Given(self.x, self.y, self.weights, self.size)

    @property
    def is_in_files(self) -> bool:
        return any(isinstance(array, Mapped) for array in (self.x, self.y, self.weights))

    def at(self, lam: Any) -> Arguments:
        job = self.job._replace(lams=np.size(lam))
        return self._replace(lam=checks.cast(lam, job.dtype), job=job)

    def cut_for(self, estimator: Estimator) -> Arguments:
        """Without the rows that do not count, if the estimator reads the rows itself."""
        if not estimator.reads_rows:
            return self
        x, y, weights = jax.tree.map(
            lambda array: array[: self.size], (self.x, self.y, self.weights)
        )
        return self._replace(x=x, y=y, weights=weights, job=self.job._replace(size=self.size))

    @classmethod
    def checked(
        cls,
        kernel: KernelLike,
        x: Any,
        y: Any,
        lam: Any,
        weights: Any,
        size: Any = None,
        estimator: Estimator | None = None,
        dtype: Any = None,
    ) -> Arguments:
        """With `dtype`, they are cast to it whatever their own is."""
        if estimator and any(map(is_mapped, (x, y, weights))) and estimator.centre_count(1):
            return cls._in_files(kernel, (x, y, weights), lam, size, estimator, dtype)
        x, y = checks.points("x", x), checks.real_array("y", y)
        rows, dtype = len(x), dtype or checks.working_dtype(x, y)
        if y.ndim not in (1, 2) or len(y) != rows or y.size == 0:
            raise ValueError(
                f"y must have shape ({rows},) or ({rows}, m) to match x, got {y.shape}"
            )
        lam = checks.regularization("lam", lam)
        size = rows if size is None else checks.size_up_to(rows, size, "len(x)")

        def counted(array: Any) -> Any:
            """The rows that are known to count."""
            known = 1 if checks.is_traced(size) else size
            return array if checks.is_traced(array) else np.asarray(array)[:known]

        checks.require_resolved("x", counted(x), dtype)
        checks.require("y", counted(y), checks.FINITE)
        if weights is not None:
            weights = checks.real_array("weights", weights)
            if weights.shape not in ((rows,), (rows, 1)):
                raise ValueError(
                    f"weights must have shape ({rows},) to match x, got {weights.shape}"
                )
            checks.require("weights", counted(weights), checks.NON_NEGATIVE)
            weights = checks.cast(weights.ravel(), dtype)
        centres = estimator.centre_count(rows) if estimator and not estimator.is_default else 0
        job = Job.of(rows, x.shape[1], dtype, lam, outputs=y.size // rows, centres=centres)
        require_memory(job.result_bytes, "a result for each lam", "pass lam in parts")
        kernel = stage(as_kernel(kernel), job.dim, dtype)
        if centres and estimator:
            estimator.require_like(kernel, counted(x), dtype)
        else:
            require_points(kernel, *2 * [counted(x)])
        x, y, lam = (checks.cast(array, dtype) for array in (x, y, lam))
        if rows >= SPREADING_PAYS:
            mesh, idle = mesh_of(x), idle_devices(kernel, x, y, lam, weights, size, estimator)
            job = job._replace(devices=mesh.size if mesh else idle)
        return cls(kernel, x, y, lam, weights, size, job)

    @classmethod
    def _in_files(
        cls,
        kernel: KernelLike,
        arrays: tuple,
        lam: Any,
        size: Any,
        estimator: Estimator,
        dtype: Any,
    ) -> Arguments:
        """Only their first rows are checked here. The compiled call flags any others."""
        named = zip(("x", "y", "weights"), arrays, strict=True)
        x, y, weights = (
            a if a is None or is_mapped(a) else checks.real_array(n, a) for n, a in named
        )
        for name, array in ("y", y), ("weights", weights):
            if array is not None and array.shape[:1] != x.shape[:1]:
                raise ValueError(f"{name} must have the rows of x, {x.shape}; got {array.shape}")
        size = len(x) if size is None else checks.size_up_to(len(x), size, "len(x)")
        rows = 1 if checks.is_traced(size) else min(size, 4096)
        heads = [a if a is None else a[:rows].copy() for a in (x, y, weights)]
        first = cls.checked(kernel, heads[0], heads[1], lam, heads[2], None, estimator, dtype)

        def whole(array: Any, head: Any) -> Any:
            if array is None:
                return None
            if is_mapped(array):
                return Mapped.of(array, head.shape[1:], head.dtype)
            return checks.cast(array, head.dtype).reshape(-1, *head.shape[1:])

        x, y, weights = map(whole, (x, y, weights), (first.x, first.y, first.weights), strict=True)
        job = first.job._replace(size=len(x), centres=estimator.centre_count(len(x)))
        return first._replace(x=x, y=y, weights=weights, size=size, job=job)


def checked_lam(lam: Array, size: Array | int, capacity: int) -> tuple[Array, Array]:
    """The status of arguments that were traced, and so unchecked, and a `lam` safe to solve for."""
    valid = checks.POSITIVE.contains(lam) & (size >= 1) & (size <= capacity)
    # The tangent passes through, so that a failure can poison it.
    fixed = lax.stop_gradient(lam)
    return flag(~valid, Status.BAD_ARGUMENT), lam - fixed + jnp.where(valid, fixed, 1)
