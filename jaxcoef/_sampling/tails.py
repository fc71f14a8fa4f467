"""Whether a problem's noise has a variance, so that a mean error has a standard error."""

import jax
import numpy as np

from .problem import Problem, sample

_DRAWS = 2**18


def has_finite_variance(problem: Problem) -> bool:
    """From the noise's own tail index or, if it gives none, from its draws."""
    if problem.noise is None or problem.noise.tail_index is not None:
        return problem.noise is None or bool(problem.noise.tail_index > 2)  # type: ignore[operator]
    alone = Problem(problem.kernel, lambda x: 0 * x[0], problem.marginal, problem.noise)
    sizes = np.sort(np.abs(sample(jax.random.key(0, impl="threefry2x32"), alone, _DRAWS)[1]))[::-1]
    if not sizes[1024]:
        return True
    # Hill's estimate of the inverse index, at two depths. Rare but bounded outliers fail one.
    inverse = [np.log(sizes[:depth] / sizes[depth]).mean() for depth in (64, 1024)]
    return not (inverse[0] > 0.35 and inverse[1] > 0.46)
