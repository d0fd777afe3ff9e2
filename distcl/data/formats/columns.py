"""Finds the labels and the splits among a table's columns, whether it holds its images or names their files."""

import dataclasses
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
from distcl.settings import DataConfig

USUAL_NAMES = {"image": ("image", "file_name", "filename", "path"), "label": ("label", "labels", "class")}
SPLIT_NAME = re.compile(r".*split.*|set|subset|data ?set|partition|usage|stage|phase", re.IGNORECASE)
REMARK_NAME = re.compile(r"(remark|note|comment)s?", re.IGNORECASE)
UNIQUE_NAME = re.compile(r"(.*[\W_])?(id|index|text|caption|prompt|url)|column \d+|unnamed.*", re.IGNORECASE)
FLAGS = {"1": True, "1.0": True, "true": True, "yes": True, "0": False, "0.0": False, "false": False, "no": False}
ONE_HOT = "one-hot columns"
MANY_ROWS = 100
"""With fewer, a column of labels may have no repeats."""


@dataclass(frozen=True)
class Table:
    file: File
    image_column: str
    images: Sequence[Picture]
    rows: list[str]
    """Where each row is, for messages."""
    columns: dict[str, list[object]]
    """All but the images'."""
    numbered: dict[str, list[str]] = field(default_factory=dict)
    """The classes that a column's integers stand for."""
    missing: Collection[str] = ()
    """Texts that stand for an empty cell, in a format that has no null."""

    @property
    def files(self) -> list[File]:
        """The images, if the table names files."""
        return [image for image in self.images if isinstance(image, File)]


Place = tuple[str, str | None]
"""What gives a row's split, for messages, and that split."""


def content_of(tables: list[Table], request: Request) -> Content:
    """The training table says which column holds the labels. A table that lacks it is unlabelled."""
    config = request.config
    tables = [_with_one_hot_joined(table) for table in tables]
    training = [table for table in tables if split_of_file(table.file) == "train"] or tables
    first = max(training, key=lambda table: len(table.columns))
    column = _label_column(first, request)
    order, parts = first.numbered.get(column, request.numbered), []
    for table in tables:
        if column in table.columns:
            own = column
        elif table.columns.keys() <= first.columns.keys():
            own = None
        else:
            own = _label_column(table, request)
        if own is None or all(map(_is_empty, table.columns[own])):
            names = [UNLABELLED] * len(table.rows)
        else:
            missing = {text for text in table.missing if text not in request.expected}
            names = class_names(table.columns[own], table.numbered.get(own, order), table.rows, missing)
        origins = [image.path if isinstance(image, File) else row for image, row in zip(table.images, table.rows)]
        pictures, rows = Pictures(table.images, names, origins, _domains(table, request)), defaultdict(list)
        for row, place in enumerate(_places(table, _split_column(table, config), names)):
            rows[place].append(row)
        parts += [Part(name, split, pictures.select(found)) for (name, split), found in rows.items()]
    files = {*(table.file for table in tables), *(image for table in tables for image in table.files)}
    split = _split_column(first, config)
    read = f"images in '{first.image_column}', labels in '{column}'" + (f", splits in '{split}'" if split else "")
    return Content(parts, files, order, columns=read)


def domain_column(columns: Collection[str], config: DataConfig) -> str | None:
    """An update's data may well lack it."""
    wanted = (config.domain_column or "domain").lower()
    return next((name for name in columns if name.lower() == wanted), None)


def _domains(table: Table, request: Request) -> list[str]:
    column = domain_column(table.columns, request.config)
    if column is None or not request.by_domain:
        return []
    return class_names(table.columns[column], table.numbered.get(column, ()), table.rows, what="domain")


def plain_cells(columns: dict[str, list[object]]) -> dict[str, list[object]]:
    """Without the nested columns, but for a list of labels, whose cells become tuples."""
    plain = {}
    for name, cells in columns.items():
        if not any(isinstance(cell, list | dict) for cell in cells):
            plain[name] = cells
        elif name.lower() in USUAL_NAMES["label"]:
            plain[name] = [tuple(map(_hashable, cell)) if isinstance(cell, list) else _hashable(cell) for cell in cells]
    return plain


def has_labels(table: Table, config: DataConfig) -> bool:
    return bool(config.label_column or _label_columns(table, config))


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
    labels: Sequence[object],
    numbered: Sequence[str],
    rows: Sequence[str],
    missing: Collection[str] = (),
    what: str = "label",
) -> list[str]:
    """A label may be text, an integer or a whole float."""
    names: dict[object, str] = {}
    for label, row in zip(labels, rows):
        if label not in names:
            if _is_empty(label):
                raise InputError(f"{row}: the {what} is missing")
            names[label] = _class_name(label, numbered, row, missing)
    if all(re.fullmatch(r"-?\d+(\.0)?", name) for name in names.values()):  # integers that pandas wrote as floats
        names = {label: name.removesuffix(".0") for label, name in names.items()}
    return [names[label] for label in labels]


