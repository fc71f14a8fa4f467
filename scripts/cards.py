"""A stand-in for a GPU, so that a CPU takes its code paths."""

import dataclasses

from jaxcoef._core import hardware


@dataclasses.dataclass(frozen=True)
class Card:
    compute_capability: str = "9.0"
    statistics: tuple | None = (("bytes_limit", 2**33),)
    platform = "gpu"

    def memory_stats(self):
        return self.statistics and dict(self.statistics)


def as_on_a_gpu():
    return hardware.planned_for(hardware.describe(Card())._replace(lanes=4))
