"""What names tell: a file's split, the column to read, and a label's class."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from distcl.errors import InputError, suggest

SPLITS = {"train": "train|training", "validation": "val|valid|validation", "test": "test|testing|t10k"}


def split_of(name: str) -> str:
    found = (split for split, words in SPLITS.items() if re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower()))
    return next(found, "train")


def pick(file: Path, what: str, columns: list[str], fitting: list[str], asked: str) -> str:
    """The column that was asked for, or the only one that fits, or among several the one called `what`."""
    if asked:
        matches = [name for name in fitting if name == asked or (file.suffix == ".npz" and name.startswith(asked))]
        if not matches:
            raise InputError(f"data.{what}_column: {file} has no {what}s in '{asked}'; {suggest(asked, fitting)}")
        return matches[0]
    if len(fitting) == 1 or what in fitting:
        return what if what in fitting else fitting[0]
    if not fitting:
        raise InputError(f"{file} has no {what}s among its columns: {', '.join(columns)}")
    raise InputError(f"{file} could have its {what}s in {' or '.join(fitting)}: set data.{what}_column")


def name_labels(labels: np.ndarray, names: Sequence[str], file: Path) -> np.ndarray:
    if labels.dtype.kind == "f":
        if (labels % 1 != 0).any():
            raise InputError(f"{file}, row {np.argmax(labels % 1 != 0)}: the label is missing or not a whole number")
        labels = labels.astype(np.int64)
    if labels.dtype.kind not in "iu":
        text = np.char.decode(labels) if labels.dtype.kind == "S" else labels.astype(str)
        if (blank := np.char.strip(text) == "").any():
            raise InputError(f"{file}, row {blank.argmax()}: the label is missing")
        return np.array([unicodedata.normalize("NFC", name) for name in text])
    if not names:
        return labels.astype(str)
    if (outside := (labels < 0) | (labels >= len(names))).any():
        raise InputError(f"{file}, row {outside.argmax()}: label {labels[outside.argmax()]} has no class name")
    return np.array(names)[labels]
