"""Estimators other than the default, through every entry point."""

import ast
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import KEY, SMOOTH, assert_close, data, gaussian, svd_coef

import jaxcoef as jc
from jaxcoef import kernels as k
from jaxcoef.estimators import KernelRidge, Tikhonov
from jaxcoef.sklearn import CoefficientRegressor
from jaxcoef.solvers import Dense, Krylov, LowRank

ROOT = Path(__file__).parents[1]
LAMS = np.array([1e-6, 1e-3, 1e-1])
RIDGE, BUMP = KernelRidge(), k.Gaussian(0.2)
PROBLEM = oracles.problem(BUMP, noise=jc.noise.Gaussian(0.3))


def ridge_coef(matrix, y, lams, weights=None):
    w = np.diag(np.ones(len(y)) if weights is None else weights)
    eye = len(y) * np.eye(len(y))
    return np.array([np.linalg.solve(w @ matrix + lam * eye, w @ y) for lam in lams])


def smoother(x, y, lams, xp=jnp):
    """Nadaraya-Watson, with `lam` for the square of its width."""

    def predict(points):
        squares = ((points[:, None] - x[None]) ** 2).sum(-1)
        weights = xp.exp(-(squares - squares.min(1, keepdims=True))[None] / lams[:, None, None])
        return (weights * y[None, None]).sum(-1) / weights.sum(-1)

    return predict


def by_hand(name, replicate, size, lams, problem=PROBLEM):
    x, y = map(np.asarray, jc.sample(jax.random.fold_in(KEY, replicate), problem, size))
    nodes, weights = oracles.gauss_rule()
    if name == "smoother":
        fitted = smoother(x, y, lams, np)(nodes[:, None])
    else:
        coef = (ridge_coef if name == "ridge" else svd_coef)(gaussian(x, x, 0.2), y, lams)
        fitted = coef @ gaussian(x, nodes, 0.2)
    return np.sqrt((fitted - np.sin(6 * nodes)) ** 2 @ weights)


@pytest.mark.parametrize("solver", [Dense(), Krylov(), Krylov(store=False), LowRank()], ids=repr)
def test_kernel_ridge_with_weights_outputs_and_derivatives(solver):
    (x, y), new = data(60), np.linspace(-0.1, 1.1, 9)
    y, weights = np.c_[y, np.cos(y)], x[:, 0] + 0.2
    if isinstance(solver, LowRank):
        solver = solver.prepare(k.Shifted(BUMP, 0.02), x, LAMS)

    def ours(step):
        kernel = k.Shifted(k.Gaussian(0.2 * jnp.exp(step[0])), 0.02)
        options = {"weights": weights, "size": 50, "solver": solver, "estimator": RIDGE}
        values = jc.fit(kernel, x, y, LAMS[1:] * jnp.exp(step[1]), **options)(new)
        return values.sum(), values

    def right(step):
        width, lams = 0.2 * np.exp(step[0]), LAMS[1:] * np.exp(step[1])
        coef = ridge_coef(gaussian(x[:50], x[:50], width, 0.02), y[:50], lams, weights[:50])
        return gaussian(new, x[:50], width, 0.02) @ coef

    gradient, values = jax.jit(jax.grad(ours, has_aux=True))(np.zeros(2))
    assert_close(values, right(np.zeros(2)), 1e-8)
    assert_close(gradient, [(right(s) - right(-s)).sum() / 2e-5 for s in 1e-5 * np.eye(2)], 1e-6)


@pytest.mark.optimized
def test_kernel_ridge_on_random_kernels_is_right_or_flagged():
    """Runs of up to 300 steps, on indefinite and asymmetric matrices."""
    lams, served = np.geomspace(1e-9, 1, 10), 0

    @jax.jit
    def fitted(kernel, x, y):
        return jc.fit(kernel, x, y, lams, estimator=RIDGE)(x)

    for seed in range(12):
        rng, (x, y) = np.random.default_rng(seed), data(300, 2, seed)
        a, b = np.exp(rng.uniform(-4, 0, 2))
        kernel = k.Shifted(k.Gaussian(a), 0.05 * (seed % 2)) + rng.uniform(-1, 1) * k.Laplace(b)
        matrix, found = np.asarray(jc.gram(kernel, x)), np.asarray(fitted(kernel, x, y))
        for ours, right in zip(found, ridge_coef(matrix, y, lams) @ matrix.T, strict=True):
            served += np.isfinite(ours).all()
            assert not np.abs(ours - right).max() > 1e-6 * np.abs([y, right]).max()
    assert served > 100


def test_kernel_ridge_flags_a_pole():
    with pytest.raises(ValueError, match="pole"):
        jc.fit(k.Constant(-1.0), [0, 1], [1, 2], 1 + 1e-13, estimator=RIDGE)


@pytest.mark.optimized
def test_kernel_ridge_has_no_limit_on_its_rows():
    (x, y), lam = data(9000, 4), 1e-3
    model = jc.fit(k.Laplace(1.0), x, y, lam, estimator=RIDGE)
    np.testing.assert_allclose(model(x) + lam * 9000 * model.coef, y, atol=1e-7)


