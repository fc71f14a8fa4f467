"""Any replicates of one problem, for each estimator and size, with failures tried again."""

import collections
import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from .._core import checks
from .._core.placement import in_threads
from .._core.status import Status
from .._montecarlo.crossings import require_slope
from .._montecarlo.experiment import Experiment, Outcome, rules_for
from .._montecarlo.measure import by_distinct_names
from .._solvers.auto import mendable
from . import devices
from .extras import Extras
from .grid import Grid
from .plan import Method
from .stage import Program, Stage

_COMPILE_SECONDS = 2.0


class Batch(NamedTuple):
    """Arrays whose first axes are replicates and sizes."""

    # An `Outcome`, in NumPy.
    outcome: Any
    # Its name, in UTF-8.
    solver: Any


class Runner:
    """`plans` has a method for each estimator and size. Those of the extras come last."""

    def __init__(
        self,
        key: jax.Array,
        plans: list[list[Method]],
        grid: Grid,
        dtype: np.dtype,
        replicates: int,
        extras: Extras,
    ) -> None:
        self._key, self._grid, self._dtype, self._extras = key, grid, dtype, extras
        self._replicates = replicates
        self._own = len(plans) - len(extras.estimators)
        self._experiments: dict[tuple, Experiment] = {}
        self._retries: dict[tuple, Stage | None] = {}
        self._groups = _group(plans, grid, replicates)
        self._stages: list[Stage] = []

    def stages(self) -> list[Stage]:
        return [self._stage(*group) for group in self._groups]

    def start(self) -> int:
        """Compile, and return the fewest replicates that keep this host busy."""
        self._stages = self._stages or self.stages()
        # Running no replicate compiles a stage, and XLA compiles outside Python's lock.
        none = np.zeros(0, np.uint32)
        list(in_threads(lambda stage: stage.run(none), self._stages, devices.workers(1)))
        return max(s.lanes * s.workers for s in self._stages) * len(devices.local_devices())

    def __call__(self, numbers: np.ndarray) -> list[Batch]:
        """A batch for each of the study's own estimators."""
        pieces = collections.defaultdict(list)
        for stage in self._stages:
            for arm, batch in self._run(stage, numbers).items():
                pieces[arm].append((stage.indices, batch))
        batches = [_side_by_side(*zip(*pieces[arm], strict=True)) for arm in sorted(pieces)]
        others = list(zip(self._extras.estimators, batches[self._own :], strict=True))

        def with_others(own: Outcome) -> Outcome:
            errors = [
                (name, np.broadcast_to(b.outcome.error, own.error.shape)) for name, b in others
            ]
            return own._replace(extras=by_distinct_names([*own.extras.items(), *errors]))

        return [Batch(with_others(outcome), solver) for outcome, solver in batches[: self._own]]

    def _run(self, stage: Stage, numbers: np.ndarray) -> dict[int, Batch]:
        batches = {}
        for (arm, method), outcome in zip(stage.methods.items(), stage.run(numbers), strict=True):
            name = method.solver.name + " (float64)" * (method.dtype != self._dtype)
            batches[arm] = Batch(
                outcome, np.full(outcome.error.shape[:2], name[:48].encode(), "S64")
            )
            if outcome.status.any():
                self._retry(stage, arm, batches[arm], numbers)
        return batches

    def _retry(self, stage: Stage, arm: int, batch: Batch, numbers: np.ndarray) -> None:
        """Each replicate climbs on its own, so its result does not depend on its batch."""
        causes = mendable(batch.outcome.status).max(2)
        for (column, index), cause in itertools.product(
            enumerate(stage.indices), np.unique(causes[causes != 0]).tolist()
        ):
            rows = np.flatnonzero(causes[:, column] == cause)
            if rows.size and (retry := self._next(arm, stage.methods[arm], index, Status(cause))):
                # A few failures do not repay a batch whose other lanes would repeat them.
                few = 8 * len(rows) <= retry.lanes
                again = self._run(replace(retry, lanes=1) if few else retry, numbers[rows])[arm]
                for old, new in zip(jax.tree.leaves(batch), jax.tree.leaves(again), strict=True):
                    old[rows, column] = new[:, 0]

    def _next(self, arm: int, tried: Method, index: int, cause: Status) -> Stage | None:
        if (known := (arm, id(tried.solver), index, cause)) not in self._retries:
            size, lams = self._grid.sizes[index], self._grid.lams[index]
            method = tried.after_failure(size, lams, cause)
            self._retries[known] = self._stage({arm: method}, [index]) if method else None
        return self._retries[known]

    def _stage(self, methods: dict[int, Method], indices: list[int]) -> Stage:
        sizes, lams = self._grid.sizes[indices], self._grid.lams[indices]
        streams = all(method.streams for method in methods.values())
        capacity = int((self._grid.sizes if streams else sizes).max())
        jobs = [(m.solver, m.job(capacity, lams)) for m in methods.values()]
        with checks.precision(dtype := jobs[0][1].dtype):
            experiments = [self._experiment(arm, m, sizes, lams) for arm, m in methods.items()]
            arguments = jax.device_put((experiments, self._key, sizes, lams.astype(dtype)))
        needed = sum(solver.memory(job) + job.result_bytes for solver, job in jobs)
        return Stage(
            methods,
            indices,
            Program(capacity, self._extras.slopes),
            arguments,
            max(min(solver.lanes(job) for solver, job in jobs) >> (len(jobs) - 1).bit_length(), 1),
            min(devices.workers(needed), self._replicates),
        )

    def _experiment(
        self, arm: int, method: Method, sizes: np.ndarray, lams: np.ndarray
    ) -> Experiment:
        problem, solver, dtype = method.arm.problem, method.solver, method.dtype
        estimator = method.arm.estimator.staged(method.auto.job.at(sizes.max(), lams))
        if (known := (arm, id(solver), dtype)) not in self._experiments:
            rules = jax.device_put(rules_for(problem, solver, dtype))
            self._experiments[known] = Experiment.of(problem, estimator, solver, rules)
            if self._extras.slopes and arm < self._own:
                require_slope(problem, estimator, lams[-1].astype(dtype), sizes.max())
        experiment = self._experiments[known]
        if estimator.reads_rows:
            experiment = replace(experiment, estimator=estimator)
        measures = self._extras.measures if arm < self._own else {}
        ready = {name: m.staged(problem, dtype, lams.shape[1]) for name, m in measures.items()}
        return experiment.measuring(ready, sizes, lams)


