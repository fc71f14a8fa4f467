"""Rows of the benchmark as Markdown, and the chart of their ratios."""

import re
from pathlib import Path
from typing import NamedTuple

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"
HEADER = (
    "| work | jaxcoef | against | ratio | target | floor | note |\n|---|--:|---|--:|---|--:|---|"
)

# The rows that the page opens with, under the names that they have there.
HEADLINES = {
    "sweep, smooth kernel, T up to 4096": "sweep, smooth, d = 1, T = 2^7 … 2^12",
    "sweep, rough kernel, d = 10, T up to 2048": "sweep, rough, d = 10, T = 2^7 … 2^11",
    "sweep, rough kernel, d = 2, T = 2^20": "sweep, Laplace, d = 2, T = 2^20",
    "fit, smooth kernel, T = 4096": "smooth, d = 1, T = 4096, 32 λ",
    "fit, rough kernel, d = 10, T = 4096": "rough, d = 10, T = 4096, 32 λ",
    "the same for one λ": "rough, d = 10, T = 4096, one λ",
    "the same at T = 64, for 32 λ": "rough, d = 10, T = 64, 32 λ",
    "leave-one-out, smooth kernel, T = 2000": "select, leave-one-out, T = 2000",
    "the regressor on 51,000 rows": "CoefficientRegressor, diamonds, 51,000 rows",
}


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
    _replace(section, [HEADER, *lines])
    summarize()


def _replace(section, lines):
    start, end = f"<!-- {section} -->", "<!-- end -->"
    before, rest = PAGE.read_text().split(start)
    PAGE.write_text("\n".join([before + start, *lines, end + rest.split(end, 1)[1]]))


def summarize():
    """Rewrite the opening table and its chart, from the rows further down the page."""
    from matplotlib.figure import Figure

    page, rows = PAGE.read_text(), {}
    for name, work in HEADLINES.items():
        cells = rf"^\| {re.escape(work)} \| ([^|]+) \| ([^|]+), [^|,]+ \| ([\d.]+)× \|"
        rows[name] = re.search(cells, page, re.M).groups()
    lines = [f"| {name} | {' | '.join(row)}× |" for name, row in rows.items()]
    _replace(
        "summary", ["| work | jaxcoef | fastest peer | speed-up |", "|---|--:|---|--:|", *lines]
    )

    figure = Figure(figsize=(8, 1 + 0.3 * len(rows)), layout="constrained")
    ax, ratios = figure.subplots(), [float(row[2]) for row in rows.values()]
    colors = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios]
    bars = ax.barh(list(rows), [ratio - 1 for ratio in ratios], left=1, color=colors)
    ax.bar_label(bars, [f"{ratio:g}×" for ratio in ratios], padding=3)
    ax.set(xscale="log", xlabel="speed-up over the fastest peer")
    ax.set_xlim(min(ratios) / 4, 4 * max(ratios))
    ax.axvline(1, color="k", linewidth=0.8)
    ax.invert_yaxis()
    figure.savefig(PAGE.with_suffix(".png"), dpi=100)
