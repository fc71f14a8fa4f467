"""A kernel on every pair of two sets of points, in the form that XLA makes one fused loop of.

Written for one pair, a kernel has small vectors such as `x - u`. Over all pairs they become arrays
with a short axis, which XLA stores and sums slowly. So any kernel, built in or not, is traced and
run again with those vectors as separate scalars.
"""

import functools
import operator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives
from jaxtyping import Array, Float

from .._core.program import bind, evaluate
from .._core.tangents import perturbed_leaves, sparse_jvp
from .._core.workarounds import materialized
from .algebra import Kernel, Point, Scalar

Points = Float[Array, "n d"]

# Beyond this, a library reduction beats a written-out sum.
_MOST_COORDINATES = 16
_ELEMENTWISE = frozenset(
    [
        "abs",
        "add",
        "and",
        "cos",
        "div",
        "eq",
        "exp",
        "expm1",
        "floor",
        "ge",
        "gt",
        "integer_pow",
        "le",
        "log",
        "log1p",
        "lt",
        "max",
        "min",
        "mul",
        "ne",
        "neg",
        "or",
        "pow",
        "round",
        "select_n",
        "sign",
        "sin",
        "sqrt",
        "square",
        "sub",
        "tanh",
    ]
)
_POINT, _CENTRE, _BOTH = 1, 2, 3


def by_coordinate(u: Points) -> Float[Array, "d m"]:
    """Centres transposed in memory, so that the innermost loop reads them in order."""
    return lax.optimization_barrier(u.T.ravel()).reshape(u.shape[::-1])


def _tile(kernel: Kernel, x: Points, centres: Float[Array, "d m"]) -> Float[Array, "n m"]:
    with jax.default_matmul_precision("highest"):
        closed = jax.make_jaxpr(lambda x, u: kernel(x, u))(x[0], centres[:, 0])

    def pair(x: Point, u: Point) -> Scalar:
        arguments = _Value(x, _POINT), _Value(u, _CENTRE)
        return _as_value(evaluate(closed.jaxpr, closed.consts, arguments, _apply)[0]).whole()

    return jax.vmap(lambda point: jax.vmap(pair, (None, 1))(point, centres))(x)


gram_tile = jax.custom_jvp(_tile)


@functools.partial(gram_tile.defjvp, symbolic_zeros=True)
def _tile_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """For one parameter, one fused loop gives the derivative. Transposing the kernel's own
    operations would store a tile for each of them."""
    moving = jax.tree.leaves(eqx.filter(tangents, perturbed_leaves(tangents)))
    if [tangent.shape for tangent in moving] != [()]:
        return sparse_jvp(_tile, primals, tangents)
    unit = jax.tree.map(lambda t: jnp.ones_like(t) if t is moving[0] else t, tangents)
    value = gram_tile(*primals)
    slope = materialized(sparse_jvp(_tile, primals, unit)[1])
    return value, slope * moving[0].astype(slope.dtype)


class _Value(NamedTuple):
    # An array, or a short vector as a list of scalars.
    array: Any
    depends_on: int = 0

    def whole(self) -> Array:
        return jnp.stack(self.array) if isinstance(self.array, list) else self.array

    def coordinate(self, i: int) -> Array:
        if isinstance(self.array, list):
            return self.array[i]
        # A scalar or a vector of length 1 is broadcast.
        return (
            self.array
            if jnp.ndim(self.array) == 0
            else jnp.asarray(self.array)[i % len(self.array)]
        )


def _as_value(value: Any) -> _Value:
    return value if isinstance(value, _Value) else _Value(value)


def _apply(equation: Any, inputs: list) -> list[_Value]:
    # Part of a kernel may have been traced for another kind of mesh.
    with equation.ctx.manager:
        return _by_coordinates(equation, inputs)


def _by_coordinates(equation: Any, inputs: list) -> list[_Value]:
    values = list(map(_as_value, inputs))
    depends_on = functools.reduce(operator.or_, (value.depends_on for value in values), 0)
    primitive, shapes = equation.primitive, [v.aval.shape for v in equation.invars]
    length = max([shape[0] for shape in shapes if len(shape) == 1], default=0)

    if depends_on == _BOTH and max(map(len, shapes)) == 1 and 0 < length <= _MOST_COORDINATES:
        columns = [[value.coordinate(i) for value in values] for i in range(length)]
        output = equation.outvars[0].aval
        if primitive.name in _ELEMENTWISE:
            return [_Value([_bind(equation, column, values)[0] for column in columns], _BOTH)]
        if primitive in (primitives.reduce_sum_p, primitives.dot_general_p) and output.shape == ():
            terms = [functools.reduce(operator.mul, column) for column in columns]
            return [_Value(sum(terms[1:], terms[0]).astype(output.dtype), _BOTH)]

    arrays = [value.whole() for value in values]
    if primitive in (primitives.sin_p, primitives.cos_p) and depends_on in (_POINT, _CENTRE):
        return [_Value(materialized(bind(equation, arrays)[0]), depends_on)]
    return [_Value(array, depends_on) for array in _bind(equation, arrays, values)]


def _bind(equation: Any, inputs: list, values: list[_Value]) -> list:
    """The operation, in a form that spares each pair a division."""
    output = equation.outvars[0].aval if len(equation.outvars) == 1 else None
    if output and jnp.issubdtype(output.dtype, jnp.floating):
        # XLA does the same to a constant, but a user's numbers reach it as arguments.
        if equation.primitive is primitives.div_p and not values[1].depends_on:
            return [lax.mul(inputs[0], lax.reciprocal(inputs[1]))]
        if equation.primitive is primitives.max_p:
            return [_maximum(*inputs)]
    return bind(equation, inputs)


@jax.custom_jvp
def _maximum(a: Array, b: Array) -> Array:
    return lax.max(a, b)


@_maximum.defjvp
def _maximum_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """JAX's own rule divides, to share the slope at a tie."""
    a, b = primals
    share = jnp.where(a == b, 0.5, (a > b).astype(a.dtype))
    return _maximum(a, b), share * tangents[0] + (1 - share) * tangents[1]
