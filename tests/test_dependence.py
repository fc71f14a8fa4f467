"""Rows that depend on each other."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import DRIFT, KEY, assert_close
from scipy import stats

import jaxcoef as jc
from jaxcoef import marginals as m
from jaxcoef._sampling.problem import draw, staged
from jaxcoef.solvers import Krylov, LowRank

CHAIN = np.array([[0.9, 0.1, 0.0], [0.05, 0.75, 0.2], [0.3, 0.0, 0.7]])
DEPENDENT = {
    "autoregressive": m.Autoregressive(DRIFT, 0.9),
    "chain": m.Markov(CHAIN, [0, 0, 1], trajectory=True),
}


def points(marginal, size, key=KEY):
    return np.asarray(jc.sample(key, oracles.problem(marginal=marginal), size)[0])


def test_the_innovations_are_independent_and_normal():
    phi, size = np.array([0.95, -0.5]), 200_000
    x = points(m.Autoregressive(m.Beta(2, 5, dim=2), phi), size)
    z = stats.norm.ppf(stats.beta.cdf(x, 2, 5))
    shocks = (z[1:] - phi * z[:-1]) / np.sqrt(1 - phi**2)
    assert stats.kstest(shocks.ravel(), "norm").pvalue > 1e-3
    lagged = np.hstack([shocks[lag : lag - 300] for lag in (0, 1, 2, 3, 16, 255, 256)])
    assert np.abs(np.corrcoef(lagged.T) - np.eye(14)).max() < 4.5 / np.sqrt(size)


def test_the_chain_follows_its_transitions_and_forgets_the_rest():
    states = (3 * points(DEPENDENT["chain"], 200_000)[:, 0]).astype(int)
    counts = np.bincount(9 * states[:-2] + 3 * states[1:-1] + states[2:], minlength=27)
    counts = counts.reshape(3, 3, 3)
    expected = counts.sum(2, keepdims=True) * CHAIN
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected)).all()


@pytest.mark.parametrize("name", DEPENDENT)
def test_each_row_has_the_law_that_it_had(name):
    marginal = DEPENDENT[name]
    problems = (oracles.problem(marginal=law) for law in (marginal, marginal.independent()))
    first, second = (
        jax.vmap(lambda key, problem=problem: jc.sample(key, problem, 6)[0][:, 0])(keys)
        for problem, keys in zip(problems, jax.random.split(KEY, (2, 4000)), strict=True)
    )
    assert min(stats.ks_2samp(a, b).pvalue for a, b in zip(first.T, second.T, strict=True)) > 1e-3


@pytest.mark.parametrize("name", DEPENDENT)
def test_a_row_is_the_same_however_it_is_reached(name):
    problem, dtype = oracles.problem(marginal=DEPENDENT[name]), np.dtype(float)
    long = points(DEPENDENT[name], 70_000)
    assert_close(points(DEPENDENT[name], 300), long[:300], 1e-13)
    scattered = jnp.array([69_999, 0, 255, 256, 33_333])
    assert_close(draw(KEY, staged(problem, dtype), scattered, dtype)[0], long[scattered], 1e-13)
    with jax.enable_x64(False):
        assert_close(points(DEPENDENT[name], 300), long[:300], 1e-5)


@pytest.mark.parametrize(("name", "solver"), [("autoregressive", LowRank()), ("chain", Krylov())])
def test_a_sweep_fits_those_rows(name, solver):
    marginal = DEPENDENT[name]
    problem = oracles.problem(marginal=m.CovariateShift(marginal, m.Uniform()))
    study = jc.sweep(KEY, problem, [90, 700], [1e-4], 1, solver=solver)
    right = [oracles.replicate_error(problem, 0, size, [1e-4]) for size in (90, 700)]
    assert_close(study.errors[0], right, 1e-7)


def test_no_correlation_gives_the_independent_rows():
    assert_close(points(m.Autoregressive(DRIFT, 0.0), 300), points(DRIFT, 300), 1e-12)


def test_the_theory_reports_dependence_and_refuses_it():
    free, tied = (
        jc.theory.spectral_problem(1.0, terms=8, marginal=marginal, noise=jc.noise.Gaussian())
        for marginal in (m.Uniform(), m.Autoregressive(m.Uniform(), 0.5))
    )
    assert jc.theory.assumptions(free)["independence"].status == "holds"
    assert jc.theory.assumptions(tied)["independence"].status == "fails"
    bounds = jc.theory.Bounds(tied, 1.0)
    for bound in bounds.theorem_5, bounds.theorem_7, bounds.theorem_12:
        with pytest.raises(jc.theory.HypothesisError, match="independence"):
            bound(100, 0.1)
    with pytest.raises(jc.theory.HypothesisError, match="independent"):
        jc.theory.predicted_error(tied, 1000, 0.1)
    assert bounds.proposition_8(0.1) == jc.theory.Bounds(free, 1.0).proposition_8(0.1)
    shifted = oracles.problem(marginal=m.CovariateShift(m.Beta(2, 2), m.Uniform()))
    assert jc.theory.assumptions(shifted)["(2.1)"].status == "fails"


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="correlation"):
        m.Autoregressive(m.Uniform(), 1.0)
    with pytest.raises(TypeError, match="quantile function"):
        m.Autoregressive(m.Sampler(jax.random.normal), 0.5)
    with pytest.raises(TypeError, match="does not drift"):
        m.CovariateShift(m.Uniform(), DRIFT)
