"""Rough kernels on a grid of splines, against dense solves and SciPy's splines."""

import dataclasses
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import KEY, assert_close, data, svd_coef
from scipy.interpolate import BSpline
from scipy.sparse.linalg import LinearOperator, lsqr

import jaxcoef as jc
from jaxcoef import kernels as k
from jaxcoef import marginals as m
from jaxcoef._core.filters import Filter
from jaxcoef._solvers import auto
from jaxcoef._solvers.arnoldi import arnoldi
from jaxcoef._solvers.grid import cores, resolution
from jaxcoef._solvers.grid.splines import Splines
from jaxcoef.solvers import Krylov, LowRank

LAMS = np.array([1e-6, 1e-4, 1e-2])
LOW, HIGH = np.array([-1.0, 2.0]), np.array([1.0, 2.5])
ROUGH = oracles.problem(k.Laplace(0.2))


def design(x, cells):
    """SciPy's quadratic splines on the box."""
    matrices = []
    for column, low, high, count in zip(x.T, LOW, HIGH, cells, strict=True):
        knots = low + (high - low) / count * np.arange(-2, count + 3)
        matrices.append(BSpline.design_matrix(column, knots, 2).toarray())
    return np.einsum("na,nb->nab", *matrices).reshape(len(x), -1)


def laplace(x, u):
    return np.exp(-abs(np.reshape(x, (-1, 1)) - u.T) / 0.2)


def relative(values, expected):
    misses = (np.asarray(values) - expected).reshape(len(expected), -1)
    return np.linalg.norm(misses, axis=1) / np.linalg.norm(
        expected.reshape(len(expected), -1), axis=1
    )


@pytest.fixture
def impatient(monkeypatch):
    """The default takes a grid at sizes that a dense solve can check."""
    monkeypatch.setattr(auto, "_SLOW_REPLICATE_SECONDS", 0.01)
    monkeypatch.setattr(auto, "_MUCH_SLOWER", 0.1)


@pytest.fixture
def stubborn(monkeypatch):
    """A grid that fails is mended, though an exact solver would be quick at these sizes."""
    monkeypatch.setattr(auto, "_QUICK_SECONDS", 0)
    monkeypatch.setattr(auto.AutoSolver, "_stronger", lambda *_: [])


def test_one_set_of_sums_serves_a_grid_and_its_coarser_one():
    (unit, y), fine = data(200, 2), Splines(LOW, HIGH, (6, 4))
    x, v = LOW + unit * (HIGH - LOW), np.cos(np.arange(48.0))

    @jax.jit
    def moments(splines):
        gram = splines.gram(fine.sums(x, y[:, None], 4))[0].times(v[: splines.terms])
        return gram, splines.cross(fine.sums(x, y[:, None], 2))[0]

    for splines in fine, fine.coarser():
        w, (gram, cross) = design(x, splines.cells), moments(splines)
        assert_close(gram, w.T @ (y * (w @ v[: splines.terms])), 1e-12)
        assert_close(cross, w.T @ y, 1e-12)


@pytest.mark.parametrize("kind", [cores.Toeplitz, cores.Full])
def test_a_core_keeps_a_rough_kernel_on_smooth_functions(kind):
    """Its integral against two splines is the kernel's own, by a far finer rule."""
    kernel, splines = k.Shifted(k.Laplace(0.5), 0.13), Splines(LOW, HIGH, (16, 6))
    rules = []
    for panels, slope in ((20, 5), 1.0), ((23, 6), -0.5):
        (a, wa), (b, wb) = (oracles.gauss_rule(count, 5) for count in panels)
        points = LOW + np.stack(np.meshgrid(a, b, indexing="ij"), -1).reshape(-1, 2) * (HIGH - LOW)
        rules.append((points, np.kron(wa, wb) * np.exp(points @ [slope, -1])))
    (x, left), (u, right) = rules
    p, v = left @ design(x, splines.cells), right @ design(u, splines.cells)

    @jax.jit
    def both_ways(splines):
        core = kind(kernel, splines)
        return p @ core.times(jnp.asarray(v)), v @ core.transposed_times(jnp.asarray(p))

    exact = left @ np.asarray(jc.gram(kernel, x, u)) @ right
    np.testing.assert_allclose(both_ways(splines), exact, 2e-5)


