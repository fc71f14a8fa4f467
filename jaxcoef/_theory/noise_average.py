"""The expected squared error given the points, in closed form."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from .._core.numerics import einsum, safe_sqrt
from .._montecarlo.experiment import Experiment
from .._montecarlo.measure import Measure, Replicate
from .._quadrature.rule import Norms, integrate
from .._sampling.data import Data
from .._sampling.noise import Noise
from .._sampling.problem import Problem
from .._sampling.views import Changed
from .._solvers.dense import Dense
from .._solvers.derivative import Lams
from .._solvers.spectrum import tikhonov
from .host import noise_variance, require_tikhonov

_LARGEST_DENSE = 8192


class NoiseAverage(Measure):
    """For `sweep(extras=...)`: `E[|f_z - f_rho|**2 | x]`, with the noise averaged out exactly.

    It records "squared bias", "variance" and their sum, "squared error". These are squares: the
    root of the mean "squared error" is not the sweep's `mean`, and lies above it.
    """

    needs_modes: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return "squared error"

    def prepared(self, experiment: Experiment, sizes: np.ndarray, lams: np.ndarray) -> Measure:
        require_tikhonov("NoiseAverage", experiment)
        noise = experiment.problem.noise
        if noise and not (
            (noise.tail_index or 0) > 2 and type(noise).variance is not Noise.variance
        ):
            raise ValueError("NoiseAverage needs noise of known and finite variance")
        if not experiment.solver.streams and sizes.max() > _LARGEST_DENSE:
            raise ValueError(
                "NoiseAverage needs LowRank, or a dense factorization and so sizes up to "
                f"{_LARGEST_DENSE}; got {sizes.max()}"
            )
        return self

    def sums(self, experiment: Experiment, block: Data) -> list:
        return [experiment.solver.sums(view(experiment.problem, block), 2) for view in _VIEWS]

    def __call__(self, predict: Replicate, problem: Problem) -> dict[str, Lams]:
        experiment, rules = predict.experiment, predict.experiment.rules
        solver: Any = experiment.solver if experiment.solver.streams else Dense()
        clean, noisy = (
            predict.sample._replace(
                source=Changed(predict.sample.source, Partial(view, problem)), sums=sums
            )
            for view, sums in zip(_VIEWS, predict.sums, strict=True)
        )
        modes = solver.modes(clean, noisy)
        gains = tikhonov(modes.squares, predict.lams)

        def norms(i: int) -> Norms:
            values, weights = modes.functions.at(experiment.nodes[i]), rules[i].weights
            grouped = values.reshape(*weights.shape, -1)
            overlap = einsum("gna,gnb->gab", grouped * weights[..., None], grouped)
            spread = einsum("la,gab->lgb", gains, overlap * modes.spread[None])
            variance = (spread * gains[:, None]).sum(-1)
            bias = rules[i].errors(einsum("na,la->nl", values, gains * modes.signal[None]))
            by_group = jnp.vstack([bias.by_group, safe_sqrt(jnp.maximum(variance, 0))])
            return Norms(by_group, jnp.zeros_like(by_group[:, 0]))

        bias, variance = integrate(rules, norms).value.reshape(2, -1) ** 2
        return {"squared bias": bias, "variance": variance, "squared error": bias + variance}


def _without_noise(problem: Problem, data: Data) -> Data:
    return Data(data.x, jax.vmap(problem.target)(data.x)[:, None], None, data.size)


def _weighted_by_variance(problem: Problem, data: Data) -> Data:
    return Data(data.x, data.y, noise_variance(problem, data.x), data.size, repeats=True)


_VIEWS = _without_noise, _weighted_by_variance
