"""Any replicates of one problem at every size, with failures retried by stronger solvers."""

import itertools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._core.function import stage as staged
from .._core.numerics import poison
from .._core.placement import in_threads
from .._core.status import Status
from .._montecarlo import cost
from .._montecarlo.experiment import Experiment, over_replicates
from .._montecarlo.measure import Measure
from .._solvers.features import OnFeatures
from .._solvers.low_rank import LowRank
from . import devices
from .grid import Grid
from .plan import Method, finer, stronger

SOLVER_NAMES = ("Dense", "Krylov", "LowRank", "LowRank (float64)")

_COMPILE_SECONDS = 2.0
_WORTH_RETRYING = [
    Status.OUT_OF_STEPS,
    Status.OUTSIDE_BOX,
    Status.BELOW_EXPANSION,
    Status.ABOVE_TOLERANCE,
]


class Batch(NamedTuple):
    """Arrays whose first axes are replicates and sizes."""

    error: Any
    norms: Any
    approximation: Any
    status: Any
    extras: dict[str, Any]
    # An index into `SOLVER_NAMES`.
    solver: Any


@dataclass(frozen=True)
class _Program:
    """The static part of a compiled call. Equal ones share their compilation."""

    capacity: int
    slopes: bool
    solver: int

    def __call__(self, arguments: tuple, replicates: jax.Array) -> Batch:
        experiment, measures, key, sizes, lams = arguments
        experiment = experiment.in_lanes(len(replicates))

        def one(key: jax.Array) -> Batch:
            def run(lams: jax.Array) -> Any:
                return experiment.run(key, sizes, lams, self.capacity)

            extras = {}
            if self.slopes:
                outcome, tangent = jax.jvp(run, (lams,), (jnp.ones_like(lams),))
                extras["slope"] = tangent.error
            else:
                outcome = run(lams)
            for measure in measures:
                values = measure(experiment, key, sizes, lams, self.capacity)
                if repeated := extras.keys() & values.keys():
                    raise ValueError(
                        f"two of the extras record {min(repeated)!r}; sweep once for each"
                    )
                extras |= {name: poison(v, outcome.status == 0) for name, v in values.items()}
            solver = jnp.full(len(sizes), self.solver, jnp.int8)
            return Batch(**outcome._asdict(), extras=extras, solver=solver)

        return over_replicates(one, key, replicates)


