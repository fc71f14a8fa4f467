"""Whether a problem's noise has a variance, so that a mean error has a standard error."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from .._core.numerics import fixed_key
from .dependence import independent
from .problem import Problem, draw, staged

_DRAWS = 2**18


def has_finite_variance(problem: Problem, dtype: np.dtype, power: int = 1) -> bool:
    """For this power of the noise: from its own tail index or, if it gives none, from draws."""
    if problem.noise is None or problem.noise.tail_index is not None:
        return problem.noise is None or bool(problem.noise.tail_index > 2 * power)  # type: ignore[operator]
    sizes = np.asarray(_noise_sizes(staged(problem, dtype), dtype))
    sizes = np.sort(np.nan_to_num(sizes))[::-1]
    if not sizes[1024]:
        return True
    # Hill's estimate of the inverse index, at two depths. Rare but bounded outliers fail one.
    inverse = [np.log(sizes[:depth]).mean() - np.log(sizes[depth]) for depth in (64, 1024)]
    return not (inverse[0] > 0.35 / power and inverse[1] > 0.46 / power)


@partial(jax.jit, static_argnums=1)
def _noise_sizes(problem: Problem, dtype: np.dtype) -> jax.Array:
    x, y = draw(fixed_key(), independent(problem), jnp.arange(_DRAWS), dtype)
    return jnp.abs(y - jax.vmap(problem.target)(x))
