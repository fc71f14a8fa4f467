import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import KEY, SMOOTH, assert_close, data, smooth, svd_coef

import jaxcoef as jc
from jaxcoef import kernels as k
from jaxcoef.solvers import Dense, Krylov, LowRank

LAMS = np.array([1e-6, 1e-4, 1e-2])


def needle(x, u):
    return k.Gaussian(0.3)(x, u) + jnp.exp(-((x - 0.37) ** 2 + (u - 0.61) ** 2) / (2 * 0.0005**2))


@pytest.mark.parametrize(
    ("kernel", "dim"),
    [
        (lambda x, u: jnp.tanh(3 * x * u - x), 1),
        (k.Spectral(2.0, 56), 1),
        (k.Shifted(k.Gaussian([0.4, 0.8]), 0.1), 2),
        (k.Gaussian(2.0) - 0.5 * k.Tanh(0.2), 3),
        (k.Polynomial(2) - 3, 10),
    ],
    ids=["plain", "spectral", "plane", "cube", "polynomial"],
)
def test_true_coefficients_with_singular_moments(kernel, dim):
    """Few points, all in a fifth of the box."""
    x, y = data(32, dim)
    x = x / 5
    model = jc.fit(kernel, x, y, LAMS, solver=LowRank(box=(0, 1)))
    expected, x_new = svd_coef(jc.gram(kernel, x), y, LAMS), 1.2 * data(20, dim, seed=1)[0]
    assert_close(model.coef, expected, 1e-6)
    assert_close(model(x_new), expected @ np.asarray(jc.gram(kernel, x_new, x)).T, 1e-6)


def test_large_fit_satisfies_the_normal_equations():
    x, y = data(100_001)
    x = 1000 + x
    model = jc.fit(SMOOTH, x, y, 1e-5, solver=LowRank())
    coef, fitted = np.asarray(model.coef), np.asarray(model(x))
    assert_close(fitted[-20:], smooth(x[-20:], x) @ coef, 1e-8)
    assert_close(coef[-20:], (y - fitted) @ smooth(x, x[-20:]) / (1e-5 * len(x) ** 2), 1e-6)


@pytest.mark.parametrize(
    ("kernel", "lam", "message"),
    [
        (k.Laplace(0.2), 1e-3, "kink"),
        (needle, 1e-6, "narrow|terms"),
        (k.Gaussian(0.3) + k.Gaussian(1e-7), 1e-6, "narrow|terms"),
        (SMOOTH, 1e-14, "needs lam"),
    ],
    ids=["kink", "needle", "nugget", "tiny lam"],
)
def test_what_it_cannot_serve_is_refused(kernel, lam, message):
    with pytest.raises(ValueError, match=message):
        jc.fit(kernel, *data(50), lam, solver=LowRank(box=(0, 1)))


def test_a_prepared_solver_flags_what_it_was_not_prepared_for():
    x, y = data(50)
    solver = LowRank().prepare(k.Gaussian(0.3), [0, 1], 1e-6)
    fit = jax.jit(lambda width, x, lam: jc.fit(k.Gaussian(width), x, y, lam, solver=solver))
    assert_close(fit(0.31, x, 1e-6).coef, svd_coef(oracles.gaussian(x, x, 0.31), y, 1e-6), 1e-7)
    for arguments, status in [
        ((0.05, x, 1e-6), jc.Status.BELOW_EXPANSION),
        ((0.3, x, 1e-13), jc.Status.BELOW_EXPANSION),
        ((0.3, x + 0.1, 1e-6), jc.Status.OUTSIDE_BOX),
    ]:
        model = fit(*arguments)
        assert model.status == status
        assert np.isnan(model(x)).all()


def test_traced_points_need_a_box():
    with pytest.raises(ValueError, match="box="):
        jax.jit(lambda x, y: jc.fit(SMOOTH, x, y, 0.1, solver=LowRank()))(*data(9))


def test_sweep_sees_a_narrow_feature():
    problem = oracles.problem(needle)
    study = jc.sweep(KEY, problem, [600], [1e-6], 1)
    assert study.solvers == ("Krylov",)
    x, y = jc.sample(jax.random.fold_in(KEY, 0), problem, 600)
    assert_close(
        study.errors[0, 0, 0],
        jc.l2_error(problem, jc.fit(needle, x, y, 1e-6, solver=Dense())),
        1e-6,
    )


