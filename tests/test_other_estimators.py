"""Filters, wrappers, Huber and Lasso, against NumPy and scikit-learn."""

from functools import partial

import differential_estimators as references
import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from differential_estimators import averaged, flow, huber, iterated, predicted, ramp, weighted
from oracles import KEY, SMOOTH, assert_close, data, gaussian, smooth
from scipy import special

import jaxcoef as jc
from jaxcoef import estimators as e
from jaxcoef import kernels as k
from jaxcoef._core import hardware
from jaxcoef.solvers import Dense, Krylov, LowRank

LAMS = np.array([1e-6, 1e-4, 1e-2])
NEW = np.linspace(-0.1, 1.1, 9)[:, None]
PROBLEM = oracles.problem()
ESTIMATORS = {
    "iterated": (e.Iterated(3), partial(iterated, 3)),
    "flow": (e.GradientFlow(), flow),
    "huber": (e.Huber(0.2), partial(huber, 0.2)),
    "averaged": (
        e.Averaged(3, e.Weighted(ramp, e.Iterated(2))),
        partial(averaged, 3, partial(weighted, ramp, partial(iterated, 2))),
    ),
}


def by_hand(reference, replicate, size, lams, problem=PROBLEM, gram=smooth):
    x, y = map(np.asarray, jc.sample(jax.random.fold_in(KEY, replicate), problem, size))
    nodes, weights = oracles.gauss_rule()
    fitted = predicted(reference, gram, x, y, np.ones(size), lams, nodes)[..., 0]
    return np.sqrt((fitted - np.sin(6 * nodes)) ** 2 @ weights)


def laplace(x, u):
    return np.exp(-np.abs(np.ravel(x)[:, None] - np.ravel(u)) / 0.3)


@pytest.mark.parametrize(
    ("name", "solver"),
    [
        ("iterated", Dense()),
        ("flow", Krylov()),
        ("flow", LowRank()),
        ("huber", Krylov()),
        ("huber", LowRank()),
        ("averaged", Dense()),
        ("averaged", LowRank()),
    ],
    ids=lambda v: getattr(v, "name", v),
)
def test_fit_with_weights_outputs_and_derivatives(name, solver):
    (estimator, reference), (x, y) = ESTIMATORS[name], data(60)
    y, weights, lams = np.c_[y, np.cos(3 * y)], x[:, 0] + 0.2, LAMS[1:]
    if isinstance(solver, LowRank):
        solver = solver.prepare(k.Shifted(k.Gaussian(0.2), 0.02), x, LAMS)

    def ours(step):
        kernel = k.Shifted(k.Gaussian(0.2 * jnp.exp(step[0])), 0.02)
        options = {"weights": weights, "size": 50, "solver": solver, "estimator": estimator}
        values = jc.fit(kernel, x, y, lams * jnp.exp(step[1]), **options)(NEW)
        return values.sum(), values

    def right(step):
        gram = partial(gaussian, width=0.2 * np.exp(step[0]), shift=0.02)
        return predicted(reference, gram, x[:50], y[:50], weights[:50], lams * np.exp(step[1]), NEW)

    gradient, values = jax.jit(jax.grad(ours, has_aux=True))(jnp.zeros(2))
    assert_close(values, right(np.zeros(2)), 1e-7)
    assert_close(gradient, [(right(h) - right(-h)).sum() / 2e-5 for h in 1e-5 * np.eye(2)], 1e-5)


def test_random_fits_are_right():
    assert set(references.run(5, seed=2)[0]) == {"right"}


def test_a_filter_in_block_passes():
    x, y = data(1100, 4)
    with hardware.planned_for(hardware.current()._replace(slow_pass_entries=0)):
        options = {"solver": Krylov(store=False), "estimator": e.GradientFlow()}
        model = jc.fit(k.Gaussian(0.5), x, y, LAMS, **options)
    right = predicted(flow, partial(gaussian, width=0.5), x, y, np.ones(1100), LAMS, x[:9])
    assert_close(model(x[:9]), right[..., 0], 1e-6)


@pytest.mark.parametrize("solver", [Krylov(), LowRank()], ids=lambda solver: solver.name)
def test_one_sweep_compares_them_all(solver):
    estimators = {name: estimator for name, (estimator, _) in ESTIMATORS.items()}
    study = jc.sweep(KEY, PROBLEM, [50, 64], LAMS, 2, estimator=estimators, solver=solver)
    for name, (_, reference) in ESTIMATORS.items():
        right = [[by_hand(reference, i, size, LAMS) for size in (50, 64)] for i in range(2)]
        assert_close(study[name].errors, right, 1e-6)


