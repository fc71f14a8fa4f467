"""What rare, large noise takes from the Gaussian value of an expected error.

A row that adds `u` to a squared error of 1 adds `sqrt(1 + u) - 1` to the error. The Gaussian value
counts `u / 2` for it, which is too much if `u` is not small.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy import special

from .._sampling.noise import LogNormal, Noise, Pareto, StudentT

_STEP = 0.02


class Jumps(NamedTuple):
    """A quadrature rule for the noise's square, over its variance."""

    squares: np.ndarray
    chances: np.ndarray

    def shortfall(self, shares: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """As a fraction of the error, if the noise gives these shares of its square."""
        half = np.outer(shares / sizes, self.squares) / 2
        lost = sizes * ((half**2 / (1 + half + np.sqrt(1 + 2 * half))) @ self.chances)
        # Variance from beyond the rule is lost whole.
        return lost + shares * max(1 - self.squares @ self.chances, 0) / 2


def jumps_of(noise: Noise | None) -> Jumps | None:
    """None for light tails."""
    # The midpoint rule in the square root of `-log(chance)`.
    roots = np.arange(_STEP / 2, 12, _STEP)
    beyond = np.exp(-(roots**2))
    match noise:
        case StudentT():
            values = special.stdtrit(noise.df, beyond / 2)
        case Pareto():
            values = np.expm1(roots**2 / noise.shape) - 1 / (noise.shape - 1)
        case LogNormal():
            values = np.exp(-noise.sigma * special.ndtri(beyond)) - np.exp(noise.sigma**2 / 2)
        case _:
            return None
    return Jumps(values**2 / float(noise.standard_variance()), 2 * _STEP * roots * beyond)
