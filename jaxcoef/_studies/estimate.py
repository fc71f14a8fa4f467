"""Statistics over replicates."""

import dataclasses
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._core import checks

_RESAMPLES = 1000


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Estimate:
    """A quantity measured on each replicate. A cell where any replicate failed is NaN.

    Attributes:
        values: of shape `(replicates, sizes, lams)`.
        finite_variance: False if the noise's variance is infinite. Standard errors are then NaN.
    """

    values: np.ndarray
    finite_variance: bool

    @property
    def replicates(self) -> int:
        """How many there are."""
        return len(self.values)

    @cached_property
    def mean(self) -> np.ndarray:
        """Of shape `(sizes, lams)`."""
        return self.values.mean(0, dtype=float)

    @cached_property
    def stderr(self) -> np.ndarray:
        """The standard error of `mean`."""
        if self.replicates < 2 or not self.finite_variance:
            return np.full_like(self.mean, np.nan)
        # In blocks, so as not to copy a large study.
        blocks = np.array_split(self.values, -(-self.values.size // 2**20))
        squares = sum(np.square(block - self.mean).sum(0) for block in blocks)
        return np.sqrt(squares / (self.replicates * (self.replicates - 1)))

    @property
    def median(self) -> np.ndarray:
        """Of shape `(sizes, lams)`."""
        return self.quantiles(0.5)

    def quantiles(self, q: Any) -> np.ndarray:
        """Quantiles over replicates, of shape `q.shape + (sizes, lams)`."""
        checks.require("q", checks.real_array("q", q), checks.UNIT)
        return np.stack([np.quantile(size, q, axis=0) for size in self.values.swapaxes(0, 1)], -2)

    @property
    def typical(self) -> np.ndarray:
        """`mean`, or `median` where the variance is infinite and a mean would be erratic."""
        return self.mean if self.finite_variance else self.median

    def interval(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """A confidence interval for `typical`."""
        if not self.finite_variance:
            from scipy import stats  # Slow to import.

            # Order statistics bracket a median whatever the tails are.
            rank = stats.binom.ppf((1 - _level(level)) / 2, self.replicates, 0.5) - 1
            q = rank / (self.replicates - 1) if rank >= 0 else None
            return (self.mean * np.nan,) * 2 if q is None else tuple(self.quantiles([q, 1 - q]))
        margin = _critical(level, self.replicates) * self.stderr
        return self.mean - margin, self.mean + margin


class Rate(NamedTuple):
    """The error falls like `T**-exponent`. `low` and `high` bound its confidence interval."""

    exponent: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.exponent:.3f} ± {self.high - self.exponent:.3f}"

    def __float__(self) -> float:
        return self.exponent


def fit_rate(sizes: np.ndarray, errors: np.ndarray, use_mean: bool, level: float) -> Rate:
    """The slope of the least typical error in each row of `(replicates, sizes, candidates)`.

    A replicate's sizes share their first rows, so it is whole replicates that are resampled. The
    best candidate is picked anew each time.
    """
    replicates, centred = len(errors), np.log(sizes) - np.log(sizes).mean()

    def exponent(typical: np.ndarray) -> np.ndarray:
        return -np.log(np.fmin.reduce(typical, -1)) @ centred / (centred @ centred)

    statistic = np.mean if use_mean else np.median
    estimate = float(exponent(statistic(errors, 0)))
    if replicates > _RESAMPLES:
        # Statistics of blocks of replicates are nearly normal, and far fewer to resample.
        blocks = np.array_split(errors, _RESAMPLES if use_mean else 32)
        errors, use_mean = np.stack([statistic(block, 0) for block in blocks]), True
    units = len(errors)
    picks = np.random.default_rng(0).integers(units, size=(_RESAMPLES, units))
    if use_mean:
        counts = np.stack([np.bincount(pick, minlength=units) for pick in picks])
        resampled = np.tensordot(counts / units, errors, 1)
    else:
        resampled = np.stack([np.median(errors[pick], 0) for pick in picks])
    spread = exponent(resampled).std() * np.sqrt(units / max(units - 1, 1))
    margin = float(_critical(level, units) * spread)
    return Rate(estimate, estimate - margin, estimate + margin)


def _level(level: float) -> float:
    return checks.parameter("level", level, checks.OPEN_UNIT)


def _critical(level: float, replicates: int) -> float:
    from scipy.special import stdtrit  # Slow to import.

    return stdtrit(replicates - 1, (1 + _level(level)) / 2)