def _class_name(label: object, numbered: Sequence[str], row: str, missing: Collection[str]) -> str:
    if isinstance(label, tuple):
        if len(label) != 1:
            raise InputError(f"{row}: it has {len(label)} labels, but an image has one class")
        (label,) = label
    if _is_empty(label):
        raise InputError(f"{row}: the label is missing")
    if label in missing:
        raise InputError(f"{row}: the label is missing; if '{label}' is a class, list it in scenario.class_order")
    if isinstance(label, bool) or not isinstance(label, int | float):
        text = label.decode(errors="surrogateescape") if isinstance(label, bytes) else str(label)
        return unicodedata.normalize("NFC", text.strip())
    if label % 1 != 0:
        raise InputError(f"{row}: the label {label} is not a whole number, so it names no class")
    if not numbered or label == -1:
        return str(int(label))
    if not 0 <= label < len(numbered):
        raise InputError(f"{row}: label {int(label)} has no class name")
    return numbered[int(label)]


def _hashable(cell: object) -> object:
    return None if isinstance(cell, list | dict) else cell


def _is_empty(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def _with_one_hot_joined(table: Table) -> Table:
    """Roboflow and Kaggle may give a column for each class, with a 1 in one of them."""
    flags = {name: [FLAGS.get(str(cell).lower()) for cell in cells] for name, cells in table.columns.items()}
    if len(flags) < 2 or not all(None not in each for each in flags.values()) or any(map(_flag_split, flags)):
        return table
    labels = [tuple(name for name, flag in zip(flags, row) if flag) for row in zip(*flags.values())]
    if 2 * sum(len(each) == 1 for each in labels) <= len(labels) or set(flags) & set(USUAL_NAMES["label"]):
        return table
    return dataclasses.replace(table, columns=table.columns | {ONE_HOT: list(labels)})


def _label_column(table: Table, request: Request) -> str:
    config = request.config
    fitting = list(table.columns) if config.label_column else _label_columns(table, config)
    if (len(fitting) > 1 or request.by_domain) and not config.label_column:
        fitting = [name for name in fitting if name != domain_column(fitting, config)]
    return pick(table.file, "label", table.columns, fitting, config.label_column)


def _label_columns(table: Table, config: DataConfig) -> list[str]:
    """Those that could hold classes: not the splits or remarks, and not ids or captions, which never repeat."""
    if table.numbered:
        return list(table.numbered)
    if ONE_HOT in table.columns:
        return [ONE_HOT]
    split, fitting = _split_column(table, config), []
    for name, cells in table.columns.items():
        identifies = len(set(cells)) == len(cells) and (len(cells) >= MANY_ROWS or UNIQUE_NAME.fullmatch(name))
        unfit = identifies or name == split or REMARK_NAME.fullmatch(name) or all(map(_is_empty, cells))
        if name.lower() in USUAL_NAMES["label"] or not unfit:
            fitting.append(name)
    return fitting


def _split_column(table: Table, config: DataConfig) -> str | None:
    if config.split_column == "none":
        return None
    if config.split_column:
        return pick(table.file, "split", table.columns, list(table.columns), config.split_column)
    for name, cells in table.columns.items():
        if name == config.label_column or name.lower() in USUAL_NAMES["label"] or len(table.columns) == 1:
            continue
        texts = {str(cell) for cell in cells}
        if _flag_split(name) and {text.lower() for text in texts} <= FLAGS.keys():
            return name
        splits = {plain_split_of(text) for text in texts if len(texts) < MANY_ROWS} - {None}
        if (splits and SPLIT_NAME.fullmatch(name)) or ("train" in splits and len(splits) > 1):
            return name
    return None


def _flag_split(column: str) -> str | None:
    """The split that a column such as `is_valid` marks."""
    return plain_split_of(re.sub(r"^(is|in)(?![a-z])", "", column))


def _places(table: Table, column: str | None, names: list[str]) -> list[Place]:
    """For each row, what gives its split: a column, the table's name, the image's folder, or the table's."""
    if column is not None:
        cells = table.columns[column]
        places = {cell: (f"{table.file.path}'s {column} '{cell}'", _split_of_cell(column, cell)) for cell in set(cells)}
        return [places[cell] for cell in cells]
    own: Place = table.file.path, split_of_file(table.file)
    if split_of(table.file.parts[-1]) or not table.files:
        return [own] * len(names)
    folders = [[each for each in image.parts[:-1] if each != name] for image, name in zip(table.files, names)]
    distinct = {folder for parts in folders for folder in parts}
    # One folder with a split's word in its name may well be a class's, such as `bullet_train`.
    split_of_folder = split_of if len({split_of(each) for each in distinct} - {None}) > 1 else plain_split_of
    placed = {each: (f"{each}/", split_of_folder(each)) for each in distinct if split_of_folder(each)}
    return [next((placed[each] for each in reversed(parts) if each in placed), own) for parts in folders]


def _split_of_cell(column: str, cell: object) -> str | None:
    flagged, flag = _flag_split(column), FLAGS.get(str(cell).lower())
    if flagged is None or flag is None:
        return split_of(str(cell))
    if flag:
        return flagged
    return "test" if flagged == "train" else "train"
