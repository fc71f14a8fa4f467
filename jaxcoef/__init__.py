"""Coefficient-regularized kernel least squares, for any kernel and for drifting samples."""

from . import estimators, kernels, marginals, measures, noise, solvers, theory
from ._core.status import Status
from ._fitting.fit import fit
from ._fitting.model import Model
from ._fitting.positive import keep_positive
from ._fitting.predictor import Predictor
from ._fitting.scale import lam_floor
from ._fitting.scores import gcv_error, loo_error
from ._fitting.select import select
from ._kernels.gram import gram
from ._montecarlo.expected_error import expected_error
from ._montecarlo.l2_error import l2_error
from ._sampling.problem import Problem, sample
from ._studies.comparison import Comparison
from ._studies.load import load
from ._studies.result import Sweep
from ._studies.sweep import sweep
from ._studies.tune import tune

__version__ = "0.3.0"

__all__ = [
    "Comparison",
    "Model",
    "Predictor",
    "Problem",
    "Status",
    "Sweep",
    "estimators",
    "expected_error",
    "fit",
    "gcv_error",
    "gram",
    "keep_positive",
    "kernels",
    "l2_error",
    "lam_floor",
    "load",
    "loo_error",
    "marginals",
    "measures",
    "noise",
    "sample",
    "select",
    "solvers",
    "sweep",
    "theory",
    "tune",
]
