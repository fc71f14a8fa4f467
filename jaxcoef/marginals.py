"""Laws of the points. A fixed law gives i.i.d. samples; the others drift towards a limit."""

from ._sampling.drift import Contraction, Mixture, Shift
from ._sampling.laws import Beta, Sampler, Transformed, TruncatedNormal, Uniform
from ._sampling.markov import Markov

__all__ = [
    "Beta",
    "Contraction",
    "Markov",
    "Mixture",
    "Sampler",
    "Shift",
    "Transformed",
    "TruncatedNormal",
    "Uniform",
]
