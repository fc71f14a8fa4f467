"""Whether float32 holds the points finely enough for the kernel.

Points may have been rounded before jaxcoef saw them, so it cannot compare them with the originals.
It moves each by one unit in the last place instead, and looks at what the kernel's values do.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from .._core import tolerances
from .._core.numerics import norm
from .algebra import Kernel
from .pairwise import Points, by_coordinate, gram_tile

# Below this, whole numbers are taken to be exact, and equal numbers to have been equal.
_TRUSTED = 2.0**20
_GOLDEN = np.uint32(0x9E3779B9)
# Enough that a narrow kernel's rows meet their neighbours.
CENTRES = 2**18


def too_coarse(kernel: Kernel, x: Points, u: Points, centres: int = CENTRES) -> Bool[Array, ""]:
    """Whether rounding may spoil `kernel(x, u)`, by some of its rows and at most `centres`."""
    if x.dtype.itemsize == 8:
        return jnp.array(False)
    kernel, x, u = lax.stop_gradient((kernel, x, u))
    rows, columns = _some(x, 32), _some(u, centres)
    # A centre's own row gives the kernel's size, since a far point's row may be all but 0.
    size = norm(gram_tile(kernel, u[columns[:1]], by_coordinate(u[columns])))
    before = gram_tile(kernel, x[rows], by_coordinate(u[columns]))
    after = gram_tile(kernel, nudged(x[rows], rows), by_coordinate(nudged(u[columns], columns)))
    change = jnp.where(jnp.isfinite(after - before), after - before, 0)
    sizes = norm(before)
    # One unit is at least twice what rounding does.
    allowed = tolerances.ACCURACY(x.dtype) * jnp.maximum(jnp.maximum(sizes, sizes.mean()), size)
    return (norm(change) > allowed).any()


def _some(x: Points, count: int) -> Array:
    """The places of up to `count` points spread through the array, and of its largest."""
    total = x.shape[0]
    if not jax.export.is_symbolic_dim(total) and total <= count:
        return jnp.arange(total)
    # Equal steps through sorted points would never pick two neighbours.
    fractions = jnp.arange(count, dtype=jnp.uint32) * _GOLDEN >> 8
    spread = (fractions.astype(x.dtype) * 2.0**-24 * jnp.array(total)).astype(jnp.int32)
    return jnp.append(spread, jnp.abs(x).max(1).argmax())


def nudged(x: Points, places: Array) -> Points:
    """Each coordinate moved by one unit, up or down as a hash of it says."""
    bits, trusted = lax.bitcast_convert_type(x, jnp.uint32), jnp.abs(x) < _TRUSTED
    mixed = (bits + jnp.where(trusted, 0, places.astype(jnp.uint32)[:, None])) * _GOLDEN
    moved = lax.bitcast_convert_type(jnp.where(mixed >> 31 == 1, bits + 1, bits - 1), x.dtype)
    return jnp.where(trusted & (x == jnp.round(x)), x, moved)
