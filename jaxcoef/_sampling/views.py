"""Sources that read another source, and so stream wherever it does."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import checks
from .data import Data
from .source import STATIC, Indices, Source


class _View(Source):
    source: Source

    @property
    def dim(self) -> int:
        return self.source.dim

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    @property
    def is_traced(self) -> bool:
        return self.source.is_traced

    def box(self) -> checks.Box | None:
        return self.source.box()

    def pilot(self, count: int, size: int | None = None) -> Data:
        return self.source.pilot(count, size)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Changed(_View):
    """The same rows, with `change` applied to each block."""

    source: Source
    change: jax.tree_util.Partial
    adds_weights: bool = dataclasses.field(default=False, metadata=STATIC)

    @property
    def capacity(self) -> int:
        return self.source.capacity

    @property
    def has_weights(self) -> bool:
        return self.adds_weights or self.source.has_weights

    def rows(self, indices: Indices, size: Array | int, span: int | None = None) -> Data:
        return self.change(self.source.rows(indices, size, span))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Picked(_View):
    """Some of the rows. `places` gives their indices, and rises by about `stride` a row at most."""

    source: Source
    places: jax.tree_util.Partial
    stride: Any = dataclasses.field(metadata=STATIC)
    capacity: int = dataclasses.field(metadata=STATIC)

    @property
    def has_weights(self) -> bool:
        return self.source.has_weights

    def rows(self, indices: Indices, size: Array | int, span: int | None = None) -> Data:
        if indices is None:
            indices, span = jnp.arange(self.capacity), self.capacity
        return self.source.rows(self.places(indices), size, span and int((span + 2) * self.stride))
