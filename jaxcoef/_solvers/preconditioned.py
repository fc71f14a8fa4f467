"""The equations of a large fit, by preconditioned block passes, and by Krylov where those fail."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .._core import hardware, tolerances
from .._core.filters import TIKHONOV, Filter
from .._core.numerics import nonzero, norm
from .._core.transforms import map_rows
from .._core.workarounds import any_in_batch
from .._kernels.operator import Skeleton, Tiled
from .base import Job
from .derivative import Lams, Path, Powers
from .krylov_systems import KrylovRidge
from .runs import LANES, unit_rows
from .sketch import rough_norm, sketch
from .spectrum import survives_squaring
from .subspace import Rows, galerkin, width


def pays(rows: int, centres: int) -> bool:
    """Whether passes over the matrix cost far more than the sketch and the small solves."""
    return min(rows, centres) >= 1024 and rows * centres >= hardware.current().slow_pass_entries


def sketch_rank(rows: int, centres: int, dtype: np.dtype) -> int:
    affordable = hardware.memory() / 32 / ((rows + centres) * dtype.itemsize)
    return hardware.power_of_two(min(min(rows, centres) / 32, 256, max(affordable, 16)))


def most_passes(rows: int, centres: int, directions: int, dtype: np.dtype) -> int:
    """Each adds to the cost of every later one, which a small matrix would feel."""
    affordable = hardware.memory() / 16 / (directions * centres * dtype.itemsize)
    return int(np.clip(min(rows / 256, affordable), 8, 40))


def likely_passes(job: Job) -> float | None:
    """In units of a plain pass, or None if the plain run is likely to take over."""
    is_served = job.krylov_steps < 150 and not job.smallest_lam < tolerances.NORMAL_FLOOR(job.dtype)
    return 3 + job.krylov_steps / 3 if is_served else None


def numbers(job: Job) -> float:
    """Roughly those that the sketch, the subspace and the residuals hold."""
    rank, lanes = sketch_rank(job.size, job.columns, job.dtype), min(job.outputs, LANES)
    directions = width(Filter(count=2), job.lams, lanes)
    subspace = 2 * directions * most_passes(job.size, job.columns, directions, job.dtype)
    by_centre = 2 * rank + subspace + 8 * job.lams * lanes
    return 128.0 * rank**2 + 2 * rank * job.size + by_centre * job.columns


class PreconditionedRidge(KrylovRidge):
    # What the sketch reads, whichever form `gram` takes.
    tiled: Tiled

    def _powers(self, lam: Lams, filter: Filter) -> Powers:
        def by_blocks() -> tuple[Powers, Array]:
            g = self.gram.transposed_times(self.y.T * self.weights[:, None]) * self.columns[:, None]
            # An error in `t` moves any prediction by about `|A|` times itself, at most.
            powers, converged, size = self._run(g.T[None], 3 * norm(self.weighted_y()), lam, filter)
            return (powers, self.status(size, lam)), converged

        return self._or_plainly(by_blocks, partial(KrylovRidge._powers, self, lam, filter), lam)

    def _inverse(self, values: Path, lam: Lams) -> Path:
        def by_blocks() -> tuple[Path, Array]:
            powers, converged, _ = self._run(
                values, jnp.full_like(self.y[:, 0], jnp.inf), lam, TIKHONOV
            )
            return powers[0], converged

        return self._or_plainly(by_blocks, partial(KrylovRidge._inverse, self, values, lam), lam)

    def _or_plainly(self, by_blocks: Callable, plainly: Callable, lam: Lams) -> Any:
        if isinstance(self.gram, Skeleton):
            return plainly()
        # Under `jit` it is traced once, for its shapes and for the condition.
        by_blocks = jax.jit(by_blocks)
        failed = jax.tree.map(jnp.zeros_like, jax.eval_shape(by_blocks))
        mu = lam / rough_norm(self.tiled, self.weights, self.columns) ** 2
        found, converged = lax.cond(any_in_batch(~survives_squaring(mu)), lambda: failed, by_blocks)
        return lax.cond(any_in_batch(~converged), plainly, lambda: found)

    def _run(self, g: Path, scales: Array, lam: Lams, filter: Filter) -> tuple[Array, ...]:
        sides = len(self.weights), len(self.columns)
        rough = sketch(self.tiled, self.weights, self.columns, sketch_rank(*sides, g.dtype))
        passes = most_passes(*sides, width(filter, len(lam), g.shape[1]), g.dtype)
        passes, columns = min(passes, self.forms.max_steps), self.columns[:, None] / rough.norm

        def times(rows: Rows) -> Rows:
            zero = jnp.zeros_like(g, shape=(sides[0], len(rows)))
            return (columns * self.gram.there_and_back(columns * rows.T, self.weights, zero)[1]).T

        def few_outputs(group: tuple[Array, Array]) -> tuple[Array, Array]:
            g, lengths = unit_rows(group[0].swapaxes(0, 1))
            scales, mu = group[1] * rough.norm / nonzero(lengths[0]), lam / rough.norm**2
            powers, converged = galerkin(times, rough.spectrum, g, scales, mu, filter, passes)
            return jnp.moveaxis(powers * lengths[None, ..., None], 2, 0), converged.T

        powers, converged = map_rows(few_outputs, (g.swapaxes(0, 1), scales), LANES)
        order = 2 + 2 * jnp.arange(filter.count, dtype=lam.dtype).reshape(-1, 1, 1, 1)
        return jnp.moveaxis(powers, 0, 2) / rough.norm**order, converged, rough.norm
