"""`fit`: the Gram matrix and the coefficients for every lam."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxcoef as jc

from . import peers
from .report import Row
from .tools import LAMS, checked, rates, rough, smooth, timed

ONE = np.array([1e-3])


class Cell:
    def __init__(self, work, size, lams, outputs=(), dtype=np.float64):
        self.work, self.tolerance = work, 1e-6 if dtype == np.float64 else 1e-3
        x, y = work.data(size, outputs)
        self.table = work.numpy(work.data(200, seed=1)[0], x)
        self.expected = self.predict(peers.eigh(work, x, y, lams))
        self.arguments = x.astype(dtype), y.astype(dtype), lams.astype(dtype)
        # No method can do less than write the matrix and read it twice.
        self.floor = (
            size**2 * (rates()["entry"] + 2 * dtype().itemsize * rates()["read"])
            if size >= 4096
            else None
        )

    def predict(self, coef):
        return np.tensordot(np.asarray(coef, float), self.table, (1, 1))

    @functools.cached_property
    def peer(self):
        return peers.fastest(
            self.work, *self.arguments, self.predict, self.expected, self.tolerance
        )

    def row(self, label, target, call=None):
        seconds, coef = timed(call or (lambda: jc.fit(self.work.builtin, *self.arguments).coef))
        note = checked(self.predict(coef), self.expected, self.tolerance)
        name = f"{self.work.name}, T = {len(self.arguments[0])}, {label}"
        return Row(name, seconds, self.peer, target, floor=self.floor, note=note)

    def plain_row(self, label, target):
        return self.row(
            f"{label}, plain function",
            target,
            lambda: jc.fit(self.work.plain, *self.arguments).coef,
        )

    def jit_row(self, label, target):
        compiled = jax.jit(lambda *arguments: jc.fit(self.work.plain, *arguments).coef)
        return self.row(f"{label}, jit", target, functools.partial(compiled, *self.arguments))


def paths():
    for work, size, target in (
        (smooth(1), 1024, 10),
        (rough(10), 1024, 5),
        (smooth(1), 4096, 40),
        (rough(10), 4096, 15),
    ):
        cell = Cell(work, size, LAMS)
        yield (row := cell.row("32 λ", target))
        yield cell.plain_row("32 λ", target)
        if target == 40:
            seconds, coef = timed(functools.partial(peers.randomized, 24, work, *cell.arguments))
            checked(cell.predict(coef), cell.expected)
            yield row._replace(peer=("randomized_svd told the rank", seconds), target=2)


def cells():
    for work in smooth(1), rough(10):
        for size in 64, 256:
            cell, target = Cell(work, size, LAMS), 1 if size < 256 else 2
            yield from (
                cell.row("32 λ", target),
                cell.plain_row("32 λ", target),
                cell.jit_row("32 λ", target),
            )
        for size in 64, 256, 1024, 4096:
            cell, target = Cell(work, size, ONE), 1 if size < 256 else 2
            yield cell.row("one λ", target)
            if size <= 256:
                yield cell.jit_row("one λ", target)
        yield Cell(work, 1024, LAMS, dtype=np.float32).row("32 λ, float32", 2)
        yield Cell(work, 1024, np.geomspace(1e-6, 0.1, 1000)).row("1000 λ", 2)
        yield Cell(work, 1024, LAMS, (8,)).row("32 λ, 8 outputs", 2)
    yield Cell(rough(10), 1024, LAMS, (100,)).row("32 λ, 100 outputs", 2)
    for work in smooth(2), smooth(10), smooth(100), rough(1), rough(100):
        cell = Cell(work, 1024, LAMS)
        yield from (cell.row("32 λ", 2), cell.plain_row("32 λ", 2))


def interfaces():
    work = rough(10)
    cell = Cell(work, 1024, LAMS)
    x, y, _ = cell.arguments
    yield cell.jit_row("32 λ", 2)
    over_lams = jax.jit(
        jax.vmap(lambda x, y, lam: jc.fit(work.plain, x, y, lam).coef, (None, None, 0))
    )
    yield cell.row("32 λ by vmap", 2, lambda: over_lams(x, y, LAMS))

    xs, ys = map(np.stack, zip(*(work.data(256, seed=seed) for seed in range(32)), strict=True))
    batched = jax.jit(jax.vmap(lambda x, y: jc.fit(work.plain, x, y, LAMS).coef))
    seconds, coef = timed(lambda: batched(xs, ys))
    loop, expected = timed(
        lambda: [peers.eigh(work, *pair, LAMS) for pair in zip(xs, ys, strict=True)]
    )
    yield Row(
        f"{work.name}, 32 samples of T = 256 by vmap",
        seconds,
        ("NumPy eigh", loop),
        2,
        note=checked(coef, np.array(expected)),
    )

    model, x_new = jc.fit(work.builtin, x, y, LAMS), work.data(20_000, seed=2)[0]
    seconds, fitted = timed(lambda: model(x_new))
    theirs, expected = timed(lambda: np.asarray(model.coef) @ work.numpy(x_new, x).T)
    yield Row(
        f"{work.name}, predict 20,000 points",
        seconds,
        ("NumPy", theirs),
        2,
        note=checked(fitted, expected),
    )

    seconds, matrix = timed(lambda: jc.gram(work.builtin, jnp.asarray(x_new[:4096])))
    theirs, expected = timed(lambda: work.numpy(x_new[:4096], x_new[:4096]))
    yield Row(
        f"{work.name}, gram, T = 4096",
        seconds,
        ("SciPy cdist", theirs),
        2,
        floor=4096**2 * rates()["entry"],
        note=checked(matrix, expected),
    )
