"""Time every interface beside its fastest peer and the hardware's floor, checking accuracy.

    python scripts/benchmark.py [section ...] [--write]

With --write, the rows of those sections replace theirs in docs/benchmarks.md, and in its summary.
"""

import argparse
import importlib

import jax
from benchmarks import report

# Each is a function of its name in this module, which is imported late: a process that runs an
# earlier release imports this file too.
SECTIONS = {
    "hardware": "tools",
    "paths": "fits",
    "cells": "fits",
    "interfaces": "fits",
    "sweeps": "sweeps",
    "grids": "grids",
    "dimensions": "dimensions",
    "drivers": "sweeps",
    "estimators": "estimators",
    "sampling": "estimators",
    "regressor": "regressor",
    "large": "large",
    "derivatives": "derivatives",
    "cold": "large",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    jax.config.update("jax_enable_x64", True)
    for name in arguments.sections or SECTIONS:
        print(f"\n{name}\n{report.HEADER}", flush=True)
        lines = []
        for row in getattr(importlib.import_module(f"benchmarks.{SECTIONS[name]}"), name)():
            lines.append(report.line(row))
            print(lines[-1], flush=True)
        if arguments.write:
            report.write(name, lines)
