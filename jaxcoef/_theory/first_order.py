"""The fit to first order in the sample, and the expected norm of its error.

In the singular functions `phi` and `psi` of the mean marginal, let `c` be the target's
coefficients, `F(s**2)` the share of each that the filter keeps, and `D` the divided differences of
`F`. The fit's coefficient `j` is `F[j] c[j]`, plus the mean over the rows of

    phi[j] * (F[j] * (y - c @ phi) + s[j]**2 * D[j] @ (c * phi))
    + s[j] * psi[j] * D[j] @ (s * c * psi)

less its expectation. The first term comes from the row, and the second from its centre. So the
error is nearly Gaussian, and its expected norm is one integral of its square's Laplace transform.
"""

from typing import NamedTuple

import numpy as np

from .._core.filters import Filter
from .landmarks import Basis, Landmarks

# Modes down to this fraction of `lam` are followed in full. Others give only their variances.
_HEAD, _FEWEST = 0.2, 24
# For the trapezoid rule in the logarithm of the transform's variable.
_STEP = 0.5
_TIMES = np.exp(np.arange(-14, 28, _STEP))


class Estimate(NamedTuple):
    """For each size."""

    error: np.ndarray
    # The share of the squared error that the sample's randomness gives.
    random: np.ndarray
    # The mean leverage of a row, weighted by its part in the squared error.
    leverage: np.ndarray
    # What the noise's heavy tails take from the Gaussian value, as a fraction of it.
    shortfall: np.ndarray


class FirstOrder:
    """For the sizes that share one mean marginal, and each `lam` from the `least`."""

    def __init__(self, landmarks: Landmarks, basis: Basis, filter: Filter, least: float) -> None:
        self._basis, self._filter, self._jumps = basis, filter, landmarks.jumps
        self._target, self._variance = landmarks.target, landmarks.variance
        self._limit = landmarks.limit
        weights, _, left, right = basis
        self._coefficients = weights * self._target @ left
        self._squares = left**2, right**2
        self._norms = self._limit @ self._squares[0]
        self._spreads = weights * self._variance @ self._squares[0]
        leading = left[:, : self.head(least)]
        self._noise = leading.T * (weights * self._variance) @ leading
        self._overlap = leading.T * self._limit @ leading

    def head(self, lam: float) -> int:
        squares = self._basis.values**2
        is_large = squares * np.maximum(self._norms, 1) >= _HEAD * min(lam, squares[0])
        return max(int(np.flatnonzero(is_large)[-1]) + 1, min(len(squares), _FEWEST))

    def estimate(self, sizes: np.ndarray, lam: float, head: int, squared: bool) -> Estimate:
        weights, s, left, _ = self._basis
        kept = -np.expm1(self._filter.log_left(s**2 / lam))
        bias = left @ (kept * self._coefficients) - self._target
        terms, by_point = self._influence(lam, kept, head)
        mean, noise = weights @ terms, np.outer(kept[:head], kept[:head])
        covariance = terms.T * weights @ terms - np.outer(mean, mean)
        covariance += noise * self._noise[:head, :head]
        rest = weights @ by_point + (kept**2 * self._norms * self._spreads)[head:].sum()

        # In coordinates that are orthonormal under `rho`, and in which the covariance is diagonal.
        masses, axes = np.linalg.eigh(self._overlap[:head, :head])
        roots = np.sqrt(np.maximum(masses, 1e-14 * masses[-1]))
        variances, turn = np.linalg.eigh(roots[:, None] * (axes.T @ covariance @ axes) * roots)
        means = (self._limit * bias @ left[:, :head]) @ axes / roots @ turn
        variances = np.maximum(variances, 0) / sizes[:, None]

        random = variances.sum(1) + rest / sizes
        total = self._limit @ bias**2 + random
        unit = np.maximum(total, np.finfo(float).tiny)
        noisy = self._variance * (self._squares[0] @ (kept**2 * self._norms))
        by_point += noisy + terms**2 @ self._norms[:head]
        parts = self._limit * bias**2 + weights * by_point / sizes[:, None]
        leverages = np.maximum(*(side @ kept for side in self._squares)) / sizes[:, None]
        leverage = (np.minimum(leverages, 1) * parts).sum(1) / np.maximum(parts.sum(1), unit)
        if squared:
            return Estimate(total, random / unit, leverage, 0 * total)
        shares = weights @ noisy / sizes / unit
        shortfall = self._jumps.shortfall(shares, sizes) if self._jumps else 0 * total
        ratio = _mean_root(means**2 / unit[:, None], variances / unit[:, None])
        return Estimate(
            np.sqrt(total) * ratio * (1 - shortfall), random / unit, leverage, shortfall
        )

    def _influence(self, lam: float, kept: np.ndarray, head: int) -> tuple[np.ndarray, np.ndarray]:
        """A noiseless row's term in each leading mode, and the squared norm of the others."""
        s, c = self._basis.values[:head], self._coefficients[:head]
        left, right = self._basis.left[:, :head], self._basis.right[:, :head]
        slopes = _differences(self._filter, np.append(s**2, 0.0), s**2, lam)
        of_centre = right @ (slopes * s * c).T
        of_row = left @ (slopes[:-1] * c * s[:, None] ** 2).T
        of_row += np.outer(self._target - left @ c, kept[:head])
        others = self._squares[1][:, head:] @ (self._basis.values**2 * self._norms)[head:]
        return left * of_row + right * s * of_centre[:, :-1], others * of_centre[:, -1] ** 2


def _differences(filter: Filter, rows: np.ndarray, columns: np.ndarray, lam: float) -> np.ndarray:
    # Moved a little apart, equal values give the slope.
    low = np.minimum.outer(rows, columns) / lam
    high = np.maximum.outer(rows, columns) / lam * (1 + 1e-6) + 1e-100
    first, second = filter.log_left(low), filter.log_left(high)
    return np.exp(first) * np.expm1(second - first) / ((low - high) * lam)


def _mean_root(squares: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """`E sqrt(S)`, where `S` has mean 1, and is a constant plus the squares of normal variables."""
    constant = np.maximum(1 - (squares + variances).sum(1), 0)
    widening = 2 * variances[..., None] * _TIMES
    logs = (np.log1p(widening) / 2 + squares[..., None] * _TIMES / (1 + widening)).sum(1)
    change = np.exp(-_TIMES) - np.exp(-logs - np.outer(constant, _TIMES))
    return 1 + change @ _TIMES**-0.5 * _STEP / (2 * np.sqrt(np.pi))
