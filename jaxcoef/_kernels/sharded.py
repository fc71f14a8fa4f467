"""The kernel's matrix with its rows spread over the devices of a mesh."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float

from .operator import AtCentres, AtPoints, Operator, Tiled, Vector

_WHOLE = PartitionSpec()


class Sharded(Operator):
    """Each device holds or recomputes its own rows. Only vectors pass between them."""

    # `Tiled` or `Stored`, with rows added so that all devices have equally many.
    padded: Any
    rows: int = eqx.field(static=True)
    mesh: Any = eqx.field(static=True)

    @classmethod
    def of(cls, gram: Tiled, mesh: Any) -> Sharded:
        x = jnp.pad(gram.x, [(0, -len(gram.x) % mesh.size), (0, 0)], "edge")
        return cls(dataclasses.replace(gram, x=x), len(gram.x), mesh)

    @property
    def is_recomputed(self) -> bool:
        return self.padded.is_recomputed

    def stored(self) -> Sharded:
        matrix = self._on_each(lambda part, _: (part.stored(), ()), ())[0]
        return dataclasses.replace(self, padded=matrix)

    def times(self, v: AtCentres) -> AtPoints:
        return self._on_each(lambda part, v: (part.times(v), ()), v)[0][: self.rows]

    def transposed_times(self, p: AtPoints) -> AtCentres:
        return self._on_each(lambda part, _, p: ((), part.transposed_times(p)), (), p)[1]

    def squares(self, rows: Vector, columns: Vector) -> Float[Array, ""]:
        return self._on_each(lambda part, c, r: ((), part.squares(r, c)), columns, rows)[1]

    def there_and_back(
        self, v: AtCentres, rows: Vector, offset: AtPoints
    ) -> tuple[AtPoints, AtCentres]:
        p, back = self._on_each(type(self.padded).there_and_back, v, rows, offset)
        return p[: self.rows], back

    def _on_each(self, function: Callable[..., tuple], shared: Any, *by_row: Array) -> tuple:
        """`function(part, shared, *by_row)` gives values by row, and values to add up."""
        axes, extra = self.mesh.axis_names, -self.rows % self.mesh.size
        split = PartitionSpec(axes)
        layout: Any = Tiled(_WHOLE, split, _WHOLE) if self.is_recomputed else split  # type: ignore[arg-type]

        def on_one(*arguments: Any) -> tuple:
            own, term = function(*arguments)
            return own, lax.psum(term, axes)

        return jax.shard_map(
            on_one,
            mesh=self.mesh,
            in_specs=(layout, _WHOLE, *[split] * len(by_row)),
            out_specs=(split, _WHOLE),
            check_vma=False,
        )(
            self.padded,
            shared,
            *(jnp.pad(a, [(0, extra)] + [(0, 0)] * (a.ndim - 1)) for a in by_row),
        )
