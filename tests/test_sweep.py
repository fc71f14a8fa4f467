import csv
import dataclasses

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import oracles
import pytest
from oracles import DATA, KEY, assert_close

import jaxcoef as jc
from jaxcoef import kernels as k
from jaxcoef._core import hardware
from jaxcoef._studies import devices
from jaxcoef.solvers import Krylov, LowRank

SIZES, LAMS = [40, 10, 20], np.array([1e-6, 1e-4, 1e-2])
NAMED = {"$slow$": lambda size: size**-0.5, "=grid": LAMS}


@pytest.fixture(scope="module")
def study():
    return jc.sweep(KEY, oracles.problem(), SIZES, NAMED, 5, slopes=True)


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def with_errors(study, sizes, errors):
    columns = errors.shape[2]
    return dataclasses.replace(
        study,
        values=errors,
        sizes=sizes,
        lams=np.tile(np.arange(1.0, columns + 1), (len(sizes), 1)),
        names=("",) * columns,
        systematic=np.zeros(errors.shape[1:]),
        group_means=np.zeros((len(sizes), columns, 1)),
        unresolved=np.zeros((len(sizes), columns)),
    )


def test_each_replicate_is_its_own_sample(study):
    assert study.errors.shape == (5, 3, 4)
    assert study.solvers == ("Krylov",) * 3
    for row, size in enumerate(SIZES):
        lams = np.append(size**-0.5, LAMS)
        exact, above, below = (
            oracles.replicate_error(oracles.problem(), 3, size, lams * f)
            for f in (1, 1 + 1e-4, 1 - 1e-4)
        )
        np.testing.assert_allclose(study.errors[3, row], exact, 1e-7)
        np.testing.assert_allclose(
            study.extras["slope"].values[3, row], (above - below) / (2e-4 * lams), 1e-5
        )


def test_statistics(study):
    assert_close(study.stderr, study.errors.std(0, ddof=1) / 5**0.5, 1e-12)
    assert_close(study.quantiles([0.1, 0.5]), np.quantile(study.errors, [0.1, 0.5], axis=0), 1e-15)
    assert_close(
        np.asarray(study.best_lam), study.lams[range(3), study.errors.mean(0).argmin(1)], 0
    )
    assert study.rate("$slow$") == study.rate(lambda size: size**-0.5)
    assert f"{study.mean[0, 0]:.4g}" in repr(study)
    for options, message in [
        ({"window": (30, None)}, "window"),
        ({"schedule": 0.3}, "not swept"),
        ({"schedule": "x"}, "schedule"),
    ]:
        with pytest.raises(ValueError, match=message):
            study.rate(**options)


@pytest.mark.parametrize("replicates", [16, 1500])
def test_rate_interval_covers_with_correlated_sizes(study, replicates):
    rng, sizes, covered = np.random.default_rng(0), 2 ** np.arange(4, 12), []
    for _ in range(200 if replicates < 100 else 40):
        wander = 0.05 * rng.standard_normal((replicates, 8, 1)).cumsum(1)
        rate = with_errors(study, sizes, sizes[:, None] ** -0.3 * (1 + wander) * [2, 1, 2]).rate()
        covered.append((rate.low < 0.3 < rate.high, rate.high - rate.exponent, rate.exponent))
    hits, margins, exponents = np.transpose(covered)
    assert hits.mean() > 0.87
    assert margins.mean() == pytest.approx(2 * exponents.std(), 0.3)


def test_sizes_whose_best_lam_is_at_an_edge_give_no_rate(study):
    sizes = 2 ** np.arange(4, 10)
    errors = np.tile(sizes[:, None] ** -0.3 * [2, 1, 2], (4, 1, 1))
    errors[:, 4:, 0] = 0.1
    cut = with_errors(study, sizes, errors)
    assert cut.at_edge.tolist() == [False] * 4 + [True] * 2
    assert cut.best_lam.tolist() == [2.0] * 4 + [None] * 2
    with pytest.warns(RuntimeWarning, match=r"sizes \[256, 512\], which the rate leaves out"):
        assert cut.rate().exponent == pytest.approx(0.3)
    with pytest.raises(ValueError, match="needs three others"):
        cut.rate(window=(64, None))
    for kind in "sizes", "lams", "map":
        (marks,) = (line for line in cut.plot(kind=kind).axes[0].lines if line.get_marker() == "x")
        assert len(marks.get_xdata()) == 2


