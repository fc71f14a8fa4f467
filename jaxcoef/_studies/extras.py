"""What a sweep records beside the errors, from the `extras` that its user gave."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._fitting.estimators import Estimator
from .._montecarlo.measure import Measure, UsersMeasure, by_distinct_names
from .._sampling.problem import Problem
from .._solvers.base import Job


class Extras(NamedTuple):
    # Measures, and estimators whose L2 error is recorded.
    named: dict[str, Measure | Estimator]
    is_list: bool
    slopes: bool

    @classmethod
    def of(cls, extras: Any, slopes: bool) -> Extras:
        if isinstance(extras, Mapping):
            pairs = [(str(name), _checked(extra)) for name, extra in extras.items()]
        elif isinstance(extras, Sequence):
            pairs = [(extra.name, extra) for extra in map(_checked, extras)]
        else:
            raise TypeError(f"extras must be a dict or a list of measures, got {extras!r}")
        if any(name == "<lambda>" for name, _ in pairs):
            raise ValueError(
                "a lambda among the extras needs a name; pass extras={'name': measure}"
            )
        return cls(by_distinct_names(pairs), isinstance(extras, Sequence) or not extras, slopes)

    @property
    def measures(self) -> dict[str, Measure]:
        return {name: e for name, e in self.named.items() if isinstance(e, Measure)}

    @property
    def estimators(self) -> dict[str, Estimator]:
        return {name: e for name, e in self.named.items() if isinstance(e, Estimator)}

    def require_room_in(self, estimators: Iterable[Estimator]) -> None:
        if any(e.selects for e in estimators) and not all(
            e.selects for e in self.estimators.values()
        ):
            raise ValueError(
                "Selected gives one column, which cannot hold an extra estimator's errors; "
                "compare the two in a dict, as estimator={...}"
            )

    def staged(self, problem: Problem, job: Job) -> list | dict:
        """In the form that they were given in, for the identity of a study."""
        ready = {
            name: e.staged(problem, job.dtype, job.lams)
            if isinstance(e, Measure)
            else e.staged(job)
            for name, e in self.named.items()
        }
        return list(ready.values()) if self.is_list else ready


def _checked(extra: Any) -> Measure | Estimator:
    if isinstance(extra, Measure | Estimator):
        return extra
    if isinstance(extra, type) or not callable(extra):
        raise TypeError(
            "each of the extras must be an instance of a measure, such as measures.Sup(), or a "
            f"function (predict, problem) -> values, got {extra!r}"
        )
    return UsersMeasure(extra)
