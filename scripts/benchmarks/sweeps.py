"""`sweep` and the other drivers. Times are for each replicate, with the set-up taken out."""

import functools
import tempfile
import time

import jax
import numpy as np
from sklearn.linear_model import RidgeCV

import jaxcoef as jc
from jaxcoef import theory

from . import peers
from .report import Row, duration
from .tools import LAMS, checked, only_draws, rough, smooth, timed

KEY = jax.random.key(0)


def per_replicate(problem, sizes, replicates, lams=LAMS, **options):
    """The slope of the time between a short sweep and a long one, and the warm set-up."""
    (short, _), (long, study) = (
        timed(functools.partial(jc.sweep, KEY, problem, sizes, lams, count, **options), 0.3)
        for count in (replicates // 2, replicates)
    )
    each = (long - short) / (replicates - replicates // 2)
    return each, f"set-up {duration(max(long - each * replicates, 1e-3))}", study


def numpy_loop(work, sizes):
    """One replicate, with one `eigh` for each size."""
    x, y = map(np.asarray, jc.sample(jax.random.fold_in(KEY, 0), work.problem(), max(sizes)))
    z, weights = np.polynomial.legendre.leggauss(256)
    nodes = (z[:, None] + 1) / 2
    if work.dim > 1:
        nodes, weights = work.data(8192, seed=1)[0], np.full(8192, 2 / 8192)

    def errors():
        fitted = [peers.eigh(work, x[:n], y[:n], LAMS) @ work.numpy(nodes, x[:n]).T for n in sizes]
        return np.sqrt(np.square(fitted - np.sin(6 * nodes[:, 0])) @ weights / 2)

    return timed(errors, warm=False)


def sweeps():
    for work, top, replicates, target, tolerance in (
        (smooth(1), 12, 2000, 1000, 1e-6),
        (rough(10), 11, 96, 10, 0.02),
    ):
        sizes = 2 ** np.arange(7, top + 1)
        each, set_up, study = per_replicate(work.problem(), sizes, replicates)
        loop, expected = numpy_loop(work, sizes)
        note = f"{set_up}; {checked(study.errors[0], expected, tolerance)}"
        yield Row(
            f"sweep, {work.name}, T = 2^7 … 2^{top}",
            each,
            ("NumPy eigh loop", loop),
            target,
            note=note,
        )
        single, set_up, rounded = per_replicate(work.problem(), sizes, replicates, dtype="float32")
        note = f"{set_up}; by {rounded.solvers[-1]}; {checked(rounded.errors, study.errors, 1e-3)}"
        yield Row("the same in float32", single, ("float64", each), note=note)

    each, set_up, _ = per_replicate(smooth(1).problem(), 2 ** np.arange(7, 21), 128)
    draws = ("drawing alone", timed(lambda: only_draws(KEY, 2**20))[0])
    yield Row("sweep, smooth, d = 1, T = 2^7 … 2^20", each, draws, 1.5, overhead=True, note=set_up)

    extras = {
        "squared": jc.measures.Squared(),
        "sup": jc.measures.Sup(),
        "at 1/2": lambda predict, problem: predict([0.5])[:, 0],
    }
    three = per_replicate(smooth(1).problem(), 2 ** np.arange(7, 21), 128, extras=extras)[0]
    yield Row("the same with three more measures", three, ("the error alone", each), 1.5, True)
    both = {"paper": None, "ridge": jc.estimators.KernelRidge(jc.kernels.Gaussian(0.1))}
    two = per_replicate(smooth(1).problem(), 2 ** np.arange(7, 21), 128, estimator=both)[0]
    yield Row("the same with kernel ridge beside it", two, ("Tikhonov alone", each), overhead=True)

    each, set_up, _ = per_replicate(smooth(2).problem(), [2**20], 16)
    yield Row("sweep, smooth, d = 2, T = 2^20", each, draws, 5, overhead=True, note=set_up)


def drivers():
    problem, size, replicates = smooth(1).problem(), 2**16, 2048
    solver = jc.solvers.choose(problem, size, LAMS)
    bare, expected = timed(
        lambda: jc.expected_error(KEY, problem, size, LAMS, replicates, solver=solver)
    )
    plain, study = timed(lambda: jc.sweep(KEY, problem, [size], LAMS, replicates))
    note = checked(study.mean[0], np.asarray(expected))
    yield Row(
        "sweep, 2048 replicates of T = 2^16",
        plain,
        ("the compiled loop", bare),
        1.05,
        True,
        note=note,
    )

    def with_checkpoint():
        with tempfile.TemporaryDirectory() as folder:
            return jc.sweep(
                KEY, problem, [size], LAMS, replicates, checkpoint=f"{folder}/study.npz"
            )

    yield Row(
        "the same with a checkpoint", timed(with_checkpoint)[0], ("without", plain), 1.02, True
    )

    gaussian = smooth(1)._replace(builtin=jc.kernels.Gaussian(0.1)).problem()
    seconds, tuned = timed(lambda: jc.tune(KEY, gaussian, 4096, 256))
    yield Row(
        "tune, T = 4096, 256 replicates",
        seconds,
        note=f"λ = {tuned.lam:.2g} ± {tuned.lam_stderr:.1g}",
    )

    work = smooth(1)
    x, y = work.data(2000)
    seconds, chosen = timed(lambda: jc.select(work.builtin, x, y, LAMS))
    ridge = RidgeCV(LAMS * 2000**2, fit_intercept=False)
    theirs = timed(lambda: ridge.fit(work.numpy(x, x), y))[0]
    yield Row(
        "select, leave-one-out, T = 2000",
        seconds,
        ("RidgeCV on the matrix", theirs),
        3,
        note=f"λ = {chosen.lam:.1g}",
    )
    x, y = work.data(10**5)
    yield Row(
        "select, leave-one-out, T = 10⁵", timed(lambda: jc.select(work.builtin, x, y, LAMS))[0]
    )

    sizes = 2 ** np.arange(7, 21)
    contraction = jc.marginals.Contraction(jc.marginals.Uniform(), 0.999, strength=0.5)
    for name, marginal in ("mixture", problem.marginal), ("contraction", contraction):
        drifting = jc.Problem(work.builtin, problem.target, marginal)
        seconds = timed(functools.partial(theory.measure_error, drifting, sizes, LAMS))[0]
        yield Row(f"theory.measure_error, {name}, 14 sizes by 32 λ", seconds, limit=1)

    spectral = theory.spectral_problem(0.75, noise=jc.noise.StudentT(5.0, 0.3))
    run = functools.partial(
        jc.sweep, KEY, spectral, [4096], [2e-3], 20_000, extras=[theory.NoiseAverage()]
    )
    started, study = time.perf_counter(), run()
    saving = (study.errors**2).var() / study.extras["squared error"].values.var()
    yield Row(
        "sweep with NoiseAverage, T = 4096, t(5) noise",
        (time.perf_counter() - started) / 20_000,
        note=f"one replicate is worth {saving:.0f}",
    )
