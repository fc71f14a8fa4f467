"""Fitting an estimator to given data."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .._core import hardware, progress
from .._core.checks import is_traced
from .._core.function import is_opaque
from .._core.numerics import poison
from .._core.placement import (
    SPREADING_PAYS,
    mesh_of,
    on_all_devices,
    on_any_mesh,
    on_device_of_data,
    whole_on_each_device,
)
from .._core.status import Status, first_failure, flag, raise_if_failed
from .._core.workarounds import all_finite
from .._kernels.algebra import Kernel, KernelLike
from .._sampling.source import Given, Sample
from .._solvers.admission import round_up
from .._solvers.auto import AutoSolver
from .._solvers.base import Solver
from .._solvers.fits import Nodes, OverCentres
from .._solvers.series import Series
from .._solvers.stacks import at_one_point
from .arguments import Arguments, checked_lam
from .centres import over
from .estimators import Estimator, with_solver
from .model import Model, with_series
from .padding import may_pad, padded, shared_length
from .predictor import Fitted, Predictor
from .users_function import as_estimator


@on_device_of_data
def fit(
    kernel: KernelLike,
    x: Any,
    y: Any,
    lam: Any,
    *,
    weights: Any = None,
    size: Any = None,
    centres: Any = None,
    solver: Solver | None = None,
    estimator: Any = None,
) -> Any:
    """Minimize `mean(weights * (K @ coef - y)**2) + lam * T * sum(coef**2)` for every `lam`.

    With `K[i, j] = kernel(x[i], x[j])` and no weights, the solution is `coef = (K'K + lam *
    T**2)**-1 K'y`. Predictions are accurate to 1e-6 in float64 and to 1e-3 in float32, for any
    `lam` from `lam_floor`. The time is linear in `T` where `solvers.LowRank` serves, and otherwise
    quadratic.

    Args:
        kernel: a built-in kernel, or any JAX function of a point and a centre, each of shape
            `(d,)`. It need not be symmetric or positive.
        x: points, of shape `(T, d)`, or `(T,)` in one dimension.
        y: values, of shape `(T,)` or `(T, m)`.
        lam: positive, of any shape. One factorization serves all of it.
        weights: non-negative, of shape `(T,)`.
        size: fit the first `size` rows, with `T = size`. It may be traced, so `vmap` can run
            over it. Later rows are ignored, whatever they hold, and their `coef` is zero.
        centres: any `m` points to sum over, in place of `x`. The penalty is then
            `lam * m * sum(coef**2)`, and the time is linear in `T`. A `numpy.memmap` among `x`, `y`
            and `weights` is read in blocks.
        solver: one of `jaxcoef.solvers`. By default, the quickest that is accurate.
        estimator: one of `jaxcoef.estimators`, or a JAX function `(x, y, lams) -> predict`, where
            `predict(points)` has shape `(len(lams), len(points))`. The default is the one above.

    Returns:
        A `Model`, or a `Predictor` if the estimator gives no coefficients. A solve that cannot
        reach its accuracy raises a `ValueError`; in compiled code it has `ok == False`, and NaN in
        its values and derivatives.

    Example:
        >>> import jaxcoef as jc
        >>> model = jc.fit(lambda x, u: x[0] + 2 * u[0], [0, 1], [1, 2], lam=0.25)
        >>> round(19 * float(model([2])[0]), 3)
        48.0
    """
    estimator = over(centres, as_estimator(estimator, size))
    given = Arguments.checked(kernel, x, y, lam, weights, size, estimator).cut_for(estimator)
    estimator, auto = with_solver(estimator, solver, given.kernel, given.source, given.job)
    model = fit_with(auto, estimator, given)
    require_success(model, None if estimator.selects else given.lam)
    return model


def require_success(model: Any, lam: Any) -> None:
    """Raise the cause of any failure. For a grid's error, name the `tol` that would serve."""
    missed = not is_traced(model.status) and np.asarray(model.status) == Status.ABOVE_TOLERANCE
    if not np.any(missed):
        return raise_if_failed(model.status, lam)
    worst = np.nan_to_num(np.asarray(model.approximation)[missed], nan=1).max()
    raise ValueError(
        f"on the finest grid, the fit's estimated error of {worst:.1e} is above the tolerance; "
        f"pass solver=solvers.LowRank(tol={round_up(worst):g}), or for an exact fit "
        "solvers.Krylov(max_hours=math.inf)"
    )


