"""The functions that the estimator tends to, and the errors that do not depend on a sample.

The features `F(x) = K(x, u) sqrt(w)` give `K~(x, v) = F(x) @ F(v)`. So `F(x) @ theta` has RKHS norm
`|theta|`, and each of these functions is a small ridge regression on `F`.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from .._core import checks
from .._fitting.arguments import Arguments
from .._fitting.model import Model
from .._kernels.operator import Tiled
from .._sampling.laws import CubeImage
from .._sampling.problem import Problem, require_problem
from .._solvers.spectrum import tikhonov
from .host import in_float64, positive_lam, sizes_and_lams, table, tabulate
from .operators import Operators, as_model, default_nodes
from .parts import Part

_ROUNDING = 1e-14


class Population:
    """Its methods need float64 to be on."""

    def __init__(self, operators: Operators) -> None:
        self.operators, self.marginal = operators, operators.marginal
        self._kernel = operators.problem.kernel

    @cached_property
    def basis(self) -> np.ndarray:
        """Orthonormal columns that span the features wherever any `rho_t` has mass."""
        operators = self.operators
        rank = np.count_nonzero(
            operators.singular_values > _ROUNDING * operators.singular_values[0]
        )
        if 2 * rank > len(operators.nodes):
            return operators.right
        basis = operators.right[:, : max(rank, 1)]
        rng = np.random.default_rng(0)
        for part in self.marginal.parts:
            # Random combinations of the rows span what the rows do, and are far fewer.
            rows = rng.standard_normal(
                (min(2 * basis.shape[1] + 32, len(part.points)), len(part.points))
            )
            sketch = rows @ table(self._kernel, part.points, operators.nodes) * operators.root
            missed, noise = sketch - sketch @ basis @ basis.T, _ROUNDING * np.linalg.norm(sketch)
            if np.linalg.norm(missed) > 100 * noise:
                _, values, extra = np.linalg.svd(missed, full_matrices=False)
                if values[-1] > noise:
                    return operators.right
                basis = np.linalg.qr(np.hstack([basis, extra[values > noise].T]))[0]
        return basis

    def features(self, x: Any) -> np.ndarray:
        """`F(x)`, in `basis`."""
        weighted = self.operators.root[:, None] * self.basis
        return np.asarray(Tiled(self._kernel, x, self.operators.nodes).times(weighted))

    @cached_property
    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """The means of `F F'` and of `F f_rho` under each part of the marginal."""
        grams, crosses = [], []
        for points, weights in self.marginal.parts:
            features = self.features(points)
            grams.append(features.T * weights @ features)
            crosses.append(weights * tabulate(self.operators.problem.target, points) @ features)
        return np.array(grams), np.array(crosses)

    def spectra(self, excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The eigenvalues and eigenvectors of the mean of `F F'` under a mean marginal."""
        values, vectors = np.linalg.eigh(
            np.tensordot(self.marginal.limit + excess, self.moments[0], 1)
        )
        return np.maximum(values, 0), vectors

    def theta(self, lam: np.ndarray) -> np.ndarray:
        """`f_{lam, rho}`, in `basis`."""
        return _theta(self.operators, lam) @ self.basis

    def displacement(self, size: np.ndarray, lam: np.ndarray) -> np.ndarray:
        """`f_{lam, mean rho} - f_{lam, rho}` in `basis`, solved for directly to keep its digits."""
        result, distinct = np.zeros((*size.shape, self.basis.shape[1])), np.unique(size)
        for one, excess in zip(distinct, self.marginal.excess(distinct), strict=True):
            if excess.any():
                lams, (spectrum, vectors) = lam[size == one], self.spectra(excess)
                gram, cross = (np.tensordot(excess, moment, 1) for moment in self.moments)
                pull = (cross - self.theta(lams) @ gram) @ vectors
                result[size == one] = pull * tikhonov(spectrum, lams) @ vectors.T
        return result

    def norms(self, theta: np.ndarray) -> np.ndarray:
        """The L2(rho) norms of functions given in `basis`."""
        to_l2 = self.operators.singular_values[:, None] * (self.operators.right.T @ self.basis)
        return np.linalg.norm(theta @ to_l2.T, axis=-1)


