"""What a device can hold, how fast it is, and how to cut work for it."""

import functools
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

# The compute capabilities of datacentre cards. The others are 30 to 60 times slower in float64.
_FAST_FLOAT64 = "6.0", "7.0", "8.0", "9.0", "10.0", "gfx908", "gfx90a", "gfx942", "gfx950"
# What to count on when a device does not tell its memory.
_MODEST_MEMORY = 8 * 2**30


class Hardware(NamedTuple):
    """All that the code asks of a device. It changes how work is cut, and never a result."""

    is_cpu: bool
    # The bytes that work is planned for, and those above which it is refused.
    memory: int
    memory_limit: int
    # The most replicates to run at once.
    lanes: int
    # A CPU's tile should stay in cache, and a GPU's should outlast a launch.
    tile_entries: int
    # The steps between tests for convergence, at each of which a GPU waits for its host.
    stride: int
    # From this many entries, a pass over a matrix costs far more than a few small factorizations.
    slow_pass_entries: int
    float64_slowdown: int = 1


# `with planned_for(hardware):` cuts work as for that hardware. JAX's caches of traces follow it.
planned_for = jax.make_user_context()


def current() -> Hardware:
    return planned_for.value or describe(device())


def device() -> Any:
    return _resolve(jax.default_device.value)


@functools.cache
def _resolve(chosen: Any) -> Any:
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


@functools.cache
def describe(device: Any) -> Hardware:
    if device.platform == "cpu":
        memory = host_memory()
        return Hardware(
            True, memory, memory, lanes=1, tile_entries=2**19, stride=1, slow_pass_entries=2**26
        )
    capacity = (device.memory_stats() or {}).get("bytes_limit")
    memory = capacity or min(host_memory(), _MODEST_MEMORY)
    return Hardware(
        is_cpu=False,
        memory=memory,
        memory_limit=capacity or host_memory(),
        lanes=1024,
        tile_entries=min(2**26, power_of_two(memory / 256)),
        stride=4,
        slow_pass_entries=2**30,
        float64_slowdown=1 if getattr(device, "compute_capability", "") in _FAST_FLOAT64 else 32,
    )


def on_cpu() -> bool:
    return current().is_cpu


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
    return current().memory


def seconds(cpu_nanoseconds: float, dtype: np.dtype, gpu_gain: float) -> float:
    """The time of work that a datacentre GPU does `gpu_gain` times as fast as two CPU cores."""
    here = current()
    slowdown = here.float64_slowdown if dtype.itemsize == 8 else 1
    return 1e-9 * cpu_nanoseconds * (1 if here.is_cpu else slowdown / gpu_gain)


def tile_rows(row_length: int) -> int:
    return max(8, current().tile_entries // row_length)


def power_of_two(limit: float) -> int:
    """The largest within the limit, or 1. A size so rounded seldom changes and recompiles."""
    return 1 << max(int(limit).bit_length() - 1, 0)


def with_tiles(needed: float) -> float:
    """These bytes, and those of the two tiles that any program may be working on."""
    return needed + 16 * current().tile_entries


def require_memory(needed: float, what: str, remedy: str) -> None:
    if (needed := with_tiles(needed)) > (limit := current().memory_limit):
        raise ValueError(
            f"{what} needs about {needed / 2**30:.3g} GiB, "
            f"and the device has {limit / 2**30:.3g} GiB; {remedy}"
        )
