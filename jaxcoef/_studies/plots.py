"""Figures of a study. `study` is a `Sweep` throughout; Matplotlib is imported on first use."""

from collections.abc import Mapping
from typing import Any

import numpy as np
lazy import matplotlib.pyplot as plt
lazy from matplotlib import cbook, cm, colors, lines

_SIZE, _LAM = "sample size $T$", r"$\lambda$"
_EDGE = "best λ at an end of the grid"
_MARKERS = "os^DvP"
_PARTS = "sample", "I", "II", "measure", "regularization"
_NORM = r"$\Vert f_{z,\lambda} - f_\rho \Vert_\rho$"


def plot(study: Any, ax: Any, kind: str, **options: Any) -> Any:
    if kind not in _KINDS:
        raise ValueError(f"kind must be one of {list(_KINDS)}, got {kind!r}")
    ax = ax or _new_axes()
    _KINDS[kind](study, ax, **options)
    return ax.figure


def plot_arms(
    studies: Mapping[str, Any], ax: Any, slopes: Mapping | None = None, **style: Any
) -> Any:
    ax = ax or _new_axes()
    _curves(dict(studies), ax, slopes, style)
    return ax.figure


def _new_axes() -> Any:
    return plt.subplots(figsize=(6, 4.2), layout="constrained")[1]


def legend(ax: Any) -> None:
    """Users' names stay text: no mathtext, and no hiding of those that start with `_`."""
    lines = [line for line in ax.lines if not line.get_label().startswith("_child")]
    for text, line in zip(
        ax.legend(lines, [""] * len(lines), fontsize="small").texts, lines, strict=True
    ):
        text.set(text=line.get_label(), parse_math=False)


def _label(study: Any, key: str) -> dict[str, Any]:
    """The name of what is drawn, as arguments of a label. A user's name for it stays text."""
    q, name = study.typical_quantile, study.info.get("shown")
    statistic = "mean" if q is None else "median" if q == 0.5 else f"{q:g} quantile of"
    return {key: f"{statistic} {name or _NORM}", "parse_math": name is None}


def _style(style: Mapping[str, Any], name: str, **defaults: Any) -> dict[str, Any]:
    """A user's options over the defaults. Each is one value, or a dict of them by name."""
    options = cbook.normalize_kwargs(dict(style), lines.Line2D)
    by_name = {k: v if isinstance(v, Mapping) else {name: v} for k, v in options.items()}
    return defaults | {k: values[name] for k, values in by_name.items() if name in values}


def _against_sizes(study: Any, ax: Any, slopes: Mapping | None = None, **style: Any) -> None:
    curves = {}
    for name in dict.fromkeys(study.names):
        part = study.schedule(name)
        several = part.lams.shape[1] > 1
        curves[name or ("best λ" if several else study.info.get("shown", "error"))] = part
    _curves(curves, ax, slopes, style)


def _curves(studies: dict[str, Any], ax: Any, slopes: Mapping | None, style: Mapping) -> None:
    """The best error of each study. A slope named like a curve passes through its end."""
    ends = {}
    if len(studies) > 1 and isinstance(label := style.get("label"), str):
        style = {**style, "label": {name: f"{label}, {name}" for name in studies}}
    for name, study in studies.items():
        order = np.argsort(study.sizes)
        best, sizes = (order, study.best_column[order]), study.sizes[order]
        # Markers tell the curves apart in print too.
        marker = _MARKERS[len(ax.collections) % len(_MARKERS)]
        options = _style(style, name, marker=marker, markersize=3.5, label=name)
        (line,) = ax.loglog(sizes, study.typical[best], **options)
        _mark_edges(ax, study, study.sizes, study.typical[np.arange(len(order)), study.best_column])
        low, high = study.interval()
        ax.fill_between(
            sizes, low[best], high[best], color=line.get_color(), alpha=0.2, linewidth=0
        )
        ends[name] = ends[options["label"]] = study.typical[best][-1], line.get_color()
    for name, exponent in (slopes or {}).items():
        end, color = ends.get(name, (min(end for end, _ in ends.values()), "0.4"))
        reference = end * (sizes / sizes[-1]) ** -float(exponent)
        label = f"{name}: slope −{float(exponent):.3f}"
        ax.loglog(sizes, reference, "--", color=color, linewidth=1, label=label)
    ax.set_xlabel(_SIZE)
    ax.set_ylabel(**_label(study, "ylabel"))
    legend(ax)


