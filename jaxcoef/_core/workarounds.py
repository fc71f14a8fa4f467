"""Ways round what JAX and XLA do slowly or wrongly, each with its reason."""

from collections.abc import Callable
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


def materialized(compute: Callable[[], Array]) -> Array:
    """`compute()`, held in memory.

    On a CPU, XLA takes hashes and sines for cheap, and redoes them inside each loop that reads the
    result, the Gram matrix's included. It cannot fuse across an opaque condition.
    """
    if not on_cpu():
        return compute()
    # Under `jit` it is traced once, for its value and for its type.
    traced = jax.jit(compute)
    return lax.cond(lax.optimization_barrier(True), traced, lambda: jnp.zeros_like(traced()))


# Under jaxlib 0.10 on a CPU, a long loop fills its thread's queue with tasks for helpers, if no
# other thread is free to take them. The next product with a transposed left side then runs its own
# tasks out of order, and gives wrong numbers. These two keep such loops and products apart.
WITHOUT_HELPER_THREADS = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}


def product_after_loop(left: Array, right: Array) -> Array:
    """`left @ right`, with no transposition folded into it."""
    return matmul(materialized(lambda: left), right)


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
