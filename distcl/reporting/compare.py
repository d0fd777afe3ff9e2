"""Compares finished runs: a table for each protocol, with a row for each group of seeds."""

import csv
import io
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tabulate import LATEX_ESCAPE_RULES, tabulate

from distcl.reporting import wording
from distcl.reporting.outputs import as_text, parquet_bytes
from distcl.settings.parsing import flatten
from distcl.store.run_folder import RunFolder

FIGURES = {
    "final_accuracy": "Final",
    "average_incremental_accuracy": "Average",
    "newest_task_accuracy": "Newest task",
    "forgetting": "Forgetting",
}
COSTS = ("seconds", "parameters", "stored_bytes")
HEADINGS = ["Run", "Seeds", *FIGURES.values(), "Val. final", "Val. average", "Time", "Parameters", "Stored bytes"]
MORE_LATEX_ESCAPES = str.maketrans({"±": r"$\pm$", "–": "--", "[": "{[}", "|": r"\textbar{}"})
"""Those that tabulate leaves out."""


@dataclass(frozen=True)
class Entry:
    config: dict[str, Any]
    """By dotted key, without the method's shortcuts."""
    summary: dict[str, Any]
    label: str = ""
    sees_old_data: bool = False

    @staticmethod
    def read(folder: RunFolder, label: str = "") -> "Entry":
        config = folder.described_config()
        keys = dict(flatten(config.model_dump(exclude={"method": set(config.method.shortcuts)})))
        return Entry(keys, folder.summary(), label, config.method.sees_old_data)

    def settings(self, *sections: str) -> dict[str, str]:
        return {key: str(value) for key, value in self.config.items() if key.split(".")[0] in sections}

    def protocol(self) -> tuple[Any, ...]:
        """The config alone does not tell: a folder's content can change, and an update names only its last data."""
        facts = sorted(self.summary["classes"]), self.summary["data_hash"], self.summary["inherited_tasks"]
        return self.settings("data", "scenario"), facts

    def recipe(self) -> tuple[Any, ...]:
        """The cluster changes nothing but the time, so its keys count only where a sweep varied them."""
        return self.settings("method"), re.findall(r" cluster\.\S+", self.label)

    def value(self, key: str) -> float | None:
        figures = self.summary["validation"] if key.startswith("validation_") else self.summary
        key = key.removeprefix("validation_")
        return figures["accuracy_matrix"][-1][-1] if key == "newest_task_accuracy" else figures[key]


@dataclass(frozen=True)
class Row:
    label: str
    entries: list[Entry]

    @property
    def main_figure(self) -> str:
        """An update has no test images of the earlier tasks."""
        return "newest_task_accuracy" if self.entries[0].summary["inherited_tasks"] else "final_accuracy"

    def statistics(self, key: str) -> tuple[float | None, float | None]:
        """The mean, and the sample standard deviation if there are several seeds."""
        values = [value for entry in self.entries if (value := entry.value(key)) is not None]
        if len(values) < len(self.entries):
            return None, None
        return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None

    def figure(self, key: str) -> str:
        mean, deviation = self.statistics(key)
        return "–" if mean is None else f"{100 * mean:.1f}" + ("" if deviation is None else f" ± {100 * deviation:.1f}")

    def cells(self) -> list[str]:
        seconds, *sizes = (self.statistics(key)[0] or 0 for key in COSTS)
        keys = [*FIGURES, "validation_final_accuracy", "validation_average_incremental_accuracy"]
        costs = [wording.duration(seconds), *(f"{size:,.0f}" for size in sizes)]
        return [self.label, str(len(self.entries)), *map(self.figure, keys), *costs]


