"""Which hypotheses of the theorems a problem meets."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from .._core.function import Function
from .._kernels import algebra, finite_rank, general, radial
from .._sampling import noise as noises
from .._sampling.dependence import dependent_parts
from .._sampling.drift import Contraction, CovariateShift
from .._sampling.laws import Beta, Law, Marginal, TruncatedNormal, Uniform, support
from .._sampling.markov import Markov
from .._sampling.problem import Problem
from .constants import Constants
from .host import Constant, in_float64


class Verdict(NamedTuple):
    status: Literal["holds", "fails", "unknown"]
    reason: str


class Report(dict[str, Verdict]):
    """A `Verdict` for each assumption, by name."""

    def __repr__(self) -> str:
        return "\n".join(f"{name:<17} {v.status:<8} {v.reason}" for name, v in self.items())


def assumptions(problem: Problem, s: float = 1.0) -> Report:
    """Whether the rows are independent, and whether the other hypotheses hold at exponent `s`.

    Those are (2.1), (2.4), (2.5), the moment hypothesis, and (A1) to (A3).

    The result is a dict that prints as a table. Each entry has a `status`, which is "holds",
    "fails" or "unknown", and a `reason`. A property of your own function that can only be sampled
    is "unknown".
    """
    constants = Constants(problem, 1.0, s)
    return Report(
        {name: verdict(name, constants) for name in _CHECKS if name != "source condition"}
    )


@in_float64
def verdict(name: str, constants: Constants) -> Verdict:
    return _CHECKS[name](constants)


def independence(problem: Problem) -> Verdict:
    if parts := dependent_parts(problem.marginal):
        return Verdict("fails", f"{type(parts[0]).__name__} makes each row depend on the last")
    return Verdict("holds", "each row is drawn on its own")


def _geometric(c: Constants) -> Verdict:
    if isinstance(c.problem.marginal, CovariateShift):
        return Verdict("fails", "under a covariate shift, rho_t does not tend to rho")
    if np.isnan(c.C1):
        return Verdict("unknown", "there is no formula for this combination of drifts")
    if np.isinf(c.C1):
        return Verdict(
            "fails", "the schedule is still positive at t = 2^40, so it is not geometric"
        )
    if c.alpha.kind == "estimate":
        return Verdict("unknown", f"the schedule looks geometric, with alpha = {c.alpha:.6g}")
    return Verdict("holds", f"C1 = {c.C1:.4g} and alpha = {c.alpha:.6g}" if c.C1 else "no drift")


def _holder(c: Constants, name: str) -> Verdict:
    value: Constant = getattr(c, name)
    # A built-in kernel is known to be Hölder only on a box.
    known = support(c.problem.marginal) and _exponent(c.problem.kernel)
    if known is not None and known >= c.s:
        return Verdict("holds", f"{name} = {value:.4g}")
    if np.isfinite(value):
        return Verdict("unknown", f"{name} is about {value:.4g} on the pairs tried")
    # The point's seminorm is enough for (2.4), and is not needed for it.
    status: Literal["fails", "unknown"] = "fails" if name == "h_s" else "unknown"
    return Verdict(status, f"{name} is infinite at s = {c.s:g}; try a smaller s")


def _exponent(kernel: algebra.Kernel) -> float | None:
    """A Hölder exponent that a built-in kernel is known to have."""
    if isinstance(kernel, algebra.Sum | algebra.Product):
        first, second = _exponent(kernel.first), _exponent(kernel.second)
        return first and second and min(first, second)
    if isinstance(kernel, general.Shifted):
        return _exponent(kernel.kernel)
    if isinstance(kernel, radial.Holder):
        return float(kernel.exponent)
    others = algebra.Constant | general.Tanh | finite_rank.Polynomial | finite_rank.Spectral
    lipschitz = type(kernel).__module__ == radial.__name__ or isinstance(kernel, others)
    return 1.0 if lipschitz else None


def second_moment(moments: np.ndarray, where: str) -> Verdict:
    if np.isnan(moments).any():
        return Verdict("unknown", "the noise's variance is not known")
    if np.isinf(moments).any():
        return Verdict("fails", f"E y^2 is infinite under {where}")
    return Verdict("holds", f"E y^2 is at most {moments.max():.4g} under {where}")


def _all_moments(c: Constants) -> Verdict:
    noise = c.problem.noise
    varies = isinstance(getattr(noise, "scale", None), Function)
    if isinstance(noise, noises.Scaled) and not varies and noise.scale == 0:
        noise = None
    if isinstance(noise, noises.StudentT | noises.Pareto):
        return Verdict(
            "fails", f"moments of order {float(noise.tail_index):g} and above are infinite"
        )
    if isinstance(noise, noises.LogNormal):
        return Verdict("fails", "log-normal moments grow faster than factorials")
    if isinstance(noise, noises.Sampler) or varies:
        return Verdict("unknown", "it depends on a function of yours")
    if support(c.problem.marginal) is None:
        return Verdict("unknown", "the marginal has no box, so the target may be unbounded")
    return Verdict("holds", "the noise's tails are exponential or lighter" if noise else "no noise")


def _same_version(c: Constants) -> Verdict:
    if c.spectral_target is not None:
        return Verdict("holds", "the target is its own continuous version")
    if _is_dominated(c.problem.marginal):
        return Verdict("holds", "no rho_t has mass where rho has none")
    return Verdict("unknown", "some rho_t may have mass where rho has none")


def _is_dominated(marginal: Marginal) -> bool:
    if isinstance(marginal, Law):
        return True
    if isinstance(marginal, Markov):
        return bool(np.all(np.asarray(marginal.settled().probabilities) > 0))
    if not all(isinstance(law, Uniform | Beta | TruncatedNormal) for law in marginal.parts):
        return False
    # A schedule may reach 1, and so contract the law to a point.
    collapses = isinstance(marginal, Contraction) and marginal.schedule and marginal.strength == 1
    return not collapses and np.array_equal(
        np.array(support(marginal)), np.array(support(marginal.settled()))
    )


def _source(c: Constants) -> Verdict:
    if np.isinf(c.R):
        return Verdict("fails", f"the target is not in the range of L~^r at r = {c.r:g}")
    return Verdict("holds" if c.R.kind == "exact" else "unknown", f"R = {c.R:.4g}")


_CHECKS: dict[str, Callable[[Constants], Verdict]] = {
    "independence": lambda c: independence(c.given),
    "(2.1)": _geometric,
    "(2.4)": lambda c: _holder(c, "k_s"),
    "(2.5)": lambda c: second_moment(c.second_moments[c.marginal.limit > 0], "rho"),
    "moment hypothesis": _all_moments,
    "(A1)": lambda c: second_moment(c.second_moments, "the rho_t"),
    "(A2)": lambda c: _holder(c, "h_s"),
    "(A3)": _same_version,
    "source condition": _source,
}
