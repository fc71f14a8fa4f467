import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import KEY, REFERENCE, SMOOTH, assert_close, formula, gauss_rule, smooth, svd_coef

import jaxcoef as jc
from jaxcoef import kernels as k
from jaxcoef import marginals as m
from jaxcoef import noise as n
from jaxcoef import theory
from jaxcoef.solvers import Krylov, LowRank

UNIFORM, GRID, LAMS = m.Uniform(), np.linspace(0, 1, 7), np.array([1e-4, 1e-2])
J = np.arange(1, 9.0)
SPECTRAL = theory.spectral_problem(0.75, terms=8, noise=n.Gaussian(0.3))


@pytest.mark.parametrize("case", REFERENCE["population"], ids=lambda case: case["name"])
@pytest.mark.optimized
def test_reference_values(case):
    def expected(name):
        return np.array([result[name] for result in case["results"]], float)

    drift = case["drift"]
    if "nu" in drift:
        marginal = m.Mixture(UNIFORM, m.Beta(2, 5), drift["a"])
    else:
        marginal = m.Contraction(UNIFORM, drift["a"], strength=drift["c"])
    problem = jc.Problem(formula(case["kernel"]), formula(case["f_rho"]), marginal)
    operators, sizes, lams = theory.Operators(problem), expected("T"), expected("lam")
    for ours, name in [
        (theory.singular_values(problem, 6), "singular_values"),
        (theory.regularization_error(operators, lams), "regularization_error_l2"),
        (np.diag(theory.measure_error(operators, sizes, lams)), "measure_error_l2"),
        (
            theory.measure_error(operators, sizes, lams[:, None], rkhs=True)[:, 0],
            "measure_error_rkhs",
        ),
    ]:
        np.testing.assert_allclose(
            np.broadcast_to(ours, expected(name).shape), expected(name), 1e-8
        )


@pytest.mark.usefixtures("float32")
def test_operators_on_the_spectral_family():
    operators = theory.Operators(SPECTRAL)

    def phi(x):
        return 2**0.5 * jnp.cos(2 * jnp.pi * x)

    def psi(x):
        return 2**0.5 * jnp.sin(2 * jnp.pi * x)

    cos, sin = 2**0.5 * np.cos(2 * np.pi * GRID), 2**0.5 * np.sin(2 * np.pi * GRID)
    assert_close(operators.singular_values[:8], J**-2, 1e-12)
    assert_close(operators.apply(psi)(GRID), -cos / 4, 1e-12)
    assert_close(operators.adjoint(phi)(GRID), -sin / 4, 1e-12)
    assert_close(operators.power(phi, 0.25)(GRID), cos / 2, 1e-12)
    assert_close(operators.isometry(phi)(GRID), -sin, 1e-12)
    assert_close(operators.isometry(operators.isometry(phi), adjoint=True)(GRID), cos, 1e-12)
    left, right = operators.singular_functions(3)
    assert_close(np.outer(left(GRID)[1], right(GRID)[1]), -np.outer(cos, sin), 1e-12)
    assert operators.rkhs_norm(phi) == pytest.approx(4)
    assert operators.rkhs_norm(psi) == np.inf
    assert operators.source_norm(0.75) == pytest.approx(np.sum(1 / J) ** 0.5)
    assert theory.effective_dimension(operators, 0.01) == pytest.approx(
        np.sum(1 / (1 + 0.01 * J**4))
    )


@pytest.mark.parametrize(
    "marginal",
    [
        m.Markov([[0.9, 0.1], [0.3, 0.7]], [0, 1]),
        m.Shift(m.Mixture(m.Beta(2, 2), UNIFORM, 0.5), 0.3, schedule=lambda t: 1 / t),
    ],
    ids=["markov", "nested"],
)
@pytest.mark.optimized
def test_mean_kernel_matches_sampling(marginal):
    problem = oracles.problem(k.Gaussian(0.3), marginal)
    x = jax.vmap(lambda key: jc.sample(key, problem, 5)[0])(jax.random.split(KEY, 40_000))
    features = oracles.gaussian(GRID, np.ravel(x), 0.3)
    operators = theory.Operators(problem, 256)
    mean, limit = (jc.gram(operators.mercer_kernel(size), GRID) for size in (5, None))
    assert_close(mean, features @ features.T / x.size, 0.01)
    assert np.abs(mean - limit).max() > 0.03


