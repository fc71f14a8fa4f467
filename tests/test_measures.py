"""Measures beside the L2 error, and the rates and plots of them."""

import csv

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import oracles
import pytest
from oracles import KEY, assert_close, gaussian, svd_coef
from scipy.spatial.distance import cdist

import jaxcoef as jc
from jaxcoef import kernels as k
from jaxcoef import marginals as m
from jaxcoef.measures import Squared, Sup

LAMS = np.geomspace(1e-7, 1e-1, 7)
PROBLEM = oracles.problem(k.Gaussian(0.2))


def at_half(predict, problem):
    return predict([0.5])[:, 0] - problem.target(jnp.array([0.5]))


@pytest.fixture(scope="module")
def study():
    extras = {
        "mean": Squared(),
        "=sup $": Sup(),
        "middle": at_half,
        "ridge": jc.theory.KernelRidge(),
    }
    return jc.sweep(KEY, PROBLEM, [300, 1200, 4800, 19200], LAMS, 60, extras=extras)


def sample(problem, size, replicate=0):
    return map(np.asarray, jc.sample(jax.random.fold_in(KEY, replicate), problem, size))


def test_streamed_measures_match_a_dense_solve(study):
    assert set(study.solvers) == {"LowRank"}
    (x, y), nodes = sample(PROBLEM, 300, 7), np.linspace(0, 1, 20001)
    errors = svd_coef(gaussian(x, x, 0.2), y, LAMS) @ gaussian(x, nodes, 0.2) - np.sin(6 * nodes)
    assert_close(study.extras["=sup $"].values[7, 0] / np.abs(errors).max(1), np.ones(7), 1e-5)
    assert_close(study.extras["middle"].values[7, 0], errors[:, 10000], 1e-7)
    assert_close(study.extras["mean"].values, study.errors**2, 1e-14)


def test_a_square_has_no_standard_error_without_a_fourth_moment(study):
    assert np.isfinite(study.stderr).all()
    assert np.isnan(study.extras["mean"].stderr).all()


def test_extras_are_saved_and_exported_under_their_names(study, tmp_path):
    study.save(tmp_path / "study.npz")
    loaded = jc.load(tmp_path / "study.npz")
    for name, extra in study.extras.items():
        np.testing.assert_array_equal(loaded.extras[name].typical, extra.typical)
    loaded.to_csv(tmp_path / "study.csv")
    header = next(csv.reader((tmp_path / "study.csv").read_text().splitlines()))
    assert set(header[6:]) == {"extra mean", "'=sup $", "middle", "ridge"}
    dataset = loaded.to_xarray()
    np.testing.assert_array_equal(dataset["mean"], study.mean)
    np.testing.assert_array_equal(dataset["extra mean"], study.extras["mean"].values)


def test_rates_of_extras_and_quantiles(study):
    def slope(values):
        return -np.polyfit(np.log(study.sizes), np.log(values), 1)[0]

    sup = study.extras["=sup $"].values[:, :, 1]
    assert study.rate(LAMS[1], of="=sup $").exponent == pytest.approx(slope(sup.mean(0)))
    rate = study.rate(LAMS[1], of="=sup $", quantile=0.9)
    assert rate.exponent == pytest.approx(slope(np.quantile(sup, 0.9, axis=0)))
    assert 0.01 < rate.high - rate.exponent < 0.2
    for options, words in [
        ({"of": "other"}, "one of the extras"),
        ({"quantile": 0.99}, "needs 100"),
    ]:
        with pytest.raises(ValueError, match=words):
            study.rate(LAMS[1], **options)


def test_plots_take_styles_and_share_axes(study):
    ax = study.plot(of="=sup $", quantile=0.9, label="_a $", color="red", ls=":").axes[0]
    jc.Comparison({"a": study, "b": study}).plot(ax, color={"b": "blue"}, lw=3)
    lines = {line.get_label(): line for line in ax.lines}
    best = np.quantile(study.extras["=sup $"].values, 0.9, axis=0).min(1)
    np.testing.assert_allclose(lines["_a $"].get_ydata(), best)
    assert (lines["_a $"].get_color(), lines["_a $"].get_linestyle()) == ("red", ":")
    assert (lines["b"].get_color(), lines["a"].get_linewidth()) == ("blue", 3)
    assert {"_a $", "a", "b"} <= {text.get_text() for text in ax.get_legend().texts}
    for kind in "sizes", "lams", "map":
        study.plot(kind=kind, of="=sup $", color="green").canvas.draw()
    plt.close("all")


