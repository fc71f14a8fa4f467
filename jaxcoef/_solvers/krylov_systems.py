"""The equations of a fit, solved by Krylov runs on the fastest form of their matrix."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._core import hardware, tolerances
from .._core.filters import TIKHONOV, Filter
from .._core.status import first_failure
from .._core.workarounds import any_in_batch
from .._kernels.operator import Operator, Stored, Vector
from .arnoldi import arnoldi
from .derivative import Lams, Path, Powers
from .golub_kahan import golub_kahan
from .lanczos import lanczos
from .ridge import KernelRidgeSystem, Ridge, effective_lam, probes
from .runs import LANES, by_output, by_row, capacity
from .skeleton import is_harmless

# From this size, passes over the matrix cost enough to look for symmetry.
_SYMMETRY_PAYS = 1024
_LANCZOS_STEPS = 160


class Forms(eqx.Module):
    """The derivative rule sees a system's `gram`. Its solves share `form`, which may be faster."""

    form: Any
    # The relative error of a skeleton, which may turn out too large to use.
    error: Array | None
    store: bool = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)

    def fastest(self, system: Any, lam: Lams, power: int, use: Callable[[Any], Any]) -> Any:
        """`use` on the system with that form as its matrix, if the form serves every `lam`."""

        def use_with(gram: Operator, max_steps: int = self.max_steps) -> Any:
            forms = dataclasses.replace(self, max_steps=min(max_steps, self.max_steps))
            return use(dataclasses.replace(system, gram=gram, forms=forms))

        if self.error is None:
            return use_with(self.form)
        norm = dataclasses.replace(system, gram=self.form).norm()
        return lax.cond(
            any_in_batch(~is_harmless(self.error, norm, lam, power)),
            lambda: use_with(system.gram.stored() if self.store else system.gram),
            lambda: use_with(self.form, len(self.form.left) + 8),
        )

    def limits(self, gram: Operator, vector: Vector, runs: int) -> tuple[int, int]:
        """A run's most steps, and the steps between its tests for convergence."""
        # A pass in tiles takes far longer than the wait for a test.
        stride = 1 if gram.is_recomputed else hardware.current().stride
        return capacity(self.max_steps, len(vector), min(runs, LANES), vector.dtype), stride


class KrylovRidge(Ridge):
    forms: Forms

    def powers(self, lam: Lams, filter: Filter) -> Powers:
        return self.forms.fastest(self, lam, 2, lambda system: system._powers(lam, filter))

    def inverse(self, values: Path, lam: Lams) -> Path:
        return self.forms.fastest(self, lam, 2, lambda system: system._inverse(values, lam))

    def _powers(self, lam: Lams, filter: Filter) -> Powers:
        norm, status = self.divisor(lam)
        rule, runs = _stopping_rule(lam / norm**2, status), len(self.y)

        def general(u: Vector) -> tuple[Array, Array]:
            return self._golub_kahan(norm, self.transposed_times(u) / norm, u, rule, filter, runs)

        def symmetric(u: Vector) -> tuple[Array, Array]:
            stride = self.forms.limits(self.gram, u, runs)[1]
            return lanczos(lambda v: self.times(v) / norm, u, *rule, filter, _LANCZOS_STEPS, stride)

        def column(u: Vector) -> tuple[Array, Array]:
            if not self._may_be_symmetric:
                return general(u)
            shape = filter.count, len(lam), len(u)
            unsolved = jnp.zeros(shape, u.dtype), jnp.zeros(len(lam), bool)
            powers, converged = lax.cond(is_skew, lambda: unsolved, lambda: symmetric(u))
            return lax.cond(
                any_in_batch(~converged), lambda: general(u), lambda: (powers, converged)
            )

        is_skew = self._may_be_symmetric and self._is_skew(norm)
        return by_output(column, self.weighted_y(), status, norm, norm**2)

    def _inverse(self, values: Path, lam: Lams) -> Path:
        norm, status = self.divisor(lam)

        def run(g: Vector, *rule: Lams) -> tuple[Array, Array]:
            unknown = jnp.zeros_like(g, shape=self.weights.shape)
            return self._golub_kahan(norm, g, unknown, rule, TIKHONOV, values[..., 0].size)

        return by_row(run, values, _stopping_rule(lam / norm**2, status)) / norm**2

    @property
    def _may_be_symmetric(self) -> bool:
        """Whether to look for symmetry."""
        size, is_stored = len(self.columns), isinstance(self.gram, Stored)
        is_long = min(size, self.forms.max_steps) >= _SYMMETRY_PAYS
        return is_stored and is_long and len(self.weights) == size

    def _is_skew(self, norm: Array) -> Array:
        """Whether `A` differs from its transpose by more than rounding."""
        probe = probes(len(self.columns), 1, norm.dtype)[:, 0]
        skew = jnp.linalg.norm(self.times(probe) - self.transposed_times(probe))
        return any_in_batch(~(skew <= 32 * jnp.finfo(norm.dtype).eps * norm))

    def _golub_kahan(
        self, norm: Array, g: Vector, u: Vector, rule: Any, filter: Filter, runs: int
    ) -> tuple[Array, Array]:
        def there_and_back(v: Vector, offset: Vector) -> tuple[Vector, Vector]:
            p, back = self.there_and_back(v / norm, offset)
            return p, back / norm

        (mu, threshold), limits = rule, self.forms.limits(self.gram, g, runs)
        return golub_kahan(there_and_back, g, u, mu, threshold, filter, *limits)


class KrylovKernelRidge(KernelRidgeSystem):
    forms: Forms

    def powers(self, lam: Lams, filter: Filter) -> Powers:
        return self.forms.fastest(self, lam, 1, lambda system: system._powers(lam, filter))

    def inverse(self, values: Path, lam: Lams) -> Path:
        return self.forms.fastest(self, lam, 1, lambda s: s._inverse(s.times, values, lam))

    def inverse_transposed(self, values: Path, lam: Lams) -> Path:
        return self.forms.fastest(
            self, lam, 1, lambda s: s._inverse(s.transposed_times, values, lam)
        )

    def _powers(self, lam: Lams, filter: Filter) -> Powers:
        norm, status = self.divisor(lam)
        rule, b = _stopping_rule(lam / norm, status), self.weighted_y()
        limits = self.forms.limits(self.gram, b[0], len(b))

        def column(u: Vector) -> tuple[Array, Array]:
            return arnoldi(lambda v: self.times(v) / norm, u, *rule, filter, *limits)

        powers, status = by_output(column, b, status, norm, norm)
        near_pole = self.status(norm, effective_lam(lam, b, powers[0]))
        return powers, first_failure(status, near_pole)

    def _inverse(self, times: Callable[[Vector], Vector], values: Path, lam: Lams) -> Path:
        norm, status = self.divisor(lam)
        limits = self.forms.limits(self.gram, values[0, 0], values[..., 0].size)

        def run(g: Vector, mu: Lams, threshold: Lams) -> tuple[Array, Array]:
            return arnoldi(lambda v: times(v) / norm, g, mu, threshold, TIKHONOV, *limits)

        return by_row(run, values, _stopping_rule(lam / norm, status)) / norm


def _stopping_rule(mu: Lams, status: Array) -> tuple[Lams, Lams]:
    """The error is at most `residual * |g| / mu`, and the solution at least `|g| / (1 + mu)`.

    A threshold that ignored `mu` would stop early on a kernel with one dominant direction.
    """
    return mu, jnp.where(status == 0, tolerances.KRYLOV_STOP(mu.dtype) * mu / (1 + mu), jnp.inf)
