"""Users' input, turned into arrays or refused by name.

Concrete values stay in NumPy until a compiled call takes them, so that a check costs no device
work and nothing is rounded early. A traced value has only its shape checked.
"""

import contextlib
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from .numerics import poison

# A Python float, a NumPy array or a JAX array: a parameter as its user gave it.
Number = Any
# The lowest and the highest corner.
Box = tuple[np.ndarray, np.ndarray]

# A cast that moves points by this fraction of their spread may merge them beyond recognition.
_CAST_TOLERANCE = 1e-3


class Domain(NamedTuple):
    """The values that a parameter may take."""

    description: str
    contains: Callable[[Any], Any]


FINITE = Domain("finite", lambda v: abs(v) < np.inf)
POSITIVE = Domain("positive and finite", lambda v: (v > 0) & (v < np.inf))
NON_NEGATIVE = Domain("non-negative and finite", lambda v: (v >= 0) & (v < np.inf))
UNIT = Domain("in [0, 1]", lambda v: (v >= 0) & (v <= 1))
OPEN_UNIT = Domain("in (0, 1)", lambda v: (v > 0) & (v < 1))


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_eager() -> bool:
    """Whether no transformation encloses the caller, even one whose arguments it does not use."""
    state = get_opaque_trace_state()
    with jax.core.eval_context():
        return state == get_opaque_trace_state()


def default_dtype() -> np.dtype:
    return np.dtype(np.float64 if jax.enable_x64.value else np.float32)


def driver_dtype(dtype: Any) -> np.dtype:
    with contextlib.suppress(TypeError):
        if (chosen := np.dtype(dtype or np.float64)) in (np.float32, np.float64):
            return chosen
    raise ValueError(f"dtype must be float64 or float32, got {dtype!r}")


def precision(dtype: Any) -> contextlib.AbstractContextManager:
    """The context in which this dtype is JAX's default. Only drivers may enter it."""
    return jax.enable_x64(np.dtype(dtype).itemsize == 8)


def real_array(name: str, value: Any) -> Any:
    """Convert anything array-like to a floating array, keeping all its digits."""
    if not isinstance(value, jax.Array):
        try:
            if np.ma.isMaskedArray(value):
                value = np.ma.filled(value.astype(float), np.nan)
            value = np.asarray(value)
            if value.dtype == object:
                value = value.astype(float)
        except jax.errors.TracerArrayConversionError:
            value = jnp.asarray(value)
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from None
    elif not is_traced(value) and not value.is_fully_addressable:
        # Every host checks all of it, and needs every row as a centre.
        whole = jax.sharding.NamedSharding(value.sharding.mesh, jax.sharding.PartitionSpec())  # type: ignore[attr-defined]
        with jax.core.eval_context():
            value = jax.device_put(value, whole)
    if jnp.issubdtype(value.dtype, jnp.floating):
        return value
    if value.dtype.kind not in "biu":
        way = "; convert dates to numbers, such as years" * (value.dtype.kind in "mM")
        raise TypeError(f"{name} must hold real numbers, got dtype {value.dtype}{way}")
    return value.astype(float)


def require(name: str, value: Any, domain: Domain) -> None:
    """Raise if a concrete value has an entry outside the domain."""
    if is_traced(value):
        return
    value = np.asarray(value)
    inside = domain.contains(value)
    if not inside.all():
        index = [int(i) for i in np.argwhere(~inside)[0]]
        place = f" at index {index}" if index else ""
        place += "; drop or fill what is missing" * bool(index and np.isnan(value[*index]))
        raise ValueError(f"{name} must be {domain.description}, got {value[*index]}{place}")


def parameter(name: str, value: Any, domain: Domain = FINITE, *, max_ndim: int = 0) -> Number:
    """Check a parameter of a kernel or a law. A traced value outside the domain becomes NaN."""
    value = real_array(name, value)
    if value.ndim > max_ndim or value.size == 0:
        wanted = ["a number", "a number or one per dimension", "a matrix"][max_ndim]
        raise ValueError(f"{name} must be {wanted}, got shape {value.shape}")
    if is_traced(value):
        return poison(value, domain.contains(value))
    require(name, value, domain)
    return float(value) if value.ndim == 0 else value


