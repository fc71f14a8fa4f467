"""The randomness of one row of a sample.

Every random number is the Threefry hash of its stream and its row index. So a row does not depend
on how many others are drawn, or in which blocks, and a float32 draw is the float64 one rounded.
Changing this file changes what a key means, and so every saved study.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtri
from jaxtyping import Array, Float, UInt32

from .._core.numerics import sin_pi
from .._core.workarounds import materialized

Words = tuple[UInt32[Array, ""], UInt32[Array, ""]]

# Keeps a sample's streams apart from the keys of replicates, which are `fold_in(key, i)`.
_SALT = np.uint32(0xC0EFC0EF)


class Row(NamedTuple):
    """Use a row for one draw only; `child` makes more."""

    stream: Array
    counter: Words
    # The row's number, from 1. Draws take its dtype.
    t: Float[Array, ""]
    # What `uniforms` gives, if the rows depend on each other through that.
    unit: Float[Array, " d"] | None = None

    @classmethod
    def of(cls, key: Array, index: Array, dtype: np.dtype) -> Row:
        stream = _as_key(jnp.resize(jax.random.key_data(key), (2,)))
        return cls(stream, words_of(index), (index + 1).astype(dtype)).child(_SALT)

    def child(self, number: Any) -> Row:
        return self._replace(stream=fold_in(self.stream, number))

    def key(self) -> Array:
        return _as_key(jnp.stack(self._bits()))

    def _bits(self) -> Words:
        # `fold_in` hashes with a high word of 0, which the inverted one never is.
        first, second = jax.random.key_data(self.stream)
        return threefry((first, second), (~self.counter[0], self.counter[1]))

    def uniform(self) -> Float[Array, ""]:
        """Strictly between 0 and 1. Either dtype resolves 2**-64 near 0, so take tails there."""
        return self._fraction(self._bits())

    def _fraction(self, words: Words) -> Float[Array, ""]:
        high, low = (word.astype(self.t.dtype) for word in words)
        return materialized(inside_unit((high + low * 2.0**-32) * 2.0**-32))

    def uniforms(self, count: int) -> Float[Array, " count"]:
        if self.unit is not None:
            return self.unit
        if count == 1:
            return self.child(0).uniform()[None]
        return jax.vmap(lambda i: self.child(i).uniform())(jnp.arange(count))

    def polar(self) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """An exponential draw and the sine of a uniform angle, for Box-Muller and its kin."""
        return -jnp.log(self.child(0).uniform()), sin_pi(self.child(1).uniform() - 0.5)

    def normal(self) -> Float[Array, ""]:
        exponential, sine = self.polar()
        return jnp.sqrt(2 * exponential) * sine

    def normal_quantile(self) -> Float[Array, ""]:
        """The normal draw whose probability is `uniform()`. Both tails keep their digits."""
        high, low = self._bits()
        is_upper = high >> 31 == 1
        tail = self._fraction((jnp.where(is_upper, ~high, high), jnp.where(is_upper, ~low, low)))
        return jnp.where(is_upper, -1, 1) * ndtri(tail)


def fold_in(key: Array, number: Any) -> Array:
    """What `jax.random.fold_in` gives. On a CPU, that compiles a dozen loops."""
    if jax.random.key_impl(key) != "threefry2x32":
        return jax.random.fold_in(key, number)
    # With nothing fused into them, all calls share one compiled loop.
    words, number = map(materialized, (jax.random.key_data(key), jnp.asarray(number, jnp.uint32)))
    return _as_key(materialized(jnp.stack(threefry((words[0], words[1]), (np.uint32(0), number)))))


def words_of(index: Array) -> Words:
    low = index.astype(jnp.uint32)
    return (index >> 32).astype(jnp.uint32) if index.itemsize == 8 else jnp.zeros_like(low), low


def _as_key(words: UInt32[Array, "2"]) -> Array:
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def inside_unit(unit: Array | np.ndarray) -> Array:
    return jnp.clip(unit, 2.0**-65, 1 - jnp.finfo(unit.dtype).epsneg)


@jax.jit
def threefry(key: Words, counter: Words) -> Words:
    """Threefry-2x32, written out. On a CPU, JAX's own is a loop that XLA cannot fuse."""
    keys = *key, key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for block in range(1, 6):
        for turn in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            a = a + b
            b = a ^ (b << turn | b >> (32 - turn))
        a, b = a + keys[block % 3], b + keys[(block + 1) % 3] + block
    return a, b