def test_a_function_in_fit():
    (x, y), new = data(40), np.linspace(0, 1, 5)[:, None]
    model = jc.fit(BUMP, x.tolist(), y[:, None], LAMS[None], size=30, estimator=smoother)
    right = smoother(x[:30], y[:30], LAMS, np)(new)
    assert isinstance(model, jc.Predictor)
    assert_close(model(new), right[None, ..., None], 1e-12)
    assert_close(jax.jit(model[0, 1])(new), right[1, :, None], 1e-12)

    stack = jax.vmap(lambda y: jc.fit(BUMP, x, y, LAMS, estimator=smoother))(np.stack([y, 2 * y]))
    assert_close(stack(new)[1], 2 * smoother(x, y, LAMS, np)(new), 1e-12)


def test_a_function_is_never_stale_and_new_numbers_compile_nothing(compilations):
    (x, y), level = data(10), [1.0]

    def constant(x, y, lams):
        return lambda points: level[0] * jnp.ones((len(lams), len(points)))

    assert jc.fit(BUMP, x, y, 1.0, estimator=constant)(0.5) == 1
    level[0], before = 2.0, len(compilations)
    assert jc.fit(BUMP, x, y, 1.0, estimator=constant)(0.5) == 2
    assert len(compilations) == before


def test_estimators_share_each_sample_and_resume(tmp_path):
    estimators = {"paper": Tikhonov(), "ridge": RIDGE, "smoother": smoother}
    lams, path = LAMS[1:], tmp_path / "study.npz"

    def run(replicates, estimators):
        return jc.sweep(
            KEY, PROBLEM, [300], lams, replicates, estimator=estimators, checkpoint=path
        )

    run(2, estimators)
    study = run(3, estimators)
    assert [arm.solvers for arm in study.values()] == [("LowRank",), ("LowRank",), ("none",)]
    for name, arm in study.items():
        assert_close(arm.errors[:, 0], [by_hand(name, i, 300, lams) for i in range(3)], 1e-6)
    paired = study.difference("ridge", "paper")
    np.testing.assert_array_equal(paired.values, study["ridge"].errors - study["paper"].errors)
    assert study.to_xarray().errors.sel(estimator="ridge").shape == (3, 1, 2)
    with pytest.raises(ValueError, match="the code of estimator"):
        run(4, estimators | {"smoother": lambda x, y, lams: smoother(x, y, lams**2)})


def test_a_dict_of_estimators_draws_each_row_once():
    drawn = []

    def sampler(key, x):
        jax.debug.callback(lambda: drawn.append(1), ordered=False)
        return 0 * x[0]

    class Counted(jc.noise.Sampler):
        tail_index = np.inf

    problem = oracles.problem(BUMP, noise=Counted(sampler))
    for estimator in RIDGE, {"paper": None, "ridge": RIDGE}:
        jc.sweep(KEY, problem, [400], 1e-3, 1, estimator=estimator)
    assert len(drawn) == 2


@pytest.mark.parametrize(("name", "estimator"), [("ridge", RIDGE), ("smoother", smoother)])
def test_expected_error_its_slope_and_tune(name, estimator):
    def right(lams):
        return np.mean([by_hand(name, i, 40, np.asarray(lams)) for i in range(2)], 0)

    value, slope = jax.value_and_grad(jc.expected_error, 3)(
        KEY, PROBLEM, 40, 1e-2, 2, estimator=estimator
    )
    low, middle, high = right([1e-2 - 1e-7, 1e-2, 1e-2 + 1e-7])
    assert (value, slope) == pytest.approx((middle, (high - low) / 2e-7), 1e-5)
    tuned = jc.tune(KEY, PROBLEM, 40, 2, lam_range=(1e-4, 1), estimator=estimator)
    left, least, other = right(tuned.lam * np.array([0.99, 1, 1.01]))
    assert tuned.error == pytest.approx(least, 1e-5)
    assert least < min(left, other)


def test_an_estimator_may_let_one_lam_act_on_another():
    def error(lams):
        def coupled(x, y, lams):
            return smoother(x, y, jnp.cumsum(lams))

        return jc.expected_error(KEY, PROBLEM, 20, lams, 2, estimator=coupled)[1]

    first, second = jax.grad(error)(np.array([0.01, 0.02]))
    assert first == pytest.approx(second)
    assert abs(first) > 0.1


class Centred(jc.estimators.Tikhonov):
    reads_rows = True

    def fit(self, sample, lams):
        predict, mean = super().fit(sample, lams), sample.rows()[1].mean()
        return lambda points: 0 * predict(points) + mean


def test_a_subclass_sees_exactly_its_rows_and_cannot_hide_a_failure():
    problem = jc.Problem(BUMP, lambda x: 5.0)
    assert jc.sweep(KEY, problem, [20, 300], 0.1, 1, estimator=Centred()).mean.max() < 1e-12
    assert jc.select(BUMP, *data(20), 0.1, estimator=Centred()).criterion == "kfold"
    with pytest.raises(ValueError, match="too small"):
        jc.fit(BUMP, *data(20), 1e-30, estimator=Centred())


