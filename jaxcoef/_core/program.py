"""A user's function, traced into a program that is compared by what it computes.

JAX caches a function by identity. That recompiles for every new closure, and misses a change in a
global that the function reads. A `Program` holds the operations alone and takes the numbers as
arguments, so equal code compiles once and never sees a stale value.
"""

import dataclasses
import functools
import hashlib
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.dtypes import float0
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params, primitives
from jax.extend.linear_util import WrappedFun
from jax.lax import stop_gradient

from .placement import as_traced

# The derivatives up to which two programs must have the same custom rules.
_ORDERS = 3
_OPAQUE = "pure_callback", "io_callback", "buffer_callback", "ffi_call"
_NUMBER, _EXPONENT = "number", "exponent"
_NO_MESH = jax.sharding.AbstractMesh((), ())


class Numbers(NamedTuple):
    """What a program takes beside its arguments."""

    constants: Sequence
    literals: Sequence
    exponents: Sequence


class Program:
    """Call as `program(numbers, *arguments)`, with the numbers that `trace` returned."""

    def __init__(self, jaxpr: Jaxpr, outputs: Any) -> None:
        self._jaxpr, self._outputs = jaxpr, outputs
        self._key = (
            _structure(jaxpr, _NUMBER, _EXPONENT),
            outputs,
            _derivative_rules(jaxpr, _ORDERS),
        )
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self._key == other._key

    def __deepcopy__(self, _: dict) -> Program:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a model whose kernel holds a function cannot be pickled; "
            "use model.save(path) and jaxcoef.load(path, kernel)"
        )

    @property
    def is_opaque(self) -> bool:
        """Whether it takes values from outside code, which may change while it stays the same."""
        return any(e.primitive.name in _OPAQUE for e in operations(self._jaxpr))

    def digest(self) -> str:
        """A hash of the operations and their exponents that is the same in every process."""
        return hashlib.sha256(_text(_structure(self._jaxpr, _NUMBER)).encode()).hexdigest()[:16]

    def __call__(self, numbers: Numbers, *arguments: Array) -> Array:
        typed = []
        for argument, variable in zip(arguments, self._jaxpr.invars, strict=True):
            aval: Any = variable.aval
            if argument.shape != aval.shape:
                raise ValueError(f"expected a point of shape {aval.shape}, got {argument.shape}")
            typed.append(argument if argument.dtype == aval.dtype else argument.astype(aval.dtype))

        def run(numbers: Numbers, typed: Sequence) -> Array:
            # The slope in an exponent is NaN for a negative base, and would spread.
            exponents = (
                e if isinstance(e, np.ndarray) else stop_gradient(e) for e in numbers.exponents
            )
            lifted = {_NUMBER: iter(numbers.literals), _EXPONENT: exponents}
            values = evaluate(self._jaxpr, numbers.constants, typed, lifted=lifted)
            return self._outputs.unflatten(map(jnp.asarray, values))

        return as_traced(run, [v.aval for v in self._jaxpr.constvars])(numbers, typed)


def trace(function: Callable[..., Array], *arguments: Any) -> tuple[Program, Numbers]:
    """Split a function of arguments with these shapes into its program and its numbers."""
    # The new lambda defeats JAX's cache of traces.
    with jax.default_matmul_precision("highest"), jax.sharding.use_abstract_mesh(_NO_MESH):
        traced: Any = jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)
        closed, shapes = traced(*arguments)
    _require_indices_in_range(closed.jaxpr)
    lifted: dict[str, list] = {_NUMBER: [], _EXPONENT: []}
    for equation in closed.jaxpr.eqns:
        for position, atom in enumerate(equation.invars):
            if role := _role(equation, position):
                lifted[role].append(np.array(atom.val, atom.aval.dtype))
    constants = [np.array(c) if isinstance(c, np.ndarray) else c for c in closed.consts]
    return Program(closed.jaxpr, jax.tree.structure(shapes)), Numbers(constants, *lifted.values())


def _require_indices_in_range(jaxpr: Jaxpr) -> None:
    """JAX clamps an index, so `x[1]` of a point in one dimension would silently be `x[0]`."""
    # A constant index reaches its slice through a choice between `i` and `i + length`.
    indices = {
        id(equation.outvars[0]): equation.invars[1].val
        for equation in jaxpr.eqns
        if equation.primitive is primitives.select_n_p and isinstance(equation.invars[1], Literal)
    }
    for equation in jaxpr.eqns:
        if equation.primitive is primitives.dynamic_slice_p and equation.invars[0] in jaxpr.invars:
            point: Any = equation.invars[0].aval
            index = int(indices.get(id(equation.invars[1]), 0))
            if not -point.size <= index < point.size:
                raise IndexError(
                    f"a function reads coordinate {index} of a point of shape {point.shape}; "
                    "check the shape of x, or the marginal's dim"
                )


