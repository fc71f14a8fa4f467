"""Putting raw columns on one scale, so that no cell and no tail decides it."""

from typing import Any, NamedTuple

import numpy as np

# A cell is wild if it lies this many times the range of the middle 90% beyond that range.
_WILD = 2.0
# A column is skewed if one side of that range is this many times as long as the other.
_SKEWED = 2.5


def quantiles(x: np.ndarray, weights: np.ndarray, shares: Any) -> np.ndarray:
    """Values of `x` itself, so that a weight acts like as many repeats."""
    return np.quantile(x, shares, 0, weights=weights, method="inverted_cdf")


class Scaling(NamedTuple):
    """A rising map of each column. For a tame column, it is the usual standardization."""

    mean: Any = 0.0
    # Infinite for a constant column.
    deviation: Any = 1.0
    # Beyond these, a column grows only like a logarithm.
    fences: Any = (-np.inf, np.inf)
    # Before all that, a skewed column goes through `asinh((x - origin) / knee)`.
    origin: Any = 0.0
    knee: Any = np.inf

    @classmethod
    def of(cls, x: np.ndarray, weights: np.ndarray, *bend: np.ndarray) -> Scaling:
        bender = cls(0.0, 1.0, (-np.inf, np.inf), *bend)
        bent = bender(x)
        bulk = np.array([_bulk(column, weights) for column in x.T]).T
        low, high = bender(bulk)
        # Where nearly all rows agree, the others are a rare category.
        room = np.where(_is_rounding(x, *bulk), np.inf, high - low)
        fences = low - _WILD * room, high + _WILD * room
        tame = weights[:, None] * ((bent >= fences[0]) & (bent <= fences[1]))
        mean = np.average(bent, 0, tame)
        # In units of the range, so that no square overflows.
        offsets = np.clip(bent, *fences) - mean
        unit = np.where(offsets.any(0), np.abs(offsets).max(0), 1)
        deviation = unit * np.sqrt(np.average((offsets / unit) ** 2, 0, tame))
        is_constant = _is_rounding(x, x.min(0), x.max(0)) | (deviation == 0)
        return cls(mean, np.where(is_constant, np.inf, deviation), fences, *bend)

    @classmethod
    def unskewed(cls, x: np.ndarray, weights: np.ndarray) -> Scaling | None:
        """With the long tail of each skewed column drawn in, if there is such a column."""
        origin, knee = np.zeros(x.shape[1]), np.full(x.shape[1], np.inf)
        for j, column in enumerate(x.T):
            # By distinct values, so that a flag is not skewed and a mass at 0 hides nothing.
            ends = np.quantile(values := np.unique(column), [0.02, 0.25, 0.5, 0.75, 0.98])
            for first, near, middle, _, last in ends, ends[::-1]:
                is_long = abs(last - middle) > _SKEWED * abs(middle - first)
                if len(values) > 8 and is_long and near != first:
                    origin[j], knee[j] = first, abs(near - first)
        return cls.of(x, weights, origin, knee) if np.isfinite(knee).any() else None

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if np.isfinite(self.knee).any():
            x = np.where(np.isfinite(self.knee), np.arcsinh((x - self.origin) / self.knee), x)
        inside = np.clip(x, *self.fences)
        beyond = (x - inside) / self.deviation
        return (inside - self.mean) / self.deviation + np.sign(beyond) * np.log1p(np.abs(beyond))


def _bulk(column: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Its middle 90%. By distinct values, a mark such as 999 counts once however often it comes."""
    if len(values := np.unique(column)) < 5:
        return quantiles(column, weights, [0.05, 0.95])
    dropped = max(len(values) // 20, 1)
    return values[[dropped, -1 - dropped]]


def _is_rounding(x: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Whether this range of each column is lost in the precision that the column came in."""
    with np.errstate(over="ignore"):
        was_single = (x == x.astype(np.float32)).all(0) & (np.abs(high) < 2**16)
    unit = np.where(was_single, 8 * np.finfo(np.float32).eps, 64 * np.finfo(float).eps)
    return high - low <= unit * np.maximum(np.abs(low), np.abs(high))
