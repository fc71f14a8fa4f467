"""A fitted function, or an array of them."""

import math
import os
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._core import checks
from .._core.function import replaced
from .._core.numerics import poison
from .._core.placement import on_any_mesh
from .._core.status import Status, first_failure, flag
from .._kernels.algebra import Kernel
from .._kernels.general import require_points
from .._kernels.gram import Points, unless_coarse
from .._solvers.fits import Nodes, OverCentres
from .._solvers.series import ChebyshevSeries, Series, Shortcut
from .._solvers.shortcut import OwnFeatures, Pickled
from . import model_file
from .padding import cut, may_pad, padded, shared_length
from .predictor import Fitted, flat_places


class Model(Fitted):
    """The fitted function `f(x) = sum(coef[j] * kernel(x, centres[j]))`, for each `lam`.

    `fit` makes it. Call it to predict, and index it to pick one `lam`. It is a pytree, so it passes
    through `jit`, `vmap` and `grad`.

    Attributes:
        coef: the coefficients, of shape `lam.shape + y.shape`; NaN where the fit failed.
        centres: the training points, of shape `(T, d)`.
        kernel: the kernel, with the values that it had at the time of the fit.
        status: why each fit failed, as a `jaxcoef.Status` code; 0 where it did not.
        approximation: the estimated relative error of a fit on a grid of splines, and otherwise 0.
        extras: what the estimator reports of each fit, by name, such as the "lam" of `Selected`.
    """

    # What the shortcut gives for this very object. It is no field, so no changed copy inherits it.
    __slots__ = ("_series",)

    coef: Float[Array, "..."]
    centres: Float[Array, "T d"]
    kernel: Kernel
    status: Int[Array, "*lam"]
    approximation: Float[Array, "*lam"]
    shortcut: Shortcut | None = eqx.field(default=None, repr=False)
    extras: dict[str, Float[Array, "*lam"]] = eqx.field(default_factory=dict, repr=False)

    def __hash__(self) -> int:
        # `jax.jit(model)` needs one, and arrays have none.
        return id(self)

    @property
    def outputs(self) -> tuple[int, ...]:
        """`y.shape[1:]`."""
        return self.coef.shape[self.status.ndim + 1 :]

    def predictions(self, x: Points) -> tuple[Array, Array | None]:
        require_points(self.kernel, x, self.centres)
        series, points, centres = series_of(self), x.shape[0], self.centres.shape[-2]
        if checks.is_traced(x) or self.centres.ndim > 2:
            return predict(self, series, x)
        is_shared = (shared_length(points), shared_length(centres)) == (points, centres)
        # With a series, a prediction takes far less time than a copy of many coefficients.
        numbers = max(self.coef.size // centres * points, 16 * self.coef.size)
        if is_shared or not may_pad(numbers, self, x):
            return predict(self, series, x)
        axis = self.status.ndim
        wider = replaced(self, centres=padded(self.centres), coef=padded(self.coef, axis, 0))
        values, status = predict(wider, series, padded(x))
        return cut(values, points, axis), status

    def over_first(self, count: int) -> Model:
        """Without the later centres, whose coefficients must be 0."""
        coef = cut(self.coef, count, self.status.ndim)
        return replaced(self, coef=coef, centres=cut(self.centres, count))

    def __getitem__(self, index: Any) -> Model:
        """The fits at these places in `lam`, indexed as `lam` itself would be.

        In a stack of models from `vmap`, the stack's axes come first. A traced index that is out
        of range gives a failed fit.
        """
        entries: Any = index if isinstance(index, tuple) else (index,)
        stacked = self.centres.ndim - 2
        if stacked and entries and entries[0] is Ellipsis:
            entries = (slice(None),) * (self.status.ndim - len(entries) + 1) + entries[1:]
        shape, sides = self.status.shape, (entries[:stacked], entries[stacked:])
        # Arrays on both sides pick pairs, so each member has a place of its own.
        paired = all(any(np.ndim(e) for e in side if hasattr(e, "__len__")) for side in sides)
        if paired:
            members, places = divmod(flat_places(shape, entries), math.prod(shape[stacked:]))
        else:
            members, places = map(
                flat_places, (shape[:stacked], shape[stacked:]), sides, strict=True
            )
        return self.in_own_precision(lambda: _take(self, members, places, paired), index)

    def save(self, path: str | os.PathLike) -> None:
        """Write one `.npz` file, atomically and with no pickle. `jaxcoef.load` reads it.

        A kernel that holds a function is not stored: pass it to `load` again.
        """
        model_file.write(path, vars(self))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"extras": {}} | state)
        if "series" in state:
            vars(self)["shortcut"] = _shortcut_of_release_0_2(self, vars(self).pop("series"))


