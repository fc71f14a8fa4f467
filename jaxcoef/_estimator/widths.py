"""Where the centres go, and a Gaussian's width for each feature."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array
from scipy.optimize import minimize

from .._core.numerics import matmul
from .._solvers.spectrum import row_products
from .smoothers import padded
from .table import Table

_CENTRES, _STEPS = 256, 40
# A weak prior: the logarithms of the widths spread by about this much.
_SPREAD = 2.0


class Spread:
    """Points in an order that covers them evenly: the further from those taken, the likelier."""

    def __init__(self, points: np.ndarray) -> None:
        self._rng = np.random.default_rng(0)
        self._pool = self._rng.permutation(len(points))[: 2**14]
        self._points = points[self._pool]
        self._norms = np.square(self._points).sum(1)
        self._distances = np.full(len(self._pool), np.inf)
        self._order: list[int] = []
        # The mean distance to the nearest of them, after each.
        self.gaps: list[float] = []

    def first(self, count: int) -> np.ndarray:
        while len(self._order) < min(count, len(self._pool)):
            chances = np.cumsum(np.sqrt(self._distances)) if self._order else np.ones(1)
            new = int(np.searchsorted(chances, self._rng.random() * chances[-1]))
            self.gaps.append(chances[-1] / len(chances))
            more = self._norms + self._norms[new] - 2 * self._points @ self._points[new]
            self._distances = np.clip(more, 1e-30, self._distances)
            self._distances[new] = 0
            self._order.append(new)
        return self._pool[self._order[:count]]


def learned(table: Table, width: float, lam: float) -> np.ndarray:
    """Widths that lower the leave-one-out error over a few centres, by its gradient from here."""
    dim, count = table.points.shape[1], table.observations
    centres = table.points[Spread(table.points).first(_CENTRES)]
    y = table.y / (np.abs(table.y).max() or 1)
    weights = table.weights, table.withheld, table.votes
    # A few shapes serve all tables. Centres and rows that are added have no weight.
    rows = [_widened(table.x, 256), *(padded(v, "constant", 256) for v in (y, *weights))]
    columns = [_widened(centres, 64), padded(np.ones(len(centres)), "constant")]
    arguments = jax.device_put(rows + columns)

    def objective(logs: np.ndarray) -> tuple[float, np.ndarray]:
        widths, offsets = padded(logs[1:], "constant", 8), logs[1:] - logs[1:].mean()
        value, (by_lam, by_widths) = jax.device_get(_log_error(logs[0], widths, *arguments))
        prior = offsets / (count * _SPREAD**2)
        if not np.isfinite(value):
            return 1e3, 0 * logs
        return value + prior @ offsets, np.append(by_lam, by_widths[:dim] + 2 * prior)

    start = np.log([np.clip(lam, 1e-9, 1e-2), *[width] * dim])
    bounds = [(-30, 3)] + [(start[1] - 5, start[1] + 7)] * dim
    options = {"maxfun": _STEPS, "maxiter": _STEPS, "ftol": 1e-4, "maxcor": 20}
    best = minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return np.exp(best.x[1:])


def _widened(points: np.ndarray, step: int) -> np.ndarray:
    return padded(padded(points, "edge", step).T, "constant", 8).T


@jax.jit
def _log_error(log_lam: Array, log_widths: Array, *rest: Array) -> tuple:
    return jax.value_and_grad(_left_out, (0, 1))(log_lam, log_widths, *rest)


def _left_out(
    log_lam: Array,
    logs: Array,
    x: Array,
    y: Array,
    weights: Array,
    withheld: Array,
    votes: Array,
    centres: Array,
    counted: Array,
) -> Array:
    """By a Cholesky factor, which for one `lam` is several times quicker than `loo_error`."""
    x, centres = (points * jnp.exp(-logs)[None] for points in (x, centres))
    halves = (centres**2).sum(1)[:, None] / 2 + (x**2).sum(1)[None] / 2
    gram = jnp.exp(row_products(centres, x) - halves) * counted[:, None]
    normal = row_products(gram * weights[None], gram)
    shift = (jnp.exp(log_lam) + 1e-12) * jnp.trace(normal)
    eye = jnp.eye(len(normal))
    root = solve_triangular(jnp.linalg.cholesky(normal + shift * eye), eye, lower=True)
    z = matmul(root, gram)
    misses = (y - matmul(matmul(z, weights * y), z)) / (1 - withheld * (z**2).sum(0))
    return jnp.log(matmul(votes, misses**2) + 1e-30)
