"""The bounds, with explicit constants, as corrected in docs/theory.md."""

from typing import Any

import numpy as np

from .._sampling.problem import Problem
from .assumptions import verdict
from .constants import Constants
from .host import positive_lam, sizes_and_lams

# The constants that each hypothesis provides.
_PROVIDES = {
    "(2.1)": "C1",
    "(2.4)": "k_s",
    "(2.5)": "M",
    "(A1)": "M",
    "(A2)": "h_s",
    "source condition": "R",
}


class HypothesisError(ValueError):
    """A bound or a prediction was asked for outside its hypotheses."""


class Bounds:
    """The bounds for one problem. A list of sizes runs down the rows, and `lam` along them.

    A bound raises `HypothesisError` if a hypothesis fails, or if a constant that it needs is not
    known. It is a proof only so far as its constants are not estimates.

    Args:
        problem: the problem.
        r: the order of the source condition.
        s: the Hölder exponent.

    Attributes:
        constants: the `Constants`.
    """

    def __init__(self, problem: Problem, r: float, s: float = 1.0) -> None:
        self.constants = Constants(problem, r, s)

    def drift(self, size: Any) -> np.ndarray:
        """Bounds `Delta`, the dual norm of the mean of the first marginals less `rho`."""
        self._require("The bound on Delta", "(2.1)")
        size, c = sizes_and_lams(size, 1.0)[0], self.constants
        return c.C1 * c.alpha / (1 - c.alpha) * (1 - float(c.alpha) ** size) / size

    def proposition_8(self, lam: Any, *, rkhs: bool = False) -> np.ndarray:
        """Bounds the regularization error, in L2(rho) or in the RKHS."""
        self._require("Proposition 8", "source condition", middle_orders=rkhs)
        lam, c = positive_lam(lam), self.constants
        if rkhs:
            return c.R * lam ** (c.r - 0.5)
        return c.R * c.k ** max(2 * c.r - 2, 0) * lam ** min(c.r, 1)

    def lemma_9(self, size: Any) -> np.ndarray:
        """Bounds `sup|K~ - K^|`."""
        return self._times_drift("Lemma 9", "(A2)", size)

    def lemma_10(self, size: Any) -> np.ndarray:
        """Bounds `operator_gap`."""
        return self._times_drift("Lemma 10", "(2.4)", size)

    def proposition_11(self, size: Any, lam: Any, *, rkhs: bool = False) -> np.ndarray:
        """Bounds the measure error, in L2(rho) or in the RKHS."""
        self._require("Proposition 11", "source condition", "(A3)", middle_orders=True)
        (size, lam), c = sizes_and_lams(size, lam), self.constants
        gap = self._times_drift("Proposition 11", "(2.4)", size)
        return gap * c.R * lam ** (c.r - 1.5) * (1 if rkhs else c.k)

    def theorem_12_parts(self, size: Any, lam: Any) -> tuple[np.ndarray, np.ndarray]:
        """Bound the expected norms of the sample error's parts I and II."""
        (size, lam), c = sizes_and_lams(size, lam), self.constants
        self._require("Theorem 12", "independence", "(2.1)", "(A1)" if c.C1 else "(2.5)")
        gap, shift = (self._times_drift("Theorem 12", name, size) for name in ("(2.4)", "(A2)"))
        factor = c.M * (1 + np.sqrt(1 + gap / (4 * lam)) if c.C1 else 1)
        return (
            factor * (2 * np.sqrt(10 / size) * c.k**3 + c.k * shift) / lam**1.5,
            factor * (2 * np.sqrt(6 / size) * c.k**2 + shift) / lam,
        )

    def theorem_12(self, size: Any, lam: Any) -> np.ndarray:
        """Bounds the expected sample error."""
        return np.add(*self.theorem_12_parts(size, lam))

    def theorem_5(self, size: Any, lam: Any, *, sharpened: bool = False) -> np.ndarray:
        """Bounds the expected error under drift. `sharpened` keeps Proposition 8 in L2(rho)."""
        hypotheses = "independence", "(2.1)", "(A1)", "source condition", "(A3)"
        self._require("Theorem 5", *hypotheses, middle_orders=True)
        size, lam = sizes_and_lams(size, lam)
        last = (
            self.proposition_8(lam)
            if sharpened
            else self.constants.k * self.proposition_8(lam, rkhs=True)
        )
        return self.theorem_12(size, lam) + self.proposition_11(size, lam) + last

    def theorem_7(self, size: Any, lam: Any) -> np.ndarray:
        """Bounds the expected error for i.i.d. samples, at any order `r`."""
        if self.constants.C1 != 0:
            raise HypothesisError("Theorem 7 needs i.i.d. samples, and this marginal drifts")
        self._require("Theorem 7", "independence", "(2.5)", "source condition")
        size, lam = sizes_and_lams(size, lam)
        return self.theorem_12(size, lam) + self.proposition_8(lam)

    def _times_drift(self, bound: str, hypothesis: str, size: Any) -> np.ndarray:
        self._require(bound, "(2.1)")
        c = self.constants
        if c.C1 == 0:
            return self.drift(size)
        self._require(bound, hypothesis)
        return c.k * (c.k + 2 * getattr(c, _PROVIDES[hypothesis])) * self.drift(size)

    def _require(self, bound: str, *hypotheses: str, middle_orders: bool = False) -> None:
        if middle_orders and not 0.5 < self.constants.r <= 1.5:
            raise HypothesisError(
                f"{bound} needs a source order 1/2 < r <= 3/2, got {self.constants.r:g}"
            )
        for name in hypotheses:
            status, reason = verdict(name, self.constants)
            lacking = name in _PROVIDES and not np.isfinite(
                getattr(self.constants, _PROVIDES[name])
            )
            if status == "fails" or lacking:
                outcome = "fails" if status == "fails" else "cannot be established"
                raise HypothesisError(f"{bound} needs {name}, which {outcome}: {reason}")
