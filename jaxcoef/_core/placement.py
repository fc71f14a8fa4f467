"""Running where the caller's arrays are, and under the caller's settings."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from . import checks, hardware

# From this many rows, one fit repays the exchanges between devices.
SPREADING_PAYS = 8192


_SETTINGS = [
    hardware.planned_for,
    *(setting for setting in vars(jax).values() if isinstance(setting, type(jax.enable_x64))),
]


def on_device_of_data[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """JAX runs a call on the device that its arrays are committed to, so plan for that one."""

    @functools.wraps(function)
    def placed(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        homes = (
            leaf.sharding
            for leaf in jax.tree.leaves((arguments, options))
            if isinstance(leaf, jax.Array)
            and not isinstance(leaf, jax.core.Tracer)
            and leaf.committed
        )
        home = next(homes, None)
        if not home or (home.is_fully_addressable and hardware.device() in home.device_set):
            return function(*arguments, **options)
        device = min(home.addressable_devices, key=operator.attrgetter("id"))
        with jax.default_device(device), _as_on_every_host(home):
            return function(*arguments, **options)

    return placed


def _as_on_every_host(home: Any) -> contextlib.AbstractContextManager:
    """Hosts that share one program must cut its work alike, so all plan for the least memory."""
    if home.is_fully_addressable:
        return contextlib.nullcontext()
    here, mesh = hardware.current(), home.mesh
    own = np.array([[here.memory >> 20, here.memory_limit >> 20, here.tile_entries]], np.int32)
    with jax.core.eval_context():
        split = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        each = jax.make_array_from_callback((mesh.size, 3), split, lambda _: own)
        memory, limit, tile = np.asarray(checks.real_array("memory", each), int).min(0).tolist()
    agreed = here._replace(memory=memory << 20, memory_limit=limit << 20, tile_entries=tile)
    return hardware.planned_for(agreed)


def on_any_mesh[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Under `jit`, leave the axes of an explicit mesh to the compiler, and replicate the result.

    JAX would otherwise want a sharding spelt out at every contraction, gather and loop.
    """

    @functools.wraps(function)
    def sharded(*arguments: Any) -> Result:
        arrays, rest = eqx.partition(arguments, eqx.is_array)
        meshes = [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays)]
        for mesh in jax.sharding.get_abstract_mesh(), *meshes:
            if mesh.explicit_axes:
                with jax.sharding.use_abstract_mesh(mesh):
                    return jax.sharding.auto_axes(
                        lambda arrays: function(*eqx.combine(arrays, rest)),
                        axes=mesh.explicit_axes,
                        out_sharding=PartitionSpec(),
                    )(arrays)
        return function(*arguments)

    return sharded


def mesh_of(x: Any) -> Any:
    """The abstract mesh of several devices that an array is on, if the compiler lays it out."""
    for mesh in jax.typeof(x).sharding.mesh, jax.sharding.get_abstract_mesh():
        if mesh.size > 1:
            return None if mesh.manual_axes else mesh
    return None


def whole_on_each_device[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """On a mesh the compiler may split a result, and a host could then not read all of it."""

    @functools.wraps(function)
    def replicated(*arguments: Any) -> Result:
        result = function(*arguments)
        if mesh := mesh_of(jax.tree.leaves(result)[0]):
            return jax.lax.with_sharding_constraint(result, NamedSharding(mesh, PartitionSpec()))
        return result

    return replicated


def idle_devices(*arguments: Any) -> int:
    """Those of this host if an eager call on these arguments was not told where to run; else 1."""
    devices = jax.local_device_count() if jax.default_device.value is None else 1
    if devices == 1 or not jax.sharding.get_abstract_mesh().empty:
        return 1
    arrays = (leaf for leaf in jax.tree.leaves(arguments) if isinstance(leaf, jax.Array))
    is_free = checks.is_eager() and not any(checks.is_traced(a) or a.committed for a in arrays)
    return devices if is_free else 1


def on_all_devices[Result](function: Callable[[jax.Array], Result], x: Any) -> Result:
    """`function(x)` with `x` on a mesh of this host's devices. The result is tied to none."""
    mesh = Mesh(np.array(jax.local_devices()), ("rows",))
    result = function(jax.device_put(x, NamedSharding(mesh, PartitionSpec())))
    return jax.device_put(jax.device_get(result))


def as_traced[Result](
    function: Callable[..., Result], types: Iterable[Any]
) -> Callable[..., Result]:
    """Within `on_any_mesh`, give a program back the explicit axes that these types had."""
    was_explicit = {axis for type_ in types for axis in type_.sharding.mesh.explicit_axes}
    axes = tuple(
        axis for axis in jax.sharding.get_abstract_mesh().auto_axes if axis in was_explicit
    )
    if not axes:
        return function
    return jax.sharding.explicit_axes(function, axes=axes, in_sharding=PartitionSpec())


def without_mesh() -> contextlib.AbstractContextManager:
    # Leaving a mesh that was never set would still change the key of JAX's caches.
    is_set = not jax.sharding.get_abstract_mesh().empty
    return jax.set_mesh(None) if is_set else contextlib.nullcontext()


def in_threads[Result](
    function: Callable[[Any], Result], items: Iterable, threads: int
) -> Iterator[Result]:
    """`map`, in threads that see the caller's JAX settings. JAX keeps those for each thread."""
    values = [setting.value for setting in _SETTINGS]

    def call(item: Any) -> Result:
        with contextlib.ExitStack() as stack:
            for setting, value in zip(_SETTINGS, values, strict=True):
                if setting.value != value:
                    stack.enter_context(setting(value))
            return function(item)

    pool = ThreadPoolExecutor(threads)
    try:
        yield from pool.map(call, items)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
