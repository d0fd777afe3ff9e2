"""What `evaluate` has found, as tables for the terminal and the page."""

from typing import Any

from distcl.reporting.wording import Table, percent

SHOWN_PAIRS = 10
NOTHING_SHARED = "The data has no class that both models know."


def tables(found: dict[str, Any]) -> list[Table]:
    """Those that have rows."""
    pairs = [[each["class"], each["label"], str(each["images"])] for each in found["confused"][:SHOWN_PAIRS]]
    unknown = [
        [name, each["taken_for"], percent(each["rejected"]), str(each["images"])]
        for name, each in found["unknown_classes"].items()
    ]
    every = [
        _accuracies(found),
        Table("The most frequent mistakes", ["Class", "Taken for", "Images"], pairs),
        Table("Classes that the model does not know", ["Unknown class", "Most like", "Rejected", "Images"], unknown),
    ]
    return [table for table in every if table.rows]


def verdict(found: dict[str, Any]) -> list[str]:
    """In sentences."""
    lines = []
    if found["images"]:
        lines.append(
            f"Accuracy is {percent(found['accuracy'])} on {found['images']:,} images of known classes. The mean "
            f"confidence is {percent(found['mean_confidence'])}, and the calibration error "
            f"{100 * found['calibration_error']:.1f} points."
        )
    if found["rejected"] is not None:
        lines.append(f"With --reject, {percent(found['rejected'])} of them would be taken for strangers.")
    if found["novelty_auroc"] is not None:
        lines.append(
            f"Novelty tells the unknown classes' images from them with an AUROC of {found['novelty_auroc']:.2f}."
        )
    if against := found.get("against"):
        change = f"accuracy went from {percent(against['before'])} to {percent(against['after'])}"
        lines.append(f"On the classes that both models know, {change}." if against["images"] else NOTHING_SHARED)
    return lines


def _accuracies(found: dict[str, Any]) -> Table:
    headings, entries = ["Class", "Accuracy", "Images"], list(found["per_class"].items())
    entries += [("All images", found)] if entries else []
    rows = [[name, percent(each["accuracy"]), str(each["images"])] for name, each in entries]
    if against := found.get("against"):
        headings += ["Before", "Change"]
        for name, row in zip(found["per_class"], rows):
            each = against["per_class"].get(name)
            row += [percent(each["before"]), f"{100 * (each['after'] - each['before']):+z.1f}"] if each else ["–", "–"]
    return Table("Accuracy by class", headings, rows)
