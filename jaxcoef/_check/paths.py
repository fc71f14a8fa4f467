"""The numerical paths. Each gives its result and the right one, in JAX's current dtype.

Compiling takes nearly all the time, so paths that a program chooses among as it runs share their
shapes, and with them that program.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import kernels, marginals, noise
from .._core import checks, hardware, tolerances
from .._core.numerics import fixed_key
from .._fitting.estimators import GradientFlow, KernelRidge
from .._fitting.fit import fit
from .._fitting.huber import Huber
from .._fitting.lasso import Lasso
from .._fitting.scores import loo_error
from .._kernels.algebra import Kernel
from .._kernels.gram import gram
from .._montecarlo.expected_error import expected_error
from .._sampling.problem import Problem, draw, staged
from .._solvers.base import Solver
from .._solvers.dense import Dense
from .._solvers.krylov import Krylov
from .._solvers.low_rank import LowRank
from .._studies.sweep import sweep
from . import expected

Results = tuple[Any, np.ndarray]

_LAMS = 1e-3, 1e-2
_GRID = LowRank(tol=1e-2)
_ONE_AT_A_TIME = threading.Lock()


class Path(NamedTuple):
    name: str
    run: Callable[[], Results]
    # The accuracy of a path that only approximates.
    tol: float = 0.0

    def allowed(self, dtype: np.dtype) -> float:
        return max(self.tol, tolerances.SELF_CHECK(dtype))


def _bumps(width: Any, shift: float = 0.0, cusp: float | None = None) -> Kernel:
    smooth = kernels.Shifted(kernels.Gaussian(width), shift)
    return smooth if cusp is None else smooth + cusp * kernels.Laplace(width)


def _problem(kernel: Kernel) -> Problem:
    drift = marginals.Mixture(marginals.Uniform(), marginals.Uniform(0.0, 0.2), 0.99)
    return Problem(kernel, lambda x: jnp.sin(6 * x[0]), drift, noise.StudentT(3.0, 0.3))


def _planned(**changes: Any) -> Any:
    """Cut a small job as a large one would be cut."""
    return hardware.planned_for(hardware.current()._replace(**changes))


@functools.cache
def _right_predictions(size: int, dim: int, shape: tuple, lams: tuple) -> np.ndarray:
    x, y = expected.data(size, dim)
    return expected.predictions(expected.bumps(*shape), x, y, lams, x[:16])


def _fit(solver: Solver, size: int, dim: int, shape: tuple, lams: tuple = _LAMS) -> Results:
    x, y = expected.data(size, dim)
    model = fit(_bumps(*shape), x, y, lams, solver=solver)
    # The other dtype is running too, and waits for this answer rather than work it out again.
    with _ONE_AT_A_TIME:
        right = _right_predictions(size, dim, shape, lams)
    return model(x[:16]), right


def _gram() -> Results:
    x = expected.data(301, 3)[0]
    with _planned(memory=2**20, tile_entries=2**14):
        return gram(_bumps(0.4, 0.1, 0.5), x), expected.bumps(0.4, 0.1, 0.5)(x, x)


def _tiled() -> Results:
    (x, y), shape = expected.data(301, 3), (0.4, 0.1, 0.5)
    y, weights = np.cos(y[:, None] + np.arange(9)), x[:, 0]
    with _planned(tile_entries=2**14):
        model = fit(_bumps(*shape), x, y, _LAMS, weights=weights, solver=Krylov(store=False))
        return model(x), expected.predictions(expected.bumps(*shape), x, y, _LAMS, x, weights)


def _in_blocks() -> Results:
    with _planned(slow_pass_entries=2**20):
        return _fit(Krylov(store=False), 2048, 1, (0.2, 0.1, 0.5))


def _over_centres(lam_by_bytes: dict[int, float]) -> Results:
    (x, y), lam = expected.data(5000, 4), lam_by_bytes[checks.default_dtype().itemsize]
    # Each centre comes twice, so the matrix is singular.
    centres = np.tile(x[:128], (2, 1))
    matrix = expected.bumps(0.5, 0.1, 0.5)(x, centres)
    right = expected.ridge(matrix, y, lam * matrix.size) @ matrix[:16].T
    return fit(_bumps(0.5, 0.1, 0.5), x, y, [lam], centres=centres)(x[:16]), right


def _long_run() -> Results:
    """A narrow kernel has a flat spectrum, and takes over 128 steps."""
    return _fit(Krylov(), 2048, 1, (2e-3, 1e-3, 1.0), (1e-8, 1e-2))


def _full_core() -> Results:
    (x, y), table = expected.data(300), expected.bumps(0.2, 0.1, 0.5)
    model = fit(_bumps(0.2, 0.1, 0.5) * (lambda x, u: 1 + x[0]), x, y, _LAMS, solver=_GRID)
    return model(x), expected.predictions(lambda x, u: table(x, u) * (1 + x), x, y, _LAMS, x)


def _cubic(mu_by_bytes: dict[int, float]) -> Results:
    x, y = expected.data(9000)
    # The kernel's largest square is 64.
    lam = 64 * mu_by_bytes[checks.default_dtype().itemsize]
    return fit(kernels.Polynomial(3), x, y, [lam])(x[:16]), expected.cubic_predictions(
        x, y, lam, x[:16]
    )


def _kernel_ridge() -> Results:
    (x, y), shape = expected.data(300, 2), (0.2, 0.02, 0.5)
    matrix, lams = expected.bumps(*shape)(x, x), np.array([1e-2, 1e-1])
    right = [matrix @ np.linalg.solve(matrix + lam * 300 * np.eye(300), y) for lam in lams]
    return fit(_bumps(*shape), x, y, lams, estimator=KernelRidge())(x), np.array(right)


def _gradient_flow() -> Results:
    (x, y), shape = expected.data(100), (0.2, 0.1, 0.5)
    model = fit(_bumps(*shape), x, y, _LAMS, estimator=GradientFlow(), solver=Krylov())
    return model(x), expected.flow(expected.bumps(*shape)(x, x), y, _LAMS)


def _huber() -> Results:
    (x, y), shape = expected.data(60), (0.2, 0.1, 0.5)
    model = fit(_bumps(*shape), x, y, _LAMS[0], estimator=Huber(0.2), solver=Dense())
    return model(x), expected.huber(expected.bumps(*shape)(x, x), y, _LAMS[0], 0.2)


def _lasso() -> Results:
    (x, y), shape = expected.data(40), (0.2, 0.1, 0.5)
    model = fit(_bumps(*shape), x, y, 0.03, estimator=Lasso())
    return model(x), expected.lasso(expected.bumps(*shape)(x, x), y, 0.03)


def _left_out() -> Results:
    x, y = expected.data(40)
    right = expected.left_out(expected.bumps(0.2, 0.1)(x, x), y, _LAMS)
    return loo_error(_bumps(0.2, 0.1), x, y, _LAMS), right


def _sampling() -> Results:
    dtype = checks.default_dtype()
    # Without float64, JAX has no integer to number the later rows with.
    starts = [0, 2**31 - 2**21] + [2**32 - 64, 2**43] * (dtype.itemsize == 8)
    rows = np.add.outer(starts, np.arange(128)).ravel()
    key = jax.random.fold_in(fixed_key(), 5)
    drawn = draw(key, staged(_problem(kernels.Constant()), dtype), rows, dtype)
    return jnp.column_stack(drawn), np.column_stack(expected.sample(5, rows))


def _sweep(solver: Solver, shape: tuple = (0.2, 0.1)) -> Results:
    """The replicates fill one batch of lanes on every device, and part of another."""
    dtype, sizes = checks.default_dtype(), (50, 200)
    replicates, key = 4 * jax.local_device_count() + 1, fixed_key()
    with _planned(lanes=4), jax.default_device(hardware.device().platform):
        study = sweep(
            key,
            _problem(_bumps(*shape)),
            sizes,
            _LAMS,
            replicates,
            solver=solver,
            dtype=dtype,
            progress=False,
        )
    if set(study.solvers) != {type(solver).__name__}:
        raise ValueError(f"the sweep fell back on {study.solvers}")
    table = expected.bumps(*shape)
    right = [[expected.error(table, i, size, _LAMS) for size in sizes] for i in range(replicates)]
    return study.errors, np.array(right)


def _lam_and_width(point: Any, exp: Callable) -> tuple[Any, Any]:
    return 1e-2 * exp(point[0]), 0.25 * exp(point[1])


def _fit_derivatives(solver: Any) -> Results:
    """A prediction, its gradient in `lam` and the width, and that gradient's own change."""
    (x, y), origin, direction = expected.data(40), np.zeros(2), np.array([1.0, -0.5])
    if solver.streams:
        solver = solver.prepare(_bumps(0.25, 0.1), x, _LAMS)

    def ours(point: jax.Array) -> jax.Array:
        lam, width = _lam_and_width(point, jnp.exp)
        return fit(_bumps(width, 0.1), x, y, lam, solver=solver)(x[0, 0])

    def right(point: np.ndarray) -> float:
        lam, width = _lam_and_width(point, np.exp)
        return expected.predictions(expected.bumps(width, 0.1), x, y, lam, x[:1]).item()

    @jax.jit
    def derivatives(point: jax.Array, direction: jax.Array) -> jax.Array:
        (value, gradient), (_, change) = jax.jvp(jax.value_and_grad(ours), (point,), (direction,))
        return jnp.hstack([value, gradient, change])

    gradient = expected.derivative(right)
    change = expected.derivative(gradient)(origin) @ direction
    return derivatives(origin, direction), np.hstack([right(origin), gradient(origin), change])


