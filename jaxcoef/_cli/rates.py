"""Measure the expected error over lam and T, and the exponent at which it falls."""

import argparse
import hashlib
import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .._core.checks import precision
from .._solvers.dense import Dense
from .._solvers.krylov import Krylov
from .._solvers.low_rank import LowRank
from .._studies import devices, hosts
from .._studies.load import load
from .._studies.sweep import sweep
from . import demo, options, report

_SOLVERS = {"auto": None, "dense": Dense, "krylov": Krylov, "lowrank": LowRank}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--problem", default="demo", help="demo (default), iid, drift, rough or file.py:name")
    add("--sizes", type=options.sizes, nargs="+", help="such as 100,1000 or 2^7:2^20, doubling")
    add("--lams", type=options.numbers, nargs="+", help="such as 1e-3,1e-2 or 1e-6:1e-1:32")
    add("--replicates", type=int, default=32, help="default: 32")
    add("--seed", type=options.seed, default=0, help="default: 0")
    add("--dtype", choices=["float64", "float32"], default="float64")
    options.add_device(parser)
    add("--solver", choices=list(_SOLVERS), default="auto")
    add("--tol", type=float, help="take a grid at this tolerance; 0 allows only exact solvers")
    add("--max-hours", type=float, help="allow a Krylov run of up to this estimated time")
    add("--rtol", type=float, help="stop once every relative standard error is this small")
    add("--max-seconds", type=float, help="stop after about this long")
    add("--out", help="write OUT.png and OUT.npz (default: the first free of rates, rates-2, ...)")
    add("--force", action="store_true", help="overwrite OUT.png and OUT.npz")
    add("--checkpoint", type=Path, help="keep progress here, for good (default: until the end)")
    add("--trust-checkpoint", action="store_true", help="resume even if the problem has a callback")
    cluster = parser.add_argument_group("several hosts").add_argument
    cluster("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    cluster("--processes", type=int, help="how many there are")
    cluster("--process-id", type=int, help="this one, from 0")


def run(arguments: argparse.Namespace) -> int:
    started = time.monotonic()
    options.join(arguments.device, arguments.coordinator, arguments.processes, arguments.process_id)
    speaks = jax.process_index() == 0
    with hosts.together(), precision(arguments.dtype):
        # Only process 0 writes, so only it needs the folder.
        stem = _stem(arguments.out, arguments.force) if speaks else Path("rates")
        is_demo = arguments.problem in demo.LAMS
        problem = (
            demo.problems(arguments.problem)
            if is_demo
            else options.load_problems(arguments.problem)
        )
        key = jax.random.key(arguments.seed)
        lams = np.hstack(arguments.lams) if arguments.lams else demo.LAMS.get(arguments.problem)
        # A user's problem may need a quadratic solver.
        sizes = np.hstack(arguments.sizes or [2 ** np.arange(7, 21 if is_demo else 12)])
        checkpoint = arguments.checkpoint or _own_checkpoint(arguments, stem)
        if speaks and checkpoint.resolve() == Path(f"{stem}.npz").resolve():
            raise ValueError(f"--checkpoint must differ from the output, {stem}.npz")
    if speaks:
        print(f"Device: {devices.describe()}, {arguments.dtype}", flush=True)
    study = sweep(
        key,
        problem,
        sizes,
        lams,
        arguments.replicates,
        checkpoint=checkpoint,
        solver=_solver(arguments),
        tol=1e-3 if arguments.tol is None else arguments.tol,
        dtype=arguments.dtype,
        rtol=arguments.rtol,
        max_seconds=arguments.max_seconds,
        trust_checkpoint=arguments.trust_checkpoint,
    )
    if speaks:
        stem = _stem(arguments.out, arguments.force)
        study.save(f"{stem}.npz")
        saved, held = (
            next(iter(report.arms_of(s).values())).replicates for s in (study, load(checkpoint))
        )
        if held > saved:
            print(f"Kept {checkpoint}, which holds {held} replicates")
        elif not arguments.checkpoint:
            checkpoint.unlink()
        predictions = demo.predictions(study)
        print(f"\n{study!r}\n\n{report.exponents(study, predictions)}")
        named = problem if isinstance(problem, Mapping) else {"": problem}
        report.draw(study, predictions, report.predicted(study, named), Path(f"{stem}.png"))
        print(f"\nWrote {stem}.png and {stem}.npz in {time.monotonic() - started:.0f} s")
    return 0


def _solver(arguments: argparse.Namespace) -> Any:
    if arguments.tol and arguments.solver in ("auto", "lowrank"):
        return LowRank(tol=arguments.tol)
    if arguments.max_hours is not None and arguments.solver in ("auto", "krylov"):
        return Krylov(max_hours=arguments.max_hours)
    if arguments.tol or arguments.max_hours is not None:
        raise ValueError("--tol is for --solver lowrank, and --max-hours for --solver krylov")
    return (kind := _SOLVERS[arguments.solver]) and kind()


def _stem(out: str | None, force: bool) -> Path:
    def taken(stem: Path) -> list[str]:
        return [name for name in (f"{stem}.png", f"{stem}.npz") if Path(name).exists()]

    if out is None and not force:
        return next(stem for stem in report.free_stems("rates") if not taken(stem))
    stem = Path((out or "rates").removesuffix(".npz").removesuffix(".png")).expanduser()
    if stem.is_dir() or not stem.parent.is_dir():
        raise ValueError(f"--out must name a file in an existing folder, got {out!r}")
    if taken(stem) and not force:
        raise FileExistsError(f"{taken(stem)[0]} exists; pass --force to overwrite it")
    return stem


def _own_checkpoint(arguments: argparse.Namespace, stem: Path) -> Path:
    """Named after the flags that define the study, so only the same command finds it."""
    names = "problem", "sizes", "lams", "seed", "dtype", "solver", "tol", "max_hours"
    flags = json.dumps([getattr(arguments, name) for name in names])
    return stem.parent / f"rates-{hashlib.sha256(flags.encode()).hexdigest()[:8]}.checkpoint"