def test_on_a_grid_they_keep_its_tolerance():
    problem, lams = oracles.problem(k.Laplace(0.3)), LAMS[1:]
    estimators = {name: ESTIMATORS[name][0] for name in ("flow", "huber", "averaged")}
    study = jc.sweep(KEY, problem, [400], lams, 1, estimator=estimators, solver=LowRank(tol=1e-3))
    for name in estimators:
        right = by_hand(ESTIMATORS[name][1], 0, 400, lams, problem, laplace)
        assert study[name].errors.ravel() == pytest.approx(right, 1e-3)


@pytest.mark.parametrize("name", ESTIMATORS)
def test_expected_error_and_its_slope(name):
    estimator, reference = ESTIMATORS[name]

    def ours(lam):
        return jc.expected_error(KEY, PROBLEM, 40, lam, 2, estimator=estimator, solver=Dense())

    def right(lams):
        return np.mean([by_hand(reference, i, 40, lams) for i in range(2)], 0)

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(ours)))(LAMS)
    assert_close(values, right(LAMS), 1e-7)
    assert_close(slopes * LAMS, (right(LAMS * (1 + 1e-5)) - right(LAMS * (1 - 1e-5))) / 2e-5, 1e-4)


def test_second_derivatives_are_right_or_raise():
    def curvature(estimator):
        error = partial(jc.expected_error, KEY, PROBLEM, 40, replicates=1, solver=Dense())
        return jax.jit(jax.grad(jax.grad(partial(error, estimator=estimator))))(1e-3)

    errors = by_hand(partial(averaged, 2, flow), 0, 40, 1e-3 + 2e-6 * np.arange(-1, 2))
    right = np.diff(errors, 2).item() / 2e-6**2
    assert curvature(e.Averaged(2, e.GradientFlow())) == pytest.approx(right, 1e-4)
    for estimator in e.Huber(0.2), e.Lasso(), e.Selected():
        with pytest.raises(TypeError, match="derivative"):
            curvature(estimator)


def test_a_fit_has_second_derivatives_through_nested_loops():
    (x, y), estimator = oracles.data(32), e.Averaged(2, e.Huber(0.3))

    def predicted(lam):
        return jc.fit(k.Gaussian(0.2), x, y, lam, estimator=estimator, solver=Dense())(0.3)

    right = np.diff(predicted(1e-2 + 1e-5 * np.arange(-1, 2)), 2).item() / 1e-5**2
    assert jax.jit(jax.grad(jax.grad(predicted)))(1e-2) == pytest.approx(right, 1e-4)


@pytest.mark.parametrize("name", ["flow", "huber"])
def test_tune_finds_the_least_error(name):
    estimator, reference = ESTIMATORS[name]
    tuned = jc.tune(KEY, PROBLEM, 50, 2, estimator=estimator, solver=Dense())
    near = np.mean([by_hand(reference, i, 50, tuned.lam * np.r_[0.9, 1, 1.1]) for i in (0, 1)], 0)
    assert near.argmin() == 1
    assert tuned.error == pytest.approx(near[1], 1e-5)


def test_filters_beat_saturation():
    problem = jc.theory.spectral_problem(2, decay=1, terms=8, noise=jc.noise.Gaussian(1e-3))
    estimators = {"one": None, "two": e.Iterated(2), "flow": e.GradientFlow()}
    study = jc.sweep(KEY, problem, [2**17], [1e-2, 1e-3], 2, estimator=estimators)
    assert study["one"].mean[0, 0] > 5 * study["two"].mean[0, 0] > 5 * study["flow"].mean[0, 0]


def test_huber_has_a_rate_where_least_squares_has_none():
    problem = oracles.problem(k.Gaussian(0.3), None, jc.noise.StudentT(1.0, 0.3))
    estimators = {"squares": None, "huber": e.Huber(0.3)}
    study = jc.sweep(KEY, problem, [256, 16384], [1e-9], 8, estimator=estimators, solver=LowRank())
    squares, robust = (np.median(study[name].errors[..., 0], 0) for name in estimators)
    assert 4 < robust[0] / robust[1] < 14
    assert squares[1] > 20 * robust[1]
    assert [np.isfinite(arm.stderr).all() for arm in study.values()] == [False, True]