def nystrom(problem, replicate, size, lam):
    """The definitions, on a Gauss rule with an edge at 0.2."""
    x, y = map(np.asarray, jc.sample(jax.random.fold_in(KEY, replicate), problem, size))
    nodes, w = gauss_rule(20)
    share = np.mean(0.99 ** np.arange(1, size + 1))
    mercer = smooth(nodes, nodes) * w @ smooth(nodes, nodes).T
    mixed, plain = mercer * w * (1 - share + 5 * share * (nodes < 0.2)), mercer * w
    target, shift = np.sin(6 * nodes), lam * np.eye(len(w))
    fitted = smooth(nodes, x) @ svd_coef(smooth(x, x), y, lam)
    g = np.linalg.solve(mixed + shift, smooth(nodes, x) @ (y @ smooth(x, x)) / size**2)
    bar, limit = (np.linalg.solve(a + shift, a @ target) for a in (mixed, plain))
    hat = smooth(nodes, x) @ svd_coef(smooth(x, x), np.eye(size), lam)
    ridge = oracles.gaussian(nodes, x, 0.2) @ np.linalg.solve(
        oracles.gaussian(x, x, 0.2) + lam * size * np.eye(size), y
    )
    differences = {
        "sample": fitted - bar,
        "I": fitted - g,
        "II": g - bar,
        "measure": bar - limit,
        "regularization": limit - target,
        "kernel ridge": ridge - target,
    }
    bias, variance = (
        (hat @ np.sin(6 * x[:, 0]) - target) ** 2 @ w,
        w @ hat**2 @ (0.1 + x[:, 0]) ** 2,
    )
    values = {name: np.sqrt(difference**2 @ w) for name, difference in differences.items()}
    return values | {
        "squared bias": bias,
        "variance": variance,
        "squared error": bias + variance,
    }, (x, y, g, bar)


VARYING = oracles.problem(noise=n.Gaussian(lambda x: 0.1 + x))


@pytest.mark.parametrize("solver", [Krylov(), LowRank()], ids=["krylov", "low rank"])
def test_extras_of_a_sweep(solver):
    extras = [theory.Decomposition(), theory.NoiseAverage(), theory.KernelRidge(k.Gaussian(0.2))]
    study = jc.sweep(KEY, VARYING, [30, 50], LAMS, 2, extras=extras, solver=solver)
    assert study.solvers == (type(solver).__name__,) * 2
    for row, size in enumerate(study.sizes):
        for column, lam in enumerate(LAMS):
            ours = {name: extra.values[1, row, column] for name, extra in study.extras.items()}
            assert ours == pytest.approx(nystrom(VARYING, 1, size, lam)[0], 1e-6)
    for kind in "parts", "parts by lam":
        assert len(study.plot(kind=kind).axes[0].lines) == 6


def test_population_functions():
    x, y, g, bar = nystrom(VARYING, 0, 30, 1e-4)[1]
    operators, nodes = theory.Operators(VARYING), gauss_rule(20)[0]
    assert_close(theory.intermediate(operators, x, y, LAMS)(nodes)[0], g, 1e-8)
    assert_close(theory.regularized(operators, LAMS, 30)(nodes)[0], bar, 1e-8)
    limit = jc.l2_error(VARYING, theory.regularized(operators, LAMS))
    assert_close(limit, theory.regularization_error(operators, LAMS), 1e-8)


