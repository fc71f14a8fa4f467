"""A sample, given or drawn, and the one way to read it: whole, or as sums over its blocks."""

import abc
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from .._core import checks, progress
from .._core.filters import TIKHONOV, Filter
from .._core.numerics import fixed_key
from .._core.status import Status, first_failure, flag
from .._kernels.algebra import Kernel
from .._kernels.operator import Tiled
from .data import Centres, Data, spread_places
from .dependence import independent
from .laws import CubeImage, support
from .mapped import Mapped
from .problem import Problem, draw
from .rows import inside_unit

STATIC = {"static": True}

Indices = Int[Array, " n"] | None


class Source(abc.ABC):
    """Where the rows of a sample come from."""

    if TYPE_CHECKING:
        # The most rows that are ever read, and their points' dimension and dtype.
        @property
        def capacity(self) -> int: ...

        @property
        def dim(self) -> int: ...

        @property
        def dtype(self) -> np.dtype: ...

    @abc.abstractmethod
    def rows(self, indices: Indices, size: Array | int, span: int | None = None) -> Data:
        """The rows at these indices, or else all of them. The first `size` of those count.

        With a `span`, the indices are known to lie within so many rows from the first of them.
        """

    @abc.abstractmethod
    def box(self) -> checks.Box | None:
        """A box that holds every point, if the host can tell."""

    @abc.abstractmethod
    def pilot(self, count: int, size: int | None = None) -> Data:
        """Rows that show where the points lie, and are the same for every replicate.

        They stand for a sample of this size, or else for one of any size.
        """

    @property
    @abc.abstractmethod
    def is_traced(self) -> bool:
        """Whether the host cannot see the points."""

    @property
    def has_weights(self) -> bool:
        return False

    def likely_box(self) -> checks.Box | None:
        """Where no box is known, one that a point will seldom leave."""
        return None

    def require_like(self, point: Array) -> None:
        if (len(point), point.dtype) != (self.dim, self.dtype):
            raise ValueError(
                f"solver was prepared for {point.dtype} points of dimension {len(point)}, "
                f"got {self.dtype} points of dimension {self.dim}"
            )

    def total(
        self,
        term: Callable[[Data], Any],
        height: int,
        start: Any,
        stop: Any,
        reversible: bool,
        shown: bool = False,
    ) -> Any:
        """The sum of `term(block)` over the rows from `start` to `stop`, in blocks of `height`.

        A `reversible` loop has the fixed length that reverse mode needs, that of `capacity`.
        """
        height = min(height, self.capacity)

        def block(number: Array) -> Any:
            first = start + number * height
            indices = jnp.minimum(first + jnp.arange(height), stop - 1)
            return term(self.rows(indices, stop - first, height))

        shapes = jax.eval_shape(block, jnp.zeros((), int))
        if not jax.tree.leaves(shapes):
            return shapes

        # The sum is compensated, so that float32 survives a billion draws.
        def add(number: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
            total, lost = state
            if shown:
                progress.report(lambda: number * height / (stop - start))
            addend = jax.tree.map(jnp.add, jax.checkpoint(block, prevent_cse=False)(number), lost)
            new = jax.tree.map(jnp.add, total, addend)
            return new, jax.tree.map(lambda a, n, t: a - (n - t), addend, new, total)

        zero = jax.tree.map(jnp.zeros_like, shapes)
        length = self.capacity if reversible else stop - start
        return lax.fori_loop(0, -(-length // height), add, (zero, zero))[0]

    def at_sizes(
        self,
        sizes: Int[Array, " sizes"],
        term: Callable[[Data], Any],
        use: Callable[[Any, Array], Any],
        height: int,
        reversible: bool,
    ) -> Any:
        """`use(totals, i)` for the totals of `term` up to each rising `sizes[i]`, in one pass."""
        starts = jnp.append(0, sizes[:-1])
        shapes = jax.eval_shape(lambda: term(self.rows(jnp.arange(1), 1)))

        def extend(totals: Any, i: Array) -> tuple[Any, Any]:
            more = self.total(term, height, starts[i], sizes[i], reversible)
            totals = jax.tree.map(jnp.add, totals, more)
            return totals, use(totals, i)

        empty = jax.tree.map(jnp.zeros_like, shapes)
        return lax.scan(extend, empty, jnp.arange(len(sizes)))[1]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Given(Source):
    """Arrays in memory or `Mapped`, of which the first `size` rows count."""

    x: Any
    y: Any
    weights: Any
    size: Any
    repeats: bool = dataclasses.field(default=False, metadata=STATIC)

    @property
    def capacity(self) -> int:
        return len(self.x)

    @property
    def dim(self) -> int:
        return self.x.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.x.dtype

    def rows(self, indices: Indices, size: Array | int, span: int | None = None) -> Data:
        x, y, weights = (_take(array, indices) for array in (self.x, self.y, self.weights))
        return Data(x, y.reshape(len(x), -1), weights, size, self.repeats)

    def overview(self, kernel: Kernel) -> tuple[Data, Array]:
        """The rows, or only some of those in a file; and the status of them all."""
        if not any(isinstance(array, Mapped) for array in (self.x, self.y, self.weights)):
            return (data := self.rows(None, self.size)), data.status(kernel)
        places = spread_places(4096, self.capacity, self.size, self.dtype)
        data = self.rows(places, len(places))
        invalid = self.total(
            lambda block: 1 - block.is_valid.astype(int), 2**16, 0, self.size, False
        )
        return data, first_failure(flag(invalid > 0, Status.NOT_FINITE), data.status(kernel))

    def box(self) -> checks.Box | None:
        if self.is_traced:
            return None
        x = np.asarray(self.x)[: self.size]
        return x.min(0), x.max(0)

    def pilot(self, count: int, size: int | None = None) -> Data:
        return _spread(self.x, self.size, count)

    @property
    def is_traced(self) -> bool:
        return checks.is_traced(self.x, self.size)

    @property
    def has_weights(self) -> bool:
        return self.weights is not None


def _take(array: Any, indices: Array | None) -> Any:
    if isinstance(array, Mapped):
        return array.take(jnp.arange(len(array)) if indices is None else indices)
    return array if indices is None or array is None else jnp.take(array, indices, 0, mode="clip")


@partial(jax.jit, static_argnums=2)
def _spread(x: Array, size: Array, count: int) -> Data:
    return Data(x, x[:, :0], None, size).spread(count)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Drawn(Source):
    """The sample of a problem under one key. Its rows are drawn as they are read."""

    key: Any
    problem: Problem
    capacity: int = dataclasses.field(metadata=STATIC)
    dtype: np.dtype = dataclasses.field(metadata=STATIC)

    @property
    def dim(self) -> int:
        return self.problem.dim

    def rows(self, indices: Indices, size: Array | int, span: int | None = None) -> Data:
        if indices is None:
            indices, span = jnp.arange(self.capacity), self.capacity
        x, y = draw(self.key, self.problem, indices, self.dtype, span)
        return Data(x, y[:, None], None, size)

    def box(self) -> checks.Box | None:
        marginal = self.problem.marginal
        return None if checks.is_traced(marginal) else support(marginal)

    def likely_box(self) -> checks.Box | None:
        """The range of a pilot, carried on as its tails fall off, and the law's furthest points."""
        if self.is_traced:
            return None
        with jax.core.eval_context():
            law = self.problem.marginal.settled()
            x = np.asarray(self.pilot(2**16).x)
            low, inner_low, inner_high, high = np.quantile(x, [0, 1e-3, 1 - 1e-3, 1], axis=0)
            ends = [3 * low - 2 * inner_low, 3 * high - 2 * inner_high]
            if isinstance(law, CubeImage):
                # The nodes that measure an error reach that far.
                unit = np.indices((3,) * self.dim, self.dtype).reshape(self.dim, -1).T / 2
                ends += list(np.asarray(jax.vmap(law.transform)(inside_unit(unit))))
        finite = np.where(np.isfinite(ends), ends, np.nan).astype(self.dtype)
        low, high = np.fmin.reduce(finite), np.fmax.reduce(finite)
        box = low - (high - low) / 100, high + (high - low) / 100
        return box if np.isfinite(box).all() else None

    def pilot(self, count: int, size: int | None = None) -> Data:
        # For any size: early rows, where a drift is strong, and late ones.
        steps = np.linspace(1, size, count) if size else np.geomspace(1, 2**20, count)
        indices = np.arange(count) + steps.astype(int) - 1
        source = Drawn(fixed_key(), independent(self.problem), 0, self.dtype)
        return source.rows(jnp.asarray(indices), count)

    @property
    def is_traced(self) -> bool:
        return checks.is_traced(self.problem)

    def held(self) -> Given:
        """The same rows, drawn once."""
        x, y = draw(self.key, self.problem, jnp.arange(self.capacity), self.dtype, self.capacity)
        return Given(x, y, None, self.capacity)


class Sample(NamedTuple):
    """The first `size` rows of a source, and the kernel to fit them with."""

    kernel: Kernel
    source: Source
    size: Int[Array, ""]
    # The totals of a streaming solver's sums over those rows.
    sums: Any = None
    # Whether the caller will read the coefficients, and not only the fitted functions.
    wants_coef: bool = False
    # Without these, the rows are the centres.
    centres: Centres | None = None
    filter: Filter = TIKHONOV
    # Whether loops over its rows must have the fixed length that reverse mode needs.
    reversible: bool = True
    # The extras of an earlier fit of these rows, whose choices this one must repeat.
    known: Any = None

    def whole(self) -> Data:
        """All the rows at once. There may be more than `size`, so that sizes share a program."""
        return self.source.rows(None, self.size)

    def total(self, term: Callable[[Data], Any], height: int) -> Any:
        return self.source.total(term, height, 0, self.size, self.reversible)

    def of_rows(self, source: Source, size: Any) -> Sample:
        """Another sample, to be fitted in the same way. It has no sums yet."""
        return self._replace(source=source, size=jnp.asarray(size), sums=None)

    def gram(self, data: Data) -> Tiled:
        """The kernel between these rows and the centres."""
        return Tiled(self.kernel, data.x, self.centres.points if self.centres else data.x)
