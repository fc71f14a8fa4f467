"""Fits over chosen centres, against an SVD of the rectangular matrix in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import KEY, assert_close, data, gaussian

import jaxcoef as jc
from jaxcoef import kernels as k
from jaxcoef.estimators import KernelRidge, Nystrom
from jaxcoef.solvers import Dense, Krylov, LowRank

LAMS = np.array([1e-12, 1e-6, 1e-2])
KERNEL = k.Shifted(k.Gaussian(0.4), 0.1)


def table(x, u, width=0.4):
    return gaussian(x, u, width, 0.1)


def right_coef(matrix, y, lams, weights=1.0):
    root = np.sqrt(np.broadcast_to(weights, len(y)))
    u, s, vt = np.linalg.svd(root[:, None] * matrix, full_matrices=False)
    gains = s / (s**2 + np.asarray(lams)[:, None] * matrix.size)
    return np.einsum("li,i...,ij->lj...", gains, u.T @ (y.T * root).T, vt)


def right_values(x, y, u, lams, at, weights=1.0, width=0.4):
    coef = right_coef(table(x, u, width), y, lams, weights)
    return np.einsum("nj,lj...->ln...", table(at, u, width), coef)


def right_loo(matrix, y, lam, weights):
    squares = []
    for row in range(len(y)):
        coef = right_coef(matrix, y, [lam], weights * (np.arange(len(y)) != row))[0]
        squares.append(weights[row] * (y[row] - matrix[row] @ coef) ** 2)
    return np.mean(squares)


def picks(size, count):
    return (2 * np.arange(min(count, size)) + 1) * size // (2 * min(count, size))


@pytest.mark.parametrize(
    ("solver", "count"), [(None, 40), (None, 900), (Krylov(), 40), (Dense(), 520), (LowRank(), 400)]
)
def test_any_centres_with_weights_and_outputs(solver, count):
    (x, y), u = data(700, 2), data(count, 2, seed=1)[0]
    u[1::4] = u[::4]
    y, weights = np.stack([y, 1e5 * x[:, 1] ** 2], 1), np.arange(700) % 3
    model = jc.fit(KERNEL, x, y, LAMS, weights=weights, centres=u, solver=solver)
    assert model.coef.shape == (3, count, 2)
    expected = right_values(x, y, u, LAMS, x, weights)
    for output in 0, 1:
        assert_close(model(x)[..., output], expected[..., output], 1e-8)


def test_the_rows_as_centres_give_the_usual_fit(tmp_path):
    x, y = data(60)
    usual = jc.fit(KERNEL, x, y, LAMS)(x)
    for options in {"centres": x[:, 0].tolist()}, {"estimator": Nystrom(100)}:
        jc.fit(KERNEL, x, y, LAMS, **options).save(tmp_path / "model.npz")
        assert_close(jc.load(tmp_path / "model.npz")(x), usual, 1e-8)


def test_nystrom_takes_its_rows_at_a_traced_size():
    x, y = data(500, 2)
    predict = jax.jit(lambda size: jc.fit(KERNEL, x, y, LAMS, size=size, estimator=Nystrom(24))(x))
    for size in 7, 24, 25, 333:
        expected = right_values(x[:size], y[:size], x[picks(size, 24)], LAMS, x[:size])
        assert_close(predict(size)[:, :size], expected, 1e-8)


def test_float32_is_served_to_the_usual_floor_and_flagged_below(float32):
    x, y = (array.astype(np.float32) for array in data(3000, 2))
    fit = jax.jit(lambda lam: jc.fit(KERNEL, x, y, lam, centres=x[:50]))
    model = fit(np.array([1e-6, 1e-2, 1e-10]))
    assert model.status.tolist() == [0, 0, jc.Status.BELOW_PRECISION]
    x, y = x.astype(float), y.astype(float)
    assert_close(model(x)[:2], right_values(x, y, x[:50], [1e-6, 1e-2], x), 1e-3)
    # Two rows leave most directions free, and rounding must not fill them.
    model = jc.fit(KERNEL, x, y, 1e-6, size=2, centres=x[:50])
    assert_close(model(x), right_values(x[:2], y[:2], x[:50], [1e-6], x)[0], 2e-5)


@pytest.mark.parametrize("solver", [LowRank(), Krylov()], ids=["moments", "Krylov"])
def test_derivatives_in_the_centres_the_kernel_and_lam(solver):
    (x, y), u = data(50, 2), data(12, 2, seed=1)[0]
    u[1] = u[0]

    def ours(u, width, lam):
        return jc.fit(k.Shifted(k.Gaussian(width), 0.1), x, y, lam, centres=u, solver=solver)(x[3])

    def right(step, moved):
        point = [v + step * d for v, d in zip((u, 0.4, 1e-4), moved, strict=True)]
        return right_values(x, y, point[0], [point[2]], x[3:4], width=point[1]).item()

    gradients = jax.jit(jax.grad(ours, (0, 1, 2)))(u, 0.4, 1e-4)
    for moved in (np.cos(u * 9), 0, 0), (0, 1, 0), (0, 0, 1e-4):
        slope = sum(float((g * d).sum()) for g, d in zip(gradients, moved, strict=True))
        assert slope == pytest.approx((right(1e-5, moved) - right(-1e-5, moved)) / 2e-5, 1e-5)


@pytest.mark.parametrize(("count", "few_rows"), [(8, 0), (9, 256), (45, 0)])
def test_scores_and_their_derivatives(count, few_rows, monkeypatch):
    monkeypatch.setattr("jaxcoef._fitting.influence._FEW_ROWS", few_rows)
    (x, y), u, weights = data(30, 2), data(count, 2, seed=1)[0], np.arange(30) % 3 / 1.0
    matrix, lams = table(x, u), np.array([1e-11, 1e-4])
    options = {"weights": weights, "centres": u}
    expected = [right_loo(matrix, y, lam, weights) for lam in lams]
    np.testing.assert_allclose(jc.loo_error(KERNEL, x, y, lams, **options), expected, 1e-7)
    hat = matrix @ right_coef(matrix, np.eye(30), lams[1:], weights)[0]
    gcv = np.mean(weights * (y - hat @ y) ** 2) / np.average(1 - hat.diagonal(), 0, weights) ** 2
    assert float(jc.gcv_error(KERNEL, x, y, lams, **options)[1]) == pytest.approx(gcv, 1e-9)

    def ours(step):
        return jc.loo_error(KERNEL, x, y, 1e-4 * (1 + step), weights=weights, centres=u + step)

    low, high = (right_loo(table(x, u + h), y, 1e-4 * (1 + h), weights) for h in (-1e-5, 1e-5))
    assert float(jax.jit(jax.grad(ours))(0.0)) == pytest.approx((high - low) / 2e-5, 1e-5)


def test_select_scores_many_rows_by_leave_one_out():
    x, y = data(5000, 2)
    chosen, u = jc.select(KERNEL, x, y, estimator=Nystrom(20)), x[picks(5000, 20)]
    assert chosen.criterion == "loo"
    matrix = table(x, u)
    solved = np.linalg.solve(matrix.T @ matrix + chosen.lam * matrix.size * np.eye(20), matrix.T)
    left_out = (y - matrix @ (solved @ y)) / (1 - (matrix * solved.T).sum(1))
    assert np.nanmin(chosen.scores) == pytest.approx(np.mean(left_out**2), 1e-7)
    assert_close(chosen.model(x), right_values(x, y, u, [chosen.lam], x)[0], 1e-8)


def test_a_subclass_is_scored_by_its_own_fits():
    class Halved(Nystrom):
        def fit(self, sample, lams):
            fit = sample.tikhonov(lams)
            return lambda points: fit(points) / 2

    x, y = data(400, 2)
    assert jc.select(KERNEL, x, y, [1e-3], estimator=Halved(8)).criterion == "kfold"
    chosen = jc.select(KERNEL, x, y, [1e-3], "holdout", estimator=Halved(8))
    fitted = right_values(x[:320], y[:320], x[picks(400, 8)], [1e-3], x[320:]) / 2
    assert chosen.scores[0] == pytest.approx(np.mean((fitted - y[320:]) ** 2), 1e-9)


def test_a_sweep_and_expected_error():
    problem, lams = oracles.problem(k.Shifted(k.Gaussian(0.4), 0.1)), LAMS[1:]
    nodes, weights = oracles.gauss_rule()

    def right(replicate, size, lams):
        x, y = map(np.asarray, jc.sample(jax.random.fold_in(KEY, replicate), problem, size))
        fitted = right_values(x, y, x[picks(size, 16)], lams, nodes)
        return np.sqrt((fitted - np.sin(6 * nodes)) ** 2 @ weights)

    study = jc.sweep(KEY, problem, [300, 5000], lams, 2, estimator=Nystrom(16), slopes=True)
    assert study.solvers == ("LowRank", "LowRank")
    assert_close(
        study.errors, [[right(i, size, lams) for size in (300, 5000)] for i in (0, 1)], 1e-7
    )
    error = functools.partial(
        jc.expected_error, KEY, problem, 300, replicates=1, estimator=Nystrom(16)
    )
    low, high = right(0, 300, [1e-2 - 1e-7, 1e-2 + 1e-7])
    assert float(jax.grad(error)(1e-2)) == pytest.approx((high - low) / 2e-7, 1e-6)


def test_a_mapped_array_is_read_in_blocks(tmp_path, monkeypatch):
    rng, reads = np.random.default_rng(0), []
    np.save(tmp_path / "x.npy", rng.integers(0, 200, (150_000, 2), np.uint8))
    x, kernel = np.load(tmp_path / "x.npy", mmap_mode="r"), k.Shifted(k.Gaussian(80), 0.1)
    y, read = np.sin(x[:, 0] / 30), jc._sampling.mapped.Mapped.__getitem__

    def counted(self, rows):
        reads.append(np.size(rows))
        return read(self, rows)

    monkeypatch.setattr(jc._sampling.mapped.Mapped, "__getitem__", counted)
    model, whole = jc.fit(kernel, x, y, 1e-4, estimator=Nystrom(20)), np.array(x, float)
    expected = right_values(whole, y, whole[picks(len(x), 20)], [1e-4], whole[:9], width=80)
    assert_close(model(x[:9]), expected[0], 1e-8)
    jc.select(kernel, x, y, [1e-4], "holdout", estimator=Nystrom(20))
    assert 0 < max(reads) <= 2**16

    far = np.lib.format.open_memmap(tmp_path / "far.npy", "w+", float, (9000,))
    far[:], far[8000] = x[:9000, 0], np.inf
    with pytest.raises(ValueError, match="infinite"):
        jc.fit(kernel, far, y[:9000], 1e-4, centres=[1, 2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"centres": np.ones((3, 3))}, "centres must have the 2 columns"),
        ({"centres": [[0, np.nan]]}, "centres must be finite"),
        ({"centres": []}, "centres must be non-empty"),
        ({"centres": [[0, 0]], "estimator": KernelRidge()}, "cannot be used with kernel ridge"),
        ({"centres": [[0, 0]], "estimator": Nystrom(2)}, r"cannot be used with Nystrom\(2\)"),
    ],
)
def test_bad_centres_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jc.fit(KERNEL, *data(20, 2), 1e-3, **options)


def test_a_solver_that_would_ignore_the_centres_is_refused():
    class Mine(jc.solvers.Solver):
        def solve(self, sample, lams):
            return jc.solvers.OverCentres(sample.kernel, sample.whole().x, jnp.ones((1, 20)))

    with pytest.raises(TypeError, match="Mine does not fit over chosen centres"):
        jc.fit(KERNEL, *data(20), 1e-3, centres=[0.5], solver=Mine())


@pytest.mark.usefixtures("cpu")
def test_a_refusal_points_to_nystrom():
    problem = oracles.problem(k.Laplace(1.0), jc.marginals.Uniform(dim=10))
    with pytest.raises(ValueError, match=r"hours.*Nystrom"):
        jc.sweep(KEY, problem, [2**20], LAMS[1:], 32)
