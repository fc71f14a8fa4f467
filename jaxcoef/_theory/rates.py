"""Schedules for `lam`, the exponents that they give, and problems whose order is known."""

import dataclasses
from typing import Any

import numpy as np

from .._core import checks
from .._kernels.finite_rank import CosineSeries, Spectral
from .._sampling.laws import Marginal
from .._sampling.noise import Noise
from .._sampling.problem import Problem
from .bounds import HypothesisError


@dataclasses.dataclass(frozen=True)
class Schedule:
    """`lam = scale * T**-theta`, under which the error is predicted to fall like `T**-exponent`.

    Pass it to `sweep` as `lams`, alone or in a dict.
    """

    theta: float
    exponent: float
    scale: float = 1.0

    def __call__(self, size: Any) -> Any:
        return self.scale * np.asarray(size, float) ** -self.theta


def _order(r: float) -> float:
    return checks.parameter("r", r, checks.POSITIVE)


def theorem_5_schedule(r: float, *, sharpened: bool = False) -> Schedule:
    """The schedule `lam = T**(-1 / (2 r + 2))`, which minimizes the bound of Theorem 5.

    That bound then falls with the exponent `(2 r - 1) / (4 r + 4)`. The source order must have `1/2
    < r <= 3/2`. With `sharpened`, it is the schedule of Theorem 7.
    """
    if not 0.5 < _order(r) <= 1.5:
        raise HypothesisError(
            f"Theorem 5 needs the source condition with 1/2 < r <= 3/2, got r = {r:g}"
        )
    return (
        theorem_7_schedule(r) if sharpened else Schedule(1 / (2 * r + 2), (2 * r - 1) / (4 * r + 4))
    )


def theorem_7_schedule(r: float) -> Schedule:
    """The schedule `lam = T**(-1 / (2 q + 3))`, which minimizes the bound of Theorem 7.

    Here `q = min(r, 1)` for the source order `r > 0`. The bound then falls with the exponent `q /
    (2 q + 3)`. The `lam` of least true error is usually far smaller.

    Example:
        >>> import jaxcoef as jc
        >>> jc.theory.theorem_7_schedule(1.0)
        Schedule(theta=0.2, exponent=0.2, scale=1.0)
    """
    q = min(_order(r), 1)
    return Schedule(1 / (2 * q + 3), q / (2 * q + 3))


def spectral_schedule(r: float, decay: float = 2.0, scale: float = 1.0) -> Schedule:
    """The schedule `lam = scale * T**(-2 b / (4 b q + 1))` for the true error of
    `spectral_problem`.

    Here `b` is the decay and `q = min(r, 1)`. The error then falls with the exponent `2 b q / (4 b
    q + 1)`. This rests on an expansion that has been measured and not proved.
    """
    q, b = min(_order(r), 1), checks.parameter("decay", decay, checks.POSITIVE)
    return Schedule(2 * b / (4 * b * q + 1), 2 * b * q / (4 * b * q + 1), scale)


def spectral_problem(
    r: float,
    *,
    decay: float = 2.0,
    terms: int = 32,
    marginal: Marginal | None = None,
    noise: Noise | None = None,
    sharp: bool = False,
) -> Problem:
    """A problem of source order `r`, for a marginal whose limit is uniform on [0, 1].

    The kernel is `Spectral(decay, terms)`, and the target `L~**r g` with `g_j = 1 / sqrt(j)`, which
    gives clean slopes while `lam` is well above `terms**(-2 * decay)`. With `sharp`,
    `g_j = 1 / (sqrt(j) log(j + 1))`, whose norm stays bounded as the terms grow.
    """
    kernel = Spectral(decay, terms)
    target = kernel.target(r)
    if sharp:
        target = CosineSeries(target.coefficients / np.log(np.arange(2, kernel.terms + 2)))
    return Problem(kernel, target, marginal, noise)
