"""Every marginal `rho_t` as a combination of a few fixed quadrature rules.

A mixture is a combination of its two laws, and a Markov chain of its slabs. A moved law is a smooth
function of how far it has moved, so it is interpolated between a few positions.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import chebyshev

from .._core.function import ByValue, is_opaque
from .._quadrature.rule import Target
from .._sampling.dependence import independent
from .._sampling.drift import Contraction, CovariateShift, Drift, Mixture, Shift
from .._sampling.laws import Law, Marginal, Uniform
from .._sampling.markov import Markov, Slabs
from .._sampling.problem import Problem
from .parts import Part, part_of

_POSITIONS = 48
_CHUNK = 2**14
# Far out, a sum over time takes this many runs of rows in each doubling.
_RUNS = 2**12
_FLAT = jax.tree_util.Partial(lambda x: 0 * x[0])


class _Moved(eqx.Module):
    """The target, as a function of the point before a drift moves it."""

    target: Target
    drift: Contraction | Shift
    weight: Any

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.target(self.drift.move(x, self.weight))


class Discrete(NamedTuple):
    parts: list[Part]
    # The share of each part in the limit.
    limit: np.ndarray
    # Its share at each of these times.
    shares: Callable[[np.ndarray], np.ndarray]
    # Whether the shares, once at their limit, are sure to stay there.
    settles: bool = True

    def measure(self, shares: np.ndarray) -> Part:
        """The parts that have a share, joined."""
        used = [(part, share) for part, share in zip(self.parts, shares, strict=True) if share]
        return Part(
            np.concatenate([part.points for part, _ in used]),
            np.concatenate([part.weights * share for part, share in used]),
        )

    def excess(self, sizes: np.ndarray, exact: int = 2**24) -> np.ndarray:
        """The shares in `mean(rho_1, ..., rho_T) - rho`, a row for each `T`.

        The first `exact` marginals count one by one.
        """
        sizes = np.asarray(sizes, np.int64)
        rows, total = np.zeros((len(sizes), len(self.limit))), 0 * self.limit
        edges = _edges(sizes, exact)
        for first in range(0, len(edges) - 1, _CHUNK):
            # Chunks have one length, so that one program serves. Runs past the end are empty.
            ends = edges.take(np.arange(first, first + _CHUNK + 1), mode="clip")
            lengths, middles = np.diff(ends), ends[:-1] + ends[1:] + 1
            steps = self.shares(middles // 2) - self.limit
            if lengths.max() > 1:
                steps = (steps + self.shares((middles + 1) // 2) - self.limit) / 2
            sums, later = total + np.cumsum(lengths[:, None] * steps, 0), sizes > ends[0]
            rows[later], total = sums[np.searchsorted(ends[1:-1], sizes[later])], sums[-1]
            if self.settles and np.abs(steps[-2:]).max() < 1e-14:
                break
        return rows / sizes[:, None]


def _edges(sizes: np.ndarray, exact: int) -> np.ndarray:
    """The times that cut the rows into runs, each of which is taken to be like its middle."""
    last = sizes.max()
    doublings = np.arange(1 / _RUNS, np.log2(last / exact), 1 / _RUNS)
    later = np.append((exact * 2**doublings).astype(np.int64), sizes[sizes > exact])
    # A time that comes twice gives an empty run.
    return np.append(np.arange(min(last, exact) + 1), np.sort(later))


def marginals_of(problem: Problem, nodes: int) -> Discrete:
    """For a staged problem. A drift has dozens of parts, so they are found once."""
    if is_opaque(parts := (problem.marginal, problem.target)):
        return discretize(problem.marginal, nodes, problem.target)
    # The result reads these arrays later, so it needs copies of its own.
    return _remembered(ByValue(jax.tree.map(jnp.array, parts)), nodes)


@functools.lru_cache(16)
def _remembered(parts: ByValue, nodes: int) -> Discrete:
    marginal, target = parts.tree
    return discretize(marginal, nodes, target)


def discretize(marginal: Marginal, nodes: int, target: Target | None = None) -> Discrete:
    """With about `nodes` for each part, and more wherever `target` needs them."""
    target = _FLAT if target is None else target
    if isinstance(marginal, Law):
        part = part_of(marginal, target, nodes)
        return Discrete([part], np.ones(1), lambda times: np.ones((len(times), 1)))
    if marginal.is_dependent:
        return discretize(independent(marginal), nodes, target)
    if isinstance(marginal, CovariateShift):
        sampled = discretize(marginal.sampled, nodes, target)
        parts = [part_of(marginal.measured, target, nodes), *sampled.parts]
        shares = np.eye(len(parts))[0]
        return Discrete(parts, shares, lambda t: np.insert(sampled.shares(t), 0, 0, 1), False)
    if isinstance(marginal, Markov):
        return _slabs(marginal, nodes, target)
    if not isinstance(marginal, Mixture | Contraction | Shift):
        raise TypeError(f"the theory knows only the built-in drifts, got {type(marginal).__name__}")
    limit = discretize(marginal.limit, nodes, target)
    settles = limit.settles and marginal.schedule is None
    if isinstance(marginal, Mixture):
        start = discretize(marginal.start, nodes, target)

        def mixed(times: np.ndarray) -> np.ndarray:
            w = weights(marginal, times)[:, None]
            return np.hstack([(1 - w) * limit.shares(times), w * start.shares(times)])

        shares = np.append(limit.limit, 0 * start.limit)
        return Discrete(limit.parts + start.parts, shares, mixed, settles and start.settles)

    if isinstance(marginal, Shift) and marginal.wrap and isinstance(marginal.limit, Uniform):
        return limit
    furthest = 1.0 if marginal.rate is None else float(marginal.rate) or 1.0
    grid = chebyshev.chebpts2(_POSITIONS)
    lagrange = np.linalg.inv(chebyshev.chebvander(grid, _POSITIONS - 1))

    def moved(times: np.ndarray) -> np.ndarray:
        w = weights(marginal, times)
        # Taking away the value at w = 0 leaves no rounding to pile up once the law has settled.
        basis = chebyshev.chebvander(2 * w / furthest - 1, _POSITIONS - 1) - (-1.0) ** np.arange(
            _POSITIONS
        )
        positions = basis @ lagrange + np.eye(1, _POSITIONS)
        return (positions[:, :, None] * limit.shares(times)[:, None]).reshape(len(times), -1)

    parts = [
        Part(np.asarray(_move(marginal, part.points, w)), part.weights)
        for w in furthest * (grid + 1) / 2
        for part in discretize(marginal.limit, nodes, _Moved(target, marginal, w)).parts
    ]
    return Discrete(parts, np.kron(np.eye(_POSITIONS)[0], limit.limit), moved, settles)


def weights(drift: Drift, times: np.ndarray) -> np.ndarray:
    values = np.asarray(_weights(drift, times.astype(float)))
    if np.isnan(values).any():
        raise ValueError(
            f"schedule must lie in [0, 1], and does not at t = {times[np.isnan(values)][0]}"
        )
    return values


@jax.jit
def _weights(drift: Drift, times: jax.Array) -> jax.Array:
    return jax.vmap(drift.weight)(times)


@jax.jit
def _move(drift: Contraction | Shift, points: jax.Array, weight: jax.Array) -> jax.Array:
    return jax.vmap(drift.move, (0, None))(points, weight)


def _slabs(chain: Markov, nodes: int, target: Target) -> Discrete:
    slabs: Any = np.eye(len(chain.initial))
    parts = [
        part_of(Slabs(chain.dim, chain.base, slab), target, nodes // len(slabs)) for slab in slabs
    ]
    transition = np.asarray(chain.transition) / np.sum(chain.transition, 1, keepdims=True)

    def shares(times: np.ndarray) -> np.ndarray:
        rows, power = np.tile(np.asarray(chain.initial, float), (len(times), 1)), transition
        for bit in range(int(times.max()).bit_length()):
            rows = np.where(times[:, None] >> bit & 1, rows @ power, rows)
            # Without this, rounding in the row sums would double at each squaring.
            power = power @ power / (power @ power).sum(1, keepdims=True)
        return rows / rows.sum(1, keepdims=True)

    return Discrete(parts, np.asarray(chain.settled().probabilities), shares)
