"""What a solver or an estimator gives: a fitted function for each `lam` and output."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from .._core.hardware import tile_rows
from .._core.numerics import einsum
from .._core.transforms import map_rows
from .._core.workarounds import rerun_if
from .._kernels.algebra import Kernel
from .._kernels.operator import Tiled
from .._kernels.pairwise import Points
from .._sampling.data import Data
from .._sampling.source import Sample
from .series import Series, Shortcut, Values

_JOIN: dict[str, Callable[[Array], Array]] = {
    "nonzero": lambda parts: parts.sum(0),
    "gap": lambda parts: parts.max(0),
    "lam": lambda parts: jnp.sort(parts, 0)[(len(parts) - 1) // 2],
}


class Nodes(NamedTuple):
    """Points at which many fits are evaluated, with what their solver has tabulated there."""

    points: Points
    table: Any = None


class Fit(eqx.Module):
    """Fitted functions, one for each `lam`. Call it on points of shape `(n, d)`."""

    status: Int[Array, " lams"]
    # From a solver that approximates, for each `lam`: the root mean square of `T` times the
    # coefficients, or where those are read, a bound on each output's error.
    coef_size: Any = eqx.field(default=None, kw_only=True)
    bound: Any = eqx.field(default=None, kw_only=True)
    # What the estimator reports, by name. The last axis is for `lam`, and any others for parts.
    extras: dict[str, Array] = eqx.field(default_factory=dict, kw_only=True)

    @abc.abstractmethod
    def at(self, nodes: Nodes) -> Values: ...

    @property
    def reported(self) -> dict[str, Array]:
        """The extras, joined over any parts."""
        return {name: _JOIN[name](v.reshape(-1, v.shape[-1])) for name, v in self.extras.items()}

    def __call__(self, points: Points) -> Float[Array, "lams n *outputs"]:
        values = self.at(Nodes(points)).reshape(len(points), len(self.status), -1).swapaxes(0, 1)
        return values[..., 0] if values.shape[2] == 1 else values


class OverCentres(Fit):
    """The functions `sum(coef[l, m, j] * kernel(x, centres[j]))`, for `lam` `l` and output `m`."""

    kernel: Kernel
    centres: Points
    coef: Float[Array, "lams outputs T"]
    # A cheaper form of the same functions, and how to get it again from the coefficients.
    series: Series | None
    shortcut: Shortcut | None

    def __init__(
        self,
        kernel: Kernel,
        centres: Points,
        coef: Array,
        status: Array | None = None,
        series: Series | None = None,
        shortcut: Shortcut | None = None,
        bound: Array | None = None,
    ) -> None:
        self.kernel, self.centres, self.series, self.shortcut = kernel, centres, series, shortcut
        self.coef = coef.reshape(len(coef), -1, len(centres))
        self.coef_size, self.bound, self.extras = None, bound, {}
        self.status = jnp.zeros(len(coef), jnp.int8) if status is None else status

    def at(self, nodes: Nodes) -> Values:
        series, x = self.series, nodes.points

        def summed(x: Points) -> Values:
            columns = self.coef.reshape(-1, len(self.centres)).T
            return Tiled(self.kernel, x, self.centres).times(columns)

        if series is None:
            return summed(x)

        # A point outside the box costs a sum over the centres, but only for its own tile.
        def tile(x: Points) -> Values:
            return where_covered(series, x, lambda: summed(x))

        return where_covered(series, x, lambda: map_rows(tile, x, tile_rows(len(self.centres))))


class InSeries(Fit):
    """Combinations of the functions `phi`, from a sample that was not kept."""

    phi: Series
    weights: Float[Array, "lams outputs rank"]
    # The sum over the centres, for points outside the box of `phi`, if it has one.
    summed: Any = None

    def at(self, nodes: Nodes) -> Values:
        if nodes.table is not None:
            return einsum(
                "nr,kr->nk", nodes.table, self.weights.reshape(-1, self.weights.shape[-1])
            )
        series, x = self.phi.combine(self.weights), nodes.points
        return where_covered(series, x, lambda: self.summed(x)) if self.summed else series(x)


class FromFunction(Fit):
    """A function of a batch of points, which may hold `row_length` numbers for each."""

    values: Partial
    row_length: int = eqx.field(static=True)

    @classmethod
    def of(cls, predict: Callable[[Points], Any], lams: int, row_length: int) -> FromFunction:
        """From a user's function, which gives a row for each `lam`."""

        def values(x: Points) -> Values:
            rows = jnp.asarray(predict(x), x.dtype)
            if rows.shape[:2] != (lams, len(x)) or rows.ndim > 3:
                raise ValueError(
                    "an estimator's predict(points) must have shape (len(lams), len(points)), "
                    f"here {lams, len(x)}; got {rows.shape}"
                )
            return rows.swapaxes(0, 1).reshape(len(x), -1)

        return cls(jnp.zeros(lams, jnp.int8), Partial(values), row_length)

    def at(self, nodes: Nodes) -> Values:
        return map_rows(lambda x: self.values(x), nodes.points, tile_rows(self.row_length))


def where_covered(series: Series, x: Points, summed: Callable[[], Values]) -> Values:
    covered, fast = series.covers(x), series(x)
    return rerun_if(~covered, lambda: jnp.where(covered[:, None], fast, summed()), fast)


def streamed_sum(
    sample: Sample, coef: Callable[[Data], Values], height: int
) -> Callable[[Points], Values]:
    """The sum over the centres of a sample that is read again, given any block's coefficients."""

    def summed(x: Points) -> Values:
        def term(block: Data) -> Values:
            return Tiled(sample.kernel, x, block.x).times(coef(block))

        return sample.source.total(term, height, 0, sample.size, True)

    return Partial(summed)
