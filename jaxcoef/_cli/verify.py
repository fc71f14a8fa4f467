"""Check every bound of the theory against measurement; exit with 1 on a violation."""

import argparse
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import kernels, marginals, noise, theory
from .._kernels.gram import gram
from .._sampling.problem import Problem
from .._studies.export import aligned
from .._studies.sweep import sweep
from .._theory.holder import binned_dual_norm, probes
from . import options

_SIZES = np.array([64, 1024, 16384])
_LAMS = np.array([1e-4, 1e-2, 0.3])
# Room for discretization where a bound is an equality, as (2.1) is for a mixture.
_SLACK = 1e-3


class Case(NamedTuple):
    problem: Problem
    r: float


def _cases() -> dict[str, Case]:
    uniform, light, heavy = marginals.Uniform(), noise.Gaussian(0.3), noise.StudentT(2.5, 0.3)
    chain = [[0.9, 0.1, 0.0], [0.1, 0.8, 0.1], [0.0, 0.2, 0.8]]

    def spectral(r: float, marginal: Any, noise: Any) -> Case:
        return Case(theory.spectral_problem(r, terms=16, marginal=marginal, noise=noise), r)

    def smooth(kernel: Any, r: float, marginal: Any, noise: Any) -> Case:
        operators = theory.Operators(Problem(kernel, lambda x: x[0], marginal))
        source = operators.power(lambda x: jnp.sin(6 * x[0]), r)
        return Case(Problem(kernel, lambda x: source(x[None])[0], marginal, noise), r)

    indefinite = kernels.Gaussian(0.1) - 0.6 * kernels.Gaussian(0.3)
    mixture = marginals.Mixture(uniform, marginals.Beta(2, 5), 0.99)
    return {
        "iid, asymmetric, t(2.5), r=0.75": spectral(0.75, uniform, heavy),
        "iid, symmetric, normal, r=1.25": smooth(indefinite, 1.25, uniform, light),
        "mixture, symmetric, Pareto, r=0.75": smooth(
            indefinite, 0.75, mixture, noise.Pareto(3, 0.3)
        ),
        "contraction, asymmetric, normal, r=1.25": spectral(
            1.25, marginals.Contraction(uniform, 0.9, strength=0.5), light
        ),
        "shift, asymmetric, t(2.5), r=0.75": spectral(
            0.75, marginals.Shift(uniform, 0.2, 0.95), heavy
        ),
        "Markov, asymmetric, Laplace, r=1.25": smooth(
            kernels.Shifted(kernels.Gaussian(0.25), 0.125),
            1.25,
            marginals.Markov(chain, [1, 0, 0]),
            noise.Laplace(0.3),
        ),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--problem", help="file.py:name, in place of the built-in set")
    parser.add_argument("--order", type=float, default=1.0, help="that problem's r (default: 1)")
    parser.add_argument("--replicates", type=int, default=32, help="default: 32")
    parser.add_argument("--seed", type=options.seed, default=0, help="default: 0")


def run(arguments: argparse.Namespace) -> int:
    ratios = []
    with jax.enable_x64(True):
        if arguments.problem:
            found = options.load_problems(arguments.problem)
            found = {arguments.problem: found} if isinstance(found, Problem) else found
            cases = {name: Case(problem, arguments.order) for name, problem in found.items()}
        else:
            cases = _cases()
        for name, case in cases.items():
            rows = [["", "measured", "bound", "ratio", ""]]
            for label, measured, bound in _inequalities(case, arguments.seed, arguments.replicates):
                measured, bound = map(np.ravel, np.broadcast_arrays(measured, bound))
                worst = np.argmax(measured / bound)
                ratios.append(measured[worst] / bound[worst])
                numbers = f"{measured[worst]:.3e}", f"{bound[worst]:.3e}", f"{ratios[-1]:.3g}"
                rows.append([label, *numbers, "" if ratios[-1] <= 1 + _SLACK else "VIOLATED"])
            print(f"{name}\n{aligned(rows, left=1)}\n", flush=True)
    violations = sum(not ratio <= 1 + _SLACK for ratio in ratios)
    print(f"{violations} of {len(ratios)} inequalities violated. Each row is the worst case over")
    print(f"T in {_SIZES.tolist()} and lam in {_LAMS.tolist()}.")
    return int(violations > 0)


def _inequalities(case: Case, seed: int, replicates: int) -> Iterator[tuple[str, Any, Any]]:
    bounds, grid = theory.Bounds(*case), (_SIZES, _LAMS)
    constants, operators = bounds.constants, bounds.constants.operators
    middle, drifts = 0.5 < case.r <= 1.5, constants.C1 != 0

    yield (
        "Proposition 8",
        theory.regularization_error(operators, _LAMS),
        bounds.proposition_8(_LAMS),
    )
    if middle:
        measured = theory.regularization_error(operators, _LAMS, rkhs=True)
        yield "Proposition 8, RKHS", measured, bounds.proposition_8(_LAMS, rkhs=True)
    if drifts:
        if case.problem.dim == 1:
            excesses = constants.marginal.excess(_SIZES)
            norms = [
                binned_dual_norm(*constants.marginal.measure(excess), 1.0) for excess in excesses
            ]
            yield "Delta, from (2.1)", norms, bounds.drift(_SIZES)
        x = probes(constants.box, 33)
        limit, *means = (gram(operators.mercer_kernel(size), x) for size in (None, *_SIZES))
        yield "Lemma 9", [np.abs(mean - limit).max() for mean in means], bounds.lemma_9(_SIZES)
        yield "Lemma 10", theory.operator_gap(operators, _SIZES), bounds.lemma_10(_SIZES)
        for label, rkhs in ("Proposition 11", False), ("Proposition 11, RKHS", True):
            yield (
                label,
                theory.measure_error(operators, *grid, rkhs=rkhs),
                bounds.proposition_11(*grid, rkhs=rkhs),
            )

    study = sweep(
        jax.random.key(seed),
        case.problem,
        *grid,
        replicates,
        extras=[theory.Decomposition()],
        progress=False,
    )
    for part, bound in zip(("I", "II"), bounds.theorem_12_parts(*grid), strict=True):
        yield f"Theorem 12, part {part}", study.extras[part].mean, bound
    yield "Theorem 12", study.extras["sample"].mean, bounds.theorem_12(*grid)
    if middle:
        yield "Theorem 5", study.mean, bounds.theorem_5(*grid)
        yield "Theorem 5, sharpened", study.mean, bounds.theorem_5(*grid, sharpened=True)
    if not drifts:
        yield "Theorem 7", study.mean, bounds.theorem_7(*grid)
