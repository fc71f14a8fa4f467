"""The first-order error at many sizes and `lam`, and where it can be trusted."""

import dataclasses
import enum
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, chebyshev

from .._core.filters import TIKHONOV
from .._core.function import ByValue, is_opaque
from .._fitting.estimators import Estimator, Filtered
from .._sampling.problem import Problem, staged
from .assumptions import independence, second_moment
from .bounds import HypothesisError
from .constants import second_moments
from .discrete import Discrete, marginals_of
from .first_order import Estimate, FirstOrder
from .host import FLOAT
from .landmarks import Landmarks
from .operators import Operators, default_nodes
from .population import require_light_tails

# The limits of the first order: on `Estimate.leverage`, and on `Estimate.shortfall`.
_MOST_LEVERAGE, _MOST_SHORTFALL = 0.07, 0.1
# Terms of the kernel count while their squares are at least this fraction of `lam`.
_LEAST_TERM = 1e-3
# Beside the largest square, a smaller `lam` would need terms that are lost in rounding.
_LEAST_LAM = 1e-21
# Derivatives are those of a polynomial through values that lie this far apart in `log(lam)`.
_SPACING = 0.05


class Refusal(enum.IntEnum):
    NONE = 0
    FEW_ROWS = 1
    HEAVY_TAILS = 2
    UNSETTLED = 3
    NO_MINIMUM = 4


REASONS = {
    Refusal.FEW_ROWS: "T is too small beside the effective dimension; raise T or lam",
    Refusal.HEAVY_TAILS: "T is too small for such heavy tails; raise T, or pass squared=True",
    Refusal.UNSETTLED: (
        "the value changes with the number of nodes; raise lam, or pass "
        "theory.Operators(problem, nodes=...) and judge the convergence yourself"
    ),
    Refusal.NO_MINIMUM: "the error still falls at the last lam that can be tried",
}


