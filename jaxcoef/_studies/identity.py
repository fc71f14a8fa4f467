"""What makes two studies the same study, in a form that can be stored and compared by name."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._core.function import Function
from .._core.program import Program, as_numpy

Identity = dict[str, str]


# What marks a study whose errors come from today's quadrature, and whose identity names all else.
EDITION = {"edition": "2"}
_CODE = "the code of"


def identity(**parts: Any) -> Identity:
    """A short text for every parameter of staged objects, keyed by its path."""
    return dict(entry for name, part in parts.items() for entry in _entries(name, part))


def _entries(path: str, node: Any) -> Iterator[tuple[str, str]]:
    if isinstance(node, Function):
        assert isinstance(node.body, Program)
        yield f"{_CODE} {path}", node.body.digest()
        # The exponents count as code.
        yield f"the numbers in {path}", _digest(*jax.tree.leaves(node.numbers[:2]))
    elif isinstance(node, eqx.Module):
        yield path, type(node).__name__
        for field in dataclasses.fields(node):
            yield from _entries(f"{path}.{field.name}", getattr(node, field.name))
    elif isinstance(node, list | tuple) and any(
        isinstance(item, eqx.Module | dict) for item in node
    ):
        for number, item in enumerate(node):
            yield from _entries(f"{path}[{number}]", item)
    elif isinstance(node, dict):
        for name, item in node.items():
            yield from _entries(f"{path}[{name!r}]", item)
    elif isinstance(node, np.ndarray | jax.Array):
        yield path, str(np.asarray(node).tolist()) if node.size <= 16 else _digest(node)
    else:
        yield path, str(node)


def _digest(*arrays: Any) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(str(array.shape).encode() + as_numpy(array).tobytes())
    return digest.hexdigest()[:16]


def differences(stored: Identity, wanted: Identity) -> list[str]:
    return [
        f"{name} was {stored.get(name, 'None')} and is now {wanted.get(name, 'None')}"
        for name in {**wanted, **stored}
        if stored.get(name, "None") != wanted.get(name, "None")
    ]


def is_of_another_jax(info: dict[str, Any]) -> bool:
    """Each release may trace the same function to other operations."""
    return info["versions"]["jax"] != jax.__version__


def without_code(entries: Identity) -> Identity:
    return {name: text for name, text in entries.items() if not name.startswith(_CODE)}


def is_of_release_0_2(entries: Identity) -> bool:
    return not EDITION.items() <= entries.items()


def as_of_release_0_2(entries: Identity) -> Identity:
    """What that release recorded too. Its prepared solvers had other fields."""
    later = *EDITION, "random", "solver."
    return {name: text for name, text in entries.items() if not name.startswith(later)}
