"""The fit by one factorization of the whole matrix."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Array, Float

from .._core.numerics import einsum, matmul, poison
from .._core.workarounds import any_in_batch, one_at_a_time_on_cpu
from .._kernels.algebra import Kernel
from .._kernels.operator import Stored, Tiled
from .._sampling.source import Data, Sample
from .base import Solver
from .derivative import Lams, Path, Powers
from .fits import Fit, OverCentres
from .ridge import KernelRidgeSystem, Ridge, effective_lam, tikhonov


class Modes(NamedTuple):
    """A fit is `functions @ (tikhonov(squares) * (signal + noise))`."""

    functions: Fit
    squares: Float[Array, " modes"]
    signal: Float[Array, " modes"]
    # The covariance of the noise.
    spread: Float[Array, "modes modes"]


class Dense(Solver):
    """One SVD, or one `eigh` if the matrix is symmetric. Time `T**3`, for any `lam` and `y`.

    Kernel ridge takes an LU factorization for each `lam`.
    """

    def solve(self, sample: Sample, lams: Lams) -> Fit:
        data = sample.whole()
        return DenseRidge.of(sample.kernel, data).fit(sample, data, lams)

    def kernel_ridge(self, sample: Sample, lams: Lams) -> Fit:
        data = sample.whole()
        matrix = Tiled(sample.kernel, data.x, data.x).stored()
        return _DenseKernelRidge(matrix, *KernelRidgeSystem.terms(data)).fit(sample, data, lams)

    def modes(self, clean: Sample, noisy: Sample) -> Modes:
        """For the signal in `clean`, and noise whose variances are the weights of `noisy`."""
        data, variances = clean.whole(), noisy.whole().row_weights
        system = DenseRidge.of(clean.kernel, data)
        u, s, vt = system.svd()
        functions = OverCentres(clean.kernel, data.x, s[:, None] * vt * system.columns[None])
        spread = einsum("ta,tb->ab", u * variances[:, None], u)
        return Modes(functions, s**2, matmul(data.y[:, 0], u), spread)


class DenseRidge(Ridge):
    gram: Stored

    @classmethod
    def of(cls, kernel: Kernel, data: Data) -> "DenseRidge":
        return cls(Tiled(kernel, data.x, data.x).stored(), *cls.terms(data))

    def powers(self, lam: Lams, count: int) -> Powers:
        u, s, vt = self.svd()
        terms = [(matmul(self.weighted_y(), u) * s[None])[None]]
        for _ in range(count):
            terms.append(terms[-1] * tikhonov(s**2, lam[:, None]))
        return matmul(jnp.stack(terms[1:]), vt), self.status(jnp.linalg.norm(s), lam)

    def inverse(self, values: Path, lam: Lams) -> Path:
        _, s, vt = self.svd()
        return matmul(einsum("lmj,ij->lmi", values, vt) * tikhonov(s**2, lam[:, None]), vt)

    def svd(self) -> tuple[Array, Array, Array]:
        """`u, s, vt` of `A`, where `s` may carry signs. It is NaN if `A` is not finite."""
        matrix = self.gram.matrix * jnp.outer(jnp.sqrt(self.weights), self.columns)
        finite = jnp.isfinite(matrix).all()
        # LAPACK may never return from a NaN.
        matrix = jnp.where(finite, matrix, 0)

        def general() -> tuple[Array, Array, Array]:
            u, s, vt = one_at_a_time_on_cpu(jnp.linalg.svd, matrix)
            return u, s, vt

        def symmetric() -> tuple[Array, Array, Array]:
            s, u = one_at_a_time_on_cpu(partial(jnp.linalg.eigh, symmetrize_input=False), matrix)
            return u, s, u.T

        skew = jnp.abs(matrix - matrix.T) > 4 * jnp.finfo(matrix.dtype).eps * jnp.abs(matrix)
        u, s, vt = lax.cond(any_in_batch(skew), general, symmetric)
        return u, poison(s, finite), vt


class _DenseKernelRidge(KernelRidgeSystem):
    gram: Stored

    def powers(self, lam: Lams, count: int) -> Powers:
        powers = lu_powers(self._matrix(), self.weighted_y()[None], lam, count)
        return powers, self.status(self.norm(), effective_lam(lam, self.weighted_y(), powers[0]))

    def inverse(self, values: Path, lam: Lams) -> Path:
        return lu_powers(self._matrix(), values, lam, 1)[0]

    def inverse_transposed(self, values: Path, lam: Lams) -> Path:
        return lu_powers(self._matrix().T, values, lam, 1)[0]

    def _matrix(self) -> Array:
        return self.gram.matrix * jnp.outer(self.weights, self.columns)


def lu_powers(matrix: Array, values: Path, lam: Lams, count: int) -> Float[Array, "count l m n"]:
    """`(matrix + lam)**-k` applied to each row of values, for `k = 1, ..., count`."""

    def powers(augmented: Array) -> Array:
        factors, solutions = lu_factor(augmented[: len(matrix)]), [augmented[len(matrix) :].T]
        for _ in range(count):
            solutions.append(lu_solve(factors, solutions[-1]))
        return jnp.stack(solutions[1:]).swapaxes(1, 2)

    def at(pair: tuple[Array, Array]) -> Array:
        shifted = matrix + pair[0] * jnp.eye(len(matrix), dtype=lam.dtype)
        return one_at_a_time_on_cpu(powers, jnp.vstack([shifted, pair[1]]))

    rows = jnp.broadcast_to(values, (len(lam), *values.shape[1:]))
    return lax.map(at, (lam, rows)).swapaxes(0, 1)
