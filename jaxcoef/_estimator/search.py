"""Choosing a scaling, widths, centres and `lam` for one target, by leave-one-out."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import pdist

from .._core.function import stage
from .._kernels.algebra import Kernel
from .._kernels.radial import Gaussian
from .scaling import Scaling
from .smoothers import Exact, OverChosen, Smoother, values
from .table import Table
from .widths import Spread, learned

# The most points on which widths are scanned, on which they are learned, and that are factorized.
SCANNED, LEARNED_FROM, LARGEST_EXACT = 1024, 2048, 3000
FEWEST_CENTRES, MOST_CENTRES = 256, 4096
# Fits over centres are compared on this many rows.
_SCORED = 8192
# The best of many scores is too low, the more so the more freedom the fit has.
_CAUTION = 0.7
# Centres are doubled while that lowers the squared error by this fraction.
_WORTHWHILE = 0.02
# In multiples of the median distance between points.
_WIDTHS = 2.0 ** np.arange(3, -8, -1)


class Shape(NamedTuple):
    """A kernel, and what it sees of the features."""

    kernel: Any
    scaling: Scaling = Scaling()
    # For a Gaussian: one, or one for each feature.
    width: Any = 1.0

    def __call__(self, x: np.ndarray) -> np.ndarray:
        return self.scaling(x) / self.width

    def of(self, table: Table) -> Table:
        return table._replace(points=self(table.points))

    def times(self, factor: float) -> Shape:
        return self._replace(width=factor * self.width)


class Candidate(NamedTuple):
    # The mean squared error of leave-one-out: with some caution, and as a share of the variance.
    score: float
    unexplained: float
    leverage: float
    lam: float
    shape: Shape
    smoother: Smoother
    # The indices of its centres among the table's points, unless they are all of them.
    centres: Any = None
    # The widths that were learned, for each row that they were learned from.
    freedom: float = 0.0


def gaussian(dim: int) -> Kernel:
    return stage(Gaussian(1.0), dim, np.dtype(float))


def _best(*candidates: Candidate) -> Candidate:
    return min(candidates, key=lambda candidate: candidate.score)


@dataclasses.dataclass(frozen=True)
class Search:
    """Whatever is None is chosen. With no kernel, it is a Gaussian on scaled features."""

    kernel: Kernel | None
    width: Any
    lams: np.ndarray | None
    exact: bool
    say: Callable[[str], None]

    @property
    def keeps_tame(self) -> bool:
        return self.kernel is None and self.lams is None

    @property
    def finds_width(self) -> bool:
        return self.kernel is None and self.width is None

    def best(self, table: Table) -> Candidate:
        if not self.finds_width:
            shape = Shape(self.kernel)
            if self.kernel is None:
                scaling = Scaling.of(table.points, table.point_weights)
                shape = Shape(gaussian(table.points.shape[1]), scaling, self.width)
            is_small = len(table.points) <= LARGEST_EXACT
            return self._exactly(table, shape) if is_small else self._grown(table, shape)
        sample = table.thinned(SCANNED)
        best = self._with_learned(table, sample, self._scanned(table, sample))
        return (
            best
            if sample is table
            else self._grown(table, best.shape)._replace(freedom=best.freedom)
        )

    def scored(self, shape: Shape, smoother: Smoother, y: np.ndarray) -> Candidate:
        """At the best `lam`."""
        lams = smoother.relative_lams * (smoother.scale or 1) if self.lams is None else self.lams
        rows = np.sort(np.random.default_rng(0).permutation(len(y))[:_SCORED])
        path = smoother.path(y, lams, rows)
        mean = functools.partial(np.average, axis=1, weights=smoother.table.votes[rows])
        squares = (y[rows] - path.left_out) ** 2
        # A row of high leverage may be predicted well by luck. Half of the score is what such
        # leverages would give on average.
        scores = (mean(squares) + mean(squares * path.slack) * mean(1 / path.slack)) / 2
        leverage = mean(1 - path.slack)
        scores *= np.exp(_CAUTION * leverage)
        if self.keeps_tame:
            scores[_is_wild(smoother, path.coef, y)] = np.inf
        # Of fits that tie to rounding, take the smoothest.
        scores = np.nan_to_num(scores, nan=np.inf, posinf=np.inf)
        best = np.flatnonzero(scores <= scores.min() * (1 + 1e-9))[-1]
        share = mean(squares)[best] / (np.average(y**2, 0, smoother.table.weights) or 1)
        self.say(
            f"{len(smoother.table.points)} points, {len(smoother.centres)} centres, "
            f"least width {np.min(shape.width):.3g}, lam {lams[best]:.2g}: R² {1 - share:.5f}"
        )
        return Candidate(scores[best], share, leverage[best], float(lams[best]), shape, smoother)

    def _exactly(self, table: Table, shape: Shape) -> Candidate:
        return self.scored(shape, Exact(shape.kernel, shape.of(table)), table.y)

    def _scanned(self, table: Table, sample: Table) -> Candidate:
        """The best single width, on the features as they are or with their skew drawn in."""

        def scan(scaling: Scaling) -> Iterator[Candidate]:
            points = scaling(sample.points)
            distances = pdist(points) if np.ptp(points, axis=0).any() else np.ones(1)
            distances = distances[distances > 0]
            for width in np.median(distances) * _WIDTHS:
                yield self._exactly(sample, Shape(gaussian(points.shape[1]), scaling, width))
                # A narrower kernel would leave most points with no neighbour.
                if np.count_nonzero(distances < width) < len(points) / 8:
                    return

        given = table.points, table.point_weights
        best = functools.reduce(_best, scan(Scaling.of(*given)))
        if unskewed := Scaling.unskewed(*given):
            # It gains most on the few rows in the tails, and so by luck too.
            other = functools.reduce(_best, scan(unskewed))
            best = other if other.score * (1 + 16 / sample.observations) < best.score else best
        return _descended(lambda shape: self._exactly(sample, shape), best, 2**0.5, 1)

    def _with_learned(self, table: Table, sample: Table, single: Candidate) -> Candidate:
        scaling, count = single.shape.scaling, np.isfinite(single.shape.scaling.deviation).sum()
        if count < 2 or len(table.points) < 16:
            return single
        self.say(f"learning {count} widths")
        rows = Shape(None, scaling).of(table.thinned(LEARNED_FROM))
        # A wider kernel is nearly linear, and its gradient shows no curvature.
        width = min(single.shape.width, np.sqrt(count))
        start = self._exactly(sample, single.shape._replace(width=width))
        widths = learned(rows, width, start.lam / (start.smoother.scale or 1))
        start = self._exactly(sample, single.shape._replace(width=widths))
        best = _descended(lambda shape: self._exactly(sample, shape), start, 2**0.5)
        # As in Akaike's criterion, each width must earn its place.
        freedom = min(count / rows.observations, 5)
        is_better = best.score * np.exp(2 * freedom) < single.score
        return best._replace(freedom=freedom) if is_better else single

    def _grown(self, table: Table, shape: Shape) -> Candidate:
        """Over as many centres as help."""
        size = len(table.points)
        # A user's kernel need not follow distances, and an exact fit weighs all points alike.
        spread = None if self.kernel or self.exact else Spread(shape(table.points))

        def over(count: int, shape: Shape) -> Candidate:
            if 1.5 * count > size and size <= LARGEST_EXACT:
                return self._exactly(table, shape)
            order = spread.first(count) if spread else np.random.default_rng(0).permutation(size)
            seen = shape.of(table)
            smoother = OverChosen(shape.kernel, seen, seen.points[order[:count]])
            return self.scored(shape, smoother, table.y)._replace(centres=order[:count])

        count, best = FEWEST_CENTRES, over(FEWEST_CENTRES, shape)
        if self.finds_width:
            best = _descended(lambda shape: over(count, shape), best, 2**0.5)
            # A pattern may be too fine for the sample that was scanned.
            fine = spread or Spread(shape(table.points))
            fine.first(SCANNED)
            if (finest := shape.times(4 * fine.gaps[-1])).width.min() < best.shape.width.min() / 3:
                best = _best(best, found := over(SCANNED, finest))
                count = SCANNED if best is found else count
        while best.centres is not None and count < min(MOST_CENTRES, size):
            # Many centres cost much, and do not help a fit that uses few of its degrees of freedom.
            if count >= SCANNED and 3 * best.leverage * len(table.y) < count:
                break
            count, last = 2 * count, best
            more = over(count, best.shape.times(0.8 if self.finds_width else 1))
            if self.finds_width and more.score > last.score:
                more = over(count, best.shape)
            elif self.finds_width and more.score < 0.7 * last.score:
                more = _descended(lambda shape, count=count: over(count, shape), more, 2**0.5)  # type: ignore[misc]
            if (best := _best(last, more)).score >= (1 - _WORTHWHILE) * last.score:
                break
        if self.exact and size <= LARGEST_EXACT and best.centres is not None:
            return self._exactly(table, best.shape)
        return best


def _descended(
    evaluate: Callable[[Shape], Candidate], start: Candidate, step: float, most: int = 6
) -> Candidate:
    """Downhill from here, with all widths scaled alike."""
    best = start
    for factor in 1 / step, step:
        for _ in range(most):
            last, best = best, _best(best, evaluate(best.shape.times(factor)))
            if best.score >= 0.995 * last.score:
                break
        if best is not start:
            break
    return best


def reach(points: np.ndarray, unexplained: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """The box that new points are kept within. Only a fit with little noise is followed beyond
    the data, and further if they are few."""
    share = np.clip(5 / len(points), 0.05, 0.25) * max(1 - unexplained / 0.03, 0)
    margin = share * np.ptp(points, axis=0)
    return points.min(0) - margin, points.max(0) + margin


def _is_wild(smoother: Smoother, coef: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Whether, near the data, a fit leaves the range of `y` by more than that range's length."""
    points, rng = smoother.table.points, np.random.default_rng(0)
    extremes = np.append(points.argmin(0), points.argmax(0))
    starts = points[np.append(rng.integers(len(points), size=256), np.resize(extremes, 256))]
    steps = rng.standard_normal(starts.shape) * np.minimum(points.std(0), 1)
    probes = np.clip(starts + rng.random((512, 1)) * steps, *reach(points))
    found = values(smoother.kernel, probes, smoother.centres, coef)
    low, high = min(y.min(), 0), max(y.max(), 0)
    return np.asarray(((found < 2 * low - high) | (found > 2 * high - low)).any(1))
