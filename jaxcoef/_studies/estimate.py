"""Statistics over replicates."""

import dataclasses
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
lazy from scipy import stats
lazy from scipy.special import stdtrit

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
    # A standard error that more replicates do not reduce.
    systematic: Any = dataclasses.field(default=0.0, kw_only=True)
    # The quantile that is `typical`, if one was asked for.
    quantile: float | None = dataclasses.field(default=None, kw_only=True)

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
        """The standard error of `mean`, from the replicates, the quadrature and the solver."""
        if self.replicates < 2 or not self.finite_variance:
            return np.full_like(self.mean, np.nan)
        # In blocks, so as not to copy a large study.
        blocks = np.array_split(self.values, -(-self.values.size // 2**20))
        squares = sum(np.square(block - self.mean).sum(0) for block in blocks)
        return np.sqrt(squares / (self.replicates * (self.replicates - 1)) + self.systematic**2)

    @property
    def median(self) -> np.ndarray:
        """Of shape `(sizes, lams)`."""
        return self.quantiles(0.5)

    def quantiles(self, q: Any) -> np.ndarray:
        """Quantiles over replicates, of shape `q.shape + (sizes, lams)`."""
        checks.require("q", checks.real_array("q", q), checks.UNIT)
        return np.stack([np.quantile(size, q, axis=0) for size in self.values.swapaxes(0, 1)], -2)

    @property
    def typical_quantile(self) -> float | None:
        """Which quantile `typical` is, or None for the mean."""
        return self.quantile or (None if self.finite_variance else 0.5)

    @cached_property
    def typical(self) -> np.ndarray:
        """`mean`, or `median` where the variance is infinite and a mean would be erratic."""
        return self.mean if self.typical_quantile is None else self.quantiles(self.typical_quantile)

    def interval(self, level: float = 0.95) -> tuple[np.ndarray, np.ndarray]:
        """A confidence interval for `typical`. An end that too few replicates leave open is NaN."""
        if q := self.typical_quantile:
            # Order statistics bracket a quantile whatever the tails are.
            ranks = stats.binom.ppf((1 - _level(level)) / 2, self.replicates, [q, 1 - q]) - 1
            shares = np.maximum(ranks, 0) / max(self.replicates - 1, 1)
            ends = self.quantiles([shares[0], 1 - shares[1]])
            return tuple(np.where(ranks[:, None, None] < 0, np.nan, ends))
        margin = _critical(level, self.replicates) * self.stderr
        return self.mean - margin, self.mean + margin

    def __repr__(self) -> str:
        with np.printoptions(precision=4):
            return (
                f"Mean of {self.replicates} replicates\n{self.mean}\nStandard error\n{self.stderr}"
            )


class Rate(NamedTuple):
    """The error falls like `T**-exponent`. `low` and `high` bound its confidence interval."""

    exponent: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.exponent:.3f} ± {self.high - self.exponent:.3f}"

    def __float__(self) -> float:
        return self.exponent


def fit_rate(sizes: np.ndarray, errors: np.ndarray, quantile: float | None, level: float) -> Rate:
    """The slope of the least mean or quantile in each row of `(replicates, sizes, candidates)`.

    A replicate's sizes share their first rows, so it is whole replicates that are resampled. The
    best candidate is picked anew each time.
    """
    replicates, centred = len(errors), np.log(sizes) - np.log(sizes).mean()

    def exponent(typical: np.ndarray) -> np.ndarray:
        return -np.log(np.fmin.reduce(typical, -1)) @ centred / (centred @ centred)

    def statistic(values: np.ndarray) -> np.ndarray:
        return values.mean(0) if quantile is None else np.quantile(values, quantile, axis=0)

    estimate, use_mean = float(exponent(statistic(errors))), quantile is None
    # Each block must hold a few replicates past the quantile.
    if replicates > (_RESAMPLES if quantile is None else 500 / min(quantile, 1 - quantile)):
        # Statistics of blocks of replicates are nearly normal, and far fewer to resample.
        blocks = np.array_split(errors, _RESAMPLES if use_mean else 32)
        errors, use_mean = np.stack([statistic(block) for block in blocks]), True
    units = len(errors)
    picks = np.random.default_rng(0).integers(units, size=(_RESAMPLES, units))
    if use_mean:
        counts = np.stack([np.bincount(pick, minlength=units) for pick in picks])
        resampled = np.tensordot(counts / units, errors, 1)
    else:
        resampled = np.stack([statistic(errors[pick]) for pick in picks])
    spread = exponent(resampled).std() * np.sqrt(units / max(units - 1, 1))
    margin = float(_critical(level, units) * spread)
    return Rate(estimate, estimate - margin, estimate + margin)


def _level(level: float) -> float:
    return checks.parameter("level", level, checks.OPEN_UNIT)


def _critical(level: float, replicates: int) -> float:
    return stdtrit(replicates - 1, (1 + _level(level)) / 2)
