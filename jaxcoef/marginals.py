"""Laws of the points. A fixed law gives i.i.d. samples; the others drift, or make rows depend."""

from ._sampling.dependence import Autoregressive
from ._sampling.drift import Contraction, CovariateShift, Mixture, Shift
from ._sampling.laws import (
    Beta,
    CubeImage,
    Law,
    Marginal,
    Sampler,
    Transformed,
    TruncatedNormal,
    Uniform,
)
from ._sampling.markov import Markov

__all__ = [
    "Autoregressive",
    "Beta",
    "Contraction",
    "CovariateShift",
    "CubeImage",
    "Law",
    "Marginal",
    "Markov",
    "Mixture",
    "Sampler",
    "Shift",
    "Transformed",
    "TruncatedNormal",
    "Uniform",
]
