"""What a `summary.json` must hold to be read."""

from typing import Annotated, Any

from pydantic import BaseModel, Field

from distcl.errors import InputError
from distcl.store.folder import Folder
from distcl.store.migrations import FORMAT, upgrade_summary
from distcl.store.serialisation import DamagedError

Curve = Annotated[list[float | None], Field(min_length=1)]


class _Figures(BaseModel, strict=True):
    accuracy_matrix: Annotated[list[Curve], Field(min_length=1)]
    incremental_accuracy: Curve
    final_accuracy: float | None
    average_incremental_accuracy: float | None
    forgetting: float | None


class _Summary(_Figures):
    format: int
    method: str
    task_ids: bool
    inherited_tasks: int
    validation: _Figures
    classes: list[str]
    test_images: int
    data_hash: str | None
    model_hash: str | None
    parameters: int
    stored_bytes: int
    seconds: float
    calibrated: bool
    changes: dict[str, Any] | None


def read_summary(folder: Folder) -> dict[str, Any]:
    try:
        summary = upgrade_summary(folder.read_json("summary.json"))
        if summary["format"] <= FORMAT:
            _Summary.model_validate(summary)
            return summary
    except (InputError, LookupError, TypeError, ValueError):
        raise DamagedError(f"{folder.child('summary.json')} is damaged: `distcl resume` writes it again") from None
    raise InputError(f"{folder.location} has format {summary['format']}: upgrade distcl to open it")
