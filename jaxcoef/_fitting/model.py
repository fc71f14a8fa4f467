"""A fitted function, or an array of them."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .._core import checks
from .._core.hardware import require_memory
from .._core.numerics import poison
from .._core.transforms import any_in_batch
from .._kernels.algebra import Kernel
from .._kernels.gram import Points, gram_product
from .._solvers.series import Series


class Model(eqx.Module):
    """`f(x) = sum(coef[j] * kernel(x, centres[j]))`, for each `lam`. Made by `fit`.

    Attributes:
        coef: the coefficients, of shape `lam.shape + y.shape`; NaN where the fit failed.
        centres: the training points, of shape `(T, d)`.
        kernel: the kernel, with the values that it had at the time of the fit.
        status: why each fit failed, as a `jaxcoef.Status` code; 0 where it did not.
        approximation: the estimated relative error of `LowRank(tol=...)`, and otherwise 0.
    """

    coef: Float[Array, "..."]
    centres: Float[Array, "T d"]
    kernel: Kernel
    status: Int[Array, "*lam"]
    approximation: Float[Array, "*lam"]
    series: Series | None = eqx.field(repr=False)

    def __hash__(self) -> int:
        # `jax.jit(model)` needs one, and arrays have none.
        return id(self)

    @property
    def ok(self) -> Bool[Array, "*lam"]:
        """Whether each fit met its tolerance."""
        return self.status == 0

    @property
    def outputs(self) -> tuple[int, ...]:
        """`y.shape[1:]`."""
        return self.coef.shape[self.status.ndim + 1 :]

    def __call__(self, x_new: Any) -> Float[Array, "..."]:
        """Predict at points of shape `(n, d)`, or `(n,)` in one dimension.

        One point, a number in one dimension and of shape `(d,)` in more, gives no axis `n`.
        """
        x_new, dim = checks.real_array("x_new", x_new), self.centres.shape[-1]
        if x_new.shape == ((dim,) if dim > 1 else ()):
            return self(x_new.reshape(1, dim)).squeeze(self.status.ndim)
        x_new, dtype = checks.points("x_new", x_new), np.dtype(self.centres.dtype)
        if x_new.shape[1] != dim:
            raise ValueError(
                f"x_new has shape {x_new.shape}, but the model was fitted on points of shape "
                f"{self.centres.shape[-2:]}"
            )
        checks.require_resolved("x_new", x_new, dtype, beside=self.centres)
        numbers = len(x_new) * (self.coef.size // self.centres.shape[-2])
        require_memory(numbers * dtype.itemsize, "predicting x_new", "pass it in parts")
        return in_own_precision(self, lambda: predict(self, checks.cast(x_new, dtype)), x_new)


def in_own_precision(model: Model, compute: Callable[[], Array], *inputs: Any) -> Any:
    """A float64 model from a driver stays float64 when JAX's default is not, by giving NumPy."""
    if model.centres.dtype.itemsize <= checks.default_dtype().itemsize:
        return compute()
    if checks.is_traced(inputs):
        raise TypeError("to trace a float64 model, set jax.config.update('jax_enable_x64', True)")
    with jax.enable_x64(True), jax.core.eval_context():
        return np.asarray(compute())


@jax.jit
def predict(model: Model, x: Points) -> Array:
    if model.centres.ndim > 2:
        # A stack of models, as `vmap(fit)` returns.
        return jax.vmap(predict, (0, None))(model, x)
    lam_shape = model.status.shape

    def from_centres() -> Array:
        columns = jnp.moveaxis(model.coef, len(lam_shape), 0).reshape(len(model.centres), -1)
        return gram_product(model.kernel, x, model.centres, columns)

    if model.series is None:
        values = from_centres()
    else:
        covered, fast = model.series.covers(x), model.series(x)
        values = lax.cond(
            any_in_batch(~covered),
            lambda: jnp.where(covered[:, None], fast, from_centres()),
            lambda: fast,
        )
    values = values.reshape(len(x), *lam_shape, *model.outputs)
    return poison(jnp.moveaxis(values, 0, len(lam_shape)), model.ok)