@pytest.mark.parametrize(
    ("kernel", "dim", "is_stationary"),
    [
        pytest.param(
            lambda x, u: jnp.abs(x[0] - 0.9 * u[0]) ** 0.7 - x[0],
            1,
            False,
            marks=pytest.mark.optimized,
        ),
        (lambda x, u: jnp.exp(-jnp.abs(x - u - 0.05).sum()), 2, True),
        (k.Laplace(1.0), 3, True),
    ],
    ids=["line", "thin plane", "sphere"],
)
def test_a_fit_is_within_its_estimate(kernel, dim, is_stationary):
    x, y = data(600, dim)
    sphere = (x - 0.5) / np.linalg.norm(x - 0.5, axis=1, keepdims=True)
    x = {1: x**3, 2: x * 0.02 ** np.arange(dim), 3: sphere}[dim]
    lams = LAMS[1:] if dim == 3 else LAMS
    model, matrix = jc.fit(kernel, x, y, lams, solver=LowRank(tol=1e-2)), jc.gram(kernel, x)
    misses = relative(model(x), svd_coef(matrix, y, lams) @ np.asarray(matrix).T)
    assert (misses < model.approximation).all()
    assert (model.approximation < np.minimum(1e-2, 50 * misses)).all()
    grid = model.shortcut.grid
    assert grid.is_stationary == is_stationary
    if dim == 2:
        assert grid.splines.cells[0] > 8 * grid.splines.cells[1]


@pytest.mark.parametrize("power", [2, 1], ids=["tikhonov", "kernel ridge"])
def test_weights_outputs_and_a_size(power):
    (x, y), kernel = data(520), k.Holder(0.5)
    y, weights, lams = (
        np.stack([y, 1e6 * x[:, 0]], 1),
        np.arange(520) % 3,
        LAMS[1:] * 100 ** (2 - power),
    )
    estimator = jc.estimators.KernelRidge() if power == 1 else None
    options = {"weights": weights, "size": 500, "estimator": estimator}
    model, exact = (
        jc.fit(kernel, x, y, lams, solver=solver, **options)
        for solver in (LowRank(tol=1e-3, terms=2**13), jc.solvers.Dense())
    )
    for output in 0, 1:
        assert (relative(model(x)[..., output], np.asarray(exact(x))[..., output]) < 1e-3).all()
    assert not model.coef[:, 500:].any()


def test_a_fit_refines_its_grid_and_then_names_the_tol_that_serves(monkeypatch):
    monkeypatch.setattr(resolution.Survey, "_excess", lambda *_: 0)
    monkeypatch.setattr(resolution, "MAX_CELLS", 48)
    (x, y), kernel = data(600), k.Epanechnikov(0.3)
    with pytest.raises(ValueError, match=r"2.0e-02.*LowRank\(tol=0.1\)"):
        jc.fit(kernel, x, y, 1e-6, solver=LowRank(tol=1e-7, terms=16))
    model = jc.fit(kernel, x, y, 1e-6, solver=LowRank(tol=0.1, terms=48))
    assert model.shortcut.grid.splines.cells == (48,)
    assert relative(model(x)[None], np.asarray(jc.fit(kernel, x, y, [1e-6])(x))) < 0.1


