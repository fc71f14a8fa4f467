"""Ways round what JAX and XLA do slowly or wrongly, each with its reason."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import custom_vmap

from .hardware import on_cpu
from .numerics import matmul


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


def materialized(value: Array) -> Array:
    """The value, held in memory.

    On a CPU, XLA takes hashes and sines for cheap, and redoes them inside each loop that reads the
    result, the Gram matrix's included. A GPU's compiler refuses a barrier round a loop's index.
    """
    return lax.optimization_barrier(value) if on_cpu() else value


def all_finite(values: Array, first_axis: int = 0) -> Array:
    """Whether every entry is finite, along this axis and all later ones."""
    axes = tuple(range(first_axis, values.ndim))
    if not on_cpu() or values.size > 2**16:
        return jnp.isfinite(values).all(axes)
    # For a plain reduction, XLA compiles a loop for each level of a tree. Pairs take one slow loop.
    sides, both = [values > -jnp.inf, values < jnp.inf], partial(jax.tree.map, jnp.logical_and)
    return jnp.logical_and(*lax.reduce(sides, [True, True], both, axes))


def with_row(array: Array, index: Array, row: Array, axis: int = 0) -> Array:
    """With this row, or these rows, from an index that is known to be in range.

    `array.at[index].set` would compile more loops to test that.
    """
    return lax.dynamic_update_index_in_dim(array, row, index, axis, allow_negative_indices=False)


# Under jaxlib 0.10 on a CPU, a long loop fills its thread's queue with tasks for helpers, if no
# other thread is free to take them. The next product with a transposed left side then runs its own
# tasks out of order, and gives wrong numbers. These two keep such loops and products apart.
WITHOUT_HELPER_THREADS = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


def product_after_loop(left: Array, right: Array) -> Array:
    """`left @ right`, with no transposition folded into it."""
    return matmul(materialized(left), right)


def scan_tiles(visit: Callable[[Any, Any], tuple], start: Any, tiles: Any) -> tuple[Any, Any]:
    """`lax.scan` that recomputes each tile for a gradient rather than storing them all."""

    # XLA would fuse the fetch of a tile into the loop over a kernel's entries, which then runs at
    # a third of the speed on a CPU.
    def step(carry: Any, tile: Any) -> tuple[Any, Any]:
        return visit(carry, jax.tree.map(materialized, tile))

    return lax.scan(jax.checkpoint(step, prevent_cse=False), start, tiles)


def rerun_if(flags: Array, compute: Callable[[], Any], otherwise: Any) -> Any:
    """`compute()` if any flag is set, and else a result of the same shape that is at hand."""
    # A gradient would otherwise fill its residuals with zeros, even when it does not run.
    return lax.cond(
        any_in_batch(flags), jax.checkpoint(compute, prevent_cse=False), lambda: otherwise
    )


def on_host(
    function: Callable[[np.ndarray], np.ndarray], value: Array, shape: tuple[int, ...], dtype: Any
) -> Array:
    """A callback. Its thread does not see a driver's float64 setting, so numbers go as bytes."""
    given, dtype = value.dtype, np.dtype(dtype)

    def call(raw: Array) -> np.ndarray:
        result = function(np.array(raw).view(given)[..., 0])
        return np.array(result, dtype, order="C", copy=None)[..., None].view(np.uint8)

    like = jax.ShapeDtypeStruct((*shape, dtype.itemsize), np.uint8)
    raw = lax.bitcast_convert_type(value, np.uint8)
    found = jax.pure_callback(call, like, raw, vmap_method="sequential")
    return lax.bitcast_convert_type(found, dtype)
