"""One replicate, from its key to its errors. `expected_error`, `sweep` and `tune` all come here."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._core import tolerances
from .._core.numerics import nonzero, norm, poison
from .._core.status import Status, first_failure, flag
from .._core.transforms import map_lanes
from .._fitting.arguments import checked_lam
from .._fitting.estimators import Estimator
from .._kernels.algebra import Kernel
from .._kernels.rounding import nudged, too_coarse
from .._quadrature.choice import Rules, limit_rules
from .._quadrature.rule import Norms, integrate
from .._sampling.data import Data
from .._sampling.problem import Problem
from .._sampling.rows import fold_in
from .._sampling.source import Drawn, Sample
from .._solvers.base import Solver
from .._solvers.derivative import Lams
from .._solvers.fits import Fit, Nodes
from .._solvers.margins import with_caution
from .measure import Measure, Replicate, by_distinct_names, recorded
from .rival import likely_change, order_by_place

# Beyond this relative uncertainty, a few nodes carry the integral, and it may be far too low.
_UNRELIABLE = 0.07


class Outcome(NamedTuple):
    error: Lams
    # The same by each quadrature group alone, and what they all miss.
    norms: Norms
    # The estimated effect on the error of a solver that approximates.
    approximation: Lams
    status: Int[Array, " lams"]
    extras: dict[str, Lams]


class Shape(NamedTuple):
    """What a replicate's program is compiled for."""

    # No size is above this.
    capacity: int
    # How many replicates run at once, and so share the device.
    lanes: int
    # Reverse-mode derivatives need loops of fixed length, which cost what `capacity` costs.
    reversible: bool


def replicate(
    experiments: list[Experiment],
    key: Array,
    sizes: Int[Array, " sizes"],
    lams: Float[Array, "sizes lams"],
    shape: Shape,
) -> list[Outcome]:
    """Draw one sample, and run each experiment on its first rows at each increasing size."""
    drawn = Drawn(key, experiments[0].problem, shape.capacity, experiments[0].dtype)
    streaming = [e.solver for e in experiments if e.solver.streams]
    streams = all(e.estimator.streams_with(e.solver) for e in experiments)
    source = drawn if streams else drawn.held()

    def sums(block: Data) -> list:
        return [experiment.sums(block) for experiment in experiments]

    def outcomes(totals: list, i: Array) -> list[Outcome]:
        pairs = zip(experiments, totals, strict=True)
        sample = Sample(drawn.problem.kernel, source, sizes[i], reversible=shape.reversible)
        return [e.outcome(sample, total, lams[i], i) for e, total in pairs]

    height = min([solver.block_rows(shape.lanes) for solver in streaming], default=1)
    return source.at_sizes(sizes, sums, outcomes, height, shape.reversible)


def over_replicates(run: Callable[[Array], Any], key: Array, numbers: Int[Array, " lanes"]) -> Any:
    """`run` on the key of each replicate."""
    return map_lanes(lambda number: run(fold_in(key, number)), numbers)