def _side_by_side(indices: tuple[list[int], ...], batches: tuple[Batch, ...]) -> Batch:
    order = np.argsort(np.concatenate(indices))
    return jax.tree.map(lambda *leaves: np.concatenate(leaves, 1)[:, order], *batches)


def _group(plans: list[list[Method]], grid: Grid, replicates: int) -> list[tuple[dict, list[int]]]:
    """Stages. Arms in one dtype share each sample, and sizes with the same solvers a program."""
    alike: dict[tuple, tuple[dict[int, Method], list[int]]] = {}
    for index in np.argsort(grid.sizes).tolist():
        for dtype in {plan[index].dtype: None for plan in plans}:
            methods = {arm: p[index] for arm, p in enumerate(plans) if p[index].dtype == dtype}
            programs = (
                (arm, id(m.solver), m.arm.estimator.program_at(int(grid.sizes[index])))
                for arm, m in methods.items()
            )
            alike.setdefault((dtype, *programs), (methods, []))[1].append(index)
    return [
        (methods, group)
        for methods, indices in alike.values()
        for group in _capacities(list(methods.values()), indices, grid, replicates)
    ]


def _capacities(methods: list[Method], indices: list[int], grid: Grid, replicates: int) -> list:
    """One pass streams all sizes. Whole samples are padded to a few capacities, chosen to minimize
    the time spent on compiling and on padding together."""
    if all(method.streams for method in methods):
        return [indices]
    # The cheapest grouping of each prefix, and its seconds.
    best: list[tuple[float, list[list[int]]]] = [(0.0, [])]
    for stop, last in enumerate(indices, 1):
        each = replicates * sum(m.seconds(grid.sizes[last], grid.lams[last]) for m in methods)
        best.append(
            min(
                (seconds + _COMPILE_SECONDS + each * (stop - start), [*groups, indices[start:stop]])
                for start, (seconds, groups) in enumerate(best)
            )
        )
    return best[-1][1]
