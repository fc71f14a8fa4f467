"""`CoefficientRegressor()` on raw data, beside a tuned RBF `KernelRidge`.

python scripts/real_data.py [--splits 20] [names]
"""

import argparse
import resource
import time

import numpy as np
import statsmodels.datasets
from scipy.spatial.distance import pdist
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import load_diabetes
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, KFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from jaxcoef.sklearn import CoefficientRegressor


def load(name):
    if name == "diabetes":
        return load_diabetes(return_X_y=True, scaled=False)
    frame = getattr(statsmodels.datasets, name).load_pandas().data.dropna()
    if name == "co2":
        seconds = frame.index.to_numpy("datetime64[s]").astype(float)
        return seconds[:, None], frame["co2"].to_numpy()
    target = {"engel": "foodexp", "randhie": "mdvis"}[name]
    return frame.drop(columns=target).to_numpy(float), frame[target].to_numpy(float)


def tuned_kernel_ridge(x, penalties=8):
    """Standardized like ours, over the same 11 widths."""
    distance = np.median(pdist(np.unique(StandardScaler().fit_transform(x), axis=0)[::2]))
    grid = {
        "gamma": 0.5 / (distance * 2.0 ** np.arange(-7, 4)) ** 2,
        "alpha": np.geomspace(1e-6, 10, penalties),
    }
    folds = KFold(5, shuffle=True, random_state=0)
    search = GridSearchCV(
        KernelRidge(kernel="rbf"), grid, cv=folds, scoring="neg_mean_squared_error"
    )
    return TransformedTargetRegressor(
        make_pipeline(StandardScaler(), search), transformer=StandardScaler()
    )


def accuracy(name, splits, rows):
    x, y = load(name)
    scores = []
    for seed in range(splits):
        train = min(rows, int(0.75 * len(y)))
        x_fit, x_test, y_fit, y_test = train_test_split(x, y, train_size=train, random_state=seed)
        models = CoefficientRegressor(), tuned_kernel_ridge(x_fit)
        scores.append([model.fit(x_fit, y_fit).score(x_test, y_test) for model in models])
    (ours, theirs), (our_worst, their_worst) = np.median(scores, 0), np.min(scores, 0)
    print(
        f"{name}, {train} rows: median R² {ours:.4f}, KernelRidge {theirs:.4f}; "
        f"worst {our_worst:.3f} and {their_worst:.3f}",
        flush=True,
    )


def memory():
    x, y = load("randhie")
    started = time.perf_counter()
    CoefficientRegressor().fit(x, y)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"all {len(y)} rows of randhie: {time.perf_counter() - started:.0f} s, {peak:.1f} GiB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    everything = ["memory", "engel", "diabetes", "co2", "randhie"]
    parser.add_argument("names", nargs="*", default=everything)
    parser.add_argument("--splits", type=int, default=20)
    parser.add_argument("--rows", type=int, default=600, help="the most rows to fit on")
    arguments = parser.parse_args()
    for name in arguments.names:
        if name == "memory":
            memory()
        else:
            accuracy(name, arguments.splits, arguments.rows)
