"""Mapping a function over lanes, and over tiles of rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .workarounds import scan_tiles, with_row


def map_lanes(function: Callable[..., Any], *arrays: Array) -> Any:
    """`vmap`, except over one item, where batched products and conditions would only be slower."""
    if len(arrays[0]) == 1:
        return jax.tree.map(lambda leaf: leaf[None], function(*(array[0] for array in arrays)))
    return jax.vmap(function)(*arrays)


def split_rows(array: Array, rows: int, mode: str = "edge") -> Array:
    """Stack equal tiles of at most `rows` rows, padding the last."""
    tiles = -(-len(array) // max(rows, 1))
    padding = [(0, -len(array) % tiles)] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, padding, mode=mode).reshape(tiles, -1, *array.shape[1:])


def map_rows(function: Callable[[Any], Any], inputs: Any, rows: int) -> Any:
    """Apply a row-wise function to tiles, so that one tile's temporaries are alive at a time.

    The count of rows may be symbolic, as under `jax.export`.
    """
    total = jax.tree.leaves(inputs)[0].shape[0]
    is_symbolic = jax.export.is_symbolic_dim(total)
    if not is_symbolic and total <= rows:
        return function(inputs)
    count = (total + rows - 1) // rows
    height = jax.core.min_dim(total, rows) if is_symbolic else -(-total // count)
    # The last tile overlaps the one before it. Cutting off a padded one would copy the result.
    xp: Any = jnp if is_symbolic else np
    starts = xp.minimum(xp.arange(count) * height, total - height)
    # Under `jit` it is traced once, for its shapes and for the loop.
    function = jax.jit(function)

    def tile_at(start: Array) -> Any:
        read = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=height)
        return jax.tree.map(partial(read, allow_negative_indices=False), inputs)

    def fill(outputs: Any, start_and_tile: tuple) -> tuple[Any, None]:
        start, tile = start_and_tile
        filled = jax.tree.map(lambda old, new: with_row(old, start, new), outputs, function(tile))
        return filled, None

    empty = jax.tree.map(
        lambda leaf: jnp.zeros_like(leaf, shape=(total, *leaf.shape[1:])),
        jax.eval_shape(function, tile_at(starts[0])),
    )
    return scan_tiles(fill, empty, (starts, jax.vmap(tile_at)(starts)))[0]
