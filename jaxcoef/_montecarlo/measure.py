"""Further quantities that a sweep can record of each fit."""

import abc
import dataclasses
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._core import checks
from .._core.function import Function, Signature, stage, staged_call
from .._core.program import as_numpy
from .._sampling.data import Data
from .._sampling.problem import Problem
from .._solvers.derivative import Lams


class Replicate(NamedTuple):
    """One sample's fits at one size, as a measure sees them. Call it to predict."""

    fit: Any
    lams: Lams
    # The L2 error of each fit.
    error: Lams
    dim: int
    sample: Any = None
    experiment: Any = None
    # The place of this size among those that the measure was prepared for.
    row: Any = None
    # The totals of the measure's own `sums`.
    sums: Any = None

    def __call__(self, points: Any) -> Float[Array, "lams n"]:
        points = checks.points("points", points)
        if points.shape[1] != self.dim:
            raise ValueError(f"predict takes points of shape (n, {self.dim}), got {points.shape}")
        return lax.stop_gradient(self.fit(jnp.asarray(points, self.lams.dtype)))


class Measure(eqx.Module):
    """The base class of measures. A subclass defines `__call__`."""

    # Whether it is the square of the L2 error, whose uncertainty follows from the error's.
    is_square: ClassVar[bool] = False
    # Whether it is the largest error, which may lie at a centre.
    is_largest: ClassVar[bool] = False
    # Whether it factorizes the solver's matrix.
    needs_modes: ClassVar[bool] = False

    @abc.abstractmethod
    def __call__(self, predict: Replicate, problem: Problem) -> Lams | dict[str, Lams]:
        """One value for each `lam`, or a dict of such. `predict(points)` has a row for each."""

    @property
    def name(self) -> str:
        """What it records, unless the sweep's `extras` gives it a name."""
        return type(self).__name__.lower()

    def staged(self, problem: Problem, dtype: np.dtype, columns: int) -> Measure:
        return stage(self, problem.dim, dtype)

    def prepared(self, experiment: Any, sizes: np.ndarray, lams: np.ndarray) -> Measure:
        """The same, holding the work that replicates share. It runs on the host, and may raise."""
        return self

    def sums(self, experiment: Any, block: Data) -> Any:
        """What it keeps of a block of rows, if the solver streams."""
        return None


class Squared(Measure):
    """The square of the L2 error, which a sweep records as "squared".

    Its mean is the quantity that many papers bound. Its standard error needs noise with a finite
    fourth moment, and is otherwise NaN.
    """

    is_square: ClassVar[bool] = True

    def __call__(self, predict: Replicate, problem: Problem) -> Lams:
        return predict.error**2


@dataclasses.dataclass(frozen=True)
class _ByBehaviour:
    """A function that JAX's caches compare by what it computes, so that they are never stale."""

    function: Callable = dataclasses.field(compare=False, repr=False)
    behaviour: Hashable = dataclasses.field(default=None, repr=False)


class UsersMeasure(Measure):
    """`lambda predict, problem: values`."""

    code: _ByBehaviour = eqx.field(static=True)
    # Its program and numbers for a made-up fit, which tell it from any other function.
    probe: Function | None

    def __init__(self, function: Callable, probe: Function | None = None) -> None:
        numbers = tuple(as_numpy(leaf).tobytes() for leaf in jax.tree.leaves(probe))
        self.code, self.probe = _ByBehaviour(function, (probe and probe.body, numbers)), probe

    @property
    def name(self) -> str:
        return getattr(self.code.function, "__name__", type(self.code.function).__name__)

    def staged(self, problem: Problem, dtype: np.dtype, columns: int) -> UsersMeasure:
        def on_made_up_fit(lams: Lams) -> Any:
            made_up = Replicate(lambda x: jnp.outer(lams, x.sum(1)), lams, 2 * lams, problem.dim)
            return self.code.function(made_up, problem)

        example, signature = (
            jax.ShapeDtypeStruct((columns,), dtype),
            Signature("measure", (), "vector"),
        )
        return UsersMeasure(self.code.function, staged_call(on_made_up_fit, signature, example))

    def __call__(self, predict: Replicate, problem: Problem) -> Lams:
        return self.code.function(predict, problem)


def recorded(measures: dict[str, Measure], seen: Replicate, sums: dict) -> dict[str, Lams]:
    """Every value of every measure, by the name that it is recorded under."""
    records: list[tuple[str, Any]] = []
    for label, measure in measures.items():
        with jax.default_matmul_precision("highest"):
            found = measure(seen._replace(sums=sums[label]), seen.experiment.problem)
        if not isinstance(found, dict):
            records.append((label, found))
        elif label == measure.name:
            records += found.items()
        else:
            records += [(f"{label}: {part}", values) for part, values in found.items()]
            records += [(label, found[measure.name])] if measure.name in found else []
    for name, values in records:
        if jnp.shape(values) not in (seen.lams.shape, (len(seen.lams), 1)):
            raise ValueError(
                f"measure {name!r} must give one value for each of the {len(seen.lams)} values of "
                f"lam, got shape {jnp.shape(values)}"
            )
    return by_distinct_names((n, jnp.asarray(v, seen.lams.dtype).ravel()) for n, v in records)


def by_distinct_names(pairs: Any) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for name, value in pairs:
        if name in named:
            raise ValueError(f"two of the extras record {name!r}; give them names in a dict")
        named[name] = value
    return named
