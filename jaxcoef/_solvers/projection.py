"""A rough kernel on a line, projected on its leading singular functions.

A coarser projection shows the effect of a tail that decays. It cannot show a spike on the diagonal,
which both miss alike. With `E` the Gram matrix less its projection, the fitted values lack
`E coef`, and the coefficients lack `E' residual / (lam T**2)`. Mean squares of `E` size both.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._core.checks import Box
from .._core.numerics import einsum, nonzero
from .._kernels.algebra import Kernel
from .._kernels.gram import gram_matrix
from .._sampling.source import Source
from .base import Approximation
from .derivative import Lams
from .expansion import expand_rough
from .factors import ChebyshevFactors
from .fits import Fit
from .streamed import Expanding, OnExpansion

MAX_TERMS = 1024
_ROWS, _COLUMNS = 256, 4096


class Misfit(Approximation):
    # The mean squares of `E`, on its diagonal and off it.
    diagonal: Float[Array, ""]
    others: Float[Array, ""]

    def missed_in_fitted(self, fit: Fit, size: Any, lams: Lams, power: int, residual: Lams) -> Lams:
        size = size.astype(lams.dtype)
        by_row = self.diagonal + size * self.others
        coef = fit.coef_size if power == 2 else residual / (lams * size)
        return jnp.sqrt(by_row) * coef + (power == 2) * by_row / (lams * size**2) * residual

    def missed_in_error(
        self, fit: Fit, size: Any, lams: Lams, power: int, noise: Any, error: Lams
    ) -> Lams:
        """New points meet no diagonal, so most of it is of second order."""
        size, residual = size.astype(lams.dtype), jnp.hypot(noise, error)
        by_row = self.diagonal + size * self.others
        coef = fit.coef_size if power == 2 else residual / (lams * size)
        if power == 1:
            spikes = size * self.others * coef**2 / nonzero(2 * error)
            return jnp.sqrt(self.diagonal) / (lams * size) * error + spikes
        lacking = jnp.sqrt(by_row) * residual / (lams * size**2)
        spikes = size * self.others * (coef**2 + lacking**2) / nonzero(2 * error)
        return jnp.sqrt(self.diagonal) * coef + by_row / (lams * size**2) * error + spikes


class OnProjection(Expanding):
    coarser: OnExpansion
    tol: float = eqx.field(static=True)
    misfit: Misfit | None = None

    @classmethod
    def of(
        cls, kernel: Kernel, box: Box, dtype: np.dtype, terms: int, tol: float
    ) -> "OnProjection":
        with jax.core.eval_context():
            fine, coarse = (expand_rough(kernel, box, dtype, n) for n in (terms, terms // 2))
        return cls(fine, OnExpansion(coarse), tol)

    def refined(self, kernel: Kernel) -> "OnProjection | None":
        """The same with twice the terms, if there is room."""
        basis = self.expansion.basis
        if 2 * basis.panels > MAX_TERMS:
            return None
        with jax.core.eval_context():
            box = np.asarray(basis.low), np.asarray(basis.high)
            finer = expand_rough(kernel, box, box[0].dtype, 2 * basis.panels)
        return OnProjection(finer, OnExpansion(self.expansion), self.tol)

    def set_up(self, kernel: Kernel, source: Source) -> "OnProjection":
        factors, pilot = self.factorized(kernel, source), source.pilot()
        squares = _mean_squares(*lax.stop_gradient((kernel, factors, pilot.x)), pilot.size)
        misfit = Misfit(self.tol, self.coarser.set_up(kernel, source), *squares)
        return dataclasses.replace(self, factors=factors, misfit=misfit)

    @property
    def approximation(self) -> Misfit | None:
        return self.misfit


@jax.jit
def _mean_squares(kernel: Kernel, factors: ChebyshevFactors, x: Array, size: Array) -> tuple:
    """From some rows and columns among the first `size` points."""
    count = min(len(x), _COLUMNS)
    columns = (jnp.arange(count, dtype=x.dtype) / count * size).astype(int)
    rows = columns[:: max(count // _ROWS, 1)]
    expanded = einsum("nr,mr->nm", factors.phi(x[rows]), factors.psi(x[columns]))
    squares = jnp.square(gram_matrix(kernel, x[rows], x[columns]) - expanded)
    same = rows[:, None] == columns[None]
    return squares.mean(where=same), jnp.nan_to_num(squares.mean(where=~same))
