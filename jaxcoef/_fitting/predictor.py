"""What `fit` returns: the part that every result shares, and the result without coefficients."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._core import checks
from .._core.function import Function
from .._core.hardware import require_memory, tile_rows
from .._core.numerics import poison
from .._core.placement import on_any_mesh, on_device_of_data
from .._core.status import Status, first_failure, flag, raise_if_failed
from .._core.transforms import map_rows
from .._kernels.pairwise import Points
from .._solvers.fits import Values


class Fitted(eqx.Module):
    if TYPE_CHECKING:
        # A subclass holds these among its own fields.
        @property
        def centres(self) -> Array: ...

        @property
        def status(self) -> Array: ...

    @property
    @abc.abstractmethod
    def outputs(self) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def predictions(self, x: Points) -> tuple[Array, Array | None]:
        """At checked points: the values, and a status if they can fail."""

    @property
    def ok(self) -> Bool[Array, "*lam"]:
        """Whether each fit met its tolerance."""
        return self.status == 0

    @on_device_of_data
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
        if not jax.export.is_symbolic_dim(x_new.shape[0]):
            numbers = len(x_new) * self.status.size * math.prod(self.outputs)
            require_memory(numbers * dtype.itemsize, "predicting x_new", "pass it in parts")
        values, status = self.in_own_precision(
            lambda: self.predictions(checks.cast(x_new, dtype)), x_new
        )
        raise_if_failed(status, what="the prediction")
        return values

    @property
    def is_wider(self) -> bool:
        """Whether it is in float64 while JAX's default is not, as a driver's result may be."""
        return self.centres.dtype.itemsize > checks.default_dtype().itemsize

    def in_own_precision(self, compute: Callable[[], Any], *inputs: Any) -> Any:
        """JAX would round a wider result, so that comes back as NumPy."""
        if not self.is_wider:
            return compute()
        if checks.is_traced(inputs):
            raise TypeError(
                "to trace a float64 model, set jax.config.update('jax_enable_x64', True)"
            )
        with jax.enable_x64(True), jax.core.eval_context():
            return jax.device_get(compute())

    def arranged(self, values: Values) -> Array:
        """One column for each function, in the shape that users get. NaN where the fit failed."""
        values = values.reshape(values.shape[0], *self.status.shape, *self.outputs)
        return poison(jnp.moveaxis(values, 0, self.status.ndim), self.ok)


class Predictor(Fitted):
    """The result of an estimator without coefficients. It is called and indexed like a `Model`.

    Attributes:
        centres: the training points, of shape `(T, d)`.
        status: as in a `Model`, like `approximation` and `extras`.
    """

    function: Function = eqx.field(repr=False)
    # Which of the function's values each fit and output takes.
    columns: Int[Array, "..."] = eqx.field(repr=False)
    centres: Float[Array, "T d"]
    status: Int[Array, "*lam"]
    approximation: Float[Array, "*lam"]
    extras: dict[str, Float[Array, "*lam"]] = eqx.field(repr=False)

    def __hash__(self) -> int:
        # `jax.jit(predictor)` needs one, and arrays have none.
        return id(self)

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.columns.shape[self.status.ndim :]

    def predictions(self, x: Points) -> tuple[Array, None]:
        return _predict(self, x), None

    def __getitem__(self, index: Any) -> Predictor:
        if self.centres.ndim > 2:
            raise TypeError("index a stack of predictors inside the vmap that makes it")
        places = flat_places(self.status.shape, index if isinstance(index, tuple) else (index,))
        return dataclasses.replace(
            self,
            columns=jnp.reshape(self.columns, (-1, *self.outputs))[places],
            status=first_failure(
                flag(places < 0, Status.BAD_ARGUMENT), jnp.ravel(self.status)[places]
            ),
            approximation=jnp.ravel(self.approximation)[places],
            extras={name: jnp.ravel(values)[places] for name, values in self.extras.items()},
        )


def flat_places(shape: tuple[int, ...], index: tuple) -> Any:
    """The flat positions that an index picks; -1 where a traced one is out of range."""
    places = np.arange(math.prod(shape)).reshape(shape)
    if checks.is_traced(index):
        return jnp.asarray(places).at[index].get(mode="fill", fill_value=-1)
    try:
        return places[index]
    except IndexError as error:
        raise IndexError(f"the model holds fits of shape {shape}: {error}") from None


@jax.jit
@on_any_mesh
def _predict(predictor: Predictor, x: Points) -> Array:
    if predictor.centres.ndim > 2:
        return jax.vmap(_predict, (0, None))(predictor, x)
    values = map_rows(jax.vmap(predictor.function), x, tile_rows(len(predictor.centres)))
    return predictor.arranged(values[:, predictor.columns])
