"""Many fits from one compiled loop, joined into one: as their mean, or side by side.

A stack is a fit whose arrays have one more axis in front.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Float

from .._core.function import Function, Signature, replaced, staged_call
from .._core.numerics import einsum
from .._kernels.pairwise import Points
from .._sampling.source import Sample
from .fits import Fit, Nodes, OverCentres, Values

AT_A_POINT = Signature("estimator", ("point",), "vector")

Shares = Float[Array, " fits"]


def at_one_point(values: Callable[[Points], Values], dim: int, dtype: Any) -> Function:
    """A closure as a program and its numbers, which can leave a compiled call or a loop."""
    examples = AT_A_POINT.examples(dim, dtype)
    return staged_call(lambda point: values(point[None])[0], AT_A_POINT, *examples)


def at_many_points(function: Function) -> Partial:
    return Partial(_at_each, function)


def _at_each(function: Function, x: Points) -> Values:
    return jax.vmap(function)(x)


def stackable(fit: Fit, sample: Sample) -> Fit:
    """The same, with the values in its closures as arrays of its own."""

    def closed(node: Any) -> Any:
        if not isinstance(node, Partial):
            return node
        return at_many_points(at_one_point(node, sample.source.dim, sample.source.dtype))

    return jax.tree.map(closed, fit, is_leaf=lambda node: isinstance(node, Partial))


class _Mean(Fit):
    stacks: list[tuple[Fit, Shares]]

    def at(self, nodes: Nodes) -> Values:
        # Under `jit` it is traced once, for its shape and for the loop.
        @jax.jit
        def term(member: tuple[Fit, Array]) -> Values:
            return member[1] * member[0].at(nodes)

        total = jnp.zeros_like(jax.eval_shape(term, _first(self.stacks[0])))
        for stack in self.stacks:
            total = lax.scan(lambda total, member: (total + term(member), None), total, stack)[0]
        return total


def mean_of(stacks: list[tuple[Fit, Shares]], sample: Sample, are_rows: bool) -> Fit:
    """The mean of the fits to parts of a sample. With `are_rows`, their centres are its rows."""

    def joined(pick: Callable[[Fit], Any]) -> Any:
        return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *(pick(s) for s, _ in stacks))

    status, coef_size, bound = jax.tree.map(
        lambda leaf: leaf.max(0), joined(lambda s: (s.status, s.coef_size, s.bound))
    )
    fields: Any = {"coef_size": coef_size, "bound": bound, "extras": joined(lambda s: s.extras)}
    stack, shares = stacks[0]
    if len(stacks) > 1 or not isinstance(stack, OverCentres):
        return _Mean(status, stacks, **fields)
    if sample.centres:
        centres, coef = sample.centres.points, einsum("p,plmj->lmj", shares, stack.coef)
    else:
        # Taken from each part in turn, the centres are in the order of the rows.
        kept = slice(sample.source.capacity if are_rows else None)
        centres = stack.centres.swapaxes(0, 1).reshape(-1, sample.source.dim)[kept]
        coef = jnp.moveaxis(stack.coef, 0, -1) * shares[None, None, None]
        coef = coef.reshape(*coef.shape[:2], -1)[..., kept]
    fit = _over(stack, sample, centres, coef, status, lambda c: einsum("p,p...->...", shares, c))
    return replaced(fit, **fields)


class _SideBySide(Fit):
    stack: Fit

    def at(self, nodes: Nodes) -> Values:
        return lax.map(lambda fit: fit.at(nodes)[:, 0], self.stack).T


def side_by_side(stack: Fit, sample: Sample, centres: Points, lams: int) -> Fit:
    """From a fit for each `lam` and output in turn. If they have centres, those are these."""
    status = stack.status.reshape(lams, -1).max(1)
    coef_size, bound = jax.tree.map(jnp.ravel, (stack.coef_size, stack.bound))
    if not isinstance(stack, OverCentres):
        return _SideBySide(status, stack, coef_size=coef_size, bound=bound)
    coef = stack.coef.reshape(lams, -1, len(centres))
    fit = _over(stack, sample, centres, coef, status, lambda c: c[..., 0].T)
    return replaced(fit, coef_size=coef_size, bound=bound)


def _over(
    stack: OverCentres, sample: Sample, centres: Points, coef: Array, status: Array, join: Callable
) -> OverCentres:
    series, shortcut = _first((stack.series, stack.shortcut))
    if stack.series:
        series = replaced(series, coefficients=join(stack.series.coefficients))
    return OverCentres(sample.kernel, centres, coef, status, series, shortcut)


def _first(stack: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], stack)
