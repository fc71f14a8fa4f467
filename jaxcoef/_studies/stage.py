"""One compiled call of a study: some experiments on one sample, at some sizes."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from .._core import checks
from .._core.placement import in_threads
from .._montecarlo.experiment import Outcome, Shape, over_replicates, replicate
from .._montecarlo.measure import by_distinct_names
from . import devices
from .plan import Method


@dataclass(frozen=True)
class Program:
    """The static part of the call. Equal ones share their compilation."""

    capacity: int
    slopes: bool

    def __call__(self, arguments: tuple, numbers: jax.Array) -> list[Outcome]:
        experiments, key, sizes, lams = arguments
        shape = Shape(self.capacity, len(numbers), reversible=False)

        def one(key: jax.Array) -> list[Outcome]:
            if not self.slopes:
                return replicate(experiments, key, sizes, lams, shape)
            outcomes, tangents = jax.jvp(
                lambda lams: replicate(experiments, key, sizes, lams, shape),
                (lams,),
                (jnp.ones_like(lams),),
            )
            return [
                o._replace(extras=by_distinct_names([*o.extras.items(), ("slope", t.error)]))
                for o, t in zip(outcomes, tangents, strict=True)
            ]

        return over_replicates(one, key, numbers)


@dataclass
class Stage:
    # By the number of the arm. All are in one dtype.
    methods: dict[int, Method]
    # Into the grid's sizes, in increasing order of size.
    indices: list[int]
    program: Program
    arguments: tuple
    lanes: int
    workers: int

    def run(self, numbers: np.ndarray) -> list[Outcome]:
        """The outcomes of these replicates. After running out of memory, it halves the batch."""
        while True:
            try:
                parts = list(in_threads(self._call, self._shares(numbers), self.workers))
                return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)
            except jax.errors.JaxRuntimeError as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                if self.lanes == self.workers == 1:
                    raise MemoryError(f"one replicate does not fit: {error}") from error
                self.lanes, self.workers = max(self.lanes // 2, 1), max(self.workers // 2, 1)

    def _call(self, numbers: np.ndarray) -> list[Outcome]:
        with checks.precision(next(iter(self.methods.values())).dtype):
            return devices.run_replicates(
                self.program, self.arguments, numbers, self.lanes, self.workers
            )

    def _shares(self, numbers: np.ndarray) -> list[np.ndarray]:
        if not len(numbers):
            return [numbers]
        width = self.lanes * len(devices.local_devices())
        batches = -(-len(numbers) // width)
        calls = -(-batches // (devices.slots(self.lanes) * self.workers)) * self.workers
        step = -(-batches // calls) * width
        return [numbers[start : start + step] for start in range(0, len(numbers), step)]