def test_unresolved_population_values_are_refined_or_refused():
    narrow = oracles.problem(k.Gaussian(0.003), UNIFORM)
    finest = theory.regularization_error(theory.Operators(narrow, 1500), 1e-6)
    assert theory.regularization_error(narrow, 1e-6) == pytest.approx(finest, 1e-3)
    with pytest.raises(ValueError, match="not settled"):
        theory.regularization_error(oracles.problem(k.Gaussian(1e-4), UNIFORM), 1e-9)
    rotating = oracles.problem(marginal=m.Shift(UNIFORM, 0.3, 0.99, wrap=True))
    assert theory.measure_error(rotating, 10, 1e-3) == 0


def test_dual_and_holder_norms():
    assert theory.dual_norm([[0, 0], [3, 4]], [1, -1], 0.5) == pytest.approx(
        2 * 5**0.5 / (2 + 5**0.5)
    )
    uniform = (np.arange(2000) + 0.5) / 2000
    against_atom = theory.dual_norm(np.append(0, uniform), np.append(1, np.full(2000, -1 / 2000)))
    assert against_atom == pytest.approx(6 - 4 * 2**0.5, 1e-5)
    assert theory.holder_norm(oracles.wave) == pytest.approx(7, 1e-5)
    assert theory.holder_norm(jnp.sqrt, 0.5) == pytest.approx(2)
    assert theory.holder_norm(jnp.sqrt, 1.0) == np.inf


@pytest.mark.optimized
def test_constants_say_how_they_are_known():
    spectral = theory.Constants(SPECTRAL, 0.75)
    assert (spectral.k, spectral.k.kind) == (pytest.approx(2 * np.sum(J**-2)), "upper bound")
    assert (spectral.R, spectral.R.kind) == (pytest.approx(np.sum(1 / J) ** 0.5), "exact")
    assert pytest.approx((np.sum(J**-7) + 0.09) ** 0.5) == spectral.M
    problem = oracles.problem(k.Gaussian(0.2), m.Contraction(UNIFORM, 0.8, strength=0.5))
    gaussian = theory.Constants(problem, 1)
    assert (gaussian.k, gaussian.C1, gaussian.alpha) == (1, 0.25, 0.8)
    assert (gaussian.h_s, gaussian.h_s.kind) == (
        pytest.approx(np.exp(-0.5) / 0.2, 1e-4),
        "estimate",
    )
    assert "k_s" in repr(gaussian)


def test_bounds_match_their_formulas():
    problem = theory.spectral_problem(0.75, terms=8, marginal=oracles.DRIFT, noise=n.Gaussian(0.3))
    bounds, size, lam = theory.Bounds(problem, 0.75), 500, 0.1
    c = bounds.constants
    delta = c.C1 * 0.99 * (1 - 0.99**size) / (0.01 * size)
    c_k, c_h = c.k * (c.k + 2 * c.k_s), c.k * (c.k + 2 * c.h_s)
    gamma = 1 + (1 + c_k * delta / (4 * lam)) ** 0.5
    first = gamma * c.M * (2 * 10**0.5 * c.k**3 / size**0.5 + c.k * c_h * delta) / lam**1.5
    second = gamma * c.M * (2 * 6**0.5 * c.k**2 / size**0.5 + c_h * delta) / lam
    total = first + second + c.k * c_k * c.R * delta * lam**-0.75 + c.R * lam**0.75
    assert bounds.theorem_5(size, lam, sharpened=True) == pytest.approx(total)
    printed = total - c.R * lam**0.75 + c.k * c.R * lam**0.25
    assert bounds.theorem_5([10, size, 30], [1, lam])[1, 1] == pytest.approx(printed)
    with pytest.raises(theory.HypothesisError, match=r"i\.i\.d"):
        bounds.theorem_7(size, lam)


