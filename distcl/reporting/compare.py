"""Compares runs: a table for each protocol, with a row for each group of seeds."""

import csv
import dataclasses
import io
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from distcl.errors import InputError, suggest
from distcl.reporting import latex, wording
from distcl.reporting.columns import COLUMNS, Column
from distcl.reporting.outputs import as_text, parquet_bytes
from distcl.settings.parsing import flatten
from distcl.store.run_folder import RunFolder

FIGURES = ("final_accuracy", "average_incremental_accuracy", "newest_task_accuracy", "forgetting", "backward_transfer")
COSTS = ("seconds", "parameters", "stored_bytes")


@dataclass(frozen=True)
class Entry:
    config: dict[str, Any]
    """By dotted key, without the method's shortcuts."""
    summary: dict[str, Any]
    label: str = ""
    sees_old_data: bool = False
    path: str = ""

    @staticmethod
    def read(folder: RunFolder, summary: dict[str, Any], label: str = "") -> "Entry":
        config = folder.described_config()
        keys = dict(flatten(config.model_dump(exclude={"method": set(config.method.shortcuts)})))
        return Entry(keys, summary, label, config.method.sees_old_data, folder.location)

    def settings(self, *sections: str) -> dict[str, str]:
        return {key: str(value) for key, value in self.config.items() if key.split(".")[0] in sections}

    def protocol(self) -> tuple[Any, ...]:
        """The config alone does not tell: a folder's content can change, and an update names only its last data."""
        facts = sorted(self.summary["classes"]), self.summary["data_hash"], self.summary["inherited_tasks"]
        takes_a_part = self.config["scenario.classes"] or self.config["scenario.domains"]
        if takes_a_part and self.config["scenario.class_order"] == "shuffled":  # each seed takes another
            facts = [], None, self.summary["inherited_tasks"]
        progress = len(self.summary["accuracy_matrix"]), "unfinished" in self.summary
        return self.settings("data", "scenario"), facts, progress

    def recipe(self) -> tuple[Any, ...]:
        """The cluster changes nothing but the time, so its keys count only where a sweep varied them."""
        return self.settings("method"), re.findall(r" cluster\.\S+", self.label)

    def value(self, key: str) -> float | None:
        figures = self.summary["validation"] if key.startswith("validation_") else self.summary
        key = key.removeprefix("validation_")
        return figures["accuracy_matrix"][-1][-1] if key == "newest_task_accuracy" else figures.get(key)


@dataclass(frozen=True)
class Row:
    label: str
    entries: list[Entry]

    @property
    def main_figure(self) -> str:
        """An update has no test images of the earlier tasks."""
        return "newest_task_accuracy" if self.entries[0].summary["inherited_tasks"] else "final_accuracy"

    @property
    def is_a_bound(self) -> bool:
        return self.entries[0].sees_old_data

    def statistics(self, key: str) -> tuple[float | None, float | None]:
        """The mean, and the sample standard deviation if there are several seeds."""
        values = [value for entry in self.entries if (value := entry.value(key)) is not None]
        if len(values) < len(self.entries):
            return None, None
        return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None

    def cell(self, column: Column) -> str:
        if column.key == "seeds":
            return str(len(self.entries))
        mean, deviation = self.statistics(column.key)
        if mean is None:
            return "–"
        if column.better:
            return f"{100 * mean:z.1f}" + ("" if deviation is None else f" ± {100 * deviation:.1f}")
        return wording.duration(mean) if column.key == "seconds" else f"{mean:,.0f}"


