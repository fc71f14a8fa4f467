"""The sections of scripts/gpu.py. Each checks its result against NumPy, and prints its rows."""

import functools
import importlib.util
import math
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxcoef as jc

from . import peers
from .report import HEADER, Row, line
from .tools import LAMS, checked, laplace, rough, smooth, timed

KEY = jax.random.key(0)


def once(function):
    return timed(function, 1e-9, warm=False)


def numpy_errors(work, size, nodes, weights):
    """The errors of a sweep's first replicate."""
    x, y = map(np.asarray, jc.sample(jax.random.fold_in(KEY, 0), work.problem(), size))
    fitted = peers.eigh(work, x, y, LAMS) @ work.numpy(nodes, x).T
    return np.sqrt(np.square(fitted - np.sin(6 * nodes[:, 0])) @ weights)


def gauss_rule(dim, order):
    z, weights = np.polynomial.legendre.leggauss(order)
    nodes = np.stack(np.meshgrid(*[(z + 1) / 2] * dim), -1).reshape(-1, dim)
    return nodes, functools.reduce(np.kron, [weights / 2] * dim)


def smooth_sweep(toy):
    work, (top, replicates) = smooth(1), (10, 2) if toy else (20, 2048)
    run = functools.partial(jc.sweep, KEY, work.problem(), 2 ** np.arange(7, top + 1), LAMS)
    cold, study = once(lambda: run(2))
    note = checked(study.errors[0, 3], numpy_errors(work, 1024, *gauss_rule(1, 256)))
    yield Row("first sweep, smooth", cold, limit=10, note=note)
    seconds, samples = once(lambda: run(replicates))[0], replicates * 2**top
    name = f"sweep, smooth, {replicates} of T = 2^7 … 2^{top}"
    yield Row(name, seconds, limit=samples / 1e10, note=f"{samples / seconds:.2g} samples/s")


def long_sweep(toy):
    problem, size = smooth(1).problem(), 2**22 if toy else 10**10
    seconds, study = once(lambda: jc.sweep(KEY, problem, [size], LAMS, 1))
    # An index that wrapped would redraw the drift. Otherwise the sample error, of order T**-0.5,
    # is all that parts the error from its limit.
    note = checked(study.mean[0], jc.theory.regularization_error(problem, LAMS), 20 / size**0.5)
    yield Row(f"sweep, smooth, one replicate of T = {size:.3g}, cold", seconds, note=note)


def plane(toy):
    work, (size, checked_size, replicates) = (
        laplace(2),
        (400, 300, 2) if toy else (2**20, 2048, 200),
    )
    sizes, grid = [checked_size, size], jc.solvers.LowRank(tol=1e-2)
    run = functools.partial(jc.sweep, KEY, work.problem(), lams=LAMS, replicates=replicates)
    # The default would solve so small a size exactly, and so would a grid that missed its tol.
    study = run(sizes, solver=grid, replicates=1)
    assert set(study.solvers) == {"LowRank"}
    expected = numpy_errors(work, checked_size, *gauss_rule(2, 150))
    note = f"by {study.solvers[0]}; {checked(study.errors[0, 0], expected, 2e-3)}"
    seconds = timed(lambda: run([size]), 1e-9)[0]
    name = f"sweep, {work.name}, {replicates} of T = {size}"
    yield Row(name, seconds, limit=replicates / 100, note=note)


def rough_sweep(toy):
    work, (size, replicates, few) = rough(10), (64, 4, 2) if toy else (2048, 1024, 8)
    run = functools.partial(jc.sweep, KEY, work.problem(), [size], LAMS)
    cold, study = once(lambda: run(2))
    # NumPy integrates by plain Monte Carlo.
    expected = numpy_errors(work, size, work.data(16384, seed=1)[0], np.full(16384, 1 / 16384))
    yield Row(
        "first sweep, rough", cold, limit=10, note=checked(study.errors[0, 0], expected, 0.02)
    )
    seconds = once(lambda: run(replicates))[0]
    name = f"sweep, {work.name}, {replicates} of T = {size}"
    yield Row(name, seconds, note=f"{replicates / seconds:.0f} replicates/s")
    x, y = map(np.stack, zip(*(work.data(size, seed=seed) for seed in range(few)), strict=True))
    expected = peers.eigh(work, x[0], y[0], LAMS)
    for peer, solve in batched_peers(work, *jax.device_put((x, y))):
        theirs, coef = timed(solve, 1e-9)
        note = f"the peer's fits alone, scaled up from {few}; {checked(coef[0], expected)}"
        yield Row(name, seconds, (peer, theirs * replicates / few), 10, note=note)


