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

from .._core.numerics import einsum, nonzero, norm, poison
from .._core.status import Status, first_failure, flag
from .._core.transforms import map_lanes
from .._fitting.arguments import screen
from .._kernels.gram import gram_product
from .._kernels.rounding import TOLERANCE, nudged, too_coarse
from .._quadrature.choice import Rules, limit_rules
from .._quadrature.rule import Norms, integrate
from .._sampling.problem import Problem, draw
from .._solvers.base import Data, Solver
from .._solvers.default import unless_too_fine
from .._solvers.factors import Block, Factors, Sums, accumulate
from .._solvers.low_rank import LowRank
from .._solvers.misfit import Misfit

Sizes = Int[Array, " sizes"]
Grid = Float[Array, "sizes lams"]

# Beyond this relative uncertainty, a few nodes carry the integral, and it may be far too low.
_UNRELIABLE = 0.07


class Outcome(NamedTuple):
    error: Grid
    # The same by each quadrature group alone, and what they all miss.
    norms: Norms
    # The estimated effect on the error of `LowRank(tol=...)`.
    approximation: Grid
    status: Int[Array, "sizes lams"]


class Pilot(NamedTuple):
    """What a fixed sample shows of every replicate."""

    status: Int[Array, ""]
    # For a rough expansion: its misfit, and the noise's root mean square.
    misfit: Misfit | None = None
    noise: Any = None


class Experiment(eqx.Module):
    """A problem and a solver, with all the work that replicates share."""

    problem: Problem
    solver: Solver
    rules: Rules
    # For `LowRank`: each factorization, and its `phi` at the points of each rule.
    factors: tuple[Factors, ...]
    tables: list[list[Float[Array, "nodes rank"]]]
    # Reverse-mode derivatives need loops of fixed length, which cost what `capacity` costs.
    reversible: bool = eqx.field(static=True)
    pilot: Pilot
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
            norms, approximation, status = (
                unless_too_fine(result, result[-1], whole) if self.fallback else result
            )
        else:
            norms, approximation, status = whole()
        error, unreliable = (
            norms.value,
            self.rules[-1].doubts(norms.value, norms.uncertainty, _UNRELIABLE),
        )
        status = first_failure(
            arguments,
            self.pilot.status,
            status,
            flag(~jnp.isfinite(error), Status.NOT_FINITE),
            flag(unreliable, Status.UNRESOLVED),
        )
        if isinstance(self.solver, LowRank):
            status = self.solver.judged(status, approximation / nonzero(error))
        return Outcome(poison(error, status == 0), lax.stop_gradient(norms), approximation, status)

    def _whole(self, data: Data, lam: Array) -> tuple[Norms, Array, Array]:
        kernel = self.problem.kernel
        solution = (self.fallback or self.solver).solve(kernel, data, lam)

        def errors(i: int) -> Norms:
            rule = self.rules[i]
            if solution.series:
                return rule.errors(solution.series(rule.points))
            return rule.errors(gram_product(kernel, rule.points, data.x, solution.coef[:, 0].T))

        return integrate(self.rules, errors), jnp.zeros_like(lam), solution.status

    def sums(self, x: Array, y: Array, counted: Array) -> list[Sums]:
        return [f.sums(Block(x, counted[None], (counted * y)[None])) for f in self.factors]

    def _streamed(self, totals: list[Sums], size: Array, lam: Array) -> tuple[Norms, Array, Array]:
        t, w, status = self.factors[0].solve(totals[0], size, lam)
        norms = self.errors(self.tables[0], w[:, 0])
        if self.pilot.misfit is None:
            return norms, jnp.zeros_like(lam), status
        _, coarse, coarse_status = self.factors[1].solve(totals[1], size, lam)
        halving = jnp.abs(norms.value - self.errors(self.tables[1], coarse[:, 0]).value)
        size = size.astype(lam.dtype)
        coef = jnp.sqrt(jnp.abs((t * w).sum((1, 2)))) / size
        unseen = self.pilot.misfit.in_error(size, lam, coef, self.pilot.noise, norms.value)
        return norms, lax.stop_gradient(halving + unseen), first_failure(status, coarse_status)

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


def rules_for(problem: Problem, solver: Solver, dtype: np.dtype) -> Rules:
    return limit_rules(problem, dtype, isinstance(solver, LowRank) and bool(solver.expansions))


def set_up(problem: Problem, solver: Solver, rules: Rules, reversible: bool) -> Experiment:
    dtype, factors = rules[0].points.dtype, ()
    if isinstance(solver, LowRank):
        factors = solver.factors(problem.kernel, problem.dim, dtype)  # type: ignore[assignment]
    tables: list = _tables(factors, rules) if factors else []
    pilot = Pilot(np.int8(Status.OK))  # type: ignore[arg-type]
    if dtype.itemsize < 8 or len(factors) > 1:
        pilot = _pilot(problem, factors, dtype)
    return Experiment(problem, solver, rules, factors, tables, reversible, pilot)


@jax.jit
def _tables(factors: tuple[Factors, ...], rules: Rules) -> list[list[Array]]:
    return [[poison(f.phi(r.points), f.phi.covers(r.points)) for r in rules] for f in factors]


@partial(jax.jit, static_argnums=2)
def _pilot(problem: Problem, factors: tuple[Factors, ...], dtype: np.dtype) -> Pilot:
    problem, factors = lax.stop_gradient((problem, factors))
    # Early rows, where a drift is strong, and late ones.
    rows = np.arange(2048) + np.geomspace(1, 2**20, 2048).astype(int) - 1
    x, y = draw(jax.random.key(0, impl="threefry2x32"), problem, rows, dtype)
    clean = jax.vmap(problem.target)(x)
    pilot = Pilot(flag(False, Status.OK))
    if dtype.itemsize < 8:
        # A few points may cross a jump. Most of them must not feel the change.
        change = jnp.abs(jax.vmap(problem.target)(nudged(x, jnp.asarray(rows))) - clean)
        is_felt = (change > TOLERANCE * jnp.abs(clean).max()).mean() > 0.1
        pilot = Pilot(flag(is_felt | too_coarse(problem.kernel, x, x), Status.COARSE_POINTS))
    if len(factors) > 1:
        misfit = Misfit.of(problem.kernel, factors[0], x, len(x))
        pilot = pilot._replace(misfit=misfit, noise=norm(y - clean) / len(y) ** 0.5)
    return pilot


def over_replicates(
    run: Callable[[Array], Any], key: Array, replicates: Int[Array, " lanes"]
) -> Any:
    """`run` on the key of each replicate."""
    return map_lanes(lambda replicate: run(jax.random.fold_in(key, replicate)), replicates)