def test_tune_refuses_a_kernel_that_the_estimator_ignores():
    with pytest.raises(ValueError, match="does not use"):
        jc.tune(KEY, PROBLEM, 30, 2, estimator=KernelRidge(SMOOTH), parameters=jax.tree.leaves)


def test_a_slope_across_an_estimators_jump_is_refused():
    def window(x, y, lams):
        def predict(points):
            near = jnp.abs(points - x.T)[None] < lams[:, None, None]
            return (near * y[None, None]).sum(-1) / (1 + near.sum(-1))

        return predict

    with pytest.raises(TypeError, match="cross a jump"):
        jax.grad(jc.expected_error, 3)(KEY, PROBLEM, 20, 0.1, 1, estimator=window)
    with pytest.raises(TypeError, match="cross a jump"):
        jc.sweep(KEY, PROBLEM, [20], 0.1, 1, estimator=window, slopes=True)


@pytest.mark.parametrize("estimator", [RIDGE, smoother], ids=["ridge", "smoother"])
def test_select(estimator):
    x, y = data(50)
    chosen = jc.select(BUMP, x, y, LAMS, "holdout", estimator=estimator)
    fitted = smoother(x[:40], y[:40], LAMS, np)(x[40:])
    if estimator is RIDGE:
        fitted = ridge_coef(gaussian(x[:40], x[:40], 0.2), y[:40], LAMS) @ gaussian(
            x[:40], x[40:], 0.2
        )
    assert_close(chosen.scores, ((fitted - y[40:]) ** 2).mean(1), 1e-7)
    assert chosen.model(x).shape == (50,)


@pytest.mark.parametrize(
    ("estimator", "options", "words"),
    [
        (KernelRidge, {}, "must be an instance"),
        ("ridge", {}, "must be an instance"),
        (lambda x, y, lams: y, {}, "must return a function"),
        (lambda x, y, lams: lambda points: points[:, 0], {}, r"\(len\(lams\), len\(points\)\)"),
        (lambda x, y, lams: np.polyfit(x, y, 1), {}, "traceable by JAX"),
        (smoother, {"weights": np.ones(10)}, "takes no weights"),
    ],
)
def test_a_bad_estimator_is_named(estimator, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jc.fit(BUMP, *data(10), LAMS, estimator=estimator, **options)


@pytest.mark.usefixtures("cpu")
@pytest.mark.filterwarnings("ignore:the error is least at")
@pytest.mark.optimized
def test_the_entry_points_serve_and_refuse_alike(monkeypatch):
    """A smooth kernel on a line is served at a size that Krylov would take hours over. In four
    dimensions it is refused by all."""
    size, lam = 400_000, 1e-9
    monkeypatch.setattr("jaxcoef._estimator.search.MOST_CENTRES", 256)

    def calls(dim):
        problem = oracles.problem(SMOOTH, jc.marginals.Uniform(dim=dim))
        x, y = map(np.asarray, jc.sample(jax.random.fold_in(KEY, 0), problem, size))
        regressor = CoefficientRegressor(SMOOTH, lam=lam, exact=True, fit_intercept=False)

        def by_regressor():
            nodes, weights = oracles.gauss_rule(8, 12)
            fitted = regressor.fit(x, y).predict(nodes[:, None])
            return np.sqrt((fitted - np.sin(6 * nodes)) ** 2 @ weights)

        return [
            lambda: jc.l2_error(problem, jc.fit(SMOOTH, x, y, lam)),
            by_regressor,
            lambda: jc.l2_error(problem, jc.select(SMOOTH, x, y, lam, "holdout").model),
            lambda: jc.expected_error(KEY, problem, size, lam, 1),
            lambda: jc.sweep(KEY, problem, [size], lam, 1).mean.item(),
        ], lambda: jc.tune(KEY, problem, size, 2, lam_range=(lam, 1e-2))

    errors, tune = calls(1)
    first, *others = (float(call()) for call in errors)
    assert others == pytest.approx([first] * 4, 1e-5)
    assert tune().error < 2 * first
    errors, tune = calls(4)
    for call in *errors, tune:
        with pytest.raises(ValueError, match="Krylov at size 400000 would take"):
            call()


def test_only_the_automatic_solver_tests_a_solvers_class():
    names = r"Solver|Dense|Krylov\w*|LowRank|Streamed|Expanding|On(Own|Exp|Proj)\w+"
    tests = re.compile(rf"isinstance\([^)]*\b({names})\b")
    found = {p.name for p in (ROOT / "jaxcoef").rglob("*.py") if tests.search(p.read_text())}
    assert found == {"auto.py"}


def test_each_example_of_a_subclass_is_short():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.S)
    classes = [n for n in ast.parse("\n".join(blocks)).body if isinstance(n, ast.ClassDef)]
    bases = {node.bases[0].attr for node in classes}
    assert bases == {"Kernel", "Marginal", "Noise", "Estimator", "Measure", "Solver"}
    assert max(node.end_lineno - node.lineno for node in classes) < 30