def test_weights_undo_a_covariate_shift():
    shift = jc.marginals.CovariateShift(jc.marginals.Beta(2, 1), jc.marginals.Uniform(0.5, 1))
    problem = jc.Problem(k.Constant(), lambda x: x[0], shift)
    estimators = {"plain": None, "weighted": e.Weighted(lambda x: (x[0] > 0.5) / x[0])}
    study = jc.sweep(KEY, problem, [2**16], [1e-6], 2, estimator=estimators)
    # The constants 2/3 and 3/4, against a line on [1/2, 1].
    assert study["plain"].mean.item() == pytest.approx(np.sqrt(1 / 48 + 1 / 144), 5e-3)
    assert study["weighted"].mean.item() == pytest.approx(np.sqrt(1 / 48), 1e-4)


def test_wrappers_hold_a_function_and_chosen_centres():
    def mean(x, y, lams):
        return lambda points: jnp.outer(y.mean() / (1 + lams), jnp.ones(len(points)))

    x, y = data(11)
    model = jc.fit(SMOOTH, x, y, LAMS, estimator=e.Averaged(3, mean))
    assert_close(model(NEW), np.outer(y.mean() / (1 + LAMS), np.ones(9)), 1e-12)
    assert jc.fit(SMOOTH, x, 0 * y + 1, LAMS, estimator=e.Selected("kfold", mean)).extras == {
        "lam": LAMS[0]
    }
    model = jc.fit(SMOOTH, x, y, LAMS, estimator=e.Averaged(2, e.Nystrom(3)))
    reference = partial(averaged, 2, partial(references.nystrom, 3))
    assert_close(model(NEW), predicted(reference, smooth, x, y, 1 + 0 * y, LAMS, NEW)[..., 0], 1e-7)


GRID = np.geomspace(1e-8, 1e-1, 15)


@pytest.mark.parametrize(
    ("criterion", "inner", "solver"),
    [
        ("loo", None, Dense()),
        ("loo", None, LowRank()),
        ("gcv", e.Nystrom(12), None),
        ("kfold", e.Iterated(2), LowRank()),
        ("holdout", None, Dense()),
    ],
    ids=lambda v: getattr(v, "name", v),
)
def test_each_replicate_selects_as_select_does(criterion, inner, solver):
    own = e.Selected(criterion, inner)
    study = jc.sweep(KEY, PROBLEM, [63], GRID, 4, estimator={0: inner, 1: own}, solver=solver)
    assert study["1"].errors.shape == (4, 1, 1)
    for i, lam in enumerate(study["1"].extras["lam"].values.ravel()):
        x, y = jc.sample(jax.random.fold_in(KEY, i), PROBLEM, 63)
        assert lam == jc.select(SMOOTH, x, y, GRID, criterion, estimator=inner).lam
        assert study["1"].errors[i].item() == pytest.approx(study["0"].errors[i, 0, lam == GRID][0])


def test_cross_validation_scores_by_the_estimators_own_loss():
    (x, y), inner = data(50), e.Weighted(ramp, e.Huber(0.2))
    fitted = predicted(partial(huber, 0.2), smooth, x[:40], y[:40], ramp(x[:40].T), LAMS, x[40:])
    losses = 2 * special.huber(0.2, fitted[..., 0] - y[40:]) * ramp(x[40:].T)
    selection = jc.select(SMOOTH, x, y, LAMS, "holdout", estimator=inner)
    assert_close(selection.scores, losses.mean(1), 1e-6)


def test_a_study_of_selected_resumes_saves_and_tunes(tmp_path):
    options = {"estimator": e.Selected(), "solver": Dense()}
    run = partial(jc.sweep, KEY, PROBLEM, [40, 63], GRID, **options)
    run(2, checkpoint=tmp_path / "a.npz")
    study = run(5, checkpoint=tmp_path / "a.npz")
    assert_close(study.errors, run(5).errors, 1e-12)
    assert_close(study.lams, np.median(study.extras["lam"].values, 0), 0)
    edge = jc.sweep(KEY, {"a": PROBLEM, "b": PROBLEM}, [40, 63], 1e9 * GRID, 5, **options)
    assert edge["a"].at_edge.all()
    assert np.isnan(edge.to_xarray().lam).all()
    study.save(tmp_path / "b.npz")
    assert_close(jc.load(tmp_path / "b.npz").extras["lam"].values, study.extras["lam"].values, 0)
    mean = jc.expected_error(KEY, PROBLEM, 63, GRID, 5, **options)
    assert mean == pytest.approx(study.mean[1, 0])
    tuned = jc.tune(KEY, PROBLEM, 63, 5, lam_range=GRID[[0, -1]], **options)
    finer = jc.sweep(KEY, PROBLEM, [63], np.geomspace(1e-8, 1e-1, 30), 5, **options)
    assert (tuned.lam, tuned.error) == pytest.approx((finer.lams.item(), finer.mean.item()))


