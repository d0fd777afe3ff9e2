"""The report's plots, each as SVG text, and the figure for a paper."""

import io
import math
import re
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from distcl.settings import Chart

STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,  # labels are users' text
    "font.size": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.markersize": 4,
}
PAPER_STYLE = {
    "font.size": 8,
    "lines.linewidth": 1.1,
    "lines.markersize": 3,
    "pdf.fonttype": 42,
    "svg.fonttype": "path",
}
"""Many publishers refuse Matplotlib's usual Type 3 fonts."""
CURVE_AXES = ("tasks learned", "accuracy on all seen, %")
MARKERS = "osD^vPX"
MOST_NAMES, LONGEST_NAME = 100, 24
COLUMN_INCHES, PAPER_LINE = 3.3, 50
"""The width of a paper's column, and the characters that fit in it."""

Curves = dict[str, list[list[float | None]]]
"""For each label, each seed's accuracy after every task."""


@contextmanager
def _styled(changes: Mapping[str, object] = {}) -> Iterator[None]:
    with matplotlib.rc_context(STYLE | dict(changes)), warnings.catch_warnings():  # type: ignore[arg-type]
        if changes is not PAPER_STYLE:  # a page's text is drawn by the browser, with its own fonts
            warnings.filterwarnings("ignore", "Glyph")
        yield


@contextmanager
def _drawing(svg: io.StringIO, x: str, y: str, height: float = 2.8) -> Iterator[Axes]:
    with _styled():
        figure = Figure(figsize=(5.6, height))
        axes = figure.add_subplot(xlabel=x, ylabel=y)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        yield axes
        if len(axes.get_legend_handles_labels()[0]) > 1:
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.65 / height), ncols=_columns(axes))
        figure.savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None, "Creator": None})


def _columns(axes: Axes) -> int:
    return max(1, 60 // (8 + max(map(len, axes.get_legend_handles_labels()[1]))))


def accuracy_curves(curves: Curves) -> str:
    svg = io.StringIO()
    with _drawing(svg, *CURVE_AXES) as axes:
        _draw_curves(axes, curves)
    return svg.getvalue()


def paper_figure(panels: dict[str, Curves], kind: str) -> bytes:
    """A PDF or SVG as wide as a paper's column, with a panel for each protocol. One alone is left to its caption."""
    with _styled(PAPER_STYLE):
        figure, file = Figure(layout="constrained"), io.BytesIO()
        titles = [textwrap.fill(title, PAPER_LINE) if len(panels) > 1 else "" for title in panels]
        heights = [_panel_height(title, curves) for title, curves in zip(titles, panels.values())]
        figure.set_size_inches(COLUMN_INCHES, sum(heights))
        parts = figure.subfigures(len(panels), squeeze=False, height_ratios=heights)[:, 0]
        for title, curves, part in zip(titles, panels.values(), parts):
            axes = part.add_subplot(xlabel=CURVE_AXES[0].capitalize(), ylabel=CURVE_AXES[1].capitalize())
            part.suptitle(title, fontsize=8)
            axes.xaxis.set_major_locator(MaxNLocator(10, integer=True, min_n_ticks=1))
            axes.grid(axis="y", color="0.92")
            _draw_curves(axes, {textwrap.fill(label, PAPER_LINE - 8): seeds for label, seeds in curves.items()})
            part.legend(loc="outside lower center", ncols=_legend_columns(curves), columnspacing=1)
        undated = {"CreationDate": None} if kind == "pdf" else {"Date": None}
        figure.savefig(file, format=kind, metadata=undated)
    return file.getvalue()


def _legend_columns(curves: Curves) -> int:
    return max(1, PAPER_LINE // (8 + max(map(len, curves))))


def _panel_height(title: str, curves: Curves) -> float:
    """In inches: the axes, and the lines of the title and the legend."""
    legend = sum(len(textwrap.wrap(label, PAPER_LINE - 8)) for label in curves) / _legend_columns(curves)
    return 2.2 + 0.16 * (len(title.splitlines()) + math.ceil(legend))


def _draw_curves(axes: Axes, curves: Curves) -> None:
    """The seeds' mean, and a band of one standard deviation. Markers tell the lines apart in grey print too."""
    for position, (label, seeds) in enumerate(curves.items()):
        values = 100 * np.array(seeds, float)
        mean, tasks = values.mean(0), range(1, values.shape[1] + 1)
        marks = {"marker": MARKERS[position % len(MARKERS)], "markevery": math.ceil(len(tasks) / 20)}
        (line,) = axes.plot(tasks, mean, label=f" {label}", **marks)  # type: ignore[arg-type]
        if len(seeds) > 1:
            spread = values.std(0, ddof=1)
            axes.fill_between(tasks, mean - spread, mean + spread, color=line.get_color(), alpha=0.15, linewidth=0)


def confusion(shares: np.ndarray, classes: list[str]) -> str:
    """`shares` of each row's images, where a cell may stand for several classes. Of very many, only some are named."""
    named = range(0, len(classes), math.ceil(len(classes) / MOST_NAMES))
    names = [classes[label][:LONGEST_NAME] + "…" * (len(classes[label]) > LONGEST_NAME) for label in named]
    with _styled({"font.size": 7}):
        figure, svg = Figure(figsize=(1.5 + 0.11 * len(named),) * 2), io.StringIO()
        axes, edges = figure.add_axes((0, 0, 1, 1)), (-0.5, len(classes) - 0.5)
        axes.imshow(np.sqrt(shares), "Blues", vmin=0, vmax=1, interpolation="none", extent=(*edges, *edges[::-1]))
        axes.set_xticks(named, names, rotation=90)
        axes.set_yticks(named, names)
        axes.tick_params(length=2)
        figure.savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None, "Creator": None})
    return svg.getvalue()


