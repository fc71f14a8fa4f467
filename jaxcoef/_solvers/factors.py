"""A kernel written as `phi(x) @ psi(u)`, and the sums over a sample that a fit needs of it."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._core.hardware import on_cpu, power_of_two, tile_rows
from .._core.numerics import einsum, matmul
from .._core.status import Status, first_failure, flag
from .._kernels.algebra import Factored, Kernel
from .._kernels.gram import Points
from .derivative import Lams, Path, solve
from .moments import Moments
from .series import ChebyshevSeries, FeatureSeries, Series


class Block(NamedTuple):
    x: Points
    # Rows: the weight of each point in the loss and, if that differs, 1 where it counts at all.
    weights: Float[Array, "one_or_two n"]
    weighted_y: Float[Array, "outputs n"]


class Sums(NamedTuple):
    """What is kept of a sample. Sums over blocks add."""

    squares: Array
    cross: Array
    outside: Float[Array, ""]


class Factors(eqx.Module):
    phi: eqx.AbstractVar[Series]
    psi: eqx.AbstractVar[Series]
    # Below this, the error of the expansion would show in the fit.
    smallest_lam: eqx.AbstractVar[Float[Array, ""]]

    @abc.abstractmethod
    def sums(self, block: Block) -> Sums: ...

    @abc.abstractmethod
    def moments(self, sums: Sums) -> Moments: ...

    @property
    @abc.abstractmethod
    def row_length(self) -> int:
        """Roughly how many numbers `sums` holds for each point."""

    @abc.abstractmethod
    def joined(self) -> "Factors":
        """Factors whose `phi` is this `phi` followed by `psi`, for the moments between the two."""

    def block_rows(self, lanes: int = 1) -> int:
        """A CPU's block should stay in cache. A GPU's, over all lanes, should outlast a launch."""
        if on_cpu():
            return max(256, min(4096, 2**20 // self.row_length))
        return max(256, power_of_two(2 * tile_rows(max(self.row_length, 32) * lanes)))

    def means(self, sums: Sums, size: Array) -> Moments:
        return self.moments(jax.tree.map(lambda total: total / size.astype(total.dtype), sums))

    def solve(self, sums: Sums, size: Array, lam: Lams) -> tuple[Path, Path, Int[Array, " lams"]]:
        """The weights of `psi` in `T * coef`, and those of `phi` in the fitted function."""
        moments = self.means(sums, size)
        t, status = solve(moments, lam)
        status = first_failure(
            flag(jnp.isnan(self.smallest_lam), Status.NOT_FINITE),
            flag((sums.outside > 0) & (status != Status.NOT_FINITE), Status.OUTSIDE_BOX),
            status,
            flag(lam < self.smallest_lam, Status.BELOW_EXPANSION),
        )
        return t, matmul(t, moments.right), status


class ExactFactors(Factors):
    """A finite-rank kernel's own features. A point costs `rank**2`."""

    phi: FeatureSeries
    psi: FeatureSeries
    smallest_lam: Float[Array, ""]

    def sums(self, block: Block) -> Sums:
        phi, psi = jax.vmap(self.phi.kernel.features)(block.x)
        left = einsum("nr,ns->rs", phi, phi * block.weights[0][:, None])
        right = einsum("nr,ns->rs", psi, psi * block.weights[-1][:, None])
        return Sums(
            jnp.stack([left, right]), matmul(block.weighted_y, phi), jnp.zeros((), phi.dtype)
        )

    def moments(self, sums: Sums) -> Moments:
        return Moments(sums.squares[0], sums.squares[1], sums.cross)

    @property
    def row_length(self) -> int:
        return len(self.phi.coefficients)

    def joined(self) -> Factors:
        return exact_factors(
            _Joined(self.phi.kernel), 2 * len(self.phi.coefficients), self.smallest_lam.dtype
        )


def exact_factors(kernel: Kernel, rank: int, dtype: np.dtype) -> ExactFactors:
    phi, psi = (FeatureSeries(jnp.eye(rank, dtype=dtype), kernel, side) for side in (0, 1))
    return ExactFactors(phi, psi, jnp.zeros((), dtype))


class _Joined(Factored):
    kernel: Kernel

    def features(self, x: Array) -> tuple[Array, Array]:
        both = jnp.append(*self.kernel.features(x))
        return both, both


class ChebyshevFactors(Factors):
    """An expansion on a box. A point's cost does not depend on the rank."""

    phi: ChebyshevSeries
    psi: ChebyshevSeries
    smallest_lam: Float[Array, ""]
    # The largest difference from the kernel that was found, and at least its rounding.
    error: Float[Array, ""]

    def sums(self, block: Block) -> Sums:
        basis = self.phi.basis
        return Sums(
            basis.sums(block.x, block.weights, squared=True),
            basis.sums(block.x, block.weighted_y, squared=False),
            jnp.where(basis.contains(block.x), 0, block.weights[-1]).sum(),
        )

    def moments(self, sums: Sums) -> Moments:
        basis = self.phi.basis
        return Moments(
            basis.gram(sums.squares[0], self.phi.coefficients),
            basis.gram(sums.squares[-1], self.psi.coefficients),
            matmul(sums.cross.reshape(len(sums.cross), -1), self.phi.coefficients),
        )

    @property
    def row_length(self) -> int:
        orders = self.phi.basis.orders
        return (2 * max(orders)) ** max(len(orders) - 1, 1)

    def joined(self) -> Factors:
        both = ChebyshevSeries(
            jnp.hstack([self.phi.coefficients, self.psi.coefficients]), self.phi.basis
        )
        return ChebyshevFactors(both, both, self.smallest_lam, self.error)


def accumulate(term: Callable[[Array], Any], count: Array | int) -> Any:
    """`term(0) + ... + term(count - 1)`, compensated so that float32 survives a billion draws."""

    def add(index: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        total, lost = state
        addend = jax.tree.map(jnp.add, jax.checkpoint(term, prevent_cse=False)(index), lost)
        new = jax.tree.map(jnp.add, total, addend)
        return new, jax.tree.map(lambda a, n, t: a - (n - t), addend, new, total)

    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(term, jnp.zeros((), int)))
    return lax.fori_loop(0, count, add, (zero, zero))[0]
