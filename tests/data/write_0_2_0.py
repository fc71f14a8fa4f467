"""Writes the files that release 0.2.0 left with its users. Run it with that release installed."""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxcoef as jc
from jaxcoef import kernels as k
from jaxcoef import marginals as m
from jaxcoef import theory
from jaxcoef.sklearn import CoefficientRegressor
from jaxcoef.solvers import Krylov, LowRank

HERE = Path(__file__).parent
DRIFT = m.Mixture(m.Uniform(), m.Uniform(0.0, 0.2), 0.99)
NOISE = jc.noise.StudentT(3.0, 0.3)


def wave(x):
    return jnp.sin(6 * x[0])


def laplace(x, u):
    return jnp.exp(-3 * jnp.abs(x - u).sum())


def studies():
    """The arguments of each checkpoint's sweep."""
    line = jc.Problem(k.Gaussian(0.2) - 0.1, wave, DRIFT, NOISE)
    extras = [theory.Decomposition(), theory.NoiseAverage(), theory.KernelRidge()]
    sampler = m.Sampler(lambda key: jax.random.normal(key, 3), 3)
    return {
        "line": {"problem": {"a": line, "b": theory.spectral_problem(0.75, terms=4)}},
        "extras": {"problem": line, "extras": extras, "slopes": True, "solver": LowRank()},
        "plane": {"problem": jc.Problem(laplace, wave, m.Uniform(dim=2)), "solver": Krylov()},
        "sampler": {"problem": jc.Problem(k.Gaussian(2.0), wave, sampler), "dtype": "float32"},
        "relu": {"problem": jc.Problem(laplace, lambda x: jax.nn.relu(x[0] - 0.3))},
    }


# Release 0.2.0 missed this spike, so its errors are wrong.
SPIKE = {
    "problem": jc.Problem(k.Gaussian(0.2), lambda x: wave(x) + 5 * (abs(x[0] - 0.533) < 0.001))
}


def sweep(arguments, replicates, path):
    grid = {"sizes": [20], "lams": [1e-4, 1e-2], "replicates": replicates}
    return jc.sweep(jax.random.key(0), **grid, **arguments, checkpoint=path)


if __name__ == "__main__":
    assert jc.__version__ == "0.2.0"
    assert not hasattr(jc, "lam_floor")
    jax.config.update("jax_enable_x64", True)
    rng = np.random.default_rng(0)
    x, x_new = rng.random((60, 1)), np.linspace(-0.1, 1.1, 7)[:, None]
    y, lams = np.sin(6 * x[:, 0]) + 0.3 * rng.standard_normal(60), np.array([1e-4, 1e-2])
    models = {
        "krylov": jc.fit(k.Matern(0.3) - k.Shifted(k.Holder(0.5), 0.1), x, y, lams),
        "features": jc.fit(k.Polynomial(3), x, y, lams, solver=LowRank()),
        "smooth": jc.fit(k.Gaussian(0.3), x, y, lams, solver=LowRank()),
        "rough": jc.fit(k.Laplace(0.3), x, y, lams, solver=LowRank(tol=1e-2, terms=16)),
    }
    entries = {n: (jax.device_get(f), x_new, np.asarray(f(x_new))) for n, f in models.items()}
    (HERE / "models-0.2.0.pickle").write_bytes(pickle.dumps(entries))

    matrix = np.exp(-np.abs(x - x.T))
    regressors = {
        "rbf": (CoefficientRegressor().fit(x, np.c_[y, x]), x_new),
        "kernel": (CoefficientRegressor(k.Laplace(0.3)).fit(x, y), x_new),
        "precomputed": (CoefficientRegressor("precomputed").fit(matrix, y), matrix[:7]),
    }
    entries = {n: (f, new, f.predict(new)) for n, (f, new) in regressors.items()}
    (HERE / "regressors-0.2.0.pickle").write_bytes(pickle.dumps(entries))

    for name, arguments in (studies() | {"spike": SPIKE}).items():
        sweep(arguments, 2, None).save(HERE / f"checkpoint-0.2.0-{name}.npz")
