"""What a sweep returns."""

import dataclasses
import math
import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from .._core import checks
from . import export, plots, storage
from .estimate import Estimate, Rate, fit_rate


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep(Estimate):
    """The L2 errors of every replicate, size and `lam`.

    Attributes:
        sizes: of shape `(sizes,)`.
        lams: of shape `(sizes, lams)`. For `Selected`, one column with the median of its choices.
        names: the name of each column's schedule, or "".
        solvers: the solvers that each size used.
        status: of shape `(sizes, lams)`; the `jaxcoef.Status` of a failed replicate, or 0.
        extras: further quantities by name, each an `Estimate`.
        group_means: the mean error by each group of quadrature nodes.
        refinement: the mean of what a grid of splines is estimated to change in the error.
        unresolved: the mean of what all the groups are estimated to miss alike.
        info: the key, the problem's description, the dtype, the versions and the device.
    """

    sizes: np.ndarray
    lams: np.ndarray
    names: tuple[str, ...]
    solvers: tuple[str, ...]
    status: np.ndarray
    extras: dict[str, Estimate]
    group_means: np.ndarray
    refinement: np.ndarray
    unresolved: np.ndarray
    info: dict[str, Any]

    @property
    def errors(self) -> np.ndarray:
        """Of shape `(replicates, sizes, lams)`; NaN where a replicate failed."""
        return self.values

    @property
    def ok(self) -> np.ndarray:
        """Whether each of `errors` met its tolerance."""
        return ~np.isnan(self.values)

    @property
    def quadrature_error(self) -> np.ndarray:
        """The standard error that the quadrature adds to `mean`."""
        return _quadrature_error(self.group_means, self.unresolved)

    @property
    def approximation(self) -> np.ndarray:
        """The estimated error in `mean` from a grid of splines, and otherwise 0."""
        return np.abs(self.refinement)

    @property
    def best_column(self) -> np.ndarray:
        """At each size, the column with the least `typical` error."""
        return np.nan_to_num(self.typical, nan=np.inf).argmin(1)

    @property
    def at_edge(self) -> np.ndarray:
        """At each size, whether the best of several `lam` is the least or the greatest that was
        served. A better one may lie beyond it, so it is no optimum."""
        if "swept" in self.info and len(self.names) == 1:
            swept = np.array(self.info["swept"][0])
            ends = np.c_[swept.min(1), swept.max(1)]
            return np.isclose(self.lams, ends, atol=0).any(1) & (np.ptp(swept, axis=1) > 0)
        served = np.where(np.isnan(self.typical), np.nan, self.lams)
        best = served[np.arange(len(self.sizes)), self.best_column]
        ends = np.array([np.fmin.reduce(served, 1), np.fmax.reduce(served, 1)])
        return (best == ends).any(0) & (np.ptp(self.lams, axis=1) > 0)

    @property
    def best_lam(self) -> np.ndarray:
        """At each size, the `lam` with the least `typical` error. Sizes `at_edge` are masked."""
        lams = self.lams[np.arange(len(self.sizes)), self.best_column]
        lams = np.where(np.isnan(self.mean).all(1), np.nan, lams)
        return np.ma.masked_array(lams, self.at_edge) if self.at_edge.any() else lams

    def schedule(self, name: str) -> Sweep:
        """The columns of one named schedule."""
        if name not in self.names:
            raise ValueError(f"schedule must be one of {sorted(set(self.names))}, got {name!r}")
        first = self.names.index(name)
        return self._columns(slice(first, first + self.names.count(name)))

    def _columns(self, kept: Any) -> Sweep:
        return dataclasses.replace(
            self,
            values=self.values[..., kept],
            systematic=self.systematic[:, kept],
            names=tuple(np.array(self.names, object)[kept]),
            extras={name: _columns(extra, kept) for name, extra in self.extras.items()},
            **{
                f: getattr(self, f)[:, kept]
                for f in ("lams", "status", "group_means", "refinement", "unresolved")
            },
        )

    def widened(self, like: Sweep) -> Sweep:
        """On the other's grid, where a lone column is repeated."""
        wide = self if len(self.names) > 1 else self._columns(np.zeros(len(like.names), int))
        return dataclasses.replace(wide, lams=like.lams, names=like.names)

    def about(self, of: str | None, quantile: float | None) -> Sweep:
        """The same, with an extra in place of the error or a quantile in place of the mean."""
        if of is not None:
            if of not in self.extras:
                raise ValueError(f"of must be one of the extras, {list(self.extras)}, got {of!r}")
            extra, info = self.extras[of], self.info | {"shown": of}
            fields = {f: getattr(extra, f) for f in ("values", "finite_variance", "systematic")}
            self = dataclasses.replace(self, info=info, **fields)
        if quantile is not None:
            quantile = checks.parameter("quantile", quantile, checks.OPEN_UNIT)
            if self.replicates < (needed := math.ceil(1 / min(quantile, 1 - quantile) - 1e-9)):
                raise ValueError(
                    f"quantile {quantile} needs {needed} replicates or more, got {self.replicates}"
                )
            self = dataclasses.replace(self, quantile=quantile)
        return self

    def rate(
        self,
        schedule: str | float | Callable[[int], float] | None = None,
        *,
        of: str | None = None,
        quantile: float | None = None,
        window: tuple[float | None, float | None] = (None, None),
        level: float = 0.95,
    ) -> Rate:
        """The exponent `e` of a fit `error ~ T**-e`, with a bootstrap interval.

        Where the best `lam` is picked, sizes that are `at_edge` are left out, with a warning. It
        is an error if fewer than three then remain.

        Args:
            schedule: a name from `lams`, or a `lam` or a function of `T` whose values were swept.
                By default, and within a name that has several columns, the best `lam` at each size.
            of: the name of an extra, to use in place of the error. The best `lam` is then its own.
            quantile: to use that quantile over the replicates in place of the mean, such as 0.95
                for a bound that holds with that probability.
            window: the smallest and largest size to use, inclusive; None leaves that end open.
            level: the confidence level.
        """
        self = self.about(of, quantile)
        if isinstance(schedule, str):
            self, schedule = self.schedule(schedule), None
        low, high = window
        rows = np.flatnonzero((self.sizes >= (low or 0)) & (self.sizes <= (high or np.inf)))
        if len(rows) < 2:
            raise ValueError(f"window must hold two sizes or more, got {self.sizes[rows].tolist()}")
        if schedule is None and (edge := self.at_edge[rows]).any():
            reason = (
                f"the best lam is at an end of the grid at sizes {self.sizes[rows[edge]].tolist()}"
            )
            if (~edge).sum() < 3:
                raise ValueError(
                    f"{reason}, and a rate needs three others; widen lams, or pass lams=None"
                )
            warnings.warn(f"{reason}, which the rate leaves out", RuntimeWarning, stacklevel=2)
            rows = rows[~edge]
        errors = self.values if len(rows) == len(self.sizes) else self.values[:, rows]
        if schedule is not None:
            columns = np.array([self._column(row, schedule) for row in rows.tolist()])
            errors = self.values[:, rows, columns][..., None]
        usable = (
            np.fmin.reduce(Estimate(errors, True, quantile=self.typical_quantile).typical, 1) > 0
        )
        if not usable.all():
            what, sizes = (
                "the error" if of is None else repr(of),
                self.sizes[rows][~usable].tolist(),
            )
            raise ValueError(f"{what} is NaN or 0, or negative, at sizes {sizes}")
        return fit_rate(self.sizes[rows], errors, self.typical_quantile, level)

    def _column(self, row: int, schedule: Any) -> int:
        size = int(self.sizes[row])
        lam = float(schedule(size) if callable(schedule) else schedule)
        matches = np.flatnonzero(np.isclose(self.lams[row], lam, rtol=1e-5, atol=0))
        if not matches.size:
            raise ValueError(f"schedule gives lam = {lam:.6g} at size {size}, which was not swept")
        return int(matches[0])

    def plot(
        self,
        ax: Any = None,
        kind: str = "sizes",
        *,
        of: str | None = None,
        quantile: float | None = None,
        **options: Any,
    ) -> Any:
        """Draw on `ax`, or on a new figure, and return the figure.

        Args:
            ax: a Matplotlib axes.
            kind: "sizes" for the error against `T`, with intervals; "lams" for the error against
                `lam`; "map" for both, with the ridge of best `lam`; "parts" and "parts by lam"
                for `extras`.
            of: as in `rate`, like `quantile`.
            **options: for the lines, as in Matplotlib: `label`, `color`, `linestyle` and so on. To
                "sizes", `slopes={label: exponent}` adds reference slopes.
        """
        return plots.plot(self.about(of, quantile), ax, kind, **options)

    def save(self, path: str | os.PathLike) -> None:
        """Write one `.npz` file, atomically. `jaxcoef.load` reads it."""
        storage.write(path, {None: as_record(self)})

    def to_xarray(self) -> Any:
        """An `xarray.Dataset` over `replicate`, `size`, and `lam` or, for schedules, `column`."""
        return export.to_xarray(self)

    def to_csv(self, path: str | os.PathLike) -> None:
        """Write one row for each replicate, size and `lam`."""
        export.to_csv({"": self}, path)

    def __repr__(self) -> str:
        return export.table(self)


