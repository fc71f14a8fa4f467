"""A Gram matrix of low numerical rank, rebuilt from a few of its rows and columns.

A smooth kernel in few dimensions gives such a matrix. Cross approximation finds the factors at a
cost linear in `T`, and one pass over every entry then checks them. The matrix is never stored.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._core import hardware, tolerances
from .._core.numerics import matmul, nonzero
from .._core.workarounds import any_in_batch, with_row
from .._kernels.algebra import Adjoint
from .._kernels.gram import gram_matrix
from .._kernels.operator import Operator, Skeleton, Tiled
from .._kernels.pairwise import by_coordinate, gram_tile
from .ridge import probes
from .spectrum import row_products, whitener

# One negligible pivot may only be an unlucky row.
_QUIET_STEPS = 3
# Beyond this size, the steps of a failed search cost more than a look at one block.
_LOOKING_PAYS = 8192


class _State(NamedTuple):
    steps: Array
    left: Array
    right: Array
    row: Array
    unused: Array
    largest: Array
    quiet: Array
    hopeless: Array


def skeleton(gram: Tiled, whole: Operator, rank: int) -> tuple[Skeleton, Float[Array, ""]]:
    """The factors, and their relative error in the Frobenius norm, by a product with `whole`."""
    kernel, x, u = gram.kernel, gram.x, gram.u
    points, centres = by_coordinate(x), by_coordinate(u)
    eps, stride = jnp.finfo(x.dtype).eps, hardware.current().stride

    def step(_: int, s: _State) -> _State:
        row = gram_tile(kernel, x[s.row][None], centres)[0] - matmul(s.left[:, s.row], s.right)
        j = jnp.abs(row).argmax()
        column = gram_tile(Adjoint(kernel), u[j][None], points)[0]
        # Read after it is written, the factor need not be copied. Its new row meets only zeros.
        right = with_row(s.right, s.steps, row / nonzero(row[j]))
        column -= matmul(right[:, j], s.left)
        pivot = jnp.maximum(jnp.abs(row[j]), jnp.abs(column).max())
        largest, unused = jnp.maximum(s.largest, pivot), s.unused * (jnp.arange(len(x)) != s.row)
        # Pivots that will reach rounding level in time fall at least as fast as a Gaussian's.
        pace = 100 * eps ** (s.steps.astype(x.dtype) / rank) ** 2
        return _State(
            steps=s.steps + 1,
            left=with_row(s.left, s.steps, column),
            right=right,
            row=(unused * (jnp.abs(column) + eps**2 * largest)).argmax(),
            unused=unused,
            largest=largest,
            quiet=jnp.where(pivot <= 16 * eps * largest, s.quiet + 1, 0),
            hopeless=~(pivot <= pace * largest),
        )

    def goes_on(s: _State) -> Array:
        return (s.steps < rank) & any_in_batch(s.quiet < _QUIET_STEPS) & ~any_in_batch(s.hopeless)

    zero, (empty, right) = jnp.zeros((), int), (jnp.zeros((rank, len(a)), x.dtype) for a in (x, u))
    hopeless = _exceeds(gram, rank) if min(len(x), len(u)) > _LOOKING_PAYS else zero > 0
    start = _State(zero, empty, right, zero, jnp.ones_like(x[:, 0]), empty[0, 0], zero, hopeless)
    end = lax.while_loop(goes_on, lambda s: lax.fori_loop(0, stride, step, s), start)

    def error() -> Array:
        vectors = probes(len(u), 4, x.dtype)
        exact = whole.times(vectors)
        missed = exact - Skeleton(end.left, end.right).times(vectors)
        return jnp.linalg.norm(missed) / nonzero(jnp.linalg.norm(exact))

    unfinished = any_in_batch(end.quiet == 0)
    return Skeleton(end.left, end.right), lax.cond(unfinished, lambda: jnp.inf + empty[0, 0], error)


def _exceeds(gram: Tiled, rank: int) -> Array:
    """Whether a small block already shows a higher rank."""
    x, u = (a[:: len(a) // (rank + 16)][: rank + 16] for a in (gram.x, gram.u))
    block = gram_matrix(gram.kernel, x, u)
    return whitener(row_products(block, block), rank + 1)[0].any()


def is_harmless(error: Array, norm: Array, lam: Array, power: int) -> Array:
    """Whether the error is at rounding level for the matrix, and too small to matter at `lam`."""
    harmless = 10 * tolerances.KRYLOV_STOP(lam.dtype) * lam ** (1 / power) / nonzero(norm)
    return error <= jnp.minimum(64 * jnp.finfo(lam.dtype).eps, harmless)
