import copy
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import REFERENCE, SMOOTH, assert_close, data, formula, gaussian, smooth, svd_coef
from scipy.spatial.distance import cdist

import jaxcoef as jc
from jaxcoef import kernels as k
from jaxcoef._solvers import krylov_systems as krylov
from jaxcoef._solvers import skeleton
from jaxcoef.solvers import Dense, Krylov, LowRank

EXACT = pytest.mark.parametrize(
    "solver", [None, Dense(), Krylov(store=False)], ids=["default", "dense", "tiled"]
)
EVERY = pytest.mark.parametrize(
    "solver", [None, Dense(), LowRank()], ids=["default", "dense", "low rank"]
)
X, Y = data(40)
LAMS = np.array([1e-6, 1e-3, 0.1])


@EXACT
def test_indefinite_matrix(solver):
    model = jc.fit(k.Precomputed([[0, 1], [1, 0]]), [0, 1], [1, 3], 0.25, solver=solver)
    assert_close(model.coef, [1.5, 0.5], 1e-14)


@EVERY
def test_asymmetric_kernel_and_weights(solver):
    def kernel(x, u):
        return x + 2 * u

    model = jc.fit(kernel, [0, 1], [1, 2], 0.25, solver=solver)
    assert_close(model.coef, [4 / 19, 10 / 19], 1e-12)
    assert_close(model([2]), [48 / 19], 1e-12)
    weighted = jc.fit(kernel, [0, 1], [1, 2], 0.25, weights=[2, 1], solver=solver)
    assert_close(weighted.coef, [2 / 9, 14 / 27], 1e-12)


@EVERY
def test_breakdown_is_convergence(solver):
    y = np.array([[1, 2, 3, 6], [1, 1, 1, 1], [0, 0, 0, 0], [1, -1, 1, -1]]).T
    model = jc.fit(k.Constant(1), np.arange(4), y, 0.5, solver=solver)
    assert_close(model.coef, np.tile([1 / 2, 1 / 6, 0, 0], (4, 1)), 1e-14)


@EXACT
def test_dominant_direction_does_not_stop_the_run(solver):
    x = np.linspace(0, 1, 50)
    y, matrix = 1000 + np.sin(6 * x), 1000 + gaussian(x, x, 0.1)
    model = jc.fit(1000 + k.Gaussian(0.1), x, y, 1e-4, solver=solver)
    assert_close(model(x) - 1000, matrix @ svd_coef(matrix, y, 1e-4) - 1000, 1e-6)


@pytest.mark.parametrize("solver", [None, Dense()])
def test_lam_below_what_cholesky_survives(solver):
    x = np.linspace(0, 1, 200)
    y, matrix = np.sin(6 * x), gaussian(x, x, 0.3)
    model = jc.fit(k.Gaussian(0.3), x, y, 1e-16, solver=solver)
    assert_close(model(x), matrix @ svd_coef(matrix, y, 1e-16), 1e-8)


@EVERY
@pytest.mark.usefixtures("float32")
def test_scale_of_y_in_float32(solver):
    expected = smooth(X, X) @ svd_coef(smooth(X, X), Y, 1e-3)
    for scale in 1e-25, 1, 1e25:
        fitted = jc.fit(SMOOTH, X, Y * scale, 1e-3, solver=solver)(X)
        assert fitted.dtype == np.float32
        assert_close(fitted, expected * scale, 1e-4)


@EXACT
def test_a_zero_matrix_serves_a_small_lam(solver, float32):
    model = jc.fit(1e-3 * SMOOTH, X, Y, 1e-11, weights=np.zeros(40), solver=solver)
    np.testing.assert_array_equal(model.coef, 0)


@EVERY
@pytest.mark.optimized
def test_a_kernel_near_underflow_is_right_or_flagged(solver, float32):
    fit, served = jax.jit(jc.fit), 0
    if isinstance(solver, LowRank):
        solver = solver.prepare(SMOOTH, X, LAMS[1:])
    for scale in 10.0 ** -np.arange(10, 19, 0.25):
        model = fit(scale * SMOOTH, X, Y, scale**2 * LAMS[1:], solver=solver)
        for coef, lam in zip(model.coef[model.ok], LAMS[1:][np.asarray(model.ok)], strict=True):
            assert_close(scale * np.asarray(coef), svd_coef(smooth(X, X), Y, lam), 1e-3)
            served += 1
    assert served > 30


