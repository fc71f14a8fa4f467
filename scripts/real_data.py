"""`CoefficientRegressor()` on raw public tables, beside tuned peers.

    python scripts/real_data.py [--splits 5] [--rows 500] [--coverage SEEDS] [names]

The tables come with scikit-learn, statsmodels, plotnine and vega_datasets.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import load_diabetes, make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV, KFold, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

from jaxcoef.sklearn import CoefficientRegressor

# The package, the target, and the columns that would give it away or are only names.
TABLES = {
    "diabetes": ("sklearn", "target", []),
    "engel": ("statsmodels", "foodexp", []),
    "co2": ("statsmodels", "co2", []),
    "cars": ("vega", "Miles_per_Gallon", ["Name"]),
    "diamonds": ("plotnine", "price", []),
    # No default was chosen on these five.
    "fair": ("statsmodels", "rate_marriage", []),
    "penguins": ("plotnine", "body_mass_g", []),
    "seattle_weather": ("vega", "temp_max", []),
    "txhousing": ("plotnine", "sales", ["city", "volume"]),
    "grunfeld": ("statsmodels", "invest", []),
}


def load(name):
    """Dates are seconds, and categories are their codes."""
    import plotnine.data
    import statsmodels.datasets
    import vega_datasets

    package, target, dropped = TABLES[name]
    frame = {
        "sklearn": lambda: load_diabetes(as_frame=True, scaled=False).frame,
        "statsmodels": lambda: getattr(statsmodels.datasets, name).load_pandas().data,
        "plotnine": lambda: getattr(plotnine.data, name),
        "vega": lambda: getattr(vega_datasets.local_data, name)(),
    }[package]()
    frame = frame.reset_index(drop=name != "co2").drop(columns=dropped).dropna()

    def numbers(column):
        if pd.api.types.is_datetime64_any_dtype(column):
            return column.to_numpy("datetime64[s]").astype(float)
        return column if pd.api.types.is_numeric_dtype(column) else pd.Categorical(column).codes

    y = frame.pop(target).to_numpy(float)
    return np.column_stack([numbers(frame[column]) for column in frame]).astype(float), y


def standardized(model):
    return TransformedTargetRegressor(
        make_pipeline(StandardScaler(), model), transformer=StandardScaler()
    )


def gammas(x, widths):
    """For these multiples of the median distance."""
    distance = np.median(pdist(np.unique(StandardScaler().fit_transform(x)[:1000], axis=0)))
    return 0.5 / (distance * np.asarray(widths)) ** 2


def tuned(model, **grid):
    folds = KFold(5, shuffle=True, random_state=0)
    return standardized(GridSearchCV(model, grid, cv=folds, scoring="neg_mean_squared_error"))


def models(x):
    gamma = gammas(x, 2.0 ** np.arange(-7, 4))
    process = ConstantKernel() * RBF(np.ones(x.shape[1])) + WhiteKernel(0.1)
    return {
        "jaxcoef": CoefficientRegressor(),
        "KernelRidge": tuned(
            KernelRidge(kernel="rbf"), gamma=gamma, alpha=np.geomspace(1e-6, 10, 8)
        ),
        "SVR": tuned(SVR(epsilon=0.05), gamma=gamma, C=[1, 10, 100]),
        "GP": standardized(GaussianProcessRegressor(process)),
        "boosting": HistGradientBoostingRegressor(),
    }


def splits(name, count, rows, share=0.75):
    x, y = load(name)
    train = min(rows, int(share * len(y)))
    for seed in range(count):
        test = min(len(y) - train, 5000)
        yield train_test_split(x, y, train_size=train, test_size=test, random_state=seed)


def accuracy(name, count, rows):
    scores = [
        [model.fit(x, y).score(x_new, y_new) for model in models(x).values()]
        for x, x_new, y, y_new in splits(name, count, rows)
    ]
    cells = (f"{np.median(s):.3f} ({s.min():.2f})" for s in np.transpose(scores))
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def coverage(seeds):
    """Of 90% intervals, on Friedman's first problem."""
    for rows, features in (40, 5), (150, 10), (320, 25):
        cells = []
        for df in 1e9, 2.5:
            covered = []
            for seed in range(seeds):
                x, y = make_friedman1(rows + 1000, features, random_state=seed)
                y += np.random.default_rng(seed).standard_t(df, len(y))
                low, high = (
                    CoefficientRegressor().fit(x[:rows], y[:rows]).predict_interval(x[rows:])
                )
                covered.append(np.mean((low <= y[rows:]) & (y[rows:] <= high)))
            cells.append(f"{np.mean(covered):.1%} ± {np.std(covered) / seeds**0.5:.1%}")
        print(f"| {rows} | {features} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TABLES))
    parser.add_argument("--splits", type=int, default=5)
    parser.add_argument("--rows", type=int, default=500, help="the most rows to fit on")
    parser.add_argument("--coverage", type=int, metavar="SEEDS", help="check the intervals instead")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if arguments.coverage:
        coverage(arguments.coverage)
        parser.exit()
    print(f"The median R², and the worst, for {', '.join(models(np.eye(2)))}")
    for name in arguments.names:
        accuracy(name, arguments.splits, arguments.rows)
