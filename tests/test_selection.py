import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import KEY, SMOOTH, assert_close, data, smooth, svd_coef
from scipy.optimize import minimize_scalar

import jaxcoef as jc
from jaxcoef import kernels as k
from jaxcoef._fitting.folds import Folds

X, Y = data(61)
LAMS = np.geomspace(1e-8, 1, 9)


def held_out_error(splits):
    total = 0
    for held in splits:
        x, y = np.delete(X, held, 0), np.delete(Y, held)
        total += np.square(svd_coef(smooth(x, x), y, LAMS) @ smooth(X[held], x).T - Y[held]).sum(1)
    return total / sum(map(len, splits))


def test_holdout_scores_the_latest_rows():
    selection = jc.select(SMOOTH, X, Y, LAMS, "holdout", holdout=0.25)
    expected = held_out_error([np.arange(46, 61)])
    assert_close(selection.scores, expected, 1e-7)
    assert selection.lam == LAMS[expected.argmin()]


def test_rows_of_no_weight_do_not_mislead_gcv():
    weights = np.arange(61) < 30
    matrix = smooth(X[:30], X)
    expected = []
    for lam in LAMS:
        hat = matrix @ np.linalg.solve(matrix.T @ matrix + lam * 61**2 * np.eye(61), matrix.T)
        expected.append(np.square(Y[:30] - hat @ Y[:30]).sum() / 61 / (1 - hat.trace() / 30) ** 2)
    assert_close(jc.gcv_error(SMOOTH, X, Y, LAMS, weights=weights), expected, 1e-7)
    with pytest.raises(ValueError, match="every held-out row"):
        jc.select(SMOOTH, X, Y, LAMS, "holdout", weights=weights)


def test_a_large_sample_reaches_as_small_a_lam_as_a_small_one(monkeypatch):
    x = data(300)[0]
    small = jc.select(k.Gaussian(0.4), x, np.sin(12 * x), criterion="holdout")
    monkeypatch.setattr("jaxcoef._solvers.auto.LARGEST_FACTORIZED", 100)
    large = jc.select(k.Gaussian(0.4), x, np.sin(12 * x), criterion="holdout")
    assert large.lam == small.lam < 1e-11


def test_tune_refuses_an_infinite_expected_error():
    with pytest.raises(ValueError, match="no mean"):
        jc.tune(KEY, oracles.problem(noise=jc.noise.StudentT(1.0)), 50, 4)


def test_folds_of_unequal_size():
    def rows(part):
        return np.asarray(part.places(np.arange(int(part.size))))

    splits = [(rows(Folds(4).kept(i, 61)), rows(Folds(4).held(i, 61))) for i in range(4)]
    assert sorted(np.hstack([held for _, held in splits])) == list(range(61))
    total = 0
    for kept, held in splits:
        assert len(set(kept) - set(held)) == 45
        coef = svd_coef(smooth(X[kept], X[kept]), Y[kept], LAMS)
        total += np.square(coef @ smooth(X[held], X[kept]).T - Y[held]).sum(1)
    assert_close(jc.select(SMOOTH, X, Y, LAMS, "kfold", folds=4).scores, total / 61, 1e-7)


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("criterion", ["loo", "gcv"])
def test_default_grid_follows_the_kernels_scale_in_float64(criterion):
    plain, scaled = (jc.select(c * SMOOTH, X, Y, criterion=criterion) for c in (1, 1e4))
    assert scaled.lam == pytest.approx(1e8 * plain.lam)
    assert not plain.at_edge
    predicted = plain.model(X)
    assert isinstance(predicted, np.ndarray)
    assert_close(predicted, smooth(X, X) @ svd_coef(smooth(X, X), Y, plain.lam), 1e-9)


def left_out_by_features(features, y, lams):
    """For the kernel `features @ features.T`, each fit by itself, without its row and centre."""
    gram, cross = features.T @ features, features.T @ y
    grams = gram - features[:, :, None] * features[:, None]
    crosses, scores = (cross - features * y[:, None])[..., None], []
    for lam in lams:
        t = np.linalg.solve(grams @ grams + lam * len(y) ** 2 * np.eye(len(gram)), crosses)
        scores.append(np.mean((np.einsum("ta,tab,tb->t", features, grams, t[..., 0]) - y) ** 2))
    return np.array(scores)


def test_leave_one_out_is_exact_on_a_long_sample():
    (x, y), lams = data(30_000), np.array([1e-6, 1e-4, 1e-2])
    selection = jc.select(k.FiniteRank(lambda x: jnp.cos(jnp.arange(5) * 3 * x)), x, y, lams)
    assert selection.criterion == "loo"
    assert_close(
        selection.scores, left_out_by_features(np.cos(np.arange(5) * 3 * x), y, lams), 1e-9
    )
    selection = jc.select(k.Gaussian(0.1), x, y)
    assert selection.criterion == "loo"
    assert np.std(selection.model(x) - np.sin(6 * x[:, 0])) < 0.01


