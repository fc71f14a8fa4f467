"""A kernel's fields as scikit-learn's nested parameters."""

import dataclasses
from typing import Any

import equinox as eqx


def nested(module: Any, prefix: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for field in dataclasses.fields(module) if isinstance(module, eqx.Module) else ():
        name, value = f"{prefix}__{field.name}", getattr(module, field.name)
        found |= {name: value} | nested(value, name)
    return found


def changed(module: Any, path: str, value: Any) -> Any:
    """A copy with this field changed. Its constructor checks the value."""
    name, _, rest = path.partition("__")
    if f"__{name}" not in (known := nested(module, "")):
        names = [key.removeprefix("__") for key in known]
        others = f"which has {names}" if names else "which has none; for 'rbf', set width itself"
        raise ValueError(f"Invalid parameter {name!r} for the kernel {module!r}, {others}")
    value = changed(getattr(module, name), rest, value) if rest else value
    return dataclasses.replace(module, **{name: value})
