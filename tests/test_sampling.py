import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from jax.extend.random import threefry_2x32
from oracles import KEY, SMOOTH
from scipy import stats

import jaxcoef as jc
from jaxcoef import marginals as m
from jaxcoef import noise as n
from jaxcoef._sampling.rows import fold_in, threefry

CHAIN = np.array([[0.5, 0.5, 0.0], [0.0, 0.7, 0.3], [0.2, 0.0, 0.8]])
TIMES = np.arange(1, 9)


def slabs(t):
    law = np.linalg.matrix_power(CHAIN, t)[0]
    return lambda x: np.interp(x, np.linspace(0, 1, 4), np.append(0, law.cumsum()))


def mixed(w, start):
    return lambda x: (1 - w) * stats.uniform.cdf(x) + w * start.cdf(x)


# The law of the last coordinate at time t.
MARGINALS = {
    "uniform": (m.Uniform([0, -2], [1, 3]), lambda t: stats.uniform(-2, 5).cdf),
    "beta": (m.Beta([1, 0.3], 2.5, 1, 3), lambda t: stats.beta(0.3, 2.5, 1, 2).cdf),
    "normal": (
        m.TruncatedNormal(0.2, 0.4, dim=3),
        lambda t: stats.truncnorm(-0.5, 2, 0.2, 0.4).cdf,
    ),
    "transformed": (m.Transformed(jnp.sqrt), lambda t: stats.beta(2, 1).cdf),
    "sampler": (m.Sampler(lambda key: jax.random.normal(key, (2,)), 2), lambda t: stats.norm.cdf),
    "mixture": (
        m.Mixture(m.Uniform(), m.Beta(2, 5), 0.7),
        lambda t: mixed(0.7**t, stats.beta(2, 5)),
    ),
    "slow": (
        m.Mixture(m.Uniform(), m.Uniform(0, 0.2), schedule=lambda t: 1 / t),
        lambda t: mixed(1 / t, stats.uniform(0, 0.2)),
    ),
    "nested": (
        m.Mixture(m.Mixture(m.Uniform(), m.Uniform(0, 0.2), 0.8), m.Uniform(0, 0.2), 0.7),
        lambda t: mixed(1 - (1 - 0.8**t) * (1 - 0.7**t), stats.uniform(0, 0.2)),
    ),
    "contraction": (
        m.Contraction(m.Uniform(), 0.7, centre=1, strength=0.9),
        lambda t: stats.uniform(0.9 * 0.7**t, 1 - 0.9 * 0.7**t).cdf,
    ),
    "shift": (m.Shift(m.Uniform(), -0.5, 0.7), lambda t: stats.uniform(-0.5 * 0.7**t).cdf),
    "rotation": (
        m.Shift(m.Beta(2, 5), 0.9, 0.7, wrap=True),
        lambda t: (
            lambda x: (
                np.diff(
                    stats.beta(2, 5).cdf([(0 * x - 0.9 * 0.7**t) % 1, (x - 0.9 * 0.7**t) % 1]),
                    axis=0,
                )[0]
                % 1
            )
        ),
    ),
    "markov": (m.Markov(CHAIN, [1, 0, 0]), slabs),
}
NOISES = {
    "uniform": (n.Uniform(0.5), stats.uniform(-0.5, 1)),
    "gaussian": (n.Gaussian(2), stats.norm(0, 2)),
    "laplace": (n.Laplace(0.5), stats.laplace(0, 0.5)),
    **{f"t({df})": (n.StudentT(df, 0.3), stats.t(df, 0, 0.3)) for df in (0.5, 2.5, 1e6)},
    "pareto": (n.Pareto(2.5, 2), stats.pareto(2.5, -2 * 2.5 / 1.5, 2)),
    "lognormal": (n.LogNormal(0.8, 2), stats.lognorm(0.8, -2 * np.exp(0.32), 2)),
    "sampler": (n.Sampler(lambda key, x: jax.random.logistic(key)), stats.logistic()),
}


def rows(marginal=None, noise=None):
    """4000 samples of 8 rows, so that each row's law can be tested alone."""
    problem = jc.Problem(SMOOTH, lambda x: 0.0, marginal, noise)
    return map(
        np.asarray, jax.vmap(lambda key: jc.sample(key, problem, 8))(jax.random.split(KEY, 4000))
    )


@pytest.mark.parametrize("name", MARGINALS)
def test_each_row_has_its_law(name):
    marginal, cdf = MARGINALS[name]
    x, y = rows(marginal)
    assert not y.any()
    for t in TIMES:
        assert stats.kstest(x[:, t - 1, -1], cdf(t)).pvalue > 1e-4
    assert np.abs(np.corrcoef(x.reshape(4000, -1).T) - np.eye(x[0].size)).max() < 0.075


@pytest.mark.parametrize("name", NOISES)
def test_each_row_has_its_noise(name):
    noise, law = NOISES[name]
    x, y = rows(noise=noise)
    for t in TIMES:
        assert stats.kstest(y[:, t - 1], law.cdf).pvalue > 1e-4
    assert stats.kstest(y.ravel(), law.cdf).pvalue > 1e-4
    assert abs(stats.spearmanr(x.ravel(), y.ravel()).statistic) < 0.025
    if name != "sampler" and np.isfinite(law.var()):
        assert noise.variance(x[0, 0]) == pytest.approx(law.var())


