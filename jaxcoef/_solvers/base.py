"""What goes into a solver, and what comes out."""

import abc
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._core.status import Status, first_failure, flag
from .._kernels.algebra import Kernel
from .._kernels.rounding import too_coarse
from .series import Series, Shortcut


class Data(eqx.Module):
    """A sample, of which the first `size` rows count. Later rows hold harmless values."""

    x: Float[Array, "T d"]
    y: Float[Array, "T outputs"]
    weights: Float[Array, " T"] | None
    size: Int[Array, ""]
    # Whether a weight counts repeats of a row, and so of its centre too. Not for `LowRank`.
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
        return (jnp.arange(len(self.x)) < self.size).astype(self.x.dtype)

    def status(self, kernel: Kernel) -> Int[Array, ""]:
        # A bounded kernel can hide an infinite point, and moments a negative weight.
        valid = jnp.isfinite(self.x).all() & (self.weights is None or (self.weights >= 0).all())
        coarse = too_coarse(kernel, self.x, self.x)
        return first_failure(flag(~valid, Status.NOT_FINITE), flag(coarse, Status.COARSE_POINTS))


class Solution(NamedTuple):
    coef: Float[Array, "lams outputs T"]
    status: Int[Array, " lams"]
    approximation: Float[Array, " lams"]
    # A form of the fitted functions that is cheaper than the sum over centres.
    series: Series | None = None
    # How to get that form again from the coefficients.
    shortcut: Shortcut | None = None


class Job(NamedTuple):
    """The shape of a request, from which its cost follows."""

    size: int
    dim: int
    dtype: np.dtype
    smallest_lam: float
    outputs: int = 1
    replicates: int = 1
    lams: int = 1

    @property
    def result_bytes(self) -> float:
        """The data and the coefficients of a fit, and a copy of each."""
        return 2.0 * self.size * (self.dim + self.outputs * (1 + self.lams)) * self.dtype.itemsize


class Solver(eqx.Module):
    @abc.abstractmethod
    def solve(self, kernel: Kernel, data: Data, lam: Float[Array, " lams"]) -> Solution: ...

    @abc.abstractmethod
    def memory(self, job: Job) -> float:
        """Roughly the bytes that one replicate needs."""

    @abc.abstractmethod
    def seconds(self, job: Job) -> float:
        """Roughly the time that one replicate takes, from a count of operations."""

    @property
    def hours_allowed(self) -> float:
        return np.inf
