"""Spectral filters, each applied with Tikhonov's own small solves.

A filter `g` gives `t = g(N) b`. Those here are `g(s) = (1 - (1 + s / (n lam))**-n) / s`. The order
`n` is 1 for Tikhonov's and infinite for gradient flow. All have `g(0) = 1 / lam`, and a Krylov run
that has solved Tikhonov's equation at `lam` has solved each of them to about the same accuracy.

With `M = N + pole * lam` and `u = pole * lam / M`, a filter is `p(u) / M` for a short polynomial
`p`. So are its derivatives in `lam`, because `du / dlog(lam) = u (1 - u)`.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from numpy.polynomial import Chebyshev

from . import tolerances


class Filter(NamedTuple):
    """Its rows are `t[1] = g(N) b` and `t[k + 1] = -(dt[k] / dlam) / k`, up to `count`.

    For Tikhonov's, they are the powers `(N + lam)**-k b`.
    """

    order: float = 1
    count: int = 1  # type: ignore[assignment]

    def log_left(self, ratio: np.ndarray) -> np.ndarray:
        """On the host, `log(1 - s g(s))` at `ratio = s / lam`: what a fit leaves out."""
        return -ratio if np.isinf(self.order) else -self.order * np.log1p(ratio / self.order)

    def pole(self, lam: Array) -> Array:
        """The shift of the solves that `rows` takes."""
        return lam if self.order == 1 else _polynomial(self.order, lam.dtype)[0] * lam

    def shifts(self, lam: Array) -> Array:
        """Those that a run follows: the poles come first, and `lam`, which stops it, last."""
        return lam if self.order == 1 else jnp.append(self.pole(lam), lam)

    def rows(
        self, first: Float[Array, "lams ..."], solve: Callable[[Array], Array], lam: Array
    ) -> Float[Array, "count lams ..."]:
        """From `first = M**-1 b`, and the function that applies `M**-1`."""
        if self.order == 1:
            powers = itertools.accumulate(
                range(self.count - 1), lambda t, _: solve(t), initial=first
            )
            return jnp.stack(list(powers))
        lam = jnp.expand_dims(lam, range(1, first.ndim))
        table, pole = _coefficients(self, lam.dtype), self.pole(lam)

        def add_term(state: tuple, coefficients: Array) -> tuple[tuple, None]:
            total, last, term, factor = state
            following = factor * (2 * pole * solve(term) - term) - last
            total += jnp.expand_dims(coefficients, range(1, total.ndim)) * following[None]
            return (total, term, following, jnp.full_like(factor, 2)), None

        total = jnp.stack([entry * first for entry in table[0]])
        start = total, jnp.zeros_like(first), first, jnp.ones((), lam.dtype)
        total = lax.scan(add_term, start, jnp.asarray(table[1:]))[0][0]
        return jnp.stack([row / lam**k for k, row in enumerate(total)])


TIKHONOV = Filter()


@functools.cache
def _polynomial(order: float, dtype: np.dtype) -> tuple[float, Chebyshev]:
    """The pole, and the `p` of least degree that is accurate. It is exact for a low order."""

    def exact(u: np.ndarray, pole: float) -> np.ndarray:
        return -np.expm1(Filter(order).log_left(pole * (1 - u) / u)) / (1 - u)

    u = np.linspace(1e-6, 1 - 1e-6, 512)
    for degree in itertools.count(1):
        for pole in [order] if order <= degree + 1 else np.linspace(0.6, 1.4, 9) * degree:
            p = Chebyshev.interpolate(exact, degree, [0, 1], (pole,))
            if np.abs(p(u) - exact(u, pole)).max() <= tolerances.FILTER(dtype):
                return float(pole), p
    raise AssertionError


def _coefficients(filter: Filter, dtype: np.dtype) -> Float[np.ndarray, "terms count"]:
    rows = [_polynomial(filter.order, dtype)[1]]
    u = Chebyshev.identity([0, 1])
    for k in range(1, filter.count):
        rows.append(rows[-1] - (1 - u) * (u * rows[-1]).deriv() / k)
    return np.array(list(itertools.zip_longest(*(p.coef for p in rows), fillvalue=0)), dtype)
