"""`jaxcoef`: the commands, and one line for anything that goes wrong."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from .. import __version__
from . import check, rates, show, verify


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="jaxcoef", description="Coefficient-regularized kernel least squares.")
    parser.add_argument("--version", action="version", version=f"jaxcoef {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    for module in rates, show, verify, check:
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _say("warning", message)  # type: ignore[assignment]
            return arguments.run(arguments)
    except (ValueError, TypeError, IndexError, OSError, MemoryError) as error:
        _say("error", error)
        return 1
    except KeyboardInterrupt:
        _say("interrupted", "the same command resumes from where it stopped")
        return 130


def _say(kind: str, message: object) -> None:
    print(f"jaxcoef: {kind}: {' '.join(str(message).split())}", file=sys.stderr)
