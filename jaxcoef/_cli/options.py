"""Reading the values of flags."""

import argparse
import math
import runpy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .._sampling.problem import Problem


def _number(text: str) -> float:
    base, caret, exponent = text.replace("**", "^").partition("^")
    try:
        value = float(base) ** float(exponent) if caret else float(base)
    except ValueError, ArithmeticError:
        value = math.nan
    if not (isinstance(value, float) and 0 < value < math.inf):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number, such as 1e-3 or 2^7")
    return value


def numbers(text: str) -> list[float]:
    """`a,b,c`; or `low:high`, doubling; or `low:high:count`, evenly spaced in the logarithm."""
    values = []
    for item in text.strip(",").split(","):
        match [_number(part) for part in item.split(":")]:
            case [value]:
                values.append(value)
            case [low, high] if low <= high:
                values += [low * 2**k for k in range(int(math.log2(high / low) + 1e-9) + 1)]
            case [low, high, count] if count.is_integer() and count <= 10**6:
                values += np.geomspace(low, high, int(count)).tolist()
            case _:
                raise argparse.ArgumentTypeError(f"{item!r} is not low:high or low:high:count")
    return values


def sizes(text: str) -> list[float]:
    values = numbers(text)
    return list(dict.fromkeys(map(round, values))) if ":" in text else values


def seed(text: str) -> int:
    # JAX gives other seeds different keys in float32 and float64.
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer from 0 to 2^32 - 1")
    return int(text)


def load_problems(reference: str) -> Any:
    """The `Problem`, or dict of them, that `file.py:name` is or returns."""
    file, _, name = reference.rpartition(":")
    path = Path(file).expanduser()
    if not path.is_file():
        raise ValueError(f"--problem {reference!r} is not file.py:name, for a file that exists")
    # As when Python runs the file itself, so that it can import its neighbours.
    sys.path.insert(0, str(path.resolve().parent))
    try:
        found = runpy.run_path(str(path)).get(name)
        found = found() if callable(found) else found
    except Exception as error:
        raise ValueError(f"--problem {reference} raised {type(error).__name__}: {error}") from None
    if not isinstance(found, Problem | Mapping):
        raise ValueError(
            f"--problem: {file} has no Problem, or function that returns one, named {name!r}"
        )
    if isinstance(found, Mapping) and not (
        found and all(isinstance(p, Problem) for p in found.values())
    ):
        raise ValueError(f"--problem: {name!r} must hold a Problem for each name, and at least one")
    return found


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "gpu"], help="default: a GPU if JAX finds one")


def join(
    platform: str | None, coordinator: str | None, processes: int | None, number: int | None
) -> None:
    """Start JAX on the chosen platform, alone or as one process of several."""
    if platform == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if (coordinator, processes, number) != (None, None, None):
        if coordinator is None or processes is None or number not in range(processes):
            raise ValueError("--coordinator, --processes and a --process-id below it go together")
        jax.distributed.initialize(
            coordinator,
            processes,
            number,
            cluster_detection_method="deactivate",
            # By default the coordinator would listen on every interface.
            coordinator_bind_address=coordinator,
            # A batch system may start the hosts far more than JAX's five minutes apart.
            initialization_timeout=3600,
        )
    if platform == "gpu" and jax.default_backend() != "gpu":
        raise ValueError(
            '--device gpu: JAX finds no GPU. Install JAX for it with pip install "jax[cuda13]", '
            'or "jax[cuda12]" for an older driver'
        )
