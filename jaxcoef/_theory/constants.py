"""The constants in the bounds. Distances are Euclidean, on a box that holds every `rho_t`."""

import math
from functools import cached_property

import numpy as np

from .._core import checks
from .._kernels import radial
from .._kernels.finite_rank import CosineSeries, Spectral
from .._sampling.dependence import independent
from .._sampling.laws import Uniform, support
from .._sampling.problem import Problem, require_problem, staged
from .convergence import convergence
from .discrete import Discrete, marginals_of
from .holder import EXPONENTS, probes, seminorm
from .host import FLOAT, Constant, in_float64, noise_variance, table, tabulate
from .operators import Operators
from .parts import TAIL

_PEAK_AT_ONE = (
    radial.Gaussian,
    radial.Laplace,
    radial.Matern,
    radial.Periodic,
    radial.Epanechnikov,
    radial.TruncatedL1,
)


class Constants:
    """The constants of a problem, each a `Constant` that is computed when first read.

    Args:
        problem: the problem.
        r: the order of the source condition `f_rho = L~**r g`.
        s: the Hölder exponent, in (0, 1].
    """

    @in_float64
    def __init__(self, problem: Problem, r: float, s: float = 1.0) -> None:
        self.r, self.s = (
            checks.parameter("r", r, checks.POSITIVE),
            checks.parameter("s", s, EXPONENTS),
        )
        # No constant depends on more than each row's own law.
        self.given, self.problem = require_problem(problem), independent(staged(problem, FLOAT))
        self.marginal = marginals_of(self.problem, 2048)
        points = np.concatenate([part.points for part in self.marginal.parts])
        self.box = support(self.problem.marginal) or (points.min(0), points.max(0))

    @cached_property
    @in_float64
    def k(self) -> Constant:
        """`sup|K|`."""
        kernel = self.problem.kernel
        if isinstance(kernel, _PEAK_AT_ONE):
            return Constant(1.0, "exact")
        if isinstance(kernel, Spectral):
            return Constant(2 * _singular_values(kernel).sum(), "upper bound")
        x = probes(self.box, 1025)
        return Constant(np.abs(table(kernel, x, x)).max(), "estimate")

    @cached_property
    def k_s(self) -> Constant:
        """The Hölder seminorm of `K` in its point, which serves in (2.4)."""
        return self._seminorm(in_centre=False)

    @cached_property
    def h_s(self) -> Constant:
        """The Hölder seminorm of `K` in its centre, of (A2)."""
        return self._seminorm(in_centre=True)

    @in_float64
    def _seminorm(self, in_centre: bool) -> Constant:
        kernel, s = self.problem.kernel, self.s
        if isinstance(kernel, Spectral):
            # A wave of frequency w changes by at most min(2, w d), and so by 2**(1 - s) (w d)**s.
            waves = (np.pi * np.arange(1, kernel.terms + 1)) ** s
            return Constant(2 ** (2 - s) * _singular_values(kernel) @ waves, "upper bound")
        if isinstance(kernel, radial.Holder) and kernel.exponent < s:
            return Constant(np.inf, "exact")
        # These are among the probes too, so that a cusp on the diagonal is seen.
        fixed = probes(self.box, 257)

        def values(x: np.ndarray) -> np.ndarray:
            return table(kernel, fixed, x).T if in_centre else table(kernel, x, fixed)

        return Constant(
            seminorm(values, self.box, s, 513 if len(self.box[0]) == 1 else 257), "estimate"
        )

    @cached_property
    @in_float64
    def second_moments(self) -> np.ndarray:
        """`E y**2` under each part of the marginal; NaN if the noise's variance is unknown."""
        return second_moments(self.problem, self.marginal)

    @cached_property
    def M(self) -> Constant:
        """A bound on the root of `E y_t**2` for every `t`, as in (2.5) and (A1)."""
        return Constant(math.sqrt(self.second_moments.max()), "estimate")

    @cached_property
    @in_float64
    def _convergence(self) -> tuple[Constant, Constant]:
        return convergence(self.problem.marginal, self.box, self.s)

    @property
    def C1(self) -> Constant:
        """The factor in (2.1): the dual norm of `rho_t - rho` is at most `C1 * alpha**t`."""
        return self._convergence[0]

    @property
    def alpha(self) -> Constant:
        """The rate in (2.1)."""
        return self._convergence[1]

    @cached_property
    def R(self) -> Constant:
        """The norm of `g` in `f_rho = L~**r g`."""
        if (series := self.spectral_target) is not None:
            assert isinstance(self.problem.kernel, Spectral)
            singular = _singular_values(self.problem.kernel)[: len(series)]
            return Constant(
                np.linalg.norm(series / singular ** (2 * self.r)) / math.sqrt(2), "exact"
            )
        return Constant(self.operators.source_norm(self.r), "estimate")

    @cached_property
    def operators(self) -> Operators:
        """The problem's `Operators`, at their default nodes."""
        return Operators(self.problem)

    @property
    def spectral_target(self) -> np.ndarray | None:
        """The target's cosine coefficients, if it lies in the spectral family's own basis."""
        kernel, target, law = (
            self.problem.kernel,
            self.given.target.numbers,
            self.problem.marginal.settled(),
        )
        standard = isinstance(law, Uniform) and (law.low, law.high) == (0, 1)
        if standard and isinstance(kernel, Spectral) and isinstance(target, CosineSeries):
            return (
                np.asarray(target.coefficients)
                if len(target.coefficients) <= kernel.terms
                else None
            )
        return None

    def __repr__(self) -> str:
        lines = [
            f"{name:>5} = {getattr(self, name)}"
            for name in ("k", "k_s", "h_s", "M", "C1", "alpha", "R")
        ]
        return "\n".join([f"Constants at r = {self.r:g}, s = {self.s:g}", *lines])


def second_moments(problem: Problem, marginal: Discrete) -> np.ndarray:
    moments = []
    for points, weights in marginal.parts:
        variance = np.asarray(noise_variance(problem, points))
        terms = weights * (tabulate(problem.target, points) ** 2 + variance)
        # An integral that still gains from the far tails of its law diverges.
        in_tails = terms[:TAIL].sum() + terms[-TAIL:].sum()
        moments.append(
            np.inf if problem.dim == 1 and in_tails > 0.01 * terms.sum() else terms.sum()
        )
    return np.array(moments)


def _singular_values(kernel: Spectral) -> np.ndarray:
    return np.arange(1.0, kernel.terms + 1) ** -float(kernel.decay)
