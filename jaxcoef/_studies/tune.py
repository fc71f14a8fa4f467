"""Minimizing the expected error over `lam`, and over a kernel's parameters."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import chebyshev

from .._core import checks
from .._core.numerics import chebyshev_sum
from .._core.placement import without_mesh
from .._fitting.positive import keep_positive
from .._montecarlo.errors import expected_error
from .._sampling.problem import Problem, require_problem
from .._solvers.base import Solver
from .estimate import Estimate
from .lam_search import limit_scale
from .plan import choose
from .sweep import sweep

# Scanned values for each factor of e in lam. An error is analytic in log(lam), within pi of the
# real axis, so this many interpolate it to about 1e-8.
_DENSITY = 6
_LAM_STEPS = 200


class History(NamedTuple):
    """The optimizer's path."""

    lam: np.ndarray
    error: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Tuned:
    """The minimum of the expected error.

    Attributes:
        lam: where it lies.
        error: its value.
        lam_stderr: the standard error of `lam`; NaN at an edge.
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
    dtype: Any = np.float64,
) -> Tuned:
    """Minimize `expected_error`, on the same samples throughout.

    Each replicate is factorized once, for a scan of the whole range. optax then descends from the
    scan's best point on the interpolant in `log(lam)`, which needs no further fit.

    Args:
        key: as in `sweep`, like `problem`, `replicates`, `solver` and `dtype`.
        size: the sample size.
        lam_range: by default, from `1e-9` (`1e-5` in float32) to `10` times `sup|k|**2`.
        parameters: picks the kernel's parameters to tune as well: `lambda k: k.width`, say, or
            `jax.tree.leaves` for all. They keep their signs, and reach a local minimum.
        steps: Adam's steps on those parameters, each of which fits every replicate.
    """
    dtype, size = checks.driver_dtype(dtype), checks.count("size", size)
    noise = require_problem(problem).noise
    if noise and noise.tail_index is not None and noise.tail_index <= 1:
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

    def best_lam(problem: Problem) -> Tuned:
        usual = np.array([1e-9 if dtype.itemsize == 8 else 1e-5, 10])
        ends = (
            limit_scale(key, problem, dtype) * usual if lam_range is None else np.array(lam_range)
        )
        return _tune_lam(key, problem, size, replicates, np.log(ends), solver, dtype)

    with checks.precision(dtype), without_mesh():
        tuned = best_lam(problem)
        if parameters is not None:
            steps = checks.count("steps", steps)
            problem, path = _tune_kernel(key, tuned, size, replicates, parameters, steps, solver)
            tuned = best_lam(problem)
            tuned = dataclasses.replace(
                tuned, history=History(*map(np.append, path, tuned.history))
            )
    if tuned.at_edge:
        message = f"the error is least at lam = {tuned.lam:.3g}, an end of lam_range"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return tuned


def _tune_lam(
    key: jax.Array,
    problem: Problem,
    size: int,
    replicates: int,
    log_range: np.ndarray,
    solver: Solver | None,
    dtype: np.dtype,
) -> Tuned:
    middle, half = log_range.mean(), np.ptp(log_range) / 2
    nodes = chebyshev.chebpts2(16 * int(2 * half * _DENSITY / 16 + 2))
    study = sweep(
        key, problem, [size], np.exp(middle + half * nodes), replicates, solver=solver, dtype=dtype
    )
    if not study.ok.all():
        raise ValueError("some fits failed in lam_range; raise its lower end")
    # One series for each replicate, in the position within the range.
    series = chebyshev.chebfit(nodes, study.errors[:, 0].T, len(nodes) - 1)
    best = study.mean[0].argmin()
    with jax.enable_x64(True):
        path = np.asarray(_descend(series.mean(1), nodes[best], 0.1 / half))
    errors = chebyshev.chebval(path, series.mean(1))
    position = path[-1]

    def at_minimum(order: int) -> Estimate:
        values = chebyshev.chebval(position, chebyshev.chebder(series, order))
        return Estimate(values[:, None, None], study.finite_variance)

    lam, at_edge = float(np.exp(middle + half * position)), bool(abs(position) == 1)
    # The minimum moves by the noise in the slope over the curvature.
    shift = np.nan if at_edge else at_minimum(1).stderr.item() / at_minimum(2).mean.item()
    stderr = np.hypot(at_minimum(0).stderr.item(), study.quadrature_error[0, best])
    history = History(np.exp(middle + half * path), errors)
    return Tuned(
        lam, float(errors[-1]), float(lam * half * shift), float(stderr), at_edge, problem, history
    )


@jax.jit
def _descend(series: jax.Array, start: jax.Array, rate: jax.Array) -> jax.Array:
    """Rprop reads only the slope's sign, so it converges however flat the minimum is."""
    import optax  # Slow to import.

    optimizer = optax.rprop(1.0, min_step_size=0.0, max_step_size=1.0)

    def step(state: tuple, _: None) -> tuple[tuple, jax.Array]:
        position, memory = state
        slope = jax.grad(chebyshev_sum, 1)(series[1:], position)
        change, memory = optimizer.update(slope, memory)
        return (jnp.clip(position + rate * change, -1, 1), memory), position

    return jax.lax.scan(step, (start, optimizer.init(start)), length=_LAM_STEPS)[1]


def _tune_kernel(
    key: jax.Array,
    start: Tuned,
    size: int,
    replicates: int,
    parameters: Callable[[Any], Any],
    steps: int,
    solver: Solver | None,
) -> tuple[Problem, History]:
    import optax  # Slow to import.

    def problem_with(values: Any) -> Problem:
        return eqx.tree_at(lambda problem: parameters(problem.kernel), start.problem, values)

    chosen = parameters(start.problem.kernel)
    if not jax.tree.leaves(chosen):
        raise ValueError("parameters picks no number; make a plain function an Equinox module")

    @jax.jit
    @jax.value_and_grad
    def objective(point: tuple, solver: Solver) -> jax.Array:
        error = expected_error(
            key, problem_with(point[0]), size, point[1], replicates, solver=solver
        )
        return jnp.log(error)

    optimizer = keep_positive(optax.adam(optax.cosine_decay_schedule(0.2, steps), 0.7, 0.9))
    point = jax.tree.map(lambda v: jnp.asarray(v, checks.default_dtype()), (chosen, start.lam))
    state, path = optimizer.init(point), []
    for _ in range(steps):
        now = jax.device_get(point)
        # An expansion serves only nearby kernels, and costs a compilation when it changes.
        fixed = solver or (choose(problem_with(now[0]), size, now[1]) if size > 4096 else None)
        value, gradient = objective(point, fixed)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((value, gradient))):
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
