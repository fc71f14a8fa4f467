"""Gathering replicates, a second or two at a time, until a study is done."""

import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from .._core.placement import in_threads
from . import hosts
from .checkpoint import Store
from .devices import workers
from .runner import Batch, Runner
from .storage import Ledger, Records

_ROUND_SECONDS = 1.5
# The most errors in one round, which bounds the memory beside the result.
_ROUND_CELLS = 2**19
# Fewer replicates can look precise by luck.
_FEWEST_FOR_RTOL = 32


class Goal(NamedTuple):
    replicates: int
    rtol: float | None
    # By `time.monotonic`.
    deadline: float


def collect(
    runners: list[Runner],
    describe: Callable[[list[Batch]], Records],
    store: Store,
    goal: Goal,
    progress: bool | None,
) -> Records:
    precision = _Precision(goal.rtol)
    done = min([len(record.errors) for record in store.found.values()], default=0)
    if done:
        precision.add([record.errors for record in store.found.values()])
    if done >= goal.replicates or precision.is_met:
        store.finish(store.found)
        return {name: record.first(goal.replicates) for name, record in store.found.items()}
    ledgers = {name: Ledger(store.found.pop(name), goal.replicates) for name in list(store.found)}

    with hosts.together():
        width = offer = max(in_threads(Runner.start, runners, workers(1)))
    hidden = jax.process_index() > 0 or (None if progress is None else not progress)
    with tqdm(total=goal.replicates, initial=done, unit="replicate", disable=hidden) as bar:
        while (
            done < goal.replicates and not precision.is_met and all(offers := hosts.gather(offer))
        ):
            numbers, started = _my_share(offers, done, goal.replicates), time.monotonic()
            with hosts.together():
                mine = [batch for runner in runners for batch in runner(numbers)]
                seconds_each = (time.monotonic() - started) / max(len(numbers), 1)
            batches = jax.tree.map(lambda *leaves: np.concatenate(leaves), *hosts.gather(mine))
            kept = precision.add_until_met([batch.outcome.error for batch in batches])
            records = describe(jax.tree.map(lambda leaf, kept=kept: leaf[:kept], batches))
            store.append(done, records)
            for name, record in records.items():
                if name in ledgers:
                    ledgers[name].append(record)
                else:
                    ledgers[name] = Ledger(record, goal.replicates)
            done += kept
            bar.update(kept)
            cells = sum(batch.outcome.error[0].size for batch in batches)
            most = _ROUND_CELLS // cells // jax.process_count()
            offer = _next_offer(seconds_each, goal.deadline, width, most)
    records = {name: ledger.record for name, ledger in ledgers.items()}
    store.finish(records)
    return records


def _my_share(offers: list[int], done: int, replicates: int) -> np.ndarray:
    """Hosts take consecutive replicates, as many as each offers or in that proportion."""
    edges = np.cumsum([0, *offers])
    edges = done + edges * min(edges[-1], replicates - done) // edges[-1]
    return np.arange(edges[jax.process_index()], edges[jax.process_index() + 1])


def _next_offer(seconds_each: float, deadline: float, width: int, most: int) -> int:
    """Whole rows of `width` replicates that fill a round on this host, or 0 once time is up."""
    left = deadline - time.monotonic()
    wanted = min(min(_ROUND_SECONDS, left) / seconds_each, most)
    return max(int(wanted) // width, 1) * width if left > 0 else 0


class _Precision:
    """Running sums for the stopping rule. It is tried after each replicate, not each round, so
    that where a study stops does not depend on the machine."""

    def __init__(self, rtol: float | None) -> None:
        self._rtol, self._count, self._sums = rtol, 0, np.zeros((2, 1))

    @property
    def is_met(self) -> bool:
        return bool(self._rtol and self._holds(self._count, *self._sums))

    def add(self, errors: list[np.ndarray]) -> None:
        if self._rtol:
            sums = [
                (e.sum(0, dtype=float), np.einsum("rsl,rsl->sl", e, e, dtype=float)) for e in errors
            ]
            self._sums = self._sums + np.concatenate(sums, 1).reshape(2, -1)
            self._count += len(errors[0])

    def add_until_met(self, errors: list[np.ndarray]) -> int:
        """Take replicates until the rule holds, and return how many."""
        if not self._rtol:
            return len(errors[0])
        for kept in range(1, len(errors[0]) + 1):
            self.add([e[kept - 1 : kept] for e in errors])
            if self.is_met:
                break
        return kept

    def _holds(self, count: int, total: np.ndarray, squares: np.ndarray) -> bool:
        assert self._rtol
        # A failed cell is NaN for good, and so compares as not too wide.
        too_wide = count * squares - total**2 > (count - 1) * (self._rtol * total) ** 2
        return count >= _FEWEST_FOR_RTOL and not too_wide.any()
