"""The sweep driver."""

import importlib
import json
import os
import time
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._core import checks, hardware
from .._core.function import stage
from .._core.placement import without_mesh
from .._core.status import Status
from .._montecarlo.measure import Measure
from .._sampling.problem import Problem, require_problem, staged
from .._sampling.tails import has_finite_variance
from .._solvers.base import Solver
from . import devices, hosts
from .checkpoint import opened, stored_lams
from .collect import Goal, collect
from .grid import Grid, Lams, make_grid
from .identity import EDITION, differences, identity
from .lam_search import searched_lams
from .plan import FLOAT64, plan
from .result import from_records
from .resuming import require_comparable, require_same_errors
from .runner import SOLVER_NAMES, Batch, Runner
from .storage import Record, Records


def sweep(
    key: jax.Array,
    problem: Problem | Mapping[Any, Problem],
    sizes: Any,
    lams: Lams | None = None,
    replicates: int = 32,
    *,
    checkpoint: str | os.PathLike | None = None,
    progress: bool | None = None,
    solver: Solver | None = None,
    dtype: Any = np.float64,
    slopes: bool = False,
    extras: Sequence[Measure] = (),
    rtol: float | None = None,
    max_seconds: float | None = None,
    trust_checkpoint: bool = False,
) -> Any:
    """Measure the L2 error at every size and `lam`, on every device there is.

    Replicate `i` at size `T` is `sample(jax.random.fold_in(key, i), problem, T)`. One that fails
    is tried again with a stronger solver; if it still fails it is NaN, with a warning.

    Args:
        key: a JAX random key.
        problem: a `Problem`, or a dict of them to compare on common random numbers.
        sizes: the sample sizes.
        lams: a grid, a function of `T` that gives one, or a dict of named ones. By default, a
            short sweep first finds a grid that holds the best `lam` at every size.
        replicates: how many samples; with `rtol` or `max_seconds`, the most.
        checkpoint: a file that keeps the progress. The same call resumes from it, and a call with
            more replicates extends it.
        progress: whether to show a bar. By default, only on a terminal.
        solver: one of `jaxcoef.solvers`. By default, `LowRank` wherever it is safe and cheaper,
            and `Krylov` elsewhere.
        dtype: float64 or float32, whatever JAX's own setting is.
        slopes: also record the derivative in `lam`, as `extras["slope"]`.
        extras: further measures on the same samples, from `jaxcoef.theory`.
        rtol: stop once every standard error is at most this fraction of its mean.
        max_seconds: stop after about this long, or after the first replicates.
        trust_checkpoint: resume even if the problem runs code that cannot be compared with the
            checkpoint's, such as a host callback. You then vouch that it has not changed.

    Returns:
        A `Sweep`, or for a dict of problems a `Comparison`.
    """
    started, dtype = time.monotonic(), checks.driver_dtype(dtype)
    problems, replicates = _by_name(problem), checks.count("replicates", replicates)
    if rtol is not None:
        rtol = checks.parameter("rtol", rtol, checks.POSITIVE)
    deadline = np.inf
    if max_seconds is not None:
        deadline = started + checks.parameter("max_seconds", max_seconds, checks.POSITIVE)
    if not isinstance(extras, Sequence) or not all(isinstance(e, Measure) for e in extras):
        raise TypeError(f"extras must be a list of measures from jaxcoef.theory, got {extras!r}")
    if extras and dtype != FLOAT64:
        raise ValueError(f"extras need dtype float64, got {dtype}")

    # A sweep spreads its replicates itself, whatever mesh or device its arguments were made for.
    with checks.precision(dtype), without_mesh(), hosts.one_plan():
        with hosts.together():
            key = _uncommitted(checks.random_key(key))
            finite = {name: has_finite_variance(p, dtype) for name, p in problems.items()}
            if rtol is not None and not all(finite.values()):
                raise ValueError(
                    "rtol needs a standard error, and this noise has infinite variance"
                )
        if lams is None and not len(lams := stored_lams(checkpoint)):
            lams = searched_lams(sweep, key, problems, sizes, solver, dtype, max_seconds)
        with hosts.together():
            grid = make_grid(sizes, lams)
            _require_room(replicates, len(problems) * grid.lams.size * (1 + slopes + len(extras)))
            settings = {"solver": solver, "dtype": dtype, "slopes": slopes, "extras": list(extras)}
            infos = {name: _info(key, p, grid, settings) for name, p in problems.items()}
            stops_early = rtol is not None or max_seconds is not None
            share = 1 if stops_early else -(-replicates // jax.device_count())
            plans = plan(list(problems.values()), grid.sizes, grid.lams, solver, dtype, share)
        _require_one_study(key, problems, grid, replicates=replicates, rtol=rtol, dtype=dtype)
        runners = [Runner(key, p, grid, dtype, replicates, slopes, tuple(extras)) for p in plans]

        def describe(batches: list[Batch]) -> Records:
            return {
                name: _record(batch, grid, finite[name], infos[name])
                for name, batch in zip(problems, batches, strict=True)
            }

        with opened(checkpoint, {name: info["identity"] for name, info in infos.items()}) as store:
            if store.found and not trust_checkpoint:
                parts = [stage((p, list(extras)), p.dim, dtype) for p in problems.values()]
                require_comparable(parts, checkpoint)
            require_same_errors(store.found, runners, checkpoint)
            records = collect(runners, describe, store, Goal(replicates, rtol, deadline), progress)
    _report_failures(records)
    return from_records(records)


def _by_name(problem: Problem | Mapping[Any, Problem]) -> dict[str | None, Problem]:
    if checks.is_traced(problem):
        raise TypeError("sweep runs on the host and cannot be traced; use expected_error instead")
    if not isinstance(problem, Mapping):
        return {None: require_problem(problem)}
    problems: dict[str | None, Problem] = {str(n): require_problem(p) for n, p in problem.items()}
    if not problems or len(problems) < len(problem):
        raise ValueError(f"problem must have distinct names, at least one, got {list(problem)}")
    return problems


def _uncommitted(key: jax.Array) -> jax.Array:
    words: Any = np.asarray(jax.random.key_data(key))
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))