class Experiment(eqx.Module):
    """A problem, an estimator and a solver, with all the work that their replicates share."""

    problem: Problem
    estimator: Estimator
    solver: Solver
    rules: Rules
    # The points of each rule.
    nodes: list[Nodes]
    # What a fixed sample shows of every replicate: a status, and the size of the noise.
    pilot: tuple[Any, Any]
    # If the solver approximates: the same with a coarser one, and the last rule's nodes by place.
    rival: "Experiment | None"
    order: Any
    measures: dict[str, Measure]

    @classmethod
    def of(cls, problem: Problem, estimator: Estimator, solver: Solver, rules: Rules) -> Experiment:
        kernel, dtype = estimator.kernel_for(problem.kernel), rules[0].points.dtype
        solver = solver.set_up(kernel, Drawn(None, problem, 0, dtype))
        pilot: tuple = np.int8(Status.OK), None
        if dtype.itemsize < 8 or solver.approximation:
            pilot = _pilot(problem, kernel, dtype)

        points = [rule.points for rule in rules]
        if solver.streams:
            pilot = _with_coverage(pilot[0], solver, points), pilot[1]

        def by(solver: Solver, rival: Experiment | None) -> Experiment:
            nodes = _nodes(solver, *points)
            order = order_by_place(lax.stop_gradient(points[-1])) if rival else None
            return cls(problem, estimator, solver, rules, nodes, pilot, rival, order, {})

        return by(solver, by(solver.approximation.rival, None) if solver.approximation else None)

    def measuring(self, measures: dict[str, Measure], sizes: Any, lams: Any) -> Experiment:
        return dataclasses.replace(
            self,
            rival=self.rival and self.rival.measuring(measures, sizes, lams),
            measures={name: m.prepared(self, sizes, lams) for name, m in measures.items()},
        )

    def sums(self, block: Data) -> tuple:
        """All that it keeps of a block of rows."""
        return (
            self.estimator.sums(self.solver, block),
            {name: measure.sums(self, block) for name, measure in self.measures.items()},
        )

    def outcome(self, sample: Sample, totals: tuple, lams: Lams, row: Array) -> Outcome:
        """Fit the sample, integrate the error, and take the other measures."""
        outcome, seen = self._measured(sample, totals, lams, row)
        if self.rival:
            coarse, totals, lams, known = lax.stop_gradient(
                (self.rival, totals, lams, seen.fit.extras)
            )
            rival = coarse._measured(sample._replace(known=known), totals, lams, row)
            outcome = self._with_approximation(outcome, seen, *rival)
        measured = outcome.error, outcome.extras
        error, extras = jax.tree.map(partial(poison, ok=outcome.status == 0), measured)
        return outcome._replace(error=error, extras=extras)

    def _measured(
        self, sample: Sample, totals: tuple, lams: Lams, row: Array
    ) -> tuple[Outcome, Replicate]:
        arguments, lams = checked_lam(lams, sample.size, sample.source.capacity)
        sample = sample._replace(
            kernel=self.estimator.kernel_for(self.problem.kernel), sums=totals[0]
        )
        fit = self.estimator.fitted(sample, lams, self.solver)
        if self.estimator.selects:
            arguments, lams = arguments.max(keepdims=True), fit.reported["lam"]
        norms = self.errors(fit)
        error, fixed = norms.value, lax.stop_gradient(norms)
        seen = Replicate(
            fit, lax.stop_gradient(lams), fixed.value, self.problem.dim, sample, self, row
        )
        measured = recorded(self.measures, seen, totals[1])
        extras = lax.stop_gradient(by_distinct_names([*fit.reported.items(), *measured.items()]))
        status = first_failure(
            arguments,
            self.pilot[0],
            fit.status,
            flag(~jnp.isfinite(error), Status.NOT_FINITE),
            flag(self.rules[-1].doubts(error, norms.uncertainty, _UNRELIABLE), Status.UNRESOLVED),
        )
        return Outcome(error, fixed, jnp.zeros_like(lams), status, extras), seen

    def errors(self, fit: Fit) -> Norms:
        return integrate(self.rules, lambda i: self.rules[i].errors(fit.at(self.nodes[i])))

    def _with_approximation(
        self, outcome: Outcome, seen: Replicate, rival: Outcome, coarse: Replicate
    ) -> Outcome:
        """With the estimated error of the approximation, and flagged if that is above `tol`."""
        estimate, error, noise = self.solver.approximation, seen.error, self.pilot[1]
        assert estimate
        assert self.rival
        share = estimate.share(self.estimator.power)
        fits = seen.fit.at(self.nodes[-1]), coarse.fit.at(self.rival.nodes[-1])
        change = likely_change(self.rules[-1], self.order, *lax.stop_gradient(fits), share)
        fit = seen.fit, *self.estimator.as_solved(seen.sample.size, seen.lams), self.estimator.power
        approximation = share * change + estimate.in_error(*fit, noise, error)
        approximation = lax.stop_gradient(error * with_caution(approximation / nonzero(error)))
        misses_tol = ~(approximation <= estimate.tol * nonzero(error))
        for name, values in outcome.extras.items():
            change, tol = share * jnp.abs(values - rival.extras[name]), estimate.tol
            if (measure := self.measures.get(name)) and measure.is_largest:
                change += estimate.at_centres(*fit, jnp.hypot(noise, error))
                # In space, its own search is no more accurate than this.
                tol = max(tol, 1e-2 * (seen.dim > 1))
            misses_tol |= change > tol * jnp.maximum(jnp.abs(values), error)
        status = first_failure(
            outcome.status,
            # Any other failure of the coarser solver shows in the estimate.
            flag(rival.status == Status.OUT_OF_STEPS, Status.OUT_OF_STEPS),
            flag(misses_tol, Status.ABOVE_TOLERANCE),
        )
        return outcome._replace(approximation=approximation, status=status)

    @property
    def dtype(self) -> np.dtype:
        return self.rules[0].points.dtype


def rules_for(problem: Problem, solver: Solver, dtype: np.dtype) -> Rules:
    return limit_rules(problem, dtype, solver.has_smooth_fits)


def nodes_for(solver: Solver, x: Array) -> Nodes:
    """On the host, for a measure's own points, which may reach beyond the solver's box."""
    return _nodes(solver, x)[0] if solver.covers(x) else Nodes(x)


def _nodes(solver: Solver, *points: Array) -> list[Nodes]:
    tables = _tables(solver, points) if solver.streams else [None] * len(points)
    return list(map(Nodes, points, tables, strict=True))


@jax.jit
def _with_coverage(status: Array, solver: Solver, points: list[Array]) -> Array:
    is_covered = jnp.array([solver.covers(x) for x in points]).all()
    return first_failure(status, flag(~is_covered, Status.OUTSIDE_BOX))


@jax.jit
def _tables(solver: Solver, points: tuple[Array, ...]) -> list:
    return [solver.tabulate(x) for x in points]


@partial(jax.jit, static_argnums=2)
def _pilot(problem: Problem, kernel: Kernel, dtype: np.dtype) -> tuple[Array, Array]:
    problem, kernel = lax.stop_gradient((problem, kernel))
    data, target = Drawn(None, problem, 0, dtype).pilot(2048), jax.vmap(problem.target)
    x, clean, is_coarse = data.x, target(data.x), jnp.array(False)
    if dtype.itemsize < 8:
        # A few points may cross a jump. Most of them must not feel the change.
        change = jnp.abs(target(nudged(x, jnp.arange(len(x)))) - clean)
        is_felt = (change > tolerances.ACCURACY(dtype) * jnp.abs(clean).max()).mean() > 0.1
        is_coarse = is_felt | too_coarse(kernel, x, x)
    return flag(is_coarse, Status.COARSE_POINTS), norm(data.y[:, 0] - clean) / len(x) ** 0.5
