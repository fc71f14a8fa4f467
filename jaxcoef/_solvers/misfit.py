"""What a rough expansion leaves out of the kernel itself, and what that does to a fit.

A coarser expansion shows the effect of a tail that decays. It cannot show a spike on the diagonal,
which both miss alike. With `E` the Gram matrix less its expansion, the fitted values lack `E coef`,
and the coefficients lack `E' residual / (lam T**2)`. Mean squares of `E` give the size of both.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._core.numerics import einsum, nonzero
from .._kernels.algebra import Kernel
from .._kernels.gram import Points, gram_matrix
from .factors import Factors

_ROWS, _COLUMNS = 256, 4096


class Misfit(NamedTuple):
    """Mean squares of `E`, on its diagonal and off it."""

    diagonal: Float[Array, ""]
    others: Float[Array, ""]

    @classmethod
    def of(cls, kernel: Kernel, factors: Factors, x: Points, size: Array | int) -> "Misfit":
        """From some rows and columns among the first `size` points."""
        kernel, factors, x = lax.stop_gradient((kernel, factors, x))
        count = min(len(x), _COLUMNS)
        columns = (jnp.arange(count, dtype=x.dtype) / count * size).astype(int)
        rows = columns[:: max(count // _ROWS, 1)]
        expanded = einsum("nr,mr->nm", factors.phi(x[rows]), factors.psi(x[columns]))
        squares = jnp.square(gram_matrix(kernel, x[rows], x[columns]) - expanded)
        same = rows[:, None] == columns[None]
        return cls(squares.mean(where=same), jnp.nan_to_num(squares.mean(where=~same)))

    def in_fitted(self, size: Array, lam: Array, coef: Array, residual: Array) -> Array:
        """The root mean square change in the fitted values, from those of `coef` and `residual`."""
        by_row = self.diagonal + size * self.others
        return jnp.sqrt(by_row) * coef + by_row / (lam * size**2) * residual

    def in_error(self, size: Array, lam: Array, coef: Array, noise: Array, error: Array) -> Array:
        """The change in the L2 error. New points meet no diagonal, so most is of second order."""
        by_row = self.diagonal + size * self.others
        lacking = jnp.sqrt(by_row) * jnp.hypot(noise, error) / (lam * size**2)
        spikes = size * self.others * (coef**2 + lacking**2) / nonzero(2 * error)
        return jnp.sqrt(self.diagonal) * coef + by_row / (lam * size**2) * error + spikes
