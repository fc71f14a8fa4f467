"""The fit by a Krylov method."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from .._core import hardware
from .._core.checks import Domain, count, parameter
from .._core.numerics import nonzero, poison
from .._core.status import Status, first_failure, flag
from .._core.transforms import any_in_batch, map_lanes, map_rows
from .._kernels.algebra import Kernel
from .base import Data, Job, Solution, Solver
from .derivative import Lams, Path, Powers
from .golub_kahan import USUAL_STEPS, golub_kahan
from .lanczos import lanczos
from .operator import Gram, Ridge, Stored, Tiled, Vector, probes, ridge_terms, solve_ridge
from .skeleton import Skeleton, skeleton

# The bound on the relative error of predictions, by bytes per number.
_TOLERANCE = {8: 1e-8, 4: 1e-4}
# Right-hand sides that share each pass over the matrix.
_LANES = 8
# From these sizes, passes over the matrix cost enough to look for symmetry and for low rank.
_SYMMETRY_PAYS, _RANK_PAYS = 1024, 2048
_LANCZOS_STEPS = 160


class Krylov(Solver):
    """One Krylov run for all `lam`. Time `steps * T**2`, for any kernel in any dimension.

    The steps depend on `lam` and on the kernel's spectrum, and hardly on `T`. Left to reach `T`
    steps, the run is a complete factorization, so it always ends with the answer.

    Args:
        store: whether to hold the Gram matrix rather than recompute it in tiles at each step.
            By default, it is held if it takes at most a quarter of the device's memory.
        max_steps: a cap on the steps, and so on the `max_steps * T` numbers of the basis.
            By default, `T` or what fits in an eighth of the memory.
        max_hours: requests estimated to take longer are refused.
    """

    store: bool | None = eqx.field(static=True)
    max_steps: int | None = eqx.field(static=True)
    max_hours: float = eqx.field(static=True)

    def __init__(
        self, *, store: bool | None = None, max_steps: int | None = None, max_hours: float = 2.0
    ) -> None:
        self.store = store
        self.max_steps = None if max_steps is None else count("max_steps", max_steps)
        self.max_hours = parameter("max_hours", max_hours, Domain("positive", lambda v: v > 0))

    def solve(self, kernel: Kernel, data: Data, lam: Lams) -> Solution:
        size, dtype = len(data.x), data.x.dtype
        store, fixed = self._stores(size, dtype), lax.stop_gradient(Tiled(kernel, data.x))
        form: Gram
        if size >= _RANK_PAYS:
            form, error = skeleton(fixed, _skeleton_rank(size), hardware.current().stride)
        else:
            form, error = fixed.stored() if store else fixed, None
        terms = Tiled(kernel, data.x), *ridge_terms(data)
        return solve_ridge(KrylovRidge(*terms, form, error, store, self.max_steps or size), lam)

    def memory(self, job: Job) -> float:
        lanes = min(job.outputs, _LANES)
        basis = lanes * _capacity(self.max_steps or job.size, job.size, lanes, job.dtype)
        matrix = job.size if self._stores(job.size, job.dtype) else 0
        # A skeleton's factors, and the start of each basis while it is copied into a longer one.
        others = min(2 * _skeleton_rank(job.size) + lanes * USUAL_STEPS, job.size)
        return (matrix + basis + others) * float(job.size) * job.dtype.itemsize

    def seconds(self, job: Job) -> float:
        steps = min(job.size, 5 + 2 * np.nan_to_num(job.smallest_lam, nan=1e-4) ** -0.25) * -(
            -job.outputs // _LANES
        )
        evaluations = 1 if self._stores(job.size, job.dtype) else steps
        nanoseconds = evaluations * (0.6 + 0.03 * job.dim) + 0.2 * steps
        return hardware.seconds(job.size**2 * nanoseconds, job.dtype, gpu_gain=100)

    @property
    def hours_allowed(self) -> float:
        return self.max_hours

    def _stores(self, size: int, dtype: np.dtype) -> bool:
        fits = size**2 * dtype.itemsize <= hardware.memory() / 4
        return fits if self.store is None else self.store


def _skeleton_rank(size: int) -> int:
    return 64 if size <= 8192 else 192


def _capacity(max_steps: int, size: int, lanes: int, dtype: np.dtype) -> int:
    affordable = hardware.memory() // (8 * lanes * size * dtype.itemsize)
    return min(max_steps, size, max(affordable, 32))


class KrylovRidge(Ridge):
    """The derivative rule sees `gram`. Solves share `form`, which may be faster."""

    form: Gram
    # The relative error of a skeleton, which may turn out too large to use.
    error: Array | None
    store: bool = eqx.field(static=True)
    max_steps: int = eqx.field(static=True)

    def powers(self, lam: Lams, count: int) -> Powers:
        return self._in_fastest_form(lambda system: system._powers(lam, count), lam)

    def inverse(self, values: Path, lam: Lams) -> Path:
        return self._in_fastest_form(lambda system: system._inverse(values, lam), lam)

    def _in_fastest_form(self, use: Callable[["KrylovRidge"], Any], lam: Lams) -> Any:
        def use_with(gram: Gram, max_steps: int = self.max_steps) -> Any:
            return use(
                dataclasses.replace(self, gram=gram, max_steps=min(max_steps, self.max_steps))
            )

        form, tiled = self.form, self.gram
        if self.error is None:
            return use_with(form)
        assert isinstance(tiled, Tiled)
        assert isinstance(form, Skeleton)
        # The error must be at rounding level for the matrix, and harmless for this lam.
        mu = lam / nonzero(form.squares(self.weights, self.columns**2))
        harmless = 10 * _TOLERANCE[lam.dtype.itemsize] * jnp.sqrt(mu)
        return lax.cond(
            any_in_batch(~(self.error <= jnp.minimum(64 * jnp.finfo(lam.dtype).eps, harmless))),
            lambda: use_with(tiled.stored() if self.store else tiled),
            lambda: use_with(form, len(form.left) + 8),
        )

    def _scale(self, lam: Lams) -> tuple[Array, Array]:
        """A divisor that gives `A` the norm 1, and the status of each `lam`."""
        norm = self.norm()
        return nonzero(norm), self.status(norm, lam)

    def _powers(self, lam: Lams, count: int) -> Powers:
        norm, status = self._scale(lam)
        mu, threshold = _stopping_rule(lam / norm**2, status)
        directions, lengths = map_lanes(_normalize, self.weighted_y())

        def general(u: Vector) -> tuple[Array, Array]:
            g = self.transposed_times(u) / norm
            return self._golub_kahan(norm, g, u, mu, threshold, count, len(directions))

        def symmetric(u: Vector) -> tuple[Array, Array]:
            return lanczos(
                lambda v: self.times(v) / norm,
                u,
                mu,
                threshold,
                count,
                _LANCZOS_STEPS,
                self._stride,
            )

        def column(u: Vector) -> tuple[Array, Array]:
            if not isinstance(self.gram, Stored) or min(len(u), self.max_steps) < _SYMMETRY_PAYS:
                return general(u)
            unsolved = jnp.zeros((count, len(mu), len(u)), u.dtype), jnp.zeros(len(mu), bool)
            powers, converged = lax.cond(is_skew, lambda: unsolved, lambda: symmetric(u))
            return lax.cond(
                any_in_batch(~converged), lambda: general(u), lambda: (powers, converged)
            )

        is_skew = self._is_skew(norm)
        powers, converged = _in_lanes(column, directions)
        order = jnp.arange(count, dtype=lam.dtype).reshape(-1, 1, 1, 1)
        powers = (
            jnp.moveaxis(powers, 0, 2) * (lengths / norm)[None, None, :, None] / norm ** (2 * order)
        )
        return powers, first_failure(status, flag(~converged.all(0), Status.OUT_OF_STEPS))

    def _is_skew(self, norm: Array) -> Array:
        """Whether `A` differs from its transpose by more than rounding."""
        probe = probes(len(self.columns), 1, norm.dtype)[:, 0]
        skew = jnp.linalg.norm(self.times(probe) - self.transposed_times(probe))
        return any_in_batch(~(skew <= 32 * jnp.finfo(norm.dtype).eps * norm))

    def _inverse(self, values: Path, lam: Lams) -> Path:
        norm, status = self._scale(lam)
        rows = values.reshape(-1, values.shape[-1])

        # Each right-hand side needs a run of its own: the basis grown from y does not serve it.
        def column(g: Vector, mu: Lams, threshold: Lams) -> Vector:
            g, length = _normalize(g)
            powers, converged = self._golub_kahan(norm, g, None, mu, threshold, 1, len(rows))
            return poison(powers[0, 0] * (length / norm**2), converged[0])

        rule = (
            jnp.repeat(v, values.shape[1])[:, None] for v in _stopping_rule(lam / norm**2, status)
        )
        return _in_lanes(column, rows, *rule).reshape(values.shape)

    def _golub_kahan(
        self,
        norm: Array,
        g: Vector,
        u: Vector | None,
        mu: Lams,
        threshold: Lams,
        count: int,
        runs: int,
    ) -> tuple[Array, Array]:
        def there_and_back(v: Vector, offset: Vector) -> tuple[Vector, Vector]:
            p, back = self.there_and_back(v / norm, offset)
            return p, back / norm

        capacity = _capacity(self.max_steps, len(g), min(runs, _LANES), g.dtype)
        return golub_kahan(there_and_back, g, u, mu, threshold, count, capacity, self._stride)

    @property
    def _stride(self) -> int:
        # A pass in tiles takes far longer than the wait.
        return 1 if isinstance(self.gram, Tiled) else hardware.current().stride


def _stopping_rule(mu: Lams, status: Array) -> tuple[Lams, Lams]:
    """The error is at most `residual * |g| / mu`, and the solution at least `|g| / (1 + mu)`.

    A threshold that ignored `mu` would stop early on a kernel with one dominant direction.
    """
    return mu, jnp.where(status == 0, _TOLERANCE[mu.dtype.itemsize] * mu / (1 + mu), jnp.inf)


def _normalize(vector: Vector) -> tuple[Vector, Array]:
    largest = nonzero(jnp.abs(vector).max())
    length = jnp.linalg.norm(vector / largest)
    return vector / largest / nonzero(length), length * largest


def _in_lanes(function: Callable[..., Any], *arrays: Array) -> Any:
    return map_rows(lambda tile: map_lanes(function, *tile), arrays, _LANES)
