"""The error of each replicate, split into its parts."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.numerics import einsum, matmul
from .._montecarlo.experiment import Experiment, nodes_for
from .._montecarlo.measure import Measure, Replicate
from .._quadrature.rule import Norms, integrate
from .._sampling.problem import Problem
from .._solvers.derivative import Lams
from .._solvers.fits import Nodes
from .._solvers.spectrum import tikhonov
from .host import require_tikhonov
from .population import Population, operators_for, regularization_error


class _AtSize(NamedTuple):
    """Functions are coefficients of the features `F`."""

    regularized: Float[Array, "lams features"]
    mean_weights: Float[Array, " points"]
    spectrum: Float[Array, " features"]
    vectors: Float[Array, "features features"]


class _Shared(NamedTuple):
    # The points of all the marginals, and `F` there and at the points of each rule.
    nodes: Nodes
    features: Array
    tables: list[Array]
    # So large that the fit there is `h / lam` to rounding, where `h = U S U* y`.
    huge_lam: Float[Array, "1"]
    by_size: _AtSize
    constant: dict[str, Float[Array, "sizes lams"]]


class Decomposition(Measure):
    """For `sweep(extras=...)`: the norms of the parts of the error, on each replicate.

    It records "sample", `f_z - f_{lam, mean rho}`; that error's parts "I", `f_z - g_z`, and "II",
    `g_z - f_{lam, mean rho}`; and "measure" and "regularization", which no sample changes.
    """

    shared: _Shared | None

    def __init__(self) -> None:
        self.shared = None

    @property
    def name(self) -> str:
        return "sample"

    def prepared(
        self, experiment: Experiment, sizes: np.ndarray, lams: np.ndarray
    ) -> Decomposition:
        require_tikhonov("Decomposition", experiment)
        population = Population(operators_for(experiment.problem, lams))
        marginal, excess = population.marginal, population.marginal.excess(sizes)
        points = np.concatenate([part.points for part in marginal.parts])
        weights = [
            np.concatenate(
                [part.weights * s for part, s in zip(marginal.parts, shares, strict=True)]
            )
            for shares in marginal.limit + excess
        ]
        solver, x = experiment.solver, jnp.asarray(points)
        displacement = population.displacement(*np.broadcast_arrays(sizes[:, None], lams))
        fields: Any = (
            population.theta(lams) + displacement,
            np.array(weights),
            *population.spectra(excess),
        )
        shared: Any = (
            nodes_for(solver, x),
            population.features(points),
            [population.features(rule.points) for rule in experiment.rules],
            1e20 * population.operators.singular_values[:1] ** 2 + lams.max(),
            _AtSize(*fields),
            {
                "measure": population.norms(displacement),
                "regularization": regularization_error(population.operators, lams),
            },
        )
        return eqx.tree_at(lambda m: m.shared, self, _Shared(*shared), is_leaf=lambda n: n is None)

    def __call__(self, predict: Replicate, problem: Problem) -> dict[str, Lams]:
        shared, experiment, lam = self.shared, predict.experiment, predict.lams
        assert shared
        known, constant = jax.tree.map(lambda v: v[predict.row], (shared.by_size, shared.constant))
        smoothed = experiment.solver.solve(predict.sample, shared.huge_lam)

        def h(nodes: Nodes) -> Float[Array, "n 1"]:
            return smoothed.at(nodes) * shared.huge_lam[None]

        pull = matmul(
            matmul(known.mean_weights * h(shared.nodes)[:, 0], shared.features), known.vectors
        )
        theta = matmul(pull[None] * tikhonov(known.spectrum, lam), known.vectors.T)

        def norms(i: int) -> Norms:
            nodes, table = experiment.nodes[i], shared.tables[i]
            g = (h(nodes) - einsum("nf,lf->nl", table, theta)) / lam[None]
            fitted, limit = predict.fit.at(nodes), einsum("nf,lf->nl", table, known.regularized)
            return experiment.rules[i].norms(jnp.hstack([fitted - limit, fitted - g, g - limit]))

        sample, first, second = integrate(experiment.rules, norms).value.reshape(3, -1)
        return {"sample": sample, "I": first, "II": second, **constant}
