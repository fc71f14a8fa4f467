"""Random fits by the other estimators against NumPy: each must be right or flagged.

python scripts/differential_estimators.py [cases] [seed]

Each reference takes `(gram, x, y, weights, lam, centres)`, for one output and one `lam`, and gives
the centres and their coefficients.
"""

import collections
import sys
from functools import partial

import jax
import numpy as np
from differential import ACCURACY, ROUGH, SMOOTH

import jaxcoef as jc
from jaxcoef import estimators as e
from jaxcoef.solvers import Dense, Krylov, LowRank


def filtered(gain, gram, x, y, weights, lam, centres=None):
    centres = x if centres is None else centres
    root, unit = np.sqrt(weights), np.sqrt(len(x) * len(centres))
    u, s, vt = np.linalg.svd(root[:, None] * gram(x, centres) / unit, full_matrices=False)
    return centres, gain(s**2 + 1e-200, lam) * s * (root * y @ u) @ vt / unit


tikhonov = partial(filtered, lambda s, lam: 1 / (s + lam))
flow = partial(filtered, lambda s, lam: -np.expm1(-s / lam) / s)


def iterated(order, gram, x, y, weights, lam, centres=None):
    coef = 0
    for _ in range(order):
        u, more = tikhonov(gram, x, y, weights, lam, centres)
        coef, y = coef + more, y - gram(x, u) @ more
    return u, coef


def ridge(gram, x, y, weights, lam, centres=None):
    matrix = weights[:, None] * gram(x, x) + lam * len(x) * np.eye(len(x))
    return x, np.linalg.solve(matrix, weights * y)


def nystrom(count, gram, x, y, weights, lam, centres=None):
    count = min(count, len(x))
    rows = (2 * np.arange(count) + 1) * len(x) // (2 * count)
    return tikhonov(gram, x, y, weights, lam, x[rows])


def huber(scale, gram, x, y, weights, lam, centres=None):
    """Reweighted least squares, which converges slowly and surely."""
    u = x if centres is None else centres
    left, s, vt = np.linalg.svd(gram(x, u), full_matrices=False)
    penalty = lam * len(x) * len(u)
    kept = s > 1e-9 * min(s[0], penalty**0.5)
    # In these coordinates the normal equations are well conditioned.
    unit = np.sqrt(s[kept] ** 2 + penalty)
    features, z = left[:, kept] * s[kept] / unit, 0 * unit
    for _ in range(20_000):
        rows = features.T * weights * scale / np.maximum(np.abs(y - features @ z), scale)
        last, z = z, np.linalg.solve(rows @ features + np.diag(penalty / unit**2), rows @ y)
        if np.abs(z - last).max() <= 1e-12 * np.abs(z).max():
            break
    return u, z / unit @ vt[kept]


def weighted(weight, inner, gram, x, y, weights, lam, centres=None):
    return inner(gram, x, y, weights * weight(x.T), lam, centres)


def averaged(parts, inner, gram, x, y, weights, lam, centres=None):
    rows = [np.arange(first, len(x), parts) for first in range(min(parts, len(x)))]
    fits = [inner(gram, x[i], y[i], weights[i], lam, centres) for i in rows]
    coef = [coef * len(i) / len(x) for (_, coef), i in zip(fits, rows, strict=True)]
    return np.vstack([u for u, _ in fits]), np.hstack(coef)


def predicted(reference, gram, x, y, weights, lams, points, centres=None):
    """Of shape `(lams, points, outputs)`."""

    def one(lam, y):
        u, coef = reference(gram, x, y, weights, lam, centres)
        return gram(points, u) @ coef

    return np.array([[one(lam, v) for v in y.reshape(len(y), -1).T] for lam in lams]).swapaxes(1, 2)


def ramp(x):
    return 0.2 + x[0] ** 2


