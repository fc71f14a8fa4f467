"""Estimators over centres other than the rows."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from .._core import checks
from .._kernels.algebra import Kernel
from .._kernels.general import require_points
from .._sampling.data import Centres
from .._sampling.source import Sample
from .._solvers.base import Job
from .._solvers.derivative import Lams
from .._solvers.fits import Fit
from .estimators import Estimator, Training
from .wrappers import Wrapper


class Nystrom(Estimator):
    """The paper's estimator over `count` of the rows as centres, in time linear in `T`.

    The centres are the rows `floor((j + 1/2) T / count)`, or all rows if there are no more than
    that. With `G` the kernel between the rows and those `m` centres, the coefficients are
    `(G'G + lam * T * m)**-1 G'y`, so `lam` keeps its meaning.

    Example:
        >>> import jaxcoef as jc, numpy as np
        >>> x, few = np.arange(100.0), jc.estimators.Nystrom(4)
        >>> jc.fit(jc.kernels.Gaussian(30), x, x, 1e-2, estimator=few).centres.ravel().tolist()
        [12.0, 37.0, 62.0, 87.0]
    """

    count: int = eqx.field(static=True)

    def __init__(self, count: int) -> None:
        self.count = checks.count("count", count)

    @property
    def name(self) -> str:
        return f"Nystrom({self.count})"

    @property
    def is_tikhonov(self) -> bool:
        return type(self) is Nystrom

    def centre_count(self, size: int) -> int:
        return min(self.count, size)

    def centres_in(self, sample: Sample) -> Centres:
        # Cross-validation keeps the centres of the whole sample.
        if sample.centres:
            return sample.centres
        most = self.centre_count(sample.source.capacity)
        size = jnp.asarray(sample.size, int)
        if (2 * most) ** 2 > np.iinfo(size.dtype).max:
            raise ValueError(f"{most} centres need float64 turned on, for its 64-bit integers")
        count = jnp.clip(size, 1, most)
        # In two parts, so that no product overflows.
        whole, rest = divmod(size, 2 * count)
        odd = 2 * jnp.minimum(jnp.arange(most), count - 1) + 1
        return Centres(sample.source.rows(odd * whole + odd * rest // (2 * count), count).x, count)

    def fit(self, sample: Training, lams: Lams) -> Fit:
        return sample.tikhonov(lams)


class OverGiven(Wrapper):
    """What `centres=` makes of an estimator."""

    points: Any

    @property
    def is_tikhonov(self) -> bool:
        return self.estimator.is_tikhonov

    def job(self, job: Job) -> Job:
        return self.estimator.job(job._replace(centres=len(self.points)))

    def require_like(self, kernel: Kernel, x: Any, dtype: np.dtype) -> None:
        if self.points.shape[1] != x.shape[1]:
            raise ValueError(
                f"centres must have the {x.shape[1]} columns of x, got shape {self.points.shape}"
            )
        checks.require_resolved("centres", self.points, dtype, beside=x[:4096])
        require_points(kernel, x, self.points)

    def centre_count(self, size: int) -> int:
        return len(self.points)

    def centres_in(self, sample: Sample) -> Centres:
        return Centres(self.points, jnp.array(len(self.points)))

    def fit(self, sample: Training, lams: Lams) -> Any:
        return self.estimator.fitted(sample.sample, lams, sample.solver)


def over(centres: Any, estimator: Estimator) -> Estimator:
    """The estimator over these centres, if there are any."""
    if centres is None:
        return estimator
    if not estimator.takes_centres:
        raise ValueError(f"centres= cannot be used with {estimator.name}; leave one of them out")
    points = checks.points("centres", centres)
    checks.require("centres", points, checks.FINITE)
    return OverGiven(estimator, points)
