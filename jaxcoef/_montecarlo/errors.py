"""The error of a model, and its mean over replicates."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._core import checks
from .._core.hardware import require_memory
from .._core.numerics import poison
from .._core.placement import on_any_mesh, on_device_of_data
from .._core.status import Status, first_failure, flag, raise_if_failed
from .._core.transforms import is_perturbed, perturbed_leaves, shielded, sparse_jvp
from .._fitting.fit import refining
from .._fitting.model import Model, in_own_precision, predict, series_of
from .._quadrature.choice import Rules, limit_rules
from .._quadrature.rule import Norms, integrate
from .._sampling.laws import support
from .._sampling.problem import Problem, require_problem, sample_size, staged
from .._solvers.base import Job, Solver
from .._solvers.default import fallback, resolve, smallest
from .._solvers.low_rank import LowRank
from .._solvers.series import Series
from . import cost
from .crossings import Integrand, guarded
from .experiment import Experiment, over_replicates, rules_for, set_up

# These functions report no uncertainty. With a standard error above this, they may be 5% off.
_DOUBTFUL = 0.02


@on_device_of_data
def l2_error(problem: Problem, model: Model) -> Float[Array, "*lam"]:
    """The distance from a model to the problem's target, in L2 of the limit marginal.

    It is not squared, and has the shape of the model's `lam`. If the quadrature may be 5% off, an
    eager call raises and a compiled one gives NaN.
    """
    if not isinstance(model, Model):
        raise TypeError(f"model must be a Model from jaxcoef.fit, got {type(model).__name__}")
    if model.centres.shape[-1] != require_problem(problem).dim:
        raise ValueError(
            f"model has {model.centres.shape[-1]} dimensions, but problem has {problem.dim}"
        )
    if model.outputs not in ((), (1,)):
        raise ValueError(f"model must have one output like the target, got {model.outputs[0]}")
    dtype = np.dtype(model.centres.dtype)
    require_memory(
        3 * problem.nodes * model.status.size * dtype.itemsize,
        f"the error of {model.status.size} fits at {problem.nodes} nodes",
        "pass the model in parts, such as model[:1000]",
    )

    def compute() -> _Mean:
        ready = staged(problem, dtype)
        mean = _l2_error(limit_rules(ready, dtype), model, series_of(model))
        if not checks.is_traced(ready, model):
            return mean
        centres = model.centres.reshape(-1, *model.centres.shape[-2:])[0]
        kernel = model.kernel if model.centres.ndim == 2 else model[(0,) * model.status.ndim].kernel
        return mean._replace(value=guarded(mean.value, Integrand(ready, kernel, centres)))

    error, status = in_own_precision(model, compute, problem)
    raise_if_failed(status, what="l2_error")
    return error


@jax.jit
@on_any_mesh
def _l2_error(rules: Rules, model: Model, series: Series | None) -> "_Mean":
    def errors(i: int) -> Norms:
        values = predict(model, series, rules[i].points)[0]
        return rules[i].errors(values.reshape(model.status.size, -1).T)

    norms = jax.tree.map(
        lambda leaf: leaf.reshape(model.status.shape + leaf.shape[1:]), integrate(rules, errors)
    )
    coarse = predict(model, series, rules[0].points[::61])[1]
    status = first_failure(
        flag(coarse is not None and coarse.any(), Status.COARSE_POINTS),
        flag(model.ok & ~jnp.isfinite(norms.value), Status.NOT_FINITE),
        flag(rules[-1].doubts(norms.value, norms.uncertainty, _DOUBTFUL), Status.UNRESOLVED),
    )
    return _Mean(poison(norms.value, status == 0), status)


@on_device_of_data
def expected_error(
    key: Array,
    problem: Problem,
    size: Any,
    lam: Any,
    replicates: int,
    *,
    max_size: int | None = None,
    solver: Solver | None = None,
) -> Float[Array, "*lam"]:
    """The mean `l2_error` of fits to `sample(fold_in(key, i), problem, size)`, `i < replicates`.

    It is one compiled program, and differentiable in `lam` and in the problem's parameters.
    An eager call raises, and a compiled one gives NaN, where any replicate fails, where the
    quadrature may be 5% off, and for a derivative that would miss samples as they cross a jump.

    Args:
        key: a JAX random key.
        problem: what to sample and fit.
        size: the sample size `T`. It may be traced if `max_size` is given.
        lam: positive, of any shape.
        replicates: the number of samples.
        max_size: a static bound on `size`. The cost is that of `max_size`.
        solver: one of `jaxcoef.solvers`, such as the result of `solvers.choose`.
    """
    dtype, key = checks.default_dtype(), checks.random_key(key)
    problem, lam = staged(problem, dtype), checks.regularization("lam", lam)
    if max_size is None and checks.is_traced(size):
        raise TypeError("size is traced, so max_size must give a static bound on it")
    capacity = sample_size("size", size) if max_size is None else sample_size("max_size", max_size)
    size = checks.size_up_to(capacity, size, "max_size")
    replicates = checks.count("replicates", replicates)
    job = Job(capacity, problem.dim, dtype, smallest(lam), replicates=replicates, lams=lam.size)
    second = fallback(solver, problem.kernel, job)
    solver = resolve(solver, problem.kernel, job)
    cost.admit_replicates(problem, solver, job)
    if isinstance(solver, LowRank):
        box = None if checks.is_traced(problem.marginal) else support(problem.marginal)
        solver = solver.prepared(problem.kernel, box, job, exact_coef=False)

    def call(solver: Solver) -> _Mean:
        arguments = (
            key,
            problem,
            solver,
            rules_for(problem, solver, dtype),
            size,
            checks.cast(lam, dtype),
        )
        plan = _Plan(capacity, None, cost.lanes(problem, second or solver, job), second)
        if checks.is_traced(arguments):
            plan = plan._replace(replicates=replicates, lanes=min(plan.lanes, replicates))
        return _expected_error(plan, *arguments, replicates)

    mean = refining(call, solver, problem.kernel)
    raise_if_failed(mean.status, lam)
    is_fixed = not checks.is_traced(problem)
    return mean.value if is_fixed else guarded(mean.value, Integrand(problem, problem.kernel))


class _Plan(NamedTuple):
    capacity: int
    # Reverse mode needs a loop of fixed length. An eager call leaves the count out of the program.
    replicates: Any
    lanes: int
    fallback: Solver | None


class _Mean(NamedTuple):
    value: Any
    # Within the sum over replicates, also the quadrature's uncertainty.
    status: Any


@partial(jax.jit, static_argnums=0)
@on_any_mesh
def _expected_error(
    plan: _Plan,
    key: Array,
    problem: Problem,
    solver: Solver,
    rules: Rules,
    size: Array,
    lam: Array,
    replicates: Array,
) -> _Mean:
    experiment = set_up(problem, solver, rules, reversible=True)
    experiment = dataclasses.replace(experiment, lanes=plan.lanes, fallback=plan.fallback)
    if plan.replicates is None:
        mean = _plain_mean(plan._replace(replicates=replicates), experiment, lam.ravel(), key, size)
    else:
        mean = _mean_error(plan, experiment, lam.ravel(), key, size)
    status, uncertainty = mean.status
    doubtful = rules[-1].doubts(mean.value, uncertainty, _DOUBTFUL)
    status = first_failure(status, flag(doubtful, Status.UNRESOLVED))
    return _Mean(poison(mean.value, status == 0).reshape(lam.shape), status.reshape(lam.shape))


def _share(plan: _Plan, key: Array, size: Array, batch: Array) -> Callable[..., tuple]:
    """One batch's part of the mean, as a function of the experiment and `lam`."""
    numbers = batch * plan.lanes + jnp.arange(plan.lanes)

    def share(experiment: Experiment, lam: Array) -> tuple[Array, tuple]:
        last = plan.replicates - 1
        outcome = over_replicates(
            lambda key: experiment.run(key, size[None], lam[None], plan.capacity),
            key,
            jnp.minimum(numbers, last),
        )
        counted = (numbers <= last).astype(lam.dtype)[:, None] / plan.replicates
        error, doubt = (
            (v[:, 0] * counted).sum(0) for v in (outcome.error, outcome.norms.uncertainty)
        )
        return error, (outcome.status[:, 0].max(0), doubt)

    return share


