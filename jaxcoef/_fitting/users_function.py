"""An estimator that its user wrote as `lambda x, y, lams: predict`."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import checks, tolerances
from .._core.function import Function, staged_call
from .._core.program import Numbers
from .._core.status import Status, flag
from .._kernels.algebra import Constant, Kernel
from .._sampling.source import Sample
from .._solvers.base import Job, Solver
from .._solvers.derivative import Lams
from .._solvers.fits import Fit, FromFunction
from .._solvers.stacks import AT_A_POINT, at_many_points, at_one_point
from .estimators import Estimator, Tikhonov, Training


class UsersFunction(Estimator):
    """Staged, it is two programs: one trains, and one predicts at a point from what that gives."""

    power = 0
    reads_rows = True
    is_users = True
    train: Any
    predict: Any = None

    @property
    def name(self) -> str:
        return getattr(self.train, "__name__", type(self.train).__name__)

    def kernel_for(self, kernel: Kernel) -> Kernel:
        return _NO_KERNEL

    def solver_for(self, asked: Any) -> Solver:
        return _NoSolver()

    def staged(self, job: Job) -> UsersFunction:
        predictors = []

        def train(x: Array, y: Array, lams: Array) -> Any:
            if not callable(predict := self.train(x, y, lams)):
                raise TypeError(f"an estimator must return a function of points, got {predict!r}")
            values = FromFunction.of(predict, job.lams, 1).values
            predictors.append(at_one_point(values, job.dim, job.dtype))
            # A bare literal would be part of the program, and a new value would compile again.
            constants, *literals = predictors[0].numbers
            return Numbers(constants, *jax.tree.map(lambda value: jnp.multiply(value, 1), literals))

        y = (job.size, job.outputs) if job.outputs > 1 else (job.size,)
        examples = (
            jax.ShapeDtypeStruct(s, job.dtype) for s in ((job.size, job.dim), y, (job.lams,))
        )
        trained = staged_call(train, AT_A_POINT, *examples)
        return UsersFunction(trained, Function((), predictors[0].body, AT_A_POINT))

    def fit(self, sample: Training, lams: Lams) -> Fit:
        x, y = sample.rows()
        predict = Function(self.train(x, y, lams), self.predict.body, AT_A_POINT)
        # With no kernel to judge them by, points must at least be fine beside their spread.
        unit, spread = jnp.finfo(x.dtype).eps * jnp.abs(x).max(0), jnp.ptp(x, axis=0)
        is_coarse = ((spread > 0) & (unit > tolerances.ACCURACY("float32") * spread)).any()
        status = jnp.broadcast_to(flag(is_coarse, Status.COARSE_POINTS), lams.shape)
        return FromFunction(status, at_many_points(predict), len(x))


class _NoSolver(Solver):
    """What stands in the solver's place, with a guess at the function's cost."""

    def solve(self, sample: Sample, lams: Lams) -> Fit:
        raise TypeError("a function needs no solver")

    @property
    def name(self) -> str:
        return "none"

    def seconds(self, job: Job) -> float:
        return job.lams * job.seconds_over_centres + 1e-4

    def memory(self, job: Job) -> float:
        return job.lams * job.bytes_over_centres + super().memory(
            job._replace(size=min(job.size, 4096))
        )


_TIKHONOV, _NO_KERNEL = Tikhonov(), Constant()


def as_estimator(estimator: Any, size: Any = None) -> Estimator:
    if isinstance(estimator, type) or not (
        callable(estimator) or isinstance(estimator, Estimator | None)
    ):
        raise TypeError(
            "estimator must be an instance of one of jaxcoef.estimators, such as KernelRidge(), or "
            f"a function (x, y, lams) -> predict, got {estimator!r}"
        )
    if not isinstance(estimator, Estimator):
        estimator = _TIKHONOV if estimator is None else UsersFunction(estimator)
    if estimator.reads_rows and checks.is_traced(size):
        raise TypeError("an estimator that reads the rows needs a concrete size, not a traced one")
    return estimator