def _error_gradient() -> Results:
    def ours(point: jax.Array) -> jax.Array:
        lam, width = _lam_and_width(point, jnp.exp)
        key = fixed_key()
        return expected_error(key, _problem(_bumps(width, 0.1)), 40, lam, 3)

    def right(point: np.ndarray) -> Any:
        lam, width = _lam_and_width(point, np.exp)
        return np.mean([expected.error(expected.bumps(width, 0.1), i, 40, lam) for i in range(3)])

    return jax.jit(jax.grad(ours))(np.zeros(2)), expected.derivative(right)(np.zeros(2))


def _path(name: str, run: Callable[..., Results], *arguments: Any, tol: float = 0.0) -> Path:
    return Path(name, functools.partial(run, *arguments), tol)


PATHS = [
    _path("sampling, early and late rows", _sampling),
    _path("gram, in tiles", _gram),
    _path("Dense, by eigh", _fit, Dense(), 100, 1, (0.2, 0.0, 0.5)),
    _path("Dense, by SVD", _fit, Dense(), 100, 1, (0.2, 0.1, 0.5)),
    _path("Dense, of low rank", _fit, Dense(), 512, 1, (0.4, 0.1)),
    _path("Krylov, stored", _fit, Krylov(), 2048, 1, (0.2, 0.1, 0.5)),
    _path("Krylov, by Lanczos", _fit, Krylov(), 2048, 1, (0.2, 0.0, 0.5)),
    _path("Krylov, on a skeleton", _fit, Krylov(), 2048, 1, (0.2, 0.1, 0.0)),
    _path("Krylov, a long run", _long_run),
    _path("Krylov, in tiles, weights, 9 outputs", _tiled),
    _path("Krylov, in preconditioned blocks", _in_blocks),
    _path("chosen centres, in one pass", _over_centres, {8: 1e-2, 4: 1e-2}),
    _path("chosen centres, in two passes", _over_centres, {8: 1e-11, 4: 1e-5}),
    _path("LowRank, exact features", _cubic, {8: 1e-3, 4: 1e-3}),
    _path("Krylov on those features", _cubic, {8: 1e-12, 4: 1e-6}),
    _path("LowRank, smooth, in a plane", _fit, LowRank(), 300, 2, (0.8, 0.1)),
    _path("grid by FFT, in a plane", _fit, _GRID, 300, 2, (0.4, 0.1, 0.2), tol=1e-3),
    _path("grid with a full core", _full_core, tol=1e-3),
    _path("kernel ridge, by Arnoldi", _kernel_ridge),
    _path("gradient flow, by Krylov", _gradient_flow),
    _path("Huber, by Newton steps", _huber),
    _path("Lasso, by active sets", _lasso),
    _path("leave-one-out", _left_out),
    _path("sweep in lanes, Krylov", _sweep, Krylov()),
    _path("sweep in lanes, LowRank", _sweep, LowRank()),
    _path("sweep in lanes, on a grid", _sweep, _GRID, (0.2, 0.1, 0.5), tol=1e-3),
    _path("two derivatives, Dense", _fit_derivatives, Dense()),
    _path("two derivatives, Krylov", _fit_derivatives, Krylov()),
    _path("two derivatives, LowRank on a line", _fit_derivatives, LowRank()),
    _path("gradient of expected_error", _error_gradient),
]
