"""The Beta quantile function, by interpolation in a table.

Inverting `betainc` costs microseconds a draw, and `jax.random.beta` is a rejection loop. The table
does not depend on the draw, so under `vmap` it is built once.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logsumexp

from .._kernels.algebra import Scalar

_CELLS = 1024


def beta_quantile(a: Scalar, b: Scalar, p: Scalar) -> Scalar:
    """With both axes on the logit scale, the quantile function is smooth and nearly straight."""
    logit_p, logit_x, slope = _table(a, b)
    wanted = jnp.log(p) - jnp.log1p(-p)
    cell = jnp.clip(jnp.searchsorted(logit_p, wanted) - 1, 0, len(logit_p) - 2)
    step, rise = logit_p[cell + 1] - logit_p[cell], logit_x[cell + 1] - logit_x[cell]
    s = (wanted - logit_p[cell]) / step
    # Cubic Hermite interpolation.
    bend = (1 - s) * (step * slope[cell] - rise) - s * (step * slope[cell + 1] - rise)
    return jax.nn.sigmoid(logit_x[cell] + s * rise + s * (1 - s) * bend)


def _table(a: Scalar, b: Scalar) -> tuple[jax.Array, jax.Array, jax.Array]:
    def log_density(z: jax.Array) -> jax.Array:
        return -a * jax.nn.softplus(-z) - b * jax.nn.softplus(z)

    # The grid is finest at the mode, and reaches where either tail holds under exp(-60).
    spread = jnp.minimum(jnp.sqrt(1 / a + 1 / b), 1)
    left, right = (jnp.arcsinh(12 + 70 / (shape * spread)) for shape in (a, b))
    grid = jnp.log(a / b) + spread * jnp.sinh(jnp.linspace(-left, right, _CELLS + 1))
    grid = lax.stop_gradient(grid)

    nodes, weights = (v.astype(grid.dtype)[None] for v in np.polynomial.legendre.leggauss(4))
    half = jnp.diff(grid)[:, None] / 2
    masses = logsumexp(log_density(grid[:-1, None] + half * (1 + nodes)), 1, half * weights)
    below, above = lax.cumlogsumexp(masses)[:-1], lax.cumlogsumexp(masses, reverse=True)[1:]
    inner = grid[1:-1]
    return below - above, inner, jnp.exp(below + above - logsumexp(masses) - log_density(inner))
