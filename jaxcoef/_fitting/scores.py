"""Leave-one-out and generalized cross-validation, as differentiable losses.

With `A = K / T`, `W = diag(weights)` and `m = sqrt(lam)`, the fit solves

    [ m     A ] [ residual / m ]   [ y ]
    [ A'W  -m ] [   T * coef   ] = [ 0 ].

Dropping row `i` and its centre deletes two rows and columns, which is a 2 by 2 correction with the
matching entries of the inverse. One SVD gives those entries for every `lam`. Derivatives in
anything else go through the inverse itself, since those of an SVD are NaN at tied singular values.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._core.numerics import einsum, matmul, nonzero, poison
from .._core.placement import on_any_mesh, on_device_of_data
from .._core.status import Status, first_failure, flag, raise_if_failed
from .._core.tangents import is_perturbed, sparse_jvp
from .._core.workarounds import one_at_a_time_on_cpu
from .._kernels.algebra import Kernel, KernelLike
from .._sampling.source import Data
from .._solvers.admission import admit
from .._solvers.dense import Dense, DenseRidge
from .._solvers.derivative import Lams
from .._solvers.ridge import tikhonov
from .arguments import Arguments, checked_lam


class Influence(NamedTuple):
    """A fit, and the diagonals of the inverse's four blocks, each times `sqrt(lam)`."""

    residual: Float[Array, "lams outputs T"]
    # sqrt(lam) * T * coef.
    solution: Float[Array, "lams outputs T"]
    # 1 - H[i, i], without the cancellation.
    slack: Float[Array, "lams 1 T"]
    upper: Float[Array, "lams 1 T"]
    lower: Float[Array, "lams 1 T"]
    shrinkage: Float[Array, "lams 1 T"]
    weights: Float[Array, " T"]

    def left_out(self) -> Float[Array, "lams outputs T"]:
        """Each row's residual in the fit without it and its centre."""
        determinant = self.slack * self.shrinkage + self.upper * self.lower
        return (self.residual * self.shrinkage + self.upper * self.solution) / determinant

    def averaged(self) -> Float[Array, "lams outputs T"]:
        """Generalized cross-validation's stand-in for `left_out`."""
        # A row of no weight has no leverage, and would hide an interpolant in a plain mean.
        shares = self.weights / nonzero(self.weights.sum())
        return self.residual / nonzero(matmul(self.slack, shares[:, None]))


Criterion = Callable[[Influence], Array]


@on_device_of_data
def loo_error(kernel: KernelLike, x: Any, y: Any, lam: Any, *, weights: Any = None) -> Array:
    """The exact leave-one-out score, `mean(weights * residual**2)`, of shape `lam.shape`.

    Each residual comes from a fit without that row and its centre, with `lam * T**2` held fixed.
    The arguments are those of `fit`. It costs one `Dense` factorization.
    """
    return _checked_score(Influence.left_out, Arguments.checked(kernel, x, y, lam, weights))


@on_device_of_data
def gcv_error(kernel: KernelLike, x: Any, y: Any, lam: Any, *, weights: Any = None) -> Array:
    """The score `mean(weights * residual**2) / (1 - h)**2`, of shape `lam.shape`.

    `h` is the weighted mean of the hat matrix's diagonal: `trace(H) / T` without weights.
    The arguments are those of `fit`. It costs one `Dense` factorization.
    """
    return _checked_score(Influence.averaged, Arguments.checked(kernel, x, y, lam, weights))


def _checked_score(criterion: Criterion, given: Arguments) -> Array:
    admit(Dense(), given.job, "select scores large samples by K-fold cross-validation")
    score, status = _score(criterion, *given.traced)
    raise_if_failed(status, given.lam)
    return score


