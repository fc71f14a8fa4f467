"""The solver that `LowRank(tol=...)` becomes for a kernel that has no exact expansion."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from ..._core import hardware, tolerances
from ..._core.checks import is_traced
from ..._core.numerics import matmul, nonzero
from ..._core.status import Status
from ..._kernels.algebra import Kernel
from ..._kernels.pairwise import Points
from ..._sampling.data import Data
from ..._sampling.source import Sample, Source
from ..base import Job, Solver, unless_outside
from ..dense import Modes
from ..derivative import Lams, Path, solve
from ..fits import Fit, Nodes, OverCentres, Values, streamed_sum, where_covered
from ..runs import LANES, capacity
from .cores import pair_orders
from .equations import GridKernelRidge, GridRidge, Means, SymmetricGridRidge
from .estimate import Misfit, bound_from_exact_rows
from .projection import Grid, Projection, project
from .resolution import Survey
from .shortcut import Gridded
from .splines import CellSums, Rows, SplineSeries
from .stationary import is_symmetric

_PILOT_POINTS = 2**14
# A program with room for only a short run compiles in less time and memory.
_SHORT_RUN, MAX_STEPS = 192, 1024


class GridSums(NamedTuple):
    squares: CellSums
    cross: CellSums
    energy: Float[Array, " outputs"]
    outside: Float[Array, ""]


class OnGrid(Solver):
    streams: ClassVar[bool] = True
    takes_filters: ClassVar[bool] = True
    grid: Grid
    tol: float = eqx.field(static=True)
    # Whether `tol` holds at every point of the box, as it must where no one asked for it.
    is_uniform: bool = eqx.field(static=True, default=False)
    max_steps: int = eqx.field(static=True, default=MAX_STEPS)
    is_symmetric: bool = eqx.field(static=True, default=False)
    # After `set_up`.
    projection: Projection | None = None
    misfit: Misfit | None = None

    @property
    def name(self) -> str:
        return "LowRank"

    @property
    def tolerance(self) -> float:
        return self.tol

    @property
    def approximation(self) -> Misfit | None:
        return self.misfit

    @property
    def has_smooth_fits(self) -> bool:
        return True

    def for_job(self, kernel: Kernel, source: Source, box: Any, job: Job) -> OnGrid:
        symmetric = self.grid.is_stationary and job.power == 2 and not is_traced(kernel, self)
        if symmetric:
            with jax.core.eval_context():
                symmetric = bool(is_symmetric(kernel, self.grid.splines))
        solver = dataclasses.replace(self, is_symmetric=symmetric)
        # Only a study is sure to try again if a short run is not enough.
        is_short = job.is_study and 2 * solver._steps(job) < _SHORT_RUN
        return dataclasses.replace(solver, max_steps=_SHORT_RUN if is_short else MAX_STEPS)

    def mended(self, cause: Status, kernel: Kernel, source: Source, job: Job) -> OnGrid | None:
        if cause == Status.OUT_OF_STEPS and (self.max_steps < MAX_STEPS or self.is_symmetric):
            return dataclasses.replace(self, max_steps=MAX_STEPS, is_symmetric=False)
        if cause != Status.ABOVE_TOLERANCE:
            return None
        box = self.grid.splines.low, self.grid.splines.high
        grid = Survey.of(kernel, source, box, job.size).refined(self.grid, job)
        if grid is None:
            return None
        return dataclasses.replace(
            self, grid=grid, is_symmetric=self.is_symmetric and grid.is_stationary
        )

    def set_up(self, kernel: Kernel, source: Source) -> OnGrid:
        source.require_like(self.grid.splines.low)
        return _set_up(self, kernel, source.pilot(_PILOT_POINTS))

    def sums(self, block: Data, power: int) -> GridSums:
        splines = self.grid.splines
        return GridSums(
            splines.sums(block.x, block.distinct_weights.T, 4),
            splines.sums(block.x, block.weighted_y, 2),
            (block.weighted_y * block.y).sum(0),
            jnp.where(splines.contains(block.x), 0, block.counted).sum(),
        )

    def block_rows(self, lanes: int) -> int:
        """Each block adds a whole table to the totals, so it needs many rows for each cell."""
        rows = 16 * math.prod(self.grid.splines.cells), hardware.tile_rows(32 * lanes)
        return hardware.power_of_two(max(min(rows[0], 2**18), rows[1]))

    def covers(self, points: Points) -> Array:
        return self.grid.splines.contains(points).all()

    def tabulate(self, points: Points) -> Rows:
        return self.grid.splines.rows(points)

    def solve(self, sample: Sample, lams: Lams) -> Fit:
        # Weights on the rows alone would spoil the symmetry.
        symmetric = self.is_symmetric and not sample.source.has_weights
        system = self._system(SymmetricGridRidge if symmetric else GridRidge, sample, 2)
        t, status = solve(system, lams, sample.filter)
        weights, size = system.fitted(t)

        def t_at(data: Data) -> Values:
            z, shares = system.split(t)
            return self._series(z)(data.x) + matmul(data.y, shares.reshape(-1, shares.shape[-1]).T)

        return self._fit(sample, lams, 2, system.nugget, status, weights, t_at, size)

    def kernel_ridge(self, sample: Sample, lams: Lams) -> Fit:
        system = self._system(GridKernelRidge, sample, 1)
        weights, status = solve(system, lams)

        def t_at(data: Data) -> Values:
            residual = jnp.tile(data.y, (1, len(lams))) - self._series(weights)(data.x)
            shifts = jnp.repeat(lams + system.nugget, data.y.shape[1])
            return residual * jnp.outer(data.row_weights / nonzero(data.centre_weights), 1 / shifts)

        return self._fit(sample, lams, 1, system.nugget, status, weights, t_at)

    def modes(self, clean: Sample, noisy: Sample) -> Modes:
        """By an SVD of the matrix in an orthonormal basis of the splines' span."""
        system, size = self._system(GridRidge, clean, 2), clean.size.astype(clean.source.dtype)
        eye = jnp.eye(self.grid.splines.terms, dtype=size.dtype)
        gram, weighted = (lax.map(self._means(s).rows.times, eye) for s in (clean, noisy))
        h, vectors = jnp.linalg.eigh(jnp.nan_to_num(gram))
        kept = h > 16 * jnp.finfo(h.dtype).eps * h[-1]
        root, inverse = (vectors * jnp.where(kept, jnp.abs(h) ** p, 0)[None] for p in (0.5, -0.5))
        images = system.core.times(root)
        matrix = jnp.nan_to_num(matmul(root.T, images) + system.nugget * eye)
        u, s, vt = jnp.linalg.svd(matrix)
        series, left = self._series(matmul(images, vt.T * s[None]).T), matmul(inverse, u)
        return Modes(
            InSplines(jnp.zeros(len(s), jnp.int8), series),
            s**2,
            matmul(system.means.cross[0], left),
            matmul(left.T, matmul(weighted, left)) / size,
        )

    def seconds(self, job: Job) -> float:
        splines, dim = self.grid.splines, job.dim
        terms, steps = splines.terms, min(self._steps(job), MAX_STEPS)
        product = 12 * 2**dim * terms if self.grid.is_stationary else 0.5 * terms**2
        products = 1 if self.is_symmetric else job.power
        step = products * (product + 0.5 * 5**dim * terms) + 0.6 * steps * terms
        per_row = 50 + 5**dim + 3**dim * job.outputs
        nanoseconds = 5e6 + per_row * job.size + 1.3 * steps * step * job.outputs
        nanoseconds += job.needs_modes * 0.5 * terms**3
        if not job.nodes:
            # A single fit bears its own check, and its own projection.
            pairs = terms**2 * math.prod(pair_orders(splines.cells)) ** dim
            values = 2e7 if self.grid.is_stationary else pairs
            nanoseconds += 2 * values + job.size * (400 + 30 * job.lams * job.outputs)
        return hardware.seconds(nanoseconds, job.dtype, gpu_gain=30)

    def memory(self, job: Job) -> float:
        terms, lanes = self.grid.splines.terms, min(job.outputs, LANES)
        columns = job.lams * job.outputs
        numbers = 6 * (5**job.dim + 3**job.dim * job.outputs) + (4 + 2**job.dim) * columns
        numbers += 1.3 * lanes * capacity(self.max_steps, terms, lanes, job.dtype)
        numbers += terms * (8 * job.needs_modes + 2 * (not self.grid.is_stationary))
        rows = (not job.nodes) * 5.0 * job.size * columns
        return (numbers * terms + rows + 3 * self.max_steps**2) * job.dtype.itemsize

    def _steps(self, job: Job) -> float:
        return job.krylov_steps ** (0.75 if self.is_symmetric else 1)

    def _means(self, sample: Sample) -> Means:
        splines, sums = self.grid.splines, sample.sums
        size = sample.size.astype(sums.energy.dtype)
        grams = splines.gram(sums.squares / size)
        return Means(grams[0], grams[-1], splines.cross(sums.cross / size), sums.energy / size)

    def _system(self, kind: Any, sample: Sample, power: int) -> Any:
        assert self.projection
        (core, lacking, size), means = self.projection, self._means(sample)
        # Weights take `y` out of the span that the nugget keeps.
        nugget = lacking.mean() / sample.size.astype(size.dtype) * (not sample.source.has_weights)
        # The splines add up to 1, so these are the mean weights.
        weights = [lax.stop_gradient(gram.bands.sum()) for gram in (means.rows, means.centres)]
        scale = nonzero(size**power * math.prod(weights[:power]))
        # A study's `tol` is relative to an error, which may be far smaller than `y`.
        stop = float(np.clip(1e-5 * self.tol, *tolerances.GRID_STOPS(size.dtype)))
        return kind(core, nugget, means, scale, stop, self.floor(size.dtype), self.max_steps)

    def floor(self, dtype: np.dtype) -> float:
        """The least `lam` over the matrix's squared norm, at which rounding is well below `tol`."""
        eased = tolerances.MOMENTS_FLOOR(dtype) * min(tolerances.ACCURACY(dtype) / self.tol, 1)
        return max(eased, tolerances.GRID_FLOOR(dtype))

    def _series(self, weights: Path) -> SplineSeries:
        return SplineSeries(weights.reshape(-1, weights.shape[-1]).T, self.grid.splines)

    def _fit(
        self,
        sample: Sample,
        lams: Lams,
        power: int,
        nugget: Array,
        status: Array,
        weights: Path,
        t_at: Callable[[Data], Values],
        size: Any = None,
    ) -> Fit:
        """`t_at(data)` gives `T` times the coefficients of any rows, before a repeat's weight."""
        status, series = unless_outside(sample, status), self._series(weights)

        def coef(data: Data, t: Values) -> Values:
            return t * (data.centre_weights / sample.size.astype(t.dtype))[:, None]

        if not sample.wants_coef:
            summed = streamed_sum(sample, lambda block: coef(block, t_at(block)), 4096)
            return InSplines(status, series, summed, coef_size=size)
        data = sample.whole()
        t = t_at(data)
        known = lams if power == 2 and sample.filter.order == 1 else None
        bound = bound_from_exact_rows(sample.kernel, data, t, series(data.x), nugget, known)
        columns = coef(data, t).T.reshape(*weights.shape[:2], -1)
        shortcut = Gridded(self.grid, self.tol)
        return OverCentres(sample.kernel, data.x, columns, status, series, shortcut, bound)