def lasso_objective(matrix, y, coef, lams, weights=1.0):
    return (weights * (coef @ matrix.T - y) ** 2).mean(1) + lams * np.abs(coef).sum(1)


@pytest.mark.parametrize("kernel", [SMOOTH, k.Laplace(0.3)], ids=["smooth", "rough"])
def test_lasso_is_optimal_and_its_gap_is_true(kernel, tmp_path):
    (x, y), lams = data(120), np.geomspace(1e-5, 1, 6)
    weights, matrix = x[:, 0] + 0.2, np.asarray(jc.gram(kernel, x))
    model = jc.fit(kernel, x, y, lams, weights=weights, estimator=e.Lasso())
    coef = np.asarray(model.coef)
    # The residuals, shrunk until they are feasible, bound the least objective from below.
    residuals = y - coef @ matrix.T
    pulls = 2 * np.abs(weights * residuals @ matrix).max(1) / len(y)
    dual = residuals * np.minimum(1, lams / pulls)[:, None]
    lower = (weights * dual * (2 * y - dual)).mean(1)
    gap = lasso_objective(matrix, y, coef, lams, weights) - lower
    assert gap.max() < 1e-9
    assert np.abs(model.extras["gap"] - gap).max() < 1e-10
    assert model.extras["nonzero"].tolist() == np.count_nonzero(coef, 1).tolist()
    assert 0 == model.extras["nonzero"][-1] < model.extras["nonzero"][2] < 40
    model.save(tmp_path / "sparse.npz")
    assert jc.load(tmp_path / "sparse.npz")[2].extras == model[2].extras


def test_lasso_against_scikit_learn_with_its_slope():
    lars = pytest.importorskip("sklearn.linear_model").LassoLars

    def reference(gram, x, y, weights, lam, centres):
        return x, lars(lam / 2, fit_intercept=False).fit(gram(x, x), y).coef_

    problem, lams = oracles.problem(k.Laplace(0.3)), np.array([1e-3, 1e-2])
    study = jc.sweep(KEY, problem, [40], lams, 1, estimator=e.Lasso(), slopes=True)
    at = partial(by_hand, reference, 0, 40, problem=problem, gram=laplace)
    assert_close(study.errors[0, 0], at(lams), 1e-4)
    assert_close(study.extras["slope"].mean[0], (at(lams + 1e-8) - at(lams - 1e-8)) / 2e-8, 1e-3)
    with pytest.raises(TypeError, match="in lam alone"):
        jax.grad(lambda y: jc.fit(SMOOTH, [0, 1], y, 0.1, estimator=e.Lasso())(0.5).sum())(lams)


def test_a_fit_that_misses_its_tolerance_is_flagged():
    x, y = data(120)
    with pytest.raises(ValueError, match="short of its tolerance"):
        jc.fit(SMOOTH, x, y, 1e-15, estimator=e.Lasso())
    model = jax.jit(partial(jc.fit, estimator=e.Lasso()))(SMOOTH, x, y, np.array([1e-15, 1e-2]))
    assert model.ok.tolist() == [False, True]
    assert np.isnan(model(0.5)).ravel().tolist() == [True, False]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: e.Iterated(0), "order"),
        (lambda: e.Averaged(1.5), "parts"),
        (lambda: e.Huber(-1), "scale"),
        (lambda: e.Selected("aic"), "criterion"),
        (lambda: e.Selected("loo", e.Selected()), "already"),
        (lambda: e.Weighted(2.0), "function"),
        (
            lambda: jc.fit(SMOOTH, [0, 1], [0, 1], 1, estimator=e.Weighted(lambda x: -x[0])),
            "weight",
        ),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def test_a_table_gives_the_lam_and_the_criterion_that_were_used(tmp_path):
    own = e.Selected("loo", e.Iterated(2))
    study = jc.sweep(KEY, PROBLEM, [20], np.geomspace(1e-6, 1e-1, 6), 6, estimator=own)
    assert study.info["estimator"] == "Selected(kfold, Iterated(2))"
    study.to_csv(tmp_path / "study.csv")
    lams = np.loadtxt(tmp_path / "study.csv", delimiter=",", skiprows=1, usecols=4)
    assert len(set(lams)) > 1
    np.testing.assert_array_equal(lams, study.extras["lam"].values.ravel())