def test_offset_in_x():
    x, y = np.arange(8), Y[:8]
    near, far = (jc.fit(k.Gaussian(1), offset + x, y, 0.01) for offset in (0.0, 1.7e9))
    assert_close(far.coef, near.coef, 1e-14)
    for points in 1.7e9 + x, 1_700_000_000 + x:
        with jax.enable_x64(False), pytest.raises(ValueError, match="casting x from float64"):
            jc.fit(k.Gaussian(1), points, y, 0.01)


@pytest.mark.parametrize("case", REFERENCE["finite"], ids=lambda case: case["name"])
def test_reference_values(case):
    def expected(name):
        return np.array([result[name] for result in case["results"]], float)

    kernel, lams = formula(case["kernel"]), expected("lam")
    marginal = jc.marginals.Uniform(dim=np.ndim(case["x"]))
    problem = jc.Problem(kernel, formula(case["f_rho"]), marginal)
    for solver in Dense(), None:
        model = jc.fit(kernel, case["x"], case["y"], lams, solver=solver)
        for row in range(len(lams)):
            assert_close(model.coef[row], expected("coefficients")[row], 1e-8)
        assert_close(model(case["x_test"]), expected("predictions"), 1e-9)

    def errors(lams):
        return jc.l2_error(problem, jc.fit(kernel, case["x"], case["y"], lams))

    value, slope = jax.jvp(errors, (lams,), (np.ones(3),))
    tolerance = 1e-5 if case["name"] == "epanechnikov" else 1e-7
    np.testing.assert_allclose(value, expected("l2_error"), tolerance)
    np.testing.assert_allclose(slope, expected("dl2_error_dlam"), 10 * tolerance)
    np.testing.assert_allclose(
        jc.gcv_error(kernel, case["x"], case["y"], lams), expected("gcv"), 1e-8
    )


@pytest.mark.parametrize(
    ("kernel", "dim"),
    [(k.Holder(0.5), 1), (k.Shifted(k.TruncatedL1(4.0), 0.1), 10)],
    ids=["holder", "flat"],
)
@pytest.mark.optimized
def test_tiny_lam_with_a_flat_spectrum_under_jit(kernel, dim):
    x, y = data(600, dim)
    lams, x_new = np.array([1e-12, 1e-8, 1e-3]), data(50, dim, seed=1)[0]
    expected = svd_coef(jc.gram(kernel, x), y, lams) @ np.asarray(jc.gram(kernel, x_new, x)).T
    assert_close(jax.jit(jc.fit)(kernel, x, y, lams)(x_new), expected, 1e-7)


@EVERY
def test_shapes_of_lam_and_y(solver):
    lams, y = np.geomspace(1e-6, 1, 6).reshape(2, 3), np.stack([Y, X[:, 0], 0 * Y], 1)
    weights = np.linspace(0, 2, 40)
    model = jc.fit(SMOOTH, X, y, lams, weights=weights, solver=solver)
    expected = svd_coef(smooth(X, X), y, lams, weights)
    assert model.ok.shape == (2, 3)
    assert_close(model.coef, expected, 1e-7)
    assert_close(model([-0.1, 0.5]), smooth([-0.1, 0.5], X) @ expected, 1e-7)


@pytest.fixture
def forms(monkeypatch):
    """The forms of Krylov that really ran, as their compiled code reports."""
    seen = set()

    def watch(owner, name, form):
        function = getattr(owner, name)

        def watched(*arguments):
            jax.debug.callback(lambda: seen.add(form))
            return function(*arguments)

        monkeypatch.setattr(owner, name, watched)

    watch(krylov, "lanczos", "Lanczos")
    watch(krylov, "golub_kahan", "Golub-Kahan")
    watch(skeleton.Skeleton, "times", "skeleton")
    jax.clear_caches()
    yield seen
    jax.clear_caches()


