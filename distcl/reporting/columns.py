"""The columns that a comparison's tables can have."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from distcl.errors import InputError, suggest


class Column(NamedTuple):
    heading: str
    key: str
    """In a comparison's records."""
    better: Literal["higher", "lower", None] = None
    """For a figure in percent; the other columns have no winner."""


COLUMNS = {
    "seeds": Column("Seeds", "seeds"),
    "final": Column("Final", "final_accuracy", "higher"),
    "average": Column("Average", "average_incremental_accuracy", "higher"),
    "newest": Column("Newest task", "newest_task_accuracy", "higher"),
    "forgetting": Column("Forgetting", "forgetting", "lower"),
    "transfer": Column("Backward transfer", "backward_transfer", "higher"),
    "val-final": Column("Val. final", "validation_final_accuracy", "higher"),
    "val-average": Column("Val. average", "validation_average_incremental_accuracy", "higher"),
    "time": Column("Time", "seconds"),
    "parameters": Column("Parameters", "parameters"),
    "stored": Column("Stored bytes", "stored_bytes"),
}
"""By their names for `--columns`."""


def columns_named(names: Sequence[str] | str) -> list[Column]:
    """No names stand for all."""
    wanted = [name.strip().lower() for name in (names.split(",") if isinstance(names, str) else names) if name.strip()]
    for name in wanted:
        if name not in COLUMNS:
            raise InputError(f"--columns: there is no column '{name}'; {suggest(name, COLUMNS)}")
    return [COLUMNS[name] for name in wanted or COLUMNS]
