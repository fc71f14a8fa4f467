"""What a solver or an estimator gives: a fitted function for each `lam` and output."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from .._core.numerics import einsum, poison
from .._core.workarounds import any_in_batch
from .._kernels.algebra import Kernel
from .._kernels.operator import Tiled
from .._kernels.pairwise import Points
from .series import Series, Shortcut

Values = Float[Array, "n lams*outputs"]


class Nodes(NamedTuple):
    """Points at which many fits are evaluated, with what their solver has tabulated there."""

    points: Points
    table: Any = None


class Fit(eqx.Module):
    """Fitted functions, one for each `lam`. Call it on points of shape `(n, d)`."""

    status: Int[Array, " lams"]

    @abc.abstractmethod
    def at(self, nodes: Nodes) -> Values: ...

    def __call__(self, points: Points) -> Float[Array, "lams n *outputs"]:
        values = self.at(Nodes(points)).reshape(len(points), len(self.status), -1).swapaxes(0, 1)
        return values[..., 0] if values.shape[2] == 1 else values

    def mapped(self, function: Callable[[Array], Array]) -> "Fit":
        """The fits with `function` applied to each of their values."""
        return _Mapped(self.status, self, function)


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
    ) -> None:
        self.kernel, self.centres, self.series, self.shortcut = kernel, centres, series, shortcut
        self.coef = coef.reshape(len(coef), -1, len(centres))
        self.status = jnp.zeros(len(coef), jnp.int8) if status is None else status

    def at(self, nodes: Nodes) -> Values:
        def summed() -> Values:
            columns = self.coef.reshape(-1, len(self.centres)).T
            return Tiled(self.kernel, nodes.points, self.centres).times(columns)

        if self.series is None:
            return summed()
        covered, fast = self.series.covers(nodes.points), self.series(nodes.points)
        return lax.cond(
            any_in_batch(~covered),
            lambda: jnp.where(covered[:, None], fast, summed()),
            lambda: fast,
        )


class InSeries(Fit):
    """Combinations of the functions `phi`, from a sample that was not kept. NaN outside its box."""

    phi: Series
    weights: Float[Array, "lams outputs rank"]

    def at(self, nodes: Nodes) -> Values:
        if nodes.table is None:
            return poison(
                self.phi.combine(self.weights)(nodes.points), self.phi.covers(nodes.points)
            )
        return einsum("nr,kr->nk", nodes.table, self.weights.reshape(-1, self.weights.shape[-1]))


class _Mapped(Fit):
    fit: Fit
    function: Callable[[Array], Array] = eqx.field(static=True)

    def at(self, nodes: Nodes) -> Values:
        return self.function(self.fit.at(nodes))
