"""Files that a user asks for by name."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from distcl.errors import DistclError, InputError
from distcl.store.disk import write_whole

Cell = str | float

PREDICTIONS = pa.schema({"input": pa.string(), "label": pa.string(), "confidence": pa.float64()})


def check_output(output: Path, suffixes: Sequence[str]) -> None:
    if output.suffix.lower() not in suffixes:
        raise InputError(f"--output {output}: the name must end in {' or '.join(suffixes)}")
    if output.is_dir() or not output.parent.is_dir():
        raise InputError(f"--output {output}: it must be a file in a folder that exists")


def write_output(output: Path, content: bytes) -> None:
    try:
        write_whole(output.resolve(), content)
    except OSError as error:
        raise DistclError(f"cannot write {output}: {error.strerror}") from None


def parquet_bytes(records: list[dict[str, Any]], schema: pa.Schema | None = None) -> bytes:
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records, schema), sink)
    return sink.getvalue()


def csv_lines(rows: Iterable[Iterable[Cell]]) -> Iterator[bytes]:
    for row in rows:
        cells = (
            as_text(cell) if isinstance(cell, str) else f"{cell:.4f}" if isinstance(cell, float) else cell
            for cell in row
        )
        line = io.StringIO()
        csv.writer(line, lineterminator="\n").writerow(cells)
        yield line.getvalue().encode(errors="surrogateescape")


def prediction_lines(rows: Iterable[Mapping[str, Cell]]) -> Iterator[bytes]:
    """As CSV, a line at a time. The first row gives the header."""
    rows = iter(rows)
    first = next(rows, None)
    if first is None:
        return csv_lines([PREDICTIONS.names])
    return csv_lines(chain([first.keys()], (row.values() for row in chain([first], rows))))


def render_predictions(rows: Iterable[Mapping[str, Cell]], suffix: str) -> bytes:
    if suffix.lower() != ".parquet":
        return b"".join(prediction_lines(rows))
    named = [{**row, "input": str(row["input"]).encode(errors="backslashreplace").decode()} for row in rows]  # UTF-8
    return parquet_bytes(named, None if named else PREDICTIONS)


def as_text(cell: str) -> str:
    """A leading quote keeps a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if re.match(r"[=+\-@\t\r]", cell) and not re.fullmatch(r"-\d+", cell) else cell
