"""Gram matrices, and products with them, in tiles."""

from typing import Any

import jax
from jaxtyping import Array, Float

from .._core import checks
from .._core.function import stage
from .._core.hardware import memory, require_memory, tile_rows
from .._core.numerics import poison
from .._core.placement import on_any_mesh, on_device_of_data
from .._core.program import operations
from .._core.status import Status, flag, raise_if_failed
from .._core.transforms import map_rows
from .algebra import Kernel, KernelLike, as_kernel
from .general import require_points
from .pairwise import Points, by_coordinate, gram_tile
from .rounding import CENTRES, too_coarse

# The most entries in any intermediate of a matrix that is built whole. XLA usually fuses them
# away, and one fused loop is a third faster than filling the matrix tile by tile.
_INTERMEDIATE_ENTRIES = 2**28


@on_device_of_data
def gram(kernel: KernelLike, x: Any, u: Any = None) -> Float[Array, "n m"]:
    """The matrix `K[i, j] = kernel(x[i], u[j])`.

    `fit` never needs this matrix from you. A matrix that would not fit in the device's memory is
    refused.

    Args:
        kernel: a built-in kernel, or any JAX function of two points of shape `(d,)`.
        x: points, of shape `(n, d)`, or `(n,)` in one dimension.
        u: centres, likewise; `x` by default.

    Example:
        >>> import jaxcoef as jc
        >>> jc.gram(lambda x, u: x[0] - 2 * u[0], [0, 1]).tolist()
        [[0.0, -2.0], [1.0, -1.0]]
    """
    x = checks.points("x", x)
    u = x if u is None else checks.points("u", u)
    if x.shape[1] != u.shape[1]:
        raise ValueError(f"x and u must have the same dimension, got {x.shape} and {u.shape}")
    dtype = checks.working_dtype(x, u)
    checks.require_resolved("x", x, dtype, beside=u)
    checks.require_resolved("u", u, dtype, beside=x)
    require_memory(
        len(x) * len(u) * dtype.itemsize,
        f"the Gram matrix of x and u, {len(x)} by {len(u)},",
        "ask for fewer points at a time",
    )
    kernel = stage(as_kernel(kernel), x.shape[1], dtype)
    require_points(kernel, x, u)
    matrix, status = _gram(kernel, checks.cast(x, dtype), checks.cast(u, dtype))
    raise_if_failed(status, what="gram")
    return matrix


@jax.jit
def gram_matrix(kernel: Kernel, x: Points, u: Points) -> Float[Array, "n m"]:
    # Under `jit` it is traced once, for its sizes and for its value.
    centres, whole = by_coordinate(u), jax.jit(gram_tile)
    steps = operations(whole.trace(kernel, x, centres).jaxpr.jaxpr)
    sizes = (getattr(v.aval, "size", 1) for step in steps for v in step.outvars)
    if max(sizes) <= min(_INTERMEDIATE_ENTRIES, memory() // 32):
        return whole(kernel, x, centres)
    return map_rows(lambda tile: gram_tile(kernel, tile, centres), x, tile_rows(len(u)))


@jax.jit
@on_any_mesh
def _gram(kernel: Kernel, x: Points, u: Points) -> tuple[Array, Array | None]:
    return unless_coarse(gram_matrix(kernel, x, u), kernel, x, u)


def unless_coarse(
    values: Array, kernel: Kernel, x: Points, u: Points, centres: int = CENTRES
) -> tuple[Array, Array | None]:
    """Values of the kernel, NaN if float32 spoils them, and the status if that can happen."""
    if x.dtype.itemsize == 8:
        return values, None
    coarse = too_coarse(kernel, x, u, centres)
    return poison(values, ~coarse), flag(coarse, Status.COARSE_POINTS)
