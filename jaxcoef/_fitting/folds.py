"""The splits of cross-validation. Each row's place follows from its index, so they stream."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array

from .._sampling.rows import threefry, words_of


class Part(NamedTuple):
    """Some rows of a sample: the index of each, their mean distance apart, and how many."""

    places: Partial
    stride: float
    size: Any


class Folds(NamedTuple):
    """Each run of `count` rows gives one row to each fold, starting from a random fold."""

    count: int  # type: ignore[assignment]

    def kept(self, fold: Any, size: Any) -> Part:
        """All folds keep equally many rows, so that they share one program."""
        kept = size + -size // self.count
        return Part(Partial(_kept, self.count, fold), self.count / (self.count - 1), kept)

    def held(self, fold: Any, size: Any) -> Part:
        places = Partial(_held, self.count, fold)
        runs = size // self.count
        return Part(places, self.count, runs + (places(jnp.asarray(runs)) < size))


class Latest(NamedTuple):
    """One split, which holds out the latest rows."""

    share: float
    count: int = 1  # type: ignore[assignment]

    def kept(self, fold: Any, size: Any) -> Part:
        held = (size * self.share + 0.5) // 1
        held = int(held) if isinstance(size, int) else held.astype(int)
        return Part(Partial(jnp.add, 0), 1, size - held - (held == 0))

    def held(self, fold: Any, size: Any) -> Part:
        first = self.kept(fold, size).size
        return Part(Partial(jnp.add, first), 1, size - first)


def _held(count: Any, fold: Any, runs: Array) -> Array:
    turn = threefry((jnp.uint32(0), jnp.uint32(0)), words_of(runs))[0] >> 8
    return runs * count + (fold + turn.astype(runs.dtype)) % count


def _kept(count: Any, fold: Any, indices: Array) -> Array:
    runs = indices // (count - 1)
    return indices + runs + (indices + runs >= _held(count, fold, runs))