def test_scale_depends_on_x():
    x, y = rows(noise=n.Gaussian(lambda x: 0.1 + x**2))
    assert stats.kstest((y / (0.1 + x[..., 0] ** 2)).ravel(), "norm").pvalue > 1e-4


@pytest.mark.parametrize(("a", "b"), [(1, 1), (0.05, 0.5), (2, 5), (1, 2000), (3000, 5000)])
def test_beta_quantiles(a, b):
    p = np.array([1e-15, 1e-6, 0.01, 0.3, 0.5, 0.9, 1 - 1e-9])
    quantiles = jax.jit(jax.vmap(m.Beta.transform, (None, 0)))(m.Beta(a, b), p[:, None])[:, 0]
    np.testing.assert_allclose(quantiles, stats.beta(a, b).ppf(p), 1e-6, 1e-200)


@pytest.mark.parametrize(("mean", "scale"), [(0.5, 0.01), (-1, 0.1), (2, 0.1), (0.3, 1e5)])
def test_truncated_normal_quantiles_in_float32(mean, scale):
    p = np.array([1e-6, 0.01, 0.5, 0.99], np.float32)
    with jax.enable_x64(False):
        quantiles = jax.vmap(m.TruncatedNormal(mean, scale).transform)(p[:, None])[:, 0]
    expected = stats.truncnorm(-mean / scale, (1 - mean) / scale, mean, scale).ppf(p.astype(float))
    np.testing.assert_allclose(quantiles, expected, atol=2e-6)


def test_threefry_is_the_standard_one():
    words = jnp.array([1, 2**31 + 5, 7, 2**32 - 1], jnp.uint32)
    np.testing.assert_array_equal(
        threefry(words[:2], words[2:]), threefry_2x32(words[:2], words[2:])
    )


@pytest.mark.parametrize("generator", ["threefry2x32", "rbg"])
def test_a_replicate_has_the_key_that_jax_gives(generator):
    key, numbers = jax.random.key(7, impl=generator), jnp.array([0, 5, 2**32 - 1], jnp.uint32)
    ours, theirs = (jax.vmap(f, (None, 0))(key, numbers) for f in (fold_in, jax.random.fold_in))
    assert (ours == theirs).all()


def test_prefixes_and_dtypes_share_their_draws():
    long = jc.sample(KEY, oracles.problem(), 40_000)
    short = jc.sample(jax.random.PRNGKey(0), oracles.problem(), 100)
    with jax.enable_x64(False):
        single = jc.sample(KEY, oracles.problem(), 100)
    for whole, prefix, rounded in zip(long, short, single, strict=True):
        np.testing.assert_allclose(whole[:100], prefix, 1e-13)
        np.testing.assert_allclose(whole[:100], rounded, 1e-5, 1e-5)
    assert len(np.unique(long[0])) == 40_000


@pytest.mark.usefixtures("float32")
def test_a_box_that_float32_cannot_resolve_is_refused():
    far = m.Shift(m.Uniform(1e7, 1e7 + 8), 1, 0.5)
    with pytest.raises(ValueError, match="casting the marginal"):
        jc.expected_error(KEY, oracles.problem(marginal=far), 10, 0.1, 1)


def test_drift_leaves_the_other_rows_as_they_are():
    plain, drifting = (
        jc.sample(KEY, oracles.problem(marginal=law), 3000)[1] for law in (None, oracles.DRIFT)
    )
    np.testing.assert_allclose(plain[2000:], drifting[2000:], 1e-13)
    assert (plain[:20] != drifting[:20]).sum() > 10


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: m.Uniform(1, 0), "high - low"),
        (lambda: m.Uniform([0, 0], 1, dim=3), "low has 2"),
        (lambda: m.Uniform(dim=0), "dim"),
        (lambda: m.Beta(0, 1), "a must be positive"),
        (lambda: m.TruncatedNormal(0, -1), "scale"),
        (lambda: m.TruncatedNormal(50, 1), "distance from mean"),
        (lambda: m.Mixture(m.Uniform(), m.Uniform(), 1.5), "rate"),
        (lambda: m.Mixture(m.Uniform(), m.Uniform()), "rate or schedule"),
        (lambda: m.Mixture(m.Uniform(), m.Uniform(dim=2), 0.5), "start has dimension"),
        (lambda: m.Contraction(m.Uniform(), 0.5, strength=2), "strength"),
        (lambda: m.Markov([[0, 1], [1, 0]], [1, 0]), "Doeblin"),
        (lambda: m.Markov([[1, 1], [1, 0]], [1, 0]), "row of transition"),
        (lambda: n.Gaussian(-1), "scale"),
        (lambda: n.StudentT(0), "df"),
        (lambda: n.Pareto(1), "shape"),
        (lambda: oracles.problem(noise=0.3), "noise must be"),
        (lambda: oracles.problem(marginal="uniform"), "marginal must be"),
        (lambda: jc.sample(0, oracles.problem(), 5), "key must be"),
        (lambda: jc.sample(KEY, oracles.problem(), 0), "size"),
        (lambda: jc.sample(KEY, oracles.problem(), 10**12), "size.*GiB"),
        (
            lambda: jc.sample(KEY, oracles.problem(target=lambda x: jnp.ones(2)), 5),
            "target must return",
        ),
        (
            lambda: jc.sample(
                KEY, oracles.problem(marginal=m.Shift(m.Uniform(), 1, schedule=lambda t: t)), 5
            ),
            "schedule",
        ),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