def test_a_drift_at_rate_zero_is_no_drift():
    still = jc.marginals.Mixture(jc.marginals.Uniform(), jc.marginals.Uniform(0, 0.2), 0.0)
    first, second = (
        theory.Bounds(theory.spectral_problem(0.75, terms=4, marginal=marginal), 0.75)
        for marginal in (still, None)
    )
    assert first.theorem_12(100, 0.1) == pytest.approx(
        second.theorem_12(100, 0.1) * first.constants.M / second.constants.M
    )
    # With four terms, sup|K| is bounded by twice the singular values' sum, and g_j = j**-0.5.
    j = np.arange(1.0, 5)
    sup, size = 2 * np.sum(j**-2), np.sum(j**-7) ** 0.5
    sample = size * (2 * 10**0.5 * sup**3 / 0.1**1.5 + 2 * 6**0.5 * sup**2 / 0.1) / 100**0.5
    regularization = np.sum(1 / j) ** 0.5 * 0.1**0.75
    assert second.theorem_7(100, 0.1) - sample == pytest.approx(regularization, 1e-6)


SLOW = m.Mixture(UNIFORM, m.Uniform(0, 0.2), schedule=lambda t: 1 / t)
# E y^2 is finite under the limit, and infinite under every earlier marginal.
SPIKE = oracles.problem(
    k.Constant(), m.Mixture(UNIFORM, m.Beta(0.25, 1), 0.9), n.Gaussian(lambda x: x**-0.25)
)


@pytest.mark.parametrize(
    ("problem", "expected"),
    [
        (
            oracles.problem(),
            {"(2.1)": "holds", "(2.5)": "holds", "moment hypothesis": "fails", "(A3)": "holds"},
        ),
        (oracles.problem(noise=n.StudentT(2)), {"(2.5)": "fails", "(A1)": "fails"}),
        (
            oracles.problem(k.Holder(0.5), SLOW, None),
            {"(2.1)": "fails", "(A2)": "fails", "moment hypothesis": "holds"},
        ),
        (
            oracles.problem(lambda x, u: x @ u, m.Shift(UNIFORM, 1, 0.5)),
            {"(2.4)": "unknown", "(A3)": "unknown"},
        ),
        (SPIKE, {"(2.5)": "holds", "(A1)": "fails"}),
    ],
)
def test_assumption_report(problem, expected):
    report = theory.assumptions(problem)
    assert len(report) == 8
    assert {name: report[name].status for name in expected} == expected


@pytest.mark.parametrize(
    ("problem", "r", "message"),
    [
        (SPECTRAL, 2, "1/2 < r <= 3/2"),
        (oracles.problem(marginal=SLOW), 1, r"\(2.1\)"),
        (SPIKE, 1, r"\(A1\)"),
        (oracles.problem(SMOOTH, target=lambda x: jnp.abs(x - 0.5)), 1, "source condition"),
    ],
)
def test_a_bound_outside_its_hypotheses_raises(problem, r, message):
    with pytest.raises(theory.HypothesisError, match=message):
        theory.Bounds(problem, r).theorem_5(100, 0.1)


def test_predicted_exponents():
    orders = 0.75, 1, 1.5
    assert [theory.theorem_5_schedule(r).exponent for r in orders] == pytest.approx(
        [1 / 14, 1 / 8, 1 / 5]
    )
    assert [theory.theorem_7_schedule(r).exponent for r in orders] == pytest.approx(
        [1 / 6, 1 / 5, 1 / 5]
    )
    assert [theory.spectral_schedule(r).exponent for r in (0.5, 0.75, 1.5)] == pytest.approx(
        [2 / 5, 3 / 7, 4 / 9]
    )
    assert theory.theorem_5_schedule(0.75)(128) == pytest.approx(0.25)


def test_nothing_is_presumed_of_a_marginal_without_a_box():
    pareto = jc.marginals.Transformed(lambda u: (1 - u) ** -0.2)
    problem = jc.Problem(jc.kernels.Polynomial(2), lambda x: x[0], pareto, jc.noise.Gaussian(0.1))
    report = theory.assumptions(problem)
    assert "holds" not in [report[name].status for name in ("(2.4)", "(A2)", "moment hypothesis")]
