"""Independent NumPy answers, and the problems that several test files share."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxcoef as jc

DATA = Path(__file__).parent / "data"
REFERENCE = json.loads((DATA / "reference_values.json").read_text())
KEY = jax.random.key(0)
SMOOTH = jc.kernels.Gaussian(0.1) - 0.6 * jc.kernels.Gaussian(0.3)
DRIFT = jc.marginals.Mixture(jc.marginals.Uniform(), jc.marginals.Uniform(0.0, 0.2), 0.99)
HEAVY = jc.noise.StudentT(3.0, 0.3)


def wave(x):
    return jnp.sin(6 * x[0])


def problem(kernel=SMOOTH, marginal=DRIFT, noise=HEAVY, target=wave):
    return jc.Problem(kernel, target, marginal, noise)


def data(size, dim=1, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.random((size, dim))
    return x, np.sin(6 * x[:, 0]) + 0.3 * rng.standard_normal(size)


def gaussian(x, u, width, shift=0.0):
    x, u = np.reshape(x, (len(x), 1, -1)), np.reshape(u, (1, len(u), -1))
    return np.exp(-0.5 * (((x - u - shift) / width) ** 2).sum(-1))


def smooth(x, u):
    return gaussian(x, u, 0.1) - 0.6 * gaussian(x, u, 0.3)


def svd_coef(matrix, y, lam, weights=1.0):
    """Of shape `lam.shape + y.shape`."""
    y, size = np.asarray(y, float), len(y)
    root = np.sqrt(np.broadcast_to(weights, size))[:, None]
    u, s, vt = np.linalg.svd(root * np.asarray(matrix, float))
    gains = s / (s**2 + np.asarray(lam)[..., None] * size**2)
    coef = np.einsum(
        "...i,im,ij->...jm", gains, u.T @ (root * y.reshape(size, -1)), vt, optimize=True
    )
    return coef.reshape(np.shape(lam) + y.shape)


def gauss_rule(panels=200, order=10):
    z, w = np.polynomial.legendre.leggauss(order)
    return ((np.arange(panels)[:, None] + (z + 1) / 2) / panels).ravel(), np.tile(
        w, panels
    ) / 2 / panels


def replicate_error(problem, replicate, size, lams, kernel=smooth):
    """Under the uniform law on [0, 1], with the target `wave`."""
    x, y = map(np.asarray, jc.sample(jax.random.fold_in(KEY, replicate), problem, size))
    nodes, weights = gauss_rule()
    fitted = svd_coef(kernel(x, x), y, lams) @ kernel(nodes, x).T
    return np.sqrt((fitted - np.sin(6 * nodes)) ** 2 @ weights)


def formula(text):
    """A formula of the reference values, as a JAX function of `x` and `u`."""
    names = {name: getattr(jnp, name) for name in ("exp", "sin", "cos", "tanh", "pi")}
    return eval(f"lambda x, u=None: {text}", names | {"max": jnp.maximum})


def assert_close(actual, expected, tolerance):
    """Relative to the largest expected entry."""
    actual, expected = np.asarray(actual), np.asarray(expected, float)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()
