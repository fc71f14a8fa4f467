"""Rows of a sample, and centres other than those rows."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._core.status import Status, first_failure, flag
from .._core.workarounds import all_finite
from .._kernels.algebra import Kernel
from .._kernels.rounding import too_coarse


class Data(eqx.Module):
    """Rows of a sample, of which the first `size` count. Later ones hold harmless values."""

    x: Float[Array, "T d"]
    y: Float[Array, "T outputs"]
    # Each row's weight in the loss, or None if all are 1.
    weights: Float[Array, " T"] | None
    size: Int[Array, ""]
    # Whether a weight counts repeats of a row, and so of its centre too.
    repeats: bool = eqx.field(static=True)

    def __init__(
        self, x: Array, y: Array, weights: Array | None, size: Array | int, repeats: bool = False
    ) -> None:
        self.size, self.repeats = jnp.asarray(size), repeats
        counted = jnp.arange(len(x)) < size
        self.x = jnp.where(counted[:, None], x, x[:1])
        self.y = jnp.where(counted[:, None], y, 0)
        self.weights = None if weights is None else jnp.where(counted, weights, 0)

    @property
    def counted(self) -> Float[Array, " T"]:
        """1 for the rows that count, and 0 for the others."""
        return (jnp.arange(len(self.x)) < self.size).astype(self.x.dtype)

    @property
    def row_weights(self) -> Float[Array, " T"]:
        return self.counted if self.weights is None else self.weights

    @property
    def centre_weights(self) -> Float[Array, " T"]:
        return self.row_weights if self.repeats else self.counted

    @property
    def distinct_weights(self) -> Float[Array, "1_or_2 T"]:
        """The rows' weights, and then the centres' if they differ."""
        is_alike = self.weights is None or self.repeats
        return jnp.stack([self.row_weights] + [self.centre_weights] * (not is_alike))

    @property
    def weighted_y(self) -> Float[Array, "T outputs"]:
        return self.y if self.weights is None else self.y * self.weights[:, None]

    def places(self, most: int) -> Int[Array, " n"]:
        """Indices spread over the rows that count, with no period that the data could share."""
        return spread_places(most, len(self.x), self.size, self.x.dtype)

    def spread(self, most: int) -> Data:
        """The rows at those places."""
        rows = self.places(most)
        weights = None if self.weights is None else self.weights[rows]
        return Data(self.x[rows], self.y[rows], weights, len(rows), self.repeats)

    @property
    def is_valid(self) -> Array:
        # A bounded kernel can hide an infinite point, and moments a negative weight.
        return all_finite(self.x) & (self.weights is None or (self.weights >= 0).all())

    def status(self, kernel: Kernel) -> Int[Array, ""]:
        coarse = flag(too_coarse(kernel, self.x, self.x), Status.COARSE_POINTS)
        return first_failure(flag(~self.is_valid, Status.NOT_FINITE), coarse)


def spread_places(most: int, capacity: int, size: Array, dtype: np.dtype) -> Int[Array, " n"]:
    count = min(most, capacity)
    jitter = np.random.default_rng(0).random(count) * (count < capacity)
    shares = ((np.arange(count) + np.maximum(jitter, 0.01)) / count).astype(dtype)
    return jnp.minimum((shares * size.astype(dtype)).astype(int), size - 1)


class Centres(NamedTuple):
    """Centres other than the rows, of which the first `count` count."""

    points: Float[Array, "m d"]
    count: Int[Array, ""]  # type: ignore[assignment]

    def columns(self, size: Array) -> Float[Array, " m"]:
        """What scales the kernel's matrix to a bounded norm, for a sample of this size."""
        dtype = self.points.dtype
        counted = (jnp.arange(len(self.points)) < self.count).astype(dtype)
        return counted * lax.rsqrt(size.astype(dtype) * self.count.astype(dtype))
