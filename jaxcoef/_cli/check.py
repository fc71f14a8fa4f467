"""Run every numerical path on this machine's devices against NumPy; exit with 1 if any fails."""

import argparse
import itertools
import time
from typing import Any

import jax
import numpy as np

from .._check.paths import PATHS, Path
from .._core.checks import precision
from .._core.placement import in_threads
from .._studies import devices
from . import options

_ROW = "{:<38}{:<9}{:<8}{:>8}{:>9}{:>7}  {}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", help="run only the paths whose names hold one of these")
    parser.add_argument("--dtype", choices=["float64", "float32"], help="default: both")
    options.add_device(parser)


def run(arguments: argparse.Namespace) -> int:
    started = time.monotonic()
    options.join(arguments.device, None, None, None)
    words = [word.lower() for word in arguments.words or [""]]
    paths = [path for path in PATHS if any(word in path.name.lower() for word in words)]
    if not paths:
        raise ValueError(f"no path's name holds any of {arguments.words}")
    dtypes = [arguments.dtype] if arguments.dtype else ["float64", "float32"]
    print(f"{devices.describe()}, jax {jax.__version__}")
    print(
        _ROW.format("path", "dtype", "device", "error", "allowed", "time", "").rstrip(), flush=True
    )
    # A program compiles again for each device, so the devices take turns.
    places = itertools.cycle(devices.local_devices())
    turns = [(path, dtype, next(places)) for path in paths for dtype in dtypes]
    verdicts = []
    for passed, row in in_threads(lambda turn: _try(*turn), turns, devices.cores()):
        print(row, flush=True)
        verdicts.append(passed)
    failed, seconds = verdicts.count(False), time.monotonic() - started
    print(f"{failed} of {len(verdicts)} failed, in {seconds:.0f} s")
    return int(failed > 0)


def _try(path: Path, dtype: str, device: Any) -> tuple[bool, str]:
    started, allowed, reason = time.monotonic(), path.allowed(np.dtype(dtype)), ""
    try:
        with precision(dtype), jax.default_device(device):
            found, right = map(np.asarray, path.run())
        if (found.dtype, found.shape) != (dtype, right.shape):
            raise TypeError(f"the result is {found.dtype} of shape {found.shape}")
        error = np.abs(found - right).max() / np.abs(right).max()
    # Whatever a driver or a compiler throws, the other paths still have their say.
    except Exception as failure:
        error, reason = (
            np.nan,
            f": {type(failure).__name__}: {' '.join(str(failure).split())[:300]}",
        )
    passed = bool(error <= allowed)
    cells = f"{error:.1e}", f"{allowed:.0e}", f"{time.monotonic() - started:.0f} s"
    verdict = "ok" if passed else f"FAILED{reason}"
    return passed, _ROW.format(path.name, dtype, f"{device.platform}:{device.id}", *cells, verdict)
