"""Estimators that change the rows, and leave the fit to another estimator."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array

from .._core import checks
from .._core.function import Function, Signature, replaced, stage, wrap
from .._core.numerics import poison
from .._kernels.algebra import Kernel, Point, Scalar
from .._sampling.data import Centres, Data
from .._sampling.source import Sample
from .._sampling.views import Changed, Picked
from .._solvers.base import Job, Solver
from .._solvers.derivative import Lams
from .._solvers.fits import Fit
from .._solvers.stacks import mean_of, stackable
from .estimators import Estimator, Training
from .users_function import as_estimator


def _delegated(name: str) -> Any:
    return property(lambda self: getattr(self.estimator, name))


class Wrapper(Estimator):
    """It is like the estimator that it holds, in all that it does not override."""

    estimator: Estimator

    power = _delegated("power")
    reads_rows = _delegated("reads_rows")
    holds_rows = _delegated("holds_rows")
    takes_centres = _delegated("takes_centres")
    derivatives = _delegated("derivatives")
    is_users = _delegated("is_users")
    selects = _delegated("selects")
    is_robust = _delegated("is_robust")

    def floor(self, dtype: np.dtype) -> float:
        return self.estimator.floor(dtype)

    def held_out_loss(self, x: Any, misses: Any) -> Any:
        return self.estimator.held_out_loss(x, misses)

    def kernel_for(self, kernel: Kernel) -> Kernel:
        return self.estimator.kernel_for(kernel)

    def solver_for(self, asked: Any) -> Any:
        return self.estimator.solver_for(asked)

    def lam_scale(self, largest: Any, y: Any) -> Any:
        return self.estimator.lam_scale(largest, y)

    def centre_count(self, size: int) -> int:
        return self.estimator.centre_count(size)

    def centres_in(self, sample: Sample) -> Centres | None:
        return self.estimator.centres_in(sample)

    def require_like(self, kernel: Kernel, x: Any, dtype: np.dtype) -> None:
        self.estimator.require_like(kernel, x, dtype)

    def weight_at(self, x: Point) -> Scalar:
        return self.estimator.weight_at(x)

    def program_at(self, size: int) -> Any:
        return self.estimator.program_at(size)

    def as_solved(self, size: Any, lams: Any) -> tuple[Any, Any]:
        return self.estimator.as_solved(size, lams)

    def job(self, job: Job) -> Job:
        return self.estimator.job(job)

    def sums(self, solver: Solver, block: Data) -> Any:
        return self.estimator.sums(solver, block)

    def unselected(self) -> Estimator:
        return replaced(self, estimator=self.estimator.unselected())

    def staged(self, job: Job) -> Estimator:
        return self._staged(job, estimator=job)

    def _staged(self, job: Job, **jobs: Job) -> Estimator:
        """With the estimator in each of these fields, staged for the job given there."""
        own = stage(replaced(self, estimator=None), job.dim, job.dtype)
        return replaced(own, **{name: self.estimator.staged(job) for name, job in jobs.items()})


class Weighted(Wrapper):
    """An estimator whose loss weighs each row by `weight(x)`, as under covariate shift.

    Args:
        weight: a non-negative JAX function of one point. For `marginals.CovariateShift`, it is the
            density of `measured` over that of `sampled`. It multiplies any `weights` of the call.
        estimator: by default, the paper's. It must not read the rows itself, as a function does.
    """

    weight: Function

    def __init__(self, weight: Callable[[Point], Scalar], estimator: Any = None) -> None:
        self.weight = wrap(weight, Signature("weight", ("point",), "scalar"))
        self.estimator = as_estimator(estimator)
        if self.reads_rows:
            raise TypeError(f"{self.estimator.name} reads the rows itself, and so takes no weights")

    @property
    def name(self) -> str:
        return f"Weighted({self.estimator.name})"

    def weight_at(self, x: Point) -> Scalar:
        return self.weight(x) * self.estimator.weight_at(x)

    def held_out_loss(self, x: Any, misses: Any) -> Any:
        return jax.vmap(self.weight)(x)[:, None] * self.estimator.held_out_loss(x, misses)

    def sums(self, solver: Solver, block: Data) -> Any:
        return self.estimator.sums(solver, _weighted(self.weight, block))

    def fit(self, sample: Training, lams: Lams) -> Fit:
        source = Changed(sample.sample.source, Partial(_weighted, self.weight), adds_weights=True)
        return self.estimator.fitted(sample.sample._replace(source=source), lams, sample.solver)


def _weighted(weight: Function, data: Data) -> Data:
    weights = jax.vmap(weight)(data.x)
    weights = poison(weights, checks.NON_NEGATIVE.contains(weights)) * data.row_weights
    return Data(data.x, data.y, weights, data.size, data.repeats)


class Averaged(Wrapper):
    """Divide and conquer: the mean of the fits to `parts` parts of the sample, by their sizes.

    Row `i`, from 0, goes to part `i % parts`. Each part is fitted alone at the same `lam`, one
    after another. So a solver of time `T**2` takes `T**2 / parts` in all.

    Args:
        parts: how many. If there are fewer rows than that, each row is a part.
        estimator: by default, the paper's.

    Example:
        >>> import jaxcoef as jc
        >>> halves, y = jc.estimators.Averaged(2), [2, 6, 2, 6]
        >>> model = jc.fit(jc.kernels.Constant(), range(4), y, 1.0, estimator=halves)
        >>> [round(float(coef), 3) for coef in model.coef]
        [0.25, 0.75, 0.25, 0.75]
    """

    parts: int = eqx.field(static=True)
    # If the estimator is staged for one size: the same, for the parts that have a row less.
    shorter: Estimator | None = eqx.field(repr=False)

    def __init__(self, parts: int, estimator: Any = None) -> None:
        self.parts, self.estimator = checks.count("parts", parts), as_estimator(estimator)
        self.shorter = None

    @property
    def name(self) -> str:
        return f"Averaged({self.parts}, {self.estimator.name})"

    def _longest(self, size: Any) -> Any:
        return -(-size // self.parts)

    def centre_count(self, size: int) -> int:
        return self.estimator.centre_count(self._longest(size))

    def centres_in(self, sample: Sample) -> Centres | None:
        return sample.centres

    def program_at(self, size: int) -> Any:
        return size if self.reads_rows else self.estimator.program_at(self._longest(size))

    def as_solved(self, size: Any, lams: Any) -> tuple[Any, Any]:
        return self.estimator.as_solved(self._longest(size), lams)

    def job(self, job: Job) -> Job:
        parts, one = min(self.parts, job.size), self._longest(job.size)
        inner = self.estimator.job(job._replace(size=one, devices=1))
        # Each part keeps its coefficients, or in a study at most those of a series.
        kept = parts * min(inner.columns, 2**15 if job.nodes else np.inf) * job.lams * job.outputs
        return inner._replace(
            solves=parts * inner.solves, held=inner.held + 3 * kept * job.dtype.itemsize
        )

    def staged(self, job: Job) -> Estimator:
        jobs = {"estimator": job._replace(size=self._longest(job.size))}
        if self.reads_rows and job.size > self.parts and job.size % self.parts:
            jobs["shorter"] = job._replace(size=job.size // self.parts)
        return self._staged(job, **jobs)

    def sums(self, solver: Solver, block: Data) -> None:
        """A table for each part would cost more than reading the parts one by one."""

    def fit(self, sample: Training, lams: Lams) -> Fit:
        whole, capacity = sample.sample, sample.sample.source.capacity

        def fits(estimator: Estimator, numbers: Array, most: int) -> tuple[Fit, Array]:
            def one(number: Array) -> Fit:
                # A part with no row repeats the first, and has no share.
                number = jnp.where(number < whole.size, number, 0)
                source = Picked(whole.source, Partial(_every, self.parts, number), self.parts, most)
                part = whole.of_rows(source, self._longest(whole.size - number))
                part = part._replace(known=jax.tree.map(lambda leaf: leaf[number], whole.known))
                return stackable(estimator.refitted(part, lams, sample.solver), whole)

            sizes = jnp.maximum(self._longest(whole.size - numbers), 0).astype(lams.dtype)
            return lax.map(one, numbers), sizes / whole.size.astype(lams.dtype)

        numbers, most = jnp.arange(min(self.parts, capacity)), self._longest(capacity)
        if self.shorter is None:
            stacks = [fits(self.estimator, numbers, most)]
        else:
            longer, others = jnp.split(numbers, [capacity % self.parts])
            stacks = [fits(self.estimator, longer, most), fits(self.shorter, others, most - 1)]
        return mean_of(stacks, whole, are_rows=not self.centre_count(1))


def _every(step: Any, first: Array, indices: Array) -> Array:
    return first + step * indices
