"""A kernel projected on a grid, and what that leaves out of the kernel itself."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from ..._core.numerics import einsum
from ..._kernels.algebra import Kernel
from ..._kernels.gram import gram_matrix
from ..._sampling.data import Data
from .cores import Core, Full, Toeplitz
from .splines import Splines, SplineSeries


class Grid(eqx.Module):
    """What the host chooses. Compiled code projects whichever kernel it is given."""

    splines: Splines
    # Whether the kernel depends on `x - u` alone.
    is_stationary: bool = eqx.field(static=True)

    def core(self, kernel: Kernel) -> Core:
        return (Toeplitz if self.is_stationary else Full)(kernel, self.splines)

    def coarser(self) -> Grid:
        return Grid(self.splines.coarser(), self.is_stationary)


class Projection(NamedTuple):
    core: Core
    # What the projection lacks on the diagonal, at some of the points.
    lacking: Float[Array, " points"]
    # The root mean square of the kernel.
    size: Float[Array, ""]


def project(kernel: Kernel, grid: Grid, pilot: Data) -> Projection:
    core, some, few = grid.core(kernel), *(pilot.spread(count).x for count in (1024, 256))
    indices, values = grid.splines.rows(some)
    local = core.entries(indices[:, :, None], indices[:, None])
    lacking = jax.vmap(kernel)(some, some) - einsum("na,nab,nb->n", values, local, values)
    squares = jnp.square(gram_matrix(jax.lax.stop_gradient(kernel), few, few))
    return Projection(core, lacking, jnp.sqrt(jax.lax.stop_gradient(squares.mean())))


def off_diagonal(kernel: Kernel, grid: Grid, core: Core, pilot: Data, count: int) -> Array:
    """What is left out of `count` rows of the matrix, with 0 on its diagonal."""
    splines, x, rows = grid.splines, pilot.x, pilot.places(count)
    picks = splines.rows(x[rows]).transposed_times(jnp.eye(len(rows), dtype=x.dtype), splines.terms)
    projected = SplineSeries(core.transposed_times(picks), splines)(x)
    return (gram_matrix(kernel, x[rows], x) - projected.T).at[np.arange(len(rows)), rows].set(0)


def probe_rows(splines: Splines) -> int:
    return int(np.clip(2**23 // splines.terms, 32, 128))
