"""Numerical guards."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .hardware import on_cpu


def matmul(a: Any, b: Any) -> Array:
    """A product that a GPU may not round to TF32."""
    return jnp.matmul(a, b, precision=_precision(a, b))


def einsum(subscripts: str, *operands: Any) -> Array:
    """Likewise. On a CPU it is far faster than a product with an explicit transpose."""
    return jnp.einsum(subscripts, *operands, precision=_precision(*operands))


def _precision(*operands: Any) -> Any:
    """Each is exact on any device. On a CPU, "highest" would make a matrix-vector product slow."""
    dtype = jnp.result_type(*operands)
    if dtype == jnp.float32 and on_cpu():
        return lax.DotAlgorithmPreset.F32_F32_F32
    return "default" if dtype == jnp.float64 else "highest"


def fixed_key(seed: Any = 0) -> Array:
    """A key that does not depend on the user's choice of generator."""
    return jax.random.key(seed, impl="threefry2x32")


def poison(value: Array, ok: Any) -> Array:
    """NaN in the value and its derivatives wherever `ok` is false. `ok` spans the leading axes.

    A plain `where` would give a failed item the plausible derivative 0.
    """
    factor = jnp.where(ok, 1, jnp.nan).astype(value.dtype)
    return value * factor.reshape(factor.shape + (1,) * (value.ndim - factor.ndim))


def nonzero(value: Array) -> Array:
    """A safe divisor: 1 in place of 0."""
    return jnp.where(value == 0, 1, value)


def underflow(dtype: Any) -> float:
    """Below this, a number is too small to hide the loss of a term that was flushed to 0."""
    return float(jnp.finfo(dtype).tiny / jnp.finfo(dtype).eps)


def safe_sqrt(value: Array) -> Array:
    """A square root whose derivative at 0 is 0."""
    return jnp.where(value == 0, 0, jnp.sqrt(nonzero(value)))


def norm(value: Array, axis: int = -1) -> Array:
    """The Euclidean norm, without underflow or a NaN derivative at 0."""
    scale = nonzero(lax.stop_gradient(jnp.abs(value).max(axis, keepdims=True)))
    return scale.squeeze(axis) * safe_sqrt(jnp.square(value * (1 / scale)).sum(axis))


def powers(z: Array, degrees: Any) -> Array:
    """`z[:, None] ** degrees` by repeated squaring, which is one fused loop."""
    square, result = z[:, None], jnp.ones((), z.dtype)
    for place in range(int(degrees.max()).bit_length()):
        result, square = result * jnp.where(degrees[None] >> place & 1 == 1, square, 1), square**2
    return result


def chebyshev_sum(coefficients: Any, z: Array) -> Array:
    """`sum(coefficients[k - 1] * T_k(z))` from `k = 1`, by Clenshaw's recurrence."""

    def step(last: tuple[Array, Array], coefficient: Array) -> tuple[tuple[Array, Array], None]:
        return (coefficient + 2 * z * last[0] - last[1], last[0]), None

    zero, terms = jnp.zeros_like(z), jnp.asarray(coefficients, z.dtype)
    (first, second), _ = lax.scan(step, (zero, zero), terms, reverse=True, unroll=32)
    return z * first - second


def sin_pi(z: Array) -> Array:
    """sin(pi z), exact to rounding.

    On a CPU, XLA calls the scalar C library for sines, at twenty times the cost of this series.
    """
    whole = jnp.round(z)
    angle = jnp.pi * (z - whole)
    series = jnp.zeros_like(angle)
    for k in reversed(range(11)):
        series = series * angle**2 + (-1) ** k / math.factorial(2 * k + 1)
    return jnp.where(2 * jnp.floor(whole / 2) == whole, angle, -angle) * series