@pytest.mark.usefixtures("cpu")
@pytest.mark.optimized
def test_a_long_fit_is_exact_unasked_and_stays_so(tmp_path):
    """A GPU is quick enough at this size to need no grid."""
    x, y = data(60_000)
    x = np.sort(x[:, 0])
    rise = np.exp(x / 0.3)

    def product(v):
        """In sorted order, two running sums."""
        return (np.cumsum(rise * v) / rise + rise * np.cumsum((v / rise)[::-1])[::-1] - v) / len(x)

    y, matrix = y + np.sin(9 * x), LinearOperator((len(x), len(x)), product, product)
    t = lsqr(matrix, y, 1e-2, 1e-14, 1e-14, 0, 500)[0]
    model, outside = jc.fit(k.Laplace(0.3), x, y, 1e-4), np.array([-0.2, 0.5, 1.5])
    assert 0 < model.approximation < 1e-6
    assert_close(model(x), product(t), 1e-6)
    assert_close(model(outside), np.exp(-abs(outside[:, None] - x) / 0.3) @ t / len(x), 1e-6)
    model.save(tmp_path / "model.npz")
    for copy in jc.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)):
        assert_close(copy(x), product(t), 1e-6)
    # The grid cannot stand in for this kernel, so the sum itself is taken.
    spiked = dataclasses.replace(model, kernel=k.Laplace(1e-6))
    assert_close(spiked(x[:3]), np.exp(-abs(x[:3, None] - x) / 1e-6) @ model.coef, 1e-9)
    # Compiled code could not try again, so there the default stays exact.
    traced = jax.eval_shape(lambda y: jc.fit(k.Laplace(0.3), x, y, 1e-4), y)
    assert traced.shortcut is None


@pytest.mark.usefixtures("cpu")
@pytest.mark.optimized
def test_what_no_grid_can_serve_is_refused_with_a_way_on():
    with pytest.raises(ValueError, match=r"hours.*LowRank\(tol=0\.\d+\).*max_hours"):
        jc.fit(k.Holder(0.5), *data(10**6, 3), 1e-8)
    with pytest.raises(ValueError, match=r"hours.*tol=1e-3.*max_hours"):
        jc.sweep(KEY, ROUGH, [2**20], LAMS, 32, tol=0)
    with pytest.raises(ValueError, match="tol=0 demands"):
        jc.sweep(KEY, ROUGH, [64], LAMS, 2, tol=0, solver=LowRank(tol=1e-3))


@pytest.mark.usefixtures("impatient")
@pytest.mark.optimized
def test_a_sweep_takes_the_grid_unasked_and_counts_its_error(tmp_path):
    extras = {"sup": jc.measures.Sup(), "beyond": lambda predict, problem: predict([1.5])[:, 0]}
    run = functools.partial(
        jc.sweep, KEY, ROUGH, [50, 1500], 100 * LAMS, extras=extras, slopes=True
    )
    study, exact = (
        run(2, checkpoint=tmp_path / "grid"),
        run(2, tol=0, checkpoint=tmp_path / "exact"),
    )
    assert (study.solvers, exact.solvers) == (("Krylov", "LowRank"), ("Krylov", "Krylov"))
    assert not exact.approximation.any()
    assert (np.abs(study.mean - exact.mean) <= 2 * study.approximation + 1e-6 * exact.mean).all()
    assert (study.approximation < 1e-3 * study.mean).all()
    for name, extra in study.extras.items():
        np.testing.assert_allclose(extra.values, exact.extras[name].values, 2e-3)
    spread = study.errors.var(0, ddof=1) / 2 + study.quadrature_error**2
    assert_close(study.stderr**2 - spread, study.approximation**2, 1e-3)
    assert "approx." in repr(study)

    # Each study keeps the solvers that it began with.
    assert run(3, checkpoint=tmp_path / "exact").solvers == exact.solvers
    auto._SLOW_REPLICATE_SECONDS = 1e9
    assert run(3, checkpoint=tmp_path / "grid").solvers == study.solvers
    with pytest.raises(ValueError, match=r"approximate within tol = 0\.001"):
        run(4, tol=0, checkpoint=tmp_path / "grid")


def test_a_spike_that_no_grid_resolves_is_put_back_or_counted():
    problem = oracles.problem(k.Gaussian(0.2) + 0.3 * k.Laplace(1e-5))
    grid = LowRank(tol=1e9, terms=64)
    rough, right = (jc.sweep(KEY, problem, [1500], LAMS, 2, solver=s) for s in (grid, Krylov()))
    assert rough.solvers == ("LowRank",)
    assert (np.abs(rough.mean - right.mean) < 2 * rough.approximation).all()
    (x, y), matrix = data(600), np.asarray(jc.gram(problem.kernel, data(600)[0]))
    model = jc.fit(problem.kernel, x, y, LAMS, solver=grid)
    misses = relative(model(x), svd_coef(matrix, y, LAMS) @ matrix)
    assert misses[0] > 0.02
    assert (misses < model.approximation).all()


