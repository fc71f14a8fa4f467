"""`measures.Sup` on random problems, over the largest error that a long search in SciPy finds."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize
from scipy.spatial.distance import cdist

import jaxcoef as jc
from jaxcoef import kernels as k

LAMS, SIZE = np.geomspace(1e-7, 1e-1, 4), 100


def ratios(dim, seed):
    rng, key = np.random.default_rng(seed), jax.random.key(seed)
    width, cusp = rng.uniform(0.08, 0.4) * dim**0.5, rng.uniform(-1, 1) * (seed % 2)
    shift, wave = 0.03 * (seed % 4 > 1), rng.normal(size=dim) * 5 / dim**0.5
    kernel = k.Shifted(k.Gaussian(width) + cusp * k.Laplace(width), shift)
    law, noise = jc.marginals.Beta(2, 2, dim=dim), jc.noise.Gaussian(0.3)
    problem = jc.Problem(kernel, lambda x: jnp.sin(wave @ x), law, noise)
    study = jc.sweep(key, problem, [SIZE], LAMS, 1, extras=[jc.measures.Sup()])
    x, y = map(np.asarray, jc.sample(jax.random.fold_in(key, 0), problem, SIZE))

    def table(points):
        r = cdist(points, x + shift) / width
        return np.exp(-(r**2) / 2) + cusp * np.exp(-r)

    # Many of the points lie on faces and corners, and the rest of the peaks on cusps.
    points = np.clip(np.vstack([1.4 * rng.random((100_000, dim)) - 0.2, x + shift]), 0, 1)
    gram, at_points = table(x), table(points)

    def largest(lam):
        coef = np.linalg.solve(gram.T @ gram + lam * SIZE**2 * np.eye(SIZE), gram.T @ y)
        errors = np.abs(at_points @ coef - np.sin(points @ wave))

        def loss(point):
            return -abs(table(point[None])[0] @ coef - np.sin(point @ wave))

        starts = points[np.argsort(-errors)[[0, 1, 2, 3, 10, 30, 100, 300]]]
        return max(errors.max(), *(-minimize(loss, s, bounds=[(0, 1)] * dim).fun for s in starts))

    return study.extras["sup"].mean[0] / [largest(lam) for lam in LAMS]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for dim in 1, 2, 3, 5, 10:
        found = np.array([ratios(dim, seed) for seed in range(8)])
        print(f"d = {dim}: the worst of {found.size} is {1 - found.min():.0e} too low", flush=True)
