"""The fit by one factorization of the whole matrix."""

from typing import cast

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._core.hardware import on_cpu
from .._core.numerics import matmul
from .._core.status import Status, first_failure, flag
from .._core.transforms import any_in_batch, one_at_a_time_on_cpu
from .._kernels.algebra import Kernel
from .base import Data, Job, Solution, Solver
from .derivative import Lams, Path, Powers
from .operator import Ridge, Stored, ridge_terms, solve_ridge


class Dense(Solver):
    """One SVD, or one `eigh` if the matrix is symmetric. Time `T**3`, whatever `lam` and `y` are."""

    def solve(self, kernel: Kernel, data: Data, lam: Lams) -> Solution:
        return solve_ridge(_DenseRidge(*ridge_terms(kernel, data, store=True)), data, lam)

    def memory(self, job: Job) -> float:
        return 9.0 * job.size**2 * job.dtype.itemsize

    def seconds(self, job: Job) -> float:
        return job.size**3 * (3e-10 if on_cpu() else 2e-11)


class _DenseRidge(Ridge):
    def powers(self, lam: Lams, count: int) -> Powers:
        u, s, vt = self._svd()
        terms = [(matmul(self.y, u) * s[None])[None]]
        for _ in range(count):
            terms.append(terms[-1] / _shifted(s, lam))
        status = first_failure(
            self.status(self.operator.norm(), lam), flag(jnp.isnan(s).any(), Status.NOT_FINITE)
        )
        return matmul(jnp.stack(terms[1:]), vt), status

    def inverse(self, values: Path, lam: Lams) -> Path:
        _, s, vt = self._svd()
        return matmul(matmul(values, vt.T) / _shifted(s, lam), vt)

    def _svd(self) -> tuple[Array, Array, Array]:
        """`u, s, vt`, where `s` may carry signs."""
        matrix = cast(Stored, self.operator).matrix()
        # LAPACK may never return from a NaN; `status` reports it.
        matrix = jnp.where(jnp.isfinite(matrix), matrix, 0)

        def general() -> tuple[Array, Array, Array]:
            u, s, vt = one_at_a_time_on_cpu(jnp.linalg.svd, matrix)
            return u, s, vt

        def symmetric() -> tuple[Array, Array, Array]:
            s, u = one_at_a_time_on_cpu(jnp.linalg.eigh, matrix)
            return u, s, u.T

        return lax.cond(any_in_batch(matrix != matrix.T), general, symmetric)


def _shifted(s: Array, lam: Lams) -> Array:
    return s[None, None] ** 2 + lam[:, None, None]
