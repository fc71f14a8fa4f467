"""The fit by Golub-Kahan bidiagonalization."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import hardware
from .._core.checks import Domain, count, parameter
from .._core.numerics import nonzero, poison
from .._core.status import Status, first_failure, flag
from .._core.transforms import map_lanes, map_rows
from .._kernels.algebra import Kernel
from .base import Data, Job, Solution, Solver
from .derivative import Lams, Path, Powers
from .golub_kahan import golub_kahan
from .operator import Ridge, Stored, Vector, ridge_terms, solve_ridge

# The bound on the relative error of predictions, by bytes per number.
_TOLERANCE = {8: 1e-8, 4: 1e-4}
# Right-hand sides that share each pass over the matrix.
_LANES = 8


class Krylov(Solver):
    """One Golub-Kahan run for all `lam`. Time `steps * T**2`, for any kernel in any dimension.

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
        terms = ridge_terms(kernel, data, self._stores(size, dtype))
        return solve_ridge(_KrylovRidge(*terms, self.max_steps or size), lam)

    def memory(self, job: Job) -> float:
        lanes = min(job.outputs, _LANES)
        basis = lanes * _capacity(self.max_steps or job.size, job.size, lanes, job.dtype)
        matrix = job.size if self._stores(job.size, job.dtype) else 0
        return (matrix + basis) * float(job.size) * job.dtype.itemsize

    def seconds(self, job: Job) -> float:
        steps = min(job.size, 5 + 3 * job.smallest_lam**-0.25) * -(-job.outputs // _LANES)
        evaluations = 1 if self._stores(job.size, job.dtype) else steps
        nanoseconds = evaluations * (1 + 0.05 * job.dim) + 0.2 * steps
        return job.size**2 * nanoseconds * (1e-9 if hardware.on_cpu() else 1e-11)

    @property
    def hours_allowed(self) -> float:
        return self.max_hours

    def _stores(self, size: int, dtype: np.dtype) -> bool:
        fits = size**2 * dtype.itemsize <= hardware.memory() / 4
        return fits if self.store is None else self.store


def _capacity(max_steps: int, size: int, lanes: int, dtype: np.dtype) -> int:
    affordable = hardware.memory() // (8 * lanes * size * dtype.itemsize)
    return min(max_steps, size, max(affordable, 32))


class _KrylovRidge(Ridge):
    max_steps: int = eqx.field(static=True)

    def powers(self, lam: Lams, count: int) -> Powers:
        norm = nonzero(self.norm())
        status = self.status(norm, lam)

        def column(y: Vector) -> tuple[Array, Array]:
            u, length = _normalize(y)
            g = self.there_and_back(jnp.zeros_like(u), u)[1] / norm
            powers, converged = self._run(norm, g, u, lam, status == 0, count, len(self.y))
            order = jnp.arange(count, dtype=lam.dtype).reshape(-1, 1, 1)
            return powers * (length / norm) / norm ** (2 * order), converged

        powers, converged = _in_lanes(column, self.weighted_y())
        return jnp.moveaxis(powers, 0, 2), first_failure(
            status, flag(~converged.all(0), Status.OUT_OF_STEPS)
        )

    def inverse(self, values: Path, lam: Lams) -> Path:
        norm = nonzero(self.norm())
        rows = values.reshape(-1, values.shape[-1])

        # Each right-hand side needs a run of its own: the basis grown from y does not serve it.
        def column(g: Vector, lam: Lams) -> Vector:
            g, length = _normalize(g)
            wanted = self.status(norm, lam) == 0
            powers, converged = self._run(norm, g, None, lam, wanted, 1, len(rows))
            return poison(powers[0, 0] * (length / norm**2), converged[0])

        lams = jnp.repeat(lam, values.shape[1])[:, None]
        return _in_lanes(column, rows, lams).reshape(values.shape)

    def _run(
        self,
        norm: Array,
        g: Vector,
        u: Vector | None,
        lam: Lams,
        wanted: Array,
        count: int,
        runs: int,
    ) -> tuple[Array, Array]:
        def there_and_back(v: Vector, offset: Vector) -> tuple[Vector, Vector]:
            p, back = self.there_and_back(v / norm, offset)
            return p, back / norm

        mu = lam / norm**2
        # The error is at most residual * |g| / mu, and the solution at least |g| / (1 + mu).
        # A threshold that ignored mu would stop early on a kernel with one dominant direction.
        threshold = jnp.where(wanted, _TOLERANCE[g.dtype.itemsize] * mu / (1 + mu), jnp.inf)
        capacity = _capacity(self.max_steps, len(g), min(runs, _LANES), g.dtype)
        stride = 4 if isinstance(self.gram, Stored) and not hardware.on_cpu() else 1
        return golub_kahan(there_and_back, g, u, mu, threshold, count, capacity, stride)


def _normalize(vector: Vector) -> tuple[Vector, Array]:
    largest = nonzero(jnp.abs(vector).max())
    length = jnp.linalg.norm(vector / largest)
    return vector / largest / nonzero(length), length * largest


def _in_lanes(function: Callable[..., Any], *arrays: Array) -> Any:
    return map_rows(lambda tile: map_lanes(function, *tile), arrays, _LANES)
