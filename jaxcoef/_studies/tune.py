"""Minimizing the expected error over `lam`, and over a kernel's parameters."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import chebyshev
lazy import optax
lazy from scipy.optimize import brentq

from .._core import checks, tolerances
from .._core.placement import without_mesh
from .._fitting.positive import keep_positive
from .._fitting.users_function import as_estimator
from .._montecarlo.expected_error import expected_error
from .._sampling.problem import Problem, require_problem
from .._solvers.base import Solver
from . import hosts
from .choose import choose
from .estimate import Estimate
from .lam_search import limit_scale, may_approximate, searched_lams
from .plan import Arm, Request
from .result import Sweep
from .sweep import sweep

# Scanned values for each factor of e in lam. An error is analytic in log(lam), within pi of the
# real axis, so this many interpolate it to about 1e-8.
_DENSITY = 6


class History(NamedTuple):
    """The steps on the kernel, if any; then the best scanned point and the minimum."""

    lam: np.ndarray
    error: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Tuned:
    """The minimum of the expected error.

    Attributes:
        lam: where it lies.
        error: its value.
        lam_stderr: the standard error of `lam`; NaN at an edge, or if the error is not smooth.
        stderr: the standard error of `error`.
        at_edge: whether `lam` is an end of the range, with the error still falling there.
        problem: the problem, with its kernel tuned if that was asked.
        history: `lam` and the error at each step.
    """

    lam: float
    error: float
    lam_stderr: float
    stderr: float
    at_edge: bool
    problem: Problem = dataclasses.field(repr=False)
    history: History = dataclasses.field(repr=False)


def tune(
    key: jax.Array,
    problem: Problem,
    size: int,
    replicates: int,
    *,
    lam_range: tuple[float, float] | None = None,
    parameters: Callable[[Any], Any] | None = None,
    steps: int = 60,
    solver: Solver | None = None,
    tol: float = 1e-3,
    estimator: Any = None,
    dtype: Any = np.float64,
) -> Tuned:
    """Minimize `expected_error`, on the same samples throughout.

    Each replicate is factorized once, for a scan of the whole range. The minimum is then found on
    the interpolant in `log(lam)`, which needs no further fit. `Selected` makes its own choice
    within the range, so for it the result has the median choice and the mean error.

    It refuses noise that has no mean, unless the estimator is `Huber`. It warns if the minimum lies
    at an end of the range.

    Args:
        key: as in `sweep`, like `problem`, `replicates`, `solver`, `tol`, `estimator` and `dtype`.
        size: the sample size.
        lam_range: by default, from `1e-9` (`1e-5` in float32) to `10` times `sup|k|**2`, or
            `sup|k|` for kernel ridge, or 1 for a function. On a grid, a trial narrows it first.
        parameters: picks the kernel's parameters to tune as well: `lambda k: k.width`, say, or
            `jax.tree.leaves` for all. They keep their signs, and reach a local minimum.
        steps: Adam's steps on those parameters, each of which fits every replicate.

    Returns:
        A `Tuned`, with the best `lam`, the error there, and their standard errors.

    Example:
        >>> import jax, jaxcoef as jc
        >>> noisy = jc.Problem(jc.kernels.Constant(), lambda x: 1.0, noise=jc.noise.Gaussian())
        >>> tuned = jc.tune(jax.random.key(0), noisy, size=4, replicates=400)
        >>> 0.1 < tuned.lam < 0.4, tuned.at_edge
        (True, False)
    """
    dtype, size = checks.driver_dtype(dtype), checks.count("size", size)
    noise = require_problem(problem).noise
    has_no_mean = noise and noise.tail_index is not None and noise.tail_index <= 1
    if isinstance(estimator, Mapping):
        raise TypeError("tune takes one estimator; call it once for each")
    if has_no_mean and not as_estimator(estimator).is_robust:
        raise ValueError(
            "this noise has no mean, so the expected error is infinite; "
            "sweep(...).best_lam minimizes the median error"
        )
    if lam_range is not None:
        ends = checks.regularization("lam_range", lam_range)
        if ends.shape != (2,) or ends[0] >= ends[1]:
            raise ValueError(
                f"lam_range must be a pair (low, high) with low < high, got {lam_range}"
            )

    if parameters and as_estimator(estimator).kernel_for(problem.kernel) is not problem.kernel:
        raise ValueError("parameters tunes the problem's kernel, which this estimator does not use")
    options = {"solver": solver, "tol": tol, "estimator": estimator}

    def best_lam(problem: Problem) -> Tuned:
        def errors(lams: np.ndarray) -> Sweep:
            return sweep(key, problem, [size], lams, replicates, dtype=dtype, **options)

        arm, request = Arm(problem, as_estimator(estimator)), Request.of(solver, dtype, tol)
        search = _selected_lam if arm.estimator.selects else _tune_lam
        if lam_range is not None:
            return search(errors, problem, np.log(lam_range))
        ends = np.maximum(tolerances.TUNED_RANGE(dtype), arm.estimator.floor(dtype))
        ends *= limit_scale(key, arm, dtype)
        if may_approximate([arm], [size], ends, request):
            # A grid that served the whole range would be far finer than the minimum needs.
            trial = partial(sweep, key, problem, [size], estimator=arm.estimator.unselected())
            ends = searched_lams(trial, key, [arm], [size], request, None)[[0, -1]]
        return search(errors, problem, np.log(ends))

    with checks.precision(dtype), without_mesh(), hosts.one_plan():
        tuned = best_lam(problem)
        if parameters is not None:
            steps = checks.count("steps", steps)
            problem, path = _tune_kernel(key, tuned, size, replicates, parameters, steps, options)
            tuned = best_lam(problem)
            tuned = dataclasses.replace(
                tuned, history=History(*map(np.append, path, tuned.history, strict=True))
            )
    if tuned.at_edge:
        message = f"the error is least at lam = {tuned.lam:.3g}, an end of lam_range"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return tuned


def _scan(errors: Callable[[np.ndarray], Sweep], logs: np.ndarray) -> Sweep:
    if not (study := errors(np.exp(logs))).ok.all():
        raise ValueError("some fits failed in lam_range; raise its lower end")
    return study


def _selected_lam(errors: Callable[[np.ndarray], Sweep], problem: Problem, log_range: Any) -> Tuned:
    low, high = log_range
    logs = np.linspace(low, high, round(4 * (high - low) / np.log(10)) + 2)
    study = _scan(errors, logs)
    lam, error, stderr = study.lams.item(), study.mean.item(), study.stderr.item()
    at_edge = study.at_edge.item()
    return Tuned(lam, error, np.nan, stderr, at_edge, problem, History(*np.array([[lam], [error]])))


def _tune_lam(
    errors: Callable[[np.ndarray], Sweep], problem: Problem, log_range: Any, may_zoom: bool = True
) -> Tuned:
    middle, half = log_range.mean(), np.ptp(log_range) / 2
    nodes = chebyshev.chebpts2(16 * int(2 * half * _DENSITY / 16 + 2))
    study = _scan(errors, middle + half * nodes)
    # One series for each replicate, in the position within the range.
    series = chebyshev.chebfit(nodes, study.errors[:, 0].T, len(nodes) - 1)
    mean, best = series.mean(1), study.mean[0].argmin()
    slope, position = chebyshev.Chebyshev(mean).deriv(), nodes[best]
    low, high = nodes[np.clip([best - 1, best + 1], 0, len(nodes) - 1)]
    # Some estimators need a closer scan. For one with kinks, the best value of that stands.
    is_smooth = (
        np.abs(mean[-8:]).max() <= tolerances.ACCURACY(study.errors.dtype) * study.mean.min()
    )
    if may_zoom and not is_smooth and abs(position) < 1:
        return _tune_lam(errors, problem, middle + half * np.array([low, high]), False)
    if is_smooth and slope(low) < 0 < slope(high):
        position = brentq(slope, low, high, xtol=1e-14)

    def at_minimum(order: int) -> Estimate:
        values = chebyshev.chebval(position, chebyshev.chebder(series, order))
        return Estimate(values[:, None, None], study.finite_variance)

    path, at_edge = np.array([nodes[best], position]), bool(abs(position) == 1)
    history = History(np.exp(middle + half * path), chebyshev.chebval(path, mean))
    lam, error = float(history.lam[-1]), float(history.error[-1])
    # The minimum moves by the noise in the slope over the curvature.
    shift = (
        at_minimum(1).stderr.item() / at_minimum(2).mean.item() if is_smooth > at_edge else np.nan
    )
    stderr = np.hypot(at_minimum(0).stderr.item(), study.systematic[0, best])
    return Tuned(lam, error, float(lam * half * shift), float(stderr), at_edge, problem, history)


def _tune_kernel(
    key: jax.Array,
    start: Tuned,
    size: int,
    replicates: int,
    parameters: Callable[[Any], Any],
    steps: int,
    options: dict[str, Any],
) -> tuple[Problem, History]:
    solver, estimator = options["solver"], options["estimator"]

    def problem_with(values: Any) -> Problem:
        return eqx.tree_at(lambda problem: parameters(problem.kernel), start.problem, values)

    chosen = parameters(start.problem.kernel)
    if not jax.tree.leaves(chosen):
        raise ValueError("parameters picks no number; make a plain function an Equinox module")

    @jax.jit
    @jax.value_and_grad
    def objective(point: tuple, solver: Solver) -> jax.Array:
        error = expected_error(
            key,
            problem_with(point[0]),
            size,
            point[1],
            replicates,
            solver=solver,
            estimator=estimator,
        )
        return jnp.log(error)

    optimizer = keep_positive(optax.adam(optax.cosine_decay_schedule(0.2, steps), 0.7, 0.9))
    point = jax.tree.map(lambda v: jnp.asarray(v, checks.default_dtype()), (chosen, start.lam))
    state, path = optimizer.init(point), []
    for _ in range(steps):
        now = jax.device_get(point)
        # A grid may fail where an exact solver would not, as for a parameter that moves a kernel
        # of `x - u` out of that form.
        for tol in options["tol"], 0:
            # An expansion serves only nearby kernels, and costs a compilation when it changes.
            fixed = solver
            if size > 4096 and not solver:
                fixed = choose(problem_with(now[0]), size, now[1], estimator=estimator, tol=tol)
            value, gradient = objective(point, fixed)
            is_finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((value, gradient)))
            if is_finite or solver or not (fixed and fixed.tolerance):
                break
        if not is_finite:
            break
        path.append((now[0], now[1], np.exp(value)))
        change, state = optimizer.update(gradient, state, point)
        point = optax.apply_updates(point, change)
    if not path:
        raise ValueError(
            "the fit or its derivative failed at the starting parameters; "
            "an eager jax.grad of expected_error there names the cause"
        )
    values, lams, errors = zip(*path, strict=True)
    return problem_with(values[np.argmin(errors)]), History(np.array(lams), np.array(errors))
