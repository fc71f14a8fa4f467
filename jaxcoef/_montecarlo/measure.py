"""Further quantities that a sweep can record on each of its samples."""

import abc

import equinox as eqx
import numpy as np
from jaxtyping import Array

from .experiment import Experiment, Grid, Sizes


class Measure(eqx.Module):
    def prepared(self, experiment: Experiment, sizes: np.ndarray, lams: np.ndarray) -> "Measure":
        """The same, holding the work that replicates share. It runs on the host, and may raise."""
        return self

    @abc.abstractmethod
    def __call__(
        self, experiment: Experiment, key: Array, sizes: Sizes, lams: Grid, capacity: int
    ) -> dict[str, Grid]:
        """Named values for the sample of this key."""
