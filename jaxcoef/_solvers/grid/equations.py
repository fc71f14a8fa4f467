"""The equations of a fit on the grid. Nothing in them depends on the size of the sample.

`K / T` is taken as `A = W C W' / T + nugget`. The `nugget` puts back what the projection leaves out
of the kernel's diagonal, which matters once it nears `sqrt(lam)`.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._core import hardware, tolerances
from ..._core.filters import TIKHONOV, Filter
from ..._core.numerics import matmul, nonzero, norm, safe_sqrt, underflow
from ..._core.status import Status, first_failure, flag
from ..._core.workarounds import all_finite
from ..._kernels.operator import Vector
from ..arnoldi import arnoldi
from ..derivative import Lams, Path, Powers, System
from ..ridge import effective_lam, probes
from ..runs import LANES, by_output, by_row, capacity
from .cores import Core
from .splines import Banded


class Means(NamedTuple):
    """A sample's means: `W'W` by the rows' weights and by the centres', `W'y` and `y**2`."""

    rows: Banded
    centres: Banded
    cross: Float[Array, "outputs terms"]
    energy: Float[Array, " outputs"]


class OnSplines(System):
    """`(N + lam) t = b`, by one Arnoldi run for all `lam`."""

    core: Core
    nugget: Float[Array, ""]
    means: Means
    # Roughly the norm of `N`.
    norm: Float[Array, ""]
    # What the run may leave in the fitted values, relative to `y`; and the least `lam / norm`.
    stop: float = eqx.field(static=True)
    floor: float = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)

    @abc.abstractmethod
    def _threshold(self, mu: Lams) -> Lams:
        """The relative residual that meets `stop`."""

    def powers(self, lam: Lams, filter: Filter) -> Powers:
        b = self._right_sides()
        status = self._status(lam, b)

        def run(u: Vector) -> tuple[Array, Array]:
            return self._arnoldi(self._times, u, *self._rule(lam, status), filter, len(b))

        return by_output(run, b, status, self.norm, self.norm)

    def inverse(self, values: Path, lam: Lams) -> Path:
        return self._inverse(self._times, values, lam)

    def inverse_transposed(self, values: Path, lam: Lams) -> Path:
        transposed = jax.linear_transpose(self._times, values[0, 0])
        return self._inverse(lambda v: transposed(v)[0], values, lam)

    def _inverse(self, times: Callable, values: Path, lam: Lams) -> Path:
        def run(g: Vector, mu: Lams, threshold: Lams) -> tuple[Array, Array]:
            return self._arnoldi(times, g, mu, threshold, TIKHONOV, values[..., 0].size)

        return by_row(run, values, self._rule(lam, self._status(lam, self.means.cross))) / self.norm

    def _arnoldi(
        self, times: Callable, u: Vector, mu: Lams, threshold: Lams, filter: Filter, runs: int
    ) -> tuple[Array, Array]:
        limits = self._limits(u, runs)
        return arnoldi(lambda v: times(v) / self.norm, u, mu, threshold, filter, *limits)

    def _limits(self, u: Vector, runs: int) -> tuple[int, int]:
        steps = capacity(self.max_steps, len(u), min(runs, LANES), u.dtype)
        return steps, hardware.current().stride

    def _times(self, v: Vector) -> Vector:
        return -self.residual(v, None)

    @abc.abstractmethod
    def _right_sides(self) -> Float[Array, "outputs n"]: ...

    def _rule(self, lam: Lams, status: Array) -> tuple[Lams, Lams]:
        mu = lam / self.norm
        return mu, jnp.where(status == 0, self._threshold(mu / (1 + mu)), jnp.inf)

    def _status(self, lam: Lams, b: Array) -> Array:
        return first_failure(
            flag(~(all_finite(b) & jnp.isfinite(self.norm)), Status.NOT_FINITE),
            flag(lam < underflow(lam.dtype), Status.BELOW_PRECISION),
            flag(lam < self.floor * self.norm, Status.BELOW_EXPANSION),
        )


