"""Files that appear whole or not at all."""

import contextlib
import os
import uuid
import zipfile
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np


@contextlib.contextmanager
def atomically(path: str | os.PathLike, mode: str = "wb", **options: Any) -> Generator[IO]:
    path = Path(path).expanduser().resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: its folder does not exist")
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, mode, **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """Clear what writers of this path left when they were killed."""
    for draft in path.parent.glob(".*.tmp"):
        if draft.name.rsplit(".", 2)[0] == f".{path.name}":
            draft.unlink()


@contextlib.contextmanager
def archive(file: IO, name: object, kind: str) -> Generator[Mapping[str, np.ndarray]]:
    """The arrays of a `.npz` file. Whatever goes wrong in reading them is blamed on the file."""
    try:
        yield np.lib.npyio.NpzFile(file, allow_pickle=False)
    except (zipfile.BadZipFile, KeyError, ValueError, TypeError, EOFError, OSError) as error:
        raise ValueError(f"{name} is not a whole jaxcoef {kind} ({error})") from None
