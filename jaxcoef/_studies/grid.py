"""The sizes and regularization parameters of a sweep."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from .._core import checks
from .._sampling.problem import sample_size

Lams = Any | Callable[[int], Any] | Mapping[str, Any]


class Grid(NamedTuple):
    sizes: np.ndarray
    # One row for each size.
    lams: np.ndarray
    # The name of each column's schedule, or "".
    names: tuple[str, ...]


def make_grid(sizes: Any, lams: Lams) -> Grid:
    sizes = checks.real_array("sizes", sizes).ravel().tolist()
    sizes = [sample_size("sizes", size) for size in sizes]
    if not sizes or len(set(sizes)) < len(sizes):
        raise ValueError(f"sizes must be non-empty and distinct, got {sizes}")
    schedules = lams if isinstance(lams, Mapping) else {"": lams}
    if not schedules:
        raise ValueError("lams is empty; it needs at least one schedule")
    blocks = {str(name): _columns(name, schedule, sizes) for name, schedule in schedules.items()}
    names = tuple(name for name, block in blocks.items() for _ in block.T)
    return Grid(np.array(sizes), np.hstack(list(blocks.values())), names)


def _columns(name: str, schedule: Any, sizes: list[int]) -> np.ndarray:
    label = f"lams[{name!r}]" if name else "lams"
    rows = [
        np.asarray(checks.regularization(label, schedule(size) if callable(schedule) else schedule))
        for size in sizes
    ]
    if any(row.squeeze().ndim > 1 or row.size != rows[0].size for row in rows):
        raise ValueError(
            f"{label} must be a number or a list, as long at every size, "
            f"got shapes {sorted({row.shape for row in rows})}"
        )
    return np.array([row.ravel() for row in rows], float)