def _mark_edges(ax: Any, study: Any, x: np.ndarray, y: np.ndarray) -> None:
    """Cross out the sizes whose best `lam` is no optimum."""
    if (edge := study.at_edge).any():
        is_named = _EDGE in [line.get_label() for line in ax.lines]
        ax.plot(
            x[edge], y[edge], "kx", markersize=8, clip_on=False, label=None if is_named else _EDGE
        )


def _widest(study: Any) -> Any:
    """The schedule with the most columns."""
    study = study.schedule(max(study.names, key=study.names.count))
    if study.lams.shape[1] < 2:
        raise ValueError("this plot needs a grid of two lams or more")
    return study


def _against_lams(study: Any, ax: Any, label: str = "best λ", **style: Any) -> None:
    study, tinted = _widest(study), "color" in _style(style, "")
    shades = cm.ScalarMappable(
        colors.LogNorm(study.sizes.min(), study.sizes.max() * 1.001), "viridis"
    )
    for size, lams, *rows in zip(
        study.sizes, study.lams, study.typical, *study.interval(), strict=True
    ):
        order, color = np.argsort(lams), shades.to_rgba(size)
        typical, low, high = (row[order] for row in rows)
        (line,) = ax.loglog(lams[order], typical, **_style(style, "", color=color, linewidth=1.2))
        ax.fill_between(lams[order], low, high, color=line.get_color(), alpha=0.2, linewidth=0)
    best = np.asarray(study.best_lam), np.fmin.reduce(study.typical, 1)
    ax.plot(*best, ".", color=line.get_color() if tinted else "k", label=label)
    _mark_edges(ax, study, *best)
    ax.set_xlabel(_LAM)
    ax.set_ylabel(**_label(study, "ylabel"))
    if not tinted:
        ax.figure.colorbar(shades, ax=ax, label=_SIZE)
    legend(ax)


def _map(study: Any, ax: Any, **style: Any) -> None:
    study = _widest(study)
    if len(study.sizes) < 2:
        raise ValueError("the map needs two sizes or more")
    rows = np.argsort(study.sizes)
    cells = rows[:, None], np.argsort(study.lams[rows], 1)
    sizes = np.broadcast_to(study.sizes[:, None], study.lams.shape)
    mesh = ax.pcolormesh(
        sizes[cells], study.lams[cells], study.typical[cells], norm="log", shading="gouraud"
    )
    ax.loglog(
        study.sizes[rows],
        np.asarray(study.best_lam)[rows],
        **_style(style, "", marker="o", color="tab:red", markersize=3.5, label="best λ"),
    )
    _mark_edges(ax, study, study.sizes, np.asarray(study.best_lam))
    ax.set(
        xlabel=_SIZE,
        ylabel=_LAM,
        xlim=sizes[rows[[0, -1]], 0],
        ylim=(study.lams.min(), study.lams.max()),
    )
    ax.figure.colorbar(mesh, ax=ax).set_label(**_label(study, "label"))
    legend(ax)


def _parts(study: Any, ax: Any, along: np.ndarray, cells: tuple, style: Mapping) -> None:
    parts = {n: extra for n, extra in study.extras.items() if n.rpartition(": ")[2] in _PARTS}
    if not parts:
        raise ValueError("this plot needs a sweep with extras=[theory.Decomposition()]")
    ax.loglog(
        along, study.typical[cells], **_style(style, "total", color="k", linewidth=2, label="total")
    )
    for name, part in parts.items():
        if part.typical[cells].any():
            ax.loglog(along, part.typical[cells], "o-", markersize=3, linewidth=1, label=name)
    ax.set(ylabel=r"$L^2(\rho)$ norm")
    legend(ax)


def _parts_against_sizes(study: Any, ax: Any, **style: Any) -> None:
    order = np.argsort(study.sizes)
    _parts(study, ax, study.sizes[order], (order, study.best_column[order]), style)
    ax.set(xlabel=_SIZE)


def _parts_against_lams(study: Any, ax: Any, **style: Any) -> None:
    study, row = _widest(study), study.sizes.argmax()
    order = np.argsort(study.lams[row])
    _parts(study, ax, study.lams[row, order], (row, order), style)
    ax.set(xlabel=f"{_LAM}, at $T$ = {study.sizes[row]}")


_KINDS: dict[str, Any] = {
    "sizes": _against_sizes,
    "lams": _against_lams,
    "map": _map,
    "parts": _parts_against_sizes,
    "parts by lam": _parts_against_lams,
}
