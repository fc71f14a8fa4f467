"""Users' functions as pytrees."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .checks import cast
from .program import trace

Tree = TypeVar("Tree")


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
            "key": lambda: jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32")),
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

    def staged(self, dim: int, dtype: np.dtype) -> "Function":
        signature = self.signature
        try:
            program, numbers = trace(
                lambda *arguments: signature.conform(self(*arguments), dim, dtype),
                *signature.examples(dim, dtype),
            )
        except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
            raise TypeError(
                f"{signature.name} must be traceable by JAX: write it with jax.numpy, "
                "and use jnp.where in place of if"
            ) from error
        return Function(numbers, program, signature)


def wrap(function: Any, signature: Signature) -> Function:
    if not callable(function):
        raise TypeError(f"{signature.name} must be a function, got {type(function).__name__}")
    numbers, rest = eqx.partition(function, lambda v: eqx.is_array(v) or isinstance(v, float))
    return Function(numbers, _Skeleton(rest), signature)


def stage(tree: Tree, dim: int, dtype: np.dtype) -> Tree:
    """Ready a kernel or problem for a compiled call: trace its functions now, cast its numbers."""
    return jax.tree.map(
        lambda node: node.staged(dim, dtype) if isinstance(node, Function) else cast(node, dtype),
        tree,
        is_leaf=lambda node: isinstance(node, Function),
    )
