"""How the terminal and the page put a run's figures."""

from typing import Any


def percent(fraction: float | None) -> str:
    return "–" if fraction is None else f"{100 * fraction:.1f}%"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def protocol(summary: dict[str, Any]) -> str:
    tasks, ids = len(summary["accuracy_matrix"]), "given" if summary["task_ids"] else "withheld"
    return f"{len(summary['classes'])} classes in {tasks} task{'s' * (tasks > 1)}, task ids {ids} at test time"


def headline(summary: dict[str, Any]) -> tuple[str, str]:
    """A run's one figure, and what it measures."""
    if summary["final_accuracy"] is not None:
        return percent(summary["final_accuracy"]), "Accuracy on all test images, after the last task."
    return percent(summary["accuracy_matrix"][-1][-1]), (
        "Accuracy on the newest task's test images, among all classes. A run keeps no test images, so figures "
        "that need the earlier tasks' are missing; `distcl evaluate` measures them."
    )


def figures(summary: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Each figure's name, and its value on test and on validation data."""
    both = summary, summary["validation"]
    keys = ["final_accuracy", "average_incremental_accuracy", "forgetting"]
    keys += [key for key in ("promotion", "base_forgetting") if key in summary]
    rows = {key.replace("_", " ").capitalize(): [each.get(key) for each in both] for key in keys}
    if summary["inherited_tasks"]:
        rows = {"Accuracy on the newest task": [each["accuracy_matrix"][-1][-1] for each in both]} | rows
    return [(name, percent(test), percent(validation)) for name, (test, validation) in rows.items()]


def markdown_table(headings: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(cells)} |\n" for cells in [headings, ["---"] * len(headings), *rows])


def cost(summary: dict[str, Any]) -> str:
    sizes = f"{summary['parameters']:,} parameters, {summary['stored_bytes']:,} stored bytes"
    return f"{sizes}, {duration(summary['seconds'])}"
