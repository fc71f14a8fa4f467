"""Coefficient-regularized kernel least squares, for any kernel and for drifting samples."""

from . import kernels, marginals, noise, solvers
from ._core.status import Status
from ._fitting.fit import fit
from ._fitting.model import Model
from ._kernels.gram import gram
from ._montecarlo.errors import expected_error, l2_error
from ._sampling.problem import Problem, sample
from ._studies.result import Comparison, Sweep, load
from ._studies.sweep import sweep

__version__ = "0.1.0"

__all__ = [
    "Comparison",
    "Model",
    "Problem",
    "Status",
    "Sweep",
    "expected_error",
    "fit",
    "gram",
    "kernels",
    "l2_error",
    "load",
    "marginals",
    "noise",
    "sample",
    "solvers",
    "sweep",
]
