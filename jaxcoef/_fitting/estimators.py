"""What an estimator is, and those that a solver's own equations give."""

import abc
import functools
import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import checks
from .._core.filters import TIKHONOV, Filter
from .._core.function import replaced, stage
from .._kernels.algebra import Kernel, KernelLike, Point, Scalar, as_kernel
from .._kernels.general import require_points
from .._sampling.data import Centres, Data
from .._sampling.source import Sample, Source
from .._solvers.auto import AutoSolver
from .._solvers.base import Job, Solver
from .._solvers.derivative import Lams
from .._solvers.fits import Fit, FromFunction


class Training:
    """One sample as an estimator sees it: through the solver, or as rows."""

    def __init__(self, estimator: Estimator, sample: Sample, solver: Solver) -> None:
        self._estimator, self.sample, self.solver = estimator, sample, solver
        # Every solve, so that an estimator cannot hide one that failed.
        self.fits: list[Fit] = []

    def tikhonov(self, lams: Lams) -> Fit:
        return self.filtered(TIKHONOV, lams)

    def filtered(self, filter: Filter, lams: Lams) -> Fit:
        if filter != TIKHONOV and not self.solver.takes_filters:
            raise TypeError(
                f"{self.solver.name} applies no filter but Tikhonov's; use another solver"
            )
        return self._checked(2, self.solver.solve, self.sample._replace(filter=filter), lams)

    def kernel_ridge(self, lams: Lams) -> Fit:
        return self._checked(1, self.solver.kernel_ridge, self.sample, lams)

    def rows(self) -> tuple[Array, Array]:
        """`x` of shape `(T, d)`, and `y` of shape `(T,)`, or `(T, m)` for several outputs."""
        if not self._estimator.reads_rows:
            raise TypeError("an estimator that calls rows() must declare reads_rows = True")
        data = self.sample.whole()
        if data.weights is not None:
            raise TypeError("an estimator that reads the rows itself takes no weights")
        return data.x, data.y[:, 0] if data.y.shape[1] == 1 else data.y

    def _checked(self, power: int, solve: Any, sample: Sample, lams: Lams) -> Fit:
        if power != self._estimator.power:
            raise TypeError(f"an estimator that builds on this fit must declare power = {power}")
        self.fits.append(solve(sample, jnp.ravel(lams)))
        return self.fits[-1]


