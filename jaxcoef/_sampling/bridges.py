"""Markov processes whose state at any row is drawn without the rows before it.

The states at rows 0 and `2**44` come first. Each other row is the midpoint of just one interval
that halving gives, and is drawn given that interval's ends, with its own random numbers. The law
is that of the process run forwards. A lone row costs 44 such steps, and a run of rows one each.
"""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from .._core.workarounds import materialized
from .rows import Row, Words, words_of

LEVELS = 44
# Runs of rows are filled in between rows that are `2**_FILLED` apart.
_FILLED = 8


class Bridge(abc.ABC):
    """A process. Its methods take one row's states, and the `step` of one level."""

    # For each level from 0 to `LEVELS`, what describes `2**level` steps of the process.
    steps: Any

    @abc.abstractmethod
    def noise(self, row: Row) -> Array:
        """The random numbers of a row."""

    @abc.abstractmethod
    def first(self, noise: Array) -> Array: ...

    @abc.abstractmethod
    def after(self, step: Any, state: Array, noise: Array) -> Array: ...

    @abc.abstractmethod
    def between(self, step: Any, before: Array, later: Array, noise: Array) -> Array:
        """The state one such step from each of two others."""


def states(bridge: Bridge, row: Row, indices: Int[Array, " n"], span: int | None) -> Array:
    """The states at these rows of a stream. With a `span`, all lie that close to the first."""
    width = 2**_FILLED
    if span is None or span + 2 * width > LEVELS * len(indices):
        return _one_by_one(bridge, row, words_of(indices), 0)
    start, chunks = indices[0] // width * width, (span - 2) // width + 2
    known = _one_by_one(bridge, row, words_of(start + width * jnp.arange(chunks + 1)), _FILLED)
    noise = _noise(bridge, row, words_of(start + jnp.arange(chunks * width)))
    between = jax.vmap(bridge.between, (None, 0, 0, 0))
    for level in reversed(range(_FILLED)):
        middles = between(_at(bridge, level), known[:-1], known[1:], noise[2**level :: 2 << level])
        known = _interleaved(known, middles)
    return jnp.take(known, indices - start, 0, mode="clip")


def _interleaved(ends: Array, middles: Array) -> Array:
    pairs = jnp.stack([ends[:-1], middles], 1).reshape(-1, *ends.shape[1:])
    # Fused, each level would compute all those above it again.
    return materialized(jnp.concatenate([pairs, ends[-1:]]))


def _one_by_one(bridge: Bridge, row: Row, counters: Words, lowest: int) -> Array:
    """By halving down to this level, for rows that are multiples of `2**lowest`."""
    levels = np.arange(lowest, LEVELS, dtype=np.int64)[:, None]
    bits, above, outer = map(
        _words, (1 << levels, 2**LEVELS - (2 << levels), np.array([0, 2**LEVELS]))
    )
    high, low = (jnp.append(outer[i], counters[i][None] & above[i] | bits[i]) for i in (0, 1))
    noise = _noise(bridge, row, (high, low))
    is_later = (counters[0][None] & bits[0] | counters[1][None] & bits[1]) != 0

    def halve(ends: tuple, level: tuple) -> tuple[tuple, None]:
        def one_row(before: Array, later: Array, noise: Array, is_later: Array) -> tuple:
            middle = bridge.between(level[0], before, later, noise)
            return jnp.where(is_later, middle, before), jnp.where(is_later, later, middle)

        return jax.vmap(one_row)(*ends, *level[1:]), None

    first = bridge.first(noise[0])
    last = bridge.after(_at(bridge, LEVELS), first, noise[1])
    ends = tuple(jnp.broadcast_to(end, (len(counters[0]), *end.shape)) for end in (first, last))
    noise = noise[2:].reshape(*is_later.shape, *noise.shape[1:])
    return lax.scan(
        halve, ends, (_at(bridge, slice(lowest, LEVELS)), noise, is_later), reverse=True
    )[0][0]


def _noise(bridge: Bridge, row: Row, counters: Words) -> Array:
    draw = jax.vmap(lambda counter: bridge.noise(row._replace(counter=counter)))
    return materialized(draw(counters))


def _at(bridge: Bridge, level: int | slice) -> Any:
    return jax.tree.map(lambda leaf: leaf[level], bridge.steps)


def _words(numbers: np.ndarray) -> tuple[Any, Any]:
    return (numbers >> 32).astype(np.uint32), numbers.astype(np.uint32)
