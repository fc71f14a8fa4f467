"""Krylov's preconditioned block form, at sizes that an SVD can check."""

import io
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import assert_close, data, gaussian, svd_coef
from scipy.spatial.distance import cdist

import jaxcoef as jc
from jaxcoef import kernels as k
from jaxcoef._core import hardware
from jaxcoef._solvers import preconditioned
from jaxcoef._solvers.base import Job
from jaxcoef._solvers.krylov_systems import KrylovRidge
from jaxcoef.solvers import Dense, Krylov

LAMS = np.geomspace(1e-6, 1e-1, 6)


def tilted(width):
    return lambda x, u: jnp.exp(-jnp.abs(x - u - 0.1).sum() / width) * (x[0] + u[1] - 0.4)


def table(x, u, width=3.0):
    return np.exp(-cdist(x, u + 0.1, "cityblock") / width) * (x[:, :1] + u[:, 1] - 0.4)


@pytest.fixture(autouse=True)
def in_blocks(monkeypatch):
    monkeypatch.setattr(preconditioned, "pays", lambda *_: True)
    monkeypatch.setattr(preconditioned, "sketch_rank", lambda *_: 64)
    monkeypatch.setattr(preconditioned, "most_passes", lambda *_: 20)


@pytest.fixture
def alone(monkeypatch):
    """Handing over to the plain run gives 0."""

    def no_powers(self, lam, filter):
        shape = filter.count, len(lam), len(self.y), len(self.columns)
        return jnp.zeros(shape), 0 * lam.astype("int8")

    monkeypatch.setattr(KrylovRidge, "_powers", no_powers)
    monkeypatch.setattr(KrylovRidge, "_inverse", lambda self, values, lam: 0 * values)


@pytest.mark.usefixtures("alone")
def test_weights_a_size_and_outputs_of_any_scale():
    (x, y), weights = data(720, 5), np.arange(720) % 3
    y = np.cos(y[:, None] + np.arange(9)) * [0, 1e-30, 1e30, 1, 1, 1, 1, 1, 1]
    model = jc.fit(tilted(3.0), x, y, LAMS, weights=weights, size=700, solver=Krylov(store=False))
    expected = svd_coef(table(x[:700], x[:700]), y[:700], LAMS, weights[:700])
    for lam, output in np.ndindex(6, 9):
        assert_close(model.coef[lam, :700, output], expected[lam, :, output], 1e-7)
    assert not model.coef[:, 700:].any()


@pytest.mark.usefixtures("alone")
def test_a_long_path():
    (x, y), lams = data(620, 5), np.geomspace(1e-6, 1, 300)
    coef, expected = jc.fit(tilted(3.0), x, y, lams).coef, svd_coef(table(x, x), y, lams)
    assert (np.linalg.norm(coef - expected, axis=1) < 1e-7 * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.usefixtures("cpu")
def test_devices_of_a_cpu_share_its_memory():
    job = Job(10**6, 6, np.dtype(float), 1e-3)
    fitting = job._replace(size=int((hardware.memory() / 8) ** 0.5), devices=8)
    assert Krylov().memory(fitting) == Krylov(store=False).memory(fitting)


@pytest.mark.usefixtures("alone")
def test_derivatives_in_lam_and_the_kernel():
    x, y = data(600, 5)

    def ours(width, scale):
        return jc.fit(tilted(width), x, y, scale * LAMS)(x[:2]).sum()

    def right(width, scale):
        matrix = table(x, x, width)
        return (svd_coef(matrix, y, scale * LAMS) @ matrix[:2].T).sum()

    expected = [(right(3 + a, 1 + b) - right(3 - a, 1 - b)) / 2e-4 for a, b in 1e-4 * np.eye(2)]
    np.testing.assert_allclose(jax.jit(jax.grad(ours, (0, 1)))(3.0, 1.0), expected, 1e-6)


@pytest.mark.optimized
def test_what_blocks_cannot_solve_goes_to_the_plain_run(monkeypatch):
    """A lam that is too small for them, and a kernel that is too narrow for the sketch to help."""
    (x, y), plain = data(650, 5), KrylovRidge._powers

    def doubled(*arguments):
        powers, status = plain(*arguments)
        return 2 * powers, status

    monkeypatch.setattr(KrylovRidge, "_powers", doubled)
    for width, lam, factor in (3.0, 1e-13, 2), (0.5, 1e-10, 2), (3.0, 1e-5, 1):
        matrix, model = table(x, x, width), jc.fit(tilted(width), x, y, lam)
        assert_close(model(x), factor * matrix @ svd_coef(matrix, y, lam), 1e-7)
    with pytest.raises(ValueError, match="NaN"):
        jc.fit(tilted(np.nan), x, y, 1e-5)


def test_many_outputs_of_a_smooth_kernel_skip_the_whole_factorization(monkeypatch):
    (x, y), svd = data(520), jc._solvers.dense.DenseRidge.svd

    def only_if_small(self):
        u, s, vt = svd(self)
        return u, s * (len(s) < 520), vt

    monkeypatch.setattr(jc._solvers.dense.DenseRidge, "svd", only_if_small)
    y, kernel = np.cos(y[:, None] + np.arange(40)), lambda width: k.Shifted(k.Gaussian(width), 0.1)

    def right(width):
        matrix = gaussian(x, x, width, 0.1)
        return matrix[0] @ svd_coef(matrix, y, 1e-6)

    def ours(width):
        return jc.fit(kernel(width), x, y, 1e-6, solver=Dense())(x[0, 0])

    value, slope = jax.jit(lambda width: jax.jvp(ours, (width,), (1.0,)))(0.2)
    assert_close(value, right(0.2), 1e-9)
    assert_close(slope, (right(0.2 + 1e-5) - right(0.2 - 1e-5)) / 2e-5, 1e-6)


def test_a_long_eager_fit_shows_progress_on_a_terminal_alone(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    (x, y), shown = data(300, 5), []
    monkeypatch.setattr(jc._core.progress, "_LONG_SECONDS", 0)
    monkeypatch.setattr(jc._fitting.fit, "SPREADING_PAYS", 0)
    monkeypatch.setattr("tqdm.tqdm.update", lambda bar, _: shown.append(bar.n))
    monkeypatch.setattr(sys, "stderr", Terminal())
    assert "callback" not in str(jax.make_jaxpr(lambda: jc.fit(tilted(3.0), x, y, 1e-4).coef)())
    jc.fit(tilted(3.0), x, y, 1e-4)
    assert "fitting" in sys.stderr.getvalue()
    assert 0 <= shown[0] < 0.5 < shown[-1] == 1