class Estimator(eqx.Module):
    """The base class of estimators. A subclass defines `fit(sample, lams)`."""

    @abc.abstractmethod
    def fit(self, sample: Training, lams: Lams) -> Any:
        """A function from points of shape `(n, d)` to values with a row for each of `lams`."""

    @property
    def power(self) -> int:
        """`lam` is added to this power of the kernel's matrix, and so scales like that power."""
        return 2

    @property
    def reads_rows(self) -> bool:
        """Whether it needs the rows themselves. It is then compiled for each size."""
        return False

    def kernel_for(self, kernel: Kernel) -> Kernel:
        """The kernel to fit with, given that of the call."""
        return kernel

    @property
    def name(self) -> str:
        return type(self).__name__

    # The rest serves the built-in estimators.

    @property
    def is_default(self) -> bool:
        return type(self) is Tikhonov

    @property
    def is_tikhonov(self) -> bool:
        """Whether it is the paper's estimator, over whichever centres."""
        return self.is_default

    @property
    def is_users(self) -> bool:
        """If not, each fit is a sum of the kernel, and depends on its own `lam` alone."""
        return not _is_built_in(self)

    @property
    def derivatives(self) -> float:
        """The most derivatives of an expected error that its samples can give."""
        return math.inf

    @property
    def holds_rows(self) -> bool:
        """Whether it holds the whole sample, even if its solver streams."""
        return self.reads_rows

    def streams_with(self, solver: Solver) -> bool:
        return solver.streams and not self.holds_rows

    @property
    def takes_centres(self) -> bool:
        return self.power == 2 and not self.reads_rows and not self.centre_count(1)

    @property
    def selects(self) -> bool:
        """Whether it gives one fit, at the `lam` that it reports, for a whole grid."""
        return False

    def unselected(self) -> Estimator:
        """The same with a fit for each `lam`."""
        return self

    def lam_scale(self, largest: Any, y: Any) -> Any:
        """The scale of `lam`, for a kernel of this size and these values."""
        return largest**self.power

    def floor(self, dtype: np.dtype) -> float:
        """Default grids stop at this fraction of that scale, if not before."""
        return 0.0

    def weight_at(self, x: Point) -> Scalar:
        return jnp.ones_like(x[0])

    def held_out_loss(self, x: Any, misses: Any) -> Any:
        """Of shape `(rows, lams)`, from misses of shape `(rows, lams, outputs)` at these points."""
        return (misses**2).mean(2)

    @property
    def is_robust(self) -> bool:
        """Whether its error has all moments, whatever the noise."""
        return False

    def program_at(self, size: int) -> Any:
        """Sizes may share a compiled program only if this is the same for them."""
        return size if self.reads_rows else None

    def as_solved(self, size: Any, lams: Any) -> tuple[Any, Any]:
        """The size and `lam` that its solver sees."""
        return size, lams

    def job(self, job: Job) -> Job:
        """What it asks of its solver, for this request."""
        smallest = self.as_solved(job.size, job.smallest_lam)[1]
        centres = self.centre_count(job.size) or job.centres
        return job._replace(power=self.power, centres=centres, smallest_lam=smallest)

    def centre_count(self, size: int) -> int:
        """The most centres that it chooses for a sample of this size, or 0 if they are the rows."""
        return 0

    def centres_in(self, sample: Sample) -> Centres | None:
        return sample.centres

    def require_like(self, kernel: Kernel, x: Any, dtype: np.dtype) -> None:
        """Raise unless its centres suit this kernel and these given points."""
        require_points(kernel, x, x)

    def staged(self, job: Job) -> Estimator:
        return stage(self, job.dim, job.dtype)

    def solver_for(self, asked: Any) -> Any:
        return asked

    def sums(self, solver: Solver, block: Data) -> Any:
        """What it keeps of a block of rows. Its totals come back as `sample.sums`."""
        return solver.sums(block, self.power)

    def summed(self, sample: Sample, solver: Solver) -> Sample:
        sums = sample.total(lambda block: self.sums(solver, block), solver.block_rows(1))
        return sample._replace(sums=sums)

    def refitted(self, sample: Sample, lams: Lams, solver: Solver) -> Fit:
        """For a sample that has no sums yet."""
        return self.fitted(self.summed(sample, solver), lams, solver)

    def fitted(self, sample: Sample, lams: Lams, solver: Solver) -> Fit:
        training = Training(self, sample._replace(centres=self.centres_in(sample)), solver)
        predict = self.fit(training, lams)
        if _is_built_in(self) or {id(fit) for fit in training.fits} == {id(predict)}:
            return predict
        if not callable(predict):
            raise TypeError(f"an estimator must return a function of points, got {predict!r}")
        rows = sample.source.capacity if self.reads_rows else 64
        if not isinstance(predict, Fit) or len(training.fits) > 1:
            predict = FromFunction.of(predict, len(lams), rows)

        def worst(field: str) -> Array:
            arrays = (getattr(fit, field) for fit in (predict, *training.fits))
            alike = (a if a.shape == lams.shape else a.max() for a in arrays if a is not None)
            zero = jnp.zeros_like(predict.status if field == "status" else lams)
            return functools.reduce(jnp.maximum, alike, zero)

        return replaced(predict, **{name: worst(name) for name in ("status", "coef_size", "bound")})


def _is_built_in(estimator: Estimator) -> bool:
    return type(estimator).__module__.startswith("jaxcoef.")