def fit_with(
    auto: AutoSolver, estimator: Estimator, given: Arguments, repeats: bool = False
) -> Any:
    """For a staged estimator. A failure is left in the status."""

    def call(solver: Solver) -> Fitted:
        is_padded = _padding_pays(given, estimator, solver, auto)
        x, *others = (_padded(given) if is_padded else given).traced[1:]

        def run(x: Any) -> tuple[Any, Series | None]:
            return _fit(repeats, estimator, solver, auto.kernel, x, *others)

        if given.job.size < SPREADING_PAYS:
            model, series = run(x)
        else:
            spreads = solver.spreads and auto.job.devices > 1 and not mesh_of(x)
            placed = partial(on_all_devices, run, x) if spreads else partial(run, x)
            model, series = progress.shown(placed, solver.seconds(auto.job))
        if is_padded and not estimator.centre_count(1):
            model = model.over_first(len(given.x))
        return with_series(model, series) if series else model

    return auto.run(call)


def _padding_pays(given: Arguments, estimator: Estimator, solver: Solver, auto: AutoSolver) -> bool:
    job, rows = auto.job, len(given.x)
    if (length := shared_length(rows)) == rows or job.devices > 1 or given.is_in_files:
        return False
    # A user's own code may see the padding.
    if estimator.is_users or is_opaque(solver):
        return False
    if estimator.centre_count(length) != estimator.centre_count(rows):
        return False
    # Where each row is a part of its own, the padding would add parts.
    if not estimator.is_default and estimator.as_solved(rows, 1.0)[0] == 1:
        return False
    # Up to a quarter more work must take less than a compilation, and must fit.
    is_light = rows <= 1024 or (
        job.solves * solver.seconds(job) < 5 and solver.memory(job) < hardware.memory() / 2
    )
    numbers = max(job.columns * job.lams * job.outputs, rows * (job.dim + job.outputs))
    return is_light and may_pad(numbers, given.traced, auto.kernel, estimator, solver)


def _padded(given: Arguments) -> Arguments:
    x, y, weights = jax.tree.map(padded, (given.x, given.y, given.weights))
    return given._replace(x=x, y=y, weights=weights)


@partial(jax.jit, static_argnums=0)
@on_any_mesh
@whole_on_each_device
def _fit(
    repeats: bool,
    estimator: Estimator,
    solver: Solver,
    kernel: Kernel,
    x: Array,
    y: Array,
    lam: Array,
    weights: Array | None,
    size: Array,
) -> tuple[Any, Series | None]:
    source = Given(x, y, weights, size, repeats)
    status, lams = checked_lam(lam.ravel(), size, len(x))
    solver = solver.set_up(kernel, source)

    sample = estimator.summed(Sample(kernel, source, size), solver)
    fit = estimator.fitted(sample._replace(wants_coef=True), lams, solver)
    shape, status = ((), status.max(keepdims=True)) if estimator.selects else (lam.shape, status)
    (data, of_rows), approximation = source.overview(kernel), jnp.zeros(len(status), lams.dtype)
    status = first_failure(status, of_rows, fit.status)
    if estimate := solver.approximation:
        rival = estimator.fitted(sample._replace(known=fit.extras), lams, estimate.rival)
        approximation = lax.stop_gradient(
            estimate.in_fitted(fit, rival, data, estimator.is_default)
        )
        status = first_failure(
            status,
            _unless_finite(fit.bound.reshape(len(status), -1)),
            flag(~(approximation <= estimate.tol), Status.ABOVE_TOLERANCE),
        )
    approximation, extras = jax.tree.map(lambda v: v.reshape(shape), (approximation, fit.reported))

    if not isinstance(fit, OverCentres):
        function = at_one_point(lambda x: fit.at(Nodes(x)), source.dim, source.dtype)
        if (first := fit(data.x[:1])).size != len(status) * data.y.shape[1]:
            raise ValueError(f"the estimator must predict each of the {data.y.shape[1]} outputs")
        columns = jnp.arange(first.size).reshape(shape + y.shape[1:])
        status = first_failure(status, _unless_finite(first)).reshape(shape)
        return Predictor(function, columns, data.x, status, approximation, extras), None
    status = first_failure(status, _unless_finite(fit.coef))
    coef = poison(fit.coef, status == 0).swapaxes(1, 2).reshape(*shape, -1, *y.shape[1:])
    fields = fit.centres, fit.kernel, status.reshape(shape), approximation, fit.shortcut, extras
    return Model(coef, *fields), fit.series


def _unless_finite(values: Array) -> Array:
    return flag(~all_finite(values, 1), Status.NOT_FINITE)