@pytest.mark.parametrize("criterion", ["loo", "gcv"])
def test_a_smooth_kernel_gets_the_scores_of_the_whole_matrix(criterion, monkeypatch):
    """By a skeleton, and then by moments. The weights include zeros."""
    (x, y), weights, lams = data(512), np.arange(512) % 3, np.array([1e-8, 1e-5, 1e-2])
    select = functools.partial(jc.select, k.Shifted(k.Gaussian(0.3), 0.1), x, y, lams, criterion)
    matrix, root = oracles.gaussian(x, x, 0.3, 0.1), np.sqrt(weights)
    u, s, vt = np.linalg.svd(root[:, None] * matrix)
    expected = []
    for ridge in lams * 512**2:
        if criterion == "gcv":
            hat = (u * (s**2 / (s**2 + ridge))) @ u.T
            squares = np.mean((hat @ (root * y) - root * y) ** 2)
            expected.append(squares / (1 - np.average(np.diag(hat), weights=weights)) ** 2)
            continue
        # Each fit by itself, in the 32 directions that the matrix has.
        left, right, misses = matrix @ vt[:32].T, vt[:32].T, np.zeros(512)
        for i in np.flatnonzero(weights):
            others = np.arange(512) != i
            design = left @ np.linalg.qr(right[others], "r").T
            rows = np.vstack([(root[:, None] * design)[others], ridge**0.5 * np.eye(32)])
            coef = np.linalg.lstsq(rows, np.append((root * y)[others], np.zeros(32)))[0]
            misses[i] = design[i] @ coef - y[i]
        expected.append(np.mean(weights * misses**2))
    assert_close(select(weights=weights).scores, np.array(expected), 1e-7)
    monkeypatch.setattr("jaxcoef._solvers.auto.LARGEST_FACTORIZED", 64)
    streamed = select(weights=weights)
    assert streamed.criterion == criterion
    assert_close(streamed.scores, np.array(expected), 1e-7)


def test_a_long_sample_with_no_exact_moments_is_scored_by_folds(monkeypatch):
    monkeypatch.setattr("jaxcoef._solvers.auto.LARGEST_FACTORIZED", 32)
    assert jc.select(k.Laplace(0.3), X, Y, LAMS).criterion == "kfold"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lams": [0, 1]}, "lams"),
        ({"criterion": "aic"}, "criterion"),
        ({"criterion": "kfold", "folds": 99}, "folds"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        jc.select(SMOOTH, X, Y, **options)


@pytest.mark.usefixtures("float32")
def test_tune_finds_the_minimum_and_its_uncertainty():
    problem = oracles.problem(k.Gaussian(0.1), None)
    tuned = jc.tune(KEY, problem, 50, 12)
    nodes, weights = oracles.gauss_rule(20)
    with jax.enable_x64(True):
        samples = [jc.sample(jax.random.fold_in(KEY, i), problem, 50) for i in range(12)]
        samples = jax.device_get(samples)

    def errors(log_lam):
        fits = [
            oracles.gaussian(nodes, x, 0.1)
            @ svd_coef(oracles.gaussian(x, x, 0.1), y, np.exp(log_lam))
            for x, y in samples
        ]
        return np.sqrt(np.square(fits - np.sin(6 * nodes)) @ weights)

    best = minimize_scalar(lambda z: errors(z).mean(), bounds=(-15, 0), options={"xatol": 1e-7})
    assert tuned.lam == pytest.approx(np.exp(best.x), 1e-4)
    assert tuned.error == pytest.approx(best.fun, 1e-7)
    assert tuned.stderr == pytest.approx(errors(best.x).std(ddof=1) / 12**0.5, 1e-3)
    left_out = [
        minimize_scalar(lambda z, i=i: np.delete(errors(z), i).mean(), bounds=(-15, 0)).x
        for i in range(12)
    ]
    assert tuned.lam_stderr == pytest.approx(tuned.lam * np.std(left_out) * 11**0.5, 0.4)
    assert not tuned.at_edge
    assert tuned.history.error[0] >= tuned.history.error[-1] == tuned.error


def test_tune_reports_an_edge():
    with pytest.warns(RuntimeWarning, match="end of lam_range"):
        tuned = jc.tune(
            KEY, oracles.problem(k.Gaussian(0.1), None, None), 50, 2, lam_range=(1e-3, 1)
        )
    assert tuned.at_edge
    assert tuned.lam == pytest.approx(1e-3)


def test_tune_widens_a_kernel_that_is_too_narrow():
    problem = oracles.problem(k.Gaussian(0.03), None)
    tuned = jc.tune(KEY, problem, 50, 12, parameters=lambda kernel: kernel.width, steps=30)
    assert tuned.problem.kernel.width > 0.1
    assert tuned.error < 0.6 * tuned.history.error[0]
    assert tuned.error == pytest.approx(
        float(jc.expected_error(KEY, tuned.problem, 50, tuned.lam, 12)), 1e-6
    )
    assert jnp.isfinite(tuned.lam_stderr)