def with_solver(
    estimator: Estimator, asked: Any, kernel: Kernel, source: Source, job: Job
) -> tuple[Estimator, AutoSolver]:
    """The estimator staged for this job, and its automatic solver. The kernel is staged already."""
    # Each call of a module's method would add a tenth to the time of a small fit.
    if not estimator.is_default:
        estimator, job = estimator.staged(job), estimator.job(job)
        asked, kernel = estimator.solver_for(asked), estimator.kernel_for(kernel)
    return estimator, AutoSolver(asked, kernel, source, job)


class Tikhonov(Estimator):
    """The paper's estimator, and the default: `coef = (K'K + lam * T**2)**-1 K'y`.

    It serves any kernel, with every solver, and has derivatives in all that `fit` takes. Its bias
    cannot fall faster than `lam`, so `Iterated` does better for a very smooth target.
    """

    def fit(self, sample: Training, lams: Lams) -> Fit:
        return sample.tikhonov(lams)


class Filtered(Estimator):
    """`T * coef = g(A'A) A'y` for `A = K / T`, where `g` is a filter other than Tikhonov's."""

    @property
    @abc.abstractmethod
    def filter(self) -> Filter: ...

    def fit(self, sample: Training, lams: Lams) -> Fit:
        return sample.filtered(self.filter, self.as_solved(None, lams)[1])


class Iterated(Filtered):
    """Iterated Tikhonov: fit, and then fit the residual again `order - 1` times.

    Its filter is `g(s) = (1 - (lam / (s + lam))**order) / s`. Tikhonov's bias cannot fall faster
    than `lam`, however smooth the target is. This one's can fall like `lam**order`. It shares
    Tikhonov's factorization, and is served wherever that is at `lam / order`.

    Example:
        >>> import jaxcoef as jc
        >>> twice = jc.estimators.Iterated(2)
        >>> round(float(jc.fit(jc.kernels.Constant(), [0, 1], [1, 1], 1.0, estimator=twice)(0)), 3)
        0.75
    """

    order: int = eqx.field(static=True)

    def __init__(self, order: int) -> None:
        self.order = checks.count("order", order)

    @property
    def name(self) -> str:
        return f"Iterated({self.order})"

    @property
    def filter(self) -> Filter:
        return Filter(self.order)

    def as_solved(self, size: Any, lams: Any) -> tuple[Any, Any]:
        return size, lams / self.order

    def lam_scale(self, largest: Any, y: Any) -> Any:
        return self.order * largest**2


class GradientFlow(Filtered):
    """Gradient descent on the coefficients with no penalty, from 0 until the time `1 / lam`.

    Its filter is `g(s) = (1 - exp(-s / lam)) / s`, whose bias falls as fast as the target's
    smoothness allows. It shares Tikhonov's factorization, and is served wherever that is.
    """

    @property
    def filter(self) -> Filter:
        return Filter(math.inf)


class KernelRidge(Estimator):
    """Kernel ridge regression: `coef = (K + lam * T)**-1 y`, with any solver and at any size.

    Its `lam` acts on `K`, where Tikhonov's acts on `K'K`, so compare each at its own best `lam`. It
    is served down to about `1e-10 * sup|k|`, or `1e-4` in float32. Among the `extras` of a sweep,
    it records its error as "kernel ridge".

    Args:
        kernel: by default, that of the call. If the kernel is indefinite, the fit has poles in
            `lam`, and a `lam` that is too near one is flagged.

    Example:
        >>> import jaxcoef as jc
        >>> ridge = jc.estimators.KernelRidge()
        >>> round(float(jc.fit(jc.kernels.Constant(), [0, 1], [1, 2], 0.5, estimator=ridge)(0)), 3)
        1.0
    """

    power = 1
    kernel: Kernel | None

    def __init__(self, kernel: KernelLike | None = None) -> None:
        self.kernel = None if kernel is None else as_kernel(kernel)

    @property
    def name(self) -> str:
        return "kernel ridge"

    def kernel_for(self, kernel: Kernel) -> Kernel:
        return kernel if self.kernel is None else self.kernel

    def fit(self, sample: Training, lams: Lams) -> Fit:
        return sample.kernel_ridge(lams)