def test_points_outside_the_box_fall_back_to_krylov():
    problem = oracles.problem(marginal=jc.marginals.Shift(jc.marginals.Uniform(), 0.5, 0.9))
    study = jc.sweep(KEY, problem, [60], LAMS, 2, solver=LowRank(box=(0, 1)))
    assert study.solvers == ("Krylov",)
    assert_close(study.errors[1, 0], oracles.replicate_error(problem, 1, 60, LAMS), 1e-6)


def test_choose_hands_the_drivers_choice_to_pure_functions():
    problem = oracles.problem()
    solver = jc.solvers.choose(problem, 10**5, LAMS)
    assert isinstance(solver, LowRank)
    assert isinstance(jc.solvers.choose(oracles.problem(k.Laplace(0.2)), 1000, LAMS), Krylov)
    value = jc.expected_error(KEY, problem, 300, LAMS, 1, max_size=5000, solver=solver)
    assert_close(value, oracles.replicate_error(problem, 0, 300, LAMS), 1e-8)


def cubic_fit(x, y, lam, x_new):
    """Predictions of `Polynomial(3)` in one dimension, through a QR of its centres' features."""
    features = np.vander(np.ravel(x).astype(float), 4)
    mixing = np.array([1, 3, 3, 1])[:, None] * np.linalg.qr(features, "r").T
    design = features @ mixing
    weights = np.linalg.solve(design.T @ design + lam * len(y) ** 2 * np.eye(4), design.T @ y)
    return np.vander(np.ravel(x_new).astype(float), 4) @ mixing @ weights


def test_the_default_serves_a_small_lam_on_a_long_sample(float32):
    def check(both, reference, lam):
        value, slope = both(lam)
        assert value == pytest.approx(reference(lam), 1e-3)
        rise = reference(1.001 * lam) - reference(0.999 * lam)
        assert slope == pytest.approx(rise / (0.002 * lam), 1e-2)

    x, y = data(200_000)
    predicted = jax.jit(jax.value_and_grad(lambda lam: jc.fit(k.Polynomial(3), x, y, lam)(0.3)))
    # Moments serve the first, and cannot serve the second.
    for lam in 1e-2, 6.4e-5:
        check(predicted, lambda lam: cubic_fit(x, y, lam, 0.3)[0], lam)

    problem, (nodes, weights) = oracles.problem(k.Polynomial(3)), oracles.gauss_rule()
    sample = jax.device_get(jc.sample(jax.random.fold_in(KEY, 0), problem, 9000))
    check(
        jax.value_and_grad(lambda lam: jc.expected_error(KEY, problem, 9000, lam, 1)),
        lambda lam: np.sqrt((cubic_fit(*sample, lam, nodes) - np.sin(6 * nodes)) ** 2 @ weights),
        6.4e-5,
    )


def test_a_sweep_serves_that_small_lam_too():
    problem, (nodes, weights) = oracles.problem(k.Polynomial(3)), oracles.gauss_rule()
    sample = jax.device_get(jc.sample(jax.random.fold_in(KEY, 0), problem, 10**6))
    expected = np.sqrt((cubic_fit(*sample, 1e-10, nodes) - np.sin(6 * nodes)) ** 2 @ weights)
    assert jc.sweep(KEY, problem, [10**6], 1e-10, 1).mean.item() == pytest.approx(expected, 1e-7)


def test_a_ridge_beside_the_diagonal_is_seen():
    kernel = k.Gaussian(0.3) + k.Shifted(k.Gaussian(1e-5), 0.1002)
    with pytest.raises(ValueError, match="narrow|terms"):  # noqa: RUF043
        jc.fit(kernel, *data(50), 1e-6, solver=LowRank(box=(0, 1)))


@pytest.mark.optimized
@pytest.mark.usefixtures("cpu")
def test_a_refusal_advises_only_what_works():
    no_box = oracles.problem(marginal=jc.marginals.Transformed(lambda u: u**2))
    with pytest.raises(ValueError, match=r"LowRank\(box=") as refusal:
        jc.expected_error(KEY, no_box, 10**7, 1e-3, 1)
    assert "choose" not in str(refusal.value)
    for solver in LowRank(box=(0, 1)), jc.solvers.choose(no_box, 10**7, 1e-3):
        assert jc.expected_error(KEY, no_box, 10**7, 1e-3, 1, solver=solver) < 0.5
    wide = oracles.problem(k.Laplace(1.0), jc.marginals.Uniform(dim=10))
    for call in jc.sweep, jc.expected_error:
        with pytest.raises(ValueError, match="max_hours") as refusal:
            call(KEY, wide, 10**6, 1e-6, 32)
        assert "solvers.LowRank" not in str(refusal.value)
        assert "solvers.Krylov()" not in str(refusal.value)