@pytest.mark.usefixtures("stubborn")
@pytest.mark.optimized
def test_a_marginal_without_a_box_gets_one_and_a_stray_point_a_wider_one(monkeypatch):
    normal = m.Transformed(lambda u: 0.5 + 0.1 * jax.scipy.special.ndtri(u))
    problem = oracles.problem(k.Laplace(0.2), normal)
    run = functools.partial(jc.sweep, KEY, problem, [1500], LAMS, 2)
    exact, box = run(tol=0).errors, (np.array([0.0]), np.array([1.0]))
    np.testing.assert_allclose(run(solver=LowRank(tol=1e-3)).errors, exact, 1e-3)
    monkeypatch.setattr("jaxcoef._sampling.source.Drawn.likely_box", lambda _: box)
    np.testing.assert_allclose(run(solver=LowRank(tol=1e-3)).errors, exact, 1e-3)
    with pytest.raises(ValueError, match="outside LowRank's box"):
        run(solver=LowRank(tol=1e-3, box=(0, 1)))


@pytest.mark.usefixtures("stubborn")
def test_a_run_that_is_too_short_is_lengthened(monkeypatch):
    monkeypatch.setattr("jaxcoef._solvers.grid.solver._SHORT_RUN", 24)
    large = oracles.problem(1e3 * k.Laplace(0.2))
    study = jc.sweep(KEY, large, [300], 0.1, 1, solver=LowRank(tol=0.1, terms=256))
    right = oracles.replicate_error(large, 0, 300, [0.1], lambda x, u: 1e3 * laplace(x, u))
    assert_close(study.errors[0, 0], right, 0.1)


def test_the_noise_is_averaged_out_on_a_grid():
    run = functools.partial(jc.sweep, KEY, ROUGH, [400], LAMS, 1, extras=[jc.theory.NoiseAverage()])
    rough, exact = run(solver=LowRank(tol=1e-2, terms=512)), run(tol=0)
    assert rough.solvers == ("LowRank",)
    for name, extra in rough.extras.items():
        np.testing.assert_allclose(extra.values, exact.extras[name].values, 5e-3)


@pytest.mark.parametrize("tilt", [0.0, 0.5], ids=["by FFT", "full core"])
def test_derivatives_in_lam_and_in_the_kernel(tilt):
    def kernel(width):
        return lambda x, u: jnp.exp(-jnp.abs(x[0] - u[0] - 0.02) / width) * (1 + tilt * x[0])

    def numpy_error(point):
        def table(x, u):
            x, u = np.reshape(x, (-1, 1)), np.reshape(u, (1, -1))
            return np.exp(-np.abs(x - u - 0.02) / point[1]) * (1 + tilt * x)

        return oracles.replicate_error(ROUGH, 0, 300, point[0], table)

    def error(point):
        problem = oracles.problem(kernel(point[1]))
        return jc.expected_error(KEY, problem, 300, point[0], 1, solver=solver)

    point = np.array([1e-4, 0.2])
    solver = LowRank(tol=1e-2, terms=256).prepare(kernel(0.2), [0, 1], 1e-4)
    steps = np.diag(1e-4 * point)
    expected = [(numpy_error(point + s) - numpy_error(point - s)) / (2 * s.sum()) for s in steps]
    np.testing.assert_allclose(jax.jit(jax.grad(error))(point), expected, 2e-3)


def test_a_derivative_that_leaves_the_stationary_kernels_is_flagged():
    (x, y), point = data(200), np.array([0.3, 0.0])

    def kernel(width, tilt):
        return lambda x, u: jnp.exp(-jnp.abs(x[0] / width - u[0] / width)) * (1 + tilt * x[0] ** 2)

    def predicted(width, tilt, solver=LowRank(tol=1e-2).prepare(kernel(*point), x, 1e-3)):  # noqa: B008
        return jc.fit(kernel(width, tilt), x, y, 1e-3, solver=solver)(0.5)

    def exact(width):
        matrix, row = (np.exp(-abs(at - x.T) / width) for at in (x, 0.5))
        return (row @ svd_coef(matrix, y, 1e-3)).item()

    assert np.isnan(jax.jit(jax.grad(lambda tilt: predicted(0.3, tilt)))(0.0))
    slope = jax.jit(jax.grad(lambda width: predicted(width, 0.0)))(0.3)
    assert slope == pytest.approx((exact(0.3001) - exact(0.2999)) / 2e-4, abs=1e-4)