@pytest.mark.parametrize(
    ("kernel", "dim", "form"),
    [
        (k.Shifted(SMOOTH, 0.1), 1, {"skeleton", "Golub-Kahan"}),
        (k.TruncatedL1(7.0), 10, {"Lanczos"}),
        (k.Tanh(0.3, -1) + k.Shifted(k.Laplace(3), 1e-9), 10, {"Golub-Kahan"}),
    ],
    ids=["low rank", "symmetric", "nearly symmetric"],
)
def test_large_matrices_in_each_form(kernel, dim, form, forms):
    """The first 1500 of 2048 rows, against the normal equations, which are safe at this lam."""
    (x, y), lam = data(2048, dim), 1e-5
    matrix = np.asarray(jc.gram(kernel, x[:1500]))
    normal = matrix.T @ matrix + lam * 1500**2 * np.eye(1500)
    expected = np.linalg.solve(normal, matrix.T @ y[:1500])
    coef, slope = jax.jvp(
        lambda lam: jc.fit(kernel, x, y, lam, size=1500).coef[:1500], (lam,), (1.0,)
    )
    assert_close(coef, expected, 1e-8)
    assert_close(slope, -(1500**2) * np.linalg.solve(normal, expected), 1e-7)
    jax.effects_barrier()
    assert forms == form


def test_low_rank_is_not_assumed_past_one_odd_entry():
    x, y = data(2048)
    matrix = smooth(x, x)
    matrix[700, 1300] += 1
    expected = np.linalg.solve(matrix.T @ matrix + 1e-6 * 2048**2 * np.eye(2048), matrix.T @ y)
    assert_close(jc.fit(k.Precomputed(matrix), np.arange(2048), y, 1e-6).coef, expected, 1e-7)


def test_large_float32_data_with_float64_on():
    x, y = (array.astype(np.float32) for array in data(2048))
    scale = np.float64(5)
    coef = jc.fit(lambda x, u: jnp.exp(-scale * jnp.abs(x - u)), x, y, 1e-3, size=100).coef
    assert coef.dtype == np.float32
    assert_close(
        coef[:100], svd_coef(np.exp(-5 * np.abs(x - x.T))[:100, :100], y[:100], 1e-3), 1e-4
    )


def test_many_outputs():
    x, y = data(200)[0], np.random.default_rng(0).standard_normal((200, 11))
    assert_close(jc.fit(SMOOTH, x, y, LAMS).coef, svd_coef(smooth(x, x), y, LAMS), 1e-7)


@pytest.mark.parametrize("solver", [None, Dense(), LowRank(box=(0, 1))])
def test_vmap_over_lam_and_size_ignores_later_rows(solver):
    x, y, sizes = X.copy(), Y.copy(), np.array([1, 17, 30])
    x[30:], y[30:] = np.inf, np.nan

    def one(lam, size):
        return jc.fit(SMOOTH, x, y, lam, size=size, solver=solver)

    models = jax.jit(jax.vmap(jax.vmap(one, (0, None)), (None, 0)))(LAMS, sizes)
    for coef, fitted, n in zip(models.coef, models([0.3]), sizes, strict=True):
        expected = svd_coef(smooth(X[:n], X[:n]), Y[:n], LAMS)
        assert_close(coef, np.pad(expected, [(0, 0), (0, 40 - n)]), 1e-7)
        assert_close(fitted, expected @ smooth([0.3], X[:n]).T, 1e-7)


