"""What an estimator is, and those that a solver's own equations give."""

import abc
import functools
import operator
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core.function import stage
from .._kernels.algebra import Kernel, KernelLike, as_kernel
from .._sampling.data import Centres
from .._sampling.source import Sample, Source
from .._solvers.auto import AutoSolver
from .._solvers.base import Job, Solver
from .._solvers.derivative import Lams
from .._solvers.fits import Fit, FromFunction


class Training:
    """One sample as an estimator sees it: through the solver, or as rows."""

    def __init__(self, estimator: "Estimator", sample: Sample, solver: Solver) -> None:
        self._estimator, self._sample, self._solver = estimator, sample, solver
        # Every solve, so that an estimator cannot hide one that failed.
        self.fits: list[Fit] = []

    def tikhonov(self, lams: Lams) -> Fit:
        return self._checked(2, self._solver.solve, lams)

    def kernel_ridge(self, lams: Lams) -> Fit:
        return self._checked(1, self._solver.kernel_ridge, lams)

    def rows(self) -> tuple[Array, Array]:
        """`x` of shape `(T, d)`, and `y` of shape `(T,)`, or `(T, m)` for several outputs."""
        if not self._estimator.reads_rows:
            raise TypeError("an estimator that calls rows() must declare reads_rows = True")
        data = self._sample.whole()
        if data.weights is not None:
            raise TypeError("an estimator that reads the rows itself takes no weights")
        return data.x, data.y[:, 0] if data.y.shape[1] == 1 else data.y

    def _checked(self, power: int, solve: Any, lams: Lams) -> Fit:
        if power != self._estimator.power:
            raise TypeError(f"an estimator that builds on this fit must declare power = {power}")
        self.fits.append(solve(self._sample, jnp.ravel(lams)))
        return self.fits[-1]


class Estimator(eqx.Module):
    """The base class of estimators. A subclass defines `fit(sample, lams)`."""

    # `lam` is added to this power of the kernel's matrix, and so scales like that power of it.
    power: ClassVar[int] = 2
    # Whether it needs the rows themselves. It is then compiled for each size, and does not stream.
    reads_rows: ClassVar[bool] = False

    @abc.abstractmethod
    def fit(self, sample: Training, lams: Lams) -> Any:
        """A function from points of shape `(n, d)` to values with a row for each of `lams`."""

    def kernel_for(self, kernel: Kernel) -> Kernel:
        """The kernel to fit with, given that of the call."""
        return kernel

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def is_default(self) -> bool:
        return type(self) is Tikhonov

    @property
    def is_tikhonov(self) -> bool:
        """Whether it is the paper's estimator, over whichever centres."""
        return self.is_default

    @property
    def is_built_in(self) -> bool:
        """If so, each of its fits is the solver's own, and depends smoothly on one `lam` alone."""
        return type(self) in (Tikhonov, KernelRidge)

    def centre_count(self, size: int) -> int:
        """The most centres that it chooses for a sample of this size, or 0 if they are the rows."""
        return 0

    def centres_in(self, sample: Sample) -> Centres | None:
        return sample.centres

    def require_like(self, kernel: Kernel, x: Any, dtype: np.dtype) -> None:
        """Raise unless its centres suit this kernel and these given points."""
        kernel.require_points(x, x)

    def staged(self, job: Job) -> "Estimator":
        return stage(self, job.dim, job.dtype)

    def solver_for(self, asked: Any) -> Any:
        return asked

    def fitted(self, sample: Sample, lams: Lams, solver: Solver) -> Fit:
        training = Training(self, sample._replace(centres=self.centres_in(sample)), solver)
        predict = self.fit(training, lams)
        if len(training.fits) == 1 and predict is training.fits[0]:
            return predict
        if not callable(predict):
            raise TypeError(f"an estimator must return a function of points, got {predict!r}")
        if not isinstance(predict, Fit) or len(training.fits) > 1:
            rows = sample.source.capacity if self.reads_rows else 64
            predict = FromFunction(jnp.zeros(lams.shape, jnp.int8), predict, rows)

        def worst(field: str) -> Array:
            arrays = (getattr(fit, field) for fit in (predict, *training.fits))
            alike = (a if a.shape == lams.shape else a.max() for a in arrays if a is not None)
            zero = jnp.zeros_like(predict.status if field == "status" else lams)
            return functools.reduce(jnp.maximum, alike, zero)

        fields = "status", "coef_size", "bound"
        return eqx.tree_at(
            operator.attrgetter(*fields),
            predict,
            tuple(map(worst, fields)),
            is_leaf=lambda v: v is None,
        )


def with_solver(
    estimator: Estimator, asked: Any, kernel: Kernel, source: Source, job: Job
) -> tuple[Estimator, AutoSolver]:
    """The estimator staged for this job, and its automatic solver. The kernel is staged already."""
    # Each call of a module's method would add a tenth to the time of a small fit.
    if not estimator.is_default:
        job = job._replace(power=estimator.power, centres=estimator.centre_count(job.size))
        estimator = estimator.staged(job)
        asked, kernel = estimator.solver_for(asked), estimator.kernel_for(kernel)
    return estimator, AutoSolver(asked, kernel, source, job)


class Tikhonov(Estimator):
    """The paper's estimator, and the default: `coef = (K'K + lam * T**2)**-1 K'y`."""

    def fit(self, sample: Training, lams: Lams) -> Fit:
        return sample.tikhonov(lams)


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

    power: ClassVar[int] = 1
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
