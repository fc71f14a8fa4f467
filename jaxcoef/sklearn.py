"""A scikit-learn estimator. It needs the `sklearn` extra."""

from ._estimator.regressor import CoefficientRegressor

__all__ = ["CoefficientRegressor"]
