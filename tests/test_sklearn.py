import pickle
import warnings

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.datasets
from oracles import DATA, assert_close, data, gaussian, svd_coef
from sklearn.exceptions import InconsistentVersionWarning
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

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
    monkeypatch.setattr(search, "LARGEST_SEARCH", largest)
    x, y = X[np.arange(90) % 60], np.append(Y, -Y[:30])
    model = CoefficientRegressor(width=0.7, lam=1e-4).fit(x, y)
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
