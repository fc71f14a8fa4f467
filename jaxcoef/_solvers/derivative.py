"""The one derivative rule, which differentiates the equation and never the way it was solved.

Every solver reduces a fit to `M t = b` with `M = N + lam`. Put `t[0] = b` and
`t[k] = M^-1 t[k-1]`. Differentiating `M t[k] = t[k-1]` gives

    dt[k] = M^-1 (dt[k-1] - dN t[k]) - k t[k+1] dlam,

where the first term leaves `lam` fixed. So a derivative in `lam`, of any order, is one more power
from the same factorization, and any other derivative is one more linear solve. Another filter has
rows that obey the same rule in `lam`. Its other derivatives take a solve for each of its terms.
"""

import abc
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._core.filters import TIKHONOV, Filter
from .._core.tangents import is_perturbed, sparse_jvp
from .._core.transforms import map_lanes

Lams = Float[Array, " lams"]
Path = Float[Array, "lams outputs n"]
Powers = tuple[Float[Array, "count lams outputs n"], Int[Array, " lams"]]


class System(eqx.Module):
    """`(N + lam) t = b`. Only `residual` is ever differentiated."""

    @abc.abstractmethod
    def residual(self, t: Float[Array, " n"], output: Array | None) -> Float[Array, " n"]:
        """`b - N t` for this output's `b`, or `-N t` for None."""

    @abc.abstractmethod
    def powers(self, lam: Lams, filter: Filter) -> Powers:
        """The filter's rows `t[1], ..., t[count]`, and a status."""

    @abc.abstractmethod
    def inverse(self, values: Path, lam: Lams) -> Path:
        """`M^-1 values`, each row with its own `lam`; NaN where that fails."""

    def inverse_transposed(self, values: Path, lam: Lams) -> Path:
        return self.inverse(values, lam)


def solve(system: System, lam: Lams, filter: Filter = TIKHONOV) -> tuple[Path, Int[Array, " lams"]]:
    powers, status = _powers(system, lam, filter)
    return powers[0], status


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _powers(system: System, lam: Lams, filter: Filter) -> Powers:
    return system.powers(lam, filter)


@partial(_powers.defjvp, symbolic_zeros=True)
def _powers_jvp(filter: Filter, primals: tuple, tangents: tuple) -> tuple[Powers, tuple]:
    (system, lam), (dsystem, dlam), count = primals, tangents, filter.count
    extended, status = _powers(system, lam, filter._replace(count=count + is_perturbed(dlam)))
    powers = extended[:count]
    parts = []
    if is_perturbed(dlam):
        order = jnp.arange(1, count + 1, dtype=lam.dtype).reshape(-1, 1, 1, 1)
        parts.append(-order * extended[1:] * dlam[None, :, None, None])
    if is_perturbed(dsystem) and filter.order == 1:
        parts.append(_tangent_at_fixed_lam(system, dsystem, lam, powers))
    elif is_perturbed(dsystem):
        by_solves = partial(_by_solves, filter, lam, powers[0])
        parts.append(sparse_jvp(by_solves, (system,), (dsystem,))[1])
    tangent = sum(parts[1:], parts[0]) if parts else jnp.zeros_like(powers)
    return (powers, status), (tangent, np.zeros(status.shape, jax.dtypes.float0))


def _tangent_at_fixed_lam(system: System, dsystem: System, lam: Lams, powers: Array) -> Array:
    tangents: list[Array] = []
    for power in powers:
        source = partial(_residuals, t=power, with_rhs=not tangents)
        change = sum(tangents[-1:], sparse_jvp(source, (system,), (dsystem,))[1])
        tangents.append(_linear_solve(system, lam, change))
    return jnp.stack(tangents)


def _by_solves(filter: Filter, lam: Lams, like: Path, system: System) -> Array:
    """The filter's rows, in a form that JAX can differentiate."""
    solve = partial(_linear_solve, system, filter.pole(lam))
    return filter.rows(solve(_residuals(system, jnp.zeros_like(like), True)), solve, lam)


def _linear_solve(system: System, lam: Lams, values: Path) -> Path:
    return lax.custom_linear_solve(
        lambda t: lam[:, None, None] * t - _residuals(system, t),
        values,
        solve=lambda _, values: system.inverse(values, lam),
        transpose_solve=lambda _, values: system.inverse_transposed(values, lam),
    )


def _residuals(system: System, t: Path, with_rhs: bool = False) -> Path:
    def one(t: Array, output: Array) -> Array:
        return system.residual(t, output if with_rhs else None)

    outputs = jnp.tile(jnp.arange(t.shape[1]), len(t))
    return map_lanes(one, t.reshape(len(outputs), -1), outputs).reshape(t.shape)
