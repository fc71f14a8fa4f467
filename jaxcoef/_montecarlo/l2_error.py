"""The error of a model, or of any function."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core import checks
from .._core.function import stage
from .._core.hardware import require_memory
from .._core.numerics import poison
from .._core.placement import on_any_mesh, on_device_of_data
from .._core.status import Status, first_failure, flag, raise_if_failed
from .._fitting.model import Model, predict, series_of
from .._fitting.predictor import Fitted
from .._kernels.algebra import Constant, Custom, Kernel
from .._quadrature.choice import Rules, limit_rules
from .._quadrature.rule import DOUBTFUL, Norms, integrate
from .._sampling.problem import Problem, require_problem, staged
from .._solvers.series import Series
from .crossings import Integrand, guarded

# A function gets this many points at a time, since it may hold a matrix for them.
_POINTS = 4096


@on_device_of_data
def l2_error(problem: Problem, model: Any) -> Float[Array, "*lam"]:
    """The distance from a model to the problem's target, in L2 of the limit marginal.

    It is not squared, and has the shape of the model's `lam`. If the quadrature may be 5% off, an
    eager call raises and a compiled one gives NaN.

    Args:
        problem: gives the target and the marginal.
        model: a result of `fit`; or any function from points of shape `(n, d)` to values of shape
            `(..., n)`, in JAX or in NumPy.

    Example:
        >>> import jaxcoef as jc
        >>> problem = jc.Problem(jc.kernels.Gaussian(0.2), lambda x: x[0])
        >>> round(float(jc.l2_error(problem, lambda points: 2 * points[:, 0])) ** -2, 3)
        3.0
    """
    require_problem(problem)
    if not callable(model):
        raise TypeError(f"model must be a Model or a function, got {type(model).__name__}")
    if isinstance(model, Fitted):
        _require_match(problem, model)
        compute = _of_model if isinstance(model, Model) else _of_function
        dtype = np.dtype(model.centres.dtype)
        error, status = model.in_own_precision(lambda: compute(problem, model, dtype), problem)
    else:
        error, status = _of_function(problem, model, checks.default_dtype())
    raise_if_failed(status, what="l2_error")
    return error


def _require_match(problem: Problem, model: Fitted) -> None:
    if model.centres.shape[-1] != problem.dim:
        raise ValueError(
            f"model has {model.centres.shape[-1]} dimensions, but problem has {problem.dim}"
        )
    if model.outputs not in ((), (1,)):
        raise ValueError(f"model must have one output like the target, got {model.outputs[0]}")
    require_memory(
        3 * problem.nodes * model.status.size * model.centres.dtype.itemsize,
        f"the error of {model.status.size} fits at {problem.nodes} nodes",
        "pass the model in parts, such as model[:1000]",
    )


def _of_model(problem: Problem, model: Any, dtype: np.dtype) -> tuple[Array, Array]:
    problem = staged(problem, dtype)
    error, status = _model_error(limit_rules(problem, dtype), model, series_of(model))
    if not checks.is_traced(problem, model):
        return error, status
    centres = model.centres.reshape(-1, *model.centres.shape[-2:])[0]
    kernel = model.kernel if model.centres.ndim == 2 else model[(0,) * model.status.ndim].kernel
    return guarded(error, Integrand(problem, kernel, centres)), status


@jax.jit
@on_any_mesh
def _model_error(rules: Rules, model: Model, series: Series | None) -> tuple[Array, Array]:
    def errors(i: int) -> Norms:
        values = predict(model, series, rules[i].points)[0]
        return rules[i].errors(values.reshape(model.status.size, -1).T)

    error, status = _error_and_status(rules, integrate(rules, errors), model.ok)
    coarse = predict(model, series, rules[0].points[::61])[1]
    status = first_failure(flag(coarse is not None and coarse.any(), Status.COARSE_POINTS), status)
    return poison(error, status == 0), status


def _of_function(problem: Problem, function: Any, dtype: np.dtype) -> tuple[Array, Array]:
    problem = staged(problem, dtype)
    rules = limit_rules(problem, dtype)[-1:]
    points = rules[0].points
    parts = [_values(function, points[i : i + _POINTS]) for i in range(0, len(points), _POINTS)]
    values = jnp.concatenate([checks.cast(part, dtype) for part in parts], -1)
    error, status = _values_error(rules, values, getattr(function, "ok", True))
    # The search for jumps sees the function as a kernel, unless it is not written in JAX.
    kernel: Kernel = Constant()
    if isinstance(parts[0], jax.Array):
        with contextlib.suppress(TypeError):
            kernel = stage(Custom(lambda x, u: function(x[None]).sum()), problem.dim, dtype)
    integrand = Integrand(problem, kernel, np.zeros((1, problem.dim), dtype))
    return guarded(error, integrand) if checks.is_traced(integrand) else error, status


def _values(function: Any, points: Any) -> Any:
    values = checks.real_array("the function's values", function(points))
    values = values[..., 0] if values.shape[-2:] == (len(points), 1) else values
    if values.shape[-1:] != (len(points),):
        raise ValueError(
            f"for points of shape {points.shape}, the function must give values of shape "
            f"(..., {len(points)}), got {values.shape}"
        )
    return values


@jax.jit
@on_any_mesh
def _values_error(rules: Rules, values: Array, ok: Array) -> tuple[Array, Array]:
    norms = rules[0].errors(values.reshape(-1, values.shape[-1]).T)
    error, status = _error_and_status(rules, norms, jnp.broadcast_to(ok, values.shape[:-1]))
    return poison(error, status == 0), status


def _error_and_status(rules: Rules, norms: Norms, ok: Array) -> tuple[Array, Array]:
    """The errors in the shape of `ok`, and their status. A fit that had failed is simply NaN."""
    error, uncertainty = norms.value.reshape(ok.shape), norms.uncertainty.reshape(ok.shape)
    return error, first_failure(
        flag(ok & ~jnp.isfinite(error), Status.NOT_FINITE),
        flag(rules[-1].doubts(error, uncertainty, DOUBTFUL), Status.UNRESOLVED),
    )
