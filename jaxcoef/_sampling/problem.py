"""A regression problem, and samples from it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from .._core import checks
from .._core.function import Function, Signature, stage, wrap
from .._core.hardware import require_memory, tile_rows
from .._core.placement import on_any_mesh, on_device_of_data
from .._core.status import Status
from .._core.transforms import map_rows
from .._core.workarounds import materialized
from .._kernels.algebra import Kernel, KernelLike, Point, Scalar, as_kernel
from .bridges import LEVELS, states
from .dependence import dependent_parts, replacing_them
from .laws import Marginal, Uniform, require_marginal
from .noise import Noise
from .rows import Row

Sample = tuple[Float[Array, "T d"], Float[Array, " T"]]


class Problem(eqx.Module):
    """Rows `x_t ~ marginal`, `y_t = target(x_t) + noise`, and the kernel to fit with.

    It describes a regression task whose truth is known, so that `sample` can draw from it and
    `sweep` can measure the error of a fit. That error is taken under the limit of the marginal.

    Args:
        kernel: a built-in kernel, or any JAX function of two points.
        target: the regression function, a JAX function of one point of shape `(d,)`.
        marginal: one of `jaxcoef.marginals`; uniform on [0, 1] by default.
        noise: one of `jaxcoef.noise`; none by default.
        nodes: roughly how many quadrature nodes measure an error, from 1024 up. By default
            32768 in one dimension, where a smooth fit takes a shorter rule, 16384 in two
            and 8192 in more. A larger number is always used in full.
    """

    kernel: Kernel
    target: Function
    marginal: Marginal
    noise: Noise | None
    nodes: int = eqx.field(static=True)

    def __init__(
        self,
        kernel: KernelLike,
        target: Callable[[Point], Scalar],
        marginal: Marginal | None = None,
        noise: Noise | None = None,
        *,
        nodes: int | None = None,
    ) -> None:
        self.kernel = as_kernel(kernel)
        self.target = wrap(target, Signature("target", ("point",), "scalar"))
        self.marginal = Uniform() if marginal is None else require_marginal("marginal", marginal)
        if not isinstance(noise, Noise | None):
            raise TypeError(
                "noise must be None or one of jaxcoef.noise, such as Gaussian(0.1) or "
                f"Sampler(function), got {noise!r}"
            )
        self.noise = noise
        self.nodes = (
            default_nodes(self.dim) if nodes is None else checks.count("nodes", nodes, 1024)
        )

    @property
    def dim(self) -> int:
        return self.marginal.dim


def default_nodes(dim: int) -> int:
    return {1: 32768, 2: 16384}.get(dim, 8192)


def require_problem(problem: Any) -> Problem:
    if not isinstance(problem, Problem):
        raise TypeError(f"problem must be a jaxcoef.Problem, got {type(problem).__name__}")
    return problem


def staged(problem: Problem, dtype: np.dtype) -> Problem:
    law: Any = require_problem(problem).marginal
    while law.parts:
        law = law.parts[0]
    if dtype.itemsize < 8 and hasattr(law, "low") and not checks.is_traced(law):
        low, high = np.asarray(law.low), np.asarray(law.high)
        moved = np.finfo(dtype).eps / 2 * np.maximum(np.abs(low), np.abs(high))
        checks.require_spread("the marginal", moved, high - low, dtype)
    return stage(problem, problem.dim, dtype)


def sample_size(name: str, size: Any) -> int:
    size = checks.count(name, size)
    # Blocks run a little past the last row, and Markov processes read only so many bits.
    limit = min(np.iinfo(jnp.result_type(int)).max - 2**20, 2**LEVELS - 2**20)
    if size > limit:
        raise ValueError(f"{name} must be at most {limit} in {checks.default_dtype()}, got {size}")
    return size


@on_device_of_data
def sample(key: Array, problem: Problem, size: int) -> Sample:
    """Draw `x` of shape `(size, d)` and `y` of shape `(size,)`.

    Row `t`, counting from 1, is drawn from `rho_t`. A shorter sample is a prefix of a longer one,
    and a float32 sample is the float64 one to within rounding.

    The cost is linear in `size`, and a sample that would not fit in memory is refused.

    Example:
        >>> import jax, jaxcoef as jc
        >>> problem = jc.Problem(jc.kernels.Gaussian(0.2), lambda x: 2 * x[0])
        >>> x, y = jc.sample(jax.random.key(0), problem, 5)
        >>> x.shape, bool((y == 2 * x[:, 0]).all())
        ((5, 1), True)
    """
    dtype, size = checks.default_dtype(), sample_size("size", size)
    key, problem = checks.random_key(key), staged(problem, dtype)
    require_memory(
        2 * size * (problem.dim + 2) * dtype.itemsize,
        f"a sample of size {size}",
        "sweep and LowRank stream their samples instead",
    )
    x, y = _sample(key, problem, size, dtype)
    if not checks.is_traced(x, y) and not (np.isfinite(x).all() and np.isfinite(y).all()):
        raise ValueError(f"problem gave a sample that is not finite: {Status.NOT_FINITE.advice}")
    return x, y


@partial(jax.jit, static_argnums=(2, 3))
@on_any_mesh
def _sample(key: Array, problem: Problem, size: int, dtype: np.dtype) -> Sample:
    rows = tile_rows(32 * problem.dim)
    return map_rows(lambda tile: draw(key, problem, tile, dtype, len(tile)), jnp.arange(size), rows)


@partial(jax.jit, static_argnums=(3, 4))
def draw(
    key: Array,
    problem: Problem,
    indices: Int[Array, " T"],
    dtype: np.dtype,
    span: int | None = None,
) -> Sample:
    """The rows of a sample at these indices, which count from 0.

    Dependent rows come sooner if they are known to lie within a `span` of rows from the first.
    """
    stream = Row.of(key, indices[0], dtype).child(0)
    hidden = [
        states(part.bridge(dtype), stream, indices, span)
        for part in dependent_parts(problem.marginal)
    ]

    def one(index: Array, hidden: list) -> tuple[Point, Scalar]:
        row, upcoming = Row.of(key, index, dtype), iter(hidden)
        marginal = replacing_them(problem.marginal, lambda part: part.given(next(upcoming)))
        x = materialized(marginal.draw(row.child(0)))
        y = problem.target(x)
        if problem.noise is not None:
            y += problem.noise.draw(row.child(1), x)
        return x, materialized(y)

    return jax.vmap(one)(indices, hidden)
