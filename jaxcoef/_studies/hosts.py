"""Keeping the processes of a cluster in step. With one process, nothing here costs anything."""

import contextlib
import io
from collections.abc import Generator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .._core import hardware


@contextlib.contextmanager
def together() -> Generator[None]:
    """If any process raises in this block, all do. The others would otherwise wait for ever."""
    try:
        yield
    except Exception as error:
        gather(f"{type(error).__name__}: {error}")
        raise
    for number, failure in enumerate(gather("")):
        if failure:
            raise ValueError(f"process {number} failed with {failure}")


def one_plan() -> contextlib.AbstractContextManager:
    """Plan for the least memory and speed of any host, so that all choose the same solvers."""
    here = hardware.current()
    memory, limit, slowdown = zip(
        *gather((here.memory, here.memory_limit, here.float64_slowdown)), strict=True
    )
    weakest = here._replace(
        memory=int(min(memory)), memory_limit=int(min(limit)), float64_slowdown=int(max(slowdown))
    )
    return contextlib.nullcontext() if weakest == here else hardware.planned_for(weakest)


def gather(tree: Any) -> list[Any]:
    """Every process's tree of arrays. Their shapes may differ, but not their structure."""
    if jax.process_count() == 1:
        return [tree]
    leaves, structure = jax.tree.flatten(tree)
    np.savez(buffer := io.BytesIO(), *leaves)
    archives = [np.load(io.BytesIO(message)) for message in _exchange(buffer.getvalue())]
    return [jax.tree.unflatten(structure, [held[name][()] for name in held]) for held in archives]


def _exchange(message: bytes) -> list[bytes]:
    # A collective gives up on a host that is 30 s late. This barrier waits while all are alive.
    with multihost_utils.live_devices(jax.devices()):
        pass
    number = jax.process_index()
    lengths = _sum(len(message) * np.eye(jax.process_count(), dtype=np.uint32)[number])
    ends = np.cumsum(lengths, dtype=np.int64)
    # Each process fills its own stretch. Few lengths occur, so few programs are compiled.
    mine = np.zeros(2 * hardware.power_of_two(max(int(ends[-1]), 2**16)), np.uint8)
    mine[ends[number] - len(message) : ends[number]] = np.frombuffer(message, np.uint8)
    joined = _sum(mine.view(np.uint32)).view(np.uint8)
    return [part.tobytes() for part in np.split(joined, ends)[:-1]]


def _sum(words: np.ndarray) -> np.ndarray:
    """The sum over processes. JAX's own helpers need as many devices on every host."""
    one_each = [jax.local_devices(number)[0] for number in range(jax.process_count())]
    mesh = Mesh(np.array(one_each), ("hosts",))
    rows = jax.make_array_from_process_local_data(
        NamedSharding(mesh, PartitionSpec("hosts")), words[None]
    )
    total = jax.jit(_sum_rows, out_shardings=NamedSharding(mesh, PartitionSpec()))(rows)
    return np.asarray(total.addressable_data(0))


def _sum_rows(rows: jax.Array) -> jax.Array:
    return rows.sum(0, dtype=rows.dtype)
