"""The least `t'Nt - 2 b't + 2 h |t|_1` for each `h`, by an active-set method.

Neighbouring columns of a kernel are nearly equal, which stalls coordinate descent. Here each step
solves the equations on the support exactly, with its signs fixed, and drops the coefficients that
would change sign. Columns that break the optimality condition then join, until none does.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import cho_factor, cho_solve
from jaxtyping import Array, Float, Int

from .._core.numerics import matmul, nonzero
from .._kernels.operator import Vector
from .derivative import Lams

# The support lives in this many slots, and moves to three times as many when they are full.
_SLOTS = 48
_MOST_ROUNDS = 4000
# Beside the longest step that changes no sign, these are tried, each cut off at 0.
_STEPS = np.array([0, 1, 0.5, 0.25, 0.1, 0.03])


class _Support(NamedTuple):
    columns: Int[Array, " slots"]
    # 0 in a free slot.
    signs: Float[Array, " slots"]
    t: Float[Array, " slots"]


class _State(NamedTuple):
    support: _Support
    # Which slots were filled last.
    joined: Array
    done: Array
    rounds: Array
    # For each `h` that is done: `t`, and its derivative in `h`.
    path: Float[Array, "lams 2 m"]


def lasso_path(normal: Array, b: Vector, h: Lams) -> tuple[Array, Array]:
    """The solutions and their slopes. Each starts from that at the next larger `h`."""
    order, zero, none = jnp.argsort(-h), jnp.zeros((), int), b[:0]
    support = _Support(none.astype(int), none, none)
    state = _State(support, none > 0, zero, zero, jnp.zeros_like(b, shape=(len(h), 2, len(b))))
    while (slots := len(state.joined)) < len(b):
        wider = max(3 * slots, _SLOTS)
        pad = partial(jnp.pad, pad_width=(0, (wider if 1.5 * wider < len(b) else len(b)) - slots))
        state = state._replace(support=_Support(*map(pad, state.support)), joined=pad(state.joined))
        state = lax.while_loop(
            lambda s: (
                (s.done < len(h)) & ((s.support.signs == 0).any() | (len(s.joined) == len(b)))
            ),
            partial(_round, normal, b, h[order]),
            state,
        )
    path = state.path[jnp.argsort(order)]
    return path[:, 0], path[:, 1]


def _round(normal: Array, b: Vector, h: Lams, s: _State) -> _State:
    rows = normal[s.support.columns]
    small = rows[:, s.support.columns]
    support = _settled(small, b[s.support.columns] - h[s.done] * s.support.signs, s.support)
    columns, signs, t = support
    gradient, taken = b - matmul(t, rows), jnp.zeros_like(b).at[columns].add(jnp.abs(signs))
    rounding = jnp.finfo(b.dtype).eps * (jnp.abs(b).max() + matmul(jnp.abs(t), jnp.diag(small)))
    excess = jnp.where(taken > 0, -1, jnp.abs(gradient) - h[s.done] - 2 * rounding)
    # If every newcomer left at once, they broke the condition only by rounding.
    is_stuck = s.joined.any() & ~(s.joined & (signs != 0)).any()
    is_stuck &= ((signs != 0) == (s.support.signs != 0) & ~s.joined).all()

    def finish() -> _State:
        def refine(_: int, slope: Vector) -> Vector:
            return slope + _solve(small, signs, -signs - matmul(small, slope))

        slope = lax.fori_loop(0, 2, refine, jnp.zeros_like(t))
        found = jnp.zeros_like(s.path[0]).at[:, columns].add(jnp.stack([t, slope]))
        return _State(
            support, s.joined & False, s.done + 1, 0 * s.rounds, s.path.at[s.done].set(found)
        )

    def go_on() -> _State:
        wider = _joined(support, excess, gradient)
        return _State(wider, wider.signs != signs, s.done, s.rounds + 1, s.path)

    return lax.cond((excess > 0).any() & ~is_stuck & (s.rounds < _MOST_ROUNDS), go_on, finish)


def _joined(support: _Support, excess: Vector, gradient: Vector) -> _Support:
    """With the worst column of each of a few groups. The very worst few would all be neighbours."""
    slots = len(support.t)
    groups = max(slots // 12, 1)
    table = jnp.pad(excess, (0, -len(excess) % groups)).reshape(-1, groups)
    worst = table.argmax(0) * groups + jnp.arange(groups)
    is_wanted = table.max(0) > 0
    free = jnp.flatnonzero(support.signs == 0, size=groups, fill_value=slots)
    places = jnp.where(is_wanted, free[jnp.cumsum(is_wanted) - 1], slots)
    return support._replace(
        columns=support.columns.at[places].set(worst, mode="drop"),
        signs=support.signs.at[places].set(jnp.sign(gradient[worst]), mode="drop"),
    )


def _settled(small: Array, right: Vector, support: _Support) -> _Support:
    """The minimum over this support with these signs, or over what is left of it."""

    def step(state: tuple[_Support, Array]) -> tuple[_Support, Array]:
        (columns, signs, t), _ = state
        downhill = right - matmul(small, t)
        direction = _solve(small, signs, downhill)
        to_zero = jnp.where(signs * direction < 0, -t / nonzero(direction), jnp.inf)
        lengths = jnp.clip(_STEPS.astype(t.dtype), to_zero.min(), 1)[:, None]
        ends = lengths >= to_zero[None]
        moves = jnp.where(ends, -t[None], lengths * direction[None])
        gains = (moves * (2 * downhill[None] - matmul(moves, _damped(small, signs)))).sum(1)
        best = gains.argmax()
        return _Support(columns, signs * ~ends[best], t + moves[best]), ends[best].any()

    return lax.while_loop(lambda state: state[1], step, (support, jnp.array(True)))[0]


def _damped(small: Array, signs: Vector) -> Array:
    """Along nearly equal columns, a step is then long and finite, and one of them drops out."""
    used = signs != 0
    damping = 8 * jnp.finfo(small.dtype).eps * jnp.sqrt(used.sum().astype(small.dtype))
    diagonal = jnp.where(used, damping * jnp.diag(small), 1)
    return jnp.where(used[:, None] & used[None], small, 0) + jnp.diag(diagonal)


def _solve(small: Array, signs: Vector, values: Vector) -> Vector:
    return cho_solve(cho_factor(_damped(small, signs), lower=True), values * (signs != 0))
