"""Large fits in five to ten dimensions: exact ones, and those over chosen centres."""

import functools
import io
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import jax
import numpy as np
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge

import jaxcoef as jc

from . import large
from .fits import Cell
from .report import Row
from .sweeps import per_replicate
from .tools import LAMS, checked, laplace, leaning, rough, smooth, timed

RELEASE, CENTRES = "5353930", 1000


def _work(name):
    return {"rough": rough(10), "leaning": leaning(6), "Laplace": laplace(8, 0.8)}[name]


def _exact_path(name, size, store):
    work, solver = _work(name), jc.solvers.Krylov(store=store)
    x, y = work.data(size)
    compiled = jax.jit(lambda x, y: jc.fit(work.plain, x, y, LAMS, solver=solver).coef)
    seconds, coef = timed(functools.partial(compiled.lower(x, y).compile(), x, y), warm=False)
    return seconds, np.asarray(coef) @ work.numpy(work.data(200, seed=1)[0], x).T, jc.__file__


def _by_release(folder, *arguments):
    """A new process finds jaxcoef in that folder first."""
    sys.path.insert(0, folder)
    try:
        seconds, predictions, path, _ = large.alone(_exact_path, *arguments)
    finally:
        sys.path.remove(folder)
    assert path.startswith(folder)
    return seconds, predictions


def exact_paths():
    command = ["git", "archive", RELEASE, "jaxcoef"]
    archive = subprocess.check_output(command, cwd=Path(__file__).parents[2])
    with (
        tempfile.TemporaryDirectory() as folder,
        tarfile.open(fileobj=io.BytesIO(archive)) as files,
    ):
        files.extractall(folder, filter="data")
        for case in (
            ("rough", 20_000, True),
            ("leaning", 20_000, True),
            ("rough", 30_000, False),
            ("leaning", 20_000, False),
            ("Laplace", 20_000, False),
        ):
            theirs, expected = _by_release(folder, *case)
            seconds, predictions, _, peak = large.alone(_exact_path, *case)
            form = "stored" if case[2] else "in tiles"
            name = f"{_work(case[0]).name}, T = {case[1]:,}, 32 λ, {form}"
            note = f"{peak}; {checked(predictions, expected)}"
            yield Row(name, seconds, ("release 0.2.0", theirs), 3, note=note)


def one_lam():
    work, size = rough(10), 10**5
    x, y = work.data(size)
    compiled = jax.jit(lambda x, y: jc.fit(work.plain, x, y, 1e-3)).lower(x, y).compile()
    seconds, model = timed(lambda: compiled(x, y), warm=False)
    product, fitted = timed(lambda: model(x), 1e-9)
    note = checked(
        model.coef[:64], (y - np.asarray(fitted)) @ work.numpy(x, x[:64]) / (1e-3 * size**2)
    )
    name = f"{work.name}, T = 10⁵, λ = 1e-3"
    yield Row(name, seconds, ("one product", product), 6, overhead=True, note=note)


def _over_centres(name):
    work = _work(name)
    x, y = work.data(10**6)
    compiled = jax.jit(lambda x, y, u: jc.fit(work.plain, x, y, LAMS, centres=u).coef)
    arguments = x, y, x[:CENTRES]
    seconds, coef = timed(
        functools.partial(compiled.lower(*arguments).compile(), *arguments), warm=False
    )
    return seconds, np.asarray(coef)


def _by_syrk(work, x, y):
    normal, cross = 0, 0
    for start in range(0, len(x), 2048):
        block = work.numpy(x[start : start + 2048], x[:CENTRES])
        # NumPy calls syrk for a product with the same array's transpose.
        normal, cross = normal + block.T @ block, cross + y[start : start + 2048] @ block
    squares, vectors = np.linalg.eigh(normal)
    return cross @ vectors / (squares + LAMS[:, None] * len(x) * CENTRES) @ vectors.T


def _by_scikit_learn(x, y):
    """Its own kernel and one penalty, on a tenth of the rows, since it holds all the features."""
    features = Nystroem("rbf", n_components=CENTRES).fit_transform(x[::10])
    return Ridge(fit_intercept=False, copy_X=False).fit(features, y[::10]).coef_


def over_centres():
    for name in "rough", "leaning":
        (seconds, coef, peak), work = large.alone(_over_centres, name), _work(name)
        x, y = work.data(10**6)
        syrk, expected = timed(functools.partial(_by_syrk, work, x, y), warm=False)
        theirs = 10 * timed(functools.partial(_by_scikit_learn, x, y), warm=False)[0]
        peer = min(("NumPy syrk", syrk), ("Nystroem and Ridge", theirs), key=lambda pair: pair[1])
        table = work.numpy(work.data(200, seed=1)[0], x[:CENTRES]).T
        note = f"{peak}; {checked(coef @ table, expected @ table)}"
        yield Row(f"{work.name}, 1000 centres, T = 10⁶, 32 λ", seconds, peer, 2, note=note)
    work = laplace(10, 1.0)
    each, set_up, _ = per_replicate(
        work.problem(), [2**20], 4, estimator=jc.estimators.Nystrom(256)
    )
    yield Row(f"sweep, {work.name}, Nystrom(256), T = 2^20", each, limit=1.5, note=set_up)


def dimensions():
    yield from exact_paths()
    yield from one_lam()
    yield Cell(laplace(8, 0.8), 4096, LAMS).plain_row("32 λ", 20)
    yield Cell(smooth(1), 1024, LAMS, (100,)).row("32 λ, 100 outputs", 2)
    yield from over_centres()
