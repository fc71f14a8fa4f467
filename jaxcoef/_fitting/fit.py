"""Fitting the estimator to given data."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import checks
from .._core.numerics import poison
from .._core.placement import on_any_mesh, on_device_of_data
from .._core.status import Status, first_failure, flag, raise_if_failed
from .._kernels.algebra import Kernel, KernelLike
from .._solvers.base import Data, Solver
from .._solvers.default import admit, fallback, resolve, unless_too_fine
from .._solvers.low_rank import LowRank, range_of
from .._solvers.series import Series
from .arguments import Arguments, screen
from .model import Model, with_series


@on_device_of_data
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
    given = Arguments.checked(kernel, x, y, lam, weights, size)
    second = fallback(solver, given.kernel, given.job)
    solver = resolve(solver, given.kernel, given.job)
    admit(solver, given.job, beside=given.job.result_bytes)
    if isinstance(solver, LowRank):
        is_traced = checks.is_traced(given.x, given.size)
        support = None if is_traced else range_of(np.asarray(given.x)[: given.size])
        solver = solver.prepared(given.kernel, support, given.job, exact_coef=True)
    model = refining(
        lambda solver: with_series(*_fit(*given.traced, solver, second)), solver, given.kernel
    )
    raise_if_failed(model.status, given.lam)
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


@jax.jit
@on_any_mesh
def _fit(
    kernel: Kernel,
    x: Array,
    y: Array,
    lam: Array,
    weights: Array | None,
    size: Array,
    solver: Solver,
    second: Solver | None,
) -> tuple[Model, Series | None]:
    data = Data(x, y.reshape(len(y), -1), weights, size)
    status, safe_lam = screen(lam.ravel(), size, len(x))
    solution = solver.solve(kernel, data, safe_lam)
    if second:
        solution = unless_too_fine(
            solution, solution.status, lambda: second.solve(kernel, data, safe_lam)
        )
    status = first_failure(
        status,
        data.status(kernel),
        solution.status,
        flag(~jnp.isfinite(solution.coef).all((1, 2)), Status.NOT_FINITE),
    )
    model = Model(
        coef=poison(solution.coef, status == 0).swapaxes(1, 2).reshape(lam.shape + y.shape),
        centres=data.x,
        kernel=kernel,
        status=status.reshape(lam.shape),
        approximation=solution.approximation.reshape(lam.shape),
        shortcut=solution.shortcut,
    )
    return model, solution.series