@pytest.mark.optimized
def test_the_default_grid_holds_every_optimum(tmp_path):
    problem = oracles.problem(30 * k.Gaussian(0.2), None, jc.noise.Gaussian(0.3))
    sizes, path = [2**7, 2**12, 2**16], tmp_path / "study.npz"
    study = jc.sweep(KEY, problem, sizes, replicates=8, checkpoint=path)
    assert not study.at_edge.any()
    expected = oracles.replicate_error(
        problem, 1, 2**7, study.lams[0], lambda x, u: 30 * oracles.gaussian(x, u, 0.2)
    )
    np.testing.assert_allclose(study.errors[1, 0], expected, 1e-6)
    # The last size needs a lam that moments cannot serve.
    assert study.lams.min() < 1e-10 * 30**2
    assert 0.4 < study.rate().exponent < 0.55
    longer = jc.sweep(KEY, problem, sizes, None, 9, checkpoint=path)
    np.testing.assert_array_equal(longer.errors[:8], study.errors)


def test_a_sampler_of_infinite_variance_gives_medians():
    for draw, finite in (jax.random.cauchy, False), (jax.random.laplace, True):
        noise = jc.noise.Sampler(lambda key, x, draw=draw: draw(key))
        assert jc.sweep(KEY, oracles.problem(noise=noise), [20], LAMS, 2).finite_variance == finite


def test_names_never_collide(study, tmp_path):
    names = ["=1+1", "'=1+1", "-0.5", "-1+1"]
    jc.Comparison(dict.fromkeys(names, study)).to_csv(tmp_path / "study.csv")
    with open(tmp_path / "study.csv") as file:
        written = dict.fromkeys(row["problem"] for row in csv.DictReader(file))
    assert list(written) == ["'=1+1", "''=1+1", "-0.5", "'-1+1"]
    extras = [jc.theory.KernelRidge(), jc.theory.KernelRidge(k.Gaussian(0.2))]
    with pytest.raises(ValueError, match="two of the extras record 'kernel ridge'"):
        jc.sweep(KEY, oracles.problem(), [20], LAMS, 2, extras=extras)


def test_low_rank_is_chosen_unasked_and_gives_every_size_in_one_pass():
    sizes = [5000, 300, 4097]
    study = jc.sweep(KEY, oracles.problem(), sizes, LAMS, 3)
    assert study.solvers == ("LowRank",) * 3
    x, y = jc.sample(jax.random.fold_in(KEY, 2), oracles.problem(), 5000)
    for row, size in enumerate(sizes):
        exact = jc.l2_error(oracles.problem(), jc.fit(oracles.SMOOTH, x, y, LAMS, size=size))
        np.testing.assert_allclose(study.errors[2, row], exact, 1e-7)


def test_float32_and_lanes_agree_with_float64(study, monkeypatch):
    monkeypatch.setattr("jaxcoef.solvers.Solver.lanes", lambda *_: 3)
    single = jc.sweep(KEY, oracles.problem(), SIZES, NAMED, 5, dtype="float32")
    assert single.errors.dtype == np.float32
    np.testing.assert_allclose(single.errors, study.errors, 1e-3)


def test_a_changed_global_is_seen_without_compiling(compilations):
    frequency = 3.0
    problem = oracles.problem(target=lambda x: jnp.sin(frequency * x[0]))
    jc.sweep(KEY, problem, [20], LAMS, 2)
    frequency = 6.0
    compilations.clear()
    second = jc.sweep(KEY, problem, [20], LAMS, 3)
    assert not compilations
    assert_close(second.errors[1, 0], oracles.replicate_error(problem, 1, 20, LAMS), 1e-7)


def test_failures_are_retried_and_what_remains_is_reported():
    with pytest.warns(
        RuntimeWarning, match=r"2 of 2 replicates \(0, 1\).*sizes \[20\] for lam up to 1e-30"
    ):
        study = jc.sweep(KEY, oracles.problem(), [20], [1e-30, 1e-4], 2, solver=Krylov(max_steps=2))
    assert study.solvers == ("Dense",)
    assert study.ok.tolist() == [[[False, True]]] * 2
    assert np.asarray(study.best_lam) == 1e-4
    assert study.at_edge
    assert study.errors[0, 0, 1] == pytest.approx(
        oracles.replicate_error(oracles.problem(), 0, 20, 1e-4)
    )


