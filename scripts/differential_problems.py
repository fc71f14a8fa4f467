"""Random whole problems against brute force in NumPy: none may be silently wrong, and no ordinary
one refused. Each goes through `l2_error`, `expected_error`, its derivative and `sweep`.

python scripts/differential_problems.py [cases] [seed] [part] [parts]

Parts split the cases among processes.
"""

import collections
import functools
import sys
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats
from scipy.spatial.distance import cdist

import jaxcoef as jc
from jaxcoef import kernels as k
from jaxcoef import marginals as m
from jaxcoef.solvers import Dense, LowRank

MARGINALS = "bounded", "drifting", "tailed", "sampler"
SOLVERS = {"default": None, "Dense": Dense(), "LowRank": LowRank(), "rough": LowRank(tol=1e-2)}
CAPACITY = 24


class Structure(NamedTuple):
    """What a case compiles for. All else differs only in its numbers."""

    dim: int
    dtype: str
    marginal: str
    solver: str

    @classmethod
    def random(cls, rng):
        dtype, solver = (
            rng.choice(["float64", "float32"]),
            rng.choice(list(SOLVERS), p=[0.91, 0.07, 0.012, 0.008]),
        )
        dim, marginal = rng.choice([1, 1, 2, 3]), rng.choice(MARGINALS)
        if solver != "default":
            dim, marginal = 2 if solver == "Dense" else 1, "drifting"
        return cls(int(dim), str(dtype), str(marginal), str(solver))


