"""The l1 penalty on the coefficients."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._core import hardware, tolerances
from .._core.function import replaced
from .._core.numerics import matmul, nonzero
from .._core.status import Status, first_failure, flag
from .._core.tangents import no_derivative
from .._kernels.operator import Tiled
from .._sampling.data import Centres, Data
from .._sampling.source import Sample
from .._solvers.active_set import lasso_path
from .._solvers.base import Job, Solver
from .._solvers.centres import Design
from .._solvers.derivative import Lams, Path
from .._solvers.fits import Fit, OverCentres
from .estimators import Estimator, Training

_ONLY_IN_LAM = "Lasso has derivatives in lam alone, and none in the kernel, the data or the problem"


class Lasso(Estimator):
    """The least `mean(weights * (K @ coef - y)**2) + lam * sum(abs(coef))`. Most `coef` are 0.

    It has an exact method of its own, and ignores `solver`. That takes time `T**3` and memory
    `T**2`, or over `m` given centres time `T * m**2`. One call serves a whole path of `lam`.

    Each fit reports two extras. "nonzero" counts its coefficients. "gap" is its duality gap, which
    bounds both the excess in the objective and the mean squared error of the fitted values. A fit
    is flagged if that is above `1e-9 * mean(y**2)`, or `1e-4` in float32. It has derivatives in
    `lam` alone.

    Example:
        >>> import jaxcoef as jc, numpy as np
        >>> x, kernel = np.linspace(0, 1, 101), jc.kernels.Laplace(0.1)
        >>> y, sparse = jc.gram(kernel, x)[:, 30], jc.estimators.Lasso()
        >>> np.flatnonzero(jc.fit(kernel, x, y, 1e-2, estimator=sparse).coef).tolist()
        [30]
    """

    power = 1
    takes_centres = True
    holds_rows = True
    derivatives = 1

    def floor(self, dtype: Any) -> float:
        return tolerances.LASSO_FLOOR(dtype)

    def lam_scale(self, largest: Any, y: Any) -> Any:
        return largest * nonzero(jnp.sqrt(jnp.square(y).mean()))

    def solver_for(self, asked: Any) -> Solver:
        return ActiveSet()

    def fit(self, sample: Training, lams: Lams) -> Fit:
        return sample.solver.solve(sample.sample, lams)


class ActiveSet(Solver):
    takes_centres: ClassVar[bool] = True

    def solve(self, sample: Sample, lams: Lams) -> Fit:
        centres = sample.centres or Centres(sample.whole().x, sample.size)
        design = Design.of(sample._replace(centres=centres))
        normal, cross = (no_derivative(_ONLY_IN_LAM, part) for part in design.moments(None))
        # The design's unknowns are the coefficients over this, and its loss is a sum.
        unit = design.columns[0]
        h = lams * sample.size.astype(lams.dtype) * unit / 2
        fixed = lax.stop_gradient(h)
        t, slopes = lax.map(lambda b: lasso_path(normal, b, fixed), cross)
        # Between its kinks the path is a line.
        coef = unit * (t + slopes * (h - fixed)[None, :, None]).swapaxes(0, 1)

        gap, energy = _gap(*lax.stop_gradient((design, coef, lams)))
        is_near = gap <= tolerances.LASSO_GAP(lams.dtype) * energy[None]
        status = first_failure(
            flag(~(jnp.isfinite(normal).all() & jnp.isfinite(energy).all()), Status.NOT_FINITE),
            flag(~is_near.all(1), Status.NOT_OPTIMAL),
        )
        extras = {"gap": gap.max(1), "nonzero": (coef != 0).any(1).sum(1).astype(gap.dtype)}
        return replaced(OverCentres(sample.kernel, centres.points, coef, status), extras=extras)

    @property
    def remedy(self) -> str:
        return "Lasso holds a square matrix of its centres, so pass fewer as centres="

    def seconds(self, job: Job) -> float:
        nanoseconds = (
            0.02 * job.size * job.columns**2 + 2e3 * job.columns * math.sqrt(job.lams) * 32
        )
        return hardware.seconds(nanoseconds * job.outputs, job.dtype, 10) + job.seconds_over_centres

    def memory(self, job: Job) -> float:
        return 7.0 * job.columns**2 * job.dtype.itemsize + job.bytes_over_centres


def _gap(design: Design, coef: Path, lams: Lams) -> tuple[Array, Array]:
    """The duality gaps, and each output's mean square. They come from the kernel itself."""
    columns, size = coef.reshape(-1, coef.shape[-1]).T, design.size.astype(lams.dtype)

    def term(block: Data) -> tuple[Array, Array, Array]:
        weights, y = block.row_weights, jnp.tile(block.weighted_y, (1, len(lams)))
        gram = Tiled(design.kernel, block.x, design.centres.points)
        weighted, back = gram.there_and_back(-columns, weights, y)
        return back, matmul(1 / nonzero(weights), weighted**2), (block.weighted_y * block.y).sum(0)

    back, loss, energy = (total / size for total in design.total(term, False))
    back, lams = back * (design.columns > 0)[:, None], jnp.repeat(lams, coef.shape[1])
    # The residuals, shrunk by this, are feasible for the dual.
    shrink = lams / jnp.maximum(2 * jnp.abs(back).max(0), lams)
    slack = lams[None] * jnp.abs(columns) - 2 * shrink[None] * columns * back
    gap = jnp.maximum((1 - shrink) ** 2 * loss + slack.sum(0), 0)
    return gap.reshape(coef.shape[:2]), energy
