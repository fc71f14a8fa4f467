"""Marginals that approach a limit.

Each departs from its limit by a weight `w_t` in [0, 1]. That is `rate**t`, which meets the theory's
assumption of geometric convergence, or any `schedule(t)`, which need not.
"""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp

from .._core.checks import UNIT, Domain, Number, parameter
from .._core.function import Function, Signature, wrap
from .._core.numerics import nonzero, poison
from .._core.tangents import discrete
from .._kernels.algebra import Point, Scalar
from .laws import Bounds, Law, Marginal, matching_dim, require_marginal
from .rows import Row

Schedule = Callable[[Scalar], Scalar]

_RATES = Domain("in [0, 1)", lambda v: (v >= 0) & (v < 1))


class Drift(Marginal):
    limit: Marginal
    # None if there is a schedule.
    rate: Number
    schedule: Function | None

    def weight(self, t: Scalar) -> Scalar:
        if self.schedule is None:
            return jnp.where(self.rate == 0, 0, jnp.exp(t * jnp.log(nonzero(self.rate))))
        weight = self.schedule(t)
        return poison(weight, UNIT.contains(weight))

    def settled(self) -> Law:
        return self.limit.settled()


def _drift(
    limit: Marginal, rate: Number | None, schedule: Schedule | None
) -> tuple[int, Marginal, Number, Function | None]:
    if (rate is None) == (schedule is None):
        raise TypeError("give either rate or schedule, and not both")
    limit = require_marginal("limit", limit)
    if schedule is None:
        return limit.dim, limit, parameter("rate", rate, _RATES), None
    return limit.dim, limit, None, wrap(schedule, Signature("schedule", ("time",), "scalar"))


def _hull(first: Bounds | None, second: Bounds | None) -> Bounds | None:
    if first is None or second is None:
        return None
    return jnp.minimum(first[0], second[0]), jnp.maximum(first[1], second[1])


class Mixture(Drift):
    """A drift whose row `t` is drawn from `(1 - w_t) * limit + w_t * start`.

    The weight `w_t` is `rate**t` for a `rate` in [0, 1), or else `schedule(t)` for a JAX function
    with values in [0, 1]. Give one of the two. The choice between the two laws is discrete, so
    there is no derivative in the weight.
    """

    start: Marginal

    def __init__(
        self,
        limit: Marginal,
        start: Marginal,
        rate: Number | None = None,
        *,
        schedule: Schedule | None = None,
    ) -> None:
        self.dim, self.limit, self.rate, self.schedule = _drift(limit, rate, schedule)
        self.start = require_marginal("start", start)
        if start.dim != limit.dim:
            raise ValueError(f"start has dimension {start.dim}, but limit has {limit.dim}")

    def draw(self, row: Row) -> Point:
        weight = discrete("a Mixture's rate or schedule", self.weight(row.t))
        # A stream of its own for the choice leaves the limit's draws as they are without drift,
        # so a drifting and an i.i.d. problem share their random numbers.
        depth = _mixtures_in(self.limit) + _mixtures_in(self.start)
        chosen = row.child(2**31 + depth).uniform() < weight
        point = jnp.where(chosen, self.start.draw(row), self.limit.draw(row))
        return poison(point, ~jnp.isnan(weight))

    def bounds(self) -> Bounds | None:
        return _hull(self.limit.bounds(), self.start.bounds())


def _mixtures_in(marginal: Marginal) -> int:
    inner = marginal.parts if type(marginal).__module__.startswith("jaxcoef.") else []
    return isinstance(marginal, Mixture) + sum(map(_mixtures_in, inner))


class CovariateShift(Marginal):
    """Points drawn from `sampled` for ever, and errors measured under `measured`.

    `estimators.Weighted` corrects for it, with the ratio of the second's density to the first's.
    """

    sampled: Marginal
    measured: Law

    def __init__(self, sampled: Marginal, measured: Marginal) -> None:
        self.sampled, self.dim = require_marginal("sampled", sampled), sampled.dim
        if not isinstance(require_marginal("measured", measured), Law):
            raise TypeError(f"measured must be a law that does not drift, got {measured!r}")
        if measured.dim != self.dim:
            raise ValueError(f"sampled has dimension {self.dim}, but measured has {measured.dim}")
        self.measured = measured.settled()

    def draw(self, row: Row) -> Point:
        return self.sampled.draw(row)

    def settled(self) -> Law:
        return self.measured

    def bounds(self) -> Bounds | None:
        return _hull(self.sampled.bounds(), self.measured.bounds())


class Contraction(Drift):
    """A drift that pulls a draw `x` from `limit` to `x + strength * w_t * (centre - x)`.

    The weight `w_t` is `rate**t` for a `rate` in [0, 1), or else `schedule(t)` for a JAX function
    with values in [0, 1]. Give one of the two. `strength` lies in [0, 1], and `centre` is a number
    or a point.
    """

    centre: Number
    strength: Number

    def __init__(
        self,
        limit: Marginal,
        rate: Number | None = None,
        *,
        centre: Number = 0.0,
        strength: Number = 1.0,
        schedule: Schedule | None = None,
    ) -> None:
        self.dim, self.limit, self.rate, self.schedule = _drift(limit, rate, schedule)
        self.centre = parameter("centre", centre, max_ndim=1)
        self.strength = parameter("strength", strength, UNIT)
        matching_dim("centre", self.centre, self.dim)

    def move(self, x: Point, weight: Scalar) -> Point:
        return x + self.strength * weight * (self.centre - x)

    def draw(self, row: Row) -> Point:
        return self.move(self.limit.draw(row), self.weight(row.t))

    def bounds(self) -> Bounds | None:
        return _swept(self)


class Shift(Drift):
    """A drift that moves a draw `x` from `limit` to `x + offset * w_t`.

    The weight `w_t` is `rate**t` for a `rate` in [0, 1), or else `schedule(t)` for a JAX function
    with values in [0, 1]. Give one of the two. With `wrap`, a point that leaves the limit's box
    comes back on the other side, and there is then no derivative in the drift's parameters.
    """

    offset: Number
    wrap: bool = eqx.field(static=True)

    def __init__(
        self,
        limit: Marginal,
        offset: Number,
        rate: Number | None = None,
        *,
        wrap: bool = False,
        schedule: Schedule | None = None,
    ) -> None:
        self.dim, self.limit, self.rate, self.schedule = _drift(limit, rate, schedule)
        self.offset = parameter("offset", offset, max_ndim=1)
        self.wrap = wrap
        matching_dim("offset", self.offset, self.dim)
        if wrap and limit.bounds() is None:
            raise ValueError("wrap needs a limit with a box, such as Uniform or Beta")

    def move(self, x: Point, weight: Scalar) -> Point:
        x = x + self.offset * weight
        if self.wrap and (box := self.limit.bounds()):
            x = discrete("a wrapped Shift's parameters", x)
            return box[0] + (x - box[0]) % (box[1] - box[0])
        return x

    def draw(self, row: Row) -> Point:
        return self.move(self.limit.draw(row), self.weight(row.t))

    def bounds(self) -> Bounds | None:
        return self.limit.bounds() if self.wrap else _swept(self)


def _swept(drift: Contraction | Shift) -> Bounds | None:
    box = drift.limit.bounds()
    furthest = jnp.asarray(1.0 if drift.rate is None else drift.rate)
    return box and _hull(box, (drift.move(box[0], furthest), drift.move(box[1], furthest)))
