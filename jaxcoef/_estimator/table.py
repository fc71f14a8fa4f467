"""The rows of one target, with their repeats merged."""

from typing import NamedTuple

import numpy as np

from .scaling import Scaling

# Rows are copies if they agree to about this fraction of each column's deviation.
_ALIKE = 1e-3
# In a discrete table, rows also agree by chance. Only this many are then taken for copies.
_COPIES = 3


def is_discrete(x: np.ndarray) -> bool:
    return all((column % 1 == 0).all() or len(np.unique(column)) <= 32 for column in x.T)


class Table(NamedTuple):
    """A weight counts repeats, of the row and of its centre. The points' weights have mean 1."""

    points: np.ndarray
    # For each distinct row: the index of its point, its value and its weight.
    point: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    # How many given rows it stands for in a discrete table, and otherwise 0.
    counts: np.ndarray
    # For each row that was given, the distinct one that stands for it.
    row: np.ndarray

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray, weights: np.ndarray, counts: np.ndarray) -> Table:
        """Sorted, so that the order of the given rows never matters."""
        order = np.lexsort((y, *x.T[::-1]))
        x, y = x[order], y[order]
        is_new_point = np.append(True, (x[1:] != x[:-1]).any(1))
        is_new = is_new_point | np.append(True, y[1:] != y[:-1])
        row = (np.cumsum(is_new) - 1)[np.argsort(order)]
        weights = np.bincount(row, weights / weights.max())
        weights *= is_new_point.sum() / weights.sum()
        point = (np.cumsum(is_new_point) - 1)[is_new]
        return cls(x[is_new_point], point, y[is_new], weights, np.bincount(row, counts), row)

    @property
    def withheld(self) -> np.ndarray:
        """The part of each row's weight that leave-one-out takes away."""
        return self.weights * np.minimum(_COPIES / np.maximum(self.counts, 1), 1)

    @property
    def votes(self) -> np.ndarray:
        """The weights in a score, where no one row may decide."""
        return self.weights * np.minimum(10 * np.median(self.withheld) / self.withheld, 1)

    @property
    def observations(self) -> float:
        return np.where(self.counts > _COPIES, self.counts, 1).sum()

    @property
    def x(self) -> np.ndarray:
        return self.points[self.point]

    @property
    def point_weights(self) -> np.ndarray:
        return np.bincount(self.point, self.weights)

    def point_means(self, y: np.ndarray) -> np.ndarray:
        return np.bincount(self.point, self.weights * y) / self.point_weights

    def thinned(self, size: int) -> Table:
        """With this many of its points at most."""
        if len(self.points) <= size:
            return self
        kept = np.random.default_rng(0).permutation(len(self.points))[self.point] < size
        return Table.of(self.x[kept], self.y[kept], self.weights[kept], self.counts[kept])

    def without_copies(self, features: np.ndarray) -> Table:
        """With near copies merged too, since each would give away the other when it is left out."""
        rows = np.column_stack([features[self.point], self.y])
        cells, kept = Scaling.of(rows, self.weights)(rows) / _ALIKE, np.arange(len(rows))
        rng = np.random.default_rng(0)
        # A pair that one grid happens to part, another joins.
        for shifts in rng.random((4, rows.shape[1])):
            keys = np.floor(cells[kept] + shifts).astype(int) @ rng.integers(
                2**62, size=len(shifts)
            )
            _, first, cell = np.unique(keys, return_index=True, return_inverse=True)
            kept = kept[first[cell]]
        merged = Table.of(self.x[kept], self.y[kept], self.weights, self.counts)
        return merged._replace(row=merged.row[self.row])
