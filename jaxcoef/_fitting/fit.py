"""Fitting the estimator to given data."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import checks
from .._core.function import stage
from .._core.hardware import require_memory
from .._core.numerics import poison
from .._core.status import Status, first_failure, flag, raise_if_failed
from .._kernels.algebra import Kernel, KernelLike, as_kernel
from .._solvers.base import Data, Job, Solver
from .._solvers.default import admit, resolve, smallest
from .._solvers.low_rank import LowRank, range_of
from .model import Model


def fit(
    kernel: KernelLike,
    x: Any,
    y: Any,
    lam: Any,
    *,
    weights: Any = None,
    size: Any = None,
    solver: Solver | None = None,
) -> Model:
    """Minimize `mean(weights * (K @ coef - y)**2) + lam * T * sum(coef**2)` for every `lam`.

    Args:
        kernel: a built-in kernel, or any JAX function of a point and a centre, each of shape
            `(d,)`. It need not be symmetric or positive.
        x: points, of shape `(T, d)`, or `(T,)` in one dimension.
        y: values, of shape `(T,)` or `(T, m)`.
        lam: positive, of any shape. One factorization serves all of it.
        weights: non-negative, of shape `(T,)`.
        size: fit the first `size` rows, with `T = size`. It may be traced, so `vmap` can run
            over it. Later rows are ignored, whatever they hold, and their `coef` is zero.
        solver: one of `jaxcoef.solvers`. The default goes by shapes and the kernel's type.

    Returns:
        A `Model`. A solve that cannot reach its accuracy raises a `ValueError`; in compiled
        code it has `ok == False`, and NaN in its values and derivatives.

    Example:
        >>> import jaxcoef as jc
        >>> model = jc.fit(lambda x, u: x[0] + 2 * u[0], [0, 1], [1, 2], lam=0.25)
        >>> round(19 * float(model([2])[0]), 3)
        48.0
    """
    x, y = checks.points("x", x), checks.real_array("y", y)
    if y.ndim not in (1, 2) or len(y) != len(x) or y.size == 0:
        raise ValueError(f"y must have shape ({len(x)},) or ({len(x)}, m) to match x, got {y.shape}")
    if weights is not None:
        weights = checks.real_array("weights", weights)
        if weights.shape not in ((len(x),), (len(x), 1)):
            raise ValueError(f"weights must have shape ({len(x)},) to match x, got {weights.shape}")
        weights = weights.ravel()
    lam = checks.regularization("lam", lam)
    size = len(x) if size is None else checks.size_up_to(len(x), size, "len(x)")
    dtype = checks.working_dtype(x, y)

    def counted(array: Any) -> Any:
        """The rows that are known to count."""
        return array if checks.is_traced(array) else np.asarray(array)[:known]

    known = 1 if checks.is_traced(size) else size
    checks.require_resolved("x", counted(x), dtype)
    checks.require("y", counted(y), checks.FINITE)
    if weights is not None:
        checks.require("weights", counted(weights), checks.NON_NEGATIVE)
        weights = checks.cast(weights, dtype)

    job = Job(len(x), x.shape[1], dtype, smallest(lam), outputs=y.size // len(y))
    kernel = stage(as_kernel(kernel), job.dim, dtype)
    solver = resolve(solver, kernel, job)
    require_memory(2 * lam.size * y.size * dtype.itemsize, "coef", "pass lam in parts")
    admit(solver, job)
    x, y = checks.cast(x, dtype), checks.cast(y, dtype)
    if isinstance(solver, LowRank):
        support = None if checks.is_traced(size) else range_of(counted(x))
        solver = solver.prepared(kernel, support, job, exact_coef=True)
    model = refining(
        lambda solver: _fit(kernel, x, y, checks.cast(lam, dtype), weights, size, solver),
        solver,
        kernel,
    )
    raise_if_failed(model.status, lam)
    return model


def refining(call: Callable[[Solver], Any], solver: Solver, kernel: Kernel) -> Any:
    """Call with more and more terms while an eager result's `status` misses `LowRank`'s `tol`."""
    result = call(solver)
    while (
        isinstance(solver, LowRank)
        and not checks.is_traced(result.status)
        and (np.asarray(result.status) == Status.ABOVE_TOLERANCE).any()
        and (finer := solver.refined(kernel))
    ):
        solver, result = finer, call(finer)
    return result


def screen(lam: Array, size: Array, capacity: int) -> tuple[Array, Array]:
    """The status of arguments that were traced, and so unchecked, and a `lam` safe to solve for."""
    valid = checks.POSITIVE.contains(lam) & (size >= 1) & (size <= capacity)
    return flag(~valid, Status.BAD_ARGUMENT), jnp.where(valid, lam, 1)


@jax.jit
def _fit(
    kernel: Kernel, x: Array, y: Array, lam: Array, weights: Array | None, size: Array, solver: Solver
) -> Model:
    data = Data(x, y.reshape(len(y), -1), weights, size)
    status, safe_lam = screen(lam.ravel(), size, len(x))
    solution = solver.solve(kernel, data, safe_lam)
    # A bounded kernel can hide an infinite point, and moments a negative weight.
    valid = jnp.isfinite(data.x).all() & (data.weights is None or (data.weights >= 0).all())
    status = first_failure(
        status,
        flag(~valid, Status.NOT_FINITE),
        solution.status,
        flag(~jnp.isfinite(solution.coef).all((1, 2)), Status.NOT_FINITE),
    )
    return Model(
        coef=poison(solution.coef, status == 0).swapaxes(1, 2).reshape(lam.shape + y.shape),
        centres=data.x,
        kernel=kernel,
        status=status.reshape(lam.shape),
        approximation=solution.approximation.reshape(lam.shape),
        series=solution.series,
    )
