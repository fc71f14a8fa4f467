import os
import re
import subprocess
import sys

import jax
import oracles
import pytest

import jaxcoef as jc
from jaxcoef import theory
from jaxcoef._cli.main import main

SMALL = [
    "rates",
    "--problem",
    f"{oracles.__file__}:problem",
    "--sizes",
    "10:40",
    "--replicates",
    "3",
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_demonstration_gives_the_known_exponents(capsys):
    # This one is compiled just as a user's is.
    command = [sys.executable, "-m", "jaxcoef", "rates"]
    plain = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0", "XLA_FLAGS": ""}
    printed = subprocess.check_output(command, env=plain, text=True)
    study = jc.load("rates.npz")
    assert printed.startswith("Device: ")
    assert [float(v) < 3 for v in re.findall(r"difference of (.*)%", printed)] == [True, True]
    # An independent NumPy simulation, with its own 95% margins.
    for arm, window, expected in [
        ("iid", None, [(0.216, 0.005), (0.167, 0.004), (0.411, 0.017)]),
        ("drift", 2**14, [(0.202, 0.003), (0.157, 0.002), (0.416, 0.029)]),
    ]:
        for name, (value, margin) in zip(
            ["Theorem 5", "Theorem 7", "best on grid"], expected, strict=True
        ):
            rate = study[arm].rate(name, window=(window, None))
            assert rate.low - margin < value < rate.high + margin
            assert str(rate) in printed
    assert main(["show", "rates.npz", "--csv", "rates.csv"]) == 0
    shown = capsys.readouterr().out
    assert "0.214 (bound 0.071)" in shown
    assert "Wrote rates-2.png" in shown


def test_earlier_results_are_never_overwritten_unasked(tmp_path):
    (tmp_path / "rates.png").write_text("mine")
    assert main([*SMALL, "--lams", "1e-4:1e-2:3", "--seed", "5"]) == 0
    study = jc.load("rates-2.npz")
    assert (study.sizes.tolist(), study.info["key"]) == ([10, 20, 40], [0, 5])
    assert study.lams[0] == pytest.approx([1e-4, 1e-3, 1e-2])
    assert main([*SMALL, "--lams", "1e-4,1e-3,1e-2", "--out", "rates"]) == 1
    assert (tmp_path / "rates.png").read_text() == "mine"
    assert main([*SMALL, "--lams", "1e-4", "1e-3", "1e-2", "--out", "rates", "--force"]) == 0
    assert (tmp_path / "rates.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lams", "0"], "--lams"),
        (["--sizes", "ten"], "--sizes"),
        (["--replicates", "0"], "replicates"),
        (["--seed", "-1"], "--seed"),
        (["--problem", "missing.py:p"], "--problem"),
        (["--problem", f"{oracles.__file__}:KEY"], "no Problem"),
        (["--problem", f"{oracles.__file__}:wave"], "raised TypeError"),
        (["--out", "nowhere/rates"], "--out"),
        (["--out", "a", "--checkpoint", "a.npz"], "must differ"),
        (["--processes", "2"], "go together"),
        (["--solver", "krylov"], "hours"),
        pytest.param(
            ["--device", "gpu"],
            "jax[cuda13]",
            marks=pytest.mark.skipif(jax.default_backend() == "gpu", reason="has one"),
        ),
    ],
)
def test_bad_input_is_one_line(flags, message, capsys, tmp_path):
    with pytest.raises(SystemExit) as stop:
        sys.exit(main(["rates", *flags]))
    (line,) = capsys.readouterr().err.splitlines()
    assert stop.value.code
    assert message in line
    assert not list(tmp_path.iterdir())


def test_verify_catches_a_bound_made_too_small(tmp_path, capsys, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "import jaxcoef as jc\n"
        "drift = jc.marginals.Mixture(jc.marginals.Uniform(), jc.marginals.Beta(2, 5), 0.9)\n"
        "problem = jc.theory.spectral_problem(0.75, terms=4, marginal=drift)\n"
    )
    command = ["verify", "--problem", "mine.py:problem", "--order", "0.75", "--replicates", "4"]
    assert main(command) == 0
    assert "0 of 13 inequalities" in capsys.readouterr().out
    true = theory.Bounds.lemma_10
    monkeypatch.setattr(theory.Bounds, "lemma_10", lambda self, size: true(self, size) / 1000)
    predicted = theory.predicted_error
    monkeypatch.setattr(theory, "predicted_error", lambda *grid: 1.2 * predicted(*grid))
    assert main(command) == 1
    violated = [line[:10] for line in capsys.readouterr().out.splitlines() if "VIOLATED" in line]
    assert violated == ["Lemma 10  ", "|predicted"]


def test_verify_checks_what_applies_and_names_the_rest(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "import jaxcoef as jc\n"
        "drift = jc.marginals.Mixture(jc.marginals.Uniform(), jc.marginals.Beta(2, 5), 0.9)\n"
        "problem = jc.Problem(jc.kernels.Spectral(terms=4), lambda x: 0 * x[0], drift)\n"
    )
    assert (
        main(["verify", "--problem", "mine.py:problem", "--order", "0.4", "--replicates", "4"]) == 0
    )
    printed = capsys.readouterr().out
    assert "0 of 8 inequalities" in printed
    assert "Not checked: Theorem 5 needs a source order" in printed


def test_the_default_grid_holds_the_best_lam(tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "import jaxcoef as jc\n"
        "kernel, noise = 100 * jc.kernels.Gaussian(0.2), jc.noise.Gaussian(1)\n"
        "problem = jc.Problem(kernel, lambda x: x[0], noise=noise)"
    )
    command = ["rates", "--problem", "mine.py:problem", "--sizes", "32:128", "--replicates", "8"]
    assert main(command) == 0
    study = jc.load("rates.npz")
    assert not study.at_edge.any()
    assert str(study.rate()) in capsys.readouterr().out
    assert main([*command, "--lams", "1e3:1e5:25"]) == 0
    assert "T = [32, 64, 128] left out" in capsys.readouterr().out


def test_importing_is_light_and_changes_nothing():
    check = (
        "import sys, jax; before = dict(jax.config.values); import jaxcoef, jaxcoef.noise\n"
        "assert before == jax.config.values\n"
        "assert not {'matplotlib', 'optax', 'sklearn', 'scipy.stats'} & set(sys.modules)\n"
        "jax.config.update('jax_num_cpu_devices', 2)  # Raises once a backend has started.\n"
    )
    subprocess.run([sys.executable, "-c", check], check=True)
