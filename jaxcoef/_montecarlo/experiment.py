"""The errors of one replicate. `expected_error`, `sweep` and `tune` all come here."""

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

from .._core.numerics import einsum, nonzero, poison
from .._core.status import Status, first_failure, flag
from .._core.transforms import map_lanes
from .._fitting.arguments import screen
from .._kernels.gram import gram_product
from .._sampling.laws import CubeImage
from .._sampling.problem import Problem, draw
from .._sampling.quadrature import Norms, Rule, integrate, pooled, quadrature
from .._solvers.base import Data, Solver
from .._solvers.default import unless_too_fine
from .._solvers.factors import Block, Factors, Sums, accumulate
from .._solvers.low_rank import LowRank

Sizes = Int[Array, " sizes"]
Grid = Float[Array, "sizes lams"]


class Outcome(NamedTuple):
    error: Grid
    # The same by each quadrature group alone.
    by_group: Float[Array, "sizes lams groups"]
    # The error less that of a coarser expansion, for `LowRank(tol=...)`.
    approximation: Grid
    status: Int[Array, "sizes lams"]


class Experiment(eqx.Module):
    """A problem and a solver, with all the work that replicates share."""

    problem: Problem
    solver: Solver
    rules: tuple[Rule, ...]
    # For `LowRank`: each factorization, and its `phi` at the points of each rule.
    factors: tuple[Factors, ...]
    tables: list[list[Float[Array, "nodes rank"]]]
    # Reverse-mode derivatives need loops of fixed length, which cost what `capacity` costs.
    reversible: bool = eqx.field(static=True)
    # How many replicates run at once, and so share the device.
    lanes: int = eqx.field(static=True, default=1)
    fallback: Solver | None = None

    def in_lanes(self, lanes: int) -> "Experiment":
        return dataclasses.replace(self, lanes=lanes)

    def run(self, key: Array, sizes: Sizes, lams: Grid, capacity: int) -> Outcome:
        """One sample, fitted at each of the increasing `sizes`, none above `capacity`."""
        arguments, lams = screen(lams, sizes[:, None], capacity)
        whole = partial(self.by_sample, key, sizes, capacity, self._whole, lams)
        if self.factors:
            result = self.by_moments(key, sizes, capacity, self.sums, self._streamed, lams)
            by_group, status = (
                unless_too_fine(result, result[1], whole) if self.fallback else result
            )
        else:
            by_group, status = whole()
        errors = pooled(by_group)
        error, approximation = errors[:, 0], lax.stop_gradient(errors[:, 0] - errors[:, -1])
        status = first_failure(arguments, status, flag(~jnp.isfinite(error), Status.NOT_FINITE))
        if isinstance(self.solver, LowRank):
            status = self.solver.judged(status, jnp.abs(approximation) / nonzero(error))
        return Outcome(poison(error, status == 0), by_group[:, 0], approximation, status)

    def _whole(self, data: Data, lam: Array) -> tuple[Array, Array]:
        kernel = self.problem.kernel
        solution = (self.fallback or self.solver).solve(kernel, data, lam)

        def errors(i: int) -> Norms:
            rule = self.rules[i]
            if solution.series:
                return rule.errors(solution.series(rule.points))
            return rule.errors(gram_product(kernel, rule.points, data.x, solution.coef[:, 0].T))

        return integrate(self.rules, errors)[None], solution.status

    def sums(self, x: Array, y: Array, counted: Array) -> list[Sums]:
        return [f.sums(Block(x, counted[None], (counted * y)[None])) for f in self.factors]

    def _streamed(self, totals: list[Sums], size: Array, lam: Array) -> tuple[Array, Array]:
        norms, codes = [], []
        for factors, tables, total in zip(self.factors, self.tables, totals, strict=True):
            _, w, status = factors.solve(total, size, lam)
            norms.append(self.errors(tables, w[:, 0]))
            codes.append(status)
        return jnp.stack(norms), first_failure(*codes)

    def errors(self, tables: list[Array], weights: Float[Array, "k rank"]) -> Norms:
        """The errors of combinations of functions that are tabulated at the rules' points."""
        return integrate(
            self.rules, lambda i: self.rules[i].errors(einsum("nr,kr->nk", tables[i], weights))
        )

    def by_sample(self, key: Array, sizes: Sizes, capacity: int, use: Callable, inputs: Any) -> Any:
        """`use(data, input)` at each size, with the whole sample in memory."""
        x, y = draw(key, self.problem, jnp.arange(capacity), self.dtype)

        def at_size(_: None, row: tuple) -> tuple[None, Any]:
            return None, use(Data(x, y[:, None], None, row[0]), row[1])

        return _over_sizes(at_size, None, (sizes, inputs))

    def by_moments(
        self, key: Array, sizes: Sizes, capacity: int, sums: Callable, use: Callable, inputs: Any
    ) -> Any:
        """`use(totals, size, input)` at each size, for the totals of `sums(x, y, counted)` over
        the sample's blocks. One pass serves all sizes."""
        rows = min(self.factors[0].block_rows(self.lanes), capacity)

        def segment(start: Array, stop: Array) -> Any:
            def block(number: Array) -> Any:
                indices = start + number * rows + jnp.arange(rows)
                x, y = draw(key, self.problem, jnp.minimum(indices, stop - 1), self.dtype)
                return sums(x, y, (indices < stop).astype(y.dtype))

            length = capacity if self.reversible else stop - start
            return accumulate(block, -(-length // rows))

        def extend(totals: Any, row: tuple) -> tuple[Any, Any]:
            totals = jax.tree.map(jnp.add, totals, segment(*row[:2]))
            return totals, use(totals, *row[1:])

        empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(segment, sizes[0], sizes[0]))
        return _over_sizes(extend, empty, (jnp.append(0, sizes[:-1]), sizes, inputs))

    @property
    def dtype(self) -> np.dtype:
        return self.rules[0].points.dtype


def _over_sizes(step: Callable, start: Any, rows: tuple) -> Any:
    # One size needs no `scan`, which before jax 0.12 would lose the solver's second derivatives.
    if len(rows[0]) > 1:
        return lax.scan(step, start, rows)[1]
    output = step(start, jax.tree.map(lambda leaf: leaf[0], rows))[1]
    return jax.tree.map(lambda leaf: leaf[None], output)


@partial(jax.jit, static_argnums=(1, 2))
def limit_rules(problem: Problem, dtype: np.dtype, count: int) -> tuple[Rule, ...]:
    return quadrature(problem.marginal.settled(), problem.target, count, dtype)


def set_up(problem: Problem, solver: Solver, dtype: np.dtype, reversible: bool) -> Experiment:
    if not isinstance(solver, LowRank):
        return Experiment(
            problem, solver, limit_rules(problem, dtype, problem.nodes), (), [], reversible
        )
    # An expansion has no cusp at each centre, so it needs fewer nodes.
    thin = (
        solver.expansions and problem.dim == 1 and isinstance(problem.marginal.settled(), CubeImage)
    )
    rules = limit_rules(problem, dtype, problem.nodes // 4 if thin else problem.nodes)
    factors = solver.factors(problem.kernel, problem.dim, dtype)
    return Experiment(problem, solver, rules, factors, _tables(factors, rules), reversible)


@jax.jit
def _tables(factors: tuple[Factors, ...], rules: tuple[Rule, ...]) -> list[list[Array]]:
    return [[poison(f.phi(r.points), f.phi.covers(r.points)) for r in rules] for f in factors]


def over_replicates(
    run: Callable[[Array], Any], key: Array, replicates: Int[Array, " lanes"]
) -> Any:
    """`run` on the key of each replicate."""
    return map_lanes(lambda replicate: run(jax.random.fold_in(key, replicate)), replicates)