def _shortcut_of_release_0_2(model: Model, series: Series | None) -> Shortcut | None:
    if not isinstance(series, ChebyshevSeries):
        return None if series is None else OwnFeatures()
    coef: Any = np.moveaxis(np.asarray(model.coef), model.status.ndim, model.centres.ndim - 2)
    return Pickled(series, model.kernel, model.centres, coef.reshape(*model.centres.shape[:-1], -1))


def with_series(model: Model, series: Series | None) -> Model:
    object.__setattr__(model, "_series", series)
    return model


def series_of(model: Model) -> Series | None:
    """The model as a series, if it has a shortcut. It is worked out once for each object."""
    series = getattr(model, "_series", None)
    if series is not None or model.shortcut is None:
        return series
    if checks.is_traced(model):
        return _series(model)
    with jax.core.eval_context():
        series = _series(model)
    with_series(model, series)
    return series


def _columns(model: Model) -> Float[Array, "T functions"]:
    return jnp.moveaxis(model.coef, model.status.ndim, 0).reshape(len(model.centres), -1)


@partial(jax.jit, static_argnums=3)
@on_any_mesh
def _take(model: Model, members: Array, places: Array, paired: bool) -> Model:
    def pick(tree: Any, axes: int, place: Array) -> Any:
        def entry(leaf: Array) -> Array:
            return leaf.reshape(math.prod(leaf.shape[:axes]), *leaf.shape[axes:])[place]

        return jax.tree.map(entry, tree)

    def of_member(member: Array, places: Array) -> Model:
        one = pick(model, model.centres.ndim - 2, member)
        fits = one.coef, one.status, one.approximation, one.extras
        coef, status, approximation, extras = pick(fits, one.status.ndim, places)
        exists = (member >= 0) & (places >= 0)
        status = first_failure(flag(~exists, Status.BAD_ARGUMENT), status)
        coef = poison(coef, exists)
        return Model(coef, one.centres, one.kernel, status, approximation, one.shortcut, extras)

    for _ in range(members.ndim):
        of_member = jax.vmap(of_member, (0, 0 if paired else None))
    return of_member(members, places)


@jax.jit
@on_any_mesh
def _series(model: Model) -> Series | None:
    if model.centres.ndim > 2:
        return jax.vmap(_series)(model)
    assert model.shortcut
    return model.shortcut.series(model.kernel, model.centres, _columns(model))


@jax.jit
@on_any_mesh
def predict(model: Model, series: Series | None, x: Points) -> tuple[Array, Array | None]:
    """The values, and in float32 whether the points are too coarse for them."""
    if model.centres.ndim > 2:
        # A stack of models, as `vmap(fit)` returns.
        return jax.vmap(predict, (0, 0, None))(model, series, x)
    fit = OverCentres(model.kernel, model.centres, _columns(model).T, series=series)
    values = model.arranged(fit.at(Nodes(x)))
    # The fit has checked the centres' own surroundings, so a few of them are enough.
    return unless_coarse(values, model.kernel, x, model.centres, 64)