class Comparison:
    """It shows itself in a notebook."""

    SUFFIXES = (".html", ".md", ".csv", ".tex", ".parquet", ".pdf", ".svg")

    def __init__(
        self, entries: list[Entry], unfinished: Sequence[str] = (), stopped: int = 0, by_validation: bool = False
    ) -> None:
        self.unfinished = unfinished
        """The names of runs that have no result."""
        self.stopped = stopped
        """How many trials a tuned sweep has stopped early."""
        self.by_validation, self.columns = by_validation, list(COLUMNS.values())
        protocols = _grouped(sorted(entries, key=lambda entry: "unfinished" in entry.summary), Entry.protocol)
        self.tables: dict[str, list[Row]] = {}
        """By their protocol's description; the best final accuracy comes first."""
        sources = {entry.config["data.source"] for entry in entries}
        for alike in protocols:
            first = alike[0]
            title = f"{_short_name(first.config['data.source'], sources)}: {wording.protocol(first.summary)}"
            rivals = [group[0] for group in protocols if group[0].config["data.source"] == first.config["data.source"]]
            title = "; ".join([title, *_differences(first, rivals, "data", "scenario")])
            if title in self.tables:
                title += f" ({len(self.tables) + 1})"
            self.tables[title] = sorted(_rows(alike), key=self._merit, reverse=True)

    @property
    def rows(self) -> list[Row]:
        return [row for rows in self.tables.values() for row in rows]

    def best_by_validation(self) -> Row:
        return max(self.rows, key=lambda row: row.statistics("validation_final_accuracy")[0] or 0)

    def rename(self, names: Mapping[str, str] | Iterable[str]) -> None:
        """`{"old": "new"}` or `["old=new"]`. A row's name may have equals signs of its own."""
        labels = [row.label for row in self.rows]
        if not isinstance(names, Mapping):
            texts = [names] if isinstance(names, str) else names
            names = dict(_old_and_new(text, labels) for text in texts)
        for old in names:
            if old not in labels:
                raise InputError(f"--name: no row is named '{old}'; {suggest(old, dict.fromkeys(labels))}")
        for rows in self.tables.values():
            rows[:] = [dataclasses.replace(row, label=names.get(row.label, row.label)) for row in rows]
            if len({row.label for row in rows}) < len(rows) and names:
                raise InputError("--name: two rows of one table would have the same name")

    def headline(self) -> tuple[str, str]:
        """The first table's best row, and what it measures. An upper bound heads the page only if it is alone."""
        protocol, rows = next(iter(self.tables.items()))
        best = min(rows, key=lambda row: row.is_a_bound)
        summary = best.entries[0].summary
        what = (
            f"on the newest task's {wording.images(summary)}" if summary["inherited_tasks"] else "after the last task"
        )
        among = "" if best is rows[0] else ", upper bounds aside"
        figure = wording.percent(best.statistics(best.main_figure)[0])
        which = (
            "The test accuracy of the best run on validation data," if self.by_validation else "The best test accuracy"
        )
        return f"{best.label}: {figure}", f"{which} {what}{among}, on {protocol}."

    def warning(self) -> str:
        return f"Left out, as failed or unfinished: {', '.join(self.unfinished)}" if self.unfinished else ""

    def as_text(self) -> list[wording.Table]:
        headings = ["Run", *(column.heading for column in self.columns)]
        return [
            wording.Table(title, headings, [[row.label, *map(row.cell, self.columns)] for row in rows])
            for title, rows in self.tables.items()
        ]

    def curves(self) -> dict[str, dict[str, list[list[float | None]]]]:
        """For each table and each row, every seed's accuracy after each task."""
        return {
            title: {row.label: [entry.summary["incremental_accuracy"] for entry in row.entries] for row in rows}
            for title, rows in self.tables.items()
        }

    def records(self) -> list[dict[str, Any]]:
        """Fractions from 0 to 1; each figure's deviation is under its name with `_std`."""
        records = []
        for protocol, rows in self.tables.items():
            for row in rows:
                record: dict[str, Any] = {"protocol": protocol, "run": row.label, "seeds": len(row.entries)}
                for key in [*FIGURES, *(f"validation_{key}" for key in FIGURES), *COSTS]:
                    record[key], record[f"{key}_std"] = row.statistics(key)
                records.append({key: value for key, value in record.items() if self._shows(key)})
        return records

    def render(self, suffix: str) -> bytes:
        if suffix == ".parquet":
            return parquet_bytes(self.records())
        if suffix in (".pdf", ".svg"):
            from distcl.reporting import plots  # Matplotlib is slow to import

            return plots.paper_figure(self.curves(), suffix[1:])
        return {".html": self.html, ".md": self.markdown, ".csv": self.csv, ".tex": self.latex}[suffix]().encode()

    def html(self) -> str:
        from distcl.reporting import page

        return page.render("comparison", comparison=self, sections=page.with_charts(self.as_text(), self.curves()))

    def _repr_html_(self) -> str:
        from distcl.reporting import page

        lines = filter(None, [self.warning()])
        return page.render("card", lines=lines, sections=page.with_charts(self.as_text(), self.curves()))

    def markdown(self) -> str:
        def escape(text: str) -> str:
            return re.sub(r"([\\`*_\[\]<>|&#])", r"\\\1", text)

        return "\n".join(
            f"{escape(title)}\n\n" + wording.markdown_table(headings, [[*map(escape, row)] for row in rows])
            for title, headings, rows in self.as_text()
        )

    def csv(self) -> str:
        text, records = io.StringIO(), self.records()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(records[0])
        writer.writerows([as_text(v) if isinstance(v, str) else v for v in record.values()] for record in records)
        return text.getvalue()

    def latex(self) -> str:
        texts = zip(self.as_text(), self.tables.values())
        return "\n".join(latex.table(*text, bold=set(self._winners(rows))) for text, rows in texts)

    def _winners(self, rows: list[Row]) -> Iterator[tuple[int, int]]:
        """The cells with a column's best figure, as it is shown. Upper bounds do not compete."""
        for position, column in enumerate(self.columns, 1):
            means = {number: row.statistics(column.key)[0] for number, row in enumerate(rows) if not row.is_a_bound}
            shown = {number: round(100 * mean, 1) for number, mean in means.items() if mean is not None}
            if column.better and len(shown) > 1:
                best = max(shown.values()) if column.better == "higher" else min(shown.values())
                yield from ((number, position) for number, value in shown.items() if value == best)

    def _merit(self, row: Row) -> float:
        return row.statistics("validation_" * self.by_validation + row.main_figure)[0] or 0

    def _shows(self, key: str) -> bool:
        """Whether the records have this key: all do, unless some columns were chosen."""
        chosen = ["protocol", "run", *(column.key for column in self.columns)]
        return self.columns == list(COLUMNS.values()) or key.removesuffix("_std") in chosen


def _short_name(source: str, all_sources: set[str]) -> str:
    """A path's last part, unless another ends the same."""
    name = PurePath(source).name
    return name if sum(PurePath(each).name == name for each in all_sources) == 1 else source


def _old_and_new(text: str, labels: list[str]) -> tuple[str, str]:
    if "=" not in text:
        raise InputError(f"--name {text}: write it as OLD=NEW")
    old = max((label for label in labels if text.startswith(f"{label}=")), key=len, default=text.rpartition("=")[0])
    return old, text[len(old) + 1 :]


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
