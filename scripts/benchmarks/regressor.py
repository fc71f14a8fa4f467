"""The scikit-learn estimator on the raw `diamonds` table, beside searches of its peers."""

import functools
import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from real_data import gammas, splits, standardized, tuned
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline

from jaxcoef.sklearn import CoefficientRegressor

from .report import Row, duration
from .tools import timed

WIDTHS = 2.0 ** np.arange(-1, 4)


def kernel_ridge(x, y):
    grid = {"gamma": gammas(x, WIDTHS), "alpha": np.geomspace(1e-5, 1e-1, 5)}
    return tuned(KernelRidge(kernel="rbf"), **grid).fit(x, y)


def nystroem(x, y):
    """One fit for each width, chosen by its own leave-one-out score."""

    def at(gamma):
        features = Nystroem(gamma=gamma, n_components=1000, random_state=0)
        return standardized(make_pipeline(features, RidgeCV(np.geomspace(1e-7, 10, 9)))).fit(x, y)

    return max(map(at, gammas(x, WIDTHS)), key=lambda model: model.regressor_[-1][-1].best_score_)


def ours(x, y):
    return CoefficientRegressor().fit(x, y)


def boosting(x, y):
    return HistGradientBoostingRegressor().fit(x, y)


def run(fit, rows):
    """The seconds of a first fit, its R² on other rows, and the process's peak in GiB."""
    x, x_new, y, y_new = next(splits("diamonds", 1, rows, share=0.95))
    seconds, model = timed(functools.partial(fit, x, y), 1e-9, warm=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return seconds, model.score(x_new, y_new), peak


def regressor():
    context = multiprocessing.get_context("spawn")
    for rows, name, peer in (3000, "GridSearchCV", kernel_ridge), (51_000, "Nystroem", nystroem):
        with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
            own, other, trees = pool.map(run, [ours, peer, boosting], [rows] * 3)
        note = (
            f"R² {own[1]:.4f} and {other[1]:.4f}; {own[2]:.1f} and {other[2]:.1f} GiB; "
            f"boosting {trees[1]:.4f} in {duration(trees[0])}"
        )
        yield Row(
            f"CoefficientRegressor, diamonds, {rows:,} rows", own[0], (name, other[0]), 2, note=note
        )
