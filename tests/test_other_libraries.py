import functools

import equinox as eqx
import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import tinygp
from flax import linen, nnx
from oracles import KEY, SMOOTH, assert_close, data, svd_coef, wave
from scipy import stats

import jaxcoef as jc

X, Y = data(30, 2)


def test_a_tinygp_kernel():
    kernel = tinygp.kernels.Matern32(0.4) * tinygp.kernels.ExpSquared(1.0)
    assert_close(jc.fit(kernel.evaluate, X, Y, 1e-4).coef, svd_coef(kernel(X, X), Y, 1e-4), 1e-8)


def test_numpyro_distributions_as_marginal_and_noise():
    noise = jc.noise.Sampler(lambda key, x: dist.Logistic(0.0, 0.2).sample(key))
    for marginal in (
        jc.marginals.Sampler(dist.Exponential(2.0).sample),
        jc.marginals.Transformed(dist.Exponential(2.0).icdf),
    ):
        x, y = jc.sample(KEY, jc.Problem(SMOOTH, wave, marginal, noise), 5000)
        assert stats.kstest(x[:, 0], stats.expon(0, 0.5).cdf).pvalue > 1e-3
        assert stats.kstest(y - np.sin(6 * x[:, 0]), stats.logistic(0, 0.2).cdf).pvalue > 1e-3


def test_an_equinox_network_as_feature_map():
    network = eqx.nn.MLP(2, 5, 8, 1, key=KEY)

    def loss(network):
        return jc.fit(
            jc.kernels.FiniteRank(network), X, Y, 1e-4, solver=jc.solvers.LowRank()
        ).coef.sum()

    def reference(shift):
        features = jax.vmap(network)(X) + shift
        return svd_coef(features @ features.T, Y, 1e-4).sum()

    value, gradient = eqx.filter_value_and_grad(loss)(network)
    assert value == pytest.approx(reference(0), 1e-8)
    assert gradient.layers[-1].bias.sum() == pytest.approx(
        (reference(1e-6) - reference(-1e-6)) / 2e-6, 1e-5
    )


def linen_features(seed):
    network = linen.Sequential([linen.Dense(8), linen.relu, linen.Dense(5)])
    return functools.partial(network.apply, network.init(jax.random.key(seed), X[0]))


def nnx_features(seed):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(nnx.Linear(2, 8, rngs=rngs), nnx.gelu, nnx.Linear(8, 5, rngs=rngs))


@pytest.mark.parametrize(
    "features",
    [lambda seed: eqx.nn.MLP(2, 5, 8, 1, key=jax.random.key(seed)), linen_features, nnx_features],
    ids=["equinox", "linen", "nnx"],
)
def test_a_network_is_indexed_saved_and_checked_on_loading(features, tmp_path):
    path, lams = tmp_path / "model.npz", np.array([1e-4, 1e-2])
    jc.fit(jc.kernels.FiniteRank(features(0)), X, Y, lams)[1].save(path)
    values = np.asarray(jax.vmap(features(0))(X))
    expected = values @ values.T @ svd_coef(values @ values.T, Y, 1e-2)
    assert_close(jc.load(path, jc.kernels.FiniteRank(features(0)))(X), expected, 1e-7)
    with pytest.raises(ValueError, match="not the one"):
        jc.load(path, jc.kernels.FiniteRank(features(1)))
