"""What a study says of each arm: what defines it, what it found, and what failed."""

import importlib
import warnings
from typing import Any

import jax
import numpy as np

from .._core.status import Status
from .._sampling.problem import staged
from .._sampling.tails import has_finite_variance
from .._solvers.base import Job
from . import devices
from .extras import Extras
from .grid import Grid
from .identity import EDITION, identity
from .plan import Arm
from .runner import Batch
from .storage import Record, Records


def defining_parts(
    arm: Arm, grid: Grid, extras: Extras, solver: Any, dtype: np.dtype
) -> dict[str, Any]:
    """All that decides an arm's results, apart from the key and the grid."""
    problem, estimator = staged(arm.problem, dtype), arm.estimator
    job = Job.of(grid.sizes[0], problem.dim, dtype, grid.lams[0])
    sizes = grid.sizes if estimator.reads_rows else grid.sizes[:1]
    versions = [estimator.staged(job._replace(size=int(size))) for size in sizes]
    return {
        "dtype": dtype,
        "solver": solver,
        "problem": problem,
        "estimator": None if estimator.is_default else versions,
        "extras": extras.staged(problem, job),
        "slopes": extras.slopes,
    }


def has_variance(arm: Arm, extras: Extras, dtype: np.dtype, power: int = 1) -> bool:
    """Whether this power of an arm's errors has one."""
    is_robust = all(each.is_robust for each in (arm.estimator, *extras.estimators.values()))
    return is_robust or has_finite_variance(arm.problem, dtype, power)


def info_of(key: jax.Array, arm: Arm, parts: dict, grid: Grid, extras: Extras) -> dict[str, Any]:
    words, dtype = np.asarray(jax.random.key_data(key)), parts["dtype"]
    if arm.problem.dim == 2:
        # Release 0.1 had another rule, whose errors must not be mixed with these.
        parts = parts | {"the quadrature": "four grids"}
    # These change what a key draws, and show in no program.
    kind, is_partitionable = str(jax.random.key_impl(key)), jax.threefry_partitionable.value
    if (kind, is_partitionable) != ("threefry2x32", True):
        parts = parts | {"random": f"{kind}, jax_threefry_partitionable = {is_partitionable}"}
    packages = "jaxcoef", "jax", "jaxlib", "numpy"
    squares = (name for name, measure in extras.measures.items() if measure.is_square)
    return {
        "key": words.tolist(),
        "problem": repr(arm.problem),
        "estimator": arm.estimator.name,
        "dtype": dtype.name,
        "device": devices.describe(),
        "versions": {name: importlib.import_module(name).__version__ for name in packages},
        **({"swept": [grid.lams.tolist(), grid.names]} if arm.estimator.selects else {}),
        "squares": {name: has_variance(arm, extras, dtype, 2) for name in squares},
        "identity": identity(key=words, **grid._asdict(), **parts) | EDITION,
    }


def record_of(batch: Batch, grid: Grid, finite_variance: bool, info: dict[str, Any]) -> Record:
    outcome = batch.outcome
    if "swept" in info:
        grid = Grid(grid.sizes, grid.lams.min(1, keepdims=True), ("",))
    return Record(
        errors=outcome.error.astype(info["dtype"]),
        status=outcome.status.max(0),
        group_means=outcome.norms.by_group.mean(0, dtype=float),
        unresolved=outcome.norms.unresolved.mean(0, dtype=float),
        refinement=outcome.approximation.mean(0, dtype=float),
        extras={name: values.astype(info["dtype"]) for name, values in outcome.extras.items()},
        solvers=tuple(
            b", ".join(sorted(set(s))).decode(errors="ignore") for s in batch.solver.T.tolist()
        ),
        finite_variance=finite_variance,
        info=info,
        **grid._asdict(),
    )


def report_failures(records: Records) -> None:
    reports = []
    for name, record in records.items():
        place = "" if name is None else f"in {name!r}, "
        for code in np.unique(record.status[record.status != 0]):
            failed = record.status == code
            numbers = np.flatnonzero(np.isnan(record.errors[:, failed]).any(1))
            listed = ", ".join(map(str, numbers[:5])) + ", ..." * (len(numbers) > 5)
            lams = f"lam up to {record.lams[failed].max():.3g}"
            lams = "some lam of the grid" if "swept" in record.info else lams
            reports.append(
                f"{place}{len(numbers)} of {len(record.errors)} replicates ({listed}) failed "
                f"at sizes {record.sizes[failed.any(1)].tolist()} for {lams}: {Status(code).advice}"
            )
        for extra, values in record.extras.items():
            if (lost := (np.isnan(values) > np.isnan(record.errors)).any((0, 2))).any():
                sizes = record.sizes[lost].tolist()
                reports.append(f"{place}extras[{extra!r}] failed at sizes {sizes}")
    if all(np.isnan(errors).all() for record in records.values() for errors in record.errors):
        raise ValueError("; ".join(reports))
    for report in reports:
        warnings.warn(f"{report}. Those values are NaN.", RuntimeWarning, stacklevel=3)
