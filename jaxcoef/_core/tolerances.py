"""Every threshold that depends on the dtype. `mu` stands for `lam / sup|k|**2`."""

from typing import Any, NamedTuple

import numpy as np


class ByDtype(NamedTuple):
    float64: Any
    float32: Any

    def __call__(self, dtype: Any) -> Any:
        return self.float64 if np.dtype(dtype).itemsize == 8 else self.float32


# The stated accuracy of predictions, and the least `mu` at which it is always met.
ACCURACY = ByDtype(1e-6, 1e-3)
ALWAYS_SERVED = ByDtype(1e-12, 1e-6)
# Rounding moves predictions by about eps / sqrt(mu). This floor on `mu` keeps them accurate.
MATRIX_FLOOR = ByDtype(1e-17, 1e-7)
# Moments and kernel ridge lose eps / mu instead.
MOMENTS_FLOOR = ByDtype(1e-10, 1e-4)
# Block passes and the moments of chosen centres hand over to an exact method below this.
NORMAL_FLOOR = ByDtype(1e-9, 1e-3)
# The bound on the relative error at which a Krylov run stops.
KRYLOV_STOP = ByDtype(1e-8, 1e-4)
# The same for block passes, each of which costs far more than a step.
SUBSPACE_STOP = ByDtype(1e-7, 1e-4)
# How far the polynomial that stands for a filter may move a prediction.
FILTER = ByDtype(3e-9, 2e-6)
# Huber's Newton steps stop at this relative miss, and give an outlier at least this curvature.
HUBER_STOP, LEAST_CURVATURE = ByDtype(1e-7, 1e-4), ByDtype(1e-9, 1e-5)
# The duality gap that certifies a Lasso fit, over the mean square of `y`; and where its default
# grids end, as a fraction of the scale of `lam`.
LASSO_GAP, LASSO_FLOOR = ByDtype(1e-9, 1e-4), ByDtype(1e-5, 1e-3)
# The best that an expansion can do, relative to the kernel's size.
EXPANSION_ROUNDING = ByDtype(2e-14, 2e-6)
# The range of a run's stop on a grid, relative to `y`; and the least floor on `mu` there.
GRID_STOPS = ByDtype((1e-10, 1e-8), (1e-6, 1e-6))
GRID_FLOOR = ByDtype(1e-12, 1e-4)
# A grid's core counts as symmetric within this.
GRID_SKEW = ByDtype(1e-12, 1e-5)

# The ranges of `mu` that `tune` scans, and in decades those that `sweep` tries in turn.
TUNED_RANGE = ByDtype((1e-9, 10), (1e-5, 10))
SEARCHED_DECADES = ByDtype([(-9.75, 2.25), (-14.0, -2.0)], [(-6.0, 3.0)])

# Where the quick rule's groups agree this well, the integrand is smooth.
SMOOTH_INTEGRAND = ByDtype(1e-8, 1e-5)
# Beside the target's size, an error this small is lost in the accuracy of the fit itself.
NEGLIGIBLE_ERROR = ByDtype(1e-7, 1e-5)
# Two rules that agree this well on the target and the law are alike.
ALIKE_RULES = ByDtype(1e-9, 3e-6)
# The fraction of the target that Gauss grids may leave unresolved.
UNRESOLVED_TARGET = ByDtype(1e-6, 1e-5)
# The largest normal quantile whose probability differs from 1.
NORMAL_REACH = ByDtype(8.2, 5.29)

# The rounds of the search for a jump, and the least jump beside a function's usual value.
JUMP_ROUNDS = ByDtype(10, 6)
LEAST_JUMP = ByDtype(1e-5, 2e-3)

# How far another device may round a kernel's values differently.
OTHER_DEVICE = ByDtype(1e-10, 1e-4)
# How closely a stored replicate must match when it is run again.
RERUN = ByDtype(2e-4, 2e-3)
# The easy problems of `jaxcoef check` beat the stated accuracy, and TF32 products would not.
SELF_CHECK = ByDtype(1e-7, 5e-5)
