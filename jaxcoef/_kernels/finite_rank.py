"""Kernels with a finite expansion, which `LowRank` solves exactly."""

import itertools
import math
from collections import Counter
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._core.checks import POSITIVE, Number, count, default_dtype, parameter
from .._core.function import Function, Signature, wrap
from .._core.numerics import chebyshev_sum, sin_pi
from .algebra import Factored, Features, Kernel, Point, Scalar
from .radial import per_dimension


class FiniteRank(Factored):
    """The kernel `phi(x) @ psi(u)`, for two JAX functions that map a point to equally many
    features.

    `psi` is `phi` by default. `LowRank` fits it exactly and in linear time, in any dimension, for
    up to 4096 features.
    """

    phi: Function
    psi: Function

    def __init__(
        self, phi: Callable[[Point], Features], psi: Callable[[Point], Features] | None = None
    ) -> None:
        self.phi = wrap(phi, Signature("phi", ("point",), "vector"))
        self.psi = wrap(phi if psi is None else psi, Signature("psi", ("point",), "vector"))

    def rank(self, dim: int) -> int:
        point = jax.ShapeDtypeStruct((dim,), default_dtype())
        return jax.eval_shape(lambda x: self.features(x)[0], point).size

    def features(self, x: Point) -> tuple[Features, Features]:
        phi, psi = jnp.asarray(self.phi(x)), jnp.asarray(self.psi(x))
        if phi.shape != psi.shape:
            raise ValueError(f"phi and psi must be equally long, got {phi.size} and {psi.size}")
        return phi, psi


class Polynomial(Kernel):
    """The polynomial kernel `(scale * x @ u + offset)**degree`.

    In `d` dimensions its rank is `comb(d + degree, d)`, and up to a rank of 4096 `LowRank` fits it
    exactly. `degree` is a positive integer. `scale` is a number, or one for each dimension.
    """

    degree: int = eqx.field(static=True)
    scale: Number
    offset: Number

    def __init__(self, degree: int = 2, scale: Number = 1.0, offset: Number = 1.0) -> None:
        self.degree = count("degree", degree)
        self.scale = parameter("scale", scale, max_ndim=1)
        self.offset = parameter("offset", offset)

    def __call__(self, x: Point, u: Point) -> Scalar:
        inner = jnp.sum(per_dimension("scale", self.scale, x) * x * u)
        return (inner + self.offset) ** self.degree

    def rank(self, dim: int) -> int:
        return math.comb(dim + self.degree, dim)

    def features(self, x: Point) -> tuple[Features, Features]:
        monomials = list(itertools.combinations_with_replacement(range(len(x) + 1), self.degree))
        multinomials = [
            math.factorial(self.degree) / math.prod(map(math.factorial, Counter(m).values()))
            for m in monomials
        ]
        factors = np.array(monomials)
        phi = jnp.append(per_dimension("scale", self.scale, x) * x, self.offset)[factors].prod(1)
        return jnp.array(multinomials, x.dtype) * phi, jnp.append(x, 1)[factors].prod(1)


class Spectral(Factored):
    """`sum(s_j * 2 cos(pi j x) sin(pi j u))` with `s_j = (-1)**(j+1) / j**decay`, in one dimension.

    Asymmetric and indefinite. Under the uniform law on [0, 1] its singular values are `|s_j|`.
    """

    decay: Number
    terms: int = eqx.field(static=True)

    def __init__(self, decay: Number = 2.0, terms: int = 32) -> None:
        self.decay = parameter("decay", decay, POSITIVE)
        self.terms = count("terms", terms)

    def rank(self, dim: int) -> int:
        return self.terms

    def features(self, x: Point) -> tuple[Features, Features]:
        if x.shape != (1,):
            raise ValueError(f"x must be one-dimensional for Spectral, got {len(x)} dimensions")
        j = jnp.arange(1, self.terms + 1, dtype=x.dtype)
        singular = jnp.where(j % 2 == 1, 1, -1) * j**-self.decay
        return math.sqrt(2) * singular * sin_pi(j * x[0] + 0.5), math.sqrt(2) * sin_pi(j * x[0])

    def target(self, r: Number) -> CosineSeries:
        """The function `sum(|s_j|**(2 r) / sqrt(j) * sqrt(2) cos(pi j x))`, of source order `r`."""
        j = np.arange(1.0, self.terms + 1)
        return CosineSeries(
            math.sqrt(2) * j ** (-2 * parameter("r", r, POSITIVE) * self.decay - 0.5)
        )


class CosineSeries(eqx.Module):
    """`sum(coefficients[j - 1] * cos(pi j x))`."""

    coefficients: Number

    def __call__(self, x: Point) -> Scalar:
        # As a Chebyshev series it needs one cosine, not one a term.
        return chebyshev_sum(self.coefficients, sin_pi(x[0] + 0.5))
