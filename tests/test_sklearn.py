import pickle
import warnings
from functools import partial

import differential_estimators as references
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.datasets
from oracles import DATA, assert_close, data, gaussian, svd_coef
from scipy import sparse, special
from sklearn.datasets import make_friedman1
from sklearn.exceptions import InconsistentVersionWarning
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from jaxcoef import kernels as k
from jaxcoef._estimator import search
from jaxcoef.sklearn import CoefficientRegressor

X, Y = data(60, 2)


@parametrize_with_checks([CoefficientRegressor()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_precomputed_asymmetric_matrix_is_the_bare_estimator():
    matrix = gaussian(X, X, 0.3, 0.1) - 0.5
    model = CoefficientRegressor("precomputed", lam=1e-4, fit_intercept=False).fit(
        matrix[:40, :40], Y[:40]
    )
    assert_close(
        model.predict(matrix[40:, :40]),
        matrix[40:, :40] @ svd_coef(matrix[:40, :40], Y[:40], 1e-4),
        1e-9,
    )
    grid = GridSearchCV(CoefficientRegressor("precomputed"), {"lam": [1e-5, 1e3]}, cv=3).fit(
        matrix, Y
    )
    assert grid.best_params_ == {"lam": 1e-5}


@pytest.mark.parametrize("largest", [3000, 30], ids=["dense", "krylov"])
def test_repeated_points_are_the_bare_estimator(largest, monkeypatch):
    monkeypatch.setattr(search, "LARGEST_EXACT", largest)
    x, y = X[np.arange(90) % 60], np.append(Y, -Y[:30])
    model = CoefficientRegressor(width=0.7, lam=1e-4, exact=True).fit(x, y)
    z = (x - x.mean(0)) / x.std(0)
    matrix = gaussian(z, z, 0.7)
    assert_close(model.predict(x), y.mean() + matrix @ svd_coef(matrix, y - y.mean(), 1e-4), 1e-7)


def test_pipeline_frames_outputs_and_pickle():
    frame, y = pd.DataFrame(X * [1e-6, 1e6] + [0, 1e9], columns=["a", "b"]), np.c_[Y, 100 * X[:, 1]]
    plain = CoefficientRegressor().fit(frame, y)
    piped = make_pipeline(StandardScaler(), CoefficientRegressor()).fit(frame, y)
    assert plain.score(frame, y) > 0.85
    assert_close(pickle.loads(pickle.dumps(piped)).predict(frame), plain.predict(frame), 1e-6)


@pytest.mark.parametrize("name", ["engel", "co2"])
def test_raw_real_data(name):
    frame = getattr(statsmodels.datasets, name).load_pandas().data.dropna()
    if name == "co2":
        x, y = frame.index.to_numpy("datetime64[s]").astype(float)[:500, None], frame.co2[:500]
    else:
        x, y = frame[["income"]].to_numpy(), frame.foodexp
    grid = {"gamma": np.geomspace(0.01, 1000, 6) / x.var(), "alpha": [1e-4, 1e-2, 1]}
    scores = []
    for seed in range(3):
        x_fit, x_new, y_fit, y_new = train_test_split(x - x.mean(), y - y.mean(), random_state=seed)
        ours = CoefficientRegressor().fit(x_fit + x.mean(), y_fit + y.mean())
        theirs = GridSearchCV(KernelRidge(kernel="rbf"), grid, cv=3).fit(x_fit, y_fit)
        scores.append([ours.score(x_new + x.mean(), y_new + y.mean()), theirs.score(x_new, y_new)])
    ours, theirs = np.median(scores, 0)
    assert ours > max(theirs - 0.02, 0.5)


WIDTH = 0.3


def reads_a_global(x, u):
    return jnp.exp(-0.5 * jnp.sum((x - u) ** 2) / WIDTH**2)


def test_a_fit_keeps_the_values_that_its_kernel_read(monkeypatch):
    regressor = CoefficientRegressor(reads_a_global, lam=1e-4, fit_intercept=False).fit(X, Y)
    expected = gaussian(X, X, 0.3) @ svd_coef(gaussian(X, X, 0.3), Y, 1e-4)
    monkeypatch.setitem(globals(), "WIDTH", 0.03)
    for copy in regressor, pickle.loads(pickle.dumps(regressor)):
        assert_close(copy.predict(X), expected, 1e-8)


@pytest.mark.parametrize("name", ["rbf", "kernel", "precomputed"])
def test_pickles_of_release_0_2_predict_the_same(name):
    with warnings.catch_warnings(action="ignore", category=InconsistentVersionWarning):
        regressors = pickle.loads((DATA / "regressors-0.2.0.pickle").read_bytes())
    regressor, x_new, expected = regressors[name]
    assert_close(regressor.predict(x_new), expected, 1e-9)


def surface(x):
    return np.sin(6 * x[:, 0]) * np.cos(3 * x[:, 1])


POINTS, NEW = data(190, 2)[0], data(640, 2, 1)[0]
VALUES = surface(POINTS) + 0.05 * np.random.default_rng(2).standard_normal(190)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_column_that_is_constant_to_rounding_changes_nothing(dtype):
    def with_total(x):
        shares = np.random.default_rng(0).dirichlet(np.ones(5), len(x)).astype(dtype)
        assert np.ptp(shares.sum(1)) > 0
        return np.c_[x, shares.sum(1)]

    plain = CoefficientRegressor().fit(POINTS, VALUES).predict(NEW)
    assert_close(
        CoefficientRegressor().fit(with_total(POINTS), VALUES).predict(with_total(NEW)), plain, 1e-3
    )


def test_near_copies_are_like_exact_ones():
    exact = CoefficientRegressor().fit(np.r_[X, X], np.r_[Y, Y])
    for copies in X.astype(np.float32), X + 1e-6 * np.sin(1e3 * X):
        near = CoefficientRegressor().fit(np.r_[X, copies], np.r_[Y, Y.astype(np.float32)])
        assert_close(near.predict(NEW), exact.predict(NEW), 1e-3)


def test_wild_cells_and_skewed_features():
    wild = POINTS.copy()
    wild[::15, 0], wild[5, 1] = 999, -1e200
    assert CoefficientRegressor().fit(wild, VALUES).score(NEW, surface(NEW)) > 0.98
    skewed, new = (np.exp(2 * special.ndtri(x)) * [1, -1] for x in (POINTS, NEW))
    assert CoefficientRegressor().fit(skewed, VALUES).score(new, surface(NEW)) > 0.98


def test_rows_that_agree_by_chance_are_evidence():
    rng = np.random.default_rng(0)
    level = rng.integers(3, size=900)
    chances = np.array([0.1, 0.5, 0.9])
    model = CoefficientRegressor().fit(level[:, None], rng.random(900) < chances[level])
    assert_close(model.predict([[0], [1], [2]]), chances, 0.1)
    assert np.isfinite(model.predict_interval([[1]])).all()
    assert_close(
        CoefficientRegressor().fit(np.eye(3)[level], chances[level]).predict(np.eye(3)),
        chances,
        1e-3,
    )


def test_no_one_row_decides():
    weights = np.append(1000, np.ones(189))
    model = CoefficientRegressor().fit(POINTS, VALUES, weights)
    assert model.score(NEW, surface(NEW)) > 0.98
    assert np.isfinite(model.predict_interval(NEW)).all()


def test_rows_of_a_compact_kernel_are_not_taken_for_copies():
    x = np.linspace(0, 1, 190)
    matrix, y = np.maximum(1 - np.abs(x[:, None] - x) / 0.008, 0), np.sin(30 * x) > 0
    assert CoefficientRegressor("precomputed").fit(matrix, y).n_centres_ == 190


def test_huber_keeps_large_values_that_the_features_predict():
    flag = np.arange(190) % 13 == 0
    x, y = np.c_[POINTS[:, 0], flag], POINTS[:, 0] + 20 * flag + VALUES - surface(POINTS)
    assert_close(CoefficientRegressor(loss="huber").fit(x, y).predict([[0.5, 1]]), [20.5], 0.02)


def test_each_target_is_fitted_as_if_alone():
    y = np.c_[1e-30 * np.sin(25 * POINTS[:, 0]), 1e30 * VALUES]
    both = CoefficientRegressor().fit(POINTS, y)
    assert (both.lam_.shape, both.width_.shape, both.dual_coef_.shape) == ((2,), (2, 2), (190, 2))
    for column, predicted in zip(y.T, both.predict(NEW).T, strict=True):
        assert_close(predicted, CoefficientRegressor().fit(POINTS, column).predict(NEW), 1e-12)


def test_predictions_stay_tame_away_from_the_data():
    frame = statsmodels.datasets.engel.load_pandas().data
    for seed in range(20):
        x, x_new, y, y_new = train_test_split(frame[["income"]], frame.foodexp, random_state=seed)
        model = CoefficientRegressor().fit(x, y)
        assert model.score(x_new, y_new) > 0.5
        assert 0 < model.predict(100 * x_new).min() < 1.3 * y.max()


def test_widths_are_learned_where_they_help():
    x, y = make_friedman1(1320, 25, noise=1, random_state=7)
    model = CoefficientRegressor().fit(x[:320], y[:320])
    assert model.score(x[320:], y[320:]) > 0.93
    assert set(np.argsort(model.width_)[:5]) >= {0, 1, 2}
    mirrored = CoefficientRegressor().fit(np.r_[X, X[:, ::-1]], np.r_[Y, Y])
    assert np.ndim(mirrored.width_) == 0


def test_a_width_for_each_feature_and_true_residuals():
    model = CoefficientRegressor(width=[0.5, 2], lam=1e-4, fit_intercept=False).fit(X, Y)
    z = (X - X.mean(0)) / X.std(0) / [0.5, 2]
    matrix, misses = gaussian(z, z, 1), []
    for rest in ~np.eye(60, dtype=bool):
        coef = svd_coef(matrix[rest][:, rest], Y[rest], 1e-4 * (60 / 59) ** 2)
        misses.extend(Y[~rest] - matrix[~rest][:, rest] @ coef)
    assert_close(model.loo_residuals_, misses, 1e-8)
    assert model.loo_score_ == pytest.approx(1 - np.mean(np.square(misses)) / Y.var())


@pytest.mark.parametrize("loss", ["squared", "huber"])
def test_a_large_table_takes_centres(loss, monkeypatch, capsys):
    for name, value in {"SCANNED": 64, "LARGEST_EXACT": 100, "FEWEST_CENTRES": 16}.items():
        monkeypatch.setattr(search, name, value)
    x = data(2500, 2, 3)[0]
    y = surface(x) + 0.05 * np.random.default_rng(4).standard_t(3, 2500)
    model = CoefficientRegressor(loss=loss, verbose=True).fit(x, y)
    assert 16 < model.n_centres_ == len(model.centres_) < 600
    assert model.score(NEW, surface(NEW)) > 0.998
    assert model.loo_residuals_.std() == pytest.approx((y - surface(x)).std(), 0.05)
    assert "2500 points, 32 centres" in capsys.readouterr().out.replace("2499", "2500")


def test_huber_is_its_own_optimum_and_ignores_outliers():
    y = VALUES + 30 * (np.arange(190) % 19 == 0)
    assert CoefficientRegressor(loss="huber").fit(POINTS, y).score(NEW, surface(NEW)) > 0.99
    model = CoefficientRegressor(k.Gaussian(0.3), lam=1e-5, loss="huber", fit_intercept=False)
    huber = partial(references.huber, model.fit(POINTS, y).huber_scale_)
    right = references.predicted(
        huber, partial(gaussian, width=0.3), POINTS, y, 1 + 0 * y, [1e-5], NEW
    )
    assert_close(model.predict(NEW), right.ravel(), 1e-4)


def test_intervals_cover_and_follow_skewed_noise():
    rng, covered = np.random.default_rng(0), []
    for _ in range(12):
        x = rng.random((1190, 1))
        y = np.sin(6 * x[:, 0]) + 0.2 * rng.exponential(size=1190)
        model = CoefficientRegressor().fit(x[:190], y[:190])
        low, high = model.predict_interval(x[190:])
        covered.append(np.mean((low < y[190:]) & (y[190:] < high)))
        assert ((low + high) / 2 > model.predict(x[190:])).all()
    assert 0.88 < np.mean(covered) < 0.94
    assert np.isinf(model.predict_interval(x[:1], 0.999)).all()


def test_the_fit_owns_its_kernel_and_forgets_the_last():
    width = np.array([0.3, 0.4])
    model = CoefficientRegressor(k.Gaussian(width)).fit(X, Y)
    before = model.predict(NEW)
    width *= 5
    for kernel in k.Laplace(3.0), "precomputed":
        for copy in model, pickle.loads(pickle.dumps(model.set_params(kernel=kernel))):
            assert_close(copy.predict(NEW), before, 1e-12)
    assert hasattr(model.set_params(kernel="rbf").fit(X, Y), "width_")
    assert not hasattr(model.set_params(kernel=k.Gaussian(0.3)).fit(X, Y), "width_")


def test_nested_parameters_and_sparse_input():
    model = CoefficientRegressor(k.Gaussian(1.0) + 0.1, lam=1e-4)
    grid = GridSearchCV(model, {"kernel__first__width": [0.3, 30.0]}, cv=2)
    best = grid.fit(sparse.csr_matrix(X), Y).best_estimator_
    assert best.get_params()["kernel__first__width"] == 0.3
    dense = CoefficientRegressor(k.Gaussian(0.3) + 0.1, lam=1e-4).fit(X, Y)
    assert_close(best.predict(sparse.csc_array(NEW)), dense.predict(NEW), 1e-12)
    for name, value in {"kernel__depth": 1, "kernel__first__width": -1}.items():
        with pytest.raises(ValueError, match=name[-5:]):
            model.set_params(**{name: value})


def test_text_and_numpy_kernels_are_pointed_to_precomputed():
    with pytest.raises(ValueError, match="kernel='precomputed'"):
        CoefficientRegressor().fit([["cat"], ["dog"]], [0, 1])
    with pytest.raises(TypeError, match="kernel='precomputed'"):
        CoefficientRegressor(lambda x, u: np.exp(-np.abs(x - u).sum())).fit(X, Y)
