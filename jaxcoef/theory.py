"""The objects of the theory as numbers. They run on the host in float64, and return NumPy.

A function that takes a `Problem` takes its `Operators` too, which saves building them again.
"""

from ._fitting.estimators import KernelRidge
from ._theory.assumptions import assumptions
from ._theory.bounds import Bounds, HypothesisError
from ._theory.constants import Constants
from ._theory.decomposition import Decomposition
from ._theory.holder import dual_norm, holder_norm
from ._theory.host import Constant
from ._theory.noise_average import NoiseAverage
from ._theory.operators import Operators
from ._theory.population import (
    effective_dimension,
    intermediate,
    measure_error,
    operator_gap,
    regularization_error,
    regularized,
    singular_values,
)
from ._theory.predicted import predicted_best_lam, predicted_error
from ._theory.rates import (
    Schedule,
    spectral_problem,
    spectral_schedule,
    theorem_5_schedule,
    theorem_7_schedule,
)

__all__ = [
    "Bounds",
    "Constant",
    "Constants",
    "Decomposition",
    "HypothesisError",
    "KernelRidge",
    "NoiseAverage",
    "Operators",
    "Schedule",
    "assumptions",
    "dual_norm",
    "effective_dimension",
    "holder_norm",
    "intermediate",
    "measure_error",
    "operator_gap",
    "predicted_best_lam",
    "predicted_error",
    "regularization_error",
    "regularized",
    "singular_values",
    "spectral_problem",
    "spectral_schedule",
    "theorem_5_schedule",
    "theorem_7_schedule",
]
