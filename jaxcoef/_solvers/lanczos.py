"""One Lanczos run that solves for every `lam`, when `A` is symmetric.

With `m = sqrt(lam)`, `(A - i m)^-1 = (A + i m) (A**2 + lam)^-1`. So the real part of one shifted
solve is the fit, and its imaginary part over `m` applies `(A**2 + lam)^-1`. A step takes one
product where Golub-Kahan takes two, and for most kernels about as many steps are needed.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core.filters import Filter
from .._core.numerics import matmul
from .._core.workarounds import any_in_batch, product_after_loop, with_row
from .._kernels.operator import Vector
from .derivative import Lams
from .golub_kahan import NO_STEPS, next_direction, substitute


class _State(NamedTuple):
    steps: Array
    basis: Float[Array, "capacity T"]
    v: Vector
    # By row of the tridiagonal matrix's LU factors: the pivot, the off-diagonal, and `L^-1 e1`.
    factors: Array
    # What the last row takes from the next pivot.
    carried: Array
    residual: Array
    # |A u|, which the first step gives.
    reach: Array


def lanczos(
    times: Callable[[Vector], Vector],
    u: Vector,
    lam: Lams,
    threshold: Lams,
    filter: Filter,
    capacity: int,
    stride: int,
) -> tuple[Float[Array, "count lams T"], Bool[Array, " lams"]]:
    """What `golub_kahan` gives for `g = A u`, to the same bound on the error."""
    shift = jnp.sqrt(filter.shifts(lam))
    one = lax.complex(jnp.ones_like(shift), jnp.zeros_like(shift))

    def is_open(state: _State) -> Array:
        residual = (jnp.abs(state.residual) * shift)[-len(lam) :]
        return (state.steps == 0) | (residual > threshold * state.reach)

    def step(_: int, s: _State) -> _State:
        basis = with_row(s.basis, s.steps, s.v)
        image = times(s.v)
        diagonal = matmul(image, s.v)
        v, link = next_direction(image, basis, s.steps + 1)[:2]
        pivot = lax.complex(diagonal + 0 * shift, -shift) - s.carried
        return _State(
            steps=s.steps + 1,
            basis=basis,
            v=v,
            factors=with_row(s.factors, s.steps, jnp.stack([pivot, link * one, s.residual])),
            carried=link**2 / pivot,
            residual=-link * s.residual / pivot,
            reach=jnp.where(s.steps == 0, jnp.hypot(diagonal, link), s.reach),
        )

    basis, factors = (
        jnp.zeros_like(u, shape=(capacity, len(u))),
        jnp.zeros_like(one, shape=(capacity, 3, len(shift))),
    )
    end = lax.while_loop(
        lambda s: (s.steps < capacity) & any_in_batch(is_open(s)),
        lambda s: lax.fori_loop(0, stride, step, s),
        _State(jnp.asarray(NO_STEPS), basis, u, factors, 0 * one, one, 0 * u[0]),
    )

    factors = end.factors[..., : len(lam)]
    pivots, forward, sweep = factors[:, 0], factors[:, 2], partial(substitute, factors, end.steps)

    def solve(t: Array) -> Array:
        return sweep(pivots * sweep(t.T.astype(one.dtype)), True).imag.T / shift[: len(lam), None]

    rows = filter.rows(sweep(forward, True).real.T, solve, lam)
    return product_after_loop(rows, end.basis), ~is_open(end)
