"""Whether a kernel is symmetric, and whether it or its derivative depends on `x - u` alone."""

from collections.abc import Callable
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from ..._core.numerics import poison
from ..._core.tangents import perturbed_leaves
from ..._kernels.algebra import Kernel
from ..._kernels.gram import gram_matrix
from ..._kernels.pairwise import Points
from .splines import Splines


def pairs_at_lags(splines: Splines, first: Array, others: Array) -> tuple[Points, Points]:
    """Points and centres that differ by `first` on the first axis, and by `others` on the rest."""
    middle = (splines.low + splines.high)[None] / 2
    x = jnp.pad(first[:, None], [(0, 0), (0, others.shape[1])])
    return middle + x, middle - jnp.pad(others, [(0, 0), (1, 0)])


@jax.jit
def is_stationary(kernel: Kernel, box: Splines) -> Bool[Array, ""]:
    return _ignores_place(jax.vmap(kernel), box, 2**16, coincident=256)


@jax.jit
def is_symmetric(kernel: Kernel, box: Splines) -> Bool[Array, ""]:
    """Whether it seems so on a few pairs. A solve that counts on this checks it in full."""
    unit = np.random.default_rng(0).random((64, len(box.cells))).astype(box.low.dtype)
    x = box.low[None] + unit * (box.high - box.low)[None]
    values = gram_matrix(kernel, x, x)
    return (jnp.abs(values - values.T) <= 16 * jnp.finfo(x.dtype).eps * jnp.abs(values)).all()


@jax.custom_jvp
def with_stationary_derivatives(kernel: Kernel, box: Splines) -> Kernel:
    """The kernel. A derivative that would make it depend on more than `x - u` is NaN."""
    return kernel


@partial(with_stationary_derivatives.defjvp, symbolic_zeros=True)
def _derivatives_jvp(primals: tuple, tangents: tuple) -> tuple[Kernel, Kernel]:
    (kernel, box), moving = lax.stop_gradient(primals), perturbed_leaves(tangents[0])
    (varied, fixed), rng = eqx.partition(kernel, moving), np.random.default_rng(0)
    direction = jax.tree.map(lambda v: rng.uniform(1, 2, v.shape).astype(v.dtype), varied)

    def change(x: Points, u: Points) -> Array:
        values = jax.jvp(lambda v: jax.vmap(eqx.combine(v, fixed))(x, u), (varied,), (direction,))
        return values[1]

    holds = _ignores_place(change, box, 2048, coincident=0)
    checked = jax.tree.map(lambda t, m: poison(t, holds) if m else t, tangents[0], moving)
    return primals[0], checked


def _ignores_place(function: Callable, box: Splines, count: int, coincident: int) -> Array:
    """Whether moving both points alike changes nothing, at every scale of their distance."""
    rng, sides = np.random.default_rng(1), (box.high - box.low)[None]
    unit = rng.random((count, sides.shape[1]))
    scales = np.where(np.arange(count) % 2, 1, np.geomspace(1e-3, 1, count))
    near = unit + (scales * (np.arange(count) >= coincident))[:, None] * (
        np.roll(unit, 1, 0) - unit
    )
    x, u = (box.low[None] + places.astype(sides.dtype) * sides for places in (unit, near))

    def at_lags(lags: Array) -> Array:
        return function(*pairs_at_lags(box, lags[:, 0], lags[:, 1:]))

    values = function(x, u)
    # The projection also reads lags that reach beyond the box.
    change = jnp.abs(values - at_lags(x - u)).max() + 0 * at_lags(10 * (x - u)).sum()
    rounding = jnp.finfo(x.dtype).eps * (jnp.maximum(abs(box.low), abs(box.high)) / sides[0]).max()
    return change <= jnp.minimum(1e5 * rounding, 1e-4) * jnp.abs(values).max()
