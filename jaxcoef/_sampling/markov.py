"""The laws of a Markov chain that satisfies Doeblin's condition."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._core.checks import UNIT, Domain, Number, is_traced, parameter, require
from .._core.function import replaced
from .._core.numerics import matmul, nonzero
from .._core.tangents import discrete
from .._kernels.algebra import Point
from .bridges import LEVELS, Bridge
from .laws import Bounds, CubeImage, Marginal, Uniform
from .rows import Row, inside_unit


class Markov(Marginal):
    """`initial @ transition**t`, for a chain whose states are slabs of the space.

    With `n` states, state `i` is the `i`-th of `n` equally likely slabs of `base` along the first
    axis, and a point is drawn from `base` within its slab. The limit is the chain's stationary law.

    Args:
        transition: an `(n, n)` matrix whose rows sum to 1. Some power of it must have a positive
            column, which is Doeblin's condition.
        initial: the probabilities of the states at `t = 0`.
        base: `Uniform()` by default; or `Beta`, `TruncatedNormal` or `Transformed`.
        trajectory: whether all rows follow one run of the chain, and so depend on each other. By
            default each comes from a run of its own. A row has the same law either way.
    """

    transition: Number
    initial: Number
    base: CubeImage
    # None and not False, which would make it another study than that of an earlier checkpoint.
    trajectory: bool | None = eqx.field(static=True)

    def __init__(
        self,
        transition: Number,
        initial: Number,
        base: CubeImage | None = None,
        *,
        trajectory: bool = False,
    ) -> None:
        self.trajectory = bool(trajectory) or None
        self.transition = parameter("transition", transition, UNIT, max_ndim=2)
        self.initial = parameter("initial", initial, UNIT, max_ndim=1)
        self.base = Uniform() if base is None else base
        if not isinstance(self.base, CubeImage):
            raise TypeError(f"base must be Uniform, Beta, TruncatedNormal or Transformed: {base!r}")
        self.dim = self.base.dim
        shapes = jnp.shape(self.transition), jnp.shape(self.initial)
        if not shapes[1] or shapes[0] != 2 * shapes[1]:
            raise ValueError(
                f"transition and initial must have shapes (n, n) and (n,), got {shapes}"
            )
        one = Domain("1", lambda v: abs(v - 1) < 1e-6)
        require("the sum of each row of transition", self.transition.sum(1), one)
        require("the sum of initial", self.initial.sum(), one)
        if not is_traced(self.transition):
            reach = np.asarray(self.transition) > 0
            for _ in range(2 * len(reach).bit_length()):
                reach = reach @ reach
            if not reach.all(0).any():
                raise ValueError(
                    "transition breaks Doeblin's condition: it is periodic or reducible"
                )

    def probabilities(self, bits: Array) -> Float[Array, " states"]:
        """The law of the state at the `t` for which `t - 1` has these bits, lowest first."""
        transition, initial = self._discrete()

        def by_bit(state: tuple[Array, Array], is_set: Array) -> tuple[tuple[Array, Array], None]:
            law, power = state
            # Without this, rounding in the row sums would double at each squaring.
            power = power / power.sum(1, keepdims=True)
            return (jnp.where(is_set, matmul(law, power), law), matmul(power, power)), None

        (law, _), _ = lax.scan(by_bit, (matmul(initial, transition), transition), bits)
        return law / law.sum()

    def _discrete(self) -> tuple[Array, Array]:
        transition = discrete("a Markov chain's transition", jnp.asarray(self.transition))
        return transition, discrete("a Markov chain's initial law", jnp.asarray(self.initial))

    @property
    def is_dependent(self) -> bool:
        return bool(self.trajectory)

    def bridge(self, dtype: np.dtype) -> Bridge:
        return _Chain(*self._discrete())

    def given(self, state: Array) -> Marginal:
        return Slabs(
            self.dim, self.base, jax.nn.one_hot(state, len(self.initial), dtype=self.initial.dtype)
        )

    def independent(self) -> Marginal:
        return replaced(self, trajectory=None)

    def draw(self, row: Row) -> Point:
        high, low = row.counter
        shifts = jnp.arange(32, dtype=jnp.uint32)
        bits = jnp.append(low >> shifts, high >> shifts)[:LEVELS] & 1 == 1
        return Slabs(self.dim, self.base, self.probabilities(bits)).draw(row)

    def settled(self) -> Slabs:
        return Slabs(self.dim, self.base, self.probabilities(jnp.ones(LEVELS, bool)))

    def bounds(self) -> Bounds | None:
        return self.base.bounds()


class _Chain(Bridge):
    """A step is a power of the transition matrix."""

    def __init__(self, transition: Array, initial: Array) -> None:
        def square(power: Array, _: None) -> tuple[Array, Array]:
            power = power / power.sum(1, keepdims=True)
            return matmul(power, power), power

        self.steps = lax.scan(square, transition, length=LEVELS + 1)[1]
        self._law = matmul(initial, transition)

    def noise(self, row: Row) -> Array:
        return row.child(2**30).uniform()

    def first(self, noise: Array) -> Array:
        return _pick(self._law, noise)

    def after(self, step: Any, state: Array, noise: Array) -> Array:
        return _pick(step[state], noise)

    def between(self, step: Any, before: Array, later: Array, noise: Array) -> Array:
        return _pick(step[before] * step.T[later], noise)


def _pick(weights: Array, uniform: Array) -> Array:
    """A state of no weight is never picked, whatever the rounding."""
    sums = jnp.cumsum(weights)
    passed = (sums - weights <= uniform * sums[-1]) & (weights > 0)
    return jnp.where(passed, jnp.arange(len(weights), dtype=jnp.int32), 0).max()


class Slabs(CubeImage):
    """`base`, with its equally likely slabs reweighted."""

    base: CubeImage
    probabilities: Float[Array, " states"]

    def transform(self, unit: Point) -> Point:
        before = jnp.cumsum(self.probabilities) - self.probabilities
        passed = jnp.clip(unit[0] - before, 0, self.probabilities)
        filled = jnp.where(
            self.probabilities > 0, passed / nonzero(self.probabilities), unit[0] > before
        )
        return self.base.transform(unit.at[0].set(inside_unit(filled.mean())))

    def bounds(self) -> Bounds | None:
        return self.base.bounds()