class InSplines(Fit):
    """Functions on the grid, from a sample that was not kept."""

    series: SplineSeries
    # The sum over the centres, for points outside the box.
    summed: Any = None

    def at(self, nodes: Nodes) -> Values:
        if nodes.table is not None:
            return nodes.table.times(self.series.coefficients)
        return where_covered(self.series, nodes.points, lambda: self.summed(nodes.points))


@jax.jit
def _set_up(solver: OnGrid, kernel: Kernel, pilot: Data) -> OnGrid:
    splines, pilot = solver.grid.splines, lax.stop_gradient(pilot)
    inside = jnp.clip(pilot.x, splines.low[None], splines.high[None])
    pilot, fixed = Data(inside, pilot.y, None, pilot.size), lax.stop_gradient(kernel)
    grids = solver.grid, solver.grid.coarser()
    fine, coarse = project(kernel, grids[0], pilot), project(fixed, grids[1], pilot)
    rival = dataclasses.replace(solver, grid=grids[1], projection=coarse)
    misfit = Misfit.of(solver.tol, rival, fixed, *lax.stop_gradient((grids, (fine, coarse))), pilot)
    if solver.is_uniform:
        misfit = dataclasses.replace(misfit, everywhere=splines.knots())
    return dataclasses.replace(solver, projection=fine, misfit=misfit)
