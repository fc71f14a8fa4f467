"""The timer, the hardware's rates and the work that sections share."""

import functools
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.spatial.distance import cdist

import jaxcoef as jc

from .report import Row

LAMS = np.geomspace(1e-6, 1e-1, 32)


def timed(function, seconds=1.0, warm=True):
    """The best time of the calls that fit in `seconds`, at least one, and the last result."""
    if warm:
        jax.block_until_ready(function())
    times = []
    while sum(times) < seconds or (warm and len(times) < 3 and sum(times) < 10 * seconds):
        started = time.perf_counter()
        result = jax.block_until_ready(function())
        times.append(time.perf_counter() - started)
    return min(times), result


def miss(actual, expected):
    return float(np.abs(np.asarray(actual) - expected).max() / np.abs(expected).max())


def checked(actual, expected, tolerance=1e-6):
    """A note of the error. A result outside its tolerance is not timed."""
    error = miss(actual, expected)
    if not error <= tolerance:
        raise AssertionError(f"the error is {error:.1e}, above {tolerance:.0e}")
    return f"error {error:.0e}"


class Work(NamedTuple):
    """One kernel, as a built-in, a plain function and NumPy."""

    name: str
    dim: int
    builtin: object
    plain: object
    numpy: object

    def data(self, size, outputs=(), seed=0):
        rng = np.random.default_rng(seed)
        x = rng.random((size, self.dim))
        noise = 0.3 * rng.standard_normal((*outputs, size))
        return x, (np.sin(6 * x[:, 0]) + noise).T

    def problem(self):
        uniform, start = (jc.marginals.Uniform(0.0, high, self.dim) for high in (1.0, 0.2))
        marginal = jc.marginals.Mixture(uniform, start, 0.999)
        return jc.Problem(
            self.builtin, lambda x: jnp.sin(6 * x[0]), marginal, jc.noise.StudentT(3.0, 0.3)
        )


def smooth(dim):
    """A difference of Gaussians."""
    narrow, wide = np.array([0.1, 0.3]) * (1 if dim <= 2 else dim**0.5)

    def plain(x, u):
        squared = jnp.sum((x - u) ** 2)
        return jnp.exp(-squared / (2 * narrow**2)) - 0.6 * jnp.exp(-squared / (2 * wide**2))

    def numpy(x, u):
        first = cdist(x, u, "sqeuclidean")
        second = first * (-0.5 / wide**2)
        first *= -0.5 / narrow**2
        np.exp(first, out=first)
        np.exp(second, out=second)
        second *= 0.6
        return np.subtract(first, second, out=first)

    builtin = jc.kernels.Gaussian(narrow) - 0.6 * jc.kernels.Gaussian(wide)
    return Work(f"smooth, d = {dim}", dim, builtin, plain, numpy)


def rough(dim):
    """The truncated l1 kernel, cut off at 0.7 times the cube's l1 diameter."""
    width = 0.7 * dim

    def numpy(x, u):
        values = cdist(x, u, "cityblock")
        values *= -1 / width
        values += 1
        return np.maximum(values, 0, out=values)

    def plain(x, u):
        return jnp.maximum(0, 1 - jnp.sum(jnp.abs(x - u)) / width)

    return Work(f"rough, d = {dim}", dim, jc.kernels.TruncatedL1(width), plain, numpy)


def laplace(dim, width=0.3):
    """As a plain function, in place of the built-in too."""

    def plain(x, u):
        return jnp.exp(-jnp.linalg.norm(x - u) / width)

    def numpy(x, u):
        return np.exp(-cdist(x, u) / width)

    return Work(f"Laplace, d = {dim}", dim, plain, plain, numpy)


def tilted(dim):
    """A rough kernel that is neither symmetric nor one of `x - u`."""
    base = laplace(dim)

    def plain(x, u):
        return base.plain(x, u) * (1 + x[0] * u[-1] - x[-1] / 2)

    def numpy(x, u):
        return base.numpy(x, u) * (1 + np.outer(x[:, 0], u[:, -1]) - x[:, -1:] / 2)

    return Work(f"tilted Laplace, d = {dim}", dim, plain, plain, numpy)


def leaning(dim):
    """A rough kernel with no symmetry at all, as a plain function."""

    def plain(x, u):
        return (1 + jnp.abs(x - 0.8 * u).sum()) ** -2 * (x[0] + u[1] - 0.4)

    def numpy(x, u):
        values = cdist(x, 0.8 * u, "cityblock")
        values += 1
        values *= values
        return np.divide(x[:, :1] + (u[:, 1] - 0.4), values, out=values)

    return Work(f"asymmetric, d = {dim}", dim, plain, plain, numpy)


@functools.partial(jax.jit, static_argnums=(1, 2))
def only_draws(key, size, block=2**14):
    """A plain loop that draws the sample of `Work.problem` in one dimension, and sums it."""

    def add(number, total):
        u = jax.random.uniform(jax.random.fold_in(key, number), (4, block))
        drifting = u[0] < jnp.exp((number * block + jnp.arange(1, block + 1)) * np.log(0.999))
        x = jnp.where(drifting, 0.2, 1) * u[1]
        noise = jnp.sqrt(3 * jnp.expm1(-2 / 3 * jnp.log1p(-u[2]))) * jnp.cos(2 * jnp.pi * u[3])
        return total + x + jnp.sin(6 * x) + 0.3 * noise

    return jax.lax.fori_loop(0, size // block, add, jnp.zeros(block)).sum()


@functools.cache
def rates():
    """Seconds for each byte read or copied, each flop, each fresh entry and each draw."""
    size = 4096
    matrix, x = jnp.asarray(np.random.default_rng(0).random((size, size))), jnp.linspace(0, 1, size)

    def again(step, start):
        loop = jax.jit(lambda matrix, v: jax.lax.fori_loop(0, 8, lambda _, v: step(matrix, v), v))
        return timed(lambda: loop(matrix / size, start))[0] / 8

    fill = jax.jit(lambda x: jnp.exp(-jnp.square(x[:, None] - x[None])))
    target = np.ones((size, size))
    return {
        "copy": timed(lambda: np.copyto(target, matrix))[0] / matrix.nbytes,
        "read": timed(functools.partial(jax.jit(jnp.matmul), matrix, x))[0] / matrix.nbytes,
        "flop": again(jnp.matmul, matrix[:, :512]) / (2 * 512 * size**2),
        "entry": timed(lambda: fill(x))[0] / size**2,
        "draw": timed(lambda: only_draws(jax.random.key(0), 2**20))[0] / 2**20,
    }


def hardware():
    r = rates()
    yield Row("copy 1 GB, one thread", 1e9 * r["copy"])
    yield Row("read 1 GB, in a matrix-vector product", 1e9 * r["read"])
    yield Row("10⁹ flops, in a matrix product", 1e9 * r["flop"])
    yield Row("10⁹ Gaussian entries, into fresh memory", 1e9 * r["entry"])
    yield Row("10⁹ draws, in a plain jitted loop", 1e9 * r["draw"], note=f"jax {jax.__version__}")
