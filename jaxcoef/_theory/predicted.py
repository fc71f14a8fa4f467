"""The expected error, and the best `lam`, without sampling."""

import dataclasses
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import checks
from .._core.workarounds import on_host
from .._fitting.users_function import as_estimator
from .._sampling.problem import Problem
from .bounds import HypothesisError
from .host import in_float64, sizes_and_lams
from .operators import Operators
from .prediction import REASONS, Prediction


def predicted_error(
    problem: Problem | Operators,
    sizes: Any,
    lams: Any,
    *,
    squared: bool = False,
    estimator: Any = None,
) -> Any:
    """The expected L2 error that `sweep` would measure, from the problem's operators alone.

    To first order, the fit is its limit plus a mean of `T` independent terms, and so is nearly
    Gaussian. This is the expected error of that Gaussian, less what rare large noise takes from it.
    Its time does not depend on `T`. In `lams`, it works under `jit`, `vmap` and `grad`.

    It raises `HypothesisError` for dependent rows, and for noise whose variance is infinite or not
    known. An entry is refused if `T` is too small for the first order, or if the nodes do not
    resolve its `lam`. It is then NaN. A call with concrete `lams` warns of that, and raises if all
    are refused.

    Args:
        problem: a `Problem`, with any drift and any noise of finite variance.
        sizes: they run down the rows of the result, and may reach 1e18.
        lams: they run along the rows. A row for each size is allowed too, as in `Sweep.lams`.
        squared: whether to give the expected square of the error.
        estimator: `Tikhonov`, which is the default, `Iterated` or `GradientFlow`.

    Example:
        >>> import jaxcoef as jc
        >>> problem = jc.Problem(jc.kernels.Constant(), lambda x: 0.0, noise=jc.noise.Gaussian())
        >>> jc.theory.predicted_error(problem, [100, 10**4], 1e-9, squared=True).round(6)
        array([0.01  , 0.0001])
    """
    lams, estimator = checks.regularization("lams", lams), as_estimator(estimator)
    if checks.is_traced(problem, sizes):
        raise TypeError("predicted_error can be traced in lams alone, not in the problem or sizes")
    is_traced = checks.is_traced(lams)
    with jax.core.eval_context(), jax.enable_x64(True):
        sizes, grid = sizes_and_lams(sizes, np.ones(lams.shape) if is_traced else lams)
        prediction = Prediction.of(problem, sizes.ravel(), estimator, squared)
        if not is_traced:
            estimate, refusals = prediction.checked(grid.ravel())
            _report(refusals, lambda i: f"T = {sizes.flat[i]:.10g} and lam = {grid.flat[i]:.3g}")
            return estimate.error.reshape(sizes.shape)
        # A callback must not run JAX, so no level is left for it to build.
        prediction = dataclasses.replace(prediction, levels=list(prediction.levels))
    logs = jnp.log(jnp.broadcast_to(lams, sizes.shape).ravel())
    return _derivative(prediction, 0, logs).reshape(sizes.shape)


@in_float64
def predicted_best_lam(
    problem: Problem | Operators, sizes: Any, *, squared: bool = False, estimator: Any = None
) -> np.ndarray:
    """For each size, the `lam` at which `predicted_error` is least.

    It refuses as that does, and also where the error has no minimum.

    Example:
        >>> import jaxcoef as jc
        >>> problem = jc.Problem(jc.kernels.Constant(), lambda x: 1.0, noise=jc.noise.Gaussian())
        >>> round(float(jc.theory.predicted_best_lam(problem, 1000, squared=True)), 6)
        0.001
    """
    sizes, estimator = sizes_and_lams(sizes, 1.0)[0], as_estimator(estimator)
    found = [Prediction.of(problem, s, estimator, squared).best() for s in sizes.reshape(-1, 1)]
    lams, refusals = map(np.array, zip(*found, strict=True))
    _report(refusals, lambda i: f"T = {sizes.flat[i]:.10g} and its best lam")
    return np.where(refusals, np.nan, lams).reshape(sizes.shape)


def _report(refusals: np.ndarray, place: Callable[[int], str]) -> None:
    if refusals.any():
        first = int(np.flatnonzero(refusals)[-1])
        reason = f"at {place(first)}, {REASONS[refusals[first]]}"
        if refusals.all():
            raise HypothesisError(f"there is no prediction: {reason}")
        count = f"{np.count_nonzero(refusals)} of {len(refusals)}"
        warnings.warn(f"{count} predictions are NaN; {reason}", RuntimeWarning, stacklevel=3)


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _derivative(prediction: Prediction, order: int, logs: Array) -> Array:
    def compute(logs: np.ndarray) -> np.ndarray:
        return prediction.checked(np.exp(logs.astype(float)), order)[0].error

    return on_host(compute, logs, logs.shape, logs.dtype)


@_derivative.defjvp
def _derivative_jvp(prediction: Prediction, order: int, logs: tuple, changes: tuple) -> tuple:
    value, slope = (_derivative(prediction, k, *logs) for k in (order, order + 1))
    return value, slope * changes[0]
