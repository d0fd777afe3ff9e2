"""Predictions as CSV or Parquet."""

import csv
import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from distcl.errors import InputError

COLUMNS = ("input", "label", "confidence")


def check_output(output: Path | None) -> None:
    if output and output.suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"--output {output}: the name must end in .csv or .parquet")
    if output and (output.is_dir() or not output.parent.is_dir()):
        raise InputError(f"--output {output}: it must be a file in a folder that exists")


def write_predictions(rows: Sequence[tuple[str, str, float]], output: Path | None) -> None:
    if output and output.suffix.lower() == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        schema = pa.schema(zip(COLUMNS, (pa.string(), pa.string(), pa.float64())))
        pq.write_table(pa.Table.from_pylist([dict(zip(COLUMNS, row)) for row in rows], schema), output)
        return
    with output.open("w", encoding="utf-8", newline="") if output else nullcontext(sys.stdout) as stream:
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerow(COLUMNS)
        writer.writerows((_as_text(name), _as_text(label), f"{confidence:.4f}") for name, label, confidence in rows)


def _as_text(cell: str) -> str:
    """A leading quote keeps a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if re.match(r"[=+\-@\t\r]", cell) and not re.fullmatch(r"-\d+", cell) else cell
