"""The plots of the README and the docs, as SVG files."""

import io
import statistics

import matplotlib
from matplotlib.figure import Figure

from benchmarks.tables.accuracy import DATA, POPULATIONS, SEARCHES, search_points
from benchmarks.tables.stored import values
from distcl.reporting.plots import STYLE

OURS, RIVAL, POSTER, FROZEN = "#1f6fb4", "#d9730d", "#2e8b57", "#777777"


def percents(name):
    return [100 * value for value in values(name, "final_accuracy")]


def population():
    figure = Figure(figsize=(9, 3), layout="constrained")
    for axes, (data, title) in zip(figure.subplots(1, 3), DATA.items()):
        runs = [percents(f"evocl/{data}-t5-{recipe}") for recipe in POPULATIONS.values()]
        means, spreads = [*map(statistics.fmean, runs)], [*map(statistics.stdev, runs)]
        axes.errorbar(list(POPULATIONS), means, spreads, marker="o", capsize=3, color=OURS, label="EvoCL, weighted")
        descent = statistics.fmean(percents(f"evocl/{data}-t5-adam"))
        axes.axhline(descent, color=RIVAL, linestyle="--", label="Adam on the same loss")
        axes.set(title=title, xscale="log", xlabel="Children a generation, λ")
        axes.set_xticks(list(POPULATIONS), [f"{size:,}" for size in POPULATIONS])
        axes.minorticks_off()
    figure.axes[0].set_ylabel("Final accuracy, %")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def search_time():
    figure = Figure(figsize=(6.4, 3.4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="Search time, CPU seconds", ylabel="Final accuracy, %")
    for (search, title), colour in zip(SEARCHES.items(), (OURS, POSTER, RIVAL)):
        points = search_points(search)
        seconds, accuracies = [each.seconds for each in points], [each.accuracy for each in points]
        spreads, label = [each.spread for each in points], title.replace("`", "")
        axes.errorbar(seconds, accuracies, spreads, marker="o", capsize=3, color=colour, label=label)
    frozen = statistics.fmean(percents("evocl/mnist-t5-frozen"))
    axes.axhline(frozen, color=FROZEN, linestyle=":", label="frozen extractor")
    axes.xaxis.set_major_formatter("{x:g}")
    figure.legend(loc="outside lower center", ncols=4, columnspacing=1)
    return figure


def svg(draw):
    with matplotlib.rc_context(STYLE | {"svg.hashsalt": "distcl", "svg.fonttype": "path"}):
        draw().savefig(text := io.StringIO(), format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


PLOTS = {"docs/population.svg": population, "docs/search-time.svg": search_time}
