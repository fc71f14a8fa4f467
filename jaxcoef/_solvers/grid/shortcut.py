"""Predicting through the grid, from a model's own kernel, centres and coefficients."""

import equinox as eqx
from jax import lax
from jaxtyping import Array

from ..._core.numerics import norm
from ..._kernels.algebra import Kernel
from ..._kernels.pairwise import Points
from ..._sampling.data import Data
from ..._sampling.source import Given
from ..series import Series, Shortcut, Values, only_if
from .estimate import exact_rows
from .projection import Grid
from .splines import SplineSeries

_CHECKED_ROWS = 32


class Gridded(Shortcut):
    """It holds while the grid contains the centres, and matches the exact sum at some of them."""

    grid: Grid
    tol: float = eqx.field(static=True)

    def series(self, kernel: Kernel, centres: Points, columns: Values) -> Series:
        splines, source = self.grid.splines, Given(centres, columns, None, len(centres))

        def term(block: Data) -> Array:
            return splines.rows(block.x).transposed_times(block.y, splines.terms)

        moments = source.total(term, max(splines.terms, 4096), 0, len(centres), True)
        series = SplineSeries(self.grid.core(kernel).times(moments), splines)
        some = source.pilot(_CHECKED_ROWS).x
        exact = exact_rows(*lax.stop_gradient((kernel, some, centres, columns)))
        is_off = norm(lax.stop_gradient(series(some)) - exact, 0) > 2 * self.tol * norm(exact, 0)
        return only_if(~is_off.any() & splines.contains(centres).all(), series)
