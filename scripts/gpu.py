"""Check a GPU and time it, within nine minutes. jaxcoef itself need not be installed.

    python scripts/gpu.py [section ...]    `jaxcoef check`, and then the table of speeds
    python scripts/gpu.py --tests          the tests that touch the device

Each section runs in a process of its own and has its own time, so one that hangs or fails costs
only itself. --toy runs the same code at sizes that a CPU takes in seconds.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOTAL_SECONDS = 530
# Most valuable first, each with its seconds. Time that a section leaves goes to the next.
SECTIONS = {
    "check": 210,
    "smooth": 50,
    "rough": 50,
    "small": 25,
    "long": 35,
    "plane": 60,
    "matrix-free": 50,
    "paths": 50,
}
DEVICE_TESTS = [
    "fit",
    "low_rank",
    "grid",
    "blocks",
    "centres",
    "derivatives",
    "errors",
    "sweep",
    "models",
    "kernels",
    "sampling",
]


def within(seconds, *words):
    """Run Python with these words, and say how it ended. Its workers are stopped with it."""
    paths = os.pathsep.join([str(ROOT), str(ROOT / "scripts"), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {
        "PYTHONPATH": paths,
        "PYTHONUNBUFFERED": "1",
        # Leave room on the card for PyTorch, and for other workers.
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    command = [sys.executable, *words]
    with subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            return "failed" if process.wait(seconds) else "ok"
        except subprocess.TimeoutExpired:
            return "ran out of time"
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


def run(commands):
    """Run each of `{name: (seconds, words)}` in turn, and return how each ended."""
    deadline, outcomes = time.monotonic(), {}
    for name, (seconds, words) in commands.items():
        started, deadline = time.monotonic(), deadline + seconds
        print(f"\n== {name}", flush=True)
        outcomes[name] = within(deadline - started, *words)
        print(f"== {name}: {outcomes[name]}, {time.monotonic() - started:.0f} s", flush=True)
    return outcomes


def sections(names, toy):
    share = TOTAL_SECONDS / sum(SECTIONS[name] for name in names)
    check = ["-m", "jaxcoef", "check", *(["sampling"] if toy else ["--device", "gpu"])]
    return {
        name: (
            SECTIONS[name] * share,
            check if name == "check" else ["-m", "benchmarks.gpu", name, *["--toy"] * toy],
        )
        for name in names
    }


def tests():
    files = [f"tests/test_{name}.py" for name in DEVICE_TESTS]
    # Compiling takes most of the time, and it runs on the host's cores. The workers share one
    # card's memory, so there are only a few.
    return {"tests": (TOTAL_SECONDS, ["-m", "pytest", "--maxprocesses=8", "--tb=short", *files])}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sections", nargs="*", help=", ".join(SECTIONS))
    parser.add_argument("--tests", action="store_true")
    parser.add_argument("--toy", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    ended = run(
        tests() if arguments.tests else sections(arguments.sections or SECTIONS, arguments.toy)
    )
    print("\n" + "; ".join(f"{name}: {outcome}" for name, outcome in ended.items()))
    sys.exit(set(ended.values()) != {"ok"})
