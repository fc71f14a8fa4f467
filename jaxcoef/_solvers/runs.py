"""Krylov runs from several right-hand sides, a few at a time."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import hardware
from .._core.numerics import nonzero, poison
from .._core.status import Status, first_failure, flag
from .._core.transforms import map_lanes, map_rows
from .._kernels.operator import Vector
from .derivative import Lams, Path, Powers

# Right-hand sides that share each pass over the matrix.
LANES = 8


def capacity(max_steps: int, size: int, lanes: int, dtype: np.dtype) -> int:
    affordable = hardware.memory() // (8 * lanes * size * dtype.itemsize)
    return min(max_steps, size, max(affordable, 32))


def by_output(run: Callable, rows: Array, status: Array, first: Array, ratio: Array) -> Powers:
    """A run from each row's direction. Its powers are divided by `first`, then by `ratio`."""
    directions, lengths = unit_rows(rows)
    powers, converged = _in_lanes(run, directions)
    order = jnp.arange(powers.shape[1], dtype=first.dtype).reshape(-1, 1, 1, 1)
    powers = jnp.moveaxis(powers, 0, 2) * (lengths / first)[None, None, :, None] / ratio**order
    return powers, first_failure(status, flag(~converged.all(0), Status.OUT_OF_STEPS))


def by_row(run: Callable, values: Path, rule: tuple[Lams, Lams]) -> Path:
    """A run for each row at its own shift. The basis that was grown from `y` does not serve it."""

    def row(g: Vector, *rule: Lams) -> Vector:
        g, length = unit_rows(g)
        powers, converged = run(g, *rule)
        return poison(powers[0, 0] * length, converged[0])

    by_value = (jnp.repeat(v, values.shape[1])[:, None] for v in rule)
    return _in_lanes(row, values.reshape(-1, values.shape[-1]), *by_value).reshape(values.shape)


def unit_rows(rows: Array) -> tuple[Array, Array]:
    """Directions and lengths along the last axis, without overflow."""
    largest = nonzero(jnp.abs(rows).max(-1, keepdims=True))
    length = jnp.linalg.norm(rows / largest, axis=-1, keepdims=True)
    return rows / largest / nonzero(length), (length * largest)[..., 0]


def _in_lanes(function: Callable[..., Any], *arrays: Array) -> Any:
    return map_rows(lambda tile: map_lanes(function, *tile), arrays, LANES)
