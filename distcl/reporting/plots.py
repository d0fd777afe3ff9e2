"""The report's plots, each as SVG text."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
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
}


@contextmanager
def _drawing(svg: io.StringIO, x: str, y: str, height: float = 2.8) -> Iterator[Axes]:
    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(5.6, height))
        axes = figure.add_subplot(xlabel=x, ylabel=y)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
        yield axes
        if len(axes.get_legend_handles_labels()[0]) > 1:
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.65 / height), ncols=_columns(axes))
        figure.savefig(svg, format="svg", bbox_inches="tight", metadata={"Date": None, "Creator": None})


def _columns(axes: Axes) -> int:
    return max(1, 60 // (8 + max(map(len, axes.get_legend_handles_labels()[1]))))


def accuracy_curves(curves: dict[str, list[list[float | None]]]) -> str:
    """For each label, a curve for each seed: their mean, and a band of one standard deviation."""
    svg = io.StringIO()
    with _drawing(svg, "after task", "accuracy on all seen, %") as axes:
        for position, (label, seeds) in enumerate(curves.items()):
            values = 100 * np.array(seeds, float)
            mean, tasks = values.mean(0), range(values.shape[1])
            (line,) = axes.plot(tasks, mean, marker="osD^"[position // 10 % 4], markersize=4, label=f" {label}")
            if len(seeds) > 1:
                spread = values.std(0, ddof=1)
                axes.fill_between(tasks, mean - spread, mean + spread, color=line.get_color(), alpha=0.15, linewidth=0)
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
