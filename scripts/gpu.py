"""The accuracy checks and the speed table for a GPU. It needs PyTorch for one peer.

python scripts/gpu.py [section ...] [--toy] [--no-torch]

--toy runs the same code at sizes that a CPU takes in seconds.
"""

import argparse
import functools
import math
import os

# Leave room on the card for PyTorch.
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.6")

import jax
import jax.numpy as jnp
import numpy as np
from benchmarks import peers
from benchmarks.report import HEADER, Row, line
from benchmarks.tools import LAMS, checked, rough, smooth, timed

import jaxcoef as jc

KEY = jax.random.key(0)


def accuracy(toy):
    for work, size in [(rough(10), 64)] if toy else [(smooth(1), 2**16), (rough(10), 512)]:
        run = functools.partial(jc.sweep, KEY, work.problem(), [size], LAMS, 4)
        with jax.default_device(jax.devices("cpu")[0]):
            expected = run().errors
        for dtype, tolerance in ("float64", 1e-9), ("float32", 1e-3):
            seconds, study = timed(functools.partial(run, dtype=dtype), 1e-9, warm=False)
            note = checked(study.errors, expected, tolerance)
            yield Row(f"against the CPU, {work.name}, {dtype}, cold", seconds, note=note)


def streaming(toy):
    problem = smooth(1).problem()
    for size, replicates in [(2**12, 2)] if toy else [(2**24, 256), (10**10, 1)]:
        run = functools.partial(jc.sweep, KEY, problem, [size // 16, size], LAMS, replicates)
        seconds, study = timed(run, 1e-9, warm=size < 10**10)
        # An index that wrapped would redraw the drift, or leave the error far from its limit.
        limit = jc.theory.regularization_error(problem, LAMS)
        note = checked(study.mean[1], limit, 1 if toy else 1e-3)
        yield Row(
            f"sweep, smooth, {replicates} of T = {size:.3g}",
            seconds,
            limit=size * replicates / 2e9,
            note=note,
        )


def batched(toy, with_torch):
    work, (size, replicates, few) = rough(10), (64, 4, 2) if toy else (2048, 1000, 16)
    seconds = timed(lambda: jc.sweep(KEY, work.problem(), [size], LAMS, replicates), 1e-9)[0]
    x, y = map(np.stack, zip(*(work.data(size, seed=seed) for seed in range(few)), strict=True))
    name, theirs = fastest_peer(work, x, y, with_torch)
    yield Row(
        f"sweep, {work.name}, {replicates} of T = {size}",
        seconds,
        (name, theirs * replicates / few),
        10,
        note=f"the peer's fits alone, scaled up from {few}",
    )


def fits(toy, with_torch):
    for work in [] if toy else [smooth(1), rough(10)]:
        x, y = work.data(4096)
        seconds = timed(functools.partial(jc.fit, work.builtin, x, y, LAMS), 0.2)[0]
        peer = fastest_peer(work, x[None], y[None], with_torch and work.dim > 1)
        yield Row(f"fit, {work.name}, T = 4096, 32 λ", seconds, peer, 2)


def fastest_peer(work, x, y, with_torch):
    """The fastest dense solve of a batch of samples, each checked against our own."""
    size, expected = x.shape[1], np.asarray(jc.fit(work.builtin, x[0], y[0], LAMS).coef)
    x, y = jax.device_put((x, y))

    @jax.jit
    @jax.vmap
    def eigh(x, y):
        s, u = jnp.linalg.eigh(jax.vmap(lambda a: jax.vmap(lambda b: work.plain(a, b))(x))(x))
        return (s * (y @ u))[None] / (s[None] ** 2 + LAMS[:, None] * size**2) @ u.T

    @jax.jit
    def cholesky(x, y):
        def one(x, y):
            return jax.vmap(lambda lam: peers.cholesky(work.plain, x, y, lam[None])[0])(LAMS)

        return jax.lax.map(lambda sample: one(*sample), (x, y))

    rivals = {"jit(vmap(eigh))": lambda: eigh(x, y)}
    # Batched LAPACK can deadlock on a CPU.
    if jax.default_backend() == "gpu":
        rivals["jit(vmap(Cholesky))"] = lambda: cholesky(x, y)
    if with_torch:
        rivals["torch.linalg.eigh"] = lambda: _torch_eigh(x, y, work.builtin.width)
    times = {}
    for name, rival in rivals.items():
        times[name], coef = timed(rival, 1e-9)
        checked(coef[0], expected)
    return min(times.items(), key=lambda item: item[1])


def _torch_eigh(x, y, width):
    import torch

    x, y, lams = (
        torch.tensor(np.array(a), device="cuda" if torch.cuda.is_available() else "cpu")
        for a in (x, y, LAMS)
    )
    s, u = torch.linalg.eigh((1 - torch.cdist(x, x, p=1) / width).clamp(min=0))
    gains = s[:, None] / (s[:, None] ** 2 + lams[:, None] * x.shape[1] ** 2)
    return (gains * (y[:, None] @ u) @ u.mT).cpu().numpy()


def bandwidth(toy):
    """The time of 64 more steps, each of two products, on a kernel with no symmetry to use."""
    size = 200 if toy else 16384
    (x, y), kernel = rough(10).data(size), jc.kernels.Shifted(jc.kernels.Laplace(1.0), 0.1)
    fit = jax.jit(jc.fit)
    short, long = (
        timed(
            functools.partial(fit, kernel, x, y, 1e-14, solver=jc.solvers.Krylov(max_steps=steps)),
            0.1,
        )[0]
        for steps in (32, 96)
    )
    copy = timed(functools.partial(jax.jit(jnp.negative), jnp.ones((size, size))), 0.1)[0]
    # A copy reads and writes the matrix, and a step reads it twice.
    yield Row(f"a Krylov step, T = {size}", abs(long - short) / 64, ("a copy", copy), 0.7)


def matrix_free(toy):
    size, work = 300 if toy else 10**6, rough(3)
    x, y = (array.astype(np.float32) for array in work.data(size))
    solver = jc.solvers.Krylov(store=False, max_hours=math.inf)
    seconds, model = timed(
        lambda: jc.fit(work.builtin, x, y, 1e-3, solver=solver), 1e-9, warm=False
    )
    # The normal equations, on a few centres.
    pull = (y - np.asarray(model(x), float)) @ work.numpy(x, x[:64]) / (1e-3 * size**2)
    yield Row(
        f"matrix-free fit, T = {size:.3g}, float32, cold",
        seconds,
        limit=60,
        note=checked(model.coef[:64], pull, 1e-2),
    )


def rows(toy, with_torch, chosen=()):
    sections = {
        "accuracy": accuracy(toy),
        "streaming": streaming(toy),
        "batched": batched(toy, with_torch),
        "fits": fits(toy, with_torch),
        "bandwidth": bandwidth(toy),
        "matrix-free": matrix_free(toy),
    }
    with jax.enable_x64(True):
        for name in chosen or sections:
            yield from sections[name]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help="all by default; `rows` names them")
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--no-torch", action="store_true")
    arguments = parser.parse_args()
    if not arguments.toy and jax.default_backend() != "gpu":
        parser.error("JAX finds no GPU; pass --toy to try the script itself")
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\n{HEADER}")
    for row in rows(arguments.toy, not arguments.no_torch, arguments.sections):
        print(line(row), flush=True)
