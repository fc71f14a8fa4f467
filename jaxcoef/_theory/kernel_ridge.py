"""Kernel ridge regression, as a baseline on a sweep's own samples."""

import contextlib

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .._core.numerics import poison
from .._core.transforms import one_at_a_time_on_cpu
from .._kernels.algebra import Kernel, KernelLike, as_kernel
from .._kernels.gram import gram_matrix, gram_product
from .._montecarlo.experiment import Experiment, Grid, Sizes, rules_for, set_up
from .._montecarlo.measure import Measure
from .._quadrature.rule import integrate
from .._sampling.laws import support
from .._solvers.base import Data, Job, Solver
from .._solvers.dense import Dense
from .._solvers.expansion import NotExpandableError
from .._solvers.factors import Block, Sums
from .._solvers.low_rank import LowRank
from .host import require_dense


class KernelRidge(Measure):
    """For `sweep(extras=...)`: the error of `coef = (K + lam * T)**-1 y`, as "kernel ridge".

    Its `lam` acts on `K` where the main estimator's acts on `K**2`, so compare each at its best.

    Args:
        kernel: by default the problem's own. If that is indefinite, the error has poles in `lam`.
    """

    kernel: Kernel | None
    experiment: Experiment | None

    def __init__(self, kernel: KernelLike | None = None) -> None:
        self.kernel = None if kernel is None else as_kernel(kernel)
        self.experiment = None

    def prepared(
        self, experiment: Experiment, sizes: np.ndarray, lams: np.ndarray
    ) -> "KernelRidge":
        if self.kernel is not None:
            problem = eqx.tree_at(lambda p: p.kernel, experiment.problem, self.kernel)
            # It solves with K and not its square, so it is as sensitive as the main fit at lam**2.
            job = Job(sizes.max(), problem.dim, experiment.dtype, max(lams.min() ** 2, 1e-8))
            solver: Solver = Dense()
            if experiment.factors:
                with contextlib.suppress(NotExpandableError):
                    solver = LowRank().prepared(self.kernel, support(problem.marginal), job, False)
            experiment = set_up(
                problem, solver, rules_for(problem, solver, job.dtype), reversible=False
            )
        if not experiment.factors:
            require_dense("KernelRidge", sizes.max())
        return eqx.tree_at(lambda m: m.experiment, self, experiment, is_leaf=lambda n: n is None)

    def __call__(
        self, main: Experiment, key: Array, sizes: Sizes, lams: Grid, capacity: int
    ) -> dict[str, Grid]:
        assert self.experiment
        experiment = self.experiment.in_lanes(main.lanes)
        kernel, rules = experiment.problem.kernel, experiment.rules

        def whole(data: Data, lam: Array) -> Array:
            scale = data.counted / data.size.astype(lam.dtype)
            matrix = gram_matrix(kernel, data.x, data.x) * jnp.outer(data.counted, scale)
            coef = _solve(matrix, data.y[:, 0], lam).T * scale[:, None]
            return integrate(
                rules,
                lambda i: rules[i].errors(gram_product(kernel, rules[i].points, data.x, coef)),
            ).value

        if not experiment.factors:
            return {"kernel ridge": experiment.by_sample(key, sizes, capacity, whole, lams)}

        # The fit is phi @ w, where (mean(psi phi') + lam) w = mean(psi y).
        joined = experiment.factors[0].joined()

        def sums(x: Array, y: Array, counted: Array) -> Sums:
            return joined.sums(Block(x, counted[None], (counted * y)[None]))

        def streamed(total: Sums, size: Array, lam: Array) -> Array:
            moments = joined.means(total, size)
            rank = len(moments.left) // 2
            w = _solve(moments.left[rank:, :rank], moments.cross[0, rank:], lam)
            return poison(experiment.errors(experiment.tables[0], w).value, total.outside == 0)

        return {"kernel ridge": experiment.by_moments(key, sizes, capacity, sums, streamed, lams)}


def _solve(matrix: Array, values: Array, lams: Array) -> Array:
    def at(lam: Array) -> Array:
        augmented = jnp.column_stack([matrix + lam * jnp.eye(len(matrix), dtype=lam.dtype), values])
        return one_at_a_time_on_cpu(lambda a: jnp.linalg.solve(a[:, :-1], a[:, -1]), augmented)

    return lax.map(at, lams)