def metric_chart(chart: Chart, metrics: Sequence[Sequence[Any]]) -> str | None:
    """Tasks follow each other along one axis. None if the run has no such metrics."""
    rows = [row for row in metrics if row[2] in chart.names and re.fullmatch(chart.unit, row[1])]
    if not rows:
        return None
    lengths = {task: step + 1 for task, _, _, step, _ in sorted(rows, key=lambda row: (row[0], row[3]))}
    starts = dict(zip(lengths, np.cumsum([0, *lengths.values()])))
    units, series = {row[1] for row in rows}, defaultdict(list)
    for task, unit, name, step, value in rows:
        telling = [part for part, choices in ((unit, units), (name, chart.names)) if len(choices) > 1]
        series[" ".join(telling)].append((starts[task] + step if chart.step else task, value))
    x = f"{chart.step}; tasks from {min(starts)} on, between the grey lines" if chart.step else "task"
    svg, marker = io.StringIO(), "o"
    if chart.step:
        marker = "." if chart.dots else ""
    with _drawing(svg, x, chart.names[0] if len(chart.names) == 1 else "") as axes:
        for label, points in series.items():
            axes.plot(*zip(*sorted(points)), marker=marker, linestyle="" if chart.dots else "-", label=label)
        for start in list(starts.values())[1:] if chart.step else ():
            axes.axvline(start - 0.5, color="0.8", linewidth=1, zorder=0)
        if chart.log:
            axes.set_yscale("log", nonpositive="mask")
            axes.yaxis.set_major_formatter("{x:g}")  # the default needs math text
            axes.yaxis.set_minor_formatter("{x:g}" if np.ptp(np.log10(axes.get_ylim())) < 1 else "")
        elif all(row[4] % 1 == 0 for row in rows):
            axes.yaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    return svg.getvalue()


def timeline(spans: Sequence[Sequence[Any]]) -> str:
    workers = sorted({span[0] for span in spans})
    svg = io.StringIO()
    with _drawing(svg, "seconds", "worker", min(6, 1 + 0.3 * len(workers))) as axes:
        for colour, work in enumerate(dict.fromkeys(span[1] for span in spans)):
            bars = [(worker, start, stop) for worker, name, start, stop in spans if name == work]
            rows, starts, stops = np.array(bars).T
            label = re.sub(r"(?<=.)([A-Z])", r" \1", work).lower()
            axes.hlines(rows, starts, stops, colors=f"C{colour}", linewidth=min(12, 200 / len(workers)), label=label)
        axes.yaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        axes.set(xlim=(0, None), ylim=(workers[-1] + 0.6, workers[0] - 0.6))
    return svg.getvalue()
