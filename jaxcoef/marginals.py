"""Laws of the points. A fixed law gives i.i.d. samples; the others drift towards a limit."""

from ._sampling.drift import Contraction, Mixture, Shift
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
    "Beta",
    "Contraction",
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