def _require_one_study(key: jax.Array, problems: dict, grid: Grid, **settings: Any) -> None:
    """Hosts may round their numbers differently, so those are compared in float32."""
    if jax.process_count() == 1:
        return
    ready = [staged(problem, FLOAT64) for problem in problems.values()]
    parts = {"key": jax.random.key_data(key), "problems": ready, **grid._asdict(), **settings}
    rounded = jax.tree.map(lambda v: v.astype("f4") if eqx.is_inexact_array(v) else v, parts)
    first, *others = map(json.loads, hosts.gather(json.dumps(identity(**rounded))))
    for number, other in enumerate(others, 1):
        if changes := differences(first, other):
            raise ValueError(
                f"every process must make the same call; from process 0 to {number}, {changes[0]}"
            )


def _require_room(replicates: int, cells: int) -> None:
    needed = 8 * replicates * cells
    if needed > hardware.host_memory() or replicates > 2**32:
        raise ValueError(
            f"replicates = {replicates} gives a result of {needed / 2**30:.3g} GiB, which does not "
            "fit; use fewer replicates, sizes or lams"
        )


def _info(key: jax.Array, problem: Problem, grid: Grid, settings: dict[str, Any]) -> dict[str, Any]:
    words, dtype = np.asarray(jax.random.key_data(key)), settings["dtype"]
    ready = staged(problem, dtype)
    settings = settings | {"extras": stage(settings["extras"], problem.dim, dtype)}
    if problem.dim == 2:
        # Release 0.1 had another rule, whose errors must not be mixed with these.
        settings |= {"the quadrature": "four grids"}
    # These change what a key draws, and show in no program.
    kind, is_partitionable = str(jax.random.key_impl(key)), jax.threefry_partitionable.value
    if (kind, is_partitionable) != ("threefry2x32", True):
        settings |= {"random": f"{kind}, jax_threefry_partitionable = {is_partitionable}"}
    packages = "jaxcoef", "jax", "jaxlib", "numpy"
    return {
        "key": words.tolist(),
        "problem": repr(problem),
        "dtype": dtype.name,
        "device": devices.describe(),
        "versions": {name: importlib.import_module(name).__version__ for name in packages},
        "identity": identity(key=words, **grid._asdict(), **settings, problem=ready) | EDITION,
    }


def _record(batch: Batch, grid: Grid, finite_variance: bool, info: dict[str, Any]) -> Record:
    return Record(
        errors=batch.error.astype(info["dtype"]),
        status=batch.status.max(0),
        group_means=batch.norms.by_group.mean(0, dtype=float),
        unresolved=batch.norms.unresolved.mean(0, dtype=float),
        refinement=batch.approximation.mean(0, dtype=float),
        extras={name: values.astype(info["dtype"]) for name, values in batch.extras.items()},
        solvers=tuple(", ".join(SOLVER_NAMES[i] for i in np.unique(s)) for s in batch.solver.T),
        finite_variance=finite_variance,
        info=info,
        **grid._asdict(),
    )


def _report_failures(records: Records) -> None:
    reports = []
    for name, record in records.items():
        place = "" if name is None else f"in {name!r}, "
        for code in np.unique(record.status[record.status != 0]):
            failed = record.status == code
            numbers = np.flatnonzero(np.isnan(record.errors[:, failed]).any(1))
            listed = ", ".join(map(str, numbers[:5])) + ", ..." * (len(numbers) > 5)
            reports.append(
                f"{place}{len(numbers)} of {len(record.errors)} replicates ({listed}) failed "
                f"at sizes {record.sizes[failed.any(1)].tolist()} for lam up to "
                f"{record.lams[failed].max():.3g}: {Status(code).advice}"
            )
    if all(np.isnan(errors).all() for record in records.values() for errors in record.errors):
        raise ValueError("; ".join(reports))
    for report in reports:
        warnings.warn(f"{report}. Those errors are NaN.", RuntimeWarning, stacklevel=3)