def batched_peers(work, x, y):
    """Dense solves of a batch of samples. The target is against the fastest."""

    @jax.jit
    @jax.vmap
    def eigh(x, y):
        s, u = jnp.linalg.eigh(jax.vmap(lambda a: jax.vmap(lambda b: work.plain(a, b))(x))(x))
        return (s * (y @ u))[None] / (s[None] ** 2 + LAMS[:, None] * len(y) ** 2) @ u.T

    @jax.jit
    def cholesky(x, y):
        def one(x, y):
            return jax.vmap(lambda lam: peers.cholesky(work.plain, x, y, lam[None])[0])(LAMS)

        return jax.lax.map(lambda sample: one(*sample), (x, y))

    yield "jit(vmap(eigh))", lambda: eigh(x, y)
    yield "jit(vmap(Cholesky))", lambda: cholesky(x, y)
    if jax.default_backend() == "gpu" and importlib.util.find_spec("torch"):
        yield "torch.linalg.eigh", lambda: _torch_eigh(x, y, work.builtin.width)


def _torch_eigh(x, y, width):
    import torch

    x, y, lams = (torch.tensor(np.array(array), device="cuda") for array in (x, y, LAMS))
    s, u = torch.linalg.eigh((1 - torch.cdist(x, x, p=1) / width).clamp(min=0))
    gains = s[:, None] / (s[:, None] ** 2 + lams[:, None] * x.shape[1] ** 2)
    return (gains * (y[:, None] @ u) @ u.mT).cpu().numpy()


def small_fit(toy):
    work = rough(10)
    x, y = work.data(64 if toy else 256)
    seconds, model = timed(
        functools.partial(jc.fit, work.builtin, *jax.device_put((x, y)), LAMS), 0.2
    )
    note = checked(model(x), peers.eigh(work, x, y, LAMS) @ work.numpy(x, x).T)
    yield Row(f"fit, {work.name}, T = {len(x)}, 32 λ", seconds, limit=1e-3, note=note)


def matrix_free(toy):
    size, work = 300 if toy else 10**6, rough(10)
    (x, y), solver = work.data(size), jc.solvers.Krylov(store=False, max_hours=math.inf)
    with jax.enable_x64(False):
        seconds, model = once(lambda: jc.fit(work.builtin, x, y, 1e-3, solver=solver))
        residual = y - np.asarray(model(x), float)
    # The normal equations, on a few centres.
    note = checked(model.coef[:64], residual @ work.numpy(x, x[:64]) / (1e-3 * size**2), 1e-2)
    name = f"matrix-free fit, {work.name}, T = {size:.3g}, float32, cold"
    yield Row(name, seconds, limit=30, note=note)


def large_paths(toy):
    """Each is checked by its normal equations, on a few centres."""
    work = rough(10)
    for size, count in ((300, 300), (900, 20)) if toy else ((10**5, 10**5), (10**7, 1000)):
        x, y = work.data(size)
        options = {"centres": x[:count]} if count < size else {}
        seconds, model = timed(functools.partial(jc.fit, work.builtin, x, y, LAMS, **options), 1e-9)
        residual = y - np.asarray(model[8](x))
        expected = residual @ work.numpy(x, x[:8]) / (LAMS[8] * size * count)
        note = checked(model.coef[8, :8], expected, 1e-5)
        yield Row(
            f"fit, {work.name}, T = {size:.3g}, {count:.4g} centres, 32 λ", seconds, note=note
        )


SECTIONS = {
    "smooth": smooth_sweep,
    "rough": rough_sweep,
    "small": small_fit,
    "long": long_sweep,
    "plane": plane,
    "matrix-free": matrix_free,
    "paths": large_paths,
}

if __name__ == "__main__":
    toy = "--toy" in sys.argv
    if not toy and jax.default_backend() != "gpu":
        sys.exit("JAX finds no GPU; pass --toy to try the script itself")
    jax.config.update("jax_enable_x64", True)
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\n{HEADER}")
    for row in SECTIONS[sys.argv[1]](toy):
        print(line(row), flush=True)
