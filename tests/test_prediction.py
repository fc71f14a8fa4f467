"""The error predicted without sampling, against sweeps and closed forms."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import KEY, assert_close
from scipy import stats

import jaxcoef as jc
from jaxcoef import kernels as k
from jaxcoef import marginals as m
from jaxcoef import noise
from jaxcoef.estimators import GradientFlow, Huber, Iterated
from jaxcoef.theory import HypothesisError, predicted_best_lam, predicted_error

PLAIN = oracles.problem(marginal=None, noise=noise.Gaussian(0.3))
SLOW = m.Mixture(m.Uniform(), m.Uniform(0.0, 0.2), 0.999)
SHIFT = m.CovariateShift(m.Beta(1, 1.5), m.Uniform())
LAMS = np.array([1e-6, 1e-4, 1e-2])


@pytest.mark.parametrize(
    ("problem", "estimator"),
    [
        (oracles.problem(marginal=SLOW, noise=noise.Gaussian(lambda x: 0.1 + x[0])), None),
        (oracles.problem(k.Shifted(k.Gaussian(0.2), 0.1), m.Beta(2, 2), None), GradientFlow()),
        (oracles.problem(marginal=SHIFT, noise=noise.StudentT(5.0, 0.3)), Iterated(2)),
    ],
)
def test_against_a_sweep(problem, estimator):
    squares = {"square": jc.measures.Squared()}
    study = jc.sweep(KEY, problem, [4096], LAMS, 400, estimator=estimator, extras=squares)
    for squared, found in (False, study), (True, study.extras["square"]):
        ours = predicted_error(problem, [4096], LAMS, squared=squared, estimator=estimator)
        allowed = 3 * found.stderr + (1 + squared) * 0.01 * found.mean
        assert (np.abs(ours - found.mean) < allowed).all()


def test_a_constant_has_a_folded_normal_error():
    problem = jc.Problem(k.Constant(), lambda x: 2.0, noise=noise.Gaussian(0.5))
    sizes, lams = np.array([100, 1e6, 1e15]), np.array([1e-9, 1e-3, 1.0])
    bias, spread = 2 * lams / (1 + lams), 0.5 / (1 + lams) / np.sqrt(sizes)[:, None]
    right = stats.foldnorm.mean(bias / spread, scale=spread)
    assert predicted_error(problem, sizes, lams) == pytest.approx(right, 1e-5)
    assert predicted_best_lam(problem, sizes, squared=True) == pytest.approx(1 / 16 / sizes, 1e-3)


def test_it_tends_to_the_regularization_error_under_any_schedule():
    problem = oracles.problem(
        marginal=m.Mixture(m.Uniform(), SLOW.start, schedule=lambda t: t**-0.5)
    )
    limit = jc.theory.regularization_error(problem, LAMS)
    assert_close(predicted_error(problem, [10**15], LAMS)[0], limit, 1e-6)
    # The mean of the weights is 2 / sqrt(T).
    gaps = jc.theory.operator_gap(problem, [10**10, 10**14])
    assert gaps[0] / gaps[1] == pytest.approx(100, 1e-4)


def test_the_best_lam_is_a_minimum():
    problem = jc.theory.spectral_problem(0.75, marginal=SLOW, noise=oracles.HEAVY)
    sizes = np.array([3e3, 1e8, 1e15])
    lams = predicted_best_lam(problem, sizes)
    errors = predicted_error(problem, sizes, np.outer(lams, [0.95, 1, 1.05]))
    assert errors.argmin(1).tolist() == [1, 1, 1]


@pytest.mark.parametrize("double", [False, True])
def test_derivatives_under_jit_and_vmap(double):
    def error(lam):
        return predicted_error(PLAIN, 4096, lam, estimator=GradientFlow())

    below, here, above = (error(LAMS * (1 + step)) for step in (-1e-3, 0, 1e-3))
    with jax.enable_x64(double):
        values, slopes = jax.jit(jax.vmap(jax.value_and_grad(error)))(jnp.asarray(LAMS))
        curvature = jax.grad(jax.grad(error))(LAMS[1])
    assert_close(values, here, 1e-10 if double else 1e-5)
    assert_close(slopes, (above - below) / (2e-3 * LAMS), 1e-4)
    assert curvature == pytest.approx((above - 2 * here + below)[1] / 1e-14, 1e-3)


def test_what_it_cannot_predict_is_refused():
    with pytest.warns(RuntimeWarning, match="1 of 2 predictions are NaN; at T = 20 "):
        assert np.isnan(predicted_error(PLAIN, [20, 4096], 1e-6)).tolist() == [True, False]
    assert np.isnan(jax.jit(partial(predicted_error, PLAIN, 20))(1e-6))
    for problem, size, lam, message in [
        (PLAIN, 20, 1e-6, "effective dimension"),
        (PLAIN, 1e15, 1e-30, "nodes"),
        (oracles.problem(noise=noise.StudentT(2.1)), 4096, 1e-6, "heavy tails"),
        (oracles.problem(noise=noise.StudentT(2.0)), 4096, 1e-6, "finite variance"),
        (oracles.problem(noise=noise.Sampler(lambda key, x: 0.0)), 4096, 1e-6, "not known"),
    ]:
        with pytest.raises(HypothesisError, match=message):
            predicted_error(problem, size, lam)
    with pytest.raises(HypothesisError, match="effective dimension"):
        predicted_best_lam(PLAIN, 20)
    with pytest.raises(HypothesisError, match="still falls"):
        predicted_best_lam(oracles.problem(marginal=None, target=lambda x: 0.0), 4096)
    with pytest.raises(TypeError, match="Huber"):
        predicted_error(PLAIN, 4096, 1e-3, estimator=Huber(1))
    with pytest.raises(TypeError, match="lams alone"):
        jax.grad(lambda w: predicted_error(oracles.problem(k.Gaussian(w)), 4096, 1e-3))(0.2)