@partial(jax.jit, static_argnums=0)
@on_any_mesh
def _score(
    criterion: Criterion, kernel: Kernel, x: Array, y: Array, lam: Array, weights: Any, size: Array
) -> tuple[Array, Array]:
    data = Data(x, y.reshape(len(y), -1), weights, size)
    status, safe_lam = checked_lam(lam.ravel(), size, len(x))
    system = DenseRidge.of(kernel, data)
    score = _derivative(criterion, 0, system, safe_lam)
    status = first_failure(
        status,
        data.status(kernel),
        system.status(lax.stop_gradient(system).norm(), safe_lam),
        flag(~jnp.isfinite(score), Status.NOT_FINITE),
    )
    return poison(score, status == 0).reshape(lam.shape), status


def spectral_influence(system: DenseRidge) -> Callable[[Lams], Influence]:
    """The influence of the weighted problem, whose residuals carry `sqrt(weights)`."""
    u, s, vt = system.svd()
    z = matmul(system.weighted_y(), u)[None]

    def at(lam: Lams) -> Influence:
        gains, lam = tikhonov(s**2, lam[:, None]), lam[:, None, None]
        kept, passed = lam * gains, jnp.sqrt(lam) * s[None, None] * gains
        coupling = matmul(passed, u.T * vt)
        return Influence(
            residual=einsum("lmj,ij->lmi", kept * z, u),
            solution=matmul(passed * z, vt),
            slack=einsum("lmj,ij->lmi", kept, u**2),
            upper=coupling,
            lower=coupling,
            shrinkage=matmul(kept, vt**2),
            weights=system.weights,
        )

    return at


def _by_inverse(criterion: Criterion, system: DenseRidge, lam: Lams) -> Array:
    a = system.gram.matrix * system.columns[None]
    size = len(a)

    @jax.checkpoint
    def at(lam: Array) -> Array:
        root = jnp.sqrt(lam)
        eye = root * jnp.eye(size, dtype=a.dtype)
        inverse = root * _inverse(jnp.block([[eye, a], [a.T * system.weights[None], -eye]]))
        solved = einsum("mj,ij->mi", system.y, inverse[:, :size])[None]
        diagonal, upper, lower = (jnp.diagonal(inverse, k)[None, None] for k in (0, size, -size))
        influence = Influence(
            solved[..., :size],
            solved[..., size:],
            diagonal[..., :size],
            upper,
            lower,
            -diagonal[..., size:],
            system.weights,
        )
        return (jnp.square(criterion(influence)) * system.weights[None, None]).mean()

    return lax.map(at, lam)


@jax.custom_jvp
def _inverse(matrix: Array) -> Array:
    return one_at_a_time_on_cpu(jnp.linalg.inv, matrix)


_inverse.defjvps(lambda tangent, inverse, _: -matmul(inverse, matmul(tangent, inverse)))


def _in_lam(function: Callable[[Lams], Array], order: int, lam: Lams) -> Array:
    if order == 0:
        return function(lam)
    return jax.jvp(partial(_in_lam, function, order - 1), (lam,), (jnp.ones_like(lam),))[1]


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _derivative(criterion: Criterion, order: int, system: DenseRidge, lam: Lams) -> Array:
    """The score's derivative of this order in `lam`."""
    influence = spectral_influence(system)
    return _in_lam(lambda lam: jnp.square(criterion(influence(lam))).mean((1, 2)), order, lam)


@partial(_derivative.defjvp, symbolic_zeros=True)
def _derivative_jvp(criterion: Criterion, order: int, primals: tuple, tangents: tuple) -> tuple:
    system, lam = primals
    tangent = jnp.zeros_like(lam)
    if is_perturbed(tangents[1]):
        tangent = _derivative(criterion, order + 1, system, lam) * tangents[1]
    if is_perturbed(tangents[0]):
        tangent += sparse_jvp(
            lambda system: _in_lam(partial(_by_inverse, criterion, system), order, lam),
            primals[:1],
            tangents[:1],
        )[1]
    return _derivative(criterion, order, system, lam), tangent
