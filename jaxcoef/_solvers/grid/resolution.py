"""On the host: what kind of core a kernel needs, and how many cells along each axis."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._core import hardware
from ..._core.checks import Box
from ..._kernels.algebra import Kernel
from ..._kernels.gram import gram_matrix
from ..._sampling.source import Source
from ..base import Job
from .projection import Grid
from .splines import Splines
from .stationary import is_stationary

# The cells to start from, by dimension, for a kernel of `x - u` and for any other.
_USUAL_CELLS = {True: {1: 512, 2: 48**2, 3: 16**3}, False: {1: 256, 2: 32**2, 3: 12**3}}
MAX_CELLS = 2**18
# A full core has the square of this many entries, and a factorization takes their cube in time.
_MOST_FULL_TERMS, _MOST_FACTORIZED_TERMS = {1: 4098, 2: 17_000, 3: 18_000}, 4400
_GROWTH, _FEWEST, _LONG = 3, 4, 2**18
_ROWS, _COLUMNS = 256, 1024


class Survey(NamedTuple):
    """A kernel on a box, and points that show where the sample lies."""

    kernel: Kernel
    low: np.ndarray
    high: np.ndarray
    points: np.ndarray
    is_stationary: bool
    # The root mean square of the kernel.
    size: float

    @classmethod
    def of(cls, kernel: Kernel, source: Source, box: Box, size: int) -> Survey:
        low, high = (np.asarray(corner, source.dtype) for corner in box)
        points = _uniform(low, high, _ROWS + _COLUMNS)
        with jax.core.eval_context():
            if not source.is_traced and len(x := source.pilot(len(points), size).x) == len(points):
                points = np.random.default_rng(0).permutation(np.clip(np.asarray(x), low, high))
            box_alone = Splines(low, high, (1,) * len(low))
            rms = np.sqrt(np.square(gram_matrix(kernel, points[:_ROWS], points[:_ROWS])).mean())
            return cls(kernel, low, high, points, bool(is_stationary(kernel, box_alone)), rms)

    def grid(self, job: Job, tol: float, fewest: int | None = None) -> tuple[Grid, float]:
        """The coarsest grid that is likely to meet `tol`, and by what factor it may miss."""
        dim = len(self.low)
        # A long sample has a small error, in which the splines' own error soon shows.
        is_long = self.is_stationary and dim == 3 and job.nodes and job.size >= _LONG
        fewest = fewest or _USUAL_CELLS[self.is_stationary][dim] * (_GROWTH if is_long else 1)
        return self._grown([_FEWEST] * dim, fewest, job, tol)

    def refined(self, grid: Grid, job: Job) -> Grid | None:
        cells = grid.splines.cells
        finer = self._grown(list(cells), _GROWTH * math.prod(cells), job, math.inf)[0]
        return finer if finer.splines.terms > 1.4 * grid.splines.terms else None

    def _grown(self, cells: list[int], fewest: int, job: Job, tol: float) -> tuple[Grid, float]:
        """Cells go to the axis along which the kernel is roughest at their width."""
        if len(cells) == 1:
            while cells[0] < fewest and self._holds([_next(cells[0])], job):
                cells = [_next(cells[0])]
        rough = np.array([self._roughness(axis, count) for axis, count in enumerate(cells)])
        while (excess := self._excess(cells, rough, job, tol)) > 1 or math.prod(cells) < fewest:
            # Where the kernel gives no lead, the axis with the fewest cells comes first.
            axis = int(np.argmax((rough + 1e-300) * (1 + 1 / np.array(cells))))
            finer = [_next(count) if a == axis else count for a, count in enumerate(cells)]
            if not self._holds(finer, job):
                break
            cells, rough[axis] = finer, self._roughness(axis, finer[axis])
        splines = Splines(self.low, self.high, tuple(cells))
        return Grid(splines, self.is_stationary), excess

    def _excess(self, cells: list[int], rough: np.ndarray, job: Job, tol: float) -> float:
        """Roughly the error over `tol`. It only picks a start: every fit is checked afterwards."""
        lam = float(np.nan_to_num(job.smallest_lam, nan=1e-6))
        misfit, knee = float(np.linalg.norm(rough)), lam ** (1 / job.power)
        if not job.nodes:
            # The residuals add up at random, and the solve amplifies them.
            return misfit / (knee * job.size**0.5) / tol
        scaled = (self.points - self.low) / (self.high - self.low) * cells
        counts = np.unique(scaled.astype(int), axis=0, return_counts=True)[1]
        crowding = max(float(counts @ (counts - 1)) / len(scaled) ** 2, 1 / math.prod(cells))
        # The largest singular value that the grid leaves out should lie well below the knee.
        return (misfit * crowding**0.5 / knee) ** 2 / (0.4 * tol)

    def _roughness(self, axis: int, count: int) -> float:
        step = np.eye(len(self.low))[axis] * (self.high - self.low) / count
        starts = np.clip(self.points - 2 * step, self.low, self.high - 4 * step)
        arrays = (array.astype(self.low.dtype) for array in (self.points, starts, step))
        with jax.core.eval_context():
            return float(np.nan_to_num(_fourth_difference(self.kernel, *arrays)))

    def _holds(self, cells: list[int], job: Job) -> bool:
        terms, room = math.prod(c + 2 for c in cells), hardware.memory() / 4 / job.dtype.itemsize
        if job.needs_modes and terms > _MOST_FACTORIZED_TERMS:
            return False
        if not self.is_stationary and (terms > _MOST_FULL_TERMS[len(cells)] or 2 * terms**2 > room):
            return False
        return math.prod(cells) <= MAX_CELLS and 6 * 5 ** len(cells) * terms <= room


def _next(count: int) -> int:
    """4, 6, 8, 12, 16 and so on. All are even, and so have a grid with half the cells."""
    return count * 4 // 3 if count % 3 == 0 else count * 3 // 2


def _uniform(low: np.ndarray, high: np.ndarray, count: int) -> np.ndarray:
    unit = np.random.default_rng(0).random((count, len(low)))
    return np.minimum((low + unit * (high - low)).astype(low.dtype), high)


@jax.jit
def _fourth_difference(kernel: Kernel, points: Array, starts: Array, step: Array) -> Array:
    """Its root mean square over pairs, which is about what splines of that step leave out."""
    moved = starts[None, :_ROWS] + jnp.arange(5, dtype=step.dtype)[:, None, None] * step[None, None]
    moved, others = moved.reshape(-1, len(step)), points[_ROWS:]
    signs = np.array([1, -4, 6, -4, 1], step.dtype)[:, None] / 16
    both = gram_matrix(kernel, moved, others), gram_matrix(kernel, others, moved).T
    squares = (jnp.square((signs * values.reshape(5, -1)).sum(0)).mean() for values in both)
    return jnp.sqrt(jnp.maximum(*squares))