@dataclass
class _Stage:
    """Sizes that one compiled call serves."""

    method: Method
    # Into the grid's sizes, in increasing order of size.
    indices: list[int]
    program: _Program
    arguments: tuple
    lanes: int
    workers: int

    def run(self, replicates: np.ndarray) -> Batch:
        """After running out of memory, halve the batch and go on."""
        while True:
            try:
                parts = list(in_threads(self._call, self._shares(replicates), self.workers))
                return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                if self.lanes == self.workers == 1:
                    raise MemoryError(f"one replicate does not fit: {error}") from error
                self.lanes, self.workers = max(self.lanes // 2, 1), max(self.workers // 2, 1)

    def _call(self, replicates: np.ndarray) -> Batch:
        with self.method.precision():
            return devices.run_replicates(self.program, self.arguments, replicates, self.lanes)

    def _shares(self, replicates: np.ndarray) -> list[np.ndarray]:
        if not len(replicates):
            return [replicates]
        width = self.lanes * len(devices.local_devices())
        batches = -(-len(replicates) // width)
        calls = -(-batches // (devices.slots(self.lanes) * self.workers)) * self.workers
        step = -(-batches // calls) * width
        return [replicates[start : start + step] for start in range(0, len(replicates), step)]


class Runner:
    def __init__(
        self,
        key: jax.Array,
        methods: list[Method],
        grid: Grid,
        dtype: np.dtype,
        replicates: int,
        slopes: bool,
        measures: tuple[Measure, ...],
    ) -> None:
        self._key, self._grid, self._dtype = key, grid, dtype
        self._slopes, self._measures = slopes, measures
        self._experiments: dict[int, Experiment] = {}
        self._refinements: dict[int, Method | None] = {}
        self._retries: dict[tuple[int, int, bool], _Stage | None] = {}
        self._groups = _group(methods, grid, replicates)
        self._stages: list[_Stage] = []

    def stages(self) -> list[_Stage]:
        return [self._stage(*group) for group in self._groups]

    def start(self) -> int:
        """Compile, and return the fewest replicates that keep this host busy."""
        self._stages = self._stages or self.stages()
        # Running no replicate compiles a stage, and XLA compiles outside Python's lock.
        none = np.zeros(0, np.uint32)
        list(in_threads(lambda stage: stage.run(none), self._stages, devices.workers(1)))
        return max(s.lanes * s.workers for s in self._stages) * len(devices.local_devices())

    def __call__(self, replicates: np.ndarray) -> Batch:
        parts = [self._run(stage, replicates) for stage in self._stages]
        order = np.argsort([index for stage in self._stages for index in stage.indices])
        return jax.tree.map(lambda *leaves: np.concatenate(leaves, 1)[:, order], *parts)

    def _run(self, stage: _Stage, replicates: np.ndarray) -> Batch:
        batch = stage.run(replicates)
        if batch.status.any():
            self._retry(stage, batch, replicates)
        return batch

    def _retry(self, stage: _Stage, batch: Batch, replicates: np.ndarray) -> None:
        """Each replicate climbs on its own, so its result does not depend on its batch."""
        failed = np.isin(batch.status, _WORTH_RETRYING).any(2)
        coarse = (batch.status == Status.ABOVE_TOLERANCE).any(2)
        for (column, index), too_coarse in itertools.product(
            enumerate(stage.indices), [True, False]
        ):
            rows = np.flatnonzero((failed & (coarse == too_coarse))[:, column])
            if rows.size and (retry := self._next(stage, index, too_coarse)):
                # A few failures do not repay a batch whose other lanes would repeat them.
                few = 8 * len(rows) <= retry.lanes
                again = self._run(replace(retry, lanes=1) if few else retry, replicates[rows])
                for old, new in zip(jax.tree.leaves(batch), jax.tree.leaves(again), strict=True):
                    old[rows, column] = new[:, 0]

    def _next(self, stage: _Stage, index: int, too_coarse: bool) -> _Stage | None:
        tried, known = stage.method, (id(stage.method.solver), index, too_coarse)
        if known not in self._retries:
            method = stronger(
                tried,
                lambda: self._finer(tried) if too_coarse else None,
                self._grid.sizes[index],
                self._grid.lams[index],
            )
            self._retries[known] = method and self._stage(method, [index])
        return self._retries[known]

    def _finer(self, method: Method) -> Method | None:
        if id(method.solver) not in self._refinements:
            self._refinements[id(method.solver)] = finer(method)
        return self._refinements[id(method.solver)]

    def _stage(self, method: Method, indices: list[int]) -> _Stage:
        sizes, lams = self._grid.sizes[indices], self._grid.lams[indices]
        streams = isinstance(method.solver, LowRank)
        capacity = int((self._grid.sizes if streams else sizes).max())
        name = "Krylov" if isinstance(method.solver, OnFeatures) else type(method.solver).__name__
        name += " (float64)" * (streams and method.dtype != self._dtype)
        if id(method.solver) not in self._experiments:
            self._experiments[id(method.solver)] = method.experiment()
        experiment = self._experiments[id(method.solver)]
        job = method.job(capacity, lams)
        with method.precision():
            measures = tuple(
                staged(m, method.problem.dim, method.dtype).prepared(experiment, sizes, lams)
                for m in self._measures
            )
            arguments = jax.device_put(
                (experiment, measures, self._key, sizes, lams.astype(method.dtype))
            )
        return _Stage(
            method,
            indices,
            _Program(capacity, self._slopes, SOLVER_NAMES.index(name)),
            arguments,
            cost.lanes(method.problem, method.solver, job),
            devices.workers(cost.memory(method.problem, method.solver, job)),
        )


def _group(methods: list[Method], grid: Grid, replicates: int) -> list[tuple[Method, list[int]]]:
    """One stage streams every `LowRank` size. The others are padded to a few capacities, chosen to
    minimize the time spent on compiling and on padding together."""
    order = np.argsort(grid.sizes).tolist()
    streamed = [i for i in order if isinstance(methods[i].solver, LowRank)]
    whole = [i for i in order if i not in streamed]
    # The cheapest grouping of each prefix, and its seconds.
    best: list[tuple[float, list[list[int]]]] = [(0.0, [])]
    for stop, last in enumerate(whole, 1):
        each = replicates * methods[last].seconds(grid.sizes[last], grid.lams[last])
        best.append(
            min(
                (seconds + _COMPILE_SECONDS + each * (stop - start), [*groups, whole[start:stop]])
                for start, (seconds, groups) in enumerate(best)
            )
        )
    return [(methods[group[0]], group) for group in [*best[-1][1], streamed] if group]
