"""The fit by one factorization of the whole matrix."""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._core import hardware
from .._core.numerics import einsum, matmul, poison
from .._core.transforms import any_in_batch, one_at_a_time_on_cpu
from .._kernels.algebra import Kernel
from .base import Data, Job, Solution, Solver
from .derivative import Lams, Path, Powers
from .operator import Ridge, Stored, Tiled, ridge_terms, solve_ridge


class Dense(Solver):
    """One SVD, or one `eigh` if the matrix is symmetric. Time `T**3`, for any `lam` and `y`."""

    def solve(self, kernel: Kernel, data: Data, lam: Lams) -> Solution:
        return solve_ridge(DenseRidge.of(kernel, data), lam)

    def memory(self, job: Job) -> float:
        return 9.0 * job.size**2 * job.dtype.itemsize

    def seconds(self, job: Job) -> float:
        return hardware.seconds(0.3 * job.size**3, job.dtype, gpu_gain=15)


class DenseRidge(Ridge):
    gram: Stored

    @classmethod
    def of(cls, kernel: Kernel, data: Data) -> "DenseRidge":
        return cls(Tiled(kernel, data.x).stored(), *ridge_terms(data))

    def powers(self, lam: Lams, count: int) -> Powers:
        u, s, vt = self.svd()
        terms = [(matmul(self.weighted_y(), u) * s[None])[None]]
        for _ in range(count):
            terms.append(terms[-1] / _shifted(s, lam))
        return matmul(jnp.stack(terms[1:]), vt), self.status(jnp.linalg.norm(s), lam)

    def inverse(self, values: Path, lam: Lams) -> Path:
        _, s, vt = self.svd()
        return matmul(einsum("lmj,ij->lmi", values, vt) / _shifted(s, lam), vt)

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


def _shifted(s: Array, lam: Lams) -> Array:
    return s[None, None] ** 2 + lam[:, None, None]
