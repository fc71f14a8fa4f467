"""A quadrature rule, and what it knows of its own error.

A rule is one or more groups of nodes. Each group integrates alone, so their spread estimates the
error of their mean. What all the groups miss alike is estimated apart.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from .._core import tolerances
from .._core.hardware import tile_rows
from .._core.numerics import einsum, nonzero, norm, safe_sqrt
from .._core.transforms import map_rows
from .._core.workarounds import any_in_batch
from .._kernels.algebra import Point, Scalar
from .._sampling.laws import CubeImage
from .._sampling.rows import inside_unit

Target = Callable[[Point], Scalar]

# With a relative standard error above this, a value may be 5% off.
DOUBTFUL = 0.02


class Norms(NamedTuple):
    """L2 norms of several functions."""

    by_group: Float[Array, "... groups"]
    # The error that the groups share: what lies beyond the last nodes, or between them.
    unresolved: Float[Array, "..."]

    @property
    def value(self) -> Float[Array, "..."]:
        groups = self.by_group.shape[-1]
        return self.by_group[..., 0] if groups == 1 else norm(self.by_group) / math.sqrt(groups)

    @property
    def uncertainty(self) -> Float[Array, "..."]:
        """The standard error of `value`."""
        by_group, groups = lax.stop_gradient(self.by_group), self.by_group.shape[-1]
        if groups == 1:
            return self.unresolved
        return jnp.hypot(by_group.std(-1) / math.sqrt(groups - 1), self.unresolved)


class Rule(NamedTuple):
    points: Float[Array, "groups*n d"]
    weights: Float[Array, "groups n"]
    target: Float[Array, "groups*n 1"]
    # The target's L2 norm.
    size: Float[Array, ""]
    # Marks the nodes furthest out in the tails, and then those just inside them.
    shells: Bool[Array, "2 groups n"] | None = None
    # Within each panel of a Gauss rule, the factors that take a polynomial's integral to 0.
    null: Float[Array, " order"] | None = None
    # For a quick rule: the L2 norm of what the full one sees of the target and it does not.
    unseen: Float[Array, ""] | None = None
    # The number of independent draws, if the nodes were picked from such.
    draws: Float[Array, ""] | None = None

    @classmethod
    def of(cls, points: Array, weights: Array, target: Array, shells: Array | None = None) -> Rule:
        if shells is not None:
            # The last nodes can round onto the edge of the law, where a target may be infinite.
            is_lost = shells[0] & ~jnp.isfinite(target).reshape(weights.shape)
            weights, target = jnp.where(is_lost, 0, weights), jnp.where(is_lost.ravel(), 0, target)
        size = norm(lax.stop_gradient(target * jnp.sqrt(weights / len(weights)).ravel()))
        return cls(points, weights, target[:, None], size, shells)

    def norms(self, values: Float[Array, "groups*n k"]) -> Norms:
        """The L2 norm of each column."""
        terms = values.reshape(*self.weights.shape, -1) * jnp.sqrt(self.weights)[..., None]
        # In units of the largest, so that no square underflows.
        unit = nonzero(lax.stop_gradient(jnp.abs(terms).max((0, 1))))
        squares = jnp.square(terms * (1 / unit)[None, None])
        sums = squares.sum(1).T
        by_group = unit[:, None] * safe_sqrt(sums)
        if self.shells is None:
            return Norms(by_group, jnp.zeros_like(unit))
        squares, total = lax.stop_gradient((squares, sums.sum(1)))
        # Go on as the last two shells fall off. If they do not, the integral may well diverge.
        outer, inner = einsum("sgn,gnk->sk", self.shells.astype(unit.dtype), squares)
        missed = outer * (outer / nonzero(jnp.maximum(inner - outer, outer / 100)))
        if self.null is not None:
            panels = squares.reshape(-1, len(self.null), len(unit)) * self.null[None, :, None]
            missed += 3 * jnp.sqrt(jnp.square(panels.sum(1)).sum(0))
        if self.draws is not None:
            # A few groups can agree by luck, but never beat the variance of the draws.
            groups = len(self.weights)
            fourths = (jnp.square(squares) / nonzero(self.weights)[..., None]).sum((0, 1))
            variance = (groups * fourths - total**2) / self.draws
            excess = variance - groups * lax.stop_gradient(sums).var(1, ddof=1)
            missed = jnp.hypot(missed, jnp.sqrt(jnp.maximum(excess, 0)))
        shortfall = missed / nonzero(jnp.sqrt(total + missed) + jnp.sqrt(total))
        return Norms(by_group, unit * shortfall / math.sqrt(len(self.weights)))

    def errors(self, fitted: Float[Array, "groups*n k"]) -> Norms:
        return self.norms(fitted - self.target)

    def doubts(self, value: Array, uncertainty: Array, fraction: float) -> Array:
        """Whether the uncertainty is above this fraction of the value, and matters."""
        negligible = tolerances.NEGLIGIBLE_ERROR(value.dtype) * self.size
        return uncertainty > jnp.maximum(fraction * value, negligible)


def integrate(rules: tuple[Rule, ...], norms: Callable[..., Norms]) -> Norms:
    """`norms(i)` by the first rule `i` that is accurate enough."""
    quick = norms(0)
    if len(rules) == 1:
        return quick
    first, second = quick.by_group.T
    agree = ~(jnp.abs(first - second) > tolerances.SMOOTH_INTEGRAND(first.dtype) * first)
    assert rules[0].unseen is not None
    # Norms add in squares, so this much changes an error by under 1e-4.
    is_blind = rules[0].doubts(first, jnp.nan_to_num(rules[0].unseen, nan=jnp.inf), 0.01)
    return lax.cond(
        any_in_batch(~agree | is_blind),
        lambda: norms(1),
        lambda: Norms(first[:, None], quick.unresolved),
    )


def tabulated(function: Callable[[Point], Array], points: Array) -> Array:
    return map_rows(jax.vmap(function), points, tile_rows(2 * points.shape[1]))


def image(law: CubeImage, unit: Array) -> Float[Array, "n d"]:
    return tabulated(law.transform, inside_unit(unit.reshape(-1, law.dim)))


def shells_of(unit: Float[Array, "groups n d"]) -> Bool[Array, "2 groups n"]:
    """In the unit cube, the last two fifths of the depth that the dtype can reach, by its log."""
    reach = np.log(np.finfo(unit.dtype).epsneg)
    depth = jnp.log(jnp.minimum(unit, 1 - unit).min(-1)) / reach
    return jnp.stack([depth > 0.8, (depth > 0.6) & (depth <= 0.8)])
