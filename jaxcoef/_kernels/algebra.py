"""What a kernel is, and its sums, products and scalings."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.checks import Number, parameter
from .._core.function import Function, Signature, wrap
from .._core.numerics import matmul

Point = Float[Array, " d"]
Scalar = Float[Array, ""]
Features = Float[Array, " rank"]
KernelLike = Callable[[Point, Point], Any]


class Kernel(eqx.Module):
    """The base class of kernels. A subclass defines `__call__(x, u)` for a point and a centre.

    A kernel need not be symmetric or positive. One of finite rank may define `rank` and `features`.
    """

    # NumPy then leaves `np.float64(2) * kernel` to `__rmul__`.
    __array_ufunc__ = None

    @abc.abstractmethod
    def __call__(self, x: Point, u: Point) -> Scalar: ...

    def rank(self, dim: int) -> int | None:
        """The length of `features`, or None if the kernel has no finite expansion."""
        return None

    def features(self, x: Point) -> tuple[Features, Features]:
        """`phi(x)` and `psi(x)`, where `k(x, u) = phi(x) @ psi(u)`."""
        raise TypeError(f"{type(self).__name__} is not of finite rank")

    def __add__(self, other: Any) -> Kernel:
        return Sum(self, _operand(other))

    def __mul__(self, other: Any) -> Kernel:
        return Product(self, _operand(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Kernel:
        return self * -1.0

    def __sub__(self, other: Any) -> Kernel:
        return self + -_operand(other)

    def __rsub__(self, other: Any) -> Kernel:
        return -self + other

    def __truediv__(self, divisor: Number) -> Kernel:
        return self * (1 / divisor)


class Factored(Kernel):
    """A kernel that is defined by its `features`."""

    def __call__(self, x: Point, u: Point) -> Scalar:
        return matmul(self.features(x)[0], self.features(u)[1])


class Custom(Kernel):
    """The kernel `function(x, u)`, for any JAX function of a point and a centre.

    Both have shape `(d,)`, and the result is one real number. Every call wraps a plain function for
    you, so you need this class only to combine two functions by `+`, `-` or `*`.
    """

    function: Function

    def __init__(self, function: KernelLike) -> None:
        self.function = wrap(function, Signature("kernel", ("point", "point"), "scalar"))

    def __call__(self, x: Point, u: Point) -> Scalar:
        return self.function(x, u)


class Constant(Kernel):
    """The kernel `k(x, u) = value`, of rank 1.

    Adding it to another kernel gives the fit an intercept, which is penalized like the rest.
    `kernel + 1` does the same.
    """

    value: Number

    def __init__(self, value: Number = 1.0) -> None:
        self.value = parameter("a kernel's constant", value)

    def __call__(self, x: Point, u: Point) -> Scalar:
        return jnp.asarray(self.value)

    def rank(self, dim: int) -> int:
        return 1

    def features(self, x: Point) -> tuple[Features, Features]:
        return jnp.full(1, self.value, x.dtype), jnp.ones(1, x.dtype)


class _Pair(Kernel):
    first: Kernel
    second: Kernel


class Sum(_Pair):
    def __call__(self, x: Point, u: Point) -> Scalar:
        return self.first(x, u) + self.second(x, u)

    def rank(self, dim: int) -> int | None:
        first, second = self.first.rank(dim), self.second.rank(dim)
        return first and second and first + second

    def features(self, x: Point) -> tuple[Features, Features]:
        phi, psi = map(jnp.append, self.first.features(x), self.second.features(x), strict=True)
        return phi, psi


class Product(_Pair):
    def __call__(self, x: Point, u: Point) -> Scalar:
        return self.first(x, u) * self.second(x, u)

    def rank(self, dim: int) -> int | None:
        first, second = self.first.rank(dim), self.second.rank(dim)
        return first and second and first * second

    def features(self, x: Point) -> tuple[Features, Features]:
        phi, psi = map(jnp.kron, self.first.features(x), self.second.features(x), strict=True)
        return phi, psi


class Adjoint(Kernel):
    kernel: Kernel

    def __call__(self, x: Point, u: Point) -> Scalar:
        return self.kernel(u, x)


def as_kernel(kernel: KernelLike) -> Kernel:
    if isinstance(kernel, type):
        raise TypeError(
            f"kernel must be an instance, such as {kernel.__name__}(...), not the class"
        )
    return kernel if isinstance(kernel, Kernel) else Custom(kernel)


def terms_of(kernel: Kernel) -> list[Kernel]:
    """The kernels that its sums and products are made of."""
    if isinstance(kernel, _Pair):
        return [*terms_of(kernel.first), *terms_of(kernel.second)]
    return [kernel]


def _operand(value: Any) -> Kernel:
    return as_kernel(value) if callable(value) else Constant(value)
