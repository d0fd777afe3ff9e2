"""Finds the labels and the splits among a table's columns, whether it holds its images or names their files."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from distcl.data.formats.naming import plain_split_of, split_of, split_of_file
from distcl.data.formats.readings import UNLABELLED, Content, Part, Request
from distcl.data.images import Pictures
from distcl.data.listing import File
from distcl.data.pixels import Picture
from distcl.errors import InputError, suggest

USUAL_NAMES = {
    "image": ("image", "file_name", "filename", "path", "id"),
    "label": ("label", "labels", "class"),
}
SPLIT_NAMES = {"split", "set", "subset", "data set", "dataset", "partition", "usage"}
REMARK_NAMES = {"remark", "note", "comment"}
MISSING = {"", "#N/A", "N/A", "n/a", "NA", "NaN", "nan", "NULL", "null"}
ROWS_TO_JUDGE_BY = 10
"""With fewer, a column of labels may have no repeats by chance."""


@dataclass(frozen=True)
class Table:
    file: File
    images: Sequence[Picture]
    rows: list[str]
    """Where each row is, for messages."""
    columns: dict[str, list[object]]
    """All but the images'."""
    numbered: dict[str, list[str]] = field(default_factory=dict)
    """The classes that a column's integers stand for."""


def content_of(tables: list[Table], request: Request) -> Content:
    """The training table says which column holds the labels. A table that lacks it is unlabelled."""
    first = max(tables, key=lambda table: (split_of_file(table.file) == "train", len(table.columns)))
    column = _label_column(first, request.config.label_column)
    order, parts = first.numbered.get(column, request.numbered), []
    for table in tables:
        if column in table.columns:
            own = column
        elif table.columns.keys() <= first.columns.keys():
            own = None
        else:
            own = _label_column(table, request.config.label_column)
        if own is None or all(map(_is_missing, table.columns[own])):
            names = [UNLABELLED] * len(table.rows)
        else:
            names = class_names(table.columns[own], table.numbered.get(own, order), table.rows, request.expected)
        origins = [image.path if isinstance(image, File) else row for image, row in zip(table.images, table.rows)]
        pictures, rows = Pictures(table.images, names, origins), defaultdict(list)
        for row, place in enumerate(_places(table, own, names)):
            rows[place].append(row)
        parts += [Part(name, split, pictures.select(found)) for (name, split), found in rows.items()]
    images = (image for table in tables for image in table.images if isinstance(image, File))
    return Content(parts, {*images, *(table.file for table in tables)}, order)


def has_labels(table: Table) -> bool:
    return bool(_label_columns(table))


def pick(file: File, what: str, columns: Collection[str], fitting: list[str], asked: str) -> str:
    """The column that was asked for, or the only one that fits, or among several the one with a usual name."""
    if asked:
        if asked not in fitting:
            raise InputError(f"data.{what}_column: {file.path} has no {what}s in '{asked}'; {suggest(asked, fitting)}")
        return asked
    if not fitting:
        raise InputError(f"{file.path} has no {what}s among its columns ({', '.join(columns)}): set data.{what}_column")
    usual = [name for wanted in USUAL_NAMES[what] for name in fitting if name.lower() == wanted]
    if len(fitting) > 1 and not usual:
        raise InputError(f"{file.path} could have its {what}s in {' or '.join(fitting)}: set data.{what}_column")
    return (usual or fitting)[0]


def class_names(
    labels: Sequence[object], numbered: Sequence[str], rows: Sequence[str], expected: Collection[str] = ()
) -> list[str]:
    """A label may be text, an integer or a whole float."""
    names: dict[object, str] = {}
    for label, row in zip(labels, rows):
        if label in names:
            continue
        if _is_missing(label) and label not in expected:
            raise InputError(f"{row}: the label is missing" + (f" ('{label}')" if label and label == label else ""))
        if isinstance(label, float) and not label.is_integer():
            raise InputError(f"{row}: the label {label} is not a whole number, so it names no class")
        number = int(label) if isinstance(label, int | float) and not isinstance(label, bool) else None
        if number is None:
            text = label.decode(errors="surrogateescape") if isinstance(label, bytes) else str(label)
            names[label] = unicodedata.normalize("NFC", text.strip())
        elif not numbered or number == -1:
            names[label] = str(number)
        elif 0 <= number < len(numbered):
            names[label] = numbered[number]
        else:
            raise InputError(f"{row}: label {number} has no class name")
    if all(re.fullmatch(r"-?\d+(\.0)?", name) for name in names.values()):  # integers that pandas wrote as floats
        names = {label: name if name in expected else name.removesuffix(".0") for label, name in names.items()}
    return [names[label] for label in labels]


def _is_missing(label: object) -> bool:
    if isinstance(label, str):
        return label.strip() in MISSING
    return label is None or (isinstance(label, float) and math.isnan(label))


def _label_column(table: Table, asked: str) -> str:
    return pick(table.file, "label", table.columns, list(table.columns) if asked else _label_columns(table), asked)


def _label_columns(table: Table) -> list[str]:
    """Those that could hold classes: not the splits or remarks, and not ids or captions, which never repeat."""
    if table.numbered:
        return list(table.numbered)
    split, fitting = _split_column(table), []
    for name, values in table.columns.items():
        repeats = len(values) < ROWS_TO_JUDGE_BY or len(set(values)) < len(values)
        free_text = name.lower().removesuffix("s") in REMARK_NAMES and len(table.columns) > 1
        possible = repeats and name != split and not free_text and not all(map(_is_missing, values))
        if possible or name.lower() in USUAL_NAMES["label"]:
            fitting.append(name)
    return fitting


def _split_column(table: Table) -> str | None:
    for name, values in table.columns.items():
        distinct = {str(value) for value in values}
        if name.lower() in SPLIT_NAMES and any(map(split_of, distinct)):
            return name
        flags = {value.lower() for value in distinct} <= {"0", "1", "true", "false"}
        if (flags and split_of(name)) or all(map(plain_split_of, distinct)):
            return name
    return None


def _places(table: Table, label_column: str | None, names: list[str]) -> list[tuple[str, str | None]]:
    """For each row, what gives its split, and that split: a column, the table's name, or the image's folder."""
    column = _split_column(table)
    if column is not None and column != label_column:
        places = {value: _flagged(column, value) or split_of(str(value)) for value in set(table.columns[column])}
        return [(f"{table.file.path}'s {column} '{value}'", places[value]) for value in table.columns[column]]
    own = split_of_file(table.file)
    found = []
    for image, name in zip(table.images, names):
        folders = image.parts[:-1] if isinstance(image, File) and not own else ()
        placed = [each for each in folders if plain_split_of(each) and each != name]
        found.append((f"{placed[-1]}/", plain_split_of(placed[-1])) if placed else (table.file.path, own))
    return found


def _flagged(column: str, value: object) -> str | None:
    """For a column such as `is_valid` or `is_train`."""
    split, flag = split_of(column), str(value).lower()
    if split is None or flag not in ("0", "1", "true", "false"):
        return None
    if flag in ("1", "true"):
        return split
    return "test" if split == "train" else "train"
