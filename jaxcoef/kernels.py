"""Built-in kernels. They combine with each other, with numbers and with functions by `+ - *`."""

from ._kernels.algebra import Constant, Custom, Kernel
from ._kernels.finite_rank import FiniteRank, Polynomial, Spectral
from ._kernels.general import Precomputed, Shifted, Tanh, VariableWidth
from ._kernels.radial import (
    Epanechnikov,
    Gaussian,
    Holder,
    Laplace,
    Matern,
    Multiquadric,
    Periodic,
    TruncatedL1,
)

__all__ = [
    "Constant",
    "Custom",
    "Epanechnikov",
    "FiniteRank",
    "Gaussian",
    "Holder",
    "Kernel",
    "Laplace",
    "Matern",
    "Multiquadric",
    "Periodic",
    "Polynomial",
    "Precomputed",
    "Shifted",
    "Spectral",
    "Tanh",
    "TruncatedL1",
    "VariableWidth",
]
