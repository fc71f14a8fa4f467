"""Huber's loss, by Newton steps that are each one weighted fit of the solver's.

The method is primal-dual. Beside the fitted values it follows each row's pull on the fit, which at
the optimum is the clipped residual. An outlier whose pull agrees with its residual gets almost no
weight, as in Newton's method. Any other keeps a weight as in reweighted least squares, which makes
the steps safe without a line search.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from .._core import hardware, tolerances
from .._core.checks import POSITIVE, Number, parameter
from .._core.function import replaced
from .._core.numerics import nonzero, norm
from .._core.status import Status, first_failure, flag
from .._core.workarounds import any_in_batch
from .._kernels.operator import Vector
from .._sampling.data import Data
from .._sampling.source import Given, Sample
from .._solvers.base import Job, Solver
from .._solvers.derivative import Lams
from .._solvers.fits import Fit, Nodes
from .._solvers.stacks import side_by_side, stackable
from .estimators import Estimator, Tikhonov, Training

_MOST_STEPS, _USUAL_STEPS = 100, 6


class Huber(Estimator):
    """The paper's estimator with Huber's loss, for noise with heavy tails.

    The square of a residual `e` becomes `2 * scale * abs(e) - scale**2` beyond `abs(e) = scale`.
    Each `lam` takes about six weighted solves, with any solver. So the time is linear in `T`
    wherever the solver's is, but the sample is held in memory.

    Args:
        scale: in the units of `y`. About 1.3 times the noise's usual size is a good choice. Under
            skewed noise, the fit tends to a centre between the noise's median and its mean.

    Example:
        >>> import jaxcoef as jc
        >>> robust, y = jc.estimators.Huber(0.1), [1, 1, 1, 1, 1000]
        >>> round(float(jc.fit(jc.kernels.Constant(), range(5), y, 1e-5, estimator=robust)(0)), 3)
        1.025
    """

    holds_rows = True
    is_robust = True
    derivatives = 1
    scale: Number

    def __init__(self, scale: Number) -> None:
        self.scale = parameter("scale", scale, POSITIVE)

    def job(self, job: Job) -> Job:
        # Each replicate sums its rows again in blocks of its own, which are long on a GPU.
        blocks = min(96 * job.size, 6 * hardware.current().tile_entries)
        held = (job.size * (2 * job.dim + 8 + job.outputs) + blocks) * job.dtype.itemsize
        solves = _USUAL_STEPS * job.lams * job.outputs
        return super().job(job)._replace(solves=solves, held=job.held + held, devices=1)

    def held_out_loss(self, x: Any, misses: Any) -> Any:
        clipped = misses.clip(-self.scale, self.scale)
        return (clipped * (2 * misses - clipped)).mean(2)

    def sums(self, solver: Solver, block: Data) -> None:
        return None

    def fit(self, sample: Training, lams: Lams) -> Fit:
        whole, data = sample.sample, sample.sample.whole()
        loss = _Loss(self.scale, data, whole.kernel, whole.centres, sample.solver)

        def one(last: _Guess, pair: tuple[Array, Array]) -> tuple[_Guess, Fit]:
            lam, y = pair[0][None], data.y[:, pair[1]]
            fixed = lax.stop_gradient((loss._replace(solver=loss.solver.for_one_lam()), y, lam))
            guess, status = _optimum(*fixed, last)
            # The last step has the curvature of the loss itself, and so its derivatives.
            exact = _Guess(
                guess.fitted, jnp.clip(fixed[1] - guess.fitted, -fixed[0].scale, fixed[0].scale)
            )
            fit = loss.solve(whole, *loss.linearized(y, exact, 0), lam)
            fit = replaced(fit, status=first_failure(status, fit.status))
            # The next lam starts from here, unless this one failed.
            is_useful = (status[0] == 0) & (data.y.shape[1] == 1)
            return jax.tree.map(lambda v: jnp.where(is_useful, v, 0), guess), stackable(fit, whole)

        outputs, zero = jnp.arange(data.y.shape[1]), jnp.zeros_like(data.counted)
        pairs = jnp.repeat(lams, len(outputs)), jnp.tile(outputs, len(lams))
        stack = lax.scan(one, _Guess(zero, zero), pairs)[1]
        return side_by_side(stack, whole, whole.gram(data).u, len(lams))


class _Guess(NamedTuple):
    fitted: Vector
    pull: Vector


class _Loss(NamedTuple):
    scale: Any
    data: Data
    kernel: Any
    centres: Any
    solver: Solver

    def linearized(self, y: Vector, guess: _Guess, damping: Any) -> tuple[Vector, Vector]:
        """The values and the weights of the least squares whose solution is the next step."""
        residual, scale = lax.stop_gradient((y - guess.fitted, self.scale))
        is_outlier, sign = jnp.abs(residual) > scale, jnp.sign(residual)
        doubt = 1 - jnp.clip(guess.pull * sign / scale, -1, 1)
        least = jnp.maximum(damping, tolerances.LEAST_CURVATURE(y.dtype))
        slopes = jnp.maximum(doubt, least) * scale / jnp.maximum(jnp.abs(residual), scale)
        values = jnp.where(is_outlier, guess.fitted + self.scale * sign / slopes, y)
        return values, jnp.where(is_outlier, slopes, 1)

    def solve(self, like: Sample | None, values: Vector, slopes: Vector, lam: Lams) -> Fit:
        data = self.data
        source = Given(data.x, values, slopes * data.row_weights, data.size, data.repeats)
        like = like or Sample(
            self.kernel, source, data.size, centres=self.centres, reversible=False
        )
        return Tikhonov().refitted(like.of_rows(source, data.size), lam, self.solver)


def _optimum(loss: _Loss, y: Vector, lam: Lams, start: _Guess) -> tuple[_Guess, Array]:
    roots, stop = jnp.sqrt(loss.data.row_weights), tolerances.HUBER_STOP(y.dtype)

    def step(state: tuple) -> tuple:
        steps, guess, miss, _ = state
        values, slopes = loss.linearized(y, guess, 0.1 * jnp.minimum(miss, 1))
        fit = loss.solve(None, values, slopes, lam)
        fitted = fit.at(Nodes(loss.data.x))[:, 0]
        pull, wanted = slopes * (values - fitted), jnp.clip(y - fitted, -loss.scale, loss.scale)
        miss = norm(roots * (pull - wanted)) / nonzero(norm(roots * wanted))
        return steps + 1, _Guess(fitted, pull), miss, fit.status

    def goes_on(state: tuple) -> Array:
        return (state[0] < _MOST_STEPS) & any_in_batch((state[2] > stop) & (state[3] == 0))

    first = jnp.zeros((), int), start, jnp.ones_like(lam[0]), jnp.zeros(1, jnp.int8)
    _, guess, miss, status = lax.while_loop(goes_on, step, first)
    return guess, first_failure(status, flag(~(miss <= stop), Status.NOT_OPTIMAL))
