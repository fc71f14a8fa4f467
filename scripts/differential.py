"""Random fits against a float64 SVD: each must be right or flagged, and no ordinary one refused.

python scripts/differential.py [cases] [seed] [form]

The form is "usual", "blocks" for Krylov's block passes, or "centres" for chosen centres.
"""

import collections
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jaxcoef as jc
from jaxcoef import kernels as k
from jaxcoef._core import hardware
from jaxcoef.solvers import Dense, Krylov, LowRank

ACCURACY = {np.float64: 1e-6, np.float32: 1e-3}
# lam / sup|k|^2 from which no fit by Dense or Krylov may be refused.
ORDINARY = {np.float64: 1e-12, np.float32: 1e-6}
SMOOTH = [
    k.Gaussian,
    lambda w: k.Gaussian(w) - 0.6 * k.Gaussian(3 * w),
    lambda w: k.Shifted(k.Gaussian(w), w / 2),
    lambda w: k.Tanh(0.2 / w**2, -0.5),
    lambda w: k.Polynomial(3, 0.1 / w**2, -1.0),
    k.Multiquadric,
]
ROUGH = [
    k.Laplace,
    k.Epanechnikov,
    k.TruncatedL1,
    lambda w: k.Holder(0.5, w),
    lambda w: k.Custom(lambda x, u: jnp.sign(x[0] - u[0]) * jnp.exp(-jnp.abs(x - u).sum() / w)),
]
SOLVERS = [None, Dense(), Krylov(store=False), LowRank()]


def structure(rng, form):
    """What a case compiles for."""
    solver = rng.choice(len(SOLVERS), p=[0.6, 0.25, 0.12, 0.03])
    low_rank = isinstance(SOLVERS[solver], LowRank)
    rows = 2048 if SOLVERS[solver] is None and rng.random() < 0.02 else 300
    if form == "blocks":
        solver, low_rank, rows = 2, False, 1024
    family = rng.integers(len(SMOOTH if low_rank else SMOOTH + ROUGH))
    return solver, rows, family, 1 if low_rank else rng.choice([1, 4]), rng.integers(2)


def case(rng, form):
    """The outcome for each lam, and the worst error as a fraction of the stated accuracy."""
    solver, rows, family, dim, is_double = structure(rng, form)
    solver, dtype = SOLVERS[solver], np.float64 if is_double else np.float32
    low_rank = isinstance(solver, LowRank)
    size = round(rows ** rng.random()) if rows == 300 else rng.integers(1000, rows)
    x_unit, y_unit, k_unit = 10.0 ** rng.uniform([-3, -10, -3], [3, 10, 3])

    x = rng.random((rows + 30, dim)) ** rng.choice([1, 3])
    if rng.random() < 0.2:
        x = x.round(1)
    y = (
        np.sin(6 * x[:rows, 0])
        + rng.choice([0, 0.3, 3]) * rng.standard_t(3, rows)
        + rng.choice([0, 5])
    )
    weights = (
        np.ones(rows)
        if rng.random() < 0.6
        else rng.exponential(size=rows) * (rng.random(rows) > 0.1)
    )
    x, y, weights = (
        (a * unit).astype(dtype) for a, unit in ((x, x_unit), (y, y_unit), (weights, 1))
    )
    width = x_unit * dim**0.5 * 10 ** rng.uniform(-1.3, 0.3)
    kernel = k_unit * (SMOOTH + ROUGH)[family](width)

    centres = (
        x[rng.integers(len(x), size=18 if rows == 300 else 100)] if form == "centres" else None
    )
    u = x[:rows] if centres is None else centres
    table = np.asarray(jc.gram(kernel, x.astype(float), u.astype(float)))
    table = table[:, :size] if centres is None else table
    mu = ORDINARY[dtype] ** rng.uniform(-0.1, 0.7 if form == "blocks" else 1.6, 4)
    lams = (mu * (np.abs(table).max() or 1) ** 2).astype(dtype)
    root = np.sqrt(weights[:size], dtype=float)
    u, s, vt = np.linalg.svd(root[:, None] * table[:size], full_matrices=False)
    coef = s / (s**2 + lams[:, None].astype(float) * table[:size].size) * (root * y[:size] @ u) @ vt
    expected = coef @ table.T

    if low_rank and centres is None:
        try:
            solver = solver.prepare(kernel, x, lams.max())
        except ValueError:
            return ["flagged"] * 4, 0.0
    model = _fit(
        kernel, x[:rows], y, lams, weights=weights, size=size, centres=centres, solver=solver
    )
    misses = np.abs(np.asarray(model(x)) - expected)
    seen = np.flatnonzero(weights[:size])
    scale = np.maximum(np.abs(expected).max(1), np.abs(y[:size]).max() or 1e-30)
    # Below the ordinary range, the SVD itself is only that accurate on the points that it has seen.
    worst = np.where(mu >= ORDINARY[dtype], misses.max(1), misses[:, seen].max(1, initial=0))
    ratios, ok = worst / (scale * ACCURACY[dtype]), np.asarray(model.ok)
    refused = ~ok & (mu >= ORDINARY[dtype] * max(weights.max(), 1)) & (not low_rank)
    outcomes = np.select([refused, ~ok, ratios <= 1], ["refused", "flagged", "right"], "wrong")
    return outcomes.tolist(), ratios[ok].max(initial=0)


_fit = jax.jit(jc.fit)


def run(cases=10_000, seed=0, form="usual"):
    tally, worst = collections.Counter(), 0.0
    # Cases that share a program run together, so that it compiles once.
    order = sorted(range(cases), key=lambda n: structure(np.random.default_rng([seed, n]), form))
    planned = hardware.current()._replace(slow_pass_entries=0 if form == "blocks" else 2**26)
    with jax.enable_x64(True), hardware.planned_for(planned):
        for done, number in enumerate(order, 1):
            outcomes, ratio = case(np.random.default_rng([seed, number]), form)
            tally.update(outcomes)
            worst = max(worst, ratio)
            if {"wrong", "refused"} & set(outcomes):
                print(
                    f"case {number}: {outcomes}, {ratio:.3g} times the stated accuracy", flush=True
                )
            if done % 100 == 0:
                # Each program holds memory maps, of which a process may have only so many.
                jax.clear_caches()
    return tally, worst


if __name__ == "__main__":
    tally, worst = run(*map(int, sys.argv[1:3]), *sys.argv[3:])
    print(f"{dict(tally)}; the worst error is {worst:.2g} of the stated accuracy")
    sys.exit(bool(tally["wrong"] or tally["refused"]))