class _Levels:
    """A problem at more and more nodes. Each level is built when it is first needed."""

    def __init__(self, given: Problem | Operators) -> None:
        self.problem = problem = given.problem if isinstance(given, Operators) else given
        if (verdict := independence(problem)).status != "holds":
            raise HypothesisError(f"the prediction needs independent rows, but {verdict.reason}")
        if isinstance(given, Operators):
            self._built, self._nodes = [self._at(given.marginal, len(given.nodes) // 2)], []
        else:
            # Only Gauss rules on a line converge fast enough for doubling to pay.
            factors = [0.5, 1, 2, 4] if problem.dim == 1 else [0.5, 1]
            self._built, self._nodes = [], [int(f * default_nodes(problem)) for f in factors]

    def __iter__(self) -> Iterator[Landmarks]:
        yield from self._built
        for nodes in self._nodes[len(self._built) :]:
            if len(self._built) > 1 and not self._built[-1].is_full:
                return
            marginal = marginals_of(self.problem, nodes)
            self._built.append(self._at(marginal, nodes // (2 if self.problem.dim == 1 else 4)))
            yield self._built[-1]

    def _at(self, marginal: Discrete, rank: int) -> Landmarks:
        verdict = second_moment(second_moments(self.problem, marginal), "the rho_t")
        if verdict.status != "holds":
            raise HypothesisError(f"the prediction needs a finite variance, but {verdict.reason}")
        require_light_tails(self.problem, marginal.measure(marginal.limit))
        return Landmarks(self.problem, marginal, rank)


@functools.lru_cache(4)
def _remembered(key: ByValue | Operators) -> _Levels:
    return _Levels(key.tree if isinstance(key, ByValue) else key)


@dataclasses.dataclass(frozen=True, eq=False)
class Prediction:
    """For a list of entries, each with its size. Only `of`, and building a level, run JAX."""

    levels: Iterable[Landmarks]
    sizes: np.ndarray
    # The distinct mean marginals, and which of them each entry has.
    excesses: np.ndarray
    marginals: np.ndarray
    estimator: Estimator
    squared: bool
    # How closely two levels must agree. With the user's own nodes there is one level, and None.
    tolerance: float | None

    @classmethod
    def of(cls, given: Any, sizes: np.ndarray, estimator: Estimator, squared: bool) -> Prediction:
        if not (estimator.is_default or isinstance(estimator, Filtered)):
            raise TypeError(
                f"the prediction serves Tikhonov, Iterated and GradientFlow, got {estimator.name}"
            )
        if not sizes.size or sizes.max() > 1e18:
            raise ValueError("sizes must hold at least one size, and none above 1e18")
        if isinstance(given, Operators):
            levels, tolerance = _remembered(given), None
        else:
            problem = staged(given, FLOAT)
            levels = _Levels(problem) if is_opaque(problem) else _remembered(ByValue(problem))
            tolerance = (1 + squared) * (0.01 if problem.dim == 1 else 0.02)
        distinct, which = np.unique(sizes, return_inverse=True)
        excesses = next(iter(levels)).marginal.excess(distinct, exact=2**18)
        excesses, rows = np.unique(excesses, axis=0, return_inverse=True)
        return cls(
            levels, sizes.astype(float), excesses, rows[which], estimator, squared, tolerance
        )

    def checked(self, lams: np.ndarray, order: int = 0) -> tuple[Estimate, np.ndarray]:
        """With this derivative in `log(lam)` as the error; and why any error is NaN."""
        found = np.full((len(Estimate._fields), len(lams)), np.nan)
        refusals = np.full(len(lams), Refusal.UNSETTLED)
        last, is_open = found[0].copy(), (lams > 0) & (lams < np.inf)
        for level in self.levels:
            is_open &= lams >= _LEAST_LAM * level.common.values[0] ** 2
            estimate = Estimate(*self._estimates(level, lams, is_open, np.zeros(1))[0])
            rounding = (1e-11 * np.abs(level.target).max()) ** (1 + self.squared)
            is_near = np.isclose(last, estimate.error, self.tolerance or 0, rounding)
            is_settled = is_open & (is_near | (self.tolerance is None))
            refusals[is_settled] = Refusal.NONE
            refusals[estimate.shortfall > _MOST_SHORTFALL] = Refusal.HEAVY_TAILS
            refusals[estimate.leverage > _MOST_LEVERAGE] = Refusal.FEW_ROWS
            is_served = is_settled & (refusals == Refusal.NONE)
            found[:, is_served] = np.array(estimate)[:, is_served]
            if order:
                found[0, is_served] = self._slopes(level, lams, is_served, order)[is_served]
            last, is_open = estimate.error, is_open & (refusals == Refusal.UNSETTLED)
            if not is_open.any():
                break
        return Estimate(*found), refusals

    def best(self) -> tuple[float, int]:
        """For one size: the `lam` of least error, and any reason to refuse it."""
        largest = next(iter(self.levels)).common.values[0] ** 2 or 1.0
        logs = np.log(largest) + np.log(10) * np.arange(3, np.log10(_LEAST_LAM) + 0.1, -0.5)
        errors, refusals = np.zeros(0), np.zeros(0, int)
        for block in np.array_split(logs, 8):
            estimate, refused = self._at_one_size(block)
            errors = np.append(errors, np.nan_to_num(estimate.error, nan=np.inf))
            refusals = np.append(refusals, refused)
            # The random part only grows as lam falls.
            random = estimate.error[-1] * estimate.random[-1] ** (1 if self.squared else 0.5)
            if not random < 1.2 * errors.min():
                break
        near = np.clip(errors.argmin() + np.array([1, -1]), 0, len(errors) - 1)
        if refusals[near].any() or errors.argmin() in near:
            return np.nan, refusals[near].max() or Refusal.NO_MINIMUM
        close = logs[near].mean() + np.ptp(logs[near]) / 2 * chebyshev.chebpts2(9)
        estimate, refusals = self._at_one_size(close)
        curve = Chebyshev.fit(close, np.nan_to_num(estimate.error), len(close) - 1)
        turns = np.append(np.clip(curve.deriv().roots().real, *logs[near]), logs[errors.argmin()])
        return np.exp(turns[curve(turns).argmin()]), refusals.max()

    def _at_one_size(self, logs: np.ndarray) -> tuple[Estimate, np.ndarray]:
        sizes, marginals = (np.repeat(v, len(logs)) for v in (self.sizes, self.marginals))
        return dataclasses.replace(self, sizes=sizes, marginals=marginals).checked(np.exp(logs))

    def _slopes(self, level: Landmarks, lams: np.ndarray, wanted: np.ndarray, order: int) -> Any:
        steps = np.arange(-(reach := (order + 3) // 2), reach + 1)
        weights = math.factorial(order) * np.linalg.inv(np.vander(steps, increasing=True))[order]
        errors = self._estimates(level, lams, wanted, _SPACING * steps)[:, 0]
        return weights @ errors / _SPACING**order

    def _estimates(
        self, level: Landmarks, lams: np.ndarray, wanted: np.ndarray, steps: np.ndarray
    ) -> np.ndarray:
        """By step in `log(lam)`, field and entry. All steps of an entry follow the same modes."""
        results = np.full((len(steps), len(Estimate._fields), len(lams)), np.nan)
        filter = self.estimator.filter if isinstance(self.estimator, Filtered) else TIKHONOV
        lams = self.estimator.as_solved(None, lams)[1]
        for marginal in np.unique(self.marginals[wanted]):
            chosen = wanted & (self.marginals == marginal)
            least = _LEAST_TERM * min(lams[chosen].min(), level.common.values[0] ** 2)
            basis = level.basis(self.excesses[marginal], np.sqrt(least))
            first_order = FirstOrder(level, basis, filter, lams[chosen].min())
            for lam in np.unique(lams[chosen]):
                entries, head = chosen & (lams == lam), first_order.head(lam)
                for result, moved in zip(results, lam * np.exp(steps), strict=True):
                    sizes = self.sizes[entries]
                    result[:, entries] = first_order.estimate(sizes, moved, head, self.squared)
        return results
