"""The fit by one factorization of the whole matrix."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Array, Float

from .._core.filters import Filter
from .._core.numerics import einsum, matmul, poison
from .._core.workarounds import all_finite, any_in_batch
from .._kernels.algebra import Kernel
from .._kernels.operator import Skeleton, Stored, Tiled
from .._sampling.data import Data
from .._sampling.source import Sample
from .base import Solver
from .derivative import Lams, Path, Powers
from .fits import Fit, OverCentres
from .krylov import Krylov
from .ridge import KernelRidgeSystem, Ridge, effective_lam
from .skeleton import is_harmless, skeleton
from .spectrum import Spectrum, row_products

# From this size, a factorization costs enough to look for low rank.
_RANK_PAYS = 512


class Modes(NamedTuple):
    """A fit is `functions @ (tikhonov(squares) * (signal + noise))`."""

    functions: Fit
    squares: Float[Array, " modes"]
    signal: Float[Array, " modes"]
    # The covariance of the noise.
    spread: Float[Array, "modes modes"]


class Dense(Solver):
    """One SVD, or one `eigh` if the matrix is symmetric. Time `T**3`, for any `lam` and `y`.

    From 512 rows, a matrix of low numerical rank is factorized through its skeleton.
    Kernel ridge takes an LU factorization for each `lam`.
    """

    takes_centres: ClassVar[bool] = True
    takes_filters: ClassVar[bool] = True

    def solve(self, sample: Sample, lams: Lams) -> Fit:
        data = sample.whole()
        gram, terms = sample.gram(data), Ridge.terms(data, sample.centres)
        thin = thin_form(gram)
        system = _ThinOrDense(gram, *terms, *thin) if thin else DenseRidge(gram.stored(), *terms)
        return system.fit(gram, lams, sample.filter)

    def kernel_ridge(self, sample: Sample, lams: Lams) -> Fit:
        data = sample.whole()
        gram = sample.gram(data)
        return _DenseKernelRidge(gram.stored(), *KernelRidgeSystem.terms(data)).fit(gram, lams)

    def for_one_lam(self) -> Solver:
        return Krylov()

    def modes(self, clean: Sample, noisy: Sample) -> Modes:
        """For the signal in `clean`, and noise whose variances are the weights of `noisy`."""
        data, variances = clean.whole(), noisy.whole().row_weights
        system = DenseRidge.of(clean.kernel, data)
        u, s, vt = system.svd()
        functions = OverCentres(clean.kernel, data.x, s[:, None] * vt * system.columns[None])
        spread = einsum("ta,tb->ab", u * variances[:, None], u)
        return Modes(functions, s**2, matmul(data.y[:, 0], u), spread)


def thin_form(gram: Tiled) -> tuple[Skeleton, Array] | None:
    """A skeleton and its error, if the matrix is large enough to look for one."""
    side, fixed = min(len(gram.x), len(gram.u)), lax.stop_gradient(gram)
    return skeleton(fixed, fixed, side // 8) if side >= _RANK_PAYS else None


class BySVD(Ridge):
    @abc.abstractmethod
    def svd(self) -> tuple[Array, Array, Array]:
        """`u, s, vt` of `A`, where `s` may carry signs. It is NaN if `A` is not finite."""

    def powers(self, lam: Lams, filter: Filter) -> Powers:
        u, s, vt = self.svd()
        powers = Spectrum(s**2, vt).powers(matmul(self.weighted_y(), u) * s[None], lam, filter)
        return powers, self.status(jnp.linalg.norm(s), lam)

    def inverse(self, values: Path, lam: Lams) -> Path:
        _, s, vt = self.svd()
        return Spectrum(s**2, vt).inverse(values, lam)


class DenseRidge(BySVD):
    gram: Stored

    @classmethod
    def of(cls, kernel: Kernel, data: Data) -> DenseRidge:
        return cls(Tiled(kernel, data.x, data.x).stored(), *cls.terms(data))

    def svd(self) -> tuple[Array, Array, Array]:
        matrix = self.gram.matrix * jnp.outer(jnp.sqrt(self.weights), self.columns)
        finite = all_finite(matrix)
        # LAPACK may never return from a NaN.
        matrix = jnp.where(finite, matrix, 0)

        def general() -> tuple[Array, Array, Array]:
            u, s, vt = jnp.linalg.svd(matrix, full_matrices=False)
            return u, s, vt

        def symmetric() -> tuple[Array, Array, Array]:
            s, u = jnp.linalg.eigh(matrix, symmetrize_input=False)
            return u, s, u.T

        if matrix.shape == matrix.T.shape:
            skew = jnp.abs(matrix - matrix.T) > 4 * jnp.finfo(matrix.dtype).eps * jnp.abs(matrix)
            u, s, vt = lax.cond(any_in_batch(skew), general, symmetric)
        else:
            u, s, vt = general()
        return u, poison(s, finite), vt


class ThinRidge(BySVD):
    gram: Skeleton

    def svd(self) -> tuple[Array, Array, Array]:
        sides = self.gram.left * jnp.sqrt(self.weights)[None], self.gram.right * self.columns[None]
        (left, a), (right, b) = (jnp.linalg.qr(side.T) for side in sides)
        ones = jnp.ones_like(a[0])
        u, s, vt = DenseRidge(Stored(row_products(a, b)), ones, ones, self.y).svd()
        return matmul(left, u), s, row_products(vt, right)


class _ThinOrDense(Ridge):
    gram: Tiled
    form: Skeleton
    error: Array

    def powers(self, lam: Lams, filter: Filter) -> Powers:
        return self._fastest(lam, lambda system: system.powers(lam, filter))

    def inverse(self, values: Path, lam: Lams) -> Path:
        return self._fastest(lam, lambda system: system.inverse(values, lam))

    def _fastest(self, lam: Lams, use: Callable[[BySVD], Any]) -> Any:
        terms = self.weights, self.columns, self.y
        thin = ThinRidge(self.form, *terms)
        return lax.cond(
            any_in_batch(~is_harmless(self.error, thin.norm(), lam, 2)),
            lambda: use(DenseRidge(self.gram.stored(), *terms)),
            lambda: use(thin),
        )


class _DenseKernelRidge(KernelRidgeSystem):
    gram: Stored

    def powers(self, lam: Lams, filter: Filter) -> Powers:
        powers = lu_powers(self._matrix(), self.weighted_y()[None], lam, filter.count)
        return powers, self.status(self.norm(), effective_lam(lam, self.weighted_y(), powers[0]))

    def inverse(self, values: Path, lam: Lams) -> Path:
        return lu_powers(self._matrix(), values, lam, 1)[0]

    def inverse_transposed(self, values: Path, lam: Lams) -> Path:
        return lu_powers(self._matrix().T, values, lam, 1)[0]

    def _matrix(self) -> Array:
        return self.gram.matrix * jnp.outer(self.weights, self.columns)


def lu_powers(matrix: Array, values: Path, lam: Lams, count: int) -> Float[Array, "count l m n"]:
    """`(matrix + lam)**-k` applied to each row of values, for `k = 1, ..., count`."""

    def at(pair: tuple[Array, Array]) -> Array:
        factors = lu_factor(matrix + pair[0] * jnp.eye(len(matrix), dtype=lam.dtype))
        solutions = [pair[1].T]
        for _ in range(count):
            solutions.append(lu_solve(factors, solutions[-1]))
        return jnp.stack(solutions[1:]).swapaxes(1, 2)

    rows = jnp.broadcast_to(values, (len(lam), *values.shape[1:]))
    return lax.map(at, (lam, rows)).swapaxes(0, 1)
