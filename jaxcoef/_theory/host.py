"""What the host-side theory shares."""

import functools
from collections.abc import Callable
from typing import Any, Literal, cast

import jax
import numpy as np

from .._core import checks
from .._core.function import Function, Signature, wrap
from .._kernels.algebra import Kernel
from .._kernels.gram import gram_matrix
from .._montecarlo.experiment import Experiment
from .._sampling.problem import Problem

FLOAT = np.dtype(np.float64)
Kind = Literal["exact", "upper bound", "estimate"]


class Constant(float):
    """A number that says how it is known: "exact", "upper bound" or "estimate"."""

    kind: Kind

    def __new__(cls, value: Any, kind: Kind = "estimate") -> Constant:
        constant = super().__new__(cls, value)
        constant.kind = kind
        return constant

    def __repr__(self) -> str:
        return f"{float(self):.6g} ({self.kind})"


def require_tikhonov(name: str, experiment: Experiment) -> None:
    if not experiment.estimator.is_default:
        raise ValueError(f"among the extras, {name} describes only the default estimator")
    if experiment.dtype != FLOAT:
        raise ValueError(f"among the extras, {name} needs dtype float64, got {experiment.dtype}")


def in_float64[F: Callable[..., Any]](function: F) -> F:
    @functools.wraps(function)
    def wrapped(*arguments: Any, **options: Any) -> Any:
        if checks.is_traced(arguments, options):
            raise TypeError(f"theory.{function.__name__} runs on the host, and cannot be traced")
        with jax.enable_x64(True):
            return function(*arguments, **options)

    return cast(F, wrapped)


def _finite(values: Any, name: str) -> np.ndarray:
    values = np.asarray(values)
    if not np.isfinite(values).all():
        raise ValueError(f"{name} is NaN or infinite at some points of the marginal")
    return values


def table(kernel: Kernel, x: np.ndarray, u: np.ndarray) -> np.ndarray:
    return _finite(gram_matrix(kernel, x, u), "kernel")


def tabulate(function: Function, x: np.ndarray) -> np.ndarray:
    return _finite(_tabulate(function, x), function.signature.name)


@jax.jit
def _tabulate(function: Function, x: jax.Array) -> jax.Array:
    return jax.vmap(function)(x)


@jax.jit
def noise_variance(problem: Problem, x: jax.Array) -> jax.Array:
    return jax.vmap(problem.noise.variance)(x) if problem.noise else 0 * x[:, 0]


def of_a_point(function: Any, dim: int) -> Function:
    return wrap(function, Signature("f", ("point",), "scalar")).staged(dim, FLOAT)


def sizes_and_lams(size: Any, lam: Any) -> tuple[np.ndarray, np.ndarray]:
    """Broadcast as in a `Sweep`: a list of sizes runs down the rows, and `lam` along them."""
    size, lam = np.asarray(checks.real_array("size", size)), positive_lam(lam)
    checks.require(
        "size", size, checks.Domain("a whole number from 1", lambda v: (v >= 1) & (v % 1 == 0))
    )
    try:
        size, lam = np.broadcast_arrays(size[:, None] if size.ndim == 1 and lam.ndim else size, lam)
    except ValueError:
        raise ValueError(
            f"size of shape {size.shape} does not match lam of shape {lam.shape}"
        ) from None
    return size, lam


def positive_lam(lam: Any) -> np.ndarray:
    return np.asarray(checks.regularization("lam", lam), float)
