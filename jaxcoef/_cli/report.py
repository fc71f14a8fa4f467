"""What the commands print and draw of a study."""

import io
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
lazy from matplotlib.figure import Figure

from .._core.files import atomically
from .._sampling.problem import Problem
from .._studies.comparison import Comparison
from .._studies.export import aligned
from .._studies.plots import legend
from .._studies.result import Sweep
from .._theory.predicted import predicted_error


class Prediction(NamedTuple):
    exponent: float
    label: str
    # At each size.
    bound: Any
    theorem: str = ""


# By problem, and then by schedule.
Predictions = dict[str, dict[str, Prediction]]


def arms_of(study: Sweep | Comparison) -> dict[str, Sweep]:
    return dict(study) if isinstance(study, Comparison) else {"": study}


def free_stems(stem: str) -> Iterator[Path]:
    yield Path(stem)
    for number in range(2, 10**6):
        yield Path(f"{stem}-{number}")


def exponents(study: Sweep | Comparison, predictions: Predictions) -> str:
    """Measured exponents, over all sizes and over the larger half, beside the predicted ones."""
    sizes = sorted(study.sizes.tolist())
    if len(sizes) < 2:
        return "An exponent needs two sizes or more."
    windows = {"all T": (None, None)}
    if len(sizes) >= 6:
        # A fit through a drift's transient overstates the rate.
        windows[f"T >= {sizes[len(sizes) // 2]}"] = sizes[len(sizes) // 2], None
    rows = [["problem", "lam", "predicted", *windows]]
    note = ""
    for arm, part in arms_of(study).items():
        for name in dict.fromkeys(part.names):
            if (edge := part.schedule(name).at_edge).any():
                place, left_out = f"{arm}: " * bool(arm), part.sizes[edge].tolist()
                note += f"\n{place}T = {left_out} left out; the best lam is at an end of the grid."
            predicted = predictions.get(arm, {}).get(name)
            measured = [_rate(part, name, window) for window in windows.values()]
            rows.append(
                [arm, name or "best on grid", predicted.label if predicted else "-", *measured]
            )
    body = aligned(rows if isinstance(study, Comparison) else [row[1:] for row in rows], left=2)
    return f"Exponent e in error ~ T^-e, with 95% intervals\n{body}{note}"


def _rate(study: Sweep, name: str, window: tuple) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):
            return str(study.rate(name, window=window))
    except ValueError:
        return "-"


def predicted(study: Sweep | Comparison, problems: Mapping[Any, Problem]) -> dict[str, np.ndarray]:
    """The errors that the theory gives for each arm. It prints how near they are, or why not."""
    errors = {}
    for name, problem in problems.items():
        arm, start = arms_of(study)[str(name)], f"{name}: " * (name != "")
        try:
            with warnings.catch_warnings(action="ignore"):
                errors[str(name)] = found = predicted_error(problem, arm.sizes, arm.lams)
        except (ValueError, TypeError) as refusal:
            print(f"{start}predicted_error is not drawn; {refusal}")
            continue
        misses = np.abs(found - arm.mean) / np.maximum(arm.mean, 1e-300)
        if len(misses := misses[~np.isnan(misses)]):
            print(
                f"{start}predicted_error serves {len(misses)} of {found.size} entries, "
                f"with a median difference of {np.median(misses):.1%}"
            )
    return errors


def _draw_predicted(study: Sweep, errors: np.ndarray, by_size: Any, by_lam: Any) -> None:
    names = np.array(study.names)
    for number, name in enumerate(dict.fromkeys(study.names)):
        best = errors[:, names == name][np.arange(len(errors)), study.schedule(name).best_column]
        by_size.plot(study.sizes, best, "k+", markersize=7, label=None if number else "predicted")
    legend(by_size)
    if by_lam:
        widest = names == max(study.names, key=study.names.count)
        order = np.argsort(study.lams[:, widest])
        lams, rows = (np.take_along_axis(v[:, widest], order, 1).T for v in (study.lams, errors))
        by_lam.plot(lams, rows, "k:", linewidth=0.8)[0].set_label("predicted")
        legend(by_lam)


def draw(
    study: Sweep | Comparison, predictions: Predictions, errors: dict[str, np.ndarray], path: Path
) -> None:
    """A row for each problem: the error against T; against lam; and beside its bounds."""
    arms = arms_of(study)
    names = next(iter(arms.values())).names
    has_grid = len(set(names)) < len(names)
    has_bounds = any(p.bound is not None for known in predictions.values() for p in known.values())
    columns = 1 + has_grid + has_bounds
    figure = Figure(figsize=(5 * columns, 4 * len(arms)), layout="constrained")
    axes = figure.subplots(len(arms), columns, squeeze=False, sharey="col")
    for (arm, part), row in zip(arms.items(), axes, strict=True):
        known = predictions.get(arm, {})
        part.plot(row[0], slopes={name: p.exponent for name, p in known.items()})
        if has_grid:
            part.plot(row[1], "lams")
        if arm in errors:
            _draw_predicted(part, errors[arm], row[0], has_grid and row[1])
        if has_bounds:
            part.plot(row[-1])
            order = part.sizes.argsort()
            for line in list(row[-1].lines):
                name = line.get_label()
                if name in known and known[name].bound is not None:
                    curve = part.sizes[order], known[name].bound[order]
                    row[-1].plot(
                        *curve, ":", color=line.get_color(), label=f"bound of {known[name].theorem}"
                    )
            legend(row[-1])
        for ax in row:
            ax.set_title(arm, parse_math=False)
    if any(predictions.values()):
        # Room for the long legend.
        axes[0, 0].set_ylim(bottom=axes[0, 0].get_ylim()[0] / 4)
    figure.savefig(image := io.BytesIO(), format=path.suffix[1:], dpi=110)
    with atomically(path) as file:
        file.write(image.getvalue())