def test_ordinary_input_equals_clean_input():
    x, y = np.arange(12).reshape(6, 2) % 5, np.array([3, 1, 4, 1, 5, 9])
    clean = jc.fit(k.Gaussian(2.0), x.astype(float), y.astype(float), 1.0).coef
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame(x, index=list("fedcba")).convert_dtypes()
    for points, values in (x, y), (x.tolist(), tuple(y)), (frame, pd.Series(y)), (jnp.array(x), y):
        np.testing.assert_array_equal(jc.fit(k.Gaussian(2), points, values, 1).coef, clean)
    assert_close(jc.fit(k.Gaussian(2), x, y[:, None], 1).coef, clean[:, None], 1e-14)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.where(X > 0.9, np.nan, X)}, "x must be finite"),
        ({"y": np.append(Y[1:], np.inf)}, r"y must be finite, got inf at index \[39\]"),
        ({"y": np.ma.masked_less(Y, 0)}, "y must be finite"),
        ({"y": Y[1:]}, "y must have shape"),
        ({"y": Y * 1j}, "y must hold real"),
        ({"x": [], "y": []}, "x must be non-empty"),
        ({"x": ["a"] * 40}, "x must hold real"),
        ({"x": [[1], [1, 2]]}, "x must be a rectangular"),
        ({"lam": [0.1, 0.0]}, "lam must be positive"),
        ({"lam": np.nan}, "lam must be positive"),
        ({"lam": []}, "lam is empty"),
        ({"lam": 1e-30}, "lam is too small"),
        ({"weights": -np.ones(40)}, "weights must be non-negative"),
        ({"weights": np.ones(3)}, "weights must have shape"),
        ({"size": 41}, "size must be at most"),
        ({"size": 0}, "size must be at least"),
        ({"solver": "dense"}, "solver must be"),
        ({"solver": Krylov(max_steps=2)}, "ran out of steps"),
        ({"kernel": k.Precomputed(np.ones((50, 30))), "x": np.arange(40)}, "centre.*below 30"),
        ({"kernel": k.Precomputed(np.ones((40, 40))) + 1}, "whole number below 40"),
        ({"kernel": lambda x, u: np.linalg.norm(x - u)}, r"jax\.numpy.*Precomputed"),
        ({"kernel": lambda x, u: cdist([x], [u])}, r"jax\.numpy.*Precomputed"),
        ({"kernel": lambda x, u: 1 / (x - u)}, "NaN, infinite"),
        ({"kernel": lambda x, u: 1 / (x - u), "solver": Dense()}, "NaN, infinite"),
        ({"x": np.zeros(10**6), "y": np.zeros(10**6), "solver": Dense()}, "GiB"),
        ({"kernel": k.Laplace(), "x": np.zeros((10**6, 4)), "y": np.zeros(10**6)}, "hours.*linear"),
    ],
)
@pytest.mark.usefixtures("cpu")
def test_bad_input_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jc.fit(**{"kernel": SMOOTH, "x": X, "y": Y, "lam": 1e-3} | change)


@pytest.mark.usefixtures("float32")
def test_predicting_at_nearby_points_in_float32():
    near = np.array([0.3, 0.3001])
    expected = smooth(near, X) @ svd_coef(smooth(X, X), Y, 1e-3)
    assert_close(jc.fit(SMOOTH, X, Y, 1e-3)(near), expected, 1e-4)


def test_wrong_dimension_names_both_shapes():
    model = jc.fit(SMOOTH, *data(6, 3), 0.1)
    with pytest.raises(ValueError, match=r"\(4, 1\).*\(6, 3\)"):
        model(np.zeros((4, 1)))


@pytest.mark.usefixtures("float32")
def test_compiled_failure_is_nan_for_that_item_alone():
    lams = np.array([1e-3, 1e-12, 0.0, -1.0, np.nan])
    model = jax.jit(jc.fit)(SMOOTH, X, Y, lams)
    assert model.status.tolist() == [0, jc.Status.BELOW_PRECISION] + [jc.Status.BAD_ARGUMENT] * 3
    assert np.isnan(model(X)).all(1).tolist() == [False, True, True, True, True]
    assert_close(model.coef[0], svd_coef(smooth(X, X), Y, 1e-3), 1e-4)
    with pytest.raises(ValueError, match="float64"):
        jc.fit(SMOOTH, X, Y, 1e-12)


def test_new_parameter_values_compile_once(compilations):
    def fits(width):
        plain = jc.fit(lambda x, u: jax.nn.relu(1 - jnp.sum((x - u) ** 2) / width**2), X, Y, width)
        return plain.coef, jc.fit(k.Epanechnikov(width), X, Y, width).coef

    fits(0.3)
    assert compilations
    compilations.clear()
    for width in 0.5, np.float64(0.7), 2:
        assert_close(*fits(width), 1e-7)
    assert not compilations


def test_a_new_exponent_compiles_nothing(compilations):
    for exponent in 0.7, 0.3, 1.6:
        compilations.clear()
        model = jc.fit(lambda x, u, p=exponent: jnp.abs(x[0] - u[0]) ** p, X, Y, 1e-3)
        assert_close(model.coef, svd_coef(cdist(X, X) ** exponent, Y, 1e-3), 1e-7)
    assert not compilations


