"""Kernels that are neither radial nor of finite rank."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from .._core.checks import Domain, Number, parameter, require
from .._core.function import Function, Signature, wrap
from .._core.numerics import poison
from .algebra import Kernel, KernelLike, Point, Scalar, as_kernel, terms_of
from .radial import per_dimension


class Tanh(Kernel):
    """The sigmoid kernel `tanh(scale * x @ u + offset)`.

    It is smooth and indefinite. `scale` is a number, or one for each dimension.
    """

    scale: Number
    offset: Number

    def __init__(self, scale: Number = 1.0, offset: Number = 0.0) -> None:
        self.scale = parameter("scale", scale, max_ndim=1)
        self.offset = parameter("offset", offset)

    def __call__(self, x: Point, u: Point) -> Scalar:
        return jnp.tanh(jnp.sum(per_dimension("scale", self.scale, x) * x * u) + self.offset)


class Shifted(Kernel):
    """The asymmetric kernel `kernel(x, u + shift)`, in which each bump stands beside its centre.

    `shift` is a number, or one for each dimension.
    """

    kernel: Kernel
    shift: Number

    def __init__(self, kernel: KernelLike, shift: Number) -> None:
        self.kernel = as_kernel(kernel)
        self.shift = parameter("shift", shift, max_ndim=1)

    def __call__(self, x: Point, u: Point) -> Scalar:
        return self.kernel(x, u + per_dimension("shift", self.shift, x))


class VariableWidth(Kernel):
    """The asymmetric kernel `exp(-|(x - u) / width(u)|**2 / 2)`, whose width depends on the centre.

    `width` is a JAX function of one point that gives a number, or one for each dimension. Where it
    is not positive, the fit fails.
    """

    width: Function

    def __init__(self, width: Callable[[Point], Number]) -> None:
        self.width = wrap(width, Signature("width", ("point",), "vector"))

    def __call__(self, x: Point, u: Point) -> Scalar:
        width = per_dimension("width", jnp.asarray(self.width(u)), x)
        return jnp.exp(-0.5 * jnp.sum(((x - u) * poison(1 / width, width > 0)) ** 2))


class Precomputed(Kernel):
    """The kernel `matrix[x, u]`, for a similarity that you have computed yourself.

    Its points are indices. The matrix has a column for each of the `T` training points. Its first
    `T` rows are those points too, and any later rows are new points. So fit on `arange(T)`, and
    predict at the numbers of the later rows. An index outside the matrix is an error.

    Example:
        >>> import jaxcoef as jc
        >>> kernel = jc.kernels.Precomputed([[1, 0], [0, 1], [1, 1]])
        >>> round(float(jc.fit(kernel, [0, 1], [2, 4], lam=0.25)(2)), 3)
        3.0
    """

    matrix: Number

    def __init__(self, matrix: Number) -> None:
        self.matrix = parameter("matrix", matrix, max_ndim=2)
        if jnp.ndim(self.matrix) != 2:
            raise ValueError(f"matrix must have two axes, got shape {jnp.shape(self.matrix)}")

    def require_indices(self, x: Any, u: Any) -> None:
        rows, columns = self.matrix.shape[-2:]
        for name, indices, limit in ("a point", x, rows), ("a centre", u, columns):
            wanted = (
                f"a whole number below {limit}, to index a {rows} by {columns} Precomputed matrix "
                "whose columns are the training points and whose later rows are new points"
            )
            inside = Domain(wanted, lambda v, limit=limit: (v >= 0) & (v < limit) & (v % 1 == 0))  # type: ignore[misc]
            require(name, indices, inside)

    def __call__(self, x: Point, u: Point) -> Scalar:
        if x.shape != (1,):
            raise ValueError(f"x must hold one index a point for Precomputed, got {len(x)}")
        rows, columns = self.matrix.shape
        i, j = x[0].astype(int), u[0].astype(int)
        # JAX clamps an index that is out of range without a word.
        exists = (i == x[0]) & (i >= 0) & (i < rows) & ((j == u[0]) & (j >= 0) & (j < columns))
        return poison(jnp.asarray(self.matrix)[i, j], exists)


def require_points(kernel: Kernel, x: Any, u: Any) -> None:
    """Raise if concrete points or centres lie outside the kernel's domain."""
    for term in terms_of(kernel):
        if isinstance(term, Precomputed):
            term.require_indices(x, u)
