"""Check the theory's bounds and its predicted error by measurement; exit with 1 on a violation."""

import argparse
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
lazy from scipy.special import stdtrit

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
# The fraction by which the predicted error may differ, beside the standard error.
_FIRST_ORDER = 0.04

Lazy = Callable[[], Any]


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
    add = parser.add_argument
    add("--problem", help="file.py:name, in place of the built-in set")
    add("--order", type=float, default=1.0, help="that problem's r (default: 1)")
    add("--replicates", type=int, default=32, help="default: 32")
    add("--seed", type=options.seed, default=0, help="default: 0")
    options.add_device(parser)


def run(arguments: argparse.Namespace) -> int:
    options.join(arguments.device, None, None, None)
    ratios = []
    with jax.enable_x64(True):
        if arguments.problem:
            found = options.load_problems(arguments.problem)
            found = {arguments.problem: found} if isinstance(found, Problem) else found
            cases = {name: Case(problem, arguments.order) for name, problem in found.items()}
        else:
            cases = _cases()
        for name, case in cases.items():
            rows, skipped = [["", "measured", "bound", "ratio", ""]], []
            for label, measure, limit in _inequalities(case, arguments.seed, arguments.replicates):
                try:
                    bound, measured = map(np.ravel, np.broadcast_arrays(limit(), measure()))
                except theory.HypothesisError as error:
                    skipped.append(f"Not checked: {error}")
                    continue
                # A bound of 0 is met by an error of 0.
                shares = measured / np.maximum(bound, 1e-100)
                worst = np.argmax(shares)
                ratios.append(shares[worst])
                numbers = f"{measured[worst]:.3e}", f"{bound[worst]:.3e}", f"{ratios[-1]:.3g}"
                rows.append([label, *numbers, "" if ratios[-1] <= 1 + _SLACK else "VIOLATED"])
            print(name, aligned(rows, left=1), *dict.fromkeys(skipped), "", sep="\n", flush=True)
    if not ratios:
        raise ValueError("no bound applies to this problem; try another --order")
    violations = sum(not ratio <= 1 + _SLACK for ratio in ratios)
    print(f"{violations} of {len(ratios)} inequalities violated. Each row is the worst case over")
    print(f"T in {_SIZES.tolist()} and lam in {_LAMS.tolist()}.")
    return int(violations > 0)


def _inequalities(case: Case, seed: int, replicates: int) -> Iterator[tuple[str, Lazy, Lazy]]:
    """A label, a measurement and its bound, which alone knows the hypotheses that it needs."""
    bounds, grid = theory.Bounds(*case), (_SIZES, _LAMS)
    constants, operators = bounds.constants, bounds.constants.operators
    norms = {"": False, ", RKHS": True}

    def deltas() -> list[float]:
        excesses = constants.marginal.excess(_SIZES)
        return [binned_dual_norm(*constants.marginal.measure(excess), 1.0) for excess in excesses]

    def kernel_gaps() -> list[float]:
        x = probes(constants.box, 33)
        limit = gram(operators.mercer_kernel(None), x)
        means = (gram(operators.mercer_kernel(int(size)), x) for size in _SIZES)
        return [np.abs(mean - limit).max() for mean in means]

    def mean(part: str | None = None) -> np.ndarray:
        return study().extras[part].mean if part else study().mean

    @cache
    def study() -> Any:
        key, extras = jax.random.key(seed), [theory.Decomposition()]
        return sweep(key, case.problem, *grid, replicates, extras=extras, progress=False)

    @cache
    def predicted() -> np.ndarray:
        with warnings.catch_warnings(action="ignore"):
            return theory.predicted_error(case.problem, *grid)

    def allowed() -> np.ndarray:
        room = _FIRST_ORDER * predicted() + stdtrit(replicates - 1, 1 - 1e-5) * study().stderr
        return np.nan_to_num(room, nan=np.inf)

    for suffix, rkhs in norms.items():
        yield (
            f"Proposition 8{suffix}",
            partial(theory.regularization_error, operators, _LAMS, rkhs=rkhs),
            partial(bounds.proposition_8, _LAMS, rkhs=rkhs),
        )
    if constants.C1 != 0:
        if case.problem.dim == 1:
            yield "Delta, from (2.1)", deltas, partial(bounds.drift, _SIZES)
        yield "Lemma 9", kernel_gaps, partial(bounds.lemma_9, _SIZES)
        gap = partial(theory.operator_gap, operators, _SIZES)
        yield "Lemma 10", gap, partial(bounds.lemma_10, _SIZES)
        for suffix, rkhs in norms.items():
            yield (
                f"Proposition 11{suffix}",
                partial(theory.measure_error, operators, *grid, rkhs=rkhs),
                partial(bounds.proposition_11, *grid, rkhs=rkhs),
            )
    yield "Theorem 12, part I", partial(mean, "I"), lambda: bounds.theorem_12_parts(*grid)[0]
    yield "Theorem 12, part II", partial(mean, "II"), lambda: bounds.theorem_12_parts(*grid)[1]
    yield "Theorem 12", partial(mean, "sample"), partial(bounds.theorem_12, *grid)
    yield "Theorem 5", mean, partial(bounds.theorem_5, *grid)
    yield "Theorem 5, sharpened", mean, partial(bounds.theorem_5, *grid, sharpened=True)
    if constants.C1 == 0:
        yield "Theorem 7", mean, partial(bounds.theorem_7, *grid)
    yield "|predicted - measured|", lambda: np.nan_to_num(abs(predicted() - mean())), allowed
