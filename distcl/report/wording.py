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


def figures(summary: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Each figure's name, and its value on test and on validation data."""
    keys = ("final_accuracy", "average_incremental_accuracy", "forgetting")
    return [(k.replace("_", " ").capitalize(), percent(summary[k]), percent(summary["validation"][k])) for k in keys]


def cost(summary: dict[str, Any]) -> str:
    sizes = f"{summary['parameters']:,} parameters, {summary['stored_bytes']:,} stored bytes"
    return f"{sizes}, {duration(summary['seconds'])}"
