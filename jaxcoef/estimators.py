"""What `estimator=` takes, beside a function of your own."""

from ._fitting.centres import Nystrom
from ._fitting.estimators import Estimator, GradientFlow, Iterated, KernelRidge, Tikhonov
from ._fitting.huber import Huber
from ._fitting.lasso import Lasso
from ._fitting.selected import Selected
from ._fitting.wrappers import Averaged, Weighted

__all__ = [
    "Averaged",
    "Estimator",
    "GradientFlow",
    "Huber",
    "Iterated",
    "KernelRidge",
    "Lasso",
    "Nystrom",
    "Selected",
    "Tikhonov",
    "Weighted",
]
