"""What the difference between two fits of one sample says of the error of the finer one."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._core.numerics import nonzero, norm
from .._core.transforms import split_rows
from .._quadrature.rule import Rule
from .._quadrature.space import in_spreads, z_order
from .._solvers import margins
from .._solvers.derivative import Lams

_REGIONS = 32


@jax.jit
def order_by_place(points: Array) -> Int[Array, " n"]:
    return z_order(in_spreads(points, points)).argsort()


def likely_change(
    rule: Rule, order: Array, fine: Float[Array, "n lams"], coarse: Array, share: Array
) -> Lams:
    """How much the L2 error changes from the coarse fit to the fine one.

    The two errors can agree by chance, where gains in one region cancel losses in another. So the
    regions' own changes count too, and so does the distance between the fits, which cannot cancel.
    """
    roots = jnp.sqrt(rule.weights / len(rule.weights)).reshape(-1, 1)
    misses, apart = (fine - rule.target) * roots, (coarse - fine) * roots
    error = nonzero(norm(misses, 0))
    changes = (apart / error[None] * (misses + apart / 2))[order]
    regions = split_rows(changes, -(-len(order) // _REGIONS), "constant").sum(1)
    distance = norm(apart, 0)
    overlap = margins.OVERLAP_ON_A_LINE if rule.points.shape[1] == 1 else margins.OVERLAP
    by_distance = distance * (overlap + share * distance / error / 2)
    return margins.CHANGE * jnp.hypot(regions.sum(0), norm(regions, 0)) + by_distance
