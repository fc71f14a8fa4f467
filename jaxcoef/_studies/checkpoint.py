"""Progress on disk.

The checkpoint is an ordinary study file. While a sweep runs, new replicates go to small files in
a folder beside it, so a write costs the same however long the study grows. Every file appears
atomically, and the folder is folded into the study at the end. Only process 0 touches the disk.
"""

import contextlib
import dataclasses
import io
import json
import os
import shutil
from collections.abc import Generator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
lazy import filelock

from .._core.files import remove_drafts
from . import hosts, storage
from .identity import (
    Identity,
    as_of_release_0_2,
    differences,
    identity,
    is_of_another_jax,
    is_of_release_0_2,
    without_code,
)

Identities = dict[str | None, Identity]

# A run that was killed on another host is known to be gone once its lease is this stale.
_LEASE_SECONDS = 10.0
_WAIT_SECONDS = _LEASE_SECONDS + 2


@dataclasses.dataclass
class Store:
    # The replicates found on opening.
    found: storage.Records
    # None if this process keeps nothing.
    path: Path | None = None
    lease: "filelock.SoftFileLease | None" = None

    def append(self, start: int, records: storage.Records) -> None:
        with hosts.together():
            if self.path:
                part = storage.parts_folder(self.path) / f"{start}.npz"
                self._write(part if start else self.path, records)

    def finish(self, records: storage.Records) -> None:
        with hosts.together():
            if self.path and (parts := _parts(self.path)):
                self._write(self.path, records)
                for part in parts:
                    part.unlink()

    def _write(self, path: Path, records: storage.Records) -> None:
        if self.lease and self.lease.compromise:
            raise ValueError(f"another run took checkpoint {self.path} while this one was stopped")
        storage.write(path, records)


@contextlib.contextmanager
def opened(path: str | os.PathLike | None, identities: Identities) -> Generator[Store]:
    """The checkpoint of this study. A file that holds anything else is refused, and left alone."""
    store = Store({})
    with contextlib.ExitStack() as stack:
        with hosts.together():
            if path is not None and jax.process_index() == 0:
                path = Path(path).expanduser().resolve()
                lease = stack.enter_context(_lock(path))
                store = Store(_read(path, identities), path, lease)
        if jax.process_count() > 1:
            storage.dump(buffer := io.BytesIO(), store.found)
            found = hosts.gather(np.frombuffer(buffer.getbuffer(), np.uint8))[0]
            store.found = storage.parse(io.BytesIO(found), str(path))
        yield store


def _parts(path: Path) -> list[Path]:
    return list(storage.parts_folder(path).glob("*.npz"))


def _read(path: Path, identities: Identities) -> storage.Records:
    if not path.exists():
        for orphan in _parts(path):
            orphan.unlink()
        return {}
    records = storage.read_with_parts(path)
    if list(records) != list(identities):
        changes = [f"the problems were {list(records)} and are now {list(identities)}"]
    else:
        changes = [
            change if name is None else f"in {name!r}, {change}"
            for name, record in records.items()
            for change in _changes(record, identities[name])
        ]
    if changes:
        raise ValueError(
            f"checkpoint {path} belongs to another study: {'; '.join(changes[:4])}. "
            "It is left as it is; give this study a path of its own"
        )
    return records


def _changes(record: storage.Record, wanted: Identity) -> list[str]:
    # The file may hold only some of the columns that its study was run with.
    lams, names = record.swept
    stored = record.info["identity"] | identity(sizes=record.sizes, lams=lams, names=names)
    if is_of_release_0_2(stored):
        # That release recorded less, so `sweep` runs some of its replicates again instead.
        stored, wanted = as_of_release_0_2(stored), as_of_release_0_2(wanted)
        # Its earliest files give a drift no dimension of its own.
        stored = {name: text for name, text in wanted.items() if name.endswith(".dim")} | stored
    if is_of_another_jax(record.info):
        # Code cannot be compared, so here too `sweep` runs some replicates again.
        stored, wanted = without_code(stored), without_code(wanted)
    return differences(stored, wanted)


class Begun(NamedTuple):
    """What a study chose for itself when it began."""

    lams: list[float]
    # For each problem's estimators, the extras' among them, the kind of solver at each size.
    kinds: list[list]


def begun_at(path: str | os.PathLike | None) -> Begun | None:
    found = None
    with hosts.together():
        if path is not None and jax.process_index() == 0 and Path(path).expanduser().exists():
            records = list(storage.read(path).values())
            # Release 0.2 named only the solvers, none of which approximated unasked.
            named = [["moments" if "LowRank" in s else "whole" for s in r.solvers] for r in records]
            found = records[0].swept[0][0].tolist(), records[0].info.get("solver kinds", named)
    found = json.loads(hosts.gather(json.dumps(found))[0])
    return Begun(*found) if found else None


@contextlib.contextmanager
def _lock(path: Path) -> Generator[filelock.SoftFileLease]:
    """Keep other runs out, by a marker file. Some cluster file systems have no `flock`."""
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write checkpoint {path}: its folder does not exist")
    lease = filelock.SoftFileLease(f"{path}.lock", lease_duration=_LEASE_SECONDS)
    try:
        held = lease.acquire(timeout=_WAIT_SECONDS)
    except filelock.Timeout:
        raise ValueError(f"checkpoint {path} is in use by another run") from None
    with held:
        folder = storage.parts_folder(path)
        folder.mkdir(exist_ok=True)
        remove_drafts(path)
        try:
            yield lease
        finally:
            if not (_parts(path) or lease.compromise):
                shutil.rmtree(folder, ignore_errors=True)
