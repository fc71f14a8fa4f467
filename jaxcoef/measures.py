"""What `sweep(extras=...)` can record of each fit, beside its L2 error. `theory` has more."""

from ._montecarlo.measure import Measure, Squared
from ._montecarlo.supremum import Sup

__all__ = ["Measure", "Squared", "Sup"]
