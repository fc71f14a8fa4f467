"""Numerical failure as data: compiled code returns a code, and eager calls raise its remedy."""

import enum
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .checks import is_traced


class Status(enum.IntEnum):
    """Why a fit failed, as the codes in `model.status` and `study.status` give it. `OK` is 0.

    Compiled code cannot raise, so it returns one of these beside values that are NaN.
    `Status(code).advice` says what to change.
    """

    OK = 0
    BAD_ARGUMENT = enum.auto()
    NOT_FINITE = enum.auto()
    BELOW_PRECISION = enum.auto()
    OUT_OF_STEPS = enum.auto()
    OUTSIDE_BOX = enum.auto()
    BELOW_EXPANSION = enum.auto()
    ABOVE_TOLERANCE = enum.auto()
    COARSE_POINTS = enum.auto()
    UNRESOLVED = enum.auto()
    NOT_OPTIMAL = enum.auto()

    @property
    def advice(self) -> str:
        """What went wrong, and what to change."""
        return _ADVICE[self]


_ADVICE = {
    Status.OK: "nothing failed",
    Status.BAD_ARGUMENT: "lam must be positive and finite, and size within the sample",
    Status.NOT_FINITE: (
        "the kernel, the data, the target, a weight or a schedule gave a NaN, infinite or "
        "invalid value"
    ),
    Status.BELOW_PRECISION: (
        "lam is too small for this dtype at the kernel's scale; raise it to lam_floor(kernel, x), "
        "or if this was float32, JAX's default, use float64 "
        "(jax.config.update('jax_enable_x64', True)). In kernel ridge, lam may also be near a pole"
    ),
    Status.OUT_OF_STEPS: "Krylov ran out of steps; raise lam or max_steps, or use solvers.Dense()",
    Status.OUTSIDE_BOX: "a point lies outside LowRank's box; widen box or use solvers.Krylov()",
    Status.BELOW_EXPANSION: (
        "lam is too small for the accuracy of LowRank with this kernel and dtype; raise lam, "
        "prepare LowRank for this kernel, or use solvers.Krylov()"
    ),
    Status.ABOVE_TOLERANCE: (
        "the estimated error of LowRank's grid is above tol; raise tol, lam or LowRank's terms, or "
        "use solvers.Krylov()"
    ),
    Status.COARSE_POINTS: (
        "float32 holds the points too coarsely: one unit in their last place changes the kernel or "
        "the target by over 1e-3; subtract an offset before they are cast, or use float64 "
        "(jax.config.update('jax_enable_x64', True))"
    ),
    Status.UNRESOLVED: (
        "the error's integral rests on too few nodes, in a narrow peak or in the marginal's tails; "
        "raise the Problem's nodes, or give heavy tails as marginals.Transformed in float64. "
        "The integral may also be infinite"
    ),
    Status.NOT_OPTIMAL: (
        "the search of Huber or Lasso ended short of its tolerance; raise lam or Huber's scale, or "
        "if this was float32, use float64 (jax.config.update('jax_enable_x64', True))"
    ),
}


def flag(failed: Any, status: Status) -> Array:
    return jnp.where(failed, np.int8(status), np.int8(Status.OK))


def first_failure(*codes: Array) -> Array:
    """The first code that is not OK. List causes before their effects."""
    result = codes[-1]
    for code in reversed(codes[:-1]):
        result = jnp.where(code != 0, code, result)
    return result


def raise_if_failed(codes: Any, lam: Any = None, what: str = "the fit") -> None:
    if codes is None or is_traced(codes):
        return
    flat = np.asarray(codes).ravel()
    if flat.any():
        index = np.flatnonzero(flat)[0]
        where = "" if lam is None or is_traced(lam) else f" at lam = {np.ravel(lam)[index]:.3g}"
        raise ValueError(f"{what} failed{where}: {Status(flat[index]).advice}")
