"""Three ways to compute a fit, the choice among them, and the parts of a solver of your own."""

from ._solvers.base import Solver
from ._solvers.dense import Dense
from ._solvers.fits import OverCentres
from ._solvers.krylov import Krylov
from ._solvers.low_rank import LowRank
from ._studies.choose import choose

__all__ = ["Dense", "Krylov", "LowRank", "OverCentres", "Solver", "choose"]
