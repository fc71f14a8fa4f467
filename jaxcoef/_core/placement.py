"""Running where the caller's arrays are, and under the caller's settings."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

import equinox as eqx
import jax
from jax.sharding import PartitionSpec

from . import hardware

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_SETTINGS = [
    hardware.planned_for,
    *(setting for setting in vars(jax).values() if isinstance(setting, type(jax.enable_x64))),
]


def on_device_of_data(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """JAX runs a call on the device that its arrays are committed to, so plan for that one."""

    @functools.wraps(function)
    def placed(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        homes = (
            leaf.sharding.addressable_devices
            for leaf in jax.tree.leaves((arguments, options))
            if isinstance(leaf, jax.Array)
            and not isinstance(leaf, jax.core.Tracer)
            and leaf.committed
        )
        home = next(homes, None)
        if not home or hardware.device() in home:
            return function(*arguments, **options)
        with jax.default_device(min(home, key=operator.attrgetter("id"))):
            return function(*arguments, **options)

    return placed


def on_any_mesh(function: Callable[..., Result]) -> Callable[..., Result]:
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


def as_traced(function: Callable[..., Result], types: Iterable[Any]) -> Callable[..., Result]:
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


def in_threads(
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
