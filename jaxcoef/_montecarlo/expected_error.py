"""The mean error over replicates, as one differentiable program."""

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
from .._core.numerics import poison
from .._core.placement import on_any_mesh, on_device_of_data
from .._core.status import Status, first_failure, flag, raise_if_failed
from .._core.tangents import is_perturbed, perturbed_leaves, sparse_jvp
from .._fitting.estimators import Estimator, with_solver
from .._fitting.users_function import as_estimator
from .._quadrature.choice import Rules
from .._quadrature.rule import DOUBTFUL
from .._sampling.problem import Problem, sample_size, staged
from .._sampling.source import Drawn
from .._solvers.base import Job, Solver
from .crossings import Integrand, guarded, require_derivative
from .experiment import Experiment, Shape, over_replicates, replicate, rules_for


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
    estimator: Any = None,
) -> Float[Array, "*lam"]:
    """The mean `l2_error` of fits to `sample(fold_in(key, i), problem, size)`, `i < replicates`.

    It is one compiled program, and differentiable in `lam` and in the problem's parameters. An
    eager call raises, and a compiled one gives NaN, where any replicate fails, where the quadrature
    may be 5% off, and for a derivative that would miss samples as they cross a jump.

    Args:
        key: a JAX random key.
        problem: what to sample and fit.
        size: the sample size `T`. It may be traced if `max_size` is given.
        lam: positive, of any shape.
        replicates: the number of samples.
        max_size: a static bound on `size`. The cost is that of `max_size`.
        solver: one of `jaxcoef.solvers`, such as the result of `solvers.choose`.
        estimator: as in `fit`.

    Example:
        >>> import jax, jaxcoef as jc
        >>> flat = jc.Problem(jc.kernels.Constant(), lambda x: 1.0)  # the error is lam / (1 + lam)
        >>> error = lambda lam: jc.expected_error(jax.random.key(0), flat, 10, lam, replicates=2)
        >>> [round(float(value), 3) for value in jax.value_and_grad(error)(1.0)]
        [0.5, 0.25]
    """
    dtype, key = checks.default_dtype(), checks.random_key(key)
    problem, lam = staged(problem, dtype), checks.regularization("lam", lam)
    if max_size is None and checks.is_traced(size):
        raise TypeError("size is traced, so max_size must give a static bound on it")
    capacity = sample_size("size", size) if max_size is None else sample_size("max_size", max_size)
    size = checks.size_up_to(capacity, size, "max_size")
    replicates = checks.count("replicates", replicates)
    estimator = as_estimator(estimator, size)
    capacity = size if estimator.reads_rows else capacity
    job = Job.of(capacity, problem.dim, dtype, lam, replicates=replicates, nodes=problem.nodes)
    job = job._replace(has_gradient=checks.is_traced(problem.kernel))
    source = Drawn(key, problem, capacity, dtype)
    estimator, auto = with_solver(estimator, solver, problem.kernel, source, job)
    lams = checks.cast(lam, dtype)

    def call(solver: Solver) -> _Mean:
        arguments = problem, estimator, solver, rules_for(problem, solver, dtype), key, size, lams
        plan = _Plan(capacity, None, solver.lanes(auto.job))
        if checks.is_traced(arguments):
            plan = _Plan(capacity, replicates, min(plan.lanes, replicates))
        return _expected_error(plan, *arguments, replicates)

    mean = auto.run(call)
    raise_if_failed(mean.status, None if estimator.selects else lam)
    parts = Integrand(problem, auto.kernel).with_estimator(estimator, lams.ravel(), size)
    return guarded(mean.value, parts) if checks.is_traced(parts) else mean.value


class _Plan(NamedTuple):
    capacity: int
    # Reverse mode needs a loop of fixed length. An eager call leaves the count out of the program.
    replicates: Any
    lanes: int


class _Mean(NamedTuple):
    value: Any
    status: Any
    # The quadrature's.
    uncertainty: Any


