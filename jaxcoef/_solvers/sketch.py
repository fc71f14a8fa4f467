"""The leading part of `A = diag(sqrt(weights)) K diag(columns)`, in time linear in its sides.

Some rows and columns of `K` give bases for its two sides, and a square block four times as wide
gives the core between them. It only preconditions, so a poor sketch costs passes and never digits.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._core.numerics import einsum, matmul, nonzero
from .._kernels.operator import Tiled, Vector
from .spectrum import Spectrum, eigh, row_products, whitener


class Sketch(NamedTuple):
    # Roughly the Frobenius norm of `A`, and the spectrum of `A'A` over its square.
    norm: Float[Array, ""]
    spectrum: Spectrum


def sketch(gram: Tiled, weights: Vector, columns: Vector, rank: int) -> Sketch:
    picked = _picked(gram, weights, columns, 8 * rank)
    x, u, block = picked.x, picked.u, picked.stored().matrix
    length = nonzero(jnp.linalg.norm(block))
    # Each pick stands for this much of its side, in root mean square.
    per_row, per_column = (jnp.sqrt(w.sum() / len(block)) for w in (weights, columns**2))
    block /= length

    rows, across = block[::4], block[:, ::4].T
    to_right, to_left = (whitener(row_products(a, a), rank) for a in (rows, across))
    core = row_products(matmul(matmul(to_left, across), block), matmul(to_right, rows))
    left = Tiled(gram.kernel, gram.x, u[::4]).times(to_left.T / length)
    left *= (jnp.sqrt(weights) / nonzero(per_row))[:, None]
    right = Tiled(gram.kernel, x[::4], gram.u).transposed_times(to_right.T / length)
    right *= (columns / per_column)[:, None]

    # The bases are orthonormal on the block alone.
    overlaps = einsum("na,nb->ab", right, right)
    to_unit = whitener(overlaps, rank)
    core = row_products(core, matmul(to_unit, overlaps))
    squares, turn = eigh(matmul(core.T, matmul(einsum("na,nb->ab", left, left), core)))
    squares, vectors = jnp.maximum(squares, 0), row_products(matmul(turn.T, to_unit), right)
    return Sketch(nonzero(length * per_row * per_column), Spectrum(squares, vectors))


def rough_norm(gram: Tiled, weights: Vector, columns: Vector) -> Float[Array, ""]:
    """The Frobenius norm of `A`, from a small block."""
    mean = jnp.square(_picked(gram, weights, columns, 128).stored().matrix).mean()
    return jnp.sqrt(mean * weights.sum() * jnp.square(columns).sum())


def _picked(gram: Tiled, weights: Vector, columns: Vector, count: int) -> Tiled:
    rows, centres = _picks(weights, count, 0), _picks(columns**2, count, 1)
    return Tiled(gram.kernel, gram.x[rows], gram.u[centres])


def _picks(weights: Vector, count: int, seed: int) -> Int[Array, " count"]:
    """One index from each equal part of the weights' sum."""
    shares = (np.arange(count) + np.random.default_rng(seed).random(count)) / count
    sums = weights.cumsum()
    return jnp.minimum(jnp.searchsorted(sums, shares.astype(sums.dtype) * sums[-1]), len(sums) - 1)
