"""Three ways to compute the one estimator, and the choice among them that drivers make."""

from ._solvers.dense import Dense
from ._solvers.krylov import Krylov
from ._solvers.low_rank import LowRank
from ._studies.plan import choose

__all__ = ["Dense", "Krylov", "LowRank", "choose"]
