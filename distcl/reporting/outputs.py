"""Files that a user asks for by name."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from distcl.errors import DistclError, InputError
from distcl.store.disk import write_whole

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


def render_predictions(rows: Sequence[tuple[str, str, float]], suffix: str) -> bytes:
    if suffix.lower() == ".parquet":
        named = ((name.encode(errors="backslashreplace").decode(), *rest) for name, *rest in rows)  # Parquet is UTF-8
        return parquet_bytes([dict(zip(PREDICTIONS.names, row)) for row in named], PREDICTIONS)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(PREDICTIONS.names)
    writer.writerows((as_text(name), as_text(label), f"{confidence:.4f}") for name, label, confidence in rows)
    return text.getvalue().encode(errors="surrogateescape")


def as_text(cell: str) -> str:
    """A leading quote keeps a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if re.match(r"[=+\-@\t\r]", cell) and not re.fullmatch(r"-\d+", cell) else cell
