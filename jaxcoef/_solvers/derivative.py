"""The one derivative rule, which differentiates the equation and never the way it was solved.

Every solver reduces a fit to `M t = b` with `M = N + lam`. Put `t[0] = b` and
`t[k] = M^-1 t[k-1]`. Differentiating `M t[k] = t[k-1]` gives

    dt[k] = M^-1 (dt[k-1] - dN t[k]) - k t[k+1] dlam,

where the first term leaves `lam` fixed. So a derivative in `lam`, of any order, is one more power
from the same factorization, and any other derivative is one more linear solve.
"""

import abc
from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from .._core.transforms import is_perturbed, sparse_jvp

Lams = Float[Array, " lams"]
Path = Float[Array, "lams outputs n"]
Powers = tuple[Float[Array, "count lams outputs n"], Int[Array, " lams"]]


class System(eqx.Module):
    """`(N + lam) t = b`. Only `rhs` and `apply` are ever differentiated."""

    @abc.abstractmethod
    def rhs(self) -> Float[Array, "outputs n"]:
        """`b`."""

    @abc.abstractmethod
    def apply(self, t: Float[Array, " n"]) -> Float[Array, " n"]:
        """`N t`."""

    @abc.abstractmethod
    def powers(self, lam: Lams, count: int) -> Powers:
        """`t[1], ..., t[count]`, and a status."""

    @abc.abstractmethod
    def inverse(self, values: Path, lam: Lams) -> Path:
        """`M^-1 values`, each row with its own `lam`; NaN where that fails."""

    def inverse_transposed(self, values: Path, lam: Lams) -> Path:
        return self.inverse(values, lam)


def solve(system: System, lam: Lams) -> tuple[Path, Int[Array, " lams"]]:
    powers, status = _powers(system, lam, 1)
    return powers[0], status


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _powers(system: System, lam: Lams, count: int) -> Powers:
    return system.powers(lam, count)


@partial(_powers.defjvp, symbolic_zeros=True)
def _powers_jvp(count: int, primals: tuple, tangents: tuple) -> tuple[Powers, tuple]:
    (system, lam), (dsystem, dlam) = primals, tangents
    extended, status = _powers(system, lam, count + is_perturbed(dlam))
    powers = extended[:count]
    parts = []
    if is_perturbed(dlam):
        order = jnp.arange(1, count + 1, dtype=lam.dtype).reshape(-1, 1, 1, 1)
        parts.append(-order * extended[1:] * dlam[None, :, None, None])
    if is_perturbed(dsystem):
        parts.append(_tangent_at_fixed_lam(system, dsystem, lam, powers))
    tangent = sum(parts[1:], parts[0]) if parts else jnp.zeros_like(powers)
    return (powers, status), (tangent, np.zeros(status.shape, jax.dtypes.float0))


def _tangent_at_fixed_lam(system: System, dsystem: System, lam: Lams, powers: Array) -> Array:
    def apply(system: System, t: Array) -> Array:
        return jnp.vectorize(system.apply, signature="(n)->(n)")(t)

    _, (tangent, dn_powers) = sparse_jvp(
        lambda system: (system.rhs()[None], apply(system, powers)), (system,), (dsystem,)
    )
    tangents = []
    for dn_power in dn_powers:
        tangent = lax.custom_linear_solve(
            lambda t: apply(system, t) + lam[:, None, None] * t,
            tangent - dn_power,
            solve=lambda _, values: system.inverse(values, lam),
            transpose_solve=lambda _, values: system.inverse_transposed(values, lam),
        )
        tangents.append(tangent)
    return jnp.stack(tangents)