def estimator_of(rng):
    """An estimator and its reference."""
    order, scale = int(rng.choice([2, 3, 40])), float(rng.choice([0.03, 0.4]))
    estimator, reference = [
        (e.Iterated(order), partial(iterated, order)),
        (e.GradientFlow(), flow),
        (e.Huber(scale), partial(huber, scale)),
        (e.Tikhonov(), tikhonov),
        (e.KernelRidge(), ridge),
        (e.Nystrom(12), partial(nystrom, 12)),
    ][kind := rng.choice(6, p=[0.25, 0.25, 0.3, 0.1, 0.05, 0.05])]
    for _ in range(rng.choice(3, p=[0.6, 0.3, 0.1]) or kind > 2):
        if rng.random() < 0.5:
            estimator, reference = e.Weighted(ramp, estimator), partial(weighted, ramp, reference)
        else:
            estimator, reference = e.Averaged(3, estimator), partial(averaged, 3, reference)
    return estimator, reference


def case(rng):
    """A description, the outcome for each lam, and the worst error over the stated accuracy."""
    estimator, reference = estimator_of(rng)
    solver = [None, Dense(), Krylov(store=False), LowRank()][rng.integers(4)]
    dtype, is_low_rank = (
        [np.float64, np.float32][int(rng.random() < 0.25)],
        isinstance(solver, LowRank),
    )
    dim, outputs = 1 if is_low_rank else rng.choice([1, 4]), rng.choice([1, 1, 2])
    families = SMOOTH if is_low_rank else SMOOTH + ROUGH
    family = 0 if estimator.power == 1 else rng.integers(len(families))
    kernel = 10 ** rng.uniform(-2, 2) * families[family](dim**0.5 * 10 ** rng.uniform(-1, 0))
    x = rng.random((180, dim)).astype(dtype)
    noise = rng.choice([0, 0.3]) * rng.standard_t(rng.choice([1.2, 5]), (150, outputs))
    y, size = (np.sin(6 * x[:150, :1]) + noise).astype(dtype), round(150 ** rng.random() ** 0.3)
    weights = rng.exponential(size=150).astype(dtype) if rng.random() < 0.3 else None
    centres = x[-20:] if estimator.takes_centres and rng.random() < 0.25 else None

    def gram(x, u):
        return table[np.ix_(*(np.argmax((v[:, None] == points).all(2), 1) for v in (x, u)))]

    points = x.astype(float)
    table = np.asarray(jc.gram(kernel, points))
    least = 1e-8 if dtype is np.float64 else 1e-3
    lams = (np.abs(table).max() ** estimator.power * least ** rng.random(3)).astype(dtype)
    known = (
        points[:size],
        y[:size].astype(float),
        np.ones(size) if weights is None else weights[:size],
    )
    expected = predicted(reference, gram, *known, lams.astype(float), points, centres)
    label = f"{estimator.name}, {solver and solver.name}, {dtype.__name__}, T = {size}"
    if is_low_rank and centres is None:
        try:
            solver = solver.prepare(kernel, x, estimator.as_solved(size, lams)[1])
        except ValueError:
            return label, ["flagged"] * 3, 0.0
    options = {"weights": weights, "size": size, "centres": centres, "solver": solver}
    model = _fit(kernel, x[:150], y, lams, estimator=estimator, **options)
    ok, misses = np.asarray(model.ok), np.abs(np.asarray(model(x)) - expected).max((1, 2))
    ratios = misses / np.maximum(np.abs(expected).max((1, 2)), 1) / ACCURACY[dtype]
    outcomes = np.select([~ok, ratios <= 1], ["flagged", "right"], "wrong")
    return label, outcomes.tolist(), ratios[ok].max(initial=0)


_fit = jax.jit(jc.fit)


def run(cases=300, seed=0):
    tally, worst = collections.Counter(), 0.0
    with jax.enable_x64(True):
        for number in range(cases):
            label, outcomes, ratio = case(np.random.default_rng([seed, number]))
            tally.update(outcomes)
            worst = max(worst, ratio)
            if set(outcomes) != {"right"}:
                print(f"case {number}, {label}: {outcomes}, {ratio:.3g} times", flush=True)
            if number % 20 == 19:
                jax.clear_caches()
    return tally, worst


if __name__ == "__main__":
    tally, worst = run(*map(int, sys.argv[1:3]))
    print(f"{dict(tally)}; the worst error is {worst:.2g} of the stated accuracy")
    sys.exit(bool(tally["wrong"]))
