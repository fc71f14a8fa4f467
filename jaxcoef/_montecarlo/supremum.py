"""The largest error over a domain: a fine look everywhere, then a climb from the highest places."""

from functools import partial
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from .._core import checks
from .._quadrature.line import SCAN_CELLS, feature_edges
from .._quadrature.rule import Target, image, tabulated
from .._quadrature.space import has_tails, sobol, z_order
from .._sampling.laws import CubeImage, Uniform, support
from .._sampling.problem import Problem, staged
from .._solvers.derivative import Lams
from .._solvers.fits import Nodes
from .experiment import Experiment, nodes_for
from .measure import Measure, Replicate

# Neighbouring nodes form groups. The climbs start from the best node of each of the best groups.
_GROUPS, _CLIMBS, _STEPS = 256, 4, 24
_ON_A_LINE, _IN_SPACE = 8192, 16384
# A series of up to this many terms on a line has no peak that the nodes miss by 1e-3.
_RESOLVED_TERMS = 230


class _Domain(NamedTuple):
    law: CubeImage
    unit: Float[Array, "groups each d"]
    nodes: Nodes
    target: Float[Array, "groups*each 1"]


class Sup(Measure):
    """The largest absolute error, `sup|f - target|`, over the box of the limit marginal.

    It is the error at a point that was found, and so never too large. It is within 1e-3 in one
    dimension. In up to ten it is within 1e-2, but for a peak that lies away from the centres and is
    too narrow for 16,384 even points to see.

    Args:
        box: `(low, high)`, to measure over another box. An unbounded marginal or a `Sampler` needs
            one. A bounded `Transformed` law is otherwise measured over its whole image.
    """

    is_largest: ClassVar[bool] = True
    box: tuple[tuple[float, ...], ...] | None = eqx.field(static=True)
    domain: _Domain | None = eqx.field(repr=False)

    def __init__(self, box: Any = None) -> None:
        self.box, self.domain = None if box is None else checks.box(box), None

    def prepared(self, experiment: Experiment, sizes: np.ndarray, lams: np.ndarray) -> Sup:
        problem, dtype = experiment.problem, experiment.dtype
        law = self._law(problem, dtype)
        if problem.dim == 1:
            cuts = np.asarray(feature_edges(law, problem.target, SCAN_CELLS, dtype))
            unit = np.sort(np.append(np.linspace(0, 1, _ON_A_LINE), cuts))[:, None]
        else:
            unit = _in_space(law, np.asarray(experiment.rules[0].points))
        unit = np.pad(unit, [(0, -len(unit) % _GROUPS), (0, 0)], "edge").astype(dtype)
        x, target = _at(law, problem.target, unit)
        nodes = nodes_for(experiment.solver, x)
        domain = _Domain(law, jnp.asarray(unit.reshape(_GROUPS, -1, problem.dim)), nodes, target)
        return eqx.tree_at(lambda m: m.domain, self, domain, is_leaf=lambda node: node is None)

    def _law(self, problem: Problem, dtype: np.dtype) -> Any:
        law = problem.marginal.settled()
        if box := checks.box_in(self.box, problem.dim) if self.box else support(law):
            return staged(Problem(problem.kernel, jnp.sum, Uniform(*box)), dtype).marginal
        if not isinstance(law, CubeImage) or has_tails(law, lambda x: 0 * x[0], dtype):
            raise ValueError(
                "Sup needs a bounded domain; for this marginal, pass Sup(box=(low, high))"
            )
        return law

    def __call__(self, predict: Replicate, problem: Problem) -> Lams:
        assert self.domain
        (law, unit, nodes, target), solver = self.domain, predict.experiment.solver
        errors = jnp.abs(predict.fit.at(nodes) - target)
        is_series = solver.has_smooth_fits and not predict.experiment.estimator.is_users
        terms = np.inf if nodes.table is None or solver.tolerance else nodes.table.shape[1]
        if problem.dim == 1 and is_series and terms <= _RESOLVED_TERMS:
            return errors.max(0)

        def error_at(x: Array) -> Float[Array, "lams n"]:
            return jnp.abs(predict(x) - tabulated(problem.target, x)[None])

        errors = errors.reshape(*unit.shape[:2], -1)
        heights, groups = lax.top_k(errors.max(1).T, _CLIMBS)
        starts = unit[groups, jnp.take_along_axis(errors.argmax(1).T, groups, 1)]
        largest = _climbed(lambda unit: error_at(image(law, unit)), starts, heights, len(target))
        if isinstance(law, Uniform) and not solver.streams:
            # A rough kernel has a cusp at each centre, which may be too sharp to climb.
            centres = jnp.clip(predict.sample.whole().x, law.low[None], law.high[None])
            largest = jnp.maximum(largest, error_at(centres).max(1))
        return jnp.maximum(largest, errors.max((0, 1)))


def _in_space(law: CubeImage, features: np.ndarray) -> np.ndarray:
    """Even points, many of them on faces and corners, and those of the error's own rule."""
    unit = np.clip(1.2 * sobol(law.dim, 1, _IN_SPACE, np.dtype(float))[0] - 0.1, 0, 1)
    if law.dim > 3:
        unit[: _IN_SPACE // 4] = unit[: _IN_SPACE // 4].round()
    if isinstance(law, Uniform):
        unit = np.vstack([unit, np.clip((features - law.low) / (law.high - law.low), 0, 1)])
    return unit[np.argsort(jax.jit(z_order)(unit - 0.5))]


@jax.jit
def _at(law: CubeImage, target: Target, unit: Array) -> tuple[Array, Array]:
    x = image(law, unit)
    return x, tabulated(target, x)[:, None]


def _climbed(
    error_at: Any, starts: Float[Array, "lams climbs d"], heights: Array, nodes: int
) -> Lams:
    """A compass search in the unit cube: take the best step along an axis, or halve the steps."""
    lams, _, dim = starts.shape
    compass = np.vstack([np.eye(dim), -np.eye(dim)]).astype(starts.dtype)[None, None]

    def step(_: int, state: tuple) -> tuple:
        places, heights, lengths = state
        tried = jnp.clip(places[:, :, None] + lengths[..., None, None] * compass, 0, 1)
        # Every fit is evaluated at every place, and each keeps its own.
        values = error_at(tried).reshape(lams, *tried.shape[:3])[np.arange(lams), np.arange(lams)]
        best = jnp.take_along_axis(tried, values.argmax(2)[..., None, None], 2)[:, :, 0]
        choose = partial(jnp.where, rises := values.max(2) > heights)
        moved = jnp.where(rises[..., None], best, places)
        return moved, choose(values.max(2), heights), choose(lengths, lengths / 2)

    lengths = jnp.full_like(heights, 0.5 * nodes ** (-1 / dim))
    return lax.fori_loop(0, _STEPS, step, (starts, heights, lengths))[1].max(1)