def _role(equation: Any, position: int) -> str | None:
    """What an input is, if it is a literal that the program takes as an argument."""
    atom: Any = equation.invars[position]
    if not (isinstance(atom, Literal) and jnp.issubdtype(atom.aval.dtype, jnp.floating)):  # type: ignore[attr-defined]
        return None
    if equation.primitive is not primitives.pow_p or position == 0:
        return _NUMBER
    # XLA turns these powers into a square root or a product, but only if it sees their values.
    return None if atom.val == 0.5 or float(atom.val).is_integer() else _EXPONENT


def _structure(jaxpr: Jaxpr, *lifted: str) -> Hashable:
    serial = itertools.count()
    names: dict[Any, int] = {}

    def define(variables: Sequence) -> tuple:
        names.update(zip(variables, serial, strict=False))
        return tuple(variable.aval for variable in variables)

    def use(atom: Any) -> Hashable:
        return _fingerprint(np.asarray(atom.val)) if isinstance(atom, Literal) else names[atom]

    inputs = define([*jaxpr.constvars, *jaxpr.invars])
    equations = tuple(
        (
            equation.primitive,
            _fingerprint(tuple(equation.params.items())),
            tuple(
                a.aval if _role(equation, i) in lifted else use(a)
                for i, a in enumerate(equation.invars)
            ),
            define(equation.outvars),
        )
        for equation in jaxpr.eqns
    )
    return inputs, equations, tuple(map(use, jaxpr.outvars))


def _fingerprint(value: Any) -> Hashable:
    if isinstance(value, ClosedJaxpr):
        return _fingerprint(tuple(value.consts)), _structure(value.jaxpr)
    if isinstance(value, Jaxpr):
        return _structure(value)
    if isinstance(value, tuple):
        return tuple(map(_fingerprint, value))
    if isinstance(value, np.ndarray | jax.Array):
        return value.shape, value.dtype, as_numpy(value).tobytes()
    # A custom rule is wrapped anew at each trace. `_derivative_rules` compares what it does.
    return value.debug_info.func_src_info if isinstance(value, WrappedFun) else value


def _text(node: Any) -> str:
    """`repr`, but with no address or path of a file, since those differ between processes."""
    if type(node) is tuple:
        return "(" + ", ".join(map(_text, node)) + "," * (len(node) == 1) + ")"
    if isinstance(node, str):
        return repr(node.partition(" at ")[0])
    if inspect.isfunction(node):
        return f"<function {node.__qualname__}>"
    if callable(node) and dataclasses.is_dataclass(node):
        fields = (f"{f.name}={_text(getattr(node, f.name))}" for f in dataclasses.fields(node))
        return f"{type(node).__qualname__}({', '.join(fields)})"
    return type(node).__name__ if " at 0x" in repr(node) else repr(node)


def operations(jaxpr: Jaxpr) -> Iterator[Any]:
    """Every equation, with those inside others."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from operations(inner)


def _derivative_rules(jaxpr: Jaxpr, orders: int) -> Hashable:
    """The programs of its custom rules. Tracing a rule now also fixes the values that it reads."""
    if not orders:
        return ()
    custom = (
        equation
        for equation in operations(jaxpr)
        if any(isinstance(value, WrappedFun) for value in equation.params.values())
    )
    return tuple(_rule(equation, orders) for equation in custom)


# A function under `jit`, such as `relu`, gives the very same equation at each trace.
@functools.lru_cache(64)
def _rule(equation: Any, orders: int) -> Hashable:
    constants = equation.params.get("num_consts", 0)

    def pulled_back(*inputs: Array) -> Any:
        fixed, varied = inputs[:constants], inputs[constants:]
        outputs, pull = jax.vjp(lambda *varied: bind(equation, [*fixed, *varied]), *varied)
        return pull([v if eqx.is_inexact_array(v) else np.zeros(v.shape, float0) for v in outputs])

    types = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.invars]
    try:
        closed = jax.make_jaxpr(pulled_back)(*types)
        return _fingerprint(closed), _derivative_rules(closed.jaxpr, orders - 1)
    # A rule that cannot be traced here is equal to no other. It may never be called.
    except Exception:
        return object()


def as_numpy(array: Any) -> np.ndarray:
    is_key = jnp.issubdtype(jnp.result_type(array), jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(array) if is_key else array)


def bind(equation: Any, inputs: list) -> list:
    primitive = equation.primitive
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return outputs if primitive.multiple_results else [outputs]


def evaluate(
    jaxpr: Jaxpr,
    constants: Sequence,
    arguments: Sequence,
    apply: Callable[[Any, list], list] = bind,
    lifted: dict[str, Iterator] | None = None,
) -> list:
    """Run each operation with `apply`, looking inside nested `jit`s."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        inputs = [
            next(lifted[role]) if lifted and (role := _role(equation, position)) else read(atom)
            for position, atom in enumerate(equation.invars)
        ]
        if equation.primitive is primitives.jit_p:
            inner = equation.params["jaxpr"]
            outputs = evaluate(inner.jaxpr, inner.consts, inputs, apply)
        else:
            outputs = apply(equation, inputs)
        values.update(zip(equation.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]
