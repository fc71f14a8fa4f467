"""Rows of the benchmark as Markdown, and the chart of their ratios."""

import re
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
HEADER = (
    "| work | jaxcoef | against | ratio | target | floor | note |\n|---|--:|---|--:|---|--:|---|"
)


class Row(NamedTuple):
    work: str
    seconds: float
    # What it is compared with: a name and its seconds.
    peer: tuple[str, float] | None = None
    # The least speed-up; or, if `overhead`, the most cost as a multiple of the peer's.
    target: float | None = None
    overhead: bool = False
    # The most seconds.
    limit: float | None = None
    floor: float | None = None
    note: str = ""


def duration(seconds):
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def line(row):
    against = ratio = target = ""
    met = True
    if row.peer:
        against = f"{row.peer[0]}, {duration(row.peer[1])}"
        value = row.seconds / row.peer[1] if row.overhead else row.peer[1] / row.seconds
        ratio = f"{float(f'{value:.3g}'):g}×" + " the cost" * row.overhead
        if row.target:
            target = f"{'≤' if row.overhead else '≥'} {row.target:g}×"
            met = value <= row.target if row.overhead else value >= row.target
    if row.limit:
        target, met = f"≤ {duration(row.limit)}", row.seconds <= row.limit
    floor = duration(row.floor) if row.floor else ""
    cells = (
        row.work,
        duration(row.seconds),
        against,
        ratio,
        target + " **missed**" * (not met),
        floor,
        row.note,
    )
    return f"| {' | '.join(cells)} |"


def write(section, lines):
    start, end = f"<!-- {section} -->", "<!-- end -->"
    before, rest = PAGE.read_text().split(start)
    PAGE.write_text("\n".join([before + start, HEADER, *lines, end + rest.split(end, 1)[1]]))
    _chart()


def _chart():
    from matplotlib.figure import Figure

    rows = re.findall(
        r"^\| ([^|]+) \|[^|]+\|[^|]+\| ([\d.]+)× \| ≥ ([\d.]+)×", PAGE.read_text(), re.M
    )
    if not rows:
        return
    names, ratios, targets = zip(
        *((n, float(r), float(t)) for n, r, t in reversed(rows)), strict=True
    )
    figure = Figure(figsize=(8, 1 + 0.2 * len(rows)), layout="constrained")
    ax = figure.subplots()
    colors = ["tab:blue" if r >= t else "tab:orange" for r, t in zip(ratios, targets, strict=True)]
    ax.barh(range(len(rows)), [ratio - 1 for ratio in ratios], left=1, color=colors)
    ax.plot(targets, range(len(rows)), "k|", label="target")
    ax.set_yticks(range(len(rows)), names, fontsize="small")
    ax.set(xscale="log", xlabel="speed-up over the fastest peer", ylim=(-1, len(rows)))
    ax.legend(loc="upper right")
    figure.savefig(PAGE.with_suffix(".png"), dpi=100)