def _theta(operators: Operators, lam: np.ndarray) -> np.ndarray:
    s = operators.singular_values
    return s * tikhonov(s**2, lam) * (operators.target @ operators.left) @ operators.right.T


def _settled(
    problem: Problem | Operators, compute: Callable[[Operators], Any]
) -> tuple[Operators, Any]:
    """Operators with enough nodes that half as many give the same values, and those values."""
    if isinstance(problem, Operators):
        return problem, compute(problem)
    law = require_problem(problem).marginal.settled()
    nodes = default_nodes(problem)
    # Only Gauss rules on a line converge fast enough for doubling to pay.
    doublings, tolerance = (2, 5e-3) if law.dim == 1 and isinstance(law, CubeImage) else (0, 0.05)
    coarse = compute(Operators(problem, nodes // 2))
    for doubling in range(doublings + 1):
        operators = Operators(problem, nodes * 2**doubling)
        values = compute(operators)
        rounding = 1e-11 * max(np.linalg.norm(operators.target), operators.singular_values[0])
        if np.allclose(coarse, values, tolerance, rounding):
            require_light_tails(operators.problem, Part(operators.nodes, operators.weights))
            return operators, values
        coarse = values
    raise ValueError(
        f"this value has not settled at {len(operators.nodes)} nodes; raise lam, or pass "
        "theory.Operators(problem, nodes=...) and judge the convergence yourself"
    )


def require_light_tails(problem: Problem, limit: Part) -> None:
    """More nodes reach no further into the tails, so the two sets would agree and both be wrong."""
    (x, weights), kernel = limit, problem.kernel
    centres = x[np.searchsorted(weights.cumsum(), [0.25, 0.5, 0.75])]
    values = np.column_stack(
        [
            tabulate(problem.target, x),
            table(kernel, x, centres),
            table(kernel, centres, x).T,
        ]
    )
    squares = weights[:, None] * values**2
    if (squares[weights < 1e-15].sum(0) > 0.005 * squares.sum(0)).any():
        raise ValueError(
            "the marginal's tails are too heavy for this kernel or target: the last nodes that "
            "float64 can reach still carry the integrals"
        )


def operators_for(problem: Problem | Operators, lam: Any) -> Operators:
    return _settled(problem, lambda operators: regularization_error(operators, lam))[0]


@in_float64
def singular_values(problem: Problem | Operators, count: int) -> np.ndarray:
    """The `count` largest singular values of the operator `L_K f = integral of K(., u) f(u) d
    rho(u)`.

    They are found by quadrature. If they change too much when the nodes are halved, it raises.
    """
    count = checks.count("count", count)

    def compute(operators: Operators) -> np.ndarray:
        values = operators.singular_values[:count]
        return np.pad(values, (0, count - len(values)), constant_values=np.nan)

    values = _settled(problem, compute)[1]
    if np.isnan(values).any():
        raise ValueError(f"count must be at most the number of nodes, got {count}")
    return values


@in_float64
def effective_dimension(problem: Problem | Operators, lam: Any) -> np.ndarray:
    """How many directions a fit at `lam` follows: `sum(s**2 / (s**2 + lam))` over the singular
    values.

    A fit's variance is about this over `T`, times the noise's. It raises if `lam` is too small for
    the nodes.
    """
    lam = positive_lam(lam)
    return _settled(problem, lambda o: tikhonov(o.singular_values**2, lam) @ o.singular_values**2)[
        1
    ]


@in_float64
def regularization_error(
    problem: Problem | Operators, lam: Any, *, rkhs: bool = False
) -> np.ndarray:
    """The error that remains with infinitely many rows, `|f_{lam, rho} - f_rho|`.

    Here `f_{lam, rho} = (lam + L~)**-1 L~ f_rho`. The norm is that of L2(rho). With `rkhs` it is
    that of the RKHS of `K~`, which is infinite unless the target lies in that space. It raises if
    `lam` is too small for the nodes.
    """
    lam = positive_lam(lam)

    def compute(operators: Operators) -> np.ndarray:
        s = operators.singular_values
        terms = lam[..., None] * tikhonov(s**2, lam) * (operators.target @ operators.left)
        if not rkhs:
            return np.linalg.norm(terms, axis=-1)
        norms = np.linalg.norm(terms[..., : operators.rank] / s[: operators.rank], axis=-1)
        return norms if np.isfinite(operators.source_norm(0.5)) else norms + np.inf

    return _settled(problem, compute)[1]


@in_float64
def measure_error(
    problem: Problem | Operators, size: Any, lam: Any, *, rkhs: bool = False
) -> np.ndarray:
    """The error that a drift causes, `|f_{lam, mean rho} - f_{lam, rho}|`.

    The mean is that of the first `size` marginals, so the value is 0 without drift. The norm is
    that of L2(rho), or with `rkhs` that of the RKHS of `K~`. A list of sizes runs down the rows of
    the result, and `lam` along them.
    """
    grid, population = sizes_and_lams(size, lam), Population(operators_for(problem, lam))
    theta = population.displacement(*grid)
    return np.linalg.norm(theta, axis=-1) if rkhs else population.norms(theta)


@in_float64
def operator_gap(problem: Problem | Operators, size: Any) -> np.ndarray:
    """How far a drift moves the operator `L~`, in the operator norm on the RKHS of `K~`.

    It compares `L~` under the mean of the first `size` marginals with `L~` under their limit.
    `Bounds.lemma_10` bounds it.
    """
    size = sizes_and_lams(size, 1.0)[0]
    population = Population(_settled(problem, lambda operators: operators.singular_values[0])[0])
    gaps = np.tensordot(population.marginal.excess(size.ravel()), population.moments[0], 1)
    return np.abs(np.linalg.eigvalsh(gaps)).max(-1).reshape(size.shape)


@in_float64
def regularized(problem: Problem | Operators, lam: Any, size: int | None = None) -> Model:
    """The fit to infinitely many rows, `f_{lam, rho} = (lam + L~)**-1 L~ f_rho`, as a `Model`.

    With `size`, it is `f_{lam, mean rho}`, which is fitted under the mean of the first `size`
    marginals. It raises if `lam` is too small for the nodes.
    """
    operators = operators_for(problem, lam)
    theta = _theta(operators, positive_lam(lam))
    if size is not None:
        population, grid = Population(operators), sizes_and_lams(checks.count("size", size), lam)
        theta = theta + population.displacement(*grid) @ population.basis.T
    return operators.integral(theta)


@in_float64
def intermediate(problem: Problem | Operators, x: Any, y: Any, lam: Any) -> Model:
    """The paper's function `g_{z, lam}` for the sample `z = (x, y)`, as a `Model`.

    It is `(lam + L)**-1 sum(K(., x[j]) * K(x[t], x[j]) * y[t]) / T**2`, where `L` is the operator
    of `K~` under the mean marginal. It splits the sample error into parts I and II. The time is
    quadratic in `T`.
    """
    operators = operators_for(problem, lam)
    population, marginal = Population(operators), operators.marginal
    x, y = (np.asarray(checks.real_array(*named), float) for named in (("x", x), ("y", y)))
    given = Arguments.checked(operators.problem.kernel, x, y.ravel(), lam, None)
    lam, (excess,) = given.lam[..., None], marginal.excess(np.array([given.size]))
    # g = (h - F theta) / lam, where h = U S U* y and theta is the ridge regression of h on F.
    smoothed = (
        np.asarray(Tiled(given.kernel, given.x, given.x).transposed_times(given.y)) / given.size**2
    )
    points, weights = marginal.measure(marginal.limit + excess)
    pull = weights * np.asarray(Tiled(given.kernel, points, given.x).times(smoothed))
    spectrum, vectors = population.spectra(excess)
    theta = pull @ population.features(points) @ vectors * tikhonov(spectrum, given.lam) @ vectors.T
    coef = np.concatenate([smoothed + 0 * lam, -operators.root * (theta @ population.basis.T)], -1)
    return as_model(given.kernel, np.vstack([given.x, operators.nodes]), coef / lam)
