"""Quadrature under a fixed law.

A rule is one or more groups of nodes. Each group integrates alone, so their spread estimates the
error of their mean.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from numpy.polynomial.legendre import leggauss

from .._core.numerics import norm
from .._core.transforms import any_in_batch
from .._kernels.algebra import Point, Scalar
from .laws import CubeImage, Law, Uniform
from .rows import Row, inside_unit

Target = Callable[[Point], Scalar]
Norms = Float[Array, "k groups"]

_GROUPS = 8
# Each round of refinement cuts this many panels in four.
_ROUNDS, _CUT = 8, 8
# Where the quick rule's groups agree this well, by bytes per number, the integrand is smooth.
_SMOOTH = {8: 1e-8, 4: 1e-5}


class Rule(NamedTuple):
    points: Float[Array, "groups*n d"]
    weights: Float[Array, "groups n"]
    target: Float[Array, "groups*n 1"]

    def norms(self, values: Float[Array, "groups*n k"]) -> Norms:
        """The L2 norm of each column, by each group."""
        values = values.reshape(*self.weights.shape, -1)
        return norm(values * jnp.sqrt(self.weights)[..., None], axis=1).T

    def errors(self, fitted: Float[Array, "groups*n k"]) -> Norms:
        return self.norms(fitted - self.target)


def pooled(norms: Float[Array, "... groups"]) -> Float[Array, "..."]:
    return norm(norms) / math.sqrt(norms.shape[-1])


def integrate(rules: tuple[Rule, ...], norms: Callable[..., Norms]) -> Norms:
    """`norms(i)` by the first rule `i` that is accurate enough."""
    first = norms(0)
    if len(rules) == 1:
        return first
    rough = jnp.abs(first[:, 0] - first[:, 1]) > _SMOOTH[first.dtype.itemsize] * first[:, 0]
    return lax.cond(any_in_batch(rough), lambda: norms(1), lambda: first[:, :1])


def quadrature(law: Law, target: Target, count: int, dtype: np.dtype) -> tuple[Rule, ...]:
    """A rule of about `count` nodes; in one dimension, after a quick one for smooth integrands."""

    def rule(nodes: Array, weights: Any) -> Rule:
        points = nodes.reshape(-1, law.dim)
        return Rule(points, jnp.asarray(weights, dtype), jax.vmap(target)(points)[:, None])

    if not isinstance(law, CubeImage):
        each = count // _GROUPS
        return (rule(draws(law, _GROUPS * each, dtype), np.full((_GROUPS, each), 1 / each)),)
    if law.dim == 1:
        edges = _refined(lambda u: jnp.append(x := law.transform(u), target(x)), count // 8, dtype)
        cubes = [_quick(), gauss_panels(edges, 8)]
    elif law.dim == 2:
        cubes = [_square(count, graded=not isinstance(law, Uniform))]
    else:
        cubes = [sobol(law.dim, count)]
    return tuple(rule(image(law, unit, dtype), weights) for unit, weights in cubes)


def draws(law: Law, count: int, dtype: np.dtype) -> Float[Array, "n d"]:
    """Monte Carlo nodes, from a key that no user is likely to sample with."""
    key = jax.random.key(0x5EED5EED, impl="threefry2x32")
    return jax.vmap(lambda i: law.draw(Row.of(key, i, dtype)))(jnp.arange(count))


def image(law: CubeImage, unit: Any, dtype: np.dtype) -> Float[Array, "n d"]:
    return jax.vmap(law.transform)(inside_unit(jnp.asarray(unit, dtype).reshape(-1, law.dim)))


def graded_edges(panels: int) -> np.ndarray:
    """Equal panels of [0, 1], and ever shorter ones at the ends, where a law has its tails."""
    tails = np.concatenate([2.0 ** -np.arange(1, 5), 4.0 ** -np.arange(3, 15)]) / panels
    return np.sort(np.concatenate([np.linspace(0, 1, panels + 1), tails, 1 - tails]))


def gauss_panels(edges: Any, order: int) -> tuple[Any, Any]:
    z, w = (v.astype(edges.dtype)[None] for v in leggauss(order))
    half = (edges[1:] - edges[:-1])[:, None] / 2
    return (edges[:-1, None] + half * (1 + z)).reshape(1, -1), (half * w).reshape(1, -1)


def _quick() -> tuple[np.ndarray, np.ndarray]:
    """Two groups, with different panels and orders."""
    first, second = gauss_panels(graded_edges(31), 10), gauss_panels(graded_edges(38), 9)
    return np.vstack([first[0], second[0]]), np.vstack([first[1], second[1]])


def _refined(watched: Callable[[Point], Array], panels: int, dtype: np.dtype) -> Array:
    """Edges of panels, crowded around the jumps and cusps of `watched`."""
    spare = 3 * _ROUNDS * _CUT
    steps = np.linspace(0, 1, 5, dtype=dtype)[None]

    def refine(_: int, edges: Array) -> Array:
        widths = jnp.diff(edges)
        probes = edges[:-1, None] + widths[:, None] * steps
        values = lax.stop_gradient(jax.vmap(jax.vmap(watched))(inside_unit(probes)[..., None]))
        # Each value is measured by its own mean size, so that the units of x and y do not matter.
        sizes = (widths[:, None] * jnp.abs(values[:, 2])).sum(0, keepdims=True)
        roughness = jnp.nan_to_num(jnp.abs(jnp.diff(values, 4, axis=1))[:, 0] / sizes).sum(1)
        cuts = probes[lax.top_k(widths * roughness, _CUT)[1], 1:-1].ravel()
        return jnp.sort(jnp.append(edges[: -len(cuts)], cuts))

    # The spare edges start as empty panels at 1.
    edges = np.append(graded_edges(max(panels - spare, 64)), np.ones(spare))
    return lax.fori_loop(0, _ROUNDS, refine, jnp.asarray(edges, dtype))


def _square(count: int, graded: bool) -> tuple[np.ndarray, np.ndarray]:
    """Four Gauss grids. No two sides share an order, or a symmetric problem would hide its error.

    `graded` crowds the nodes towards the edges, where a law that is not uniform has its tails.
    """
    most = math.isqrt(count // 4) + 2

    def side(order: int) -> tuple[np.ndarray, np.ndarray]:
        z, w = leggauss(order)
        t, w = (z + 1) / 2, w / 2
        if graded:
            t, w = t**3 * (10 - 15 * t + 6 * t**2), w * 30 * (t * (1 - t)) ** 2
        return np.pad(t, (0, most - order), "edge"), np.pad(w, (0, most - order))

    grids = []
    # Each pair of parities occurs once, since orders of one parity err alike near the middle.
    for fewer in (0, 6), (7, 1), (3, 4), (2, 5):
        nodes, weights = zip(*(side(most - n) for n in fewer), strict=True)
        grids.append((np.stack(np.meshgrid(*nodes, indexing="ij"), -1), np.kron(*weights)))
    units, weights = map(np.stack, zip(*grids, strict=True))
    return units, weights


def sobol(dim: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Independently scrambled Sobol points."""
    from scipy.stats import qmc  # Slow to import.

    power = round(math.log2(count / _GROUPS))
    unit = np.stack([qmc.Sobol(dim, rng=seed).random_base2(power) for seed in range(_GROUPS)])
    return unit, np.full(unit.shape[:2], 2.0**-power)
