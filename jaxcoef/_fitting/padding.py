"""Eager calls of nearly equal sizes share a program.

Compiling takes a second or two for each new shape. So concrete rows are padded on the host to one
of eight lengths in each doubling, and the result is cut back there too.
"""

from typing import Any

import jax
import numpy as np

from .._core import checks

# Beyond this many numbers, copying a result would take a good part of the call's time.
_MOST_NUMBERS = 2**24


def shared_length(length: int) -> int:
    step = 1 << max((length - 1).bit_length() - 4, 0)
    return -(-length // step) * step


def may_pad(numbers: int, *arguments: Any) -> bool:
    """Whether a call with a result of this size is eager, and its arrays are free to move."""
    arrays = (leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array))
    return (
        numbers <= _MOST_NUMBERS
        and not any(isinstance(array, jax.core.Tracer) or array.committed for array in arrays)
        and jax.sharding.get_abstract_mesh().empty
        and jax.config.values["jax_transfer_guard_host_to_device"] in (None, "allow")
        and checks.is_eager()
    )


def padded(array: Any, axis: int = 0, factor: int = 1) -> np.ndarray:
    """With its first entry along the axis repeated, times the factor."""
    array = np.asarray(array)
    more = np.zeros(shared_length(array.shape[axis]) - array.shape[axis], int)
    return np.concatenate([array, factor * array.take(more, axis)], axis)


def cut(array: jax.Array, length: int, axis: int = 0) -> jax.Array:
    """The first entries along the axis. Slicing on the device would compile."""
    if array.shape[axis] == length:
        return array
    return jax.device_put(np.asarray(array)[(slice(None),) * axis + (slice(length),)])
