"""What an estimator is, and those that a solver's own equations give."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import checks
from .._core.function import Function, Signature, stage, staged_call
from .._core.hardware import tile_rows
from .._core.transforms import map_rows
from .._kernels.algebra import Kernel, KernelLike, as_kernel
from .._kernels.pairwise import Points
from .._sampling.source import Sample, Source
from .._solvers.auto import AutoSolver
from .._solvers.base import Job, Solver
from .._solvers.derivative import Lams
from .._solvers.fits import Fit, Nodes, Values


class Estimator(eqx.Module):
    """The base class of estimators. A subclass defines `fit`."""

    # `lam` is added to this power of the kernel's matrix, and so scales like that power of it.
    power: ClassVar[int] = 2
    # Whether it ignores rows past the sample's size, so that several sizes can share a program.
    takes_padding: ClassVar[bool] = True

    @abc.abstractmethod
    def fit(self, sample: Sample, lams: Lams, solver: Solver) -> Fit:
        """A fit for each of `lams`. It streams if it reads the sample only through the solver."""

    @property
    def name(self) -> str:
        return type(self).__name__

    def kernel_for(self, kernel: Kernel) -> Kernel:
        """The kernel to fit with, given that of the call."""
        return kernel

    def staged(self, job: Job) -> "Estimator":
        return stage(self, job.dim, job.dtype)

    def auto_solver(self, asked: Any, kernel: Kernel, source: Source, job: Job) -> AutoSolver:
        """For a staged estimator and kernel."""
        return AutoSolver(asked, self.kernel_for(kernel), source, job._replace(power=self.power))


class Tikhonov(Estimator):
    """The paper's estimator, and the default: `coef = (K'K + lam * T**2)**-1 K'y`."""

    def fit(self, sample: Sample, lams: Lams, solver: Solver) -> Fit:
        return solver.solve(sample, lams)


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

    def fit(self, sample: Sample, lams: Lams, solver: Solver) -> Fit:
        return solver.kernel_ridge(sample, lams)


class UsersFunction(Estimator):
    """`lambda x, y, lams: predict`, as two programs: one trains, and one predicts at a point."""

    power: ClassVar[int] = 0
    takes_padding: ClassVar[bool] = False
    train: Any
    # It takes the numbers that `train` gives.
    predict: Function | None = None
    size: int = eqx.field(static=True, default=0)

    @property
    def name(self) -> str:
        return getattr(self.train, "__name__", type(self.train).__name__)

    def staged(self, job: Job) -> "UsersFunction":
        outputs = (job.outputs,) * (job.outputs > 1)
        predictors = []

        def train(x: Array, y: Array, lams: Array) -> Any:
            predict = self.train(x, y, lams)
            if not callable(predict):
                raise TypeError(f"estimator must return a function of points, got {predict!r}")
            predictors.append(at_one_point(predict, job.dim, job.dtype, (job.lams, *outputs)))
            # A bare literal would be part of the program, and a new value would compile again.
            constants, literals = predictors[0].numbers
            return constants, [jnp.multiply(value, 1) for value in literals]

        shapes = (job.size, job.dim), (job.size, *outputs), (job.lams,)
        examples = (jax.ShapeDtypeStruct(shape, job.dtype) for shape in shapes)
        trained = staged_call(train, Signature("estimator", (), "vector"), *examples)
        return UsersFunction(trained, Function((), predictors[0].body, trained.signature), job.size)

    def auto_solver(self, asked: Any, kernel: Kernel, source: Source, job: Job) -> AutoSolver:
        return AutoSolver(_NoSolver(), kernel, source, job)

    def fit(self, sample: Sample, lams: Lams, solver: Solver | None = None) -> Fit:
        data = sample.whole()
        if data.weights is not None:
            raise TypeError("an estimator that is a function takes no weights")
        y = data.y[:, 0] if data.y.shape[1] == 1 else data.y
        assert self.predict
        numbers = self.train(data.x[: self.size], y[: self.size], lams)
        function = Function(numbers, self.predict.body, self.predict.signature)
        return Pointwise(jnp.zeros(len(lams), jnp.int8), function, self.size)


class Pointwise(Fit):
    """Fits that are given as one function of a point, which may look at `size` rows."""

    function: Function
    size: int = eqx.field(static=True)

    def at(self, nodes: Nodes) -> Values:
        return map_rows(jax.vmap(self.function), nodes.points, tile_rows(self.size))


def at_one_point(predict: Callable[[Points], Any], dim: int, dtype: Any, shape: tuple) -> Function:
    """A function of a batch of points, staged for one. Its values there must have this shape."""

    def values(point: Array) -> Array:
        found, wanted = jnp.asarray(predict(point[None])), (shape[0], 1, *shape[1:])
        if found.shape not in (wanted, (*wanted, 1)):
            raise ValueError(
                "the estimator's predict(points) must have shape (len(lams), len(points)); "
                f"for {shape[0]} values of lam and one point, got {found.shape}"
            )
        return found.ravel().astype(dtype)

    signature = Signature("estimator", ("point",), "vector")
    return staged_call(values, signature, *signature.examples(dim, dtype))


class _NoSolver(Solver):
    """What stands in the solver's place for a user's function, whose cost is a guess."""

    def solve(self, sample: Sample, lams: Lams) -> Fit:
        raise NotImplementedError

    @property
    def name(self) -> str:
        return "none"

    def seconds(self, job: Job) -> float:
        return job.lams * job.seconds_over_centres + 1e-4

    def memory(self, job: Job) -> float:
        return (
            job.lams * job.bytes_over_centres + 9.0 * min(job.size, 4096) ** 2 * job.dtype.itemsize
        )


_TIKHONOV = Tikhonov()


def as_estimator(estimator: Any, size: Any = None) -> Estimator:
    if estimator is None or isinstance(estimator, Estimator):
        return estimator or _TIKHONOV
    if isinstance(estimator, type) or not callable(estimator):
        raise TypeError(
            "estimator must be an instance of one of jaxcoef.estimators, such as KernelRidge(), or "
            f"a function (x, y, lams) -> predict, got {estimator!r}"
        )
    if checks.is_traced(size):
        raise TypeError("an estimator that is a function needs a concrete size, not a traced one")
    return UsersFunction(estimator)
