"""The study file: one `.npz` with a JSON header and no pickle. docs/studies.md gives the format."""

import json
import os
from collections import ChainMap
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from .._core.files import archive, atomically
from .identity import as_of_release_0_2, differences, without_code

FORMAT_VERSION = 1
_ARRAYS = ("errors", "sizes", "lams", "status", "group_means", "refinement", "unresolved")


class Record(NamedTuple):
    """Consecutive replicates of one problem. `Sweep` describes the fields."""

    errors: np.ndarray
    sizes: np.ndarray
    lams: np.ndarray
    status: np.ndarray
    group_means: np.ndarray
    refinement: np.ndarray
    unresolved: np.ndarray
    extras: dict[str, np.ndarray]
    names: tuple[str, ...]
    solvers: tuple[str, ...]
    finite_variance: bool
    info: dict[str, Any]

    @property
    def swept(self) -> tuple[np.ndarray, tuple[str, ...]]:
        """`lams` and `names`; or for an estimator that selects, the grid that it chose from."""
        lams, names = self.info.get("swept", (self.lams, self.names))
        return np.array(lams), tuple(names)

    def first(self, count: int) -> Record:
        errors = self.errors[:count]
        return self._replace(
            errors=errors,
            extras={name: values[:count] for name, values in self.extras.items()},
            status=self.status * np.isnan(errors.sum(0)),
        )


# By the problem's name, which is None in a study of one problem.
Records = dict[str | None, Record]


def _merged_summary(first: Record, second: Record) -> Record:
    """`first`, with what is summed over replicates brought up to date with `second`."""
    share = len(second.errors) / (len(first.errors) + len(second.errors))
    means = {
        field: getattr(first, field) + share * (getattr(second, field) - getattr(first, field))
        for field in ("group_means", "refinement", "unresolved")
    }
    return first._replace(
        info=second.info,
        status=np.maximum(first.status, second.status),
        **means,
        solvers=tuple(
            ", ".join(sorted({*a.split(", "), *b.split(", ")}))
            for a, b in zip(first.solvers, second.solvers, strict=True)
        ),
    )


class Ledger:
    """A record that grows in place up to `capacity` replicates, so that it is never copied."""

    def __init__(self, first: Record, capacity: int) -> None:
        self._errors, *extras = (
            np.empty((capacity, *a.shape[1:]), a.dtype)
            for a in (first.errors, *first.extras.values())
        )
        self._extras = dict(zip(first.extras, extras, strict=True))
        self.record = first._replace(errors=first.errors[:0])
        self.append(first)

    def append(self, more: Record) -> None:
        start = len(self.record.errors)
        stop = start + len(more.errors)
        self._errors[start:stop] = more.errors
        for name, values in self._extras.items():
            values[start:stop] = more.extras[name]
        self.record = _merged_summary(self.record, more)._replace(
            errors=self._errors[:stop],
            extras={name: values[:stop] for name, values in self._extras.items()},
        )


def write(path: str | os.PathLike, records: Records) -> None:
    with atomically(path) as file:
        dump(file, records)


def dump(file: IO, records: Records) -> None:
    arrays: dict[str, Any] = {}
    problems = []
    for number, (name, record) in enumerate(records.items()):
        prefix = "" if name is None else f"{number}/"
        arrays |= {prefix + field: getattr(record, field) for field in _ARRAYS}
        arrays |= {f"{prefix}extras/{extra}": values for extra, values in record.extras.items()}
        described = {f: v for f, v in record._asdict().items() if f not in _ARRAYS}
        problems.append(described | {"name": name, "extras": list(record.extras)})
    np.savez(
        file, format_version=FORMAT_VERSION, header=json.dumps({"problems": problems}), **arrays
    )


def read(path: str | os.PathLike) -> Records:
    with open(Path(path).expanduser(), "rb") as file:
        return parse(file, str(path))


def parse(file: IO, name: str) -> Records:
    with archive(file, name, "study") as held:
        version = int(held["format_version"])
        if version <= FORMAT_VERSION:
            problems = json.loads(str(held["header"]))["problems"]
            return {p["name"]: _record(held, number, p) for number, p in enumerate(problems)}
    raise ValueError(f"{name} has format version {version}, which needs a newer jaxcoef")


def _record(held: Any, number: int, header: dict[str, Any]) -> Record:
    prefix = "" if header["name"] is None else f"{number}/"
    # Release 0.2 wrote no such entry.
    held = ChainMap(held, {prefix + "unresolved": np.zeros_like(held[prefix + "refinement"])})
    return Record(
        **{field: held[prefix + field] for field in _ARRAYS},
        extras={name: held[f"{prefix}extras/{name}"] for name in header["extras"]},
        names=tuple(header["names"]),
        solvers=tuple(header["solvers"]),
        finite_variance=header["finite_variance"],
        info=header["info"],
    )


def parts_folder(path: str | os.PathLike) -> Path:
    """Where a running sweep keeps the replicates that are not yet in `path`."""
    path = Path(path).expanduser().resolve()
    return path.with_name(path.name + ".parts")


def read_with_parts(path: str | os.PathLike) -> Records:
    """A study, followed by each part that starts where the last one ends."""
    pieces = [read(path)]
    first = next(iter(pieces[0].values()))
    done = len(first.errors)
    while (part := parts_folder(path) / f"{done}.npz").exists():
        records = read(part)
        # A study saved over an unfinished one must not inherit its parts.
        if not _is_one_study(pieces[0], records):
            break
        pieces.append(records)
        done += len(next(iter(records.values())).errors)
    if len(pieces) == 1:
        return pieces[0]
    ledgers = {name: Ledger(record, done) for name, record in pieces.pop(0).items()}
    while pieces:
        for name, record in pieces.pop(0).items():
            ledgers[name].append(record)
    return {name: ledger.record for name, ledger in ledgers.items()}


def _is_one_study(first: Records, second: Records) -> bool:
    """A study may have been resumed by a later release, of jaxcoef or of JAX."""
    jaxes = {r.info["versions"]["jax"] for records in (first, second) for r in records.values()}

    def is_same(*pair: Record) -> bool:
        entries = [as_of_release_0_2(record.info["identity"]) for record in pair]
        changes = differences(*(entries if len(jaxes) == 1 else map(without_code, entries)))
        return not changes and pair[0].names == pair[1].names

    return first.keys() == second.keys() and all(is_same(first[n], second[n]) for n in first)
