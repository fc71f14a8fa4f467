"""Leave-one-out and generalized cross-validation, as differentiable losses."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._core.numerics import poison
from .._core.placement import on_any_mesh, on_device_of_data
from .._core.status import Status, first_failure, flag, raise_if_failed
from .._core.tangents import is_perturbed, sparse_jvp
from .._kernels.algebra import Kernel, KernelLike
from .._sampling.source import Given, Sample
from .._solvers.admission import admit
from .._solvers.base import Solver
from .._solvers.centres import OnCentres
from .._solvers.dense import Dense
from .._solvers.derivative import Lams
from .arguments import Arguments, checked_lam
from .centres import over
from .estimators import Estimator, Tikhonov
from .influence import Scored, Totals, scored, totals_along

Criterion = Callable[[Totals], Lams]


@on_device_of_data
def loo_error(
    kernel: KernelLike, x: Any, y: Any, lam: Any, *, weights: Any = None, centres: Any = None
) -> Array:
    """The exact leave-one-out score, `mean(weights * residual**2)`, of shape `lam.shape`.

    Each residual comes from a fit without that row and its centre, with `lam * T**2` held fixed.
    The arguments are those of `fit`. It costs one `Dense` factorization. Given `centres` all stay
    in each fit, `lam * T * m` is held fixed, and the time is linear in `T`.

    Example:
        >>> import jaxcoef as jc
        >>> round(float(jc.loo_error(jc.kernels.Constant(), [0, 1], [2, 2], lam=0.25)), 3)
        1.0
    """
    return _checked_score(Totals.loo, kernel, x, y, lam, weights, centres)


@on_device_of_data
def gcv_error(
    kernel: KernelLike, x: Any, y: Any, lam: Any, *, weights: Any = None, centres: Any = None
) -> Array:
    """The score `mean(weights * residual**2) / (1 - h)**2`, of shape `lam.shape`.

    `h` is the weighted mean of the hat matrix's diagonal: `trace(H) / T` without weights.
    The arguments are those of `fit`, and the cost is that of `loo_error`.
    """
    return _checked_score(Totals.gcv, kernel, x, y, lam, weights, centres)


def _checked_score(
    criterion: Criterion, kernel: KernelLike, x: Any, y: Any, lam: Any, weights: Any, centres: Any
) -> Array:
    estimator = over(centres, Tikhonov())
    given = Arguments.checked(kernel, x, y, lam, weights, estimator=estimator)
    values, status = score(criterion, estimator, given)
    raise_if_failed(status, given.lam)
    return values


def score(criterion: Criterion, estimator: Estimator, given: Arguments) -> tuple[Array, Array]:
    """For the paper's estimator over any centres: the scores, and the status of each."""
    job = given.job
    method = OnCentres() if 0 < job.centres < job.size else Dense()
    admit(method, job, "select scores large samples by K-fold cross-validation")
    return _score(criterion, estimator.staged(job), *given.traced)


@partial(jax.jit, static_argnums=0)
@on_any_mesh
def _score(
    criterion: Criterion,
    estimator: Estimator,
    kernel: Kernel,
    x: Array,
    y: Array,
    lam: Array,
    weights: Any,
    size: Array,
) -> tuple[Array, Array]:
    source = Given(x, y, weights, size)
    status, lams = checked_lam(lam.ravel(), size, len(x))
    sample = Sample(kernel, source, size)
    fits = scored(sample._replace(centres=estimator.centres_in(sample)))
    values = _derivative(criterion, 0, fits, lams) / size
    status = first_failure(
        status,
        source.overview(kernel)[1],
        lax.stop_gradient(fits).status(lams),
        flag(jnp.isinf(values), Status.NOT_FINITE),
        flag(jnp.isnan(values), Status.BELOW_PRECISION),
    )
    return poison(values, status == 0).reshape(lam.shape), status


@partial(jax.jit, static_argnums=0)
def streamed_score(
    criterion: Criterion, solver: Solver, kernel: Kernel, source: Given, lams: Lams
) -> tuple[Array, Array]:
    """The same in two passes over the rows, by a solver that has exact `directions`."""
    solver = solver.set_up(kernel, source)
    sample = Tikhonov().summed(Sample(kernel, source, source.size, reversible=False), solver)
    directions = solver.directions(sample, lams)
    assert directions
    values = criterion(totals_along(directions, sample, lams)) / source.size
    finite = flag(~jnp.isfinite(values), Status.NOT_FINITE)
    return values, first_failure(source.overview(kernel)[1], directions.status, finite)


def _by_inverse(criterion: Criterion, fits: Scored, lam: Lams) -> Lams:
    return lax.map(jax.checkpoint(lambda lam: criterion(fits.by_inverse(lam[None]))[0]), lam)


def _in_lam(function: Callable[[Lams], Array], order: int, lam: Lams) -> Array:
    if order == 0:
        return function(lam)
    return jax.jvp(partial(_in_lam, function, order - 1), (lam,), (jnp.ones_like(lam),))[1]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _derivative(criterion: Criterion, order: int, fits: Scored, lam: Lams) -> Array:
    """The derivative of this order in `lam`, of `T` times the score."""
    return _in_lam(lambda lam: criterion(fits.by_spectrum(lam)), order, lam)


@partial(_derivative.defjvp, symbolic_zeros=True)
def _derivative_jvp(criterion: Criterion, order: int, primals: tuple, tangents: tuple) -> tuple:
    fits, lam = primals
    tangent = jnp.zeros_like(lam)
    if is_perturbed(tangents[1]):
        tangent = _derivative(criterion, order + 1, fits, lam) * tangents[1]
    if is_perturbed(tangents[0]):
        tangent += sparse_jvp(
            lambda fits: _in_lam(partial(_by_inverse, criterion, fits), order, lam),
            primals[:1],
            tangents[:1],
        )[1]
    return _derivative(criterion, order, fits, lam), tangent