@pytest.mark.usefixtures("impatient", "stubborn")
def test_choose_gives_a_grid_only_once_it_has_served(monkeypatch):
    monkeypatch.setattr(resolution.Survey, "_excess", lambda *_: 0)
    monkeypatch.setitem(resolution._USUAL_CELLS[True], 1, 256)
    solver = jc.solvers.choose(ROUGH, 1500, 1e-6)
    assert solver.method.grid.splines.cells[0] > 256
    error = jax.jit(lambda lam: jc.expected_error(KEY, ROUGH, 1500, lam, 1, solver=solver))(1e-6)
    np.testing.assert_allclose(error, oracles.replicate_error(ROUGH, 0, 1500, 1e-6, laplace), 1e-3)
    with jax.enable_x64(False):
        assert isinstance(jc.solvers.choose(ROUGH, 1500, 1e-6), Krylov)


def test_an_estimator_may_return_coefficients_of_its_own():
    class Mean(jc.estimators.Estimator):
        reads_rows = True

        def fit(self, sample, lams):
            x, y = sample.rows()
            return jc.solvers.OverCentres(k.Constant(), x, jnp.outer(0 * lams + 1, y) / len(y))

    x, y = data(100)
    model = jc.fit(ROUGH.kernel, x, y, 1e-2, solver=LowRank(tol=1e-2, terms=16), estimator=Mean())
    assert model(0.5) == pytest.approx(y.mean())


@pytest.mark.optimized
def test_a_long_run_is_right_while_other_threads_are_busy():
    """Under jaxlib 0.10, its last product used to run out of order."""
    spectrum, lam = 1 / np.arange(1.0, 4001) ** 3, np.geomspace(1e-9, 1e-1, 32)

    @jax.jit
    def solve(b):
        rule = jnp.asarray(lam), 1e-6 * lam
        return arnoldi(lambda v: spectrum * v, b, *rule, Filter(), 1024, 1)[0][0]

    b = np.full(4000, 4000**-0.5)
    with ThreadPoolExecutor(3) as pool:
        for t in pool.map(lambda _: np.asarray(solve(b)), range(6)):
            assert_close(t, b / (spectrum + lam[:, None]), 1e-8)


def test_a_run_on_a_symmetric_matrix_gives_the_powers_of_its_square():
    spectrum, b = (-1.0) ** np.arange(300) / np.arange(1.0, 301) ** 2, np.full(300, 300**-0.5)
    run = functools.partial(
        arnoldi, lambda v: spectrum * v, filter=Filter(count=2), max_steps=128, stride=1
    )
    powers, converged = jax.jit(functools.partial(run, squared=True))(b, LAMS, 1e-12 + 0 * LAMS)
    assert converged.all()
    for order, power in enumerate(powers, 1):
        assert_close(power, spectrum * b / (spectrum**2 + LAMS[:, None]) ** order, 1e-9)


def test_a_kernel_that_only_seems_symmetric_is_solved_as_it_is(monkeypatch):
    monkeypatch.setattr("jaxcoef._solvers.grid.solver.is_symmetric", lambda *_: True)
    (x, y), kernel = data(600), k.Shifted(k.Laplace(0.3), 1e-3)
    model = jc.fit(kernel, x, y, LAMS, solver=LowRank(tol=1e-3, terms=2048))
    matrix = np.asarray(jc.gram(kernel, x))
    assert (relative(model(x), svd_coef(matrix, y, LAMS) @ matrix.T) < 1e-3).all()


def test_select_names_the_tol_that_serves(monkeypatch):
    monkeypatch.setattr(resolution, "MAX_CELLS", 48)
    with pytest.raises(ValueError, match=r"LowRank\(tol=0.1\)"):
        jc.select(k.Epanechnikov(0.3), *data(600), [1e-6], "holdout", solver=LowRank(tol=1e-7))
