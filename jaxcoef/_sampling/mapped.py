"""An array in a file, which compiled code reads a block at a time."""

import dataclasses
import mmap
from typing import Any

import jax
import numpy as np
from jax import Array

from .._core.checks import cast
from .._core.workarounds import on_host


def is_mapped(value: Any) -> bool:
    """Whether it is a `numpy.memmap`, or a view of one."""
    while isinstance(value, np.ndarray):
        value = value.base
    return isinstance(value, mmap.mmap)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Mapped:
    array: np.ndarray = dataclasses.field(compare=False)
    # As compiled code sees it.
    shape: tuple[int, ...]
    dtype: np.dtype
    # Calls on the same memory share a program, which keeps that memory mapped.
    place: tuple

    @classmethod
    def of(cls, array: np.ndarray, row_shape: tuple[int, ...], dtype: np.dtype) -> Mapped:
        place = array.ctypes.data, array.strides, array.dtype
        return cls(array, (len(array), *row_shape), dtype, place)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> np.ndarray:
        return cast(self.array[rows], self.dtype).reshape(-1, *self.shape[1:])

    def take(self, indices: Array) -> Array:
        rows, shape = indices.clip(0, len(self) - 1), (len(indices), *self.shape[1:])
        return on_host(self.__getitem__, rows, shape, self.dtype)
