"""The errors of one replicate. `expected_error`, `sweep` and `tune` all come here."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._core import hardware
from .._core.numerics import einsum, nonzero, poison
from .._core.status import Status, first_failure, flag
from .._core.transforms import map_lanes
from .._fitting.fit import screen
from .._kernels.gram import gram_product
from .._sampling.laws import CubeImage
from .._sampling.problem import Problem, draw
from .._sampling.quadrature import Norms, Rule, integrate, pooled, quadrature
from .._solvers.base import Data, Job, Solver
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

    def run(self, key: Array, sizes: Sizes, lams: Grid, capacity: int) -> Outcome:
        """One sample, fitted at each of the increasing `sizes`, none above `capacity`."""
        arguments, lams = screen(lams, sizes[:, None], capacity)
        fit = self._stream if self.factors else self._fit_whole
        by_group, status = fit(key, sizes, lams, capacity)
        errors = pooled(by_group)
        error, approximation = errors[:, 0], lax.stop_gradient(errors[:, 0] - errors[:, -1])
        status = first_failure(arguments, status, flag(~jnp.isfinite(error), Status.NOT_FINITE))
        if isinstance(self.solver, LowRank):
            status = self.solver.judged(status, jnp.abs(approximation) / nonzero(error))
        return Outcome(poison(error, status == 0), by_group[:, 0], approximation, status)

    def _errors(self, fitted: Callable[..., Array]) -> Norms:
        return integrate(self.rules, lambda i: fitted(i) - self.rules[i].target)

    def _fit_whole(self, key: Array, sizes: Sizes, lams: Grid, capacity: int) -> tuple[Array, Array]:
        kernel = self.problem.kernel
        x, y = draw(key, self.problem, jnp.arange(capacity), lams.dtype)

        def at_size(arguments: tuple[Array, Array]) -> tuple[Array, Array]:
            size, lam = arguments
            data = Data(x, y[:, None], None, size)
            solution = self.solver.solve(kernel, data, lam)
            coef = solution.coef[:, 0].T
            errors = self._errors(lambda i: gram_product(kernel, self.rules[i].points, data.x, coef))
            return errors[None], solution.status

        if len(sizes) == 1:
            return jax.tree.map(lambda leaf: leaf[None], at_size((sizes[0], lams[0])))
        return lax.map(at_size, (sizes, lams))

    def _stream(self, key: Array, sizes: Sizes, lams: Grid, capacity: int) -> tuple[Array, Array]:
        rows = min(self.factors[0].block_rows, capacity)

        def sums(start: Array, stop: Array, blocks: Array | int) -> list[Sums]:
            def block_sums(number: Array) -> list[Sums]:
                indices = start + number * rows + jnp.arange(rows)
                x, y = draw(key, self.problem, jnp.minimum(indices, stop - 1), lams.dtype)
                counted = (indices < stop).astype(y.dtype)[None]
                return [f.sums(Block(x, counted, counted * y[None])) for f in self.factors]

            return accumulate(block_sums, blocks)

        def solve(totals: list[Sums], size: Array, lam: Array) -> tuple[Array, Array]:
            fits = [f.solve(total, size, lam) for f, total in zip(self.factors, totals, strict=True)]
            norms = [
                self._errors(lambda i, tables=tables, w=w: einsum("nr,lr->nl", tables[i], w[:, 0]))
                for tables, (_, w, _) in zip(self.tables, fits, strict=True)
            ]
            return jnp.stack(norms), first_failure(*(status for *_, status in fits))

        if self.reversible:
            totals = sums(0 * sizes[0], sizes[0], -(-capacity // rows))
            return jax.tree.map(lambda leaf: leaf[None], solve(totals, sizes[0], lams[0]))

        def extend(totals: list[Sums], segment: tuple) -> tuple[list[Sums], tuple[Array, Array]]:
            start, stop, lam = segment
            totals = jax.tree.map(jnp.add, totals, sums(start, stop, -((start - stop) // rows)))
            return totals, solve(totals, stop, lam)

        empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(sums, sizes[0], sizes[0], 0))
        return lax.scan(extend, empty, (jnp.append(0, sizes[:-1]), sizes, lams))[1]


@partial(jax.jit, static_argnums=(1, 2))
def limit_rules(problem: Problem, dtype: np.dtype, count: int) -> tuple[Rule, ...]:
    return quadrature(problem.marginal.settled(), problem.target, count, dtype)


def set_up(problem: Problem, solver: Solver, dtype: np.dtype, reversible: bool) -> Experiment:
    if not isinstance(solver, LowRank):
        return Experiment(problem, solver, limit_rules(problem, dtype, problem.nodes), (), [], reversible)
    # An expansion has no cusp at each centre, so it needs fewer nodes.
    thin = solver.expansions and problem.dim == 1 and isinstance(problem.marginal.settled(), CubeImage)
    rules = limit_rules(problem, dtype, problem.nodes // 4 if thin else problem.nodes)
    factors = solver.factors(problem.kernel, problem.dim, dtype)
    return Experiment(problem, solver, rules, factors, _tables(factors, rules), reversible)


@jax.jit
def _tables(factors: tuple[Factors, ...], rules: tuple[Rule, ...]) -> list[list[Array]]:
    return [[poison(f.phi(r.points), f.phi.covers(r.points)) for r in rules] for f in factors]


def over_replicates(run: Callable[[Array], Any], key: Array, replicates: Int[Array, " lanes"]) -> Any:
    """`run` on the key of each replicate."""
    return map_lanes(lambda replicate: run(jax.random.fold_in(key, replicate)), replicates)


def lanes(solver: Solver, job: Job) -> int:
    """Replicates to run at once. A CPU is fastest with one, which stays in its cache."""
    if hardware.on_cpu():
        return 1
    return int(np.clip(hardware.free_memory() / 2 // solver.memory(job), 1, min(job.replicates, 1024)))
