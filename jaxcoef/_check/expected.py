"""The right answers, in NumPy and float64. Nothing here touches JAX or the code that is checked."""

from collections.abc import Callable
from typing import Any

import numpy as np
lazy from scipy.linalg import cho_factor, cho_solve
lazy from scipy.optimize import nnls

Table = Callable[[np.ndarray, np.ndarray], np.ndarray]


def data(size: int, dim: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Values that float32 holds exactly, so that both dtypes solve the same problem."""
    rng = np.random.default_rng(size)
    x = rng.random((size, dim), np.float32)
    y = np.sin(6 * x[:, 0]) + 0.3 * rng.standard_normal(size, np.float32)
    return x.astype(float), y.astype(float)


def bumps(width: float, shift: float = 0.0, cusp: float = 0.0) -> Table:
    """A shifted Gaussian, plus `cusp` times a Laplace kernel."""

    def table(x: np.ndarray, u: np.ndarray) -> np.ndarray:
        differences = [x[:, None, axis] - u[None, :, axis] for axis in range(x.shape[1])]
        values = np.exp(-0.5 * sum((d - shift) ** 2 for d in differences) / width**2)
        if cusp:
            values += cusp * np.exp(-np.sqrt(sum(d**2 for d in differences)) / width)
        return np.asarray(values)

    return table


def ridge(design: np.ndarray, y: np.ndarray, penalties: Any, weights: Any = 1.0) -> np.ndarray:
    """For each penalty, the least `sum(weights * (design @ a - y)**2) + penalty * |a|**2`."""
    root = np.sqrt(np.broadcast_to(weights, len(y)))
    design, y = design * root[:, None], (y.T * root).T
    normal, solutions = design.T @ design, []
    for penalty in np.ravel(penalties):
        factor = cho_factor(normal + penalty * np.eye(len(normal)), overwrite_a=True)
        first = cho_solve(factor, design.T @ y)
        # One correction wins back the digits that the normal equations lose.
        solutions.append(
            first + cho_solve(factor, design.T @ (y - design @ first) - penalty * first)
        )
    return np.array(solutions)


def predictions(
    table: Table, x: np.ndarray, y: np.ndarray, lams: Any, x_new: np.ndarray, weights: Any = 1.0
) -> np.ndarray:
    coef = ridge(table(x, x), y, np.multiply(lams, len(y) ** 2), weights)
    return np.einsum("nt,lt...->ln...", table(x_new, x), coef)


def cubic_predictions(x: np.ndarray, y: np.ndarray, lams: Any, x_new: np.ndarray) -> np.ndarray:
    """The same for `(x u + 1)**3`. A QR of the centres' features leaves four unknowns."""
    features = np.vander(x[:, 0], 4)
    mixing = np.array([1, 3, 3, 1])[:, None] * np.linalg.qr(features).R.T
    weights = ridge(features @ mixing, y, np.multiply(lams, len(y) ** 2))
    return weights @ (np.vander(x_new[:, 0], 4) @ mixing).T


def flow(matrix: np.ndarray, y: np.ndarray, lams: Any) -> np.ndarray:
    """The fitted values of gradient flow."""
    u, s, _ = np.linalg.svd(matrix / len(y))
    return -np.expm1(-(s**2) / np.c_[list(lams)]) * (y @ u) @ u.T


def huber(matrix: np.ndarray, y: np.ndarray, lam: float, scale: float) -> np.ndarray:
    """The fitted values under Huber's loss, by reweighted least squares."""
    fitted = 0 * y
    for _ in range(100):
        weights = scale / np.maximum(np.abs(y - fitted), scale)
        fitted = matrix @ ridge(matrix, y, lam * matrix.size, weights)[0]
    return fitted


def lasso(matrix: np.ndarray, y: np.ndarray, lam: float) -> np.ndarray:
    """The Lasso's fitted values. Its dual is a problem of least distance, which NNLS solves."""
    sides = np.hstack([matrix, -matrix])
    system = np.vstack([sides, y @ sides - lam * len(y) / 2])
    residual = system @ nnls(system, np.eye(len(system))[-1])[0]
    return residual[:-1] / (1 - residual[-1])


def left_out(matrix: np.ndarray, y: np.ndarray, lams: Any) -> np.ndarray:
    """The leave-one-out score, by a fit without each row and its centre."""
    squares = []
    for row in range(len(y)):
        rest = np.arange(len(y)) != row
        coef = ridge(matrix[rest][:, rest], y[rest], np.multiply(lams, len(y) ** 2))
        squares.append((y[row] - coef @ matrix[row, rest]) ** 2)
    return np.mean(squares, 0)


def threefry(key: Any, high: Any, low: Any) -> np.ndarray:
    """Threefry-2x32 with 20 rounds, as Salmon and others define it, on words held in 64 bits."""
    mask = np.uint64(2**32 - 1)
    keys = [np.uint64(word) for word in (key[0], key[1], key[0] ^ key[1] ^ 0x1BD11BDA)]
    a, b = (
        (np.asarray(high, np.uint64) + keys[0]) & mask,
        (np.asarray(low, np.uint64) + keys[1]) & mask,
    )
    for number in range(1, 21):
        turn = (13, 15, 26, 6, 17, 29, 16, 24)[(number - 1) % 8]
        a = (a + b) & mask
        b = a ^ ((b << turn | b >> (32 - turn)) & mask)
        if number % 4 == 0:
            block = number // 4
            a, b = (a + keys[block % 3]) & mask, (b + keys[(block + 1) % 3] + block) & mask
    return np.array([a, b])


def sample(replicate: int, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """These rows of a replicate under key 0: a mixture that starts on [0, 0.2] at rate 0.99, the
    target `sin 6x`, and 0.3 times Student's t with 3 degrees of freedom."""

    def uniform(*streams: int) -> np.ndarray:
        key: Any = 0, 0
        for stream in replicate, 0xC0EFC0EF, *streams:
            key = threefry(key, 0, stream)
        high, low = threefry(key, 2**32 - 1 - (rows >> 32), rows % 2**32)
        return (high + low / 2**32) / 2**32

    x = uniform(0, 0) * np.where(uniform(0, 2**31) < 0.99 ** (rows + 1.0), 0.2, 1)
    noise = np.sqrt(3 * (uniform(1, 0) ** (-2 / 3) - 1)) * np.sin(np.pi * (uniform(1, 1) - 0.5))
    return x[:, None], np.sin(6 * x) + 0.3 * noise


def error(table: Table, replicate: int, size: int, lams: Any) -> np.ndarray:
    """The L2 error of that sample's fit."""
    z, weights = np.polynomial.legendre.leggauss(10)
    nodes = (np.arange(50)[:, None] + (z + 1) / 2).reshape(-1, 1) / 50
    fitted = predictions(table, *sample(replicate, np.arange(size)), lams, nodes)
    return np.sqrt((fitted - np.sin(6 * nodes[:, 0])) ** 2 @ np.tile(weights, 50) / 100)


def derivative(function: Callable[[np.ndarray], Any], step: float = 5e-3) -> Callable[..., Any]:
    """The derivative along each axis, by central differences of fourth order."""

    def along(point: np.ndarray, axis: np.ndarray) -> Any:
        near, far = (
            function(point + h * axis) - function(point - h * axis) for h in (step, 2 * step)
        )
        return (8 * near - far) / (12 * step)

    return lambda point: np.array([along(point, axis) for axis in np.eye(len(point))])
