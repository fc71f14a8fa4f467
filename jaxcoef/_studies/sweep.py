"""The sweep driver."""

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._core import checks, hardware
from .._core.placement import without_mesh
from .._fitting.users_function import as_estimator
from .._sampling.problem import Problem, require_problem
from .._solvers.auto import kind_of
from .._solvers.base import Solver
from . import hosts
from .checkpoint import begun_at, opened
from .collect import Goal, collect
from .comparison import from_records
from .extras import Extras
from .grid import Grid, Lams, make_grid
from .identity import differences, identity
from .lam_search import searched_lams
from .plan import Arm, Request, plan
from .records import defining_parts, has_variance, info_of, record_of, report_failures
from .resuming import kinds_to_keep, require_comparable, require_same_errors, require_tolerance
from .runner import Batch, Runner
from .storage import Records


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
    tol: float = 1e-3,
    estimator: Any = None,
    dtype: Any = np.float64,
    slopes: bool = False,
    extras: Sequence | Mapping = (),
    rtol: float | None = None,
    max_seconds: float | None = None,
    trust_checkpoint: bool = False,
) -> Any:
    """Measure the L2 error at every size and `lam`, on every device there is.

    Replicate `i` at size `T` is `sample(jax.random.fold_in(key, i), problem, T)`. One that fails is
    tried again with a stronger solver; if it still fails it is NaN, with a warning.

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
        tol: the relative error that the default solver may add to a replicate's error, where an
            exact one would be much slower. It is estimated, reported and counted in `stderr`. With
            0, every solver is exact.
        estimator: as in `fit`, or a dict of them to compare on samples that are drawn once.
        dtype: float64 or float32, whatever JAX's own setting is.
        slopes: also record the derivative in `lam`, as `extras["slope"]`.
        extras: further measures of the same fits, in a dict by name or in a list. Each is from
            `jaxcoef.measures` or `jaxcoef.theory`, or is a JAX function `(predict, problem)` that
            gives a value for each `lam`. An estimator among them records its own L2 error.
        rtol: stop once every standard error is at most this fraction of its mean.
        max_seconds: stop after about this long, or after the first replicates.
        trust_checkpoint: resume even if the problem runs code that cannot be compared with the
            checkpoint's, such as a host callback. You then vouch that it has not changed.

    Returns:
        A `Sweep`, or for a dict of problems or estimators a `Comparison`. If both are dicts, its
        names are "problem, estimator".

    Example:
        >>> import jax, jaxcoef as jc
        >>> noisy = jc.Problem(jc.kernels.Constant(), lambda x: 1.0, noise=jc.noise.Gaussian())
        >>> study = jc.sweep(jax.random.key(0), noisy, [10, 40, 160], [1e-6], replicates=200)
        >>> study.mean.shape, round(study.rate().exponent, 1)
        ((3, 1), 0.5)
    """
    started, dtype = time.monotonic(), checks.driver_dtype(dtype)
    if checks.is_traced(problem, estimator):
        raise TypeError("sweep runs on the host and cannot be traced; use expected_error instead")
    problems = _by_name("problem", problem, require_problem)
    estimators = _by_name("estimator", estimator, as_estimator)
    arms, recorded = _arms(problems, estimators), Extras.of(extras, slopes)
    request = Request.of(solver, dtype, tol, any(m.needs_modes for m in recorded.measures.values()))
    recorded.require_room_in(estimators.values())
    replicates = checks.count("replicates", replicates)
    if rtol is not None:
        rtol = checks.parameter("rtol", rtol, checks.POSITIVE)
    deadline = np.inf
    if max_seconds is not None:
        deadline = started + checks.parameter("max_seconds", max_seconds, checks.POSITIVE)

    # A sweep spreads its replicates itself, whatever mesh or device its arguments were made for.
    with checks.precision(dtype), without_mesh(), hosts.one_plan():
        with hosts.together():
            key = _uncommitted(checks.random_key(key))
            finite = {name: has_variance(arm, recorded, dtype) for name, arm in arms.items()}
            if rtol is not None and not all(finite.values()):
                raise ValueError(
                    "rtol needs a standard error, and this noise has infinite variance"
                )
        begun = begun_at(checkpoint)
        if lams is None and begun:
            lams = np.array(begun.lams)
        elif lams is None:
            unselected = {name: each.unselected() for name, each in estimators.items()}
            trial = partial(sweep, key, problems, sizes, estimator=unselected)
            lams = searched_lams(trial, key, list(arms.values()), sizes, request, max_seconds)
        with hosts.together():
            grid = make_grid(sizes, lams)
            _require_room(replicates, len(arms) * grid.lams.size * (1 + slopes + len(extras)))
            parts = {
                name: defining_parts(arm, grid, recorded, solver, dtype)
                for name, arm in arms.items()
            }
            infos = {name: info_of(key, arms[name], parts[name], grid, recorded) for name in arms}
            stops_early = rtol is not None or max_seconds is not None
            share = 1 if stops_early else -(-replicates // jax.device_count())
            everyone = [*estimators.values(), *recorded.estimators.values()]
            pairs = [Arm(p, e) for p in problems.values() for e in everyone]
            kept = kinds_to_keep(begun, len(pairs), len(grid.sizes))
            plans = plan(pairs, grid.sizes, grid.lams, request, share, kept)
            kinds = [[kind_of(method.solver) for method in methods] for methods in plans]
            infos = {name: info | {"solver kinds": kinds} for name, info in infos.items()}
        _require_one_study(key, parts, grid, replicates=replicates, rtol=rtol, tol=request.tol)
        runners = [
            Runner(key, plans[first : first + len(everyone)], grid, dtype, replicates, recorded)
            for first in range(0, len(plans), len(everyone))
        ]

        def describe(batches: list[Batch]) -> Records:
            return {
                name: record_of(batch, grid, finite[name], infos[name])
                for name, batch in zip(arms, batches, strict=True)
            }

        with opened(checkpoint, {name: info["identity"] for name, info in infos.items()}) as store:
            if store.found and not trust_checkpoint:
                require_comparable(list(parts.values()), checkpoint)
            require_tolerance(kept or [[]], request, checkpoint)
            require_same_errors(store.found, runners, checkpoint)
            records = collect(runners, describe, store, Goal(replicates, rtol, deadline), progress)
    report_failures(records)
    return from_records(records)


def _by_name(what: str, given: Any, checked: Callable[[Any], Any]) -> dict[str | None, Any]:
    if not isinstance(given, Mapping):
        return {None: checked(given)}
    named: dict[str | None, Any] = {str(name): checked(item) for name, item in given.items()}
    if not named or len(named) < len(given):
        raise ValueError(f"{what} must have distinct names, at least one, got {list(given)}")
    return named


def _arms(problems: dict, estimators: dict) -> dict[str | None, Arm]:
    arms = {
        a if b is None else b if a is None else f"{a}, {b}": Arm(problem, estimator)
        for a, problem in problems.items()
        for b, estimator in estimators.items()
    }
    if len(arms) < len(problems) * len(estimators):
        raise ValueError("two pairs of a problem and an estimator have one name; rename one")
    return arms


def _uncommitted(key: jax.Array) -> jax.Array:
    words: Any = np.asarray(jax.random.key_data(key))
    return jax.random.wrap_key_data(words, impl=jax.random.key_impl(key))


def _require_one_study(key: jax.Array, arms: dict, grid: Grid, **settings: Any) -> None:
    """Hosts may round their numbers differently, so those are compared in float32."""
    if jax.process_count() == 1:
        return
    parts = {
        "key": jax.random.key_data(key),
        "arms": list(arms.values()),
        **grid._asdict(),
        **settings,
    }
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
