"""Helpers for custom derivative rules."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero


def perturbed_leaves(tangents: Any) -> Any:
    return jax.tree.map(lambda tangent: not isinstance(tangent, SymbolicZero), tangents)


def is_perturbed(tangents: Any) -> bool:
    return any(jax.tree.leaves(perturbed_leaves(tangents)))


def sparse_jvp(function: Callable[..., Any], primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    """`jax.jvp` for a `custom_jvp` rule: leaves with a symbolic zero stay constants."""
    moving = perturbed_leaves(tangents)
    varied, fixed = eqx.partition(primals, moving)
    return jax.jvp(
        lambda varied: function(*eqx.combine(varied, fixed)),
        (varied,),
        (eqx.filter(tangents, moving),),
    )


def discrete(name: str, value: Array) -> Array:
    """Mark a value that decides a discrete choice, whose derivative sample paths cannot give."""
    return no_derivative(
        f"there is no derivative in {name}: it acts through a discrete choice", value
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def no_derivative(reason: str, value: Array) -> Array:
    """The value. Differentiating it raises a `TypeError` with this reason."""
    return value


@partial(no_derivative.defjvp, symbolic_zeros=True)
def _no_derivative_jvp(reason: str, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    if is_perturbed(tangents):
        raise TypeError(reason)
    return primals[0], tangents[0]
