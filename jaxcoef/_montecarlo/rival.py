"""What the difference between two fits of one sample says of the error of the finer one."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._core.numerics import nonzero, norm
from .._core.transforms import split_rows
from .._quadrature.rule import Rule
from .._quadrature.space import z_order
from .._solvers.derivative import Lams

_REGIONS = 32
# How much of the distance between two fits may lie along their error. It is most where the points
# crowd on a line. scripts/differential_grid.py tests these.
_OVERLAP_ON_A_LINE, _OVERLAP = 0.1, 0.02


@jax.jit
def order_by_place(points: Array) -> Int[Array, " n"]:
    low, middle, high = jnp.quantile(points, jnp.array([0.05, 0.5, 0.95], points.dtype), 0)[:, None]
    return z_order((points - middle) / nonzero(high - low)).argsort()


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
    overlap = _OVERLAP_ON_A_LINE if rule.points.shape[1] == 1 else _OVERLAP
    by_distance = distance * (overlap + share * distance / error / 2)
    return 1.25 * jnp.hypot(regions.sum(0), norm(regions, 0)) + by_distance
