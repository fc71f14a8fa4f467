"""Refusing a derivative of an expectation that its samples cannot give.

A derivative follows each sample as a parameter moves. It misses the samples that cross a jump
meanwhile, and a second derivative misses those that cross a kink. A `where` is often continuous,
so the code alone cannot tell. If the code might jump, a search along the parameter finds out.
"""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxpr_as_fun, jaxprs_in_params, primitives
from jaxtyping import Array, Float

from .._core import tolerances
from .._core.numerics import fixed_key
from .._core.placement import on_any_mesh
from .._core.program import operations
from .._core.tangents import is_perturbed, perturbed_leaves
from .._fitting.estimators import Estimator
from .._kernels.algebra import Kernel
from .._sampling.problem import Problem, draw
from .._sampling.rows import Row
from .._sampling.source import Drawn, Sample
from .._solvers.base import Solver
from .._solvers.fits import Fit, OverCentres

# Operations that are not smooth. Even one with only a kink can make a jump, as in `z / abs(z)`.
_SUSPECTS = {"gt", "ge", "lt", "le", "sign", "floor", "ceil", "round", "rem", "argmax", "argmin"}
_SUSPECTS |= {"abs", "max", "min", "clamp", "sort", "top_k", "reduce_max", "reduce_min", "atan2"}
_SUSPECTS |= {"sqrt", "rsqrt", "is_finite", "bitcast_convert_type"}
_MISSED = "{} derivative of the error would miss them; use finite differences with many replicates"
# Each parameter moves away from 0 by up to this fraction, for at most this many samples.
_STEP, _SAMPLES = 0.02, 2**14


class Integrand(NamedTuple):
    """What an error is built from. The centres are a model's, or else drawn like the points."""

    problem: Problem
    kernel: Kernel
    centres: Any = None
    # A staged estimator, which may jump too.
    estimator: Estimator | None = None
    lams: Any = None
    # An array as long as the samples to try it on.
    rows: Any = ()

    def with_estimator(self, estimator: Estimator, lams: Any, size: Any) -> Integrand:
        if estimator.is_default:
            return self
        rows = np.empty((size if estimator.reads_rows else 8 * estimator.is_users, 0))
        return self._replace(estimator=estimator, lams=lams, rows=rows)


class _Smooth(Solver):
    """A stand-in with no jump of its own."""

    def solve(self, sample: Sample, lams: Array) -> Fit:
        data = sample.whole()
        return OverCentres(
            sample.kernel, data.x, data.weighted_y.T / (len(data.x) * (1 + lams[:, None]))
        )

    kernel_ridge = solve


class _Probe(NamedTuple):
    """One sample's values, differentiated along each of `moved` in turn."""

    dtype: np.dtype
    moved: tuple[tuple[bool, ...], ...] = ()

    def __call__(self, parts: Integrand, number: Array) -> Float[Array, " values"]:
        if self.moved:
            inner = self._replace(moved=self.moved[:-1])
            along = _path(parts, self.moved[-1], 1.0)
            return jax.jvp(
                lambda s: inner(along(s), number), (self.dtype.type(0),), (self.dtype.type(1),)
            )[1]
        problem, key = parts.problem, fixed_key(number)
        node = problem.marginal.settled().draw(Row.of(key, number, self.dtype).child(2))
        if parts.centres is None:
            # Early rows, where a drift is strong, and late ones.
            (centre,), y = draw(key, problem, (1 << number % 20)[None] - 1, self.dtype)
        else:
            centre, y = jnp.asarray(parts.centres)[number % len(parts.centres)], node[:0]
        values = [centre, y, node, problem.target(node), parts.kernel(node, centre)]
        if parts.estimator:
            values.append(parts.estimator.weight_at(centre))
        if len(parts.rows) and parts.estimator:
            source = Drawn(key, problem, len(parts.rows), self.dtype)
            sample = Sample(parts.kernel, source, jnp.array(source.capacity))
            points = source.rows(2**20 + jnp.arange(16), 16).x
            values.append(parts.estimator.fitted(sample, parts.lams, _Smooth())(points).ravel())
        return jnp.hstack(values)


