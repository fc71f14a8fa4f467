"""What the current device can hold, and how to cut work for it."""

import functools
import os
from typing import Any

import jax


def device() -> Any:
    return _resolve(default_device())


def default_device() -> Any:
    """What `jax.default_device` has set: a device, a platform's name or None."""
    return jax.default_device.value


@functools.cache
def _resolve(chosen: Any) -> Any:
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def on_cpu() -> bool:
    return device().platform == "cpu"


@functools.cache
def host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def memory() -> int:
    """The device's capacity in bytes."""
    return host_memory() if on_cpu() else device().memory_stats()["bytes_limit"]


def free_memory() -> int:
    return memory() - (0 if on_cpu() else device().memory_stats()["bytes_in_use"])


def tile_rows(row_length: int) -> int:
    """Rows per tile: a CPU's tile should stay in cache, a GPU's should outlast a launch."""
    return max(8, (2**19 if on_cpu() else 2**26) // row_length)


def require_memory(needed: float, what: str, remedy: str) -> None:
    if needed > memory():
        raise ValueError(
            f"{what} needs about {needed / 2**30:.3g} GiB, "
            f"and the device has {memory() / 2**30:.3g} GiB; {remedy}"
        )
