import equinox as eqx
import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import tinygp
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
