"""How the terminal and the page put a run's figures."""

from typing import Any, NamedTuple

from tabulate import tabulate

NOTICEABLE_LOSS = 0.03


class Table(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]


def percent(fraction: float | None) -> str:
    return "–" if fraction is None else f"{100 * fraction:z.1f}%"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def protocol(summary: dict[str, Any]) -> str:
    tasks, ids = len(summary["accuracy_matrix"]), "given" if summary["task_ids"] else "withheld"
    stage = " so far (unfinished)" if "unfinished" in summary else ""
    domains = f" from {len(set(summary['domains']))} domains" if len(set(summary.get("domains", ()))) > 1 else ""
    learned = f"{len(summary['classes'])} classes{domains} in {tasks} task{'s' * (tasks > 1)}"
    return f"{learned}{stage}, task ids {ids} at test time"


def images(summary: dict[str, Any]) -> str:
    return f"{summary['test_images']:,} test image{'s' * (summary['test_images'] != 1)}"


def headline(summary: dict[str, Any]) -> tuple[str, str]:
    """A run's one figure, with what it covers, and what that means."""
    if summary.get("edited") and not summary["test_images"]:
        return "edited", "The classes have been edited since it was measured; `distcl evaluate` measures it again."
    if not summary["test_images"]:
        return "no test images", (
            "No image was held out for the test, so there is no accuracy to give; `distcl evaluate` measures it."
        )
    if not summary["inherited_tasks"]:
        return percent(summary["final_accuracy"]), f"Accuracy on all {images(summary)}, after the last task."
    return f"{percent(summary['accuracy_matrix'][-1][-1])} on the newest task's {images(summary)}", (
        f"This figure covers only the {images(summary)} of the update's own data. A run keeps no test images, so "
        "the earlier data was not tested again; `distcl evaluate` measures all classes."
    )


def figures(summary: dict[str, Any]) -> list[tuple[str, str, str]]:
    """Each figure's name, and its value on test and on validation data."""
    both = summary, summary["validation"]
    keys = ["final_accuracy", "average_incremental_accuracy", "forgetting", "backward_transfer"]
    keys += [key for key in ("promotion", "base_forgetting") if key in summary]
    rows = {key.replace("_", " ").capitalize(): [each.get(key) for each in both] for key in keys}
    if summary["inherited_tasks"]:  # no other figure can cover the earlier data
        rows = {"Accuracy on the newest task": [each["accuracy_matrix"][-1][-1] for each in both]}
    return [(name, percent(test), percent(validation)) for name, (test, validation) in rows.items()]


def changes(summary: dict[str, Any]) -> list[Table]:
    """What an update did."""
    if not summary["changes"]:
        return []
    new, losses = _new_classes(summary["changes"]["new_classes"]), _losses(summary["changes"]["expected_loss"])
    tables = [
        Table("What the update brought", ["New class", "Most like", "Taken for it"], new),
        Table("What it may cost, on images like those learned", ["Old class", "Expected loss, in points"], losses),
    ]
    return [table for table in tables if table.rows]


def _new_classes(classes: list[dict[str, Any]]) -> list[list[str]]:
    found = sorted(classes, key=lambda each: -(each["share"] or 0))
    return [[each["name"], each["resembles"] or "–", percent(each["share"])] for each in found]


def _losses(losses: dict[str, float]) -> list[list[str]]:
    rows = [(name, loss) for name, loss in sorted(losses.items(), key=lambda item: -item[1]) if loss >= NOTICEABLE_LOSS]
    overall = [("All old classes", sum(losses.values()) / len(losses))] if losses else []
    return [[name, f"{100 * loss:z.1f}"] for name, loss in rows + overall]


def markdown_table(headings: list[str], rows: list[list[str]]) -> str:
    return tabulate(rows, headings, "github", disable_numparse=True) + "\n"


def cost(summary: dict[str, Any]) -> str:
    sizes = f"{summary['parameters']:,} parameters, {summary['stored_bytes']:,} stored bytes"
    return f"{sizes}, {duration(summary['seconds'])}"
