"""The scale of `lam`: a power of the kernel's largest value."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core import checks, tolerances
from .._core.function import stage
from .._core.numerics import nonzero
from .._core.placement import on_any_mesh, on_device_of_data
from .._kernels.algebra import Kernel, KernelLike, as_kernel
from .._kernels.gram import gram_matrix
from .._kernels.pairwise import Points
from .estimators import Estimator, Tikhonov


@on_device_of_data
def lam_floor(kernel: KernelLike, x: Any) -> Float[Array, ""]:
    """The smallest `lam` that `fit` always serves: `1e-12 * sup|k|**2`, or `1e-6` in float32.

    To train `lam`, add a positive parameter to this floor. It follows the kernel's scale as that
    is trained too. The supremum is taken over the extreme points of `x` and 512 others.

    Example:
        >>> import jaxcoef as jc, numpy as np
        >>> x = np.linspace(0, 1, 50, dtype=np.float32)
        >>> f"{jc.lam_floor(10 * jc.kernels.Gaussian(0.2), x):.1e}"
        '1.0e-04'
    """
    x = checks.points("x", x)
    checks.require("x", x, checks.FINITE)
    dtype = checks.working_dtype(x)
    scale = lam_scale(Tikhonov(), as_kernel(kernel), checks.cast(x, dtype), None)
    return tolerances.ALWAYS_SERVED(dtype) * scale


def lam_scale(estimator: Estimator, kernel: Kernel, x: Points, y: Any) -> Float[Array, ""]:
    """From `sup|k|` on the extreme points and up to 512 others, or 1 for a kernel that is 0."""
    kernel = stage(estimator.kernel_for(kernel), x.shape[1], x.dtype)
    scale = estimator.lam_scale(_largest(kernel, x), y)
    if not checks.is_traced(scale) and not np.isfinite(scale):
        raise ValueError("kernel is NaN or infinite at some of the points")
    return scale


@jax.jit
@on_any_mesh
def _largest(kernel: Kernel, x: Points) -> Float[Array, ""]:
    spread = np.linspace(0, len(x) - 1, min(len(x), 512), dtype=int)
    probes = x[jnp.concatenate([spread, x.argmin(0), x.argmax(0)])]
    return nonzero(jnp.abs(gram_matrix(kernel, probes, probes)).max())
