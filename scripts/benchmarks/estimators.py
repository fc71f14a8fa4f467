"""The other estimators, dependent rows, and the error that is predicted without sampling."""

import warnings
from functools import partial

import jax
import numpy as np
from differential_estimators import flow, huber, iterated, predicted

import jaxcoef as jc
from jaxcoef import estimators as e
from jaxcoef import marginals as m
from jaxcoef.solvers import Dense, Krylov, LowRank

from .report import Row, duration
from .tools import LAMS, checked, laplace, rough, smooth, timed

KEY = jax.random.key(0)
FILTERS = (e.Iterated(2), partial(iterated, 2)), (e.GradientFlow(), flow)
SOLVED = [
    (rough(10), 512, Dense()),
    (rough(10), 2048, Krylov()),
    (rough(10), 10_000, Krylov()),
    (smooth(1), 2048, LowRank()),
    (smooth(1), 2**18, LowRank()),
    (laplace(2), 2**16, LowRank(tol=1e-3)),
]


def beside_tikhonov(work, size, solver, lams, estimator, reference, target):
    x, y = work.data(size)
    if solver.streams:
        solver = solver.prepare(work.builtin, x, lams / 2)

    def fit(estimator):
        return jc.fit(work.builtin, x, y, lams, solver=solver, estimator=estimator)

    (plain, _), (seconds, model) = (timed(partial(fit, each)) for each in (None, estimator))
    note = ""
    if size <= 2048:
        right = predicted(reference, work.numpy, x, y, np.ones(size), lams[:1], x[:64])
        note = checked(model[0](x[:64]), right.ravel())
    name = f"{estimator.name}, {len(lams)} λ, {work.name}, T = {size:,}, {solver.name}"
    return Row(name, seconds, ("Tikhonov", plain), target, overhead=True, note=note)


def gaps(matrix, y, coef, lams):
    residuals = y - coef @ matrix.T
    pulls = 2 * np.abs(residuals @ matrix).max(1) / len(y)
    dual = residuals * np.minimum(1, lams / pulls)[:, None]
    return (residuals**2 - dual * (2 * y - dual)).mean(1) + lams * np.abs(coef).sum(1)


def lasso_path(work):
    """The peers are given the matrix. If none comes near our gap, the nearest one counts."""
    from celer import celer_path
    from sklearn import linear_model

    x, y = work.data(2000)
    matrix = np.asfortranarray(work.numpy(x, x))
    lams = 2 * np.abs(y @ matrix).max() / len(y) * np.geomspace(1, 1e-3, 32)
    seconds, model = timed(lambda: jc.fit(work.builtin, x, y, lams, estimator=e.Lasso()))

    def lars():
        options = {
            "method": "lasso",
            "alpha_min": lams[-1] / 2,
            "max_iter": 5000,
            "Gram": matrix.T @ matrix,
        }
        knots, _, coef = linear_model.lars_path(matrix, y, **options)
        return np.array([np.interp(-lams / 2, -knots, row) for row in coef])

    options = {"alphas": lams / 2, "tol": 5e-10}
    peers = {
        "LARS": lars,
        "descent": lambda: linear_model.lasso_path(
            matrix, y, max_iter=300, precompute=True, **options
        )[1],
        "celer": lambda: celer_path(matrix, y, "lasso", max_iter=5, max_epochs=200, **options)[1],
    }
    with warnings.catch_warnings(action="ignore"):
        runs = {name: timed(run, warm=False) for name, run in peers.items()}
    found = {name: gaps(matrix, y, coef.T, lams).max() for name, (_, coef) in runs.items()}
    ours = gaps(matrix, y, np.asarray(model.coef), lams).max()
    assert ours <= 1e-9 * np.mean(y**2)
    others = "; ".join(f"{name} {found[name]:.0e} in {duration(runs[name][0])}" for name in runs)
    # A peer that stopped early with a wrong answer is not the fastest.
    best = min(runs, key=lambda name: runs[name][0] if found[name] < 1e-4 else 1e9 * found[name])
    name = f"Lasso, 32 λ, {work.name}, T = 2000"
    return Row(name, seconds, (best, runs[best][0]), 2, note=f"gap {ours:.0e}; {others}")


def estimators():
    for solved in SOLVED:
        for pair in FILTERS:
            yield beside_tikhonov(*solved, LAMS[12:], *pair, 1.5)
    for solved in SOLVED:
        yield beside_tikhonov(*solved, LAMS[12:13], e.Huber(0.3), partial(huber, 0.3), 15)
    for work in smooth(1), laplace(1), rough(10):
        yield lasso_path(work)


def sampling():
    plain = smooth(1).problem()
    chain = [[0.9, 0.1, 0], [0.1, 0.8, 0.1], [0, 0.2, 0.8]]
    for dependent in (
        m.Autoregressive(plain.marginal, 0.9),
        m.Markov(chain, [1, 0, 0], trajectory=True),
    ):
        for size in 2**12, 2**20:
            times = [
                timed(partial(jc.sweep, KEY, problem, [size], LAMS, 16))[0] / 16
                for marginal in (dependent, plain.marginal)
                for problem in [jc.Problem(plain.kernel, plain.target, marginal, plain.noise)]
            ]
            name = f"one replicate, {type(dependent).__name__}, T = {size:,}"
            yield Row(name, times[0], ("independent rows", times[1]), 2, overhead=True)
    sizes = np.geomspace(1e3, 1e15, 13).round()
    for work in smooth(1), laplace(1), smooth(2), laplace(2):
        problem = work.problem()
        for name, marginal in ("i.i.d.", problem.marginal.limit), ("drift", problem.marginal):
            problem = jc.Problem(problem.kernel, problem.target, marginal, problem.noise)
            predict = partial(jc.theory.predicted_error, problem, sizes, LAMS)
            with warnings.catch_warnings(action="ignore"):
                (cold, _), (warm, errors) = (timed(predict, s, warm=False) for s in (1e-9, 1))
            note = f"cold {duration(cold)}; {np.isnan(errors).sum()} refused"
            yield Row(f"predicted_error, 13 × 32, {work.name}, {name}", warm, limit=1, note=note)
