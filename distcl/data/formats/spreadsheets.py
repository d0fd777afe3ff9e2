"""Turns CSV, TSV and JSON Lines into columns."""

import csv
import io
import json
import re
from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import charset_normalizer

from distcl.common import memory
from distcl.data.formats.columns import plain_cells
from distcl.data.formats.parquet import read_columns
from distcl.data.listing import File
from distcl.data.pixels import has_image_suffix
from distcl.errors import InputError

ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
DELIMITERS = ",;\t|"
SAMPLE_ROWS = 200
SAMPLE_CHARACTERS = 2**16
MISSING = ("#N/A", "N/A", "n/a", "NA", "NaN", "nan", "NULL", "null")
BYTES_PER_CHARACTER = 12
"""About what a cell takes as a Python string, for each of its characters."""
HEADER_WORDS = re.compile(r"file|image|img|path|photo|name|\bid\b|label|class", re.IGNORECASE)


class Sheet(NamedTuple):
    columns: dict[str, list[object]]
    rows: list[str]
    """Where each row is, for messages."""
    numbered: dict[str, list[str]]
    """The classes that a column's integers stand for."""
    missing: tuple[str, ...] = ()
    """Texts that stand for an empty cell."""


def read_sheet(file: File, finds_an_image: Callable[[str], bool]) -> Sheet:
    """Cells that name images show where a spreadsheet's table begins, and how its cells are parted."""
    if file.suffix == ".parquet":
        columns, numbered = read_columns(file)
        count = max(map(len, columns.values()), default=0)
        return Sheet(columns, [f"{file.path}, row {row}" for row in range(count)], numbered)
    content = file.read()
    memory.require(BYTES_PER_CHARACTER * len(content), file.path, "give a part of the table")
    text = charset_normalizer.from_bytes(content, cp_isolation=ENCODINGS).best()
    if text is None:
        raise InputError(f"{file.path} is not text in UTF-8, UTF-16 or Windows-1252: save it as CSV UTF-8")
    if file.suffix in (".jsonl", ".ndjson"):
        return _json_lines(file, str(text))
    suffixed = any(
        has_image_suffix(word.strip()) for word in re.split(f'[{DELIMITERS}"\r\n]', str(text)[:SAMPLE_CHARACTERS])
    )
    return _delimited(file, str(text), has_image_suffix if suffixed else finds_an_image)


def _json_lines(file: File, text: str) -> Sheet:
    records = {}
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            try:
                records[f"{file.path}, line {number}"] = dict(json.loads(line).items())
            except (ValueError, AttributeError, RecursionError):
                raise InputError(f"{file.path}, line {number}: this is not one JSON object") from None
    keys = dict.fromkeys(key for record in records.values() for key in record)
    columns = {key: [record.get(key) for record in records.values()] for key in keys}
    return Sheet(plain_cells(columns), list(records), {})


def _delimited(file: File, text: str, names_an_image: Callable[[str], bool]) -> Sheet:
    def fitness(delimiter: str) -> int:
        sample = islice(csv.reader(io.StringIO(text[:SAMPLE_CHARACTERS], newline=""), delimiter=delimiter), SAMPLE_ROWS)
        return sum(len(cells) > 1 and any(names_an_image(cell.strip(' "')) for cell in cells) for cells in sample)

    try:
        delimiter = max(DELIMITERS, key=fitness)
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        lines = {}
        for cells in reader:
            if "".join(cells).strip():
                lines[reader.line_num] = [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"{file.path} is not a well-formed table: {error}") from None

    numbers = list(lines)
    start = next((n for n in numbers[:SAMPLE_ROWS] if any(map(names_an_image, lines[n]))), None)
    if start is None:
        return Sheet({}, [], {})
    above = [number for number in numbers[:SAMPLE_ROWS] if number < start]
    headers = [n for n in above if sum(map(bool, lines[n])) > 1 and HEADER_WORDS.search(" ".join(lines[n]))] or above
    header = lines[headers[-1]] if headers else []
    body = {n: cells for n, cells in lines.items() if n > (headers[-1] if headers else 0) and cells != header}
    for number, cells in body.items():
        if any(cells[max(len(header), len(lines[start])) :]):
            raise InputError(f"{file.path}, line {number}: it has more cells than the others; quote any '{delimiter}'")

    columns: dict[str, list[object]] = {}
    for position in range(max(len(header), len(lines[start]))):
        name = header[position] if position < len(header) else ""
        name = f"column {position + 1}" if not name or name in columns else name
        columns[name] = [cells[position] if position < len(cells) else "" for cells in body.values()]
    return Sheet(columns, [f"{file.path}, line {number}" for number in body], {}, MISSING)
