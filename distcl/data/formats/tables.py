"""Tables that name image files and give their labels."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

from distcl.data.formats.columns import Table, content_of, has_labels, pick
from distcl.data.formats.naming import split_of, split_of_file
from distcl.data.formats.readings import Content, Reading, Request
from distcl.data.formats.spreadsheets import SAMPLE_ROWS, Sheet, read_sheet
from distcl.data.listing import File, Parts, split_path
from distcl.data.pixels import has_image_suffix
from distcl.errors import InputError, at_most

TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".parquet")


class Finder:
    """Finds the image that a cell means: by its path from the table, or else by the end of its path.

    So a cell may leave out folders and the suffix, as Kaggle's do, or begin with another machine's folders.
    """

    def __init__(self, images: Callable[[], Iterable[File]]) -> None:
        """`images` is called only if it is needed: around a table that is named as the source, there may be many."""
        self._list = images
        self._near: dict[File, list[Callable[[File], bool]]] = {}

    def find(self, cell: str, table: File) -> list[File]:
        """More than one image means that the cell is ambiguous."""
        parts = split_path(re.sub(r"^(\d+)\.0$", r"\1", cell))  # an id that was saved as a float
        if not parts or "\0" in cell:
            return []
        from_table = split_path(os.path.normpath("/".join((*table.parts[:-1], *parts))))
        if table.elsewhere is None and has_image_suffix(cell):
            path = Path(table.path).parent / cell.replace("\\", "/")
            if os.path.isfile(path):  # noqa: PTH113 (a Path fails on a long name)
                return [File(from_table, os.path.normpath(path))]

        found = self._ending_in(_folded(part for part in parts if part != ".."))
        for is_near in self._neighbourhoods(table):
            found = list(filter(is_near, found))
        return [image for image in found if image.parts == from_table] or found

    def _neighbourhoods(self, table: File) -> list[Callable[[File], bool]]:
        """If the table's folder or its split's has images, a cell means one of those, and no namesake elsewhere."""

        def in_its_folder(image: File) -> bool:
            return image.parts[: len(table.parts) - 1] == table.parts[:-1]

        def in_its_split(image: File) -> bool:
            return split is not None and split in map(split_of, image.parts[:-1])

        if table not in self._near:
            split = split_of_file(table)
            self._near[table] = [each for each in (in_its_folder, in_its_split) if any(map(each, self._images))]
        return self._near[table]

    def _ending_in(self, cell: Parts) -> list[File]:
        """One path must be the end of the other, so that a missing `cat/1.png` is never taken for `dog/1.png`."""
        if cell in self._by_end:
            return self._by_end[cell]
        for end in (cell[start:] for start in range(1, len(cell))):
            if whole := [image for image in self._by_end.get(end, []) if len(image.parts) == len(end)]:
                return whole
        return []

    @cached_property
    def _images(self) -> list[File]:
        return list(self._list())

    @cached_property
    def _by_end(self) -> dict[Parts, list[File]]:
        index = defaultdict(list)
        for image in self._images:
            *folders, name = _folded(image.parts)
            for last in {name, name.rpartition(".")[0] or name}:
                for start in range(len(folders) + 1):
                    index[(*folders[start:], last)].append(image)
        return index


class Listed(NamedTuple):
    table: Table
    left_out: Counter[str]


def table_readings(files: list[File], finder: Finder, request: Request) -> list[Reading]:
    listed, faulty = [], []
    for file in files:
        sheet, columns = None, []
        try:
            sheet = read_sheet(file, partial(_finds_an_image, finder, file))
            if columns := _image_columns(sheet, finder, file):
                listed.append(_listed(file, sheet, columns, finder, request.config.image_column))
        except InputError as error:
            cells = sheet.columns[columns[0]][:SAMPLE_ROWS] if sheet and columns else []
            unrelated = not any(finder.find(str(cell), file) for cell in cells)
            faulty.append(Reading(file.name, f"the table {file.name}", partial(_raise, error), last_resort=unrelated))

    groups, readings = _data_sets(listed), []
    for group in groups:
        names = [each.table.file.name for each in group]
        about = f"the table {names[0]}" if len(names) == 1 else f"the tables {', '.join(names[:3])}"
        labelled = any(has_labels(each.table, request.config) for each in group)
        readings.append(Reading(names[0], about, cache(partial(_read, group, request)), last_resort=not labelled))
    broken = [each for each in faulty if not each.last_resort]
    if broken and len(groups) < 2:
        return broken[:1]  # the other tables are the same data set's other parts
    return readings + faulty


def _data_sets(listed: list[Listed]) -> list[list[Listed]]:
    """Tables are the parts of one data set if they are its splits, or list other images under the same headings."""
    placed = [each for each in listed if split_of_file(each.table.file)]
    paths = [{image.path for image in each.table.files} for each in listed]
    disjoint = sum(map(len, paths)) == len(set().union(*paths))
    alike = len({frozenset(each.table.columns) for each in listed if each.table.columns}) < 2
    if len(placed) == len(listed) or (disjoint and alike):
        groups = [listed]
    else:
        groups = [placed, *([each] for each in listed if not split_of_file(each.table.file))]
    return [group for group in groups if group]


def _finds_an_image(finder: Finder, table: File, cell: str) -> bool:
    return bool(finder.find(cell, table))


def _image_columns(sheet: Sheet, finder: Finder, file: File) -> list[str]:
    """Those that name the most images. Numbers, such as labels, may be some images' names by chance."""
    samples = {name: {str(cell) for cell in cells[:SAMPLE_ROWS]} for name, cells in sheet.columns.items()}
    rows = min(len(sheet.rows), SAMPLE_ROWS)
    suffixed = [name for name, cells in sheet.columns.items() if 2 * _count(cells[:SAMPLE_ROWS]) >= rows > 0]
    if len(suffixed) == 1:
        return suffixed
    found = {name: sum(bool(finder.find(cell, file)) for cell in samples[name]) for name in suffixed or samples}
    fitting = [name for name, count in found.items() if count and 2 * count >= rows]
    return [name for name in fitting if not name.startswith(("column ", "Unnamed"))] or fitting or suffixed


