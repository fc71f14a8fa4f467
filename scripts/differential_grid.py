"""The grid's estimate of its own error, against Krylov, on random kernels, sizes and marginals.

python scripts/differential_grid.py [cases] [seed] [part] [parts]

A result is flagged when its estimate is above `tol`. So if the true error is never above twice the
estimate, it is never above twice `tol` unflagged, whatever `tol` is. Each case fixes a coarse or a
usual grid, and compares the two for each size and `lam`, in a sweep and in a fit.
"""

import collections
import sys
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxcoef as jc
from jaxcoef import kernels as k
from jaxcoef import marginals as m
from jaxcoef._sampling.problem import staged
from jaxcoef._sampling.source import Drawn
from jaxcoef._solvers.grid.projection import Grid
from jaxcoef._solvers.grid.solver import OnGrid
from jaxcoef._solvers.grid.splines import Splines
from jaxcoef.solvers import Krylov, LowRank

LARGEST, FITTED, FLOAT = 3000, 1000, np.dtype(float)
# The range of `tol` that is judged.
LEAST, MOST = 1e-5, 3e-2
# Along each axis, for a coarse grid and for a usual one.
CELLS = {1: (64, 512), 2: (16, 48), 3: (8, 16)}
MARGINALS = "uniform", "crowded", "sphere", "normal", "ties"


class Structure(NamedTuple):
    """What a case compiles for. All else differs only in its numbers."""

    dim: int
    is_stationary: bool
    is_ridge: bool
    cells: int


