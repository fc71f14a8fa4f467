"""The fit from a sample's moments, for a kernel `phi(x) @ psi(u)`.

With the means `G = phi phi'`, `H = psi psi'` and `b = phi y`, solve `(G H + lam) t = b`. The
coefficient of centre `u` is then `psi(u) @ t / T`, and the fitted function is `phi(x) @ H t`.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core import tolerances
from .._core.filters import Filter
from .._core.numerics import einsum, matmul, nonzero, underflow
from .._core.status import Status, first_failure, flag
from .._core.workarounds import all_finite
from .dense import lu_powers
from .derivative import Lams, Path, Powers, System
from .ridge import effective_lam
from .spectrum import eigh, tikhonov


class Moments(System):
    left: Float[Array, "rank rank"]
    right: Float[Array, "rank rank"]
    cross: Float[Array, "outputs rank"]

    def residual(self, t: Float[Array, " rank"], output: Array | None) -> Float[Array, " rank"]:
        return (0 if output is None else self.cross[output]) - matmul(
            self.left, matmul(self.right, t)
        )

    def powers(self, lam: Lams, filter: Filter) -> Powers:
        eigenvalues, root, inverse_root, null = self.diagonalize()
        pole = filter.pole(lam)[:, None, None]
        gains = tikhonov(eigenvalues, pole[..., 0])

        # The part that H annihilates adds nothing to the function, but shows in coefficients.
        # It follows from the equation itself, which cancels too much to use for the rest.
        def solve(parts: Array) -> Array:
            rotated, fitted, given = parts.swapaxes(0, 1)
            return jnp.stack([rotated * gains, fitted / pole + rotated * gains, given / pole], 1)

        b = jnp.stack([matmul(self.cross, root), 0 * self.cross, self.cross])
        rows = filter.rows(solve(b[None] + 0 * pole[..., None]), solve, lam)
        rotated, fitted, given = jnp.moveaxis(rows, 2, 0)
        unseen = given - matmul(matmul(fitted, root.T), self.left) / pole[None]
        powers = matmul(rotated, inverse_root.T) + matmul(unseen, null)
        scale = matmul(jnp.diag(self.left), jnp.diag(self.right))
        finite = all_finite(self.cross) & ~jnp.isnan(eigenvalues).any()
        return powers, _status(lam, scale, finite, Status.BELOW_EXPANSION)

    def inverse(self, values: Path, lam: Lams) -> Path:
        return (values - matmul(self._woodbury(values, lam), self.left)) / lam[:, None, None]

    def inverse_transposed(self, values: Path, lam: Lams) -> Path:
        return (values - self._woodbury(matmul(values, self.left), lam)) / lam[:, None, None]

    def _woodbury(self, values: Path, lam: Lams) -> Path:
        """`H (G H + lam)^-1`, which is symmetric, applied to each row."""
        eigenvalues, root, *_ = self.diagonalize()
        return matmul(matmul(values, root) * tikhonov(eigenvalues, lam[:, None]), root.T)

    def diagonalize(self) -> tuple[Array, Array, Array, Array]:
        """`s` and `R` with `R R' = H` and `R' G R = diag(s)`; the pseudo-inverse of `R'`; and the
        projection of rows on the null space of `H`.

        `H` is singular for few or crowded points, which rules out a Cholesky factor.
        """
        units = jnp.sqrt(nonzero(jnp.abs(jnp.diag(self.right))))[:, None]
        h, vectors = eigh(self.right / units / units.T)
        kept = h > jnp.finfo(h.dtype).eps * h[-1]
        lengths = jnp.sqrt(jnp.where(kept, h, 1))[None]
        vectors, dropped = jnp.where(kept[None], vectors, 0), jnp.where(kept[None], 0, vectors)
        root = units * vectors * lengths
        null = einsum("ak,bk->ab", dropped * units, dropped / units)
        s, rotation = eigh(matmul(root.T, matmul(self.left, root)))
        return s, matmul(root, rotation), matmul(vectors / lengths / units, rotation), null


class MixedMoments(System):
    """Kernel ridge: the fit is `phi(x) @ w`, where `(mean(psi phi') + lam) w = mean(psi y)`."""

    mixed: Float[Array, "rank rank"]
    cross: Float[Array, "outputs rank"]

    def residual(self, t: Float[Array, " rank"], output: Array | None) -> Float[Array, " rank"]:
        return (0 if output is None else self.cross[output]) - matmul(self.mixed, t)

    def powers(self, lam: Lams, filter: Filter) -> Powers:
        powers = lu_powers(self.mixed, self.cross[None], lam, filter.count)
        scale = jnp.sqrt(jnp.abs(self.mixed * self.mixed.T).sum())
        lam = effective_lam(lam, self.cross, powers[0])
        return powers, _status(lam, scale, all_finite(self.cross), Status.BELOW_PRECISION)

    def inverse(self, values: Path, lam: Lams) -> Path:
        return lu_powers(self.mixed, values, lam, 1)[0]

    def inverse_transposed(self, values: Path, lam: Lams) -> Path:
        return lu_powers(self.mixed.T, values, lam, 1)[0]


def _status(lam: Lams, scale: Array, is_finite: Array, too_small: Status) -> Array:
    return first_failure(
        flag(~(is_finite & jnp.isfinite(scale)), Status.NOT_FINITE),
        flag(lam < underflow(lam.dtype), Status.BELOW_PRECISION),
        flag(lam < tolerances.MOMENTS_FLOOR(lam.dtype) * scale, too_small),
    )
