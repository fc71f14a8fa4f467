"""The error integral, for targets and laws that plain nodes would miss."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import KEY, data, gaussian, svd_coef
from scipy import special

import jaxcoef as jc
from jaxcoef import kernels as k
from jaxcoef import marginals as m
from jaxcoef import theory


def spiked(centre=0.533, half=0.001):
    return lambda x: jnp.sin(6 * x[0]) + 5 * (jnp.abs(x[0] - centre) < half)


def exact_rule(*breaks):
    edges = np.union1d(np.linspace(0, 1, 41), breaks)
    z, w = np.polynomial.legendre.leggauss(10)
    half = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half * (1 + z)).ravel(), (half * w).ravel()


def constant(value, dim):
    """A model that is this number everywhere."""
    return jc.fit(k.Constant(), np.zeros((1, dim)), [2.0 * value], 1.0)


def log_normal(dim):
    return m.Transformed(lambda u: jnp.exp(jax.scipy.special.ndtri(u)), dim)


def test_a_spike_that_both_quick_rules_miss():
    problem, lam = jc.Problem(k.Gaussian(0.2), spiked(), noise=jc.noise.Gaussian(0.1)), 1e-6
    x, y = map(np.asarray, jc.sample(jax.random.fold_in(KEY, 0), problem, 400))
    nodes, weights = exact_rule(0.532, 0.534)
    fitted = gaussian(nodes, x, 0.2) @ svd_coef(gaussian(x, x, 0.2), y, lam)
    expected = np.sqrt((fitted - spiked()(nodes[None])) ** 2 @ weights)
    assert expected > 0.22
    study = jc.sweep(KEY, problem, [400, 65536], lam, 1)
    assert study.solvers == ("LowRank",) * 2
    assert study.errors[0, :, 0] == pytest.approx([expected, 0.2225], rel=1e-2)
    traced = jax.jit(lambda problem: jc.expected_error(KEY, problem, 400, lam, 1))
    for found in study.errors[0, 0, 0], traced(problem):
        assert found == pytest.approx(expected, 1e-5)


def test_spikes_of_the_stated_width_anywhere():
    zero = constant(0, 1)
    for seed in range(10):
        centres = np.random.default_rng(seed).permutation(np.linspace(0.01, 0.99, 997))[:40]

        def target(x, centres=centres):
            return jnp.sum(jnp.abs(x - centres) < 5e-5)

        assert jc.l2_error(jc.Problem(k.Constant(), target), zero) == pytest.approx(4e-3**0.5, 1e-3)


def test_more_nodes_always_refine():
    """Only the fit has this feature, so no look at the target could ask for the full rule."""
    model = jc.fit(k.Gaussian(1e-5), [0.4321], [2.0], 1.0)
    problem = jc.Problem(model.kernel, lambda x: 0 * x[0], nodes=2**20)
    assert jc.l2_error(problem, model) == pytest.approx((1e-5 * np.pi**0.5) ** 0.5, 1e-6)


def test_the_theory_sees_a_spike():
    nodes, weights = exact_rule(0.532, 0.534)
    root, target = np.sqrt(weights), np.asarray(spiked()(nodes[None]))
    left, s, _ = np.linalg.svd(root[:, None] * gaussian(nodes, nodes, 0.2) * root)
    expected = np.linalg.norm(1e-6 / (s**2 + 1e-6) * (root * target @ left))
    found = theory.regularization_error(jc.Problem(k.Gaussian(0.2), spiked()), 1e-6)
    assert found == pytest.approx(expected, 1e-5)
    assert expected > 0.2


def cubic_error(x, y, lam):
    """Of `Polynomial(3, 0.3)` against the sum of log-normal coordinates, by Gauss-Hermite."""
    z, w = special.roots_hermitenorm(48)
    axes = np.meshgrid(*[np.arange(48)] * x.shape[1])
    index = np.stack(axes, -1).reshape(-1, x.shape[1])
    nodes, weights = np.exp(z)[index], (w / w.sum())[index].prod(1)
    fitted = (0.3 * nodes @ x.T + 1) ** 3 @ svd_coef((0.3 * x @ x.T + 1) ** 3, y, lam)
    return np.sqrt((fitted - nodes.sum(1)) ** 2 @ weights)


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_log_normal_tails_are_followed(dim):
    problem = jc.Problem(k.Polynomial(3, 0.3), jnp.sum, log_normal(dim), jc.noise.Gaussian(0.3))
    samples = [jc.sample(jax.random.fold_in(KEY, i), problem, 100) for i in range(4)]
    expected = np.mean([cubic_error(*map(np.asarray, sample), 1e-4) for sample in samples])
    study = jc.sweep(KEY, problem, [100], 1e-4, 4)
    assert abs(study.mean.item() - expected) < 2 * study.quadrature_error.item() < 0.12 * expected


@pytest.mark.optimized
def test_tails_that_nodes_cannot_reach_are_flagged():
    drawn = m.Sampler(lambda key: jnp.exp(jax.random.normal(key)))
    cauchy = m.Transformed(lambda u: jnp.tan(jnp.pi * (u - 0.5)))
    for marginal in drawn, cauchy:
        problem = jc.Problem(k.Polynomial(3, 0.3), jnp.sum, marginal, jc.noise.Gaussian(0.3))
        model = jc.fit(problem.kernel, *jc.sample(KEY, problem, 20), 1e-2)
        for call in (
            lambda p=problem: jc.sweep(KEY, p, [20], 1e-2, 2),
            lambda p=problem: jc.expected_error(KEY, p, 20, 1e-2, 2),
            lambda p=problem, model=model: jc.l2_error(p, model),
        ):
            with pytest.raises(ValueError, match="too few nodes"):
                call()
        assert np.isnan(jax.jit(jc.l2_error)(problem, model))
    with pytest.raises(ValueError, match="too heavy|not settled"):  # noqa: RUF043
        theory.regularization_error(problem, 1e-2)


@pytest.mark.parametrize("dim", [1, 2])
def test_a_target_that_is_infinite_on_the_edge(dim):
    problem = jc.Problem(k.Constant(), lambda x: jnp.log(x[0] - 1), m.Uniform(1, 2, dim))
    assert jc.l2_error(problem, constant(0, dim)) == pytest.approx(
        2**0.5, 1e-8 if dim == 1 else 1e-2
    )


def test_light_tails_of_a_sampler_are_served():
    normal = m.Sampler(lambda key: jax.random.normal(key, 3), 3)
    problem = jc.Problem(k.Constant(), lambda x: x[0] ** 3, normal)
    assert jc.l2_error(problem, constant(0, 3)) == pytest.approx(15**0.5, 0.02)


@pytest.mark.optimized
def test_bumps_of_the_stated_width_in_a_plane():
    one, expected = constant(1, 2), 50 * 2e-3 * np.pi**0.5
    for centre in np.random.default_rng(0).uniform(0.05, 0.95, (10, 2)):

        def target(x, centre=centre):
            return 1 + 50 * jnp.exp(-0.5 * jnp.sum((x - centre) ** 2) / 2e-3**2)

        problem = jc.Problem(k.Constant(), target, m.Uniform(dim=2))
        assert jc.l2_error(problem, one) == pytest.approx(expected, 0.02)
    assert jax.jit(jc.l2_error)(problem, one) == pytest.approx(expected, 0.02)
    assert theory.regularization_error(problem, 1e-8) == pytest.approx(expected, 0.05)


@pytest.mark.optimized
def test_a_peak_in_ten_dimensions_is_right_or_flagged():
    zero = constant(0, 10)

    @jax.jit
    def size(width):
        def target(x):
            return jnp.exp(-0.5 * jnp.sum((x - 0.5) ** 2) / width**2)

        return jc.l2_error(jc.Problem(k.Constant(), target, m.Uniform(dim=10)), zero)

    outcomes = [
        size(width) / (width * np.pi**0.5 * special.erf(0.5 / width)) ** 5
        for width in (0.4, 0.25, 0.2, 0.15, 0.1)
    ]
    assert outcomes[:2] == pytest.approx([1, 1], 0.02)
    assert all(np.isnan(ratio) or abs(ratio - 1) < 0.05 for ratio in outcomes)
    assert np.isnan(outcomes[-1])


def test_sharp_cusps_of_a_fit_are_reported():
    from scipy.integrate import quad_vec

    problem = oracles.problem(k.Holder(0.2), None)
    study = jc.sweep(KEY, problem, [60], 1e-9, 1)
    x, y = map(np.asarray, jc.sample(jax.random.fold_in(KEY, 0), problem, 60))
    coef = svd_coef(1 - np.abs(x - x.T) ** 0.2, y, 1e-9)
    square = quad_vec(
        lambda u: (coef @ (1 - np.abs(u - x[:, 0]) ** 0.2) - np.sin(6 * u)) ** 2,
        0,
        1,
        epsrel=1e-7,
        points=np.sort(x[:, 0]),
    )[0]
    assert abs(study.mean.item() - square**0.5) < 3 * study.quadrature_error.item() < 1e-3


def test_a_smooth_problem_keeps_its_plain_rule():
    x, y = data(30, 2)
    nodes, weights = np.polynomial.legendre.leggauss(80)
    nodes, weights = (nodes + 1) / 2, weights * 15 * (nodes + 1) / 2 * ((1 - nodes) / 2) ** 4
    plane = np.stack(np.meshgrid(nodes, nodes), -1).reshape(-1, 2)
    fitted = gaussian(plane, x, 0.3) @ svd_coef(gaussian(x, x, 0.3), y, 1e-4)
    expected = np.sqrt((fitted - np.sin(6 * plane[:, 0])) ** 2 @ np.kron(weights, weights))
    problem = jc.Problem(k.Gaussian(0.3), oracles.wave, m.Beta(2, 5, dim=2))
    assert jc.l2_error(problem, jc.fit(problem.kernel, x, y, 1e-4)) == pytest.approx(expected, 1e-6)


def line_through(x, y):
    return jc.fit(k.Polynomial(1), x, y, 1e-13)


def test_a_small_feature_with_no_mean_is_found():
    def target(x):
        z = (x[0] - 0.533) / 1e-4
        return 100 + x[0] + 0.3 * z * jnp.exp(-(z**2) / 2)

    x = np.linspace(0, 1, 60)
    found = jc.l2_error(jc.Problem(k.Polynomial(1), target), line_through(x, 100 + x + 2e-4))
    assert found == pytest.approx((4e-8 + 0.09e-4 * np.pi**0.5 / 2) ** 0.5, 1e-4)


@pytest.mark.parametrize(("width", "height"), [(0.1, 0.5), (0.15, 20.0)])
def test_a_feature_in_a_cube_is_found_inside_the_range_of_the_target_or_beyond(width, height):
    def target(x):
        return x.sum() + height * (jnp.abs(x - 0.45).max() < width / 2)

    x = np.random.default_rng(0).random((100, 3))
    problem = jc.Problem(k.Polynomial(1), target, m.Uniform(dim=3))
    found = jc.l2_error(problem, line_through(x, x.sum(1) + 2e-4))
    assert found == pytest.approx(height * width**1.5, 0.03)


@pytest.mark.optimized
def test_a_sampler_never_claims_more_than_its_draws_allow():
    law = m.Sampler(lambda key: jax.random.uniform(key, (1,)))
    for place in np.linspace(0.1, 0.9, 6):
        problem = jc.Problem(k.Constant(0.0), lambda x, c=place: jnp.abs(x[0] - c) < 5e-4, law)
        study = jc.sweep(KEY, problem, [4], 1.0, 1)
        # About 1049 of the 2**20 draws hit the spike.
        assert study.quadrature_error.item() > 0.9 * study.mean.item() / (2 * 1049**0.5)


def test_the_theory_sees_a_small_feature_that_rises_as_much_as_it_falls():
    def target(x):
        z = (x[0] - 0.533) / 1e-4
        return 100 + x[0] + 0.3 * z * jnp.exp(-(z**2) / 2)

    found = theory.regularization_error(jc.Problem(k.Polynomial(1), target), 1e-18)
    assert found == pytest.approx(0.3 * (1e-4 * np.pi**0.5 / 2) ** 0.5, 1e-4)


@pytest.mark.optimized
def test_a_samplers_nodes_are_nearly_as_accurate_as_all_of_its_draws():
    """A derivative integrates products that change sign, such as these."""
    zero, law = constant(0, 2), m.Sampler(lambda key: jax.random.normal(key, 2), 2)

    def slope(wave):
        def error(share):
            def target(x):
                return 1 + share * jnp.sin(wave @ x)

            return jc.l2_error(jc.Problem(k.Constant(), target, law), zero)

        return jax.grad(error)(0.0)

    # Each is 0. Independent nodes would give 6e-3.
    slopes = [slope(wave) for wave in np.random.default_rng(0).normal(0, 2, (12, 2))]
    assert np.sqrt(np.mean(np.square(slopes))) < 2e-3


def test_a_tall_thin_slab_under_a_normal_law_in_three_dimensions():
    def target(x):
        return jnp.sin(6 * x[0]) + 8 * (jnp.abs(x[0] - np.pi / 6) < 0.001)

    law = m.Transformed(lambda u: 0.5 + 0.2 * jax.scipy.special.ndtri(u), 3)
    slab = np.diff(special.ndtr((np.pi / 6 - 0.5 + np.array([-0.001, 0.001])) / 0.2)).item()
    right = np.sqrt(0.5 - 0.5 * np.cos(6) * np.exp(-0.5 * 2.4**2) + 64 * slab)
    found = jc.l2_error(jc.Problem(k.Constant(), target, law), constant(0, 3))
    assert found == pytest.approx(right, 1e-2)