def test_a_warning_names_the_replicates_that_failed():
    noise = jc.noise.Sampler(lambda key, x: jnp.where(jax.random.uniform(key) < 0.015, jnp.nan, 0))
    with pytest.warns(RuntimeWarning) as caught:
        study = jc.sweep(KEY, oracles.problem(noise=noise), [20], LAMS, 8)
    failed = np.flatnonzero(~study.ok[:, 0, 0])
    assert 0 < len(failed) < 5
    assert f"{len(failed)} of 8 replicates ({', '.join(map(str, failed))})" in str(
        caught[0].message
    )


def test_running_out_of_memory_halves_the_batch(study, monkeypatch):
    run, widths = devices.run_replicates, []

    def cramped(program, arguments, replicates, lanes, workers):
        widths.append(lanes)
        if lanes > 1:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")
        return run(program, arguments, replicates, lanes, workers)

    monkeypatch.setattr("jaxcoef.solvers.Solver.lanes", lambda *_: 4)
    monkeypatch.setattr(devices, "run_replicates", cramped)
    again = jc.sweep(KEY, oracles.problem(), SIZES, NAMED, 5, slopes=True)
    assert set(widths) == {4, 2, 1}
    np.testing.assert_allclose(again.errors, study.errors, 1e-9)


@pytest.mark.optimized
def test_worker_threads_see_the_callers_settings():
    problem = oracles.problem(
        marginal=jc.marginals.Sampler(lambda key: jax.random.uniform(key, 3)[2])
    )
    means = []
    for partitionable in True, False:
        with jax.threefry_partitionable(partitionable):
            means.append(jc.sweep(KEY, problem, [20], 1e-3, 4).mean.item())
            assert jc.expected_error(KEY, problem, 20, 1e-3, 4) == pytest.approx(means[-1], 1e-9)
    assert means[0] != pytest.approx(means[1], 1e-2)


def test_stopping_rules():
    def worst(errors):
        return (errors.std(0, ddof=1) / errors.mean(0)).max() / len(errors) ** 0.5

    study = jc.sweep(KEY, oracles.problem(), [20], LAMS, 10**5, rtol=0.1)
    assert worst(study.errors) <= 0.1 < worst(study.errors[:-1])
    hurried = jc.sweep(KEY, oracles.problem(), [20], LAMS, 10**7, max_seconds=1e-3)
    assert hurried.replicates <= max(99, hardware.current().lanes * jax.device_count())


def test_infinite_variance_gives_medians_and_no_standard_error():
    problem = oracles.problem(noise=jc.noise.StudentT(1.5, 0.3))
    study = jc.sweep(KEY, problem, [10, 20, 40], LAMS, 40)
    low, high = study.interval()
    assert np.isnan(study.stderr).all()
    assert ((low < study.median) & (study.median < high)).all()
    assert "median" in repr(study)
    assert study.rate(1e-2).exponent == pytest.approx(
        -np.polyfit(np.log(study.sizes), np.log(study.median[:, 2]), 1)[0]
    )
    with pytest.raises(ValueError, match="infinite variance"):
        jc.sweep(KEY, problem, [10], LAMS, 40, rtol=0.1)


def test_quadrature_error_enters_the_standard_error():
    problem = oracles.problem(k.Gaussian(1.0), jc.marginals.Uniform(dim=4))
    study = jc.sweep(KEY, problem, [20], LAMS, 3)
    fine = jc.Problem(problem.kernel, oracles.wave, problem.marginal, problem.noise, nodes=2**17)
    miss = np.abs(study.mean[0] - jc.expected_error(KEY, fine, 20, LAMS, 3))
    assert (miss < 5 * study.quadrature_error).all()
    assert (study.quadrature_error < 0.01 * study.mean).all()
    assert (study.stderr > study.errors.std(0, ddof=1) / 3**0.5).all()


