"""Work that runs in a process of its own, for its peak memory, its cores or a cold start."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
from scipy.sparse.linalg import LinearOperator, lsqr

import jaxcoef as jc

from .report import Row, duration
from .tools import LAMS, checked, laplace, rates, rough, smooth, timed


def _measured(function, *arguments):
    jax.config.update("jax_enable_x64", True)
    result = function(*arguments)
    # getrusage would report the parent's peak.
    peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return *result, f"peak {int(peak) / 2**20:.2f} GiB"


def alone(function, *arguments, cores=None):
    everyone = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(everyone)[:cores])
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_measured, function, *arguments).result()
    finally:
        os.sched_setaffinity(0, everyone)


def _sweep(sizes, replicates, lams=LAMS, warm=True):
    problem = smooth(1).problem()
    return timed(lambda: jc.sweep(jax.random.key(0), problem, sizes, lams, replicates), warm=warm)[
        :1
    ]


def rough_sweep(size):
    problem = laplace(2).problem()
    return timed(lambda: jc.sweep(jax.random.key(0), problem, [size], LAMS, 1), warm=False)[:1]


def _matrix_free(size):
    work, solver = rough(10), jc.solvers.Krylov(store=False)
    compiled = jax.jit(lambda x, y: jc.fit(work.builtin, x, y, 1e-3, solver=solver).coef)
    compiled = compiled.lower(*work.data(size)).compile()
    seconds, coef = timed(lambda: compiled(*work.data(size)), warm=False)
    return seconds, np.asarray(coef)


def _tiled_lsqr(size):
    work = rough(10)
    x, y = work.data(size)

    def product(v):
        return np.concatenate([work.numpy(x[i : i + 32], x) @ v for i in range(0, size, 32)])

    operator = LinearOperator((size, size), product, product, dtype=float)
    return timed(lambda: lsqr(operator, y, 1e-3**0.5 * size, atol=1e-8, btol=1e-8)[0], warm=False)


def large():
    for power in 7, 8:
        seconds, peak = alone(_sweep, [10**power], 1)
        yield Row(
            f"sweep, one replicate of T = 10^{power}",
            seconds,
            floor=10**power * rates()["draw"],
            note=peak,
        )

    work = smooth(1)
    x, y = work.data(10**6)
    seconds, model = timed(lambda: jc.fit(work.builtin, x, y, LAMS, solver=jc.solvers.LowRank()))
    note = checked(model(x[:20]), np.asarray(model.coef) @ work.numpy(x[:20], x).T)
    yield Row(
        "fit, smooth, d = 1, T = 10⁶, 32 λ, LowRank",
        seconds,
        limit=3,
        floor=32e6 * rates()["entry"],
        note=note,
    )

    (seconds, coef, peak), (theirs, expected) = alone(_matrix_free, 30_000), _tiled_lsqr(30_000)
    table = rough(10).numpy(rough(10).data(100, seed=1)[0], rough(10).data(30_000)[0])
    note = f"{peak}; {checked(table @ coef, table @ expected)}"
    yield Row(
        "fit, rough, d = 10, T = 30,000, matrix-free",
        seconds,
        ("tiled SciPy lsqr", theirs),
        2,
        note=note,
    )

    two, one = (alone(_sweep, 2 ** np.arange(7, 19), 512, cores=cores)[0] for cores in (2, 1))
    yield Row("sweep on two cores, T = 2^7 … 2^18", two, ("one core", one), 1.7)

    seconds, peak = alone(_sweep, np.arange(1, 15) * 32, 10**5, np.geomspace(1e-6, 0.1, 64), False)
    yield Row(
        "sweep, 10⁵ replicates, 14 sizes, 64 λ",
        seconds,
        note=f"{peak}, of which the result is 0.67",
    )


def _compilation(call):
    cold, warm = (timed(call, 1e-9, warm=False)[0] for _ in range(2))
    return (cold - warm,)


def _first_fit(size, dtype):
    x, y = (array.astype(dtype) for array in smooth(1).data(size))
    return _compilation(lambda: jc.fit(smooth(1).builtin, x, y, LAMS))


def _first_sweep(name, sizes):
    problem = (smooth(1) if name == "smooth" else rough(10)).problem()
    return _compilation(lambda: jc.sweep(jax.random.key(0), problem, sizes, LAMS, 2))


def _first_call(name):
    work, key = smooth(1), jax.random.key(0)
    problem = work._replace(builtin=jc.kernels.Gaussian(0.1)).problem()
    calls = {
        "gradient of expected_error": lambda: jax.grad(jc.expected_error, 3)(
            key, problem, 1024, 1e-3, 4
        ),
        "tune": lambda: jc.tune(key, problem, 4096, 16).lam,
        "select": lambda: jc.select(work.builtin, *work.data(1024)).lam,
        "theory.measure_error": lambda: jc.theory.measure_error(problem, [128, 4096], LAMS),
    }
    return _compilation(calls[name])


def _loop(name):
    """The mean time of 512 fits that follow a first one, and the compilations among them."""
    (x, y), events = smooth(1).data(1024), []

    def fit(number):
        if "exponent" in name:
            power = 0.6 + number / 2048
            return jc.fit(lambda x, u: abs(x[0] - u[0]) ** power, x[:256], y[:256], LAMS)
        return jc.fit(smooth(1).builtin, x[: 512 + number], y[: 512 + number], LAMS)

    fit(0)
    jax.monitoring.register_event_duration_secs_listener(lambda kind, *_, **__: events.append(kind))
    seconds = timed(lambda: [fit(n).status for n in range(1, 513)], 1e-9, warm=False)[0]
    return seconds / 512, f"{sum('backend_compile' in kind for kind in events)} compilations in all"


def _command(*words):
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        subprocess.run([sys.executable, *words], cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - started


def cold():
    for size, dtype in (64, "float64"), (1024, "float64"), (4096, "float64"), (4096, "float32"):
        seconds = alone(_first_fit, size, dtype)[0]
        yield Row(f"first fit, T = {size}, {dtype}, compilation", seconds, limit=1.5)
    for name, top in ("smooth", 2**20), ("rough", 2**11):
        for count in 5, 40:
            seconds = alone(_first_sweep, name, np.geomspace(2**7, top, count).astype(int))[0]
            yield Row(f"first sweep, {name}, {count} sizes, compilation", seconds, limit=4)
    for name in "T from 513 to 1024", "a new exponent in a closure":
        seconds, note, _ = alone(_loop, name)
        yield Row(f"one of a loop of eager fits, {name}", seconds, note=note)
    for name in "gradient of expected_error", "tune", "select", "theory.measure_error":
        yield Row(f"first {name}, compilation", alone(_first_call, name)[0])
    base, ours = (
        min(_command("-c", f"import {names}") for _ in range(7))
        for names in ("jax, equinox", "jaxcoef")
    )
    yield Row(
        "import, beyond JAX and Equinox",
        ours - base,
        limit=0.3,
        note=f"those take {duration(base)}",
    )
    yield Row("jaxcoef rates", _command("-m", "jaxcoef", "rates"), limit=8)
    rough_rates = _command("-m", "jaxcoef", "rates", "--problem", "rough")
    yield Row("jaxcoef rates --problem rough", rough_rates, limit=60)
    yield Row("jaxcoef check", _command("-m", "jaxcoef", "check"), limit=60)
    yield Row("jaxcoef verify", _command("-m", "jaxcoef", "verify"), limit=120)