@partial(jax.jit, static_argnums=0)
@on_any_mesh
def _expected_error(
    plan: _Plan,
    problem: Problem,
    estimator: Estimator,
    solver: Solver,
    rules: Rules,
    key: Array,
    size: Array,
    lam: Array,
    replicates: Array,
) -> _Mean:
    experiment = Experiment.of(problem, estimator, solver, rules)
    if plan.replicates is None:
        mean = _plain_mean(plan._replace(replicates=replicates), experiment, lam.ravel(), key, size)
    else:
        mean = _mean_error(plan, experiment, lam.ravel(), key, size)
    doubtful = rules[-1].doubts(mean.value, mean.uncertainty, DOUBTFUL)
    status = first_failure(mean.status, flag(doubtful, Status.UNRESOLVED))
    mean = mean._replace(value=poison(mean.value, status == 0), status=status)
    return jax.tree.map(lambda leaf: leaf.reshape(() if estimator.selects else lam.shape), mean)


def _share(
    plan: _Plan, experiment: Experiment, lam: Array, key: Array, size: Array, batch: Array
) -> _Mean:
    """One batch's part of the mean."""
    numbers, last = batch * plan.lanes + jnp.arange(plan.lanes), plan.replicates - 1
    shape = Shape(plan.capacity, plan.lanes, reversible=True)
    (outcome,) = over_replicates(
        lambda key: replicate([experiment], key, size[None], lam[None], shape),
        key,
        jnp.minimum(numbers, last),
    )
    counted = (numbers <= last).astype(lam.dtype)[:, None] / plan.replicates
    error, doubt = ((v[:, 0] * counted).sum(0) for v in (outcome.error, outcome.norms.uncertainty))
    return _Mean(error, outcome.status[:, 0].max(0), doubt)


def _total(plan: _Plan, term: Callable[[Array], _Mean]) -> _Mean:
    # Under `jit` it is traced once, for its shapes and for the loop.
    term = jax.jit(term)

    def add(batch: Array, total: _Mean) -> _Mean:
        more = jax.checkpoint(term, prevent_cse=False)(batch)
        return _Mean(
            jax.tree.map(jnp.add, total.value, more.value),
            jnp.maximum(total.status, more.status),
            total.uncertainty + more.uncertainty,
        )

    first = jnp.zeros((), int)
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, first))
    return lax.fori_loop(0, -(-plan.replicates // plan.lanes), lambda i, t: add(first + i, t), zero)


def _plain_mean(plan: _Plan, experiment: Experiment, lam: Array, key: Array, size: Array) -> _Mean:
    return _total(plan, partial(_share, plan, experiment, lam, key, size))


_mean_error = jax.custom_jvp(_plain_mean, nondiff_argnums=(0,))


@partial(_mean_error.defjvp, symbolic_zeros=True)
def _mean_error_jvp(plan: _Plan, primals: tuple, tangents: tuple) -> tuple[_Mean, _Mean]:
    """Sum derivatives along with values, so that reverse mode neither stores nor redoes a fit."""
    require_derivative(primals[0].estimator, 1)
    # A user's estimator may let one lam act on the fit at another.
    if not primals[0].estimator.is_users and not is_perturbed(tangents[0]):
        mean, slope = _with_slope(plan, *primals)
        return mean, _tangent(slope * tangents[1])
    if primals[1].size > 1:
        tangent = sparse_jvp(partial(_plain_mean, plan), primals, tangents)[1]
        return _mean_error(plan, *primals), tangent
    moving = perturbed_leaves(tangents[:2])
    mean = _with_gradient(plan, moving, *primals)
    value, gradient = mean.value
    products = jax.tree.map(lambda g, t: (g * t).sum(), gradient, eqx.filter(tangents[:2], moving))
    change = jnp.stack(jax.tree.leaves(products)).sum(keepdims=True).astype(value.dtype)
    return mean._replace(value=value), _tangent(change)


def _tangent(change: Array) -> _Mean:
    return _Mean(change, *(np.zeros(change.shape, t) for t in (jax.dtypes.float0, change.dtype)))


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

    def term(batch: Array) -> _Mean:
        def error(varied: tuple) -> tuple[Array, _Mean]:
            experiment, lam = eqx.combine(varied, fixed)
            share = _share(plan, experiment, lam, key, size, batch)
            return share.value.sum(), share

        gradient, share = jax.grad(error, has_aux=True)(varied)
        return share._replace(value=(share.value, gradient))

    return _total(plan, term)
