"""Points that float32 holds too coarsely for their kernel are flagged, and no others."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import KEY, assert_close, data, gaussian, svd_coef

import jaxcoef as jc
from jaxcoef import kernels as k

pytestmark = pytest.mark.usefixtures("float32")
RNG = np.random.default_rng(0)
YEAR, STEPS = 3.15e7, 1_700_000_000 + 10 * np.arange(360)
Y, REMEDY = RNG.standard_normal(360), "subtract.*or use float64"


@pytest.mark.parametrize(
    ("x", "kernel"),
    [
        (1.7e9 + YEAR / 4 * (np.arange(360) % 4) + 3600 * RNG.random(360), k.Gaussian(150)),
        (1.7e9 + YEAR / 4 * (np.arange(360) % 4) + 50 * RNG.random(360), k.Gaussian(4)),
        (1.7e9 + YEAR * RNG.random(360), k.Periodic(0.5, 600)),
        (STEPS.astype(np.float32), k.Gaussian(40)),
        (jnp.asarray(STEPS, jnp.int32), k.Gaussian(40)),
    ],
    ids=["bursts", "merged bursts", "periodic", "float32", "int32"],
)
def test_timestamps(x, kernel):
    for call in jc.fit, jc.loo_error:
        with pytest.raises(ValueError, match=REMEDY):
            call(kernel, x, Y, 1e-6)
    with pytest.raises(ValueError, match=REMEDY):
        jc.gram(kernel, x)
    model = jax.jit(jc.fit)(kernel, x, Y, 1e-6)
    assert model.status == jc.Status.COARSE_POINTS
    assert np.isnan(model.coef).all()


def test_long_sorted_timestamps():
    x = 1.7e9 + 200 * np.arange(300_000)
    with pytest.raises(ValueError, match=REMEDY):
        jc.gram(k.Gaussian(200), x[::5000], x)


def test_a_marginal_far_from_the_origin():
    marginal = jc.marginals.Transformed(lambda u: 1.7e9 + 3600 * u)
    for kernel, period in (k.Gaussian(300), 1e9), (k.Constant(), 600):
        problem = jc.Problem(kernel, lambda x, p=period: jnp.sin((x[0] - 1.7e9) / p), marginal)
        with pytest.raises(ValueError, match=REMEDY):
            jc.expected_error(KEY, problem, 50, 1e-3, 2)
    with pytest.raises(ValueError, match=REMEDY):
        jc.sweep(KEY, problem, [50], 1e-3, 2, dtype="float32")


def test_prediction_points():
    x, y = data(40)
    model, far = jc.fit(k.Periodic(0.5, 1.0), x, y, 1e-3), np.append(x, 1e6 + 0.3)
    with pytest.raises(ValueError, match=REMEDY):
        model(far)
    assert np.isnan(jax.jit(model)(far)).all()
    # So far from a bump, rounding changes nothing.
    assert jc.fit(k.Gaussian(0.2), x, y, 1e-3)(far)[-1] == 0


@pytest.mark.parametrize(
    ("x", "width"),
    [
        (RNG.random(360), 0.002),
        (RNG.uniform(1990, 2020, 360), 1.0),
        (np.arange(100_000, 100_360), 1.0),
        (1.7e9 + YEAR * RNG.random(360), YEAR / 10),
        (RNG.random(360).round(1), 0.1),
    ],
    ids=["narrow", "years", "whole numbers", "a wide kernel on timestamps", "duplicates"],
)
def test_ordinary_data_passes(x, width):
    matrix = gaussian(x, x, width)
    fitted = jc.fit(k.Gaussian(width), x, Y, 1e-6)(x)
    assert np.abs(fitted - matrix @ svd_coef(matrix, Y, 1e-6)).max() < 1e-3 * np.abs(Y).max()


def test_rough_kernels_and_indices_pass():
    x = RNG.random(360).round(2)
    for kernel in k.Holder(0.2), k.Custom(lambda x, u: 1.0 * (x == u)):
        assert jc.fit(kernel, x, Y, 1e-3).ok
    matrix = oracles.smooth(x, x)
    model = jc.fit(k.Precomputed(matrix), np.arange(360), Y, 1e-3)
    assert_close(model.coef, svd_coef(matrix, Y, 1e-3), 1e-3)


def test_a_rough_kernel_is_known_from_its_spectrum_alone(float32, monkeypatch):
    """Its coefficients reach float32's rounding, and a search of its rank would take minutes."""
    monkeypatch.delattr("jaxcoef._solvers.expansion._directions")
    with pytest.raises(ValueError, match="a kink"):
        jc.solvers.LowRank().prepare(jc.kernels.Laplace(0.5), [0, 1], 1e-2)
