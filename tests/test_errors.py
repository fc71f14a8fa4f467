import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import KEY, SMOOTH, assert_close, data, gauss_rule, smooth
from scipy import stats

import jaxcoef as jc
from jaxcoef import kernels as k
from jaxcoef import marginals as m

X, Y = data(100)
LAMS = np.array([1e-8, 1e-4, 1e-2])
CHAIN = m.Markov([[0.9, 0.1], [0.3, 0.7]], [0, 1])


@pytest.mark.parametrize(
    ("marginal", "density"),
    [
        (oracles.DRIFT, stats.uniform.pdf),
        (m.Beta(5, 2), stats.beta(5, 2).pdf),
        (m.TruncatedNormal(0.5, 0.05), stats.truncnorm(-10, 10, 0.5, 0.05).pdf),
        (CHAIN, lambda x: np.where(x < 0.5, 1.5, 0.5)),
    ],
    ids=["uniform", "beta", "normal", "markov"],
)
def test_smooth_error_under_the_limit_law(marginal, density):
    model, (nodes, weights) = jc.fit(SMOOTH, X, Y, LAMS), gauss_rule()
    squares = (np.asarray(model.coef) @ smooth(nodes, X).T - np.sin(6 * nodes)) ** 2
    expected = np.sqrt(squares @ (weights * density(nodes)))
    np.testing.assert_allclose(
        jc.l2_error(oracles.problem(marginal=marginal), model), expected, 1e-7
    )


def test_cusps_at_the_centres_and_jumps_in_the_target():
    from scipy.integrate import quad_vec

    model = jc.fit(k.Holder(0.5), X, Y, LAMS)
    coef, edges = np.asarray(model.coef), np.sort(np.append(X, [0, 1, 1 / np.e, 2 / np.e]))

    def square(x):
        return (coef @ (1 - np.abs(x - X[:, 0]) ** 0.5) - np.floor(np.e * x)) ** 2

    expected = np.sqrt(quad_vec(square, 0, 1, epsrel=1e-7, points=edges)[0])
    problem = oracles.problem(target=lambda x: jnp.floor(np.e * x))
    np.testing.assert_allclose(jc.l2_error(problem, model), expected, 1e-5)


@pytest.mark.parametrize(
    ("marginal", "tolerance"),
    [
        (m.Uniform(dim=2), 1e-12),
        (m.Uniform(dim=10), 1e-3),
        (m.Sampler(lambda key: jax.random.uniform(key, 3), 3), 2e-2),
    ],
)
def test_higher_dimensions(marginal, tolerance):
    zero = jc.fit(SMOOTH, np.zeros((1, marginal.dim)), [0], 1)
    problem = oracles.problem(marginal=marginal, target=lambda x: jnp.exp(x.mean()))
    exact = (np.expm1(2 / marginal.dim) * marginal.dim / 2) ** (marginal.dim / 2)
    assert jc.l2_error(problem, zero) == pytest.approx(exact, tolerance)


def test_tails_are_integrated_in_two_dimensions():
    zero = jc.fit(SMOOTH, np.zeros((1, 2)), [0], 1)
    normal = m.Transformed(jax.scipy.special.ndtri, 2)
    problem = oracles.problem(marginal=normal, target=lambda x: (x**2).sum())
    assert jc.l2_error(problem, zero) == pytest.approx(8**0.5, 1e-6)


@pytest.mark.optimized
def test_a_symmetric_jump_does_not_hide_its_quadrature_error():
    def disc(radius):
        return jc.Problem(
            k.Constant(0.0), lambda x: ((x - 0.5) ** 2).sum() < radius**2, m.Uniform(dim=2)
        )

    radii = np.linspace(0.05, 0.45, 41)
    studies = jc.sweep(KEY, {radius: disc(radius) for radius in radii}, [4], [1.0], 1).values()
    means, reported = np.array([[s.mean.item(), s.quadrature_error.item()] for s in studies]).T
    # The 95% point of Student's t for four grids.
    assert np.mean(abs(means - np.pi**0.5 * radii) < 3.18 * reported) > 0.85
    assert reported.max() < 0.01


def test_a_coordinate_that_the_points_lack_is_refused():
    with pytest.raises(IndexError, match=r"coordinate 1 of a point of shape \(1,\)"):
        jc.sample(KEY, oracles.problem(target=lambda x: x[0] - x[1]), 5)


def test_columns_never_broadcast():
    plain = jc.l2_error(oracles.problem(), jc.fit(SMOOTH, X, Y, LAMS))
    column = oracles.problem(target=lambda x: jnp.sin(6 * x))
    assert_close(jc.l2_error(column, jc.fit(SMOOTH, X, Y[:, None], LAMS)), plain, 1e-12)
    with pytest.raises(ValueError, match="one output"):
        jc.l2_error(column, jc.fit(SMOOTH, X, np.c_[Y, Y], 0.1))


def test_expected_error_over_traced_sizes():
    problem = oracles.problem()
    errors = jax.jit(
        jax.vmap(lambda p, size: jc.expected_error(KEY, p, size, LAMS, 3, max_size=64), (None, 0))
    )
    *valid, too_large = errors(problem, np.array([5, 64, 65]))
    for value, size in zip(valid, [5, 64], strict=True):
        expected = np.mean([oracles.replicate_error(problem, i, size, LAMS) for i in range(3)], 0)
        np.testing.assert_allclose(value, expected, 1e-7)
    assert np.isnan(too_large).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: jc.expected_error(KEY, p, 10, 0.0, 2), "lam"),
        (lambda p: jc.expected_error(KEY, p, 10, 0.1, 0), "replicates"),
        (lambda p: jc.expected_error(KEY, p, 10, 0.1, 2, max_size=5), "max_size"),
        (lambda p: jax.jit(lambda size: jc.expected_error(KEY, p, size, 0.1, 2))(10), "max_size"),
        (
            lambda p: jc.expected_error(KEY, oracles.problem(jc.kernels.Laplace()), 10**7, 0.1, 2),
            "hours",
        ),
        (lambda p: jc.l2_error(p, jc.fit(SMOOTH, *data(6, 3), 0.1)), "dimensions"),
    ],
)
@pytest.mark.usefixtures("cpu")
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(oracles.problem())
