"""One Golub-Kahan run that solves `(A'A + lam) t = g` for every `lam`.

The run builds orthonormal rows `V` and a bidiagonal `B`, with `V A'A V' = B'B`. Givens rotations
give the bidiagonal `R` with `R'R = B'B + lam`, one row a step, without forming `B'B`, whose
rounding would swamp a small `lam`. Then `t = V' R^-1 R^-T e1 |g|`.

Only `V` is reorthogonalized. That keeps `B` exact for a matrix within rounding of `A`, and
it lets one pass over `A` give both products of a step.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._core import progress
from .._core.filters import Filter
from .._core.hardware import on_cpu, power_of_two
from .._core.numerics import matmul, nonzero
from .._core.workarounds import any_in_batch, product_after_loop, with_row
from .._kernels.operator import Vector
from .derivative import Lams

ThereAndBack = Callable[[Vector, Vector], tuple[Vector, Vector]]

# Most runs end within this many steps, and so never touch the memory for the rest.
USUAL_STEPS = 128
# Unsigned, an index need not be tested for counting from the end.
NO_STEPS = np.uint32(0)


class _State(NamedTuple):
    steps: Int[Array, ""]
    basis: Float[Array, "capacity T"]
    # The next right vector, and the last left vector times the next diagonal entry of `B`.
    v: Vector
    scaled_u: Vector
    # By row of `R`: the diagonal, the superdiagonal, and `R^-T e1`.
    triangle: Float[Array, "capacity 3 lams"]
    # The square of the diagonal entry that the next rotation starts from.
    pending: Lams
    # The residual of the normal equations, over `|g|`.
    residual: Lams


def golub_kahan(
    there_and_back: ThereAndBack,
    g: Vector,
    u: Vector,
    lam: Lams,
    threshold: Lams,
    filter: Filter,
    max_steps: int,
    stride: int,
) -> tuple[Float[Array, "count lams T"], Bool[Array, " lams"]]:
    """The filter's rows for `N = A'A` and `b = g`, and whether each `lam` converged.

    Args:
        there_and_back: the products with `A`, whose norm must be at most 1.
        g: the right-hand side, with entries of moderate size.
        u: the unit vector with `g = A' u`, or 0 if none is known. Starting from it solves a
            least-squares problem rather than its normal equations.
        lam: the shifts.
        threshold: the relative residual at which each `lam` stops.
        filter: what to apply.
        max_steps: the most steps.
        stride: the steps between tests for convergence.
    """
    length, shifts = jnp.linalg.norm(g), filter.shifts(lam)
    diagonal = jnp.where(u.any(), length, 0)
    state = _State(
        steps=jnp.asarray(NO_STEPS),
        basis=jnp.zeros_like(g, shape=(0, len(g))),
        v=g / nonzero(length),
        scaled_u=diagonal * u,
        triangle=jnp.zeros_like(lam, shape=(0, 3, len(shifts))),
        pending=jnp.zeros_like(shifts) + diagonal**2,
        residual=jnp.ones_like(shifts),
    )

    def is_open(state: _State) -> Bool[Array, " lams"]:
        return jnp.abs(state.residual[-len(lam) :]) > threshold

    def advance(state: _State) -> _State:
        progress.report_digits(state.residual[-len(lam) :], threshold)
        return lax.fori_loop(0, stride, lambda _, s: _step(there_and_back, shifts, s), state)

    def run(state: _State, capacity: int, *later: int) -> tuple[Array, Array]:
        state = lax.while_loop(
            lambda s: (s.steps < capacity) & any_in_batch(is_open(s)),
            advance,
            _grow(state, -(-capacity // stride) * stride),
        )

        def finish() -> tuple[Array, Array]:
            solutions = product_after_loop(_projected_rows(state, lam, filter), state.basis)
            return length * solutions, ~is_open(state)

        if not later:
            return finish()
        return lax.cond(any_in_batch(is_open(state)), lambda: run(state, *later), finish)

    return (
        run(state, USUAL_STEPS, max_steps) if max_steps > 2 * USUAL_STEPS else run(state, max_steps)
    )


def _grow(state: _State, capacity: int) -> _State:
    extra = capacity - len(state.basis)
    return state._replace(
        basis=jnp.pad(state.basis, ((0, extra), (0, 0))),
        triangle=jnp.pad(state.triangle, ((0, extra), (0, 0), (0, 0))),
    )


def _step(there_and_back: ThereAndBack, lam: Lams, state: _State) -> _State:
    basis = with_row(state.basis, state.steps, state.v)
    p, back = there_and_back(state.v, -state.scaled_u)
    b, over_b = _length(p)
    v, a, _ = next_direction(back * over_b - b * state.v, basis, state.steps + 1)

    damped = state.pending + lam
    diagonal = jnp.sqrt(damped + b**2)
    upper, forward = a * b / diagonal, state.residual / diagonal
    row = jnp.stack([diagonal, upper, forward])
    return _State(
        steps=state.steps + 1,
        basis=basis,
        v=v,
        scaled_u=p * (a * over_b),
        triangle=with_row(state.triangle, state.steps, row),
        pending=a**2 * damped / diagonal**2,
        residual=-upper * forward,
    )


def next_direction(vector: Vector, basis: Array, used: Array) -> tuple[Array, ...]:
    """The unit vector and the length of the part that is orthogonal to the rows of `basis`, and
    the weights of those rows in the rest."""
    # Chunks skip the rows that are still zero, and a CPU's stay in cache. A GPU waits for its host
    # to count them, which pays only in a long run.
    in_cache = min(32 if len(basis) <= 256 else 128, max(power_of_two(2**17 / len(vector)), 8))
    rows = min(len(basis), in_cache if on_cpu() else 256)
    chunks = 1 if rows == len(basis) else (used + rows - 1) // rows

    def remove(index: Array, state: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
        (vector, weights), start = state, index % chunks * rows
        chunk = lax.dynamic_slice_in_dim(basis, start, rows)
        found = matmul(chunk, vector)
        total = found + lax.dynamic_slice_in_dim(weights, start, rows)
        return vector - matmul(found, chunk), lax.dynamic_update_slice_in_dim(
            weights, total, start, 0
        )

    # One pass is not enough once the new direction is nearly spent.
    first, weights = 0 * used if rows < len(basis) else 0, jnp.zeros_like(vector, shape=len(basis))
    vector, weights = lax.fori_loop(first, 2 * chunks, remove, (vector, weights))
    length, inverse = _length(vector)
    return vector * inverse, length, weights


def substitute(factors: Array, steps: Array, values: Array, reverse: bool = False) -> Array:
    """Solve the first `steps` rows of a bidiagonal system.

    `factors[i]` starts with the pivots of row `i`, and the entries that join it to row `i + 1`.
    """
    # In a loop of unknown length, a GPU would wait for its host at each row.
    zero, count = jnp.zeros_like(values), steps if on_cpu() else np.uint32(len(values))

    def row(done: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        (solution, last), i = state, count - 1 - done if reverse else done
        new = (values[i] - factors[i if reverse else i - 1][1] * last) / factors[i][0]
        new = jnp.where(i < steps, new, 0)
        return with_row(solution, i, new), new

    return lax.fori_loop(NO_STEPS, count, row, (zero, zero[0]))[0]


def _length(vector: Vector) -> tuple[Array, Array]:
    """A length and its inverse. At rounding level both are 0: the Krylov space is complete."""
    length = jnp.sqrt(matmul(vector, vector))
    spent = length <= jnp.finfo(vector.dtype).eps
    return jnp.where(spent, 0, length), jnp.where(spent, 0, 1 / nonzero(length))


def _projected_rows(s: _State, lam: Lams, filter: Filter) -> Float[Array, "count lams capacity"]:
    triangle = s.triangle[..., : len(lam)]
    sweep = partial(substitute, triangle, s.steps)
    return filter.rows(sweep(triangle[:, 2], True).T, lambda t: sweep(sweep(t.T), True).T, lam)
