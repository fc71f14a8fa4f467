"""Several sweeps on common random numbers."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from . import export, plots, storage
from .estimate import Estimate
from .result import Sweep, as_record, sweep_of


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Comparison(Mapping[str, Sweep]):
    """A `Sweep` by name for each of several problems or estimators, on common random numbers.

    The arrays that span all of them repeat the one column of a `Selected` estimator for each `lam`.
    If all are `Selected`, they share no `lam`, and `lams` is NaN.
    """

    arms: dict[str, Sweep]

    def __getitem__(self, name: Any) -> Sweep:
        return self.arms[str(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.arms)

    def __len__(self) -> int:
        return len(self.arms)

    @property
    def sizes(self) -> np.ndarray:
        """Of shape `(sizes,)`."""
        return next(iter(self.values())).sizes

    @property
    def lams(self) -> np.ndarray:
        """Of shape `(sizes, lams)`."""
        return self._alike()[0].lams

    @property
    def errors(self) -> np.ndarray:
        """Of shape `(arms, replicates, sizes, lams)`."""
        return np.stack([arm.errors for arm in self._alike()])

    @property
    def mean(self) -> np.ndarray:
        """Of shape `(arms, sizes, lams)`."""
        return np.stack([arm.mean for arm in self._alike()])

    @property
    def stderr(self) -> np.ndarray:
        """The standard error of `mean`."""
        return np.stack([arm.stderr for arm in self._alike()])

    def _alike(self) -> list[Sweep]:
        widest = max(self.values(), key=lambda arm: len(arm.names) - ("swept" in arm.info))
        if "swept" in widest.info:
            widest = dataclasses.replace(widest, lams=np.nan * widest.lams)
        return [arm.widened(widest) for arm in self.values()]

    def difference(self, first: Any, second: Any, *, of: str | None = None) -> Estimate:
        """The first one's errors less the second's, paired by replicate; or those of an extra."""
        a, b = (self[name].about(of, None) for name in (first, second))
        return Estimate(a.errors - b.errors, a.finite_variance and b.finite_variance)

    def plot(
        self,
        ax: Any = None,
        *,
        of: str | None = None,
        quantile: float | None = None,
        **options: Any,
    ) -> Any:
        """Each one's best error against `T`, on one pair of axes. Returns the figure.

        The arguments are those of `Sweep.plot`. An option may be a dict by name, such as
        `color={"a": "red"}`.
        """
        if (
            quantile is None
            and len({arm.about(of, None).finite_variance for arm in self.values()}) > 1
        ):
            quantile = 0.5
        arms = {name: arm.about(of, quantile) for name, arm in self.items()}
        return plots.plot_arms(arms, ax, **options)

    def save(self, path: str | os.PathLike) -> None:
        """Write one `.npz` file, atomically. `jaxcoef.load` reads it."""
        storage.write(path, {name: as_record(arm) for name, arm in self.items()})

    def to_xarray(self) -> Any:
        """`Sweep.to_xarray`, with a further axis `problem`, or `estimator` if only those differ."""
        return export.stack_xarrays(dict(zip(self, self._alike(), strict=True)))

    def to_csv(self, path: str | os.PathLike) -> None:
        """Write one row for each arm, replicate, size and `lam`."""
        export.to_csv(self.arms, path)

    def __repr__(self) -> str:
        return "\n\n".join(f"{name}\n{arm!r}" for name, arm in self.items())


def from_records(records: dict[str | None, storage.Record]) -> Sweep | Comparison:
    arms = {name: sweep_of(record) for name, record in records.items()}
    return (
        arms[None] if None in arms else Comparison({str(name): arm for name, arm in arms.items()})
    )