def count(name: str, value: Any, minimum: int = 1) -> int:
    """Check a static whole number. `1e6` is accepted, and so is rounding from `geomspace`."""
    if is_traced(value):
        raise TypeError(f"{name} fixes a shape, so it must be a concrete integer, not traced")
    is_finite_float = isinstance(value, float | np.floating) and np.isfinite(value)
    if is_finite_float and abs(value - np.round(value)) <= 1e-14 * abs(value):
        value = round(value)
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")
    return value


def size_up_to(capacity: int, size: Any, limit_name: str) -> Any:
    """Check a sample size that may be traced."""
    if is_traced(size):
        if jnp.ndim(size) != 0 or not jnp.issubdtype(size.dtype, jnp.integer):
            raise TypeError(f"size must be one integer, got {jax.typeof(size)}")
        return size
    size = count("size", size)
    if size > capacity:
        raise ValueError(f"size must be at most {limit_name} ({capacity}), got {size}")
    return size


def regularization(name: str, value: Any) -> Any:
    value = real_array(name, value)
    if value.size == 0:
        raise ValueError(f"{name} is empty; it needs at least one value")
    require(name, value, POSITIVE)
    return value


def points(name: str, value: Any) -> Any:
    """Convert to shape `(n, d)`."""
    value = real_array(name, value)
    if value.ndim not in (1, 2) or value.size == 0:
        raise ValueError(
            f"{name} must be non-empty, of shape (n,) or (n, d), got shape {value.shape}"
        )
    return value if value.ndim == 2 else value[:, None]


def require_resolved(name: str, x: Any, dtype: np.dtype, beside: Any = None) -> None:
    """Raise if concrete points are not finite, or if rounding would lose their layout, among
    themselves and with the points `beside` them."""
    require(name, x, FINITE)
    if is_traced(x, beside) or x.dtype.itemsize <= dtype.itemsize:
        return
    x = np.asarray(x)
    everything = x if beside is None else np.vstack([x, np.reshape(beside, (-1, x.shape[1]))])
    require_spread(name, np.abs(cast(x, dtype) - x).max(axis=0), np.ptp(everything, axis=0), dtype)


def require_spread(name: str, moved: Any, spread: Any, dtype: np.dtype) -> None:
    moved, spread = np.broadcast_arrays(np.ravel(moved), np.ravel(spread))
    lost = (spread > 0) & (moved > _CAST_TOLERANCE * spread)
    if lost.any():
        raise ValueError(
            f"casting {name} from float64 to {dtype} would move points by {moved[lost][0]:.3g}, "
            f"and their spread is {spread[lost][0]:.3g}; subtract their mean or use float64 "
            "(jax.config.update('jax_enable_x64', True))"
        )


def working_dtype(*arrays: Any) -> np.dtype:
    """The dtype that JAX gives these arrays together, and at least float32."""
    return np.dtype(
        f"f{min(max(4, *(a.dtype.itemsize for a in arrays)), default_dtype().itemsize)}"
    )


def cast(value: Any, dtype: np.dtype) -> Any:
    if isinstance(value, jax.Array):
        return value if value.dtype == dtype and not value.weak_type else value.astype(dtype)
    # An overflow gives inf, which the solvers report.
    with np.errstate(over="ignore"):
        return np.asarray(value, dtype)


def random_key(key: Any) -> jax.Array:
    if jax.dtypes.issubdtype(getattr(key, "dtype", float), jax.dtypes.prng_key):
        if key.shape == ():
            return key
    elif getattr(key, "dtype", None) == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(key)
    raise TypeError(f"key must be one JAX random key, such as jax.random.key(0), got {key!r}")


def box(box: Any) -> tuple[tuple[float, ...], ...]:
    if not hasattr(box, "__len__") or len(box) != 2:
        raise ValueError(f"box must be a pair (low, high), got {box!r}")
    low, high = np.broadcast_arrays(*(parameter("box", side, max_ndim=1) for side in box))
    require("box's high - low", high - low, POSITIVE)
    return tuple(np.ravel(low).tolist()), tuple(np.ravel(high).tolist())


def box_in(corners: tuple[tuple[float, ...], ...], dim: int) -> Box:
    if len(corners[0]) not in (1, dim):
        raise ValueError(f"box has {len(corners[0])} dimensions, but the points have {dim}")
    return np.resize(corners[0], dim), np.resize(corners[1], dim)
