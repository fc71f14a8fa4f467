"""A study as text, as CSV and as labelled arrays. `study` is a `Sweep` throughout."""

import csv
import json
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
lazy import xarray

from .._core.files import atomically

# An extra with one of these names must not take the place of a column or a variable.
_OWN_NAMES = {"problem", "estimator", "replicate", "size", "schedule", "column", "lam", "solver"}
_OWN_NAMES |= {"error", "errors", "mean", "stderr", "approximation"}


def aligned(rows: list[list[str]], left: int = 0) -> str:
    """Columns of text; the first `left` are flush left, and the rest flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )


def table(study: Any) -> str:
    """One row for each size, and the best `lam` of each schedule."""
    columns = [["T", *map(str, study.sizes)]]
    for name in dict.fromkeys(study.names):
        part = study.schedule(name)
        columns += _best_columns(part, name or ("error" if study.finite_variance else "median"))
    columns.append(["solver", *study.solvers])
    body = aligned([list(row) for row in zip(*columns, strict=True)])
    statistic = "mean ± standard error" if study.finite_variance else "median (infinite variance)"
    lines = [f"L2 error, {statistic} of {study.replicates} replicates", body]
    if any(cell.endswith("*") for column in columns for cell in column[1:]):
        lines.append("* at an end of its grid, and so no optimum")
    if study.status.any():
        lines.append(
            f"{np.count_nonzero(study.status)} cells hold a failed fit; see .ok and .status"
        )
    return "\n".join(lines)


def _best_columns(study: Any, title: str) -> list[list[str]]:
    best = np.arange(len(study.sizes)), study.best_column
    several = study.lams.shape[1] > 1
    lams = [
        f"{lam:.2e}" + ("*" if edge else " ") * several
        for lam, edge in zip(np.asarray(study.best_lam), study.at_edge, strict=True)
    ]
    errors = [
        f"{value:.4g}" + ("" if np.isnan(stderr) else f" ± {stderr:.1e}")
        for value, stderr in zip(study.typical[best], study.stderr[best], strict=True)
    ]
    label = "best lam" if several else "median lam" if "swept" in study.info else "lam"
    columns = [[label, *lams], [title, *errors]]
    if study.approximation.any():
        columns.append(["approx.", *(f"{value:.1e}" for value in study.approximation[best])])
    return columns


def to_csv(studies: Mapping[str, Any], path: str | os.PathLike) -> None:
    extras = list(dict.fromkeys(name for study in studies.values() for name in study.extras))
    with atomically(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(
            [
                _axis(studies),
                "replicate",
                "size",
                "schedule",
                "lam",
                "error",
                *(_as_text(_label(n)) for n in extras),
            ]
        )
        for name, study in studies.items():
            cells = [
                (size, _as_text(schedule))
                for size in study.sizes.tolist()
                for schedule in study.names
            ]
            # An extra that only other arms have is NaN.
            missing = np.broadcast_to(np.nan, study.errors.shape)
            # A replicate that chose its own lam has that one in its rows.
            lams = study.extras["lam"].values if "swept" in study.info else study.lams
            arrays = [np.broadcast_to(lams, study.errors.shape), study.errors]
            arrays += [study.extras[n].values if n in study.extras else missing for n in extras]
            for replicate in range(study.replicates):
                values = np.stack([array[replicate].ravel() for array in arrays], 1).tolist()
                writer.writerows(
                    (_as_text(name), replicate, *cell, *row)
                    for cell, row in zip(cells, values, strict=True)
                )


def _label(extra: str) -> str:
    return f"extra {extra}" if extra.removeprefix("extra ") in _OWN_NAMES else extra


def _axis(studies: Mapping[str, Any]) -> str:
    """What the arms differ in."""
    parts = [
        {key: text for key, text in study.info["identity"].items() if "estimator" in key}
        for study in studies.values()
    ]
    problems = {study.info["problem"] for study in studies.values()}
    return "estimator" if len(problems) == 1 and any(p != parts[0] for p in parts) else "problem"


def _as_text(name: str) -> str:
    """A spreadsheet would run a name that starts like a formula, unless it is just a number. A name
    that starts with the escape gets one too, so that no two names become one."""
    is_number = re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", name)
    return "'" + name if name.startswith(tuple("=+-@\t\r'")) and not is_number else name


def to_xarray(study: Any) -> Any:
    fixed = not any(study.names) and (study.lams == study.lams[0]).all()
    cell = ("size", "lam" if fixed else "column")
    variables = {"errors": study.errors} | {
        _label(n): extra.values for n, extra in study.extras.items()
    }
    summaries = {name: getattr(study, name) for name in ("mean", "stderr", "approximation")}
    coordinates = {"replicate": np.arange(study.replicates), "size": study.sizes}
    if fixed:
        coordinates["lam"] = study.lams[0]
    else:
        coordinates |= {"lam": (cell, study.lams), "schedule": ("column", list(study.names))}
    return xarray.Dataset(
        {name: (("replicate", *cell), values) for name, values in variables.items()}
        | {name: (cell, values) for name, values in summaries.items()}
        | {"solver": ("size", list(study.solvers))},
        coordinates,
        {k: v if isinstance(v, str) else json.dumps(v) for k, v in study.info.items()},
    )


def stack_xarrays(studies: Mapping[str, Any]) -> Any:
    names = xarray.DataArray(list(studies), dims=_axis(studies), name=_axis(studies))
    options: dict[str, Any] = {"coords": "minimal", "compat": "equals", "join": "exact"}
    return xarray.concat(
        [*map(to_xarray, studies.values())], names, combine_attrs="drop_conflicts", **options
    )