class GridRidge(OnSplines):
    """`(A'A + lam) t = A'y`, where `t` is `T` times the coefficients.

    `A` and `A'` keep the span of `W` and `y`. So a vector is held as its weights on the splines,
    and then on each output in `units`.
    """

    @property
    def units(self) -> Float[Array, " outputs"]:
        """Those that give an output the length of the splines' weights for a like function."""
        return lax.stop_gradient(nonzero(jnp.sqrt(self.means.energy * self.means.cross.shape[1])))

    def split(self, t: Array) -> tuple[Array, Array]:
        """The weights on the splines, and on the outputs themselves."""
        z, rest = jnp.split(t, [self.means.cross.shape[1]], -1)
        return z, rest / jnp.broadcast_to(self.units, rest.shape)

    def residual(self, t: Vector, output: Array | None) -> Vector:
        r = -self._product(self.core.times, self.means.centres, t)
        if output is not None:
            r += self._outputs()[output]
        return self._product(self.core.transposed_times, self.means.rows, r)

    def fitted(self, t: Path) -> tuple[Path, Lams]:
        """The weights of the fitted functions on the splines, and the mean square of `t`."""
        flat = t.reshape(-1, t.shape[-1])
        moments = lax.map(lambda row: self._moments(self.means.centres, row), flat)
        z, shares = self.split(flat)
        of_y = matmul(z, self.means.cross.T) + shares * self.means.energy[None]
        squares = (z * moments).sum(1) + (shares * of_y).sum(1)
        weights = self.core.times(moments.T).T.reshape(*t.shape[:2], -1)
        return weights, safe_sqrt(jnp.abs(squares.reshape(len(t), -1).sum(1)))

    def _moments(self, gram: Banded, v: Vector) -> Vector:
        """`W' v / T`."""
        z, shares = self.split(v)
        return gram.times(z) + matmul(shares, self.means.cross)

    def _product(self, core: Callable[[Vector], Vector], gram: Banded, v: Vector) -> Vector:
        return jnp.pad(core(self._moments(gram, v)), (0, len(self.units))) + self.nugget * v

    def _outputs(self) -> Float[Array, "outputs n"]:
        return jnp.hstack([jnp.zeros_like(self.means.cross), jnp.diag(self.units)])

    def _right_sides(self) -> Array:
        images = self.core.transposed_times(self.means.cross.T).T
        return jnp.hstack([images, jnp.diag(self.nugget * self.units)])

    def _threshold(self, mu: Lams) -> Lams:
        # A residual moves the fitted values by at most itself over `2 sqrt(lam)`.
        return 2 * self.stop * jnp.sqrt(mu)


class SymmetricGridRidge(GridRidge):
    """The same where `A' = A`, by a run on `A` itself."""

    def powers(self, lam: Lams, filter: Filter) -> Powers:
        y, status, root = self._outputs(), self._status(lam, self.means.cross), self.norm**0.5
        # A residual moves the fitted values by at most itself, and a large lam makes them small.
        mu = lam / self.norm
        threshold = jnp.where(status == 0, self.stop / (1 + jnp.sqrt(mu)), jnp.inf)

        def times(v: Vector) -> Vector:
            return self._product(self.core.times, self.means.rows, v) / root

        def run(u: Vector) -> tuple[Array, Array]:
            limits = self._limits(u, len(y))
            powers, converged = arnoldi(times, u, mu, threshold, filter, *limits, squared=True)
            return powers, converged & self._is_symmetric()

        return by_output(run, y, status, root, self.norm)

    def _is_symmetric(self) -> Array:
        """As the sample sees it. The core's own entries carry far more rounding."""
        gram, dtype = self.means.rows, self.norm.dtype
        probe = gram.times(probes(self.means.cross.shape[1], 1, dtype)[:, 0])
        there, back = map(gram.times, (self.core.times(probe), self.core.transposed_times(probe)))
        return norm(there - back) <= tolerances.GRID_SKEW(dtype) * norm(there)


class GridKernelRidge(OnSplines):
    """`(C W'W / T + nugget + lam) t = C W'y / T`, where `t` weighs the splines in the fit."""

    def residual(self, t: Vector, output: Array | None) -> Vector:
        moments = (0 if output is None else self.means.cross[output]) - self.means.rows.times(t)
        return self.core.times(moments) - self.nugget * t

    def powers(self, lam: Lams, filter: Filter) -> Powers:
        (powers, status), b = super().powers(lam, filter), self._right_sides()
        return powers, first_failure(status, self._status(effective_lam(lam, b, powers[0]), b))

    def _right_sides(self) -> Array:
        return self.core.times(self.means.cross.T).T

    def _threshold(self, mu: Lams) -> Lams:
        return self.stop * mu
