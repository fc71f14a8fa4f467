"""A kernel written as `phi(x) @ psi(u)`, and the sums over a sample that a fit needs of it."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core import tolerances
from .._core.hardware import on_cpu, power_of_two, tile_rows
from .._core.numerics import einsum, matmul
from .._kernels.algebra import Kernel
from .._sampling.data import Data
from .moments import MixedMoments, Moments
from .series import ChebyshevSeries, FeatureSeries, Series


class Sums(NamedTuple):
    """What is kept of a sample. Sums over blocks add."""

    squares: Array
    cross: Array
    outside: Float[Array, ""]

    def over(self, size: Array) -> Sums:
        return jax.tree.map(lambda total: total / size.astype(total.dtype), self)


class Factors(eqx.Module):
    phi: eqx.AbstractVar[Series]
    psi: eqx.AbstractVar[Series]

    @abc.abstractmethod
    def sums(self, block: Data, power: int) -> Sums:
        """For `moments` if `power` is 2, and for `mixed_moments` if it is 1."""

    @abc.abstractmethod
    def moments(self, means: Sums) -> Moments: ...

    @abc.abstractmethod
    def mixed_moments(self, means: Sums) -> MixedMoments: ...

    @abc.abstractmethod
    def smallest_lam(self, power: int) -> Float[Array, ""] | float:
        """Below this, the error of the factors would show in the fit."""

    @property
    @abc.abstractmethod
    def row_length(self) -> int:
        """Roughly how many numbers `sums` holds for each point."""

    def block_rows(self, lanes: int = 1) -> int:
        """A CPU's block should stay in cache. A GPU's, over all lanes, should outlast a launch."""
        if on_cpu():
            return max(256, min(4096, 2**20 // self.row_length))
        return max(256, power_of_two(2 * tile_rows(max(self.row_length, 32) * lanes)))


class ExactFactors(Factors):
    """A finite-rank kernel's own features. A point costs `rank**2`."""

    phi: FeatureSeries
    psi: FeatureSeries

    def __init__(self, kernel: Kernel, rank: int, dtype: np.dtype) -> None:
        self.phi, self.psi = (FeatureSeries(jnp.eye(rank, dtype=dtype), kernel, s) for s in (0, 1))

    def sums(self, block: Data, power: int) -> Sums:
        phi, psi = jax.vmap(self.phi.kernel.features)(block.x)
        left = phi if power == 2 else psi
        squares = [einsum("nr,ns->rs", left, phi * block.row_weights[:, None])]
        if power == 2:
            squares.append(einsum("nr,ns->rs", psi, psi * block.centre_weights[:, None]))
        return Sums(jnp.stack(squares), matmul(block.weighted_y.T, left), jnp.zeros((), phi.dtype))

    def moments(self, means: Sums) -> Moments:
        left, right = means.squares
        return Moments(left, right, means.cross)

    def mixed_moments(self, means: Sums) -> MixedMoments:
        return MixedMoments(means.squares[0], means.cross)

    def smallest_lam(self, power: int) -> float:
        return 0.0

    @property
    def row_length(self) -> int:
        return len(self.phi.coefficients)


class ChebyshevFactors(Factors):
    """An expansion on a box. A point's cost does not depend on the rank."""

    phi: ChebyshevSeries
    psi: ChebyshevSeries
    # The kernel's largest value, and the largest difference from it that was found.
    largest: Float[Array, ""]
    difference: Float[Array, ""]

    @property
    def error(self) -> Float[Array, ""]:
        return self.difference + tolerances.EXPANSION_ROUNDING(self.largest.dtype) * self.largest

    def sums(self, block: Data, power: int) -> Sums:
        basis = self.phi.basis
        return Sums(
            basis.sums(block.x, block.distinct_weights, squared=True),
            basis.sums(block.x, block.weighted_y.T, squared=False),
            jnp.where(basis.contains(block.x), 0, block.counted).sum(),
        )

    def block_rows(self, lanes: int = 1) -> int:
        # In a plane, a CPU's tables of polynomials should stay in the cache of one core.
        is_plane = len(self.phi.basis.orders) == 2
        return 512 if is_plane and on_cpu() else super().block_rows(lanes)

    def moments(self, means: Sums) -> Moments:
        basis, phi, psi = self.phi.basis, self.phi.coefficients, self.psi.coefficients
        return Moments(
            basis.gram(means.squares[0], phi, phi),
            basis.gram(means.squares[-1], psi, psi),
            matmul(means.cross.reshape(len(means.cross), -1), phi),
        )

    def mixed_moments(self, means: Sums) -> MixedMoments:
        phi, psi = self.phi.coefficients, self.psi.coefficients
        cross = matmul(means.cross.reshape(len(means.cross), -1), psi)
        return MixedMoments(self.phi.basis.gram(means.squares[0], psi, phi), cross)

    def smallest_lam(self, power: int) -> Float[Array, ""]:
        # The floor of kernel ridge is the same for every solver, and its equation flags that.
        floor = tolerances.MOMENTS_FLOOR(self.largest.dtype) * self.largest**2 * (power == 2)
        return jnp.maximum(self.disturbed_below(power), floor)

    def disturbed_below(self, power: int) -> Float[Array, ""]:
        """A kernel that is off by `error` moves predictions by `error / lam**(1 / power)`."""
        # The floor of kernel ridge already allows for a difference that is only rounding.
        error = self.difference if power == 2 else 3 * self.difference - 2 * self.error
        return (jnp.maximum(error, 0) / tolerances.ACCURACY(error.dtype)) ** power

    @property
    def row_length(self) -> int:
        orders = self.phi.basis.orders
        return 2 * orders[0] if len(orders) == 1 else 5 * (2 * max(orders)) ** (len(orders) - 1)
