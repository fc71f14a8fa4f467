"""How far a fit on the grid is from the exact one.

A grid with half the cells shows the effect of a spectrum that decays. It cannot show a spike that
both grids miss alike, so the kernel itself is consulted too. Below, `E` is the kernel less its
projection, and `t` is `T` times the coefficients.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._core.hardware import tile_rows
from ..._core.numerics import nonzero, norm
from ..._kernels.algebra import Adjoint, Kernel
from ..._kernels.pairwise import Points
from ..._sampling.data import Data
from ..._sampling.source import Given, Sample
from .. import margins
from ..base import Approximation, Solver
from ..derivative import Lams
from ..fits import Fit, Nodes, Values, streamed_sum
from .projection import Grid, Projection, off_diagonal, probe_rows

_EXACT_ROWS, _COMPARED_ROWS = 128, 2**14


class Misfit(Approximation):
    # The size of `E` on the diagonal, and of the part of it that the nugget does not put back.
    diagonal: Float[Array, ""]
    uneven: Float[Array, ""]
    # Off the diagonal: the mean square of `E`, and its mean size, which bounds its norm.
    square: Float[Array, ""]
    size: Float[Array, ""]
    # How much `E` adds to the eigenvalues of smooth functions. A projection should add nothing.
    shift: Float[Array, ""]
    # The size of `E` over that of the coarser grid.
    ratio: Float[Array, ""]
    # Points all over the box, if the error must be small at each and not only in the mean.
    everywhere: Points | None = None

    @classmethod
    def of(
        cls,
        tol: float,
        rival: Solver,
        kernel: Kernel,
        grids: tuple[Grid, Grid],
        projections: tuple[Projection, Projection],
        pilot: Data,
    ) -> Misfit:
        """From the fine and the coarse projection, on pairs of these points."""
        x, rows, (fine, coarse) = pilot.x, probe_rows(grids[0].splines), projections
        left_out, more = (
            off_diagonal(kernel, grid, projection.core, pilot, rows)
            for grid, projection in zip(grids, projections, strict=True)
        )
        diagonal, square = jnp.sqrt(jnp.square(fine.lacking).mean()), jnp.square(left_out).mean()
        size, ratio = jnp.abs(left_out).mean(), jnp.sqrt(square / nonzero(jnp.square(more).mean()))
        # What varies within a cell differs between the grids, and acts only at second order.
        first, second = (p.lacking - p.lacking.mean() for p in (fine, coarse))
        uneven = jnp.sqrt(jnp.abs((first * second).mean()) / 2 + first.var() / len(first))
        # Crowded points show in the mean. A spike that no grid resolves may be too rare to.
        means = left_out.mean(1)
        shift = jnp.maximum(jnp.abs(means.mean()) - 3 * means.std() / len(means) ** 0.5, 0)
        shift += size * jnp.clip((ratio - 0.7) / 0.2, 0, 1) + jnp.finfo(x.dtype).eps * fine.size
        # Values that repeat can keep step with both grids, and then no row's mean averages out.
        ordered = jnp.sort(x, 0)
        has_ties = (ordered[1:] == ordered[:-1]).mean(0, dtype=x.dtype).max() > 0.5
        shift += has_ties * jnp.sqrt(jnp.maximum(means.var() - 2 * square / len(x), 0)) / 2
        # A spike that no pair has met covers no more than the share of one pair.
        square += diagonal**2 / left_out.size
        return cls(tol, rival, diagonal, uneven, square, size, shift, ratio)

    def share(self, power: int) -> Array:
        """The changes to ever finer grids fall off at least as `E` does, and so add up to this."""
        total = jnp.clip(self.ratio / jnp.maximum(1 - self.ratio, 0.1), 0.25, 3)
        return total * (margins.NEAR_POLES if power == 1 else 1)

    def in_fitted(self, fit: Fit, rival: Fit, data: Data, is_tikhonov: bool) -> Lams:
        """The worst over the outputs, each of which has a scale of its own."""
        some = data.spread(_COMPARED_ROWS)
        fitted = fit.at(Nodes(some.x))
        error = jnp.repeat(fit.bound, fitted.shape[1] // len(fit.bound))
        if self.everywhere is not None:
            change = fit.at(Nodes(self.everywhere)) - rival.at(Nodes(self.everywhere))
            share = self.share(2 if is_tikhonov else 1)
            error = margins.PEAK * error + share * jnp.abs(change).max(0)
            largest = jnp.tile(jnp.abs(data.y).max(0), len(fit.status))
            size = jnp.maximum(largest, jnp.abs(fitted).max(0))
        else:
            size = _mean_size(fitted, some.row_weights)
            # Only the paper's estimator has a bound that nothing can amplify.
            if not is_tikhonov:
                error += _mean_size(fitted - rival.at(Nodes(some.x)), some.row_weights)
        worst = (error / nonzero(size)).reshape(len(fit.status), -1).max(1)
        return worst if is_tikhonov else margins.with_caution(worst)

    def in_error(
        self, fit: Fit, size: Array, lams: Lams, power: int, noise: Array, error: Lams
    ) -> Lams:
        size, residual = size.astype(lams.dtype), jnp.hypot(noise, error)
        t, knee = (fit.coef_size, jnp.sqrt(lams)) if power == 2 else (residual / lams, lams)
        # Kernel ridge's `t` is the residual over lam, of which only the error is smooth.
        smooth = t + error / (2 * knee) if power == 2 else error / lams
        first_order = (self.shift + self.uneven / size) * smooth
        # Each centre adds a bump of `E`, which new points meet at random.
        t += (power == 2) * self.size * residual / lams
        bumps = self.square * t**2 / size / nonzero(2 * error)
        # The sample's own bumps act like a larger lam.
        damping = self.square / (size * knee**2) * error / 4
        return first_order + bumps + damping

    def at_centres(self, fit: Fit, size: Array, lams: Lams, power: int, residual: Lams) -> Lams:
        t = fit.coef_size if power == 2 else residual / lams
        return 3 * self.diagonal * t / size.astype(lams.dtype)


def bound_from_exact_rows(
    kernel: Kernel, data: Data, t: Values, fitted: Values, nugget: Array, lams: Lams | None
) -> Array:
    """A bound on the root mean square of the error in each column of `fitted`, for any `t`.

    With `p = fitted + nugget t`, the exact fit differs from `p` by at most `|A t - p|`, and by the
    residual `A'(y - p) - lam t` over `2 sqrt(lam)`. A few rows of `K` measure both in linear time.
    Only Tikhonov's fits have that residual. For any other, `lams` is None.
    """
    kernel, data, t, fitted, nugget, lams = lax.stop_gradient(
        (kernel, data, t, fitted, nugget, lams)
    )
    rows, size = data.places(_EXACT_ROWS), data.size.astype(t.dtype)
    own = fitted + nugget * t

    # A row of no weight is predicted too.
    weights = data.row_weights[rows]
    weights = jnp.maximum(weights, weights.mean())
    image = exact_rows(kernel, data.x[rows], data.x, t * data.centre_weights[:, None]) / size
    bound = _mean_size(image - own[rows], weights) + _mean_size(nugget * t[rows], weights)
    if lams is None:
        return bound
    lams = jnp.repeat(lams, data.y.shape[1])
    y = jnp.tile(data.y, (1, len(lams) // data.y.shape[1]))
    residual = (y - own) * data.row_weights[:, None]
    back = exact_rows(Adjoint(kernel), data.x[rows], data.x, residual) / size - lams[None] * t[rows]
    return bound + _mean_size(back, data.centre_weights[rows]) / (2 * jnp.sqrt(lams))


def exact_rows(kernel: Kernel, x: Points, centres: Points, columns: Values) -> Values:
    """`kernel(x, centres) @ columns` for a few points, in blocks of the many centres."""
    sample = Sample(kernel, Given(centres, columns, None, len(centres)), jnp.array(len(centres)))
    return streamed_sum(sample, lambda block: block.y, tile_rows(2 * len(x)))(x)


def _mean_size(values: Values, weights: Array) -> Array:
    return norm(values * jnp.sqrt(weights / len(weights))[:, None], 0)
