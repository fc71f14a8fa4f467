"""One Arnoldi run that solves `(B + lam) t = b` for every `lam`, whatever `B` is.

The run builds orthonormal rows `V` and a Hessenberg `H = V B V'`. A shift changes neither, so each
`lam` only needs the small solve `(H + lam) z = e1`, and then `t = V' z`.

The same run solves `(B**2 + lam) t = B b`, where `t` is the real part of the solution at the shift
`i sqrt(lam)`. That takes far fewer steps than a run on `B**2`, and each costs half as much.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Inexact, Int

from .._core import progress
from .._core.filters import Filter
from .._core.numerics import matmul, nonzero
from .._core.workarounds import any_in_batch, materialized, product_after_loop, with_row
from .._kernels.operator import Vector
from .derivative import Lams
from .golub_kahan import NO_STEPS, next_direction

# A run grows through these numbers of steps, so a short one never touches the memory of a long one.
_CAPACITIES = 128, 1024


class _State(NamedTuple):
    steps: Int[Array, ""]
    basis: Float[Array, "capacity T"]
    v: Vector
    # The columns of `H`, each with the entry below the diagonal.
    columns: Float[Array, "capacity capacity+1"]
    # A left null vector of those columns for each shift (Hyman's recurrence), of unit length.
    null: Inexact[Array, "lams capacity+1"]
    # The first entry of that vector, over its last.
    residual: Lams


def arnoldi(
    times: Callable[[Vector], Vector],
    b: Vector,
    lam: Lams,
    threshold: Lams,
    filter: Filter,
    max_steps: int,
    stride: int,
    squared: bool = False,
) -> tuple[Float[Array, "count lams T"], Bool[Array, " lams"]]:
    """The filter's rows for `N = B`, and whether each `lam` converged.

    `b` has the length 1 or 0, and `B` a norm of at most 1. If `squared`, they are those
    for `N = B**2`, applied to `B b`. The rest is as in `golub_kahan`.
    """
    shift, pole = (
        lax.complex(0 * v, jnp.sqrt(v)) if squared else v for v in (lam, filter.pole(lam))
    )

    def small_powers(s: _State) -> Array:
        def shifted(values: Array) -> Array:
            return _shifted_solve(s.columns, s.steps, pole, values.astype(pole.dtype))

        def solve(t: Array) -> Array:
            return -shifted(t).imag / pole.imag[:, None] if squared else shifted(t)

        first = jnp.zeros_like(lam, shape=(len(lam), len(s.basis))).at[:, 0].set(1)
        return filter.rows(shifted(first).real, solve, lam)

    def step(_: int, s: _State) -> _State:
        progress.report_digits(s.residual, threshold)
        basis, image = with_row(s.basis, s.steps, s.v), times(s.v)
        v, link, weights = next_direction(image, basis, s.steps + 1)
        column = jnp.append(weights, 0)
        last = -matmul(s.null, column.astype(shift.dtype)) - shift * s.null[:, s.steps]
        length = nonzero(jnp.hypot(link, jnp.abs(last))).astype(shift.dtype)
        null = with_row(s.null * link.astype(shift.dtype), s.steps + 1, last, 1) / length[:, None]
        columns = with_row(s.columns, s.steps, with_row(column, s.steps + 1, link))
        residual = jnp.where(link == 0, 0, jnp.abs(null[:, 0] / null[:, s.steps + 1]))
        return _State(s.steps + 1, basis, v, columns, null, residual)

    def run(s: _State, capacity: int, *later: int) -> tuple[Array, Array]:
        extra = -(-capacity // stride) * stride - len(s.basis)
        s = s._replace(
            basis=jnp.pad(s.basis, ((0, extra), (0, 0))),
            columns=jnp.pad(s.columns, (0, extra)),
            null=jnp.pad(s.null, ((0, 0), (0, extra))),
        )
        s = lax.while_loop(
            lambda s: (s.steps < capacity) & any_in_batch(s.residual > threshold),
            lambda s: lax.fori_loop(0, stride, step, s),
            s,
        )

        def finish() -> tuple[Array, Array]:
            return product_after_loop(small_powers(s), s.basis), s.residual <= threshold

        if not later:
            return finish()
        return lax.cond(any_in_batch(s.residual > threshold), lambda: run(s, *later), finish)

    empty, ones = jnp.zeros_like(b, shape=(0, len(b))), jnp.ones_like(shift)
    start = _State(jnp.asarray(NO_STEPS), empty, b, empty[:, :1], ones[:, None], ones.real)
    return run(start, *(steps for steps in _CAPACITIES if 2 * steps < max_steps), max_steps)


def _shifted_solve(columns: Array, steps: Array, lam: Lams, values: Array) -> Array:
    """`(H + lam)^-1` applied to each row of values, in memory linear in the steps.

    Rotations of the columns, from the last, make `H + lam` triangular. Each finished column is used
    at once for back substitution, and the rotations are then undone.
    """
    places = jnp.arange(len(columns), dtype=steps.dtype)

    def column(j: Array) -> Array:
        return (
            columns[j, :-1][None].astype(lam.dtype)
            + lam[:, None] * (places == j).astype(lam.dtype)[None]
        )

    def rotate(done: Array, state: tuple) -> tuple:
        (right, rest, turns), j = state, steps - 1 - done
        left = materialized(jnp.where(j > 0, column(j - 1), 0))
        pivot = nonzero(jnp.hypot(jnp.abs(right[:, j]), jnp.abs(left[:, j]))).astype(lam.dtype)
        cos, sin, z = (entry[:, j] / pivot for entry in (right, left, rest))
        cos_, sin_ = cos[:, None], sin[:, None]
        rest -= z[:, None] * (cos_.conj() * right + sin_.conj() * left)
        return cos_ * left - sin_ * right, rest, with_row(turns, j, jnp.stack([cos, sin, z]))

    def undo(carried: Array, turn: Array) -> tuple[Array, Array]:
        cos, sin, z = turn
        return cos.conj() * z - sin * carried, cos * carried + sin.conj() * z

    # Past the last step, a turn hands on what it carries.
    idle = jnp.zeros_like(lam, shape=(len(columns) + 1, 3, len(lam))).at[:, 0].set(1)
    turns = lax.fori_loop(NO_STEPS, steps, rotate, (column(steps - 1), values, idle))[2]
    return lax.scan(undo, jnp.zeros_like(lam), turns)[1][1:].T
