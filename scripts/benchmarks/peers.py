"""Other ways to the same coefficients. Each builds its own matrix.

Optional packages are imported where they are used, since the GPU script does without them.
"""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from scipy.sparse.linalg import LinearOperator, lsqr

from .tools import miss, timed


def _filtered(u, s, vt, y, lams):
    gains = s / (s**2 + lams[:, None] * len(y) ** 2)
    return np.moveaxis((gains[:, None] * (y.T @ u)) @ vt, 1, 2).reshape(len(lams), *y.shape)


def eigh(work, x, y, lams):
    s, u = np.linalg.eigh(work.numpy(x, x))
    return _filtered(u, s, u.T, y, lams)


def svd(work, x, y, lams):
    return _filtered(*np.linalg.svd(work.numpy(x, x)), y, lams)


def randomized(rank, work, x, y, lams):
    from sklearn.utils.extmath import randomized_svd

    return _filtered(*randomized_svd(work.numpy(x, x), rank, random_state=0), y, lams)


def scikit_learn(work, x, y, lams):
    from sklearn.linear_model import ridge_regression

    columns = y.reshape(len(y), -1)
    penalties = np.repeat(lams * len(y) ** 2, columns.shape[1])
    coef = ridge_regression(work.numpy(x, x), np.tile(columns, len(lams)), penalties, solver="svd")
    return coef.reshape(len(lams), -1, len(y)).swapaxes(1, 2).reshape(len(lams), *y.shape)


def himalaya_svd(work, x, y, lams):
    import himalaya.ridge

    columns = y.reshape(len(y), -1)
    penalties = np.repeat(lams * len(y) ** 2, columns.shape[1])
    coef = himalaya.ridge.solve_ridge_svd(
        work.numpy(x, x), np.tile(columns, len(lams)), penalties, warn=False
    )
    return coef.T.reshape(len(lams), -1, len(y)).swapaxes(1, 2).reshape(len(lams), *y.shape)


def scipy_lsqr(work, x, y, lams, tolerance=1e-9):
    matrix, options = work.numpy(x, x), {"atol": tolerance, "btol": tolerance, "conlim": 0}
    return np.array([lsqr(matrix, y, lam**0.5 * len(y), **options)[0] for lam in lams])


def scipy_cholesky(work, x, y, lams):
    matrix = work.numpy(x, x)
    normal, rhs, eye = matrix.T @ matrix, matrix.T @ y, len(y) ** 2 * np.eye(len(y))
    options = {"assume_a": "pos", "check_finite": False, "overwrite_a": True}
    return np.array([scipy.linalg.solve(normal + lam * eye, rhs, **options) for lam in lams])


def cholesky(kernel, x, y, lams):
    matrix = jax.vmap(lambda a: jax.vmap(lambda b: kernel(a, b))(x))(x)
    normal, rhs, eye = matrix.T @ matrix, matrix.T @ y, len(y) ** 2 * jnp.eye(len(y), dtype=x.dtype)
    return jax.lax.map(
        lambda lam: jax.scipy.linalg.cho_solve(
            (jnp.linalg.cholesky(normal + lam * eye), True), rhs
        ),
        lams,
    )


_cholesky = jax.jit(cholesky, static_argnums=0)


def jitted_cholesky(work, x, y, lams):
    return _cholesky(work.plain, x, y, lams)


def fastest(work, x, y, lams, predict, expected, tolerance):
    """The name and the seconds of the fastest peer whose predictions are within the tolerance."""
    peers = {"NumPy eigh": eigh}
    if len(lams) <= 32:
        peers |= {"jitted Cholesky": jitted_cholesky, "SciPy Cholesky": scipy_cholesky}
    if len(lams) <= 32 and y.ndim == 1:
        # The loosest setting that is accurate enough wins.
        peers |= {
            f"SciPy lsqr{' ' * n}": functools.partial(scipy_lsqr, tolerance=10.0**-n)
            for n in range(4, 12)
        }
    if len(lams) * y.size <= 32 * 4096 and (len(x) <= 1024 or len(lams) > 1):
        for module in "sklearn.linear_model", "himalaya.ridge":
            importlib.import_module(module)
        peers |= {"NumPy SVD": svd, "scikit-learn": scikit_learn, "himalaya": himalaya_svd}
    times = {}
    for name, peer in peers.items():
        if name.strip() in times:
            continue
        if peer is jitted_cholesky:
            _cholesky.lower(work.plain, x, y, lams).compile()
        seconds, coef = timed(functools.partial(peer, work, x, y, lams), 0.3, warm=False)
        if miss(predict(coef), expected) <= tolerance:
            times[name.strip()] = seconds
    return min(times.items(), key=lambda item: item[1])


def laplace_on_a_line(x, y, lam, width):
    """The exact fitted values. In sorted order, a product with this kernel is two running sums."""
    order, fitted = np.argsort(x), np.empty(len(x))
    rise = np.exp(x[order] / width)

    def product(v):
        return (np.cumsum(rise * v) / rise + rise * np.cumsum((v / rise)[::-1])[::-1] - v) / len(x)

    matrix = LinearOperator((len(x), len(x)), product, product)
    fitted[order] = product(lsqr(matrix, y[order], lam**0.5, 1e-14, 1e-14, 0, 2000)[0])
    return fitted
