"""Rows that depend on each other, through a hidden Markov process.

Such a marginal gives the process as its `bridge`. With the process's state at a row, `given` makes
an ordinary marginal of it. `independent` has the same law at each row, and no dependence.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr
from jaxtyping import Array

from .._core.checks import Domain, Number, parameter
from .._core.numerics import underflow
from .._kernels.algebra import Point
from .bridges import LEVELS, Bridge
from .drift import CovariateShift, Drift
from .laws import Bounds, CubeImage, Law, Marginal, matching_dim, require_marginal
from .markov import Markov
from .rows import Row, inside_unit

_CORRELATIONS = Domain("in (-1, 1)", lambda v: abs(v) < 1)


class Autoregressive(Marginal):
    """Rows with the laws of `marginal`, each of which is correlated with the one before it.

    In each coordinate, `z[t] = correlation * z[t - 1] + sqrt(1 - correlation**2) * e[t]`, where all
    `z` and `e` are standard normal. The normal distribution function takes `z[t]` to the unit cube,
    and `marginal` maps it on from there. The noise stays independent.

    Args:
        marginal: any built-in one that holds no `Sampler` and has independent rows. It may drift.
        correlation: in (-1, 1); a number, or one for each dimension. At 0, the rows are those of
            `marginal` itself, to within rounding.
    """

    marginal: Marginal
    correlation: Number

    def __init__(self, marginal: Marginal, correlation: Number) -> None:
        self.marginal = require_marginal("marginal", marginal)
        self.correlation = parameter("correlation", correlation, _CORRELATIONS, max_ndim=1)
        self.dim = matching_dim("correlation", self.correlation, marginal.dim)
        if not _starts_in_the_cube(marginal):
            raise TypeError(
                "marginal must have independent rows, and be built from Uniform, Beta, "
                "TruncatedNormal or Transformed; give a Sampler's quantile function to Transformed"
            )

    @property
    def is_dependent(self) -> bool:
        return True

    def bridge(self, dtype: np.dtype) -> Bridge:
        return _Normal(jnp.broadcast_to(jnp.asarray(self.correlation, dtype), self.dim))

    def given(self, state: Array) -> Marginal:
        return _AtUnit(self.dim, self.marginal, inside_unit(ndtr(state)))

    def independent(self) -> Marginal:
        return self.marginal

    def draw(self, row: Row) -> Point:
        raise TypeError("dependent rows are drawn together, by jaxcoef.sample")

    def settled(self) -> Law:
        return self.marginal.settled()

    def bounds(self) -> Bounds | None:
        return self.marginal.bounds()


def _starts_in_the_cube(marginal: Marginal) -> bool:
    if isinstance(marginal, CovariateShift):
        return _starts_in_the_cube(marginal.sampled)
    if isinstance(marginal, Drift):
        return all(map(_starts_in_the_cube, marginal.parts))
    return isinstance(marginal, CubeImage | Markov) and not marginal.is_dependent


class _AtUnit(Marginal):
    marginal: Marginal
    unit: Point

    def draw(self, row: Row) -> Point:
        return self.marginal.draw(row._replace(unit=self.unit))

    def settled(self) -> Law:
        return self.marginal.settled()

    def bounds(self) -> Bounds | None:
        return self.marginal.bounds()


class _Normal(Bridge):
    """A step is the correlation `r` across it, and `1 - r**2`."""

    def __init__(self, correlation: Array) -> None:
        lengths = 2.0 ** np.arange(LEVELS + 1, dtype=correlation.dtype)[:, None]
        size = jnp.maximum(jnp.abs(correlation), underflow(correlation.dtype) ** 0.25)
        logs = lengths * jnp.log(size)[None]
        self.steps = jnp.exp(logs).at[0].set(correlation), -jnp.expm1(2 * logs)

    def noise(self, row: Row) -> Array:
        dim = self.steps[0].shape[1]
        return jax.vmap(lambda axis: row.child(axis).normal_quantile())(jnp.arange(dim))

    def first(self, noise: Array) -> Array:
        return noise

    def after(self, step: Any, state: Array, noise: Array) -> Array:
        return step[0] * state + jnp.sqrt(step[1]) * noise

    def between(self, step: Any, before: Array, later: Array, noise: Array) -> Array:
        r, rest = step
        return r / (1 + r**2) * (before + later) + jnp.sqrt(rest / (1 + r**2)) * noise


def dependent_parts(tree: Any) -> list[Any]:
    """The dependent marginals in a problem or a marginal."""
    return list(filter(_is_dependent, jax.tree.leaves(tree, _is_dependent)))


def replacing_them(tree: Any, replace: Callable[[Any], Marginal]) -> Any:
    return jax.tree.map(
        lambda n: replace(n) if _is_dependent(n) else n, tree, is_leaf=_is_dependent
    )


def independent(tree: Any) -> Any:
    """The same problem or marginal, with independent rows of the same laws."""
    return replacing_them(tree, lambda marginal: marginal.independent())


def _is_dependent(node: Any) -> bool:
    return isinstance(node, Marginal) and node.is_dependent
