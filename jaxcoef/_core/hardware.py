"""What the current device can hold, and how to cut work for it."""

import functools
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path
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
    """The machine's memory, or the part that a container, a batch job or `ulimit` allows."""
    limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min(limit for limit in [physical, *limits, *cgroup_limits(Path("/"))] if limit > 0)


def cgroup_limits(root: Path) -> Iterator[int]:
    """The caps of this process's control group and of those around it. macOS has none."""
    for listing in root.glob("proc/self/cgroup"):
        for version_1, group in re.findall(r"^\d+:(memory)?:/(.*)", listing.read_text(), re.M):
            name = "memory.limit_in_bytes" if version_1 else "memory.max"
            for folder in Path(group), *Path(group).parents:
                caps = (root / "sys/fs/cgroup" / version_1 / folder).glob(name)
                yield from (int(cap) for file in caps if (cap := file.read_text()) != "max\n")


def memory() -> int:
    """The device's capacity in bytes."""
    return host_memory() if on_cpu() else device().memory_stats()["bytes_limit"]


def free_memory() -> int:
    return memory() - (0 if on_cpu() else device().memory_stats()["bytes_in_use"])


def tile_rows(row_length: int) -> int:
    """Rows per tile: a CPU's tile should stay in cache, a GPU's should outlast a launch."""
    return max(8, (2**19 if on_cpu() else 2**26) // row_length)


def power_of_two(limit: float) -> int:
    """The largest within the limit, or 1. A size so rounded seldom changes and recompiles."""
    return 1 << max(int(limit).bit_length() - 1, 0)


def require_memory(needed: float, what: str, remedy: str) -> None:
    if needed > memory():
        raise ValueError(
            f"{what} needs about {needed / 2**30:.3g} GiB, "
            f"and the device has {memory() / 2**30:.3g} GiB; {remedy}"
        )