def _total(plan: _Plan, term: Callable[[Array], tuple[Any, tuple]]) -> _Mean:
    # Under `jit` it is traced once, for its shapes and for the loop.
    term = jax.jit(term)

    def add(batch: Array, total: _Mean) -> _Mean:
        value, (status, doubt) = jax.checkpoint(term, prevent_cse=False)(batch)
        flaws = jnp.maximum(total.status[0], status), total.status[1] + doubt
        return _Mean(jax.tree.map(jnp.add, total.value, value), flaws)

    first = jnp.zeros((), int)
    zero = _Mean(*jax.tree.map(jnp.zeros_like, jax.eval_shape(term, first)))
    return lax.fori_loop(0, -(-plan.replicates // plan.lanes), lambda i, t: add(first + i, t), zero)


def _plain_mean(plan: _Plan, experiment: Experiment, lam: Array, key: Array, size: Array) -> _Mean:
    return _total(plan, lambda batch: _share(plan, key, size, batch)(experiment, lam))


_mean_error = jax.custom_jvp(_plain_mean, nondiff_argnums=(0,))


@partial(_mean_error.defjvp, symbolic_zeros=True)
def _mean_error_jvp(plan: _Plan, primals: tuple, tangents: tuple) -> tuple[_Mean, _Mean]:
    """Sum derivatives along with values, so that reverse mode neither stores nor redoes a fit."""
    if not is_perturbed(tangents[0]):
        mean, slope = shielded(partial(_with_slope, plan), *primals)
        return mean, _tangent(slope * tangents[1])
    if primals[1].size > 1:
        tangent = sparse_jvp(partial(_plain_mean, plan), primals, tangents)[1]
        return _mean_error(plan, *primals), tangent
    moving = perturbed_leaves(tangents[:2])
    (value, gradient), status = shielded(partial(_with_gradient, plan, moving), *primals)
    products = jax.tree.map(lambda g, t: (g * t).sum(), gradient, eqx.filter(tangents[:2], moving))
    change = jnp.stack(jax.tree.leaves(products)).sum(keepdims=True).astype(value.dtype)
    return _Mean(value, status), _tangent(change)


def _tangent(change: Array) -> _Mean:
    return _Mean(
        change, (np.zeros(change.shape, jax.dtypes.float0), np.zeros(change.shape, change.dtype))
    )


def _with_slope(plan: _Plan, experiment: Experiment, lam: Array, key: Array, size: Array) -> tuple:
    """Each error depends on its own `lam` alone, so one forward pass gives every slope."""
    mean, tangent = jax.jvp(
        lambda lam: _plain_mean(plan, experiment, lam, key, size), (lam,), (jnp.ones_like(lam),)
    )
    return mean, tangent.value


def _with_gradient(
    plan: _Plan, moving: Any, experiment: Experiment, lam: Array, key: Array, size: Array
) -> _Mean:
    varied, fixed = eqx.partition((experiment, lam), moving)

    def term(batch: Array) -> tuple[Any, tuple]:
        share = _share(plan, key, size, batch)
        linearized: tuple = jax.vjp(lambda v: share(*eqx.combine(v, fixed)), varied, has_aux=True)
        value, pull, status = linearized
        return (value, pull(jnp.ones_like(value))[0]), status

    return _total(plan, term)