def require_slope(problem: Problem, estimator: Estimator, lams: np.ndarray, size: int) -> None:
    """Raise if a derivative in `lam` would miss samples that cross a jump of the estimator."""
    parts = Integrand(problem, estimator.kernel_for(problem.kernel)).with_estimator(
        estimator, lams, size
    )
    require_derivative(estimator, 1)
    if len(parts.rows):
        jax.jvp(lambda lams: guarded(lams, parts._replace(lams=lams)), (lams,), (lams,))


def require_derivative(estimator: Estimator | None, order: int) -> None:
    if estimator and order > estimator.derivatives:
        kind = "a kink, so a higher" if order > 1 else "a jump, so a"
        raise TypeError(f"with {estimator.name}, samples cross {_MISSED.format(kind)}")


def guarded(value: Array, parts: Integrand) -> Array:
    """The value, with a derivative that raises where it would be wrong, or is NaN if compiled."""
    return value + _zero(_Probe(np.dtype(value.dtype)), parts)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _zero(probe: _Probe, parts: Integrand) -> Array:
    return jnp.zeros((), probe.dtype)


@partial(_zero.defjvp, symbolic_zeros=True)
def _zero_jvp(probe: _Probe, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (parts,), zero = primals, _zero(probe, *primals)
    if not is_perturbed(tangents):
        return zero, zero
    require_derivative(parts.estimator, len(probe.moved) + 1)
    moving = tuple(jax.tree.leaves(perturbed_leaves(tangents)))
    # This factor's own derivative guards the next order.
    factor = _zero(probe._replace(moved=(*probe.moved, moving)), parts)
    jumps = _jumps(probe, moving, lax.stop_gradient(parts))
    with contextlib.suppress(jax.errors.TracerBoolConversionError):
        if jumps:
            kind = "a kink, so a higher" if probe.moved else "a jump, so a"
            raise TypeError(
                f"as this parameter moves, samples cross {_MISSED.format(kind)}, "
                "or a smooth function"
            )
    changes = eqx.filter(tangents, perturbed_leaves(tangents))
    total = sum(change.sum().astype(probe.dtype) for change in jax.tree.leaves(changes))
    return zero, (factor + jnp.where(jumps, jnp.nan, 0)) * total


def _path(parts: Integrand, moving: tuple[bool, ...], least: Any) -> Callable[[Array], Integrand]:
    """From `parts` at 0, a line on which each moving leaf grows in proportion to its size, or to
    `least` if that is more."""
    (leaves, structure), rng = jax.tree.flatten(parts), np.random.default_rng(0)

    def direction(leaf: Array) -> Array:
        size = jnp.maximum(jnp.abs(lax.stop_gradient(leaf)), least).astype(leaf.dtype)
        return jnp.where(leaf < 0, -size, size) * rng.uniform(0.5, 1, leaf.shape).astype(leaf.dtype)

    directions = [
        direction(jnp.asarray(v)) if m else None for v, m in zip(leaves, moving, strict=True)
    ]
    return lambda s: jax.tree.unflatten(
        structure,
        [
            v if d is None else v + s.astype(d.dtype) * d
            for v, d in zip(leaves, directions, strict=True)
        ],
    )


@partial(jax.jit, static_argnums=(0, 1))
@on_any_mesh
def _jumps(probe: _Probe, moving: tuple[bool, ...], parts: Integrand) -> Array:
    """Whether any sample's values jump along the path. A jump keeps its size as the search closes
    in on it, and the change in anything continuous shrinks."""
    program = jax.make_jaxpr(probe.__call__)(parts, np.int32(0))
    if not _reached(program.jaxpr, [*moving, False])[0]:
        return jnp.array(False)
    evaluate = jaxpr_as_fun(_without_rejection(program))
    numbers = sum(leaf.size for leaf, m in zip(jax.tree.leaves(parts), moving, strict=True) if m)
    samples = jnp.arange(
        max(min(max(2**22 // numbers, 256), _SAMPLES) // max(len(parts.rows), 1), 8),
        dtype=jnp.int32,
    )
    quarters, least = np.linspace(0, 1, 5, dtype=probe.dtype), tolerances.LEAST_JUMP(probe.dtype)

    def values(number: Array, places: Array) -> Array:
        # A parameter near 0 gives no scale, so every other sample moves it as if it were 1.
        along = _path(parts, moving, number // 20 % 2)
        return jax.vmap(lambda s: evaluate(*jax.tree.leaves(along(s)), number)[0])(places)

    def close_in(state: tuple, _: None) -> tuple[tuple, Array]:
        starts, length = state
        found = jax.vmap(values)(samples, starts[:, None] + length * quarters[None])
        found = jnp.where(jnp.isfinite(found).all(1, keepdims=True), found, 0)
        sizes = jnp.abs(found - found.mean((0, 1), keepdims=True)).mean((0, 1), keepdims=True)
        rises = jnp.diff(found, axis=1) / (
            sizes + least * jnp.abs(found).max(1, keepdims=True) + 1e-30
        )
        odd = jnp.abs(rises - rises.mean(1, keepdims=True)).max(2)
        return (starts + odd.argmax(1).astype(probe.dtype) * length / 4, length / 4), odd.max(1)

    start = jnp.zeros(len(samples), probe.dtype), probe.dtype.type(_STEP)
    heights = lax.scan(close_in, start, length=tolerances.JUMP_ROUNDS(probe.dtype))[1]
    return ((heights[-1] > least) & (heights[-1] > 0.7 * heights[-4:].max(0))).any()


def _without_rejection(program: ClosedJaxpr) -> ClosedJaxpr:
    """With a smooth stand-in for each gamma draw. Such a draw jumps when it rejects another
    proposal, but JAX differentiates its distribution instead, which is right."""

    def stand_in(key: Array, shape: Array, log_space: bool, **_: Any) -> Array:
        normal = jnp.vectorize(partial(jax.random.normal, dtype=shape.dtype))(key)
        logarithm = jnp.log(shape) + normal / jnp.sqrt(shape)
        return logarithm if log_space else jnp.exp(logarithm)

    def rewritten(equation: Any) -> Any:
        if equation.primitive is primitives.jit_p:
            inner = _without_rejection(equation.params["jaxpr"])
            return equation.replace(params=equation.params | {"jaxpr": inner})
        if equation.primitive is not primitives.random_gamma_p:
            return equation
        inputs = (jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars)
        (call,) = jax.make_jaxpr(jax.jit(partial(stand_in, **equation.params)))(*inputs).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)

    equations = [rewritten(equation) for equation in program.eqns]
    return ClosedJaxpr(program.jaxpr.replace(eqns=equations), program.consts)


def _reached(jaxpr: Jaxpr, moving: list[bool]) -> tuple[bool, list[bool]]:
    """Whether a moving input reaches a suspect operation, and which outputs it reaches."""
    moved = {variable for variable, m in zip(jaxpr.invars, moving, strict=True) if m}

    def are_moved(atoms: Any) -> list[bool]:
        return [not isinstance(atom, Literal) and atom in moved for atom in atoms]

    def is_suspect(equation: Any) -> bool:
        # Between floats, a conversion is harmless.
        if equation.primitive is primitives.convert_element_type_p:
            source, result = (v.aval.dtype for v in (*equation.invars, *equation.outvars))
            return jnp.issubdtype(source, jnp.floating) and jnp.issubdtype(result, jnp.integer)
        return equation.primitive.name in _SUSPECTS

    for equation in jaxpr.eqns:
        if not any(inputs := are_moved(equation.invars)):
            continue
        if equation.primitive is primitives.jit_p:
            found, outputs = _reached(equation.params["jaxpr"].jaxpr, inputs)
        else:
            inside = (e for inner in jaxprs_in_params(equation.params) for e in operations(inner))
            found = is_suspect(equation) or any(map(is_suspect, inside))
            outputs = [True] * len(equation.outvars)
        if found:
            return True, []
        moved.update(v for v, m in zip(equation.outvars, outputs, strict=True) if m)
    return False, are_moved(jaxpr.outvars)
