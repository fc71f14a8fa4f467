"""The model file: one `.npz` with a JSON header and no pickle. docs/guide.md gives the format."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._core import checks, tolerances
from .._core.files import atomically
from .._core.function import Function, stage
from .._core.program import as_numpy
from .._kernels.algebra import Kernel, KernelLike, as_kernel
from .._kernels.operator import Tiled
from .._solvers.chebyshev import Chebyshev
from .._solvers.expansion import Expansion
from .._solvers.grid.projection import Grid
from .._solvers.grid.splines import Splines
from .._solvers.series import Series, Shortcut

FORMAT_VERSION = 1
VERSION_ENTRY = "model_format_version"

Fields = dict[str, Any]


def write(path: str | os.PathLike, fields: Fields) -> None:
    if checks.is_traced(fields):
        raise TypeError("a traced model cannot be saved; return it from jit and save it outside")
    arrays: dict[str, Any] = {VERSION_ENTRY: FORMAT_VERSION}
    kernel, centres = fields["kernel"], np.asarray(fields["centres"])
    if not _is_built_in(kernel):
        if centres.ndim > 2:
            raise ValueError(
                "a stack of models whose kernel holds a function cannot be saved whole; "
                "save each model[i]"
            )
        points = _probes(centres)
        fields = fields | {
            "kernel": None,
            "evidence": {"points": points} | _evidence(kernel, points, centres),
        }
    header = json.dumps(_encode(fields, "", arrays))
    with atomically(path) as file:
        np.savez(file, header=header, **arrays)


def read(archive: Mapping[str, np.ndarray]) -> Fields:
    return _decode(json.loads(str(archive["header"])), archive)


def with_kernel(fields: Fields, kernel: KernelLike | None, name: str) -> Fields:
    """A model's fields, once the kernel that the caller gave has proved to be the saved one."""
    fields, centres = dict(fields), fields["centres"]
    saved = fields.pop("evidence", None)
    if kernel is None:
        if saved:
            raise ValueError(f"the kernel of {name} holds a function; pass it as load(kernel=...)")
        return fields
    if centres.ndim > 2:
        raise ValueError(f"{name} is a stack of models that holds its kernels; pass no kernel")
    if not saved:
        saved = {"points": (points := _probes(centres))}
        saved |= _evidence(fields["kernel"], points, centres)
    with checks.precision(centres.dtype):
        kernel = stage(as_kernel(kernel), centres.shape[1], centres.dtype)
    found = _evidence(kernel, saved["points"], centres)
    # Another release of JAX may trace the same function differently. Its values then decide alone.
    for part in ["values", "numbers"] if found["code"] == saved["code"] else ["values"]:
        if not all(map(_agree, found[part], saved[part], strict=True)):
            raise ValueError(
                f"kernel is not the one that {name} was fitted with: its {part} differ. "
                "Pass the same function, with the parameters that it had in the fit"
            )
    return fields | {"kernel": kernel}


def _probes(centres: np.ndarray) -> np.ndarray:
    """Some centres, and points at every scale of distance from them."""
    rng = np.random.default_rng(0)
    near = centres[np.linspace(0, len(centres) - 1, 64, dtype=int)]
    spread = np.where(np.ptp(centres, axis=0) > 0, np.ptp(centres, axis=0), 1)
    steps = spread * np.geomspace(1, 1e-9, 64)[:, None] * rng.standard_normal(near.shape)
    return np.vstack([near, near + steps]).astype(centres.dtype)


def _evidence(kernel: Kernel, points: np.ndarray, centres: np.ndarray) -> Fields:
    """Sums of the kernel's values over every centre, and its code and numbers."""
    weights = np.cos(np.arange(len(centres))[:, None] ** 2 * np.array([0.0, 1.0, 2.0, 3.0]))
    with checks.precision(centres.dtype):
        values = np.asarray(Tiled(kernel, points, centres).times(weights.astype(centres.dtype)))
    return {
        # Far from the centres, a kernel may be much larger than among them.
        "values": tuple(np.split(values, 2)),
        "code": " ".join(
            node.body.digest() if isinstance(node, Function) else type(node).__name__  # type: ignore[attr-defined]
            for node in _modules(kernel)
        )
        + str([np.shape(leaf) for leaf in jax.tree.leaves(kernel)]),
        "numbers": tuple(map(as_numpy, jax.tree.leaves(kernel))),
    }


def _agree(found: np.ndarray, saved: np.ndarray) -> bool:
    if saved.dtype.kind != "f":
        return np.array_equal(found, saved)
    size = np.abs(saved[np.isfinite(saved)]).max(initial=0)
    tolerance = tolerances.OTHER_DEVICE(saved.dtype) * size
    return np.allclose(found, saved, 0, tolerance, equal_nan=True)


def _modules(module: eqx.Module) -> Iterator[eqx.Module]:
    yield module
    if not isinstance(module, Function):
        for child in jax.tree.leaves(vars(module), lambda node: isinstance(node, eqx.Module)):
            if isinstance(child, eqx.Module):
                yield from _modules(child)


def _is_built_in(kernel: Kernel) -> bool:
    return {type(module) for module in _modules(kernel)} <= set(_classes().values())


def _classes() -> dict[str, type]:
    """The only classes that a file may name."""
    found: list[Any] = [Kernel, Shortcut, Series, Expansion, Chebyshev, Grid, Splines]
    for parent in found:
        found += [cls for cls in parent.__subclasses__() if cls.__module__.startswith("jaxcoef.")]
    return {cls.__name__: cls for cls in found}


def _encode(node: Any, path: str, arrays: dict[str, np.ndarray]) -> Any:
    """The node as JSON. Its arrays go to `arrays`, each under its path."""
    if isinstance(node, eqx.Module):
        fields = {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        return {"class": type(node).__name__} | _encode(fields, path, arrays)
    if isinstance(node, dict):
        return {name: _encode(item, f"{path}{name}/", arrays) for name, item in node.items()}
    if isinstance(node, tuple):
        return [_encode(item, f"{path}{i}/", arrays) for i, item in enumerate(node)]
    if eqx.is_array(node):
        arrays[path[:-1]] = np.asarray(node)
        return {"array": path[:-1]}
    return node


def _decode(node: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    if isinstance(node, list):
        return tuple(_decode(item, arrays) for item in node)
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return arrays[node["array"]]
    fields = {name: _decode(item, arrays) for name, item in node.items()}
    if "class" not in fields:
        return fields
    # Constructors take what users give, which is not always what the fields hold.
    module: Any = object.__new__(_classes()[fields.pop("class")])
    vars(module).update({field.name: fields[field.name] for field in dataclasses.fields(module)})
    return module
