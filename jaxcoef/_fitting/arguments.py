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
from .._core.status import Status, flag
from .._kernels.algebra import Kernel, KernelLike, as_kernel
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

    def cut_for(self, estimator: Estimator) -> "Arguments":
        """Without the rows that do not count, if the estimator reads the rows itself."""
        if not estimator.reads_rows:
            return self
        x, y, weights = jax.tree.map(
            lambda array: array[: self.size], (self.x, self.y, self.weights)
        )
        return self._replace(x=x, y=y, weights=weights, job=self.job._replace(size=self.size))

    @classmethod
    def checked(
        cls, kernel: KernelLike, x: Any, y: Any, lam: Any, weights: Any, size: Any = None
    ) -> "Arguments":
        x, y = checks.points("x", x), checks.real_array("y", y)
        rows, dtype = len(x), checks.working_dtype(x, y)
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
        job = Job.of(rows, x.shape[1], dtype, lam, outputs=y.size // rows)
        require_memory(job.result_bytes, "a result for each lam", "pass lam in parts")
        kernel = stage(as_kernel(kernel), job.dim, dtype)
        kernel.require_points(*2 * [counted(x)])
        x, y, lam = (checks.cast(array, dtype) for array in (x, y, lam))
        return cls(kernel, x, y, lam, weights, size, job)


def checked_lam(lam: Array, size: Array | int, capacity: int) -> tuple[Array, Array]:
    """The status of arguments that were traced, and so unchecked, and a `lam` safe to solve for."""
    valid = checks.POSITIVE.contains(lam) & (size >= 1) & (size <= capacity)
    # The tangent passes through, so that a failure can poison it.
    fixed = lax.stop_gradient(lam)
    return flag(~valid, Status.BAD_ARGUMENT), lam - fixed + jnp.where(valid, fixed, 1)
