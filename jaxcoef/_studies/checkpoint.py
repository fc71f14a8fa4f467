"""Progress on disk.

The checkpoint is an ordinary study file. While a sweep runs, new replicates go to small files in
a folder beside it, so a write costs the same however long the study grows. Every file appears
atomically, and the folder is folded into the study at the end. Only process 0 touches the disk.
"""

import contextlib
import dataclasses
import fcntl
import io
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import jax

from . import storage
from .devices import from_first_host
from .identity import Identity, differences

Identities = dict[str | None, Identity]


@dataclasses.dataclass
class Store:
    # The replicates found on opening.
    found: storage.Records
    # None if this process keeps nothing.
    path: Path | None = None

    def append(self, start: int, records: storage.Records) -> None:
        if self.path:
            part = storage.parts_folder(self.path) / f"{start}.npz"
            storage.write(part if start else self.path, records)

    def finish(self, records: storage.Records) -> None:
        if self.path and (parts := _parts(self.path)):
            storage.write(self.path, records)
            for part in parts:
                part.unlink()


@contextlib.contextmanager
def opened(path: str | os.PathLike | None, identities: Identities) -> Iterator[Store]:
    """The checkpoint of this study. A file that holds anything else is refused, and left alone."""
    if path is None:
        yield Store({})
    elif jax.process_index() > 0:
        if refusal := from_first_host(b""):
            raise ValueError(refusal.decode())
        found = from_first_host(b"")
        yield Store(storage.parse(io.BytesIO(found), str(path)))
    else:
        path = Path(path).expanduser().resolve()
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(_lock(path))
                store = Store(_read(path, identities), path)
            except (OSError, ValueError) as error:
                from_first_host(str(error).encode())
                raise
            if jax.process_count() > 1:
                storage.dump(buffer := io.BytesIO(), store.found)
                from_first_host(b"")
                from_first_host(buffer.getvalue())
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
            for change in differences(record.info["identity"], identities[name])
        ]
    if changes:
        raise ValueError(
            f"checkpoint {path} belongs to another study: {'; '.join(changes[:4])}. "
            "It is left as it is; give this study a path of its own"
        )
    return records


@contextlib.contextmanager
def _lock(path: Path) -> Iterator[None]:
    """Keep other runs out. The system frees the lock if this one is killed."""
    folder = storage.parts_folder(path)
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write checkpoint {path}: its folder does not exist")
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A run that was just finishing may have removed the file that is now locked.
            if not os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name)):
                raise BlockingIOError
        except (BlockingIOError, FileNotFoundError):
            raise ValueError(f"checkpoint {path} is in use by another run") from None
        for draft in path.parent.glob(".*.tmp"):
            if draft.name.rsplit(".", 2)[0] == f".{path.name}":
                draft.unlink()
        try:
            yield
        finally:
            if not _parts(path):
                shutil.rmtree(folder, ignore_errors=True)