def test_sup_finds_cusps_beside_the_centres_and_a_spike_of_the_target():
    def target(x):
        return jnp.sin(6 * x[0]) + 0.5 * jnp.exp(-0.5 * ((x[0] - 0.3137) / 1e-4) ** 2)

    problem = oracles.problem(k.Shifted(k.Holder(0.5), 0.013), m.Uniform(), target=target)
    found = jc.sweep(KEY, problem, [40], LAMS, 1, extras=[Sup()]).extras["sup"].values[0, 0]
    x, y = sample(problem, 40)
    nodes = np.append(np.linspace(0, 1, 400_001), np.minimum(x + 0.013, 1))
    coef = svd_coef(1 - np.abs(x - x.T - 0.013) ** 0.5, y, LAMS)
    errors = coef @ (1 - np.abs(nodes - x - 0.013) ** 0.5) - np.asarray(target(nodes[None]))
    np.testing.assert_allclose(found, np.abs(errors).max(1), 1e-3)


def test_sup_in_a_plane_on_its_own_box():
    law = m.Sampler(lambda key: jax.random.normal(key, 2), 2)
    problem = oracles.problem(k.Laplace(1.0), law)
    with pytest.raises(ValueError, match=r"Sup\(box="):
        jc.sweep(KEY, problem, [30], LAMS, 1, extras=[Sup()])
    found = jc.sweep(KEY, problem, [30], LAMS, 1, extras=[Sup((-1, [1, 2]))]).extras["sup"]
    x, y = sample(problem, 30)
    grid = np.stack(np.meshgrid(np.linspace(-1, 1, 500), np.linspace(-1, 2, 500)), -1)
    nodes = np.vstack([grid.reshape(-1, 2), np.clip(x, -1, [1, 2])])
    errors = svd_coef(np.exp(-cdist(x, x)), y, LAMS) @ np.exp(-cdist(x, nodes))
    np.testing.assert_allclose(found.mean[0], np.abs(errors - np.sin(6 * nodes[:, 0])).max(1), 1e-3)


def test_a_measure_is_never_stale_and_a_changed_one_does_not_resume(tmp_path):
    factor = [1.0]
    extras = {"scaled": lambda predict, problem: factor[0] * at_half(predict, problem)}

    def run(**options):
        return jc.sweep(KEY, PROBLEM, [20], LAMS, 2, extras=extras, **options).extras["scaled"].mean

    first = run(checkpoint=tmp_path / "study.npz")
    factor[0] = 3.0
    assert_close(run(), 3 * first, 1e-12)
    with pytest.raises(ValueError, match="the numbers in extras"):
        run(checkpoint=tmp_path / "study.npz")


def test_a_streamed_fit_is_measured_outside_its_box_and_a_failed_measure_loses_no_error():
    nodes = np.linspace(1.01, 1.2, 20)
    extras = {
        "outside": lambda predict, problem: predict(nodes).mean(1),
        "broken": lambda predict, problem: jnp.log(-predict.error),
    }
    with pytest.warns(RuntimeWarning, match=r"extras\['broken'\] failed at sizes \[300\]"):
        study = jc.sweep(KEY, PROBLEM, [300], LAMS, 1, extras=extras)
    assert study.ok.all()
    assert study.solvers == ("LowRank",)
    x, y = sample(PROBLEM, 300)
    right = (svd_coef(gaussian(x, x, 0.2), y, LAMS) @ gaussian(x, nodes, 0.2)).mean(1)
    assert_close(study.extras["outside"].mean[0], right, 1e-6)


@pytest.mark.parametrize(
    ("extras", "words"),
    [
        ([lambda predict, problem: 0], "needs a name"),
        ([Sup], "must be an instance"),
        ({"one": lambda predict, problem: predict([0.5]).sum()}, "one value for each"),
        ({"numpy": lambda predict, problem: np.median(predict([0.5]), 1)}, "traceable"),
    ],
)
def test_a_bad_measure_is_named(extras, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jc.sweep(KEY, PROBLEM, [20], LAMS, 1, extras=extras)


def test_the_l2_error_of_any_function():
    problem = jc.Problem(k.Constant(), lambda x: x[0], m.Beta(2, 2))
    # The mean square of x is 0.3.
    assert jc.l2_error(problem, lambda x: 2 * np.asarray(x)) == pytest.approx(0.3**0.5)

    def errors(slopes):
        return jc.l2_error(problem, lambda x: jnp.outer(slopes, x[:, 0]))

    assert_close(
        jax.jit(jax.jacobian(errors))(np.array([0.0, 3.0])), np.diag([-1, 1]) * 0.3**0.5, 1e-6
    )
    with pytest.raises(TypeError, match="cross a jump"):
        jax.grad(lambda edge: jc.l2_error(problem, lambda x: x[:, 0] + (x[:, 0] > edge)))(0.5)
    with pytest.raises(ValueError, match="must give values of shape"):
        jc.l2_error(problem, lambda x: 0.0)
