"""`jaxcoef check`, and that each of its rows runs the path that it names."""

import jax
import pytest

from jaxcoef._check.paths import PATHS
from jaxcoef._cli.main import main
from jaxcoef._solvers import golub_kahan, preconditioned, skeleton
from jaxcoef._solvers import krylov_systems as krylov


def failures(capsys):
    rows = capsys.readouterr().out.splitlines()[2:-1]
    return [row[:38].strip() for row in rows if "FAILED" in row], len(rows)


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("is_krylov", "rows"), [pytest.param(True, 12, marks=pytest.mark.optimized), (False, 48)]
)
def test_every_path_passes(is_krylov, rows, capsys, monkeypatch):
    """In two parts, since Krylov's rows run for longer than they compile."""
    part = [path for path in PATHS if path.name.startswith("Krylov,") == is_krylov]
    monkeypatch.setattr("jaxcoef._cli.check.PATHS", part)
    assert main(["check"]) == 0
    assert failures(capsys) == ([], rows)


@pytest.mark.optimized
def test_a_planted_error_fails_the_rows_that_meet_it(capsys, monkeypatch):
    """Each form of Krylov is spoilt by an amount of its own, which its row then shows."""
    lanczos, grow, times = krylov.lanczos, golub_kahan._grow, skeleton.Skeleton.times

    def spoilt_lanczos(*arguments):
        powers, converged = lanczos(*arguments)
        return powers * (1 + 3e-7), converged

    def spoilt_growth(state, capacity):
        return grow(state._replace(basis=state.basis * 1.5), capacity)

    def spoilt_skeleton(self, v):
        # A block of vectors is the skeleton's own check, which would reject it.
        return times(self, v) * (1 + 1e-3 * (v.ndim == 1))

    jax.clear_caches()
    monkeypatch.setattr(krylov, "lanczos", spoilt_lanczos)
    monkeypatch.setattr(golub_kahan, "_grow", spoilt_growth)
    monkeypatch.setattr(skeleton.Skeleton, "times", spoilt_skeleton)
    words = "Krylov, stored", "Lanczos", "skeleton", "long run"
    try:
        assert main(["check", "--dtype", "float64", *words]) == 1
    finally:
        jax.clear_caches()
    printed = capsys.readouterr().out.splitlines()[2:-1]
    stored, by_lanczos, on_skeleton, long_run = printed
    assert stored.endswith("ok")
    assert "3.0e-07" in by_lanczos
    assert "e-04" in on_skeleton
    assert all("FAILED" in row for row in (by_lanczos, on_skeleton, long_run))


def test_the_row_of_block_passes_runs_them(capsys, monkeypatch):
    galerkin = preconditioned.galerkin

    def spoilt(*arguments):
        powers, converged = galerkin(*arguments)
        return 1.01 * powers, converged

    jax.clear_caches()
    monkeypatch.setattr(preconditioned, "galerkin", spoilt)
    try:
        assert main(["check", "blocks"]) == 1
    finally:
        jax.clear_caches()
    assert failures(capsys) == (["Krylov, in preconditioned blocks"] * 2, 2)


def test_a_crash_costs_only_its_own_row(capsys, monkeypatch):
    def crash(*_):
        raise RuntimeError("the driver\nhas gone")

    monkeypatch.setattr("jaxcoef._check.paths.draw", crash)
    assert main(["check", "--dtype", "float32", "sampling", "gram"]) == 1
    first, second = capsys.readouterr().out.splitlines()[2:-1]
    assert first.endswith("FAILED: RuntimeError: the driver has gone")
    assert second.endswith("ok")


def test_a_word_that_matches_no_path_is_an_error(capsys):
    assert main(["check", "nothing"]) == 1
    assert "no path" in capsys.readouterr().err