class Comparison:
    SUFFIXES = (".html", ".md", ".csv", ".tex", ".parquet")

    def __init__(self, entries: list[Entry], unfinished: Sequence[str] = ()) -> None:
        self.unfinished = unfinished
        """The names of sweeps' runs that have no result."""
        protocols = _grouped(entries, Entry.protocol)
        self.tables: dict[str, list[Row]] = {}
        """By their protocol's description; the best final accuracy comes first."""
        for alike in protocols:
            first = alike[0]
            title = f"{first.config['data.source']}: {wording.protocol(first.summary)}"
            rivals = [group[0] for group in protocols if group[0].config["data.source"] == first.config["data.source"]]
            title = "; ".join([title, *_differences(first, rivals, "data", "scenario")])
            if title in self.tables:
                title += f" ({len(self.tables) + 1})"
            self.tables[title] = sorted(_rows(alike), key=lambda row: -(row.statistics(row.main_figure)[0] or 0))

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.tables.values() for row in rows]

    def headline(self) -> tuple[str, str]:
        """The first table's best row, and what it measures. An upper bound heads the page only if it is alone."""
        protocol, rows = next(iter(self.tables.items()))
        best = min(rows, key=lambda row: row.entries[0].sees_old_data)
        summary = best.entries[0].summary
        what = (
            f"on the newest task's {wording.images(summary)}" if summary["inherited_tasks"] else "after the last task"
        )
        among = "" if best is rows[0] else ", upper bounds aside"
        figure = wording.percent(best.statistics(best.main_figure)[0])
        return f"{best.label}: {figure}", f"The best test accuracy {what}{among}, on {protocol}."

    def warning(self) -> str:
        return f"Left out, as failed or unfinished: {', '.join(self.unfinished)}" if self.unfinished else ""

    def records(self) -> list[dict[str, Any]]:
        """Fractions from 0 to 1; each figure's deviation is under its name with `_std`."""
        records = []
        for protocol, rows in self.tables.items():
            for row in rows:
                record: dict[str, Any] = {"protocol": protocol, "run": row.label, "seeds": len(row.entries)}
                for key in [*FIGURES, *(f"validation_{key}" for key in FIGURES), *COSTS]:
                    record[key], record[f"{key}_std"] = row.statistics(key)
                records.append(record)
        return records

    def render(self, suffix: str) -> bytes:
        if suffix == ".parquet":
            return parquet_bytes(self.records())
        return {".html": self.html, ".md": self.markdown, ".csv": self.csv, ".tex": self.latex}[suffix]().encode()

    def html(self) -> str:
        from distcl.reporting import page, plots  # Matplotlib is slow to import

        charts = {}
        for title, rows in self.tables.items():
            curves = {row.label: [entry.summary["incremental_accuracy"] for entry in row.entries] for row in rows}
            charts[title] = plots.accuracy_curves(curves)
        return page.render("comparison", comparison=self, charts=charts, headings=HEADINGS)

    def markdown(self) -> str:
        def escape(text: str) -> str:
            return re.sub(r"([\\`*_\[\]<>|&#])", r"\\\1", text)

        return "\n".join(
            f"{escape(title)}\n\n" + wording.markdown_table(HEADINGS, [[*map(escape, row.cells())] for row in rows])
            for title, rows in self.tables.items()
        )

    def csv(self) -> str:
        text, records = io.StringIO(), self.records()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(records[0])
        writer.writerows([as_text(v) if isinstance(v, str) else v for v in record.values()] for record in records)
        return text.getvalue()

    def latex(self) -> str:
        """Needs the booktabs and graphicx packages."""
        lines = []
        for title, rows in self.tables.items():
            caption = title.translate(str.maketrans(LATEX_ESCAPE_RULES))
            cells, sides = [row.cells() for row in rows], ["left"] + ["right"] * (len(HEADINGS) - 1)
            table = tabulate(cells, HEADINGS, "latex_booktabs", disable_numparse=True, colalign=sides)
            lines += [r"\begin{table}", rf"\caption{{{caption}}}", r"\resizebox{\linewidth}{!}{%"]
            lines += [table + "}", r"\end{table}", ""]
        return "\n".join(lines).translate(MORE_LATEX_ESCAPES)


def _grouped(entries: list[Entry], key: Callable[[Entry], Any]) -> list[list[Entry]]:
    groups = defaultdict(list)
    for entry in entries:
        groups[repr(key(entry))].append(entry)
    return list(groups.values())


def _rows(entries: list[Entry]) -> Iterator[Row]:
    groups = _grouped(entries, Entry.recipe)
    for group in groups:
        first = group[0]
        label = first.label
        if not label or sum(other[0].label == label for other in groups) > 1:
            rivals = [other[0] for other in groups if other[0].config["method.name"] == first.config["method.name"]]
            label = " ".join([first.config["method.name"], *_differences(first, rivals, "method")])
        yield Row(label, list({entry.config["seed"]: entry for entry in group[::-1]}.values()))  # a seed's first run


def _differences(entry: Entry, rivals: list[Entry], *sections: str) -> list[str]:
    others = [rival.settings(*sections) for rival in rivals]
    differing = {k: v for k, v in entry.settings(*sections).items() if any(other.get(k) != v for other in others)}
    return [f"{key.removeprefix('method.')}={value}" for key, value in differing.items()]
