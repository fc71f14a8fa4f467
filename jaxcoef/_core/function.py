"""Users' functions as pytrees."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .checks import cast
from .numerics import fixed_key
from .program import Program, as_numpy, trace


@dataclasses.dataclass(frozen=True)
class Signature:
    """What a function takes and gives, and its name in error messages."""

    name: str
    takes: tuple[Literal["point", "key", "time"], ...]
    gives: Literal["scalar", "point", "vector"]

    def examples(self, dim: int, dtype: np.dtype) -> list[Any]:
        kinds = {
            "point": lambda: jax.ShapeDtypeStruct((dim,), dtype),
            "time": lambda: jax.ShapeDtypeStruct((), dtype),
            "key": lambda: jax.eval_shape(fixed_key),
        }
        return [kinds[kind]() for kind in self.takes]

    def conform(self, value: Any, dim: int, dtype: np.dtype) -> Array:
        """Give a result its one right shape, so that `(1,)` can never broadcast as a column."""
        value = jnp.asarray(value)
        if jnp.iscomplexobj(value):
            raise TypeError(f"{self.name} must return real numbers, got {value.dtype}")
        shape = {"scalar": (), "point": (dim,), "vector": (value.size,)}[self.gives]
        if value.size != np.prod(shape):
            wanted = f"a point of shape {shape}" if shape else "a scalar"
            raise ValueError(f"{self.name} must return {wanted}, got shape {value.shape}")
        return value.reshape(shape).astype(dtype)


@dataclasses.dataclass(frozen=True, repr=False)
class _Skeleton:
    """A callable with its numbers taken out."""

    rest: Any

    def __call__(self, numbers: Any, *arguments: Array) -> Array:
        return eqx.combine(numbers, self.rest)(*arguments)

    def __repr__(self) -> str:
        return getattr(self.rest, "__name__", type(self.rest).__name__)


class Function(eqx.Module):
    """Any callable, made fit to pass through plain `jax.jit`. Its numbers stay leaves."""

    numbers: Any
    body: Callable[..., Array] = eqx.field(static=True)
    signature: Signature = eqx.field(static=True, repr=False)

    def __call__(self, *arguments: Array) -> Array:
        return self.body(self.numbers, *arguments)

    def staged(self, dim: int, dtype: np.dtype) -> Function:
        def conformed(*arguments: Array) -> Array:
            return self.signature.conform(self(*arguments), dim, dtype)

        return staged_call(conformed, self.signature, *self.signature.examples(dim, dtype))


def staged_call(function: Callable[..., Any], signature: Signature, *examples: Any) -> Function:
    """A function of arguments like these, as a program and its numbers."""
    try:
        program, numbers = trace(function, *examples)
    except Exception as error:
        if not _met_a_tracer(error):
            raise
        remedy = "write it with jax.numpy, and use jnp.where in place of if"
        if signature.name == "kernel":
            remedy += "; or compute its matrix yourself, and pass kernels.Precomputed(matrix)"
        raise TypeError(f"{signature.name} must be traceable by JAX: {remedy}") from error
    return Function(numbers, program, signature)


def _met_a_tracer(error: BaseException | None) -> bool:
    """NumPy and its kin often raise an error of their own while they handle JAX's."""
    kinds = jax.errors.JAXTypeError, jax.errors.TracerIntegerConversionError
    return error is not None and (
        isinstance(error, kinds) or _met_a_tracer(error.__cause__ or error.__context__)
    )


def replaced[Tree](module: Tree, **fields: Any) -> Tree:
    """A copy with these fields. Constructors take what users give, so they are not called."""
    new: Any = object.__new__(type(module))
    vars(new).update(vars(module) | fields)
    return new


def is_opaque(tree: Any) -> bool:
    """Whether staged objects run code that cannot be read: a callback, or a subclass's own."""

    def is_module(node: Any) -> bool:
        return node is not tree and isinstance(node, eqx.Module)

    if isinstance(tree, Function):
        return isinstance(tree.body, Program) and tree.body.is_opaque
    if isinstance(tree, eqx.Module) and not type(tree).__module__.startswith("jaxcoef."):
        return True
    return any(map(is_opaque, filter(is_module, jax.tree.leaves(tree, is_module))))


class ByValue:
    """A staged pytree that is not opaque, as a key of a cache."""

    def __init__(self, tree: Any) -> None:
        leaves, structure = jax.tree.flatten(tree)
        values = ((np.shape(leaf), as_numpy(leaf).tobytes()) for leaf in leaves)
        # A law's draws follow this one of JAX's settings.
        self.tree, self.key = tree, (structure, jax.threefry_partitionable.value, *values)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByValue) and self.key == other.key


def wrap(function: Any, signature: Signature) -> Function:
    if not callable(function):
        raise TypeError(f"{signature.name} must be a function, got {type(function).__name__}")
    numbers, rest = eqx.partition(function, lambda v: eqx.is_array(v) or isinstance(v, float))
    return Function(numbers, _Skeleton(rest), signature)


def stage[Tree](tree: Tree, dim: int, dtype: np.dtype) -> Tree:
    """Ready a kernel or problem for a compiled call: trace its functions now, cast its numbers."""

    def ready(leaf: Any) -> Any:
        if isinstance(leaf, Function):
            return leaf.staged(dim, dtype)
        if not eqx.is_array_like(leaf):
            raise TypeError(f"a field that holds {leaf!r} must be declared eqx.field(static=True)")
        is_index = eqx.is_array(leaf) and not eqx.is_inexact_array(leaf)
        return leaf if is_index else cast(leaf, dtype)

    return jax.tree.map(ready, tree, is_leaf=lambda node: isinstance(node, Function))
