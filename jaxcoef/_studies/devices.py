"""Running replicates on every local device and core, and sharing results among hosts."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, PartitionSpec

from .._core import hardware


def slots(lanes: int) -> int:
    """Batches that one call can run in turn. How many it does run is not part of the program."""
    return max(32 // lanes, 1)


def local_devices() -> tuple[Any, ...]:
    """All devices of this host, unless `jax.default_device` names one."""
    chosen = hardware.default_device()
    return (chosen,) if isinstance(chosen, jax.Device) else tuple(jax.local_devices(backend=chosen))


def describe() -> str:
    count = len(local_devices()) * jax.process_count()
    kind = f"CPU ({_cores()} cores)" if hardware.on_cpu() else hardware.device().device_kind
    return kind if count == 1 else f"{kind}, {count} devices"


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def workers(bytes_each: float) -> int:
    """Calls to have in flight. XLA runs one replicate on little more than one CPU core."""
    if not hardware.on_cpu():
        return 1
    affordable = hardware.memory() / 2 // bytes_each
    return max(1, int(min(_cores(), affordable)) // len(local_devices()))


def in_threads(function: Callable[[Any], Any], items: Iterable, threads: int) -> list:
    default = hardware.default_device()

    # JAX's settings belong to a thread.
    def call(item: Any) -> Any:
        with jax.default_device(default):
            return function(item)

    pool = ThreadPoolExecutor(threads)
    try:
        return list(pool.map(call, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def run_replicates(
    batch: Callable[..., Any], arguments: Any, replicates: np.ndarray, lanes: int
) -> Any:
    """`batch(arguments, numbers)` for up to `slots(lanes)` batches a device, as NumPy."""
    devices = local_devices()
    numbers = np.zeros((slots(lanes), len(devices) * lanes), np.uint32)
    used = -(-len(replicates) // numbers.shape[1])
    numbers[:used] = np.resize(replicates, numbers[:used].shape)
    outputs = _run(batch, devices, arguments, numbers, used)
    return jax.tree.map(
        lambda leaf: np.asarray(leaf).reshape(-1, *leaf.shape[2:])[: len(replicates)], outputs
    )


@partial(jax.jit, static_argnums=(0, 1))
def _run(
    batch: Callable[..., Any], devices: tuple, arguments: Any, numbers: jax.Array, used: int
) -> Any:
    def on_one_device(arguments: Any, numbers: jax.Array, used: int) -> Any:
        # Under `jit` it is traced once, for its shapes and for the loop.
        call = jax.jit(batch)

        def fill(slot: jax.Array, outputs: Any) -> Any:
            new = call(arguments, numbers[slot])
            return jax.tree.map(lambda stack, leaf: stack.at[slot].set(leaf), outputs, new)

        shapes = jax.eval_shape(call, arguments, numbers[0])
        empty = jax.tree.map(
            lambda leaf: jnp.zeros((len(numbers), *leaf.shape), leaf.dtype), shapes
        )
        return lax.fori_loop(0, used, fill, empty)

    if len(devices) == 1:
        return on_one_device(arguments, numbers, used)
    whole, split = PartitionSpec(), PartitionSpec(None, "replicates")
    mesh = Mesh(np.array(devices), ("replicates",))
    return jax.shard_map(
        on_one_device, mesh=mesh, in_specs=(whole, split, whole), out_specs=split, check_vma=False
    )(arguments, numbers, used)


def across_hosts(run: Callable[[np.ndarray], Any], replicates: np.ndarray) -> Any:
    """Give each process an equal share of the replicates, and every process all the results."""
    if jax.process_count() == 1:
        return run(replicates)
    shares = np.resize(
        replicates, (jax.process_count(), -(-len(replicates) // jax.process_count()))
    )
    mine = run(shares[jax.process_index()])
    with jax.enable_x64(True):
        gathered = multihost_utils.process_allgather(mine, tiled=True)
    return jax.tree.map(lambda leaf: leaf[: len(replicates)], gathered)


def from_first_host(message: bytes) -> bytes:
    """Process 0's message, so that all processes take the same decisions."""
    if jax.process_count() == 1:
        return message
    with jax.enable_x64(True):
        length = int(multihost_utils.broadcast_one_to_all(np.int64(len(message))))
        # Whole words, since the broadcast is a sum and would widen single bytes.
        padded = message[:length].ljust(length // 8 * 8 + 8, b"\0")
        words = multihost_utils.broadcast_one_to_all(np.frombuffer(padded, np.uint64))
    return np.asarray(words).tobytes()[:length]
