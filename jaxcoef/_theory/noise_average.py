"""The expected squared error given the points, in closed form."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core.numerics import einsum, matmul, safe_sqrt
from .._kernels.gram import gram_product
from .._montecarlo.experiment import Experiment, Grid, Sizes
from .._montecarlo.measure import Measure
from .._quadrature.rule import Norms, integrate
from .._solvers.base import Data
from .._solvers.dense import DenseRidge
from .._solvers.factors import Block
from .host import noise_variance, require_dense


class NoiseAverage(Measure):
    """For `sweep(extras=...)`: `E[|f_z - f_rho|**2 | x]`, with the noise averaged out exactly.

    It records "squared bias", "variance" and their sum, "squared error". These are squares: the
    root of the mean "squared error" is not the sweep's `mean`, and lies above it.
    """

    def prepared(
        self, experiment: Experiment, sizes: np.ndarray, lams: np.ndarray
    ) -> "NoiseAverage":
        noise = experiment.problem.noise
        if noise and not (noise.tail_index or 0) > 2:
            raise ValueError("NoiseAverage needs built-in noise of finite variance")
        if not experiment.factors:
            require_dense("NoiseAverage", sizes.max())
        return self

    def __call__(
        self, experiment: Experiment, key: Array, sizes: Sizes, lams: Grid, capacity: int
    ) -> dict[str, Grid]:
        problem, rules = experiment.problem, experiment.rules

        def clean(x: Array) -> tuple[Array, Array]:
            target = jax.vmap(problem.target)(x)
            return target, noise_variance(problem, x)

        def norms(modes: Callable, gains: Array, signal: Array, spread: Array) -> Array:
            """The fit is `modes @ (gains * (signal + noise))`, the noise of covariance `spread`."""

            def by_rule(i: int) -> Norms:
                values, weights = modes(i), rules[i].weights
                grouped = values.reshape(*weights.shape, -1)
                overlap = einsum("gna,gnb->gab", grouped * weights[..., None], grouped)
                variance = (
                    einsum("la,gab->lgb", gains, overlap * spread[None]) * gains[:, None]
                ).sum(-1)
                bias = rules[i].errors(einsum("na,la->nl", values, gains * signal[None]))
                by_group = jnp.vstack([bias.by_group, safe_sqrt(jnp.maximum(variance, 0))])
                return Norms(by_group, jnp.zeros_like(by_group[:, 0]))

            return integrate(rules, by_rule).value.reshape(2, -1) ** 2

        def whole(data: Data, lam: Array) -> Array:
            system = DenseRidge.of(problem.kernel, data)
            (u, s, vt), (target, variance) = system.svd(), clean(data.x)
            columns = vt.T * system.columns[:, None]
            return norms(
                lambda i: gram_product(problem.kernel, rules[i].points, data.x, columns),
                s[None] / (s[None] ** 2 + lam[:, None]),
                matmul(target * data.counted, u),
                einsum("ta,tb->ab", u * (variance * data.counted)[:, None], u),
            )

        def sums(x: Array, _: Array, counted: Array) -> list:
            target, variance = clean(x)
            signal, factors = (counted * target)[None], experiment.factors[0]
            return [factors.sums(Block(x, w[None], signal)) for w in (counted, counted * variance)]

        def streamed(totals: list, size: Array, lam: Array) -> Array:
            plain, noisy = (experiment.factors[0].means(total, size) for total in totals)
            spectrum, root, *_ = plain.diagonalize()
            return norms(
                lambda i: matmul(experiment.tables[0][i], root),
                1 / (spectrum[None] + lam[:, None]),
                matmul(plain.cross[0], root),
                matmul(root.T, matmul(noisy.left, root)) / size.astype(root.dtype),
            )

        if experiment.factors:
            squares = experiment.by_moments(key, sizes, capacity, sums, streamed, lams)
        else:
            squares = experiment.by_sample(key, sizes, capacity, whole, lams)
        return {
            "squared bias": squares[:, 0],
            "variance": squares[:, 1],
            "squared error": squares.sum(1),
        }
