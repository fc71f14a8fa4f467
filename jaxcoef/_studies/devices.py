"""Running replicates on every device and core of this host."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec

from .._core import hardware
from .._core.workarounds import WITHOUT_HELPER_THREADS, with_row


def slots(lanes: int) -> int:
    """Batches that one call can run in turn. How many it does run is not part of the program."""
    return max(32 // lanes, 1)


def local_devices() -> tuple[Any, ...]:
    """All devices of this host, unless `jax.default_device` names one."""
    chosen = jax.default_device.value
    return (chosen,) if isinstance(chosen, jax.Device) else tuple(jax.local_devices(backend=chosen))


def describe() -> str:
    count = jax.device_count() if jax.process_count() > 1 else len(local_devices())
    device = hardware.device()
    kind = f"CPU ({cores()} cores)" if device.platform == "cpu" else device.device_kind
    return kind if count == 1 else f"{kind}, {count} devices"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def workers(bytes_each: float) -> int:
    """Calls to have in flight. XLA runs one replicate on little more than one CPU core."""
    if not hardware.on_cpu():
        return 1
    affordable = hardware.memory() / 2 // bytes_each
    return max(1, int(min(cores(), affordable)) // len(local_devices()))


def run_replicates(
    batch: Callable[..., Any], arguments: Any, replicates: np.ndarray, lanes: int, workers: int
) -> Any:
    """`batch(arguments, numbers)` for up to `slots(lanes)` batches a device, as NumPy."""
    devices = local_devices()
    numbers = np.zeros((slots(lanes), len(devices) * lanes), np.uint32)
    used = -(-len(replicates) // numbers.shape[1])
    numbers[:used] = np.resize(replicates, numbers[:used].shape)
    fills_cores = hardware.on_cpu() and workers * len(devices) >= cores()
    outputs = (_run_on_one_core if fills_cores else _run_freely)(
        batch, devices, arguments, numbers, used
    )
    return jax.tree.map(
        lambda leaf: np.asarray(leaf).reshape(-1, *leaf.shape[2:])[: len(replicates)], outputs
    )


def in_slots(batch: Callable[..., Any], arguments: Any, numbers: jax.Array, used: int) -> Any:
    """What one device runs: a batch for each of the first `used` rows of `numbers`."""
    # Under `jit` it is traced once, for its shapes and for the loop.
    call = jax.jit(batch)

    def fill(slot: jax.Array, outputs: Any) -> Any:
        new = call(arguments, numbers[slot])
        return jax.tree.map(lambda stack, leaf: with_row(stack, slot, leaf), outputs, new)

    shapes = jax.eval_shape(call, arguments, numbers[0])
    empty = jax.tree.map(lambda leaf: jnp.zeros((len(numbers), *leaf.shape), leaf.dtype), shapes)
    return lax.fori_loop(0, used, fill, empty)


def _run(
    batch: Callable[..., Any], devices: tuple, arguments: Any, numbers: jax.Array, used: int
) -> Any:
    on_one_device = partial(in_slots, batch)
    if len(devices) == 1:
        return on_one_device(arguments, numbers, used)
    whole, split = PartitionSpec(), PartitionSpec(None, "replicates")
    mesh = Mesh(np.array(devices), ("replicates",))
    return jax.shard_map(
        on_one_device, mesh=mesh, in_specs=(whole, split, whole), out_specs=split, check_vma=False
    )(arguments, numbers, used)


_run_freely = jax.jit(_run, static_argnums=(0, 1))
_run_on_one_core = jax.jit(_run, static_argnums=(0, 1), compiler_options=WITHOUT_HELPER_THREADS)