def test_eight_programs_serve_a_doubling_of_the_rows(compilations):
    x, y = data(32)
    for size in range(17, 33):
        model = jc.fit(SMOOTH, x[:size], y[:size], LAMS, solver=Dense())
        assert_close(model.coef, svd_coef(smooth(x[:size], x[:size]), y[:size], LAMS), 1e-7)
        np.testing.assert_array_equal(model.centres, x[:size])
        if size == 17:
            compilations.clear()
    assert len(compilations) <= 7
    compilations.clear()
    for size in 31, 32:
        model = jc.fit(SMOOTH, x[:size], y[:size], LAMS, solver=Dense())
        assert_close(model(x[:size]), np.asarray(model.coef) @ smooth(x[:size], x[:size]).T, 1e-9)
    assert len(compilations) <= 1


@pytest.mark.usefixtures("cpu")
def test_padding_adds_no_part_and_no_transfer():
    apart = jc.estimators.Averaged(20, jc.estimators.Nystrom(2))
    assert jc.fit(SMOOTH, X[:17], Y[:17], 1e-3, estimator=apart).coef.shape == (17,)
    model, points = jc.fit(SMOOTH, X, Y, 1e-3), jnp.asarray(X[:19])
    with jax.transfer_guard("disallow"):
        values = model(points)
    assert_close(values, smooth(X[:19], X) @ model.coef, 1e-9)


def test_a_compiled_prediction_stays_on_its_device():
    predict, points = jax.jit(jc.fit(SMOOTH, X, Y, 1e-3)), jnp.asarray(X[:19])
    # Compiling may move the model's arrays, which become constants of the program.
    predict(points)
    with jax.transfer_guard("disallow"):
        values = predict(points)
    assert_close(values, smooth(X[:19], X) @ svd_coef(smooth(X, X), Y, 1e-3), 1e-7)


def test_a_fit_runs_inside_shard_map():
    rows, mesh = jax.P("rows"), jax.sharding.Mesh(np.array(jax.devices()[:1]), ("rows",))
    coef = jax.shard_map(
        lambda x, y: jc.fit(SMOOTH, x, y, 1e-3).coef, mesh=mesh, in_specs=rows, out_specs=rows
    )
    assert_close(jax.jit(coef)(X, Y), svd_coef(smooth(X, X), Y, 1e-3), 1e-7)


def test_a_model_keeps_the_values_that_its_kernel_read():
    widths = np.array([0.1])

    def kernel(x, u):
        return jnp.exp(-0.5 * jnp.sum(((x - u) / widths) ** 2))

    first = jc.fit(kernel, X, Y, 1e-3)
    widths[0] = 0.3
    for model, width in (first, 0.1), (jc.fit(kernel, X, Y, 1e-3), 0.3):
        matrix = gaussian(X, X, width)
        assert_close(model(X), matrix @ svd_coef(matrix, Y, 1e-3), 1e-8)


def test_model_pickles():
    model = jc.fit(SMOOTH, X, Y, 1e-3)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model))(X), model(X))


@pytest.mark.usefixtures("float32")
@pytest.mark.parametrize("solver", [None, Dense(), Krylov(store=False), LowRank()])
def test_no_float32_product_may_use_tf32(solver):
    def loss(scale, x, y, lam):
        kernel = k.FiniteRank(lambda x: jnp.tanh(scale * x @ np.ones((20, 3))))
        return jc.fit(kernel, x, y, lam, solver=solver)(x).sum() + jc.loo_error(kernel, x, y, lam)

    text = jax.jit(jax.value_and_grad(loss, (0, 1, 2, 3))).lower(0.1, *data(30, 20), 0.1).as_text()
    products = re.findall(r"stablehlo.dot_general.*", text)
    assert products
    assert all(re.search("HIGHEST|lhs_precision_type = f32", product) for product in products)


def test_a_model_is_an_ordinary_function():
    model = jc.fit(lambda x, u: jnp.sin(x[0] + u[0]), X, Y, 1e-3)
    expected = np.sin(X + X.T) @ model.coef
    for function in jax.jit(model), copy.deepcopy(model), lambda x: jax.vmap(model)(x[:, 0]):
        assert_close(function(X), expected, 1e-12)
    assert jax.grad(model)(0.5) == pytest.approx(np.cos(0.5 + X[:, 0]) @ model.coef)
    assert jc.fit(SMOOTH, *data(9, 3), LAMS)([0, 0, 0]).shape == LAMS.shape
    with pytest.raises(TypeError, match=r"use model\.save"):
        pickle.dumps(model)
