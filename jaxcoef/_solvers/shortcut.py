"""Ways to evaluate `sum(coef[j] * kernel(x, centres[j]))` without a sum at every point.

A shortcut reads the kernel, the centres and the coefficients that it is given, so a model whose
fields are changed or differentiated cannot give stale values.
"""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.numerics import einsum
from .._kernels.algebra import Kernel
from .._kernels.gram import Points
from .._sampling.data import Data
from .._sampling.source import Given
from .expansion import Expansion
from .factors import ExactFactors, Factors
from .series import ChebyshevSeries, Series, Shortcut, only_if

Columns = Float[Array, "T functions"]


class OwnFeatures(Shortcut):
    """Through the features of a finite-rank kernel."""

    def series(self, kernel: Kernel, centres: Points, columns: Columns) -> Series | None:
        rank = kernel.rank(centres.shape[1])
        if rank is None:
            return None
        return _summed(ExactFactors(kernel, rank, centres.dtype), centres, columns)


class Expanded(Shortcut):
    """Through an expansion, while it holds the centres and fits the kernel as well as it did."""

    expansion: Expansion
    error: Float[Array, ""]

    def series(self, kernel: Kernel, centres: Points, columns: Columns) -> Series:
        factors, basis = self.expansion.factors(kernel), self.expansion.basis
        holds = (factors.error <= 2 * self.error) & basis.contains(centres).all()
        return only_if(holds, _summed(factors, centres, columns))


class Pickled(Shortcut):
    """Through the series in a pickle of release 0.2, for the very fits that it was made from."""

    fitted: ChebyshevSeries
    kernel: Kernel
    centres: Points
    columns: Columns

    def series(self, kernel: Kernel, centres: Points, columns: Columns) -> Series | None:
        same = eqx.tree_equal((kernel, centres), (self.kernel, self.centres))
        if same is False:
            return None
        picks = (self.columns[:1] == columns[:1].T).argmax(1)
        holds = same & ((columns == self.columns[:, picks]) | jnp.isnan(columns)).all()
        return only_if(
            holds, ChebyshevSeries(self.fitted.coefficients[:, picks], self.fitted.basis)
        )


def _summed(factors: Factors, centres: Points, columns: Columns) -> Series:
    def term(block: Data) -> Array:
        return einsum("tk,tr->kr", block.y, factors.psi(block.x))

    source = Given(centres, columns, None, len(centres))
    return factors.phi.combine(source.total(term, factors.block_rows(), 0, source.size, True))
