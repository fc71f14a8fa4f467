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
    # Before jax 0.12, a second derivative through a `scan` loses custom rules and sees this body.
    # It then meets the infinite slope of a square root at 0, and gives NaN, not a wrong number.
    powers, status = lax.stop_gradient(system).powers(lax.stop_gradient(lam), count)
    entries = [
        leaf.ravel()[0]
        for leaf in jax.tree.leaves((system, lam))
        if eqx.is_inexact_array(leaf) and leaf.size
    ]
    total = jnp.nan_to_num(jnp.stack([entry.astype(lam.dtype) for entry in entries]).sum())
    return powers + 0 * jnp.sqrt(jnp.abs(total - lax.stop_gradient(total))), status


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
    def residuals(system: System, t: Path, with_rhs: bool = False) -> Path:
        def one(t: Array, output: Array) -> Array:
            return system.residual(t, output if with_rhs else None)

        outputs = jnp.tile(jnp.arange(t.shape[1]), len(t))
        return map_lanes(one, t.reshape(len(outputs), -1), outputs).reshape(t.shape)

    tangents: list[Array] = []
    for power in powers:
        source = partial(residuals, t=power, with_rhs=not tangents)
        tangent = lax.custom_linear_solve(
            lambda t: lam[:, None, None] * t - residuals(system, t),
            sum(tangents[-1:], sparse_jvp(source, (system,), (dsystem,))[1]),
            solve=lambda _, values: system.inverse(values, lam),
            transpose_solve=lambda _, values: system.inverse_transposed(values, lam),
        )
        tangents.append(tangent)
    return jnp.stack(tangents)