def test_a_grid_of_problems_compiles_once_and_pairs_its_replicates(tmp_path):
    pytest.importorskip("xarray")
    problems = {width: oracles.problem(k.Gaussian(width)) for width in (0.1, 0.3)}
    runs = devices._run_freely, devices._run_on_one_core
    before = sum(run._cache_size() for run in runs)
    both = jc.sweep(KEY, problems, [50], LAMS, 4, solver=LowRank())
    assert sum(run._cache_size() for run in runs) == before + 1
    for width, problem in problems.items():
        exact = oracles.replicate_error(
            problem, 2, 50, LAMS, lambda x, u, w=width: oracles.gaussian(x, u, w)
        )
        assert both[width].solvers == ("LowRank",)
        assert_close(both[width].errors[2, 0], exact, 1e-7)
    assert_close(
        both.difference(0.1, 0.3).stderr, np.subtract(*both.errors).std(0, ddof=1) / 2, 1e-12
    )
    both.save(tmp_path / "both.npz")
    labelled = jc.load(tmp_path / "both.npz").to_xarray()
    assert (
        labelled.errors.sel(problem="0.3", replicate=1, size=50, lam=1e-4)
        == both.errors[1, 1, 0, 1]
    )
    assert len(both.plot().axes[0].lines) == 2


def test_save_and_load(study, tmp_path):
    study.save(tmp_path / "study.npz")
    loaded = jc.load(tmp_path / "study.npz")
    assert [path.name for path in tmp_path.iterdir()] == ["study.npz"]
    assert (repr(loaded), loaded.info) == (repr(study), study.info)
    assert "StudentT" in loaded.info["problem"]
    np.testing.assert_array_equal(loaded.extras["slope"].values, study.extras["slope"].values)
    with np.load(tmp_path / "study.npz", allow_pickle=False) as archive:
        np.testing.assert_array_equal(archive["errors"], study.errors)
        np.savez(tmp_path / "future.npz", **dict(archive) | {"format_version": 2})
    with pytest.raises(ValueError, match="newer"):
        jc.load(tmp_path / "future.npz")


def test_format_version_1_opens_and_its_key_still_means_the_same(study):
    stored = jc.load(DATA / "study-v1.npz")
    assert (stored.names, stored.sizes.tolist(), stored.info["key"]) == (study.names, SIZES, [0, 0])
    np.testing.assert_allclose(stored.errors, study.errors, 1e-7)
    np.testing.assert_allclose(stored.extras["slope"].mean, study.extras["slope"].mean, 1e-6)


def test_exports_keep_names_as_text(study, tmp_path):
    pytest.importorskip("xarray")
    study.to_csv(tmp_path / "study.csv")
    with open(tmp_path / "study.csv") as file:
        rows = list(csv.DictReader(file))
    assert [float(row["error"]) for row in rows] == study.errors.ravel().tolist()
    assert (rows[-1]["schedule"], rows[-1]["size"], rows[-1]["lam"]) == ("'=grid", "20", "0.01")
    assert study.to_xarray().lam.sel(size=10)[0] == 10**-0.5
    axes = plt.subplots()[1]
    assert study.plot(axes, slopes={"guess": 0.5}) is axes.figure
    label = axes.get_legend().texts[0]
    assert (label.get_text(), label.get_parse_math()) == ("$slow$", False)
    np.testing.assert_array_equal(axes.lines[0].get_ydata(), study.mean[[1, 2, 0], 0])
    for kind in "lams", "map":
        figure = study.plot(kind=kind)
        figure.canvas.draw()
        assert figure.axes[0].get_legend().texts[0].get_text() == "best λ"


def test_progress_bar_only_on_a_terminal_unless_asked(capsys):
    for progress in None, True:
        jc.sweep(KEY, oracles.problem(), [20], LAMS, 2, progress=progress)
        assert ("2/2" in capsys.readouterr().err) == bool(progress)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sizes": []}, "sizes"),
        ({"sizes": [10, 10]}, "sizes"),
        ({"sizes": [2.5]}, "sizes"),
        ({"lams": [0.1, 0]}, "lams"),
        ({"lams": {"a": lambda size: -1}}, r"lams\['a'\]"),
        ({"lams": np.ones, "sizes": [2, 3]}, "as long"),
        ({"lams": [1e-30] * 3}, "too small"),
        ({"replicates": 0}, "replicates"),
        ({"replicates": hardware.host_memory()}, "replicates.*GiB"),
        ({"dtype": "float16"}, "dtype"),
        ({"problem": oracles.SMOOTH}, "problem"),
        ({"key": 0}, "key"),
        ({"extras": ["slope"]}, "extras"),
    ],
)
def test_bad_input_is_named(change, message):
    arguments = {
        "key": KEY,
        "problem": oracles.problem(),
        "sizes": [20],
        "lams": LAMS,
        "replicates": 2,
    }
    with pytest.raises((ValueError, TypeError), match=message):
        jc.sweep(**arguments | change)
