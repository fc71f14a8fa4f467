"""Eigenvectors of the normal matrix `N = A'A`, from which any `lam` is one cheap step."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core import tolerances
from .._core.filters import Filter
from .._core.numerics import einsum, matmul
from .derivative import Lams, Path


def tikhonov(squares: Any, lam: Any) -> Any:
    """The paper's filter of the squared singular values: `t = tikhonov(A'A) A'y`.

    It has the axes of `lam`, and then one for the squares.
    """
    return 1 / (squares.reshape((1,) * lam.ndim + (-1,)) + lam[..., None])


class Spectrum(NamedTuple):
    """`N` has these eigenvalues along orthonormal rows, and 0 in every other direction."""

    squares: Float[Array, " rank"]
    vectors: Float[Array, "rank n"]

    def powers(self, along: Float[Array, "outputs rank"], lam: Lams, filter: Filter) -> Array:
        """The filter's rows, given `b` along the vectors."""
        gains = tikhonov(self.squares, filter.pole(lam)[:, None])
        return matmul(filter.rows(along[None] * gains, lambda t: t * gains, lam), self.vectors)

    def inverse(self, values: Path, lam: Lams) -> Path:
        """Each row at its own `lam`."""
        along, gains = row_products(values, self.vectors), tikhonov(self.squares, lam[:, None])
        if len(self.vectors) == values.shape[-1]:
            return matmul(along * gains, self.vectors)
        # A small lam would magnify what rounding leaves of the large directions.
        outside, beyond = values - matmul(along, self.vectors), 1 / lam[:, None, None]
        left_over = row_products(outside, self.vectors)
        return matmul(along * gains - left_over * beyond, self.vectors) + outside * beyond

    def preconditioned(self, values: Float[Array, "count lams outputs n"], lam: Lams) -> Array:
        """Roughly `inverse`, if `N` has about the least of these in every other direction."""
        gains = tikhonov(self.squares, lam[None, :, None])
        beyond = gains.max(-1, keepdims=True)
        along = row_products(values, self.vectors)
        return matmul(along * (gains - beyond), self.vectors) + values * beyond


def survives_squaring(mu: Lams) -> Array:
    """Whether `lam` over the norm of `N` is large enough for a method that rounds `N` itself."""
    return mu >= tolerances.NORMAL_FLOOR(mu.dtype)


def eigh(matrix: Array) -> tuple[Array, Array]:
    """In rising order. LAPACK may never return from a NaN, so the caller must flag those."""
    finite = jnp.nan_to_num(matrix, posinf=0, neginf=0)
    values, vectors = jnp.linalg.eigh(finite)
    return values, vectors


def whitener(gram: Array, count: int, least: Any = 0.0) -> Float[Array, "count rows"]:
    """What turns rows with this Gram matrix into their leading directions, of unit length.

    A direction becomes 0 if its eigenvalue is under `least`, or lost in rounding.
    """
    values, vectors = (part[..., -count:] for part in eigh(gram))
    kept = values > jnp.maximum(64 * jnp.finfo(gram.dtype).eps * values[-1], least)
    return vectors.T * jnp.where(kept, jnp.where(kept, values, 1) ** -0.5, 0)[:, None]


def row_products(a: Array, b: Array) -> Array:
    """`a @ b.T`."""
    return einsum("...n,jn->...j", a, b)
