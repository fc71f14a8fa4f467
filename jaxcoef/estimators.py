"""What `estimator=` takes, beside a function of your own. Each works with every solver."""

from ._fitting.centres import Nystrom
from ._fitting.estimators import Estimator, KernelRidge, Tikhonov

__all__ = ["Estimator", "KernelRidge", "Nystrom", "Tikhonov"]
