"""The scikit-learn estimator, beside a grid search of the same size: 11 widths by 35 lam."""

import functools

from real_data import load, tuned_kernel_ridge

from jaxcoef.sklearn import CoefficientRegressor

from .report import Row, duration
from .tools import timed


def estimator():
    for name, size, target in ("diabetes", 331, None), ("co2", 2000, 3):
        x, y = (array[:size] for array in load(name))
        ours, theirs = (
            functools.partial(model.fit, x, y)
            for model in (CoefficientRegressor(), tuned_kernel_ridge(x, penalties=35))
        )
        (cold, _), (warm, model), (search, rival) = (
            timed(fit, 1e-9, warm=False) for fit in (ours, ours, theirs)
        )
        scores = f"R² on those rows {model.score(x, y):.3f} and {rival.score(x, y):.3f}"
        yield Row(
            f"CoefficientRegressor, {name}, T = {size}",
            warm,
            ("GridSearchCV", search),
            target,
            note=f"cold {duration(cold)}; {scores}",
        )
