"""The built-in problems, and what the theory says of the demonstration."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from .. import theory
from .._core.checks import precision
from .._kernels.radial import Laplace
from .._sampling.drift import Mixture
from .._sampling.laws import Uniform
from .._sampling.noise import StudentT
from .._sampling.problem import Problem, staged
from .._studies.comparison import Comparison
from .._studies.identity import identity, is_of_another_jax, without_code
from .._studies.result import Sweep
from .report import Prediction, Predictions, arms_of

_ORDER = 0.75
_FIVE, _SEVEN = theory.theorem_5_schedule(_ORDER), theory.theorem_7_schedule(_ORDER)
_LAMS = {"Theorem 5": _FIVE, "Theorem 7": _SEVEN, "best on grid": np.geomspace(1e-6, 1e-1, 21)}
# By the name of each built-in problem. The rough one's grid follows its best lam down.
LAMS: dict[str, Any] = dict.fromkeys(["demo", "iid", "drift"], _LAMS) | {
    "rough": lambda size: np.geomspace(3e-3, 1, 11) / size**0.9
}


def problems(name: str) -> Any:
    if name == "rough":
        return Problem(Laplace(0.3), _waves, Uniform(dim=2), StudentT(3.0, 0.3))
    marginals = {"iid": Uniform(), "drift": Mixture(Uniform(), Uniform(0.0, 0.2), rate=0.999)}
    arms = {
        arm: theory.spectral_problem(_ORDER, marginal=marginal, noise=StudentT(3.0, 0.3))
        for arm, marginal in marginals.items()
    }
    return arms.get(name, arms)


def _waves(x: Any) -> Any:
    return jnp.sin(6 * x[0]) * jnp.cos(2 * x[1])


def problems_in(study: Sweep | Comparison) -> dict[str, Problem]:
    """Those of the arms of a study that are the demonstration's own."""
    return {
        name: problem
        for name, arm in arms_of(study).items()
        for problem in problems("demo").values()
        if _is_study_of(problem, arm)
    }


def predictions(study: Sweep | Comparison) -> Predictions:
    arms = arms_of(study)
    return {name: _predictions(problem, arms[name]) for name, problem in problems_in(study).items()}


def _is_study_of(problem: Problem, study: Sweep) -> bool:
    dtype = np.dtype(study.info["dtype"])
    with precision(dtype):
        own, found = identity(problem=staged(problem, dtype)), study.info["identity"]
    own = without_code(own) if is_of_another_jax(study.info) else own
    return own.items() <= found.items() and found.get("estimator", "None") == "None"


def _predictions(problem: Problem, study: Sweep) -> dict[str, Prediction]:
    bounds, sizes = theory.Bounds(problem, _ORDER), study.sizes
    # Theorem 7 is for i.i.d. samples. Under drift, the sharpened Theorem 5 has the same exponent.
    if isinstance(problem.marginal, Uniform):
        theorem, seventh = "Theorem 7", bounds.theorem_7(sizes, _SEVEN(sizes)[:, None])
    else:
        theorem = "Theorem 5, sharpened"
        seventh = bounds.theorem_5(sizes, _SEVEN(sizes)[:, None], sharpened=True)
    # At so large a lam, the regularization error lam**r is nearly all of the error.
    observed, best = _ORDER * _FIVE.theta, theory.spectral_schedule(_ORDER).exponent
    known = {
        "Theorem 5": Prediction(
            observed,
            f"{observed:.3f} (bound {_FIVE.exponent:.3f})",
            bounds.theorem_5(sizes, _FIVE(sizes)[:, None])[:, 0],
            "Theorem 5",
        ),
        "Theorem 7": Prediction(_SEVEN.exponent, f"{_SEVEN.exponent:.3f}", seventh[:, 0], theorem),
        "best on grid": Prediction(best, f"{best:.3f}", None),
    }
    return {name: prediction for name, prediction in known.items() if name in study.names}