class Case:
    def __init__(self, rng):
        self.structure = dim, dtype, _, solver = Structure.random(rng)

        def sometimes(chance, low, high):
            return float(rng.random() < chance) * rng.uniform(low, high)

        def logarithmic(low, high):
            return float(np.exp(rng.uniform(np.log(low), np.log(high))))

        self.seed, self.noise = int(rng.integers(2**31)), sometimes(0.8, 0.01, 0.5)
        self.lam = logarithmic(
            1e-7 if dtype == "float64" else 3e-3 if solver != "default" else 1e-4, 1e-1
        )
        self.width, self.shift = logarithmic(0.1, 0.6) * dim**0.5, sometimes(0.5, -0.1, 0.1)
        self.cusp = 1.0 if solver == "rough" else sometimes(0.4 * (solver != "LowRank"), -1, 1)
        self.quadratic = sometimes(0.3, -0.2, 0.2)
        self.wave, self.slope, self.kink = (
            rng.uniform(1, 9),
            sometimes(0.5, -1, 1),
            sometimes(0.4, -3, 3),
        )
        self.place, self.height = rng.uniform(0.2, 0.8, dim), sometimes(0.5, 2, 30)
        self.spike = logarithmic({1: 1e-4, 2: 2e-3, 3: 1e-3}[dim], 3e-2)
        self.shapes, self.skew = rng.uniform(1, 3, 2), rng.choice([1e-3, rng.uniform(0.1, 1)])

    @property
    def is_ordinary(self):
        """Heavy tails under a growing function may be flagged, and so may a spike under draws."""
        marginal = self.structure.marginal
        is_heavy = marginal in ("tailed", "sampler") and self.skew > 0.1
        grows = self.quadratic or self.slope or self.kink
        return not (is_heavy and grows) and not (marginal == "sampler" and self.height)

    def target(self, x, xp):
        """Smooth, kinked and spiked. In a plane the spike is a bump, and otherwise a slab."""
        offsets = x - self.place
        smooth = xp.sin(self.wave * x[..., 0]) + self.slope * x[..., -1]
        if self.structure.dim == 2:
            spike = xp.exp(-0.5 * xp.sum(offsets**2, -1) / self.spike**2)
        else:
            spike = xp.abs(offsets[..., 0]) < self.spike / 2
        return smooth + self.kink * xp.abs(offsets[..., 0]) + self.height * spike

    def tailed(self, z, xp):
        """Nearly normal at a small skew, and log-normal at a large one."""
        return 0.5 + 0.2 * xp.expm1(self.skew * z) / self.skew

    def kernel(self, width):
        bump = k.Shifted(k.Gaussian(width), self.shift)
        return bump + self.cusp * k.Laplace(width) + self.quadratic * k.Polynomial(2)

    def matrix(self, width, x, u):
        values = np.exp(-0.5 * cdist(x, u + self.shift, "sqeuclidean") / width**2)
        if self.cusp:
            values += self.cusp * np.exp(-cdist(x, u) / width)
        return values + self.quadratic * (x @ u.T + 1) ** 2

    def problem(self, width):
        dim = self.structure.dim
        marginal = {
            "bounded": lambda: m.Beta(*self.shapes, dim=dim),
            "drifting": lambda: m.Mixture(m.Uniform(dim=dim), m.Uniform(0, 0.3, dim), 0.9),
            "tailed": lambda: m.Transformed(
                lambda u: self.tailed(jax.scipy.special.ndtri(u), jnp), dim
            ),
            "sampler": lambda: m.Sampler(
                lambda key: self.tailed(jax.random.normal(key, dim), jnp), dim
            ),
        }[self.structure.marginal]()
        noise = jc.noise.StudentT(4.0, self.noise)
        return jc.Problem(self.kernel(width), lambda x: self.target(x, jnp), marginal, noise)

    @functools.cached_property
    def rule(self):
        """Gauss panels against the law's density, with edges at the target's known features."""
        dim, _, marginal, _ = self.structure
        panels, order = {1: (600, 6), 2: (24, 5), 3: (9, 4)}[dim]
        axes = []
        for axis, place in enumerate(self.place):
            around = [-5, -2.5, 0, 2.5, 5] if dim == 2 else [-0.5, 0, 0.5] * (axis == 0)
            breaks = place + self.spike * np.array(around)
            if marginal in ("tailed", "sampler"):
                if axis == 0:
                    # A long tail holds many of the target's waves.
                    breaks = np.append(breaks, np.arange(1, 7, 0.4))
                inside = 1 + self.skew * (breaks - 0.5) / 0.2
                breaks = np.log(inside[inside > 0]) / self.skew
                edges, density = np.sinh(np.linspace(-2.7, 3.1, 3 * panels // 2)), stats.norm.pdf
            else:
                edges = (1 - np.cos(np.linspace(0, np.pi, panels + 1))) / 2
                density = stats.beta(*self.shapes if marginal == "bounded" else (1, 1)).pdf
            edges = np.union1d(edges, breaks)
            (z, w), half = np.polynomial.legendre.leggauss(order), np.diff(edges)[:, None] / 2
            nodes = (edges[:-1, None] + half * (1 + z)).ravel()
            points = self.tailed(nodes, np) if marginal in ("tailed", "sampler") else nodes
            axes.append((points, (half * w).ravel() * density(nodes)))
        points, weights = zip(*axes, strict=True)
        points = np.stack(np.meshgrid(*points, indexing="ij"), -1).reshape(-1, dim)
        return points, functools.reduce(np.kron, weights), self.target(points, np)

    def brute_force(self, x, y, step):
        """The error, with `lam` and the width both multiplied by `exp(step)`."""
        width, (points, weights, target) = self.width * np.exp(step), self.rule
        u, s, vt = np.linalg.svd(self.matrix(width, x, x))
        coef = s / (s**2 + self.lam * np.exp(step) * len(y) ** 2) * (y @ u) @ vt
        return np.sqrt((self.matrix(width, points, x) @ coef - target) ** 2 @ weights)

    def allowed(self):
        """The stated accuracy of the error, where no uncertainty is reported."""
        dim, dtype, marginal, solver = self.structure
        if dim > 1 or marginal == "sampler" or not self.is_ordinary:
            return 0.05
        return 2e-2 if solver == "rough" else 1e-4 if dtype == "float64" else 2e-3


def outcomes(case):
    """For each entry point: "right", "wrong", "flagged" or "refused". Also a sweep's z-score."""
    dim, dtype, _, name = case.structure
    key, problem, solver = jax.random.key(case.seed), case.problem(case.width), SOLVERS[name]
    x, y = jc.sample(jax.random.fold_in(key, 0), problem, CAPACITY)
    exact = functools.partial(case.brute_force, np.asarray(x, float), np.asarray(y, float))
    error, slope, scores = exact(0), (exact(3e-6) - exact(-3e-6)) / 6e-6, []

    def mean(step, solver=solver):
        lam, width = case.lam * jnp.exp(step), case.width * jnp.exp(step)
        return jc.expected_error(key, case.problem(width), CAPACITY, lam, 1, solver=solver)

    def derivative():
        prepared = (
            solver.prepare(problem.kernel, [0, 1], case.lam)
            if isinstance(solver, LowRank)
            else solver
        )
        value, found = jax.value_and_grad(mean)(0.0, prepared)
        if np.isnan(value):
            raise ValueError("flagged")
        return abs(found - slope) <= 2 * case.allowed() * max(error, abs(slope))

    def study():
        result = jc.sweep(key, problem, [CAPACITY], case.lam, 1, solver=solver, dtype=dtype)
        miss, reported = (
            abs(result.mean.item() - error),
            (result.quadrature_error + result.approximation).item(),
        )
        # Brute force is itself only so accurate.
        floor = error * max(
            min(case.allowed(), 2e-3 if dim > 1 else 1e-4), 2e-3 * (dtype == "float32")
        )
        scores.append(max(miss - floor, 0) / max(reported, 1e-300))
        return scores[0] <= 4 or (scores[0] <= 12 and miss < 0.02 * error)

    def is_close(found):
        return abs(found - error) <= case.allowed() * error

    def by_model():
        covering = LowRank(tol=solver.tol, box=(0, 1)) if isinstance(solver, LowRank) else solver
        return is_close(
            jc.l2_error(problem, jc.fit(problem.kernel, x, y, case.lam, solver=covering))
        )

    checks = {
        "l2_error": by_model,
        "expected_error": lambda: is_close(
            jc.expected_error(key, problem, CAPACITY, case.lam, 1, solver=solver)
        ),
        "derivative": derivative,
        "sweep": study,
    }
    verdicts = {}
    for entry, check in checks.items():
        try:
            verdicts[entry] = "right" if check() else "wrong"
        except ValueError:
            verdicts[entry] = (
                "refused" if case.is_ordinary and not isinstance(solver, LowRank) else "flagged"
            )
    return verdicts, scores


def run(cases=2000, seed=0, part=0, parts=1):
    tally, scores, groups = collections.Counter(), [], collections.defaultdict(list)
    for number in range(cases):
        case = Case(np.random.default_rng([seed, number]))
        groups[case.structure].append(number)
    for structure in sorted(groups)[part::parts]:
        for number in groups[structure]:
            with (
                jax.enable_x64(structure.dtype == "float64"),
                warnings.catch_warnings(action="ignore"),
            ):
                verdicts, score = outcomes(Case(np.random.default_rng([seed, number])))
            tally.update(verdicts.values())
            scores += score
            if {"wrong", "refused"} & set(verdicts.values()):
                print(f"case {number}, {structure}: {verdicts}", flush=True)
        # Each program holds memory maps, of which a process may have only so many.
        jax.clear_caches()
    return tally, np.array(scores)


if __name__ == "__main__":
    tally, scores = run(*map(int, sys.argv[1:]))
    print(f"{dict(tally)}; {np.sum(scores <= 2)} of {len(scores)} sweeps are within 2 errors")
    sys.exit(bool(tally["wrong"] or tally["refused"]))