def _count(cells: list[object]) -> int:
    return sum(has_image_suffix(str(cell)) for cell in cells)


def _listed(file: File, sheet: Sheet, fitting: list[str], finder: Finder, asked: str) -> Listed:
    column = pick(file, "image", sheet.columns, list(sheet.columns) if asked else fitting, asked)
    suffixed = _count(sheet.columns[column]) > 0
    images, kept, missing = [], [], []
    left_out: Counter[str] = Counter()
    for row, cell in enumerate(sheet.columns[column]):
        found = finder.find(str(cell), file)
        if len(found) > 1:
            raise InputError(f"{sheet.rows[row]}: '{cell}' could be {found[0].path} or {found[1].path}: give its path")
        if found:
            images.append(found[0])
            kept.append(row)
        elif suffixed and not has_image_suffix(str(cell)):  # a title, a note or a total
            left_out["rows that name no image"] += 1
        else:
            missing.append(f"{sheet.rows[row]}: there is no image '{cell}'")
    if missing:
        raise InputError("\n".join(at_most(missing, 10)))
    columns = {name: [cells[row] for row in kept] for name, cells in sheet.columns.items() if name != column}
    return Listed(
        Table(file, column, images, [sheet.rows[row] for row in kept], columns, sheet.numbered, sheet.missing), left_out
    )


def _read(group: list[Listed], request: Request) -> Content:
    """An image that is listed twice with one label counts once."""
    content = content_of([each.table for each in group], request)
    content.left_out = sum((each.left_out for each in group), Counter())
    for position, part in enumerate(content.parts):
        first: dict[str, int] = {}
        names = part.pictures.names
        for row, path in enumerate(part.pictures.origins):
            other = names[first.setdefault(path, row)]
            if other != names[row]:
                raise InputError(f"{part.name} calls {path} both '{other}' and '{names[row]}': an image has one class")
        content.left_out["repeated rows"] += len(names) - len(first)
        content.parts[position] = part._replace(pictures=part.pictures.select(list(first.values())))
    return content


def _raise(error: InputError) -> Content:
    raise error


def _folded(parts: Iterable[str]) -> Parts:
    """Windows and macOS ignore case, and macOS writes accents as characters of their own."""
    return tuple(unicodedata.normalize("NFC", part).casefold() for part in parts)