class Case:
    def __init__(self, rng):
        def logarithmic(low, high, *shape):
            return np.exp(rng.uniform(np.log(low), np.log(high), shape))

        dim, kind = int(rng.choice([1, 1, 2, 2, 3])), rng.choice(3, p=[0.65, 0.25, 0.1])
        is_usual = kind == 2 or (rng.random() < 0.7 and (kind == 0 or dim < 3))
        self.structure = Structure(
            dim,
            bool(kind != 1),
            bool(kind == 2),
            32 if (dim, kind) == (2, 1) else CELLS[dim][int(is_usual)],
        )
        self.seed, self.size = int(rng.integers(2**31)), int(logarithmic(100, LARGEST))
        self.lams = logarithmic(1e-9, 1e-8) * 10.0 ** np.arange(8) * (100 if kind == 2 else 1)
        self.noise, self.wave = logarithmic(1e-3, 1), rng.uniform(1, 12)
        # One rough part, and sometimes others, a smooth part and a narrow spike.
        self.weights = rng.normal(size=6) * (rng.random(6) < [0.2, 0.2, 0.2, 0.2, 0.4, 0.25])
        self.weights[rng.integers(4)] = 1
        self.widths = np.append(logarithmic(0.1, 1, 5) * dim**0.5, logarithmic(1e-5, 3e-2))
        self.exponent, self.tilt = rng.uniform(0.2, 1.5), rng.uniform(0.3, 1) * (kind == 1)
        self.shift = rng.uniform(-0.1, 0.1, dim) * (rng.random() < 0.3)
        self.marginal = rng.choice(MARGINALS, p=[0.3, 0.25, 0.2, 0.2, 0.05])
        self.drift = rng.choice([0.5, 0.99])
        self.sides = np.where(np.arange(dim) > 0, rng.choice([1, 1, 1, 0.1]), 1.0)

    def problem(self):
        dim, widths, weights = self.structure.dim, self.widths, self.weights
        parts = [k.Laplace(widths[0]), k.Holder(self.exponent, widths[1])]
        parts += [k.Epanechnikov(widths[2]), k.TruncatedL1(widths[3])]
        parts += [k.Gaussian(widths[4]), k.Laplace(widths[5])]
        which = np.array([name == self.marginal for name in MARGINALS], float)

        def kernel(x, u):
            total = sum(w * part(x, u + self.shift) for w, part in zip(weights, parts, strict=True))
            return total * (1 + self.tilt * jnp.sin(2 * x[0] - u[-1]))

        def transform(unit):
            z = jax.scipy.special.ndtri(unit)
            sphere = (
                0.5 + 0.5 * z / jnp.linalg.norm(z + 1e-9) if dim > 1 else jnp.sin(3 * unit) ** 2
            )
            ties = jnp.floor(unit * 23) / 23
            return which @ jnp.stack([unit, unit**4, sphere, 0.5 + 0.1 * z, ties]) * self.sides

        def target(x):
            return jnp.sin(self.wave * x[0]) + jnp.abs(x[-1] - 0.3)

        start = m.Uniform(0.1 * self.sides, 0.2 * self.sides)
        marginal = m.Mixture(m.Transformed(transform, dim), start, self.drift)
        # So many nodes are used in full by every solver.
        nodes = 32769 if dim == 1 else None
        return jc.Problem(kernel, target, marginal, jc.noise.StudentT(4.0, self.noise), nodes=nodes)

    def compare(self):
        """True and estimated relative errors, by entry point."""
        problem, key = self.problem(), jax.random.key(self.seed)
        options = {"estimator": jc.estimators.KernelRidge() if self.structure.is_ridge else None}
        (dim, is_stationary, _, cells), sizes = self.structure, [self.size, LARGEST]
        ready = staged(problem, FLOAT)
        box = Drawn(None, ready, 0, FLOAT).likely_box()
        # Nothing is flagged at such a tolerance, so every estimate can be read.
        grid = LowRank().holding(OnGrid(Grid(Splines(*box, (cells,) * dim), is_stationary), 1e300))
        rough, exact = (
            jc.sweep(key, problem, sizes, self.lams, 1, solver=solver, **options)
            for solver in (grid, Krylov())
        )
        x, y = jc.sample(key, problem, FITTED)
        # Compiled, a fit that fails at one lam is NaN there, and serves the others.
        (fitted, estimate), (right, _) = (
            _fitted(ready.kernel, x, y, self.lams, solver, **options) for solver in (grid, Krylov())
        )
        missed = np.linalg.norm(fitted - right, axis=1) / np.linalg.norm(right, axis=1)
        return {
            "sweep": (np.abs(rough.mean / exact.mean - 1), rough.approximation / rough.mean),
            "fit": (missed, np.asarray(estimate)),
        }


@jax.jit
def _fitted(kernel, x, y, lams, solver, estimator):
    model = jc.fit(kernel, x, y, lams, solver=solver, estimator=estimator)
    return model(x), model.approximation


def run(cases=200, seed=0, part=0, parts=1):
    """For each entry point, every true error that is judged, over its estimate."""
    ratios, groups = collections.defaultdict(list), collections.defaultdict(list)
    for number in range(cases):
        groups[Case(np.random.default_rng([seed, number])).structure].append(number)
    for structure in sorted(groups)[part::parts]:
        for number in groups[structure]:
            case = Case(np.random.default_rng([seed, number]))
            for entry, (true, estimate) in case.compare().items():
                is_judged = (estimate > 0) & (estimate <= MOST) & ~np.isnan(true)
                judged = (true / np.maximum(estimate, LEAST))[is_judged]
                ratios[entry] += judged.tolist()
                if (judged > 2).any():
                    print(f"case {number}, {structure}, {entry}: {judged.max():.1f}", flush=True)
    return ratios


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", RuntimeWarning)
    ratios = run(*map(int, sys.argv[1:]))
    for entry, found in ratios.items():
        middle, high, worst = np.quantile(found, [0.5, 0.99, 1])
        print(f"{entry}: {len(found)} results; true over estimated error ", end="")
        print(f"{middle:.2f} at the median, {high:.2f} at 99%, {worst:.2f} at worst")
    sys.exit(bool(max(map(max, ratios.values())) > 2))
