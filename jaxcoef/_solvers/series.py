"""Several functions, each a combination of the same few terms."""

import abc
import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._core.hardware import tile_rows
from .._core.numerics import matmul
from .._core.transforms import map_rows
from .._kernels.algebra import Kernel
from .._kernels.gram import Points
from .chebyshev import Chebyshev, Coefficients

Values = Float[Array, "n functions"]


class Series(eqx.Module):
    coefficients: Coefficients

    @abc.abstractmethod
    def __call__(self, x: Points) -> Values: ...

    @abc.abstractmethod
    def covers(self, x: Points) -> Bool[Array, " n"]:
        """Where the values are valid."""

    def combine(self, weights: Float[Array, "... functions"]) -> Self:
        """New functions, one for each row of weights."""
        rows = weights.reshape(-1, weights.shape[-1])
        return eqx.tree_at(lambda s: s.coefficients, self, matmul(self.coefficients, rows.T))


class FeatureSeries(Series):
    """Combinations of a kernel's own `phi` (side 0) or `psi` (side 1)."""

    kernel: Kernel
    side: int = eqx.field(static=True)

    def __call__(self, x: Points) -> Values:
        return map_rows(
            lambda tile: matmul(jax.vmap(self.kernel.features)(tile)[self.side], self.coefficients),
            x,
            tile_rows(len(self.coefficients)),
        )

    def covers(self, x: Points) -> Bool[Array, " n"]:
        return jnp.ones(x.shape[0], bool)


class ChebyshevSeries(Series):
    basis: Chebyshev

    def __call__(self, x: Points) -> Values:
        row_length = max(math.prod(self.basis.orders), self.coefficients.shape[1])
        return map_rows(
            lambda tile: self.basis.evaluate(self.coefficients, tile), x, tile_rows(row_length)
        )

    def covers(self, x: Points) -> Bool[Array, " n"]:
        return self.basis.contains(x)


class Shortcut(eqx.Module):
    """A way to write `kernel(x, centres) @ columns` as a series in `x`."""

    @abc.abstractmethod
    def series(
        self, kernel: Kernel, centres: Points, columns: Float[Array, "T functions"]
    ) -> Series | None: ...


def only_if(holds: Array, series: Any) -> Series:
    """The series on a box, or unless it `holds`, one that covers no point."""
    low, high = series.basis.low, series.basis.high
    return eqx.tree_at(lambda s: s.basis.high, series, jnp.where(holds, high, 2 * low - high))
