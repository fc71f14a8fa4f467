"""Helpers that keep `vmap` and derivatives cheap, safe and honest."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from .hardware import on_cpu


@custom_vmap
def any_in_batch(flags: Array) -> Array:
    """Whether any flag is set, across every enclosing `vmap` too.

    Given a batched predicate, `while_loop` copies its whole carry at each step and `cond` runs
    both branches. This predicate is never batched, so work that does not depend on the mapped
    argument is still done once.
    """
    return flags.any()


@any_in_batch.def_vmap
def _any_in_batch_vmap(size: int, batched: Any, flags: Array) -> tuple[Array, bool]:
    return any_in_batch(flags), False


def one_at_a_time_on_cpu(factorize: Callable[[Array], Any], matrix: Array) -> Any:
    """Factorize a matrix without ever making a batched LAPACK call.

    Those can deadlock in jaxlib 0.10 (https://github.com/jax-ml/jax/issues/36927).
    """
    looped = custom_vmap(lambda matrix: factorize(matrix))

    @looped.def_vmap
    def _(size: int, batched: list[bool], matrix: Array) -> tuple[Any, Any]:
        factors = lax.map(looped, matrix) if batched[0] else factorize(matrix)
        return factors, jax.tree.map(lambda _: batched[0], factors)

    return lax.platform_dependent(matrix, cpu=looped, default=factorize)


def once(compute: Callable[[], Array], shape: tuple[int, ...], dtype: Any) -> Array:
    """`compute()`, held in memory.

    On a CPU, XLA takes hashes and sines for cheap, and redoes them inside each loop that reads the
    result, the Gram matrix's included. It cannot fuse across an opaque condition.
    """
    if not on_cpu():
        return compute()
    return lax.cond(lax.optimization_barrier(True), compute, lambda: jnp.zeros(shape, dtype))


def map_lanes(function: Callable[..., Any], *arrays: Array) -> Any:
    """`vmap`, except over one item, where batched products and conditions would only be slower."""
    if len(arrays[0]) == 1:
        return jax.tree.map(lambda leaf: leaf[None], function(*(array[0] for array in arrays)))
    return jax.vmap(function)(*arrays)


def perturbed_leaves(tangents: Any) -> Any:
    return jax.tree.map(lambda tangent: not isinstance(tangent, SymbolicZero), tangents)


def is_perturbed(tangents: Any) -> bool:
    return any(jax.tree.leaves(perturbed_leaves(tangents)))


def sparse_jvp(function: Callable[..., Any], primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    """`jax.jvp` for a `custom_jvp` rule: leaves with a symbolic zero stay constants."""
    moving = perturbed_leaves(tangents)
    varied, fixed = eqx.partition(primals, moving)
    return jax.jvp(
        lambda varied: function(*eqx.combine(varied, fixed)),
        (varied,),
        (eqx.filter(tangents, moving),),
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def shielded(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function that has a `scan`, from a derivative rule.

    Before jax 0.12, reverse mode strips the custom rules from any `scan` that it passes over. A
    second derivative gets them back here, by tracing the function again.
    """
    return function(*arguments)


shielded.defjvp(sparse_jvp, symbolic_zeros=True)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def discrete(name: str, value: Array) -> Array:
    """Mark a value that decides a discrete choice, whose derivative sample paths cannot give."""
    return value


@partial(discrete.defjvp, symbolic_zeros=True)
def _discrete_jvp(name: str, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    if is_perturbed(tangents):
        raise TypeError(f"there is no derivative in {name}: it acts through a discrete choice")
    return primals[0], tangents[0]


def split_rows(array: Array, rows: int, mode: str = "edge") -> Array:
    """Stack equal tiles of at most `rows` rows, padding the last."""
    tiles = -(-len(array) // max(rows, 1))
    padding = [(0, -len(array) % tiles)] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, padding, mode=mode).reshape(tiles, -1, *array.shape[1:])


def scan_tiles(visit: Callable[[Any, Any], tuple], start: Any, tiles: Any) -> tuple[Any, Any]:
    """`lax.scan` that recomputes each tile for a gradient rather than storing them all."""

    # Each tile is fetched a step early. Otherwise XLA fuses the fetch into the loop over a
    # kernel's entries, which then runs at a third of the speed on a CPU.
    def step(state: tuple, upcoming: Any) -> tuple[tuple, Any]:
        carry, output = jax.checkpoint(visit, prevent_cse=False)(*state)
        return (carry, upcoming), output

    first = jax.tree.map(lambda leaf: leaf[0], tiles)
    rest = jax.tree.map(lambda leaf: jnp.roll(leaf, -1, 0), tiles)
    (carry, _), outputs = lax.scan(step, (start, first), rest)
    return carry, outputs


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
    starts = jnp.minimum(jnp.arange(count) * height, total - height)
    # Under `jit` it is traced once, for its shapes and for the loop.
    function = jax.jit(function)

    def tile_at(start: Array) -> Any:
        return jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, height), inputs)

    def fill(outputs: Any, start_and_tile: tuple) -> tuple[Any, None]:
        start, tile = start_and_tile
        write = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(write, outputs, function(tile)), None

    empty = jax.tree.map(
        lambda leaf: jnp.zeros_like(leaf, shape=(total, *leaf.shape[1:])),
        jax.eval_shape(function, tile_at(starts[0])),
    )
    return scan_tiles(fill, empty, (starts, jax.vmap(tile_at)(starts)))[0]
