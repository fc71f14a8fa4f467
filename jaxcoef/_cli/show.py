"""Print a saved study, and draw it again."""

import argparse
from pathlib import Path

from .._fitting.model import Model
from .._studies.load import load
from . import demo, report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("study", type=Path, help="a .npz file")
    parser.add_argument(
        "--out", type=Path, help="the figure, .png, .pdf or .svg (default: a new .png)"
    )
    parser.add_argument("--csv", type=Path, help="also write every error to this file")
    parser.add_argument("--force", action="store_true", help="overwrite --out and --csv")


def run(arguments: argparse.Namespace) -> int:
    study = load(arguments.study)
    if isinstance(study, Model):
        raise ValueError(f"{arguments.study} holds a model, and show draws studies")
    if arguments.out and not arguments.out.suffix:
        arguments.out = arguments.out.with_suffix(".png")
    for path in arguments.out, arguments.csv:
        if path and path.exists() and not arguments.force:
            raise FileExistsError(f"{path} exists; pass --force to overwrite it")
    for name, arm in report.arms_of(study).items():
        info = arm.info
        versions = ", ".join(
            f"{package} {version}" for package, version in info["versions"].items()
        )
        print(f"{name}\n{info['problem']}".strip())
        print(f"key {info['key']}, {info['dtype']}, {info['device']}; {versions}\n{arm!r}\n")
    predictions = demo.predictions(study)
    print(report.exponents(study, predictions))
    names = (Path(f"{stem}.png") for stem in report.free_stems(arguments.study.stem))
    figure = arguments.out or next(name for name in names if not name.exists())
    report.draw(study, predictions, report.predicted(study, demo.problems_in(study)), figure)
    print(f"\nWrote {figure}")
    if arguments.csv:
        study.to_csv(arguments.csv)
        print(f"Wrote {arguments.csv}")
    return 0
