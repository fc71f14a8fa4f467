"""The error of each replicate, split into its parts."""

from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.numerics import einsum, matmul
from .._kernels.algebra import Adjoint
from .._kernels.gram import gram_product
from .._montecarlo.experiment import Experiment, Grid, Sizes
from .._montecarlo.measure import Measure
from .._quadrature.rule import Norms, integrate
from .._solvers.base import Data
from .population import Population, operators_for, regularization_error


class _AtSize(NamedTuple):
    """Functions are coefficients of the features `F`."""

    regularized: Float[Array, "lams features"]
    mean_weights: Float[Array, " points"]
    spectrum: Float[Array, " features"]
    vectors: Float[Array, "features features"]


class _Shared(NamedTuple):
    # The points of all the marginals, and `F` there and at the points of each rule.
    points: Array
    features: Array
    tables: list[Array]
    # For `LowRank`, its `phi` at `points`.
    phi: Array | None
    by_size: _AtSize
    constant: dict[str, Grid]


class Decomposition(Measure):
    """For `sweep(extras=...)`: the norms of the parts of the error, on each replicate.

    It records "sample", `f_z - f_{lam, mean rho}`; that error's parts "I", `f_z - g_z`, and "II",
    `g_z - f_{lam, mean rho}`; and "measure" and "regularization", which no sample changes.
    """

    shared: _Shared | None

    def __init__(self) -> None:
        self.shared = None

    def prepared(
        self, experiment: Experiment, sizes: np.ndarray, lams: np.ndarray
    ) -> "Decomposition":
        population = Population(operators_for(experiment.problem, lams))
        marginal, excess = population.marginal, population.marginal.excess(sizes)
        points = np.concatenate([part.points for part in marginal.parts])
        weights = [
            np.concatenate(
                [part.weights * s for part, s in zip(marginal.parts, shares, strict=True)]
            )
            for shares in marginal.limit + excess
        ]
        displacement = population.displacement(*np.broadcast_arrays(sizes[:, None], lams))
        fields: Any = (
            population.theta(lams) + displacement,
            np.array(weights),
            *population.spectra(excess),
        )
        shared: Any = (
            points,
            population.features(points),
            [population.features(rule.points) for rule in experiment.rules],
            experiment.factors[0].phi(jnp.asarray(points)) if experiment.factors else None,
            _AtSize(*fields),
            {
                "measure": population.norms(displacement),
                "regularization": regularization_error(population.operators, lams),
            },
        )
        return eqx.tree_at(lambda m: m.shared, self, _Shared(*shared), is_leaf=lambda n: n is None)

    def __call__(
        self, experiment: Experiment, key: Array, sizes: Sizes, lams: Grid, capacity: int
    ) -> dict[str, Grid]:
        shared, kernel, rules = self.shared, experiment.problem.kernel, experiment.rules
        assert shared

        def parts(values: Any, smoothed: Array, lam: Array, known: _AtSize) -> Array:
            """`values(i)` is `f_z` for each lam, then `h = U S U* y`, at rule `i`'s points."""
            pull = matmul(matmul(known.mean_weights * smoothed, shared.features), known.vectors)
            theta = matmul(pull[None] / (known.spectrum[None] + lam[:, None]), known.vectors.T)

            def norms(i: int) -> Norms:
                fitted, h = jnp.split(values(i), [len(lam)], 1)
                g = (h - einsum("nf,lf->nl", shared.tables[i], theta)) / lam[None]
                limit = einsum("nf,lf->nl", shared.tables[i], known.regularized)
                return rules[i].norms(jnp.hstack([fitted - limit, fitted - g, g - limit]))

            return integrate(rules, norms).value.reshape(3, -1)

        def whole(data: Data, row: tuple) -> Array:
            coef = experiment.solver.solve(kernel, data, row[0]).coef[:, 0]
            back = gram_product(Adjoint(kernel), data.x, data.x, data.y[:, 0]) * data.counted
            back = back / data.size.astype(back.dtype) ** 2
            columns = jnp.vstack([coef, back]).T
            smoothed = gram_product(kernel, shared.points, data.x, back)
            return parts(
                lambda i: gram_product(kernel, rules[i].points, data.x, columns), smoothed, *row
            )

        def streamed(totals: list, size: Array, row: tuple) -> Array:
            factors, tables = experiment.factors[0], experiment.tables[0]
            moments = factors.means(totals[0], size)
            back = matmul(moments.cross[0], moments.right)
            weights = jnp.vstack([factors.solve(totals[0], size, row[0])[1][:, 0], back])
            return parts(
                lambda i: einsum("nr,kr->nk", tables[i], weights), matmul(shared.phi, back), *row
            )

        rows = lams, shared.by_size
        if experiment.factors:
            norms = experiment.by_moments(key, sizes, capacity, experiment.sums, streamed, rows)
        else:
            norms = experiment.by_sample(key, sizes, capacity, whole, rows)
        return {"sample": norms[:, 0], "I": norms[:, 1], "II": norms[:, 2], **shared.constant}