def as_record(study: Sweep) -> storage.Record:
    extras = {name: extra.values for name, extra in study.extras.items()}
    shared = {field: getattr(study, field) for field in storage.Record._fields if field != "extras"}
    return storage.Record(**shared, extras=extras)


def _quadrature_error(group_means: np.ndarray, unresolved: np.ndarray) -> np.ndarray:
    return np.hypot(group_means.std(-1) / np.sqrt(max(group_means.shape[-1] - 1, 1)), unresolved)


def sweep_of(record: storage.Record) -> Sweep:
    quadrature = _quadrature_error(record.group_means, record.unresolved)
    systematic = np.hypot(quadrature, record.refinement)
    squares = record.info.get("squares", {})

    def extra(name: str, values: np.ndarray) -> Estimate:
        if name in squares:
            return Estimate(
                values, squares[name], systematic=2 * record.errors.mean(0) * systematic
            )
        return Estimate(values, record.finite_variance, systematic=np.zeros_like(systematic))

    fields: Any = record._asdict() | {"extras": {n: extra(n, v) for n, v in record.extras.items()}}
    if "swept" in record.info:
        # The lower median is one of the choices. A failed replicate's NaN sorts last.
        choices = np.sort(record.extras["lam"], 0)
        middle = (np.isfinite(choices).sum(0, keepdims=True) - 1) // 2
        fields["lams"] = np.take_along_axis(choices, middle, 0)[0].astype(float)
    return Sweep(values=fields.pop("errors"), systematic=systematic, **fields)


def _columns(extra: Estimate, kept: Any) -> Estimate:
    return dataclasses.replace(
        extra, values=extra.values[..., kept], systematic=extra.systematic[:, kept]
    )
