"""Writes a finished run's results."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distcl.report.page import grid_png, render_page
from distcl.store.folder import RunFolder

METRICS = pa.schema(
    {"task": pa.int32(), "unit": pa.string(), "name": pa.string(), "step": pa.int64(), "value": pa.float64()}
)


def write_results(
    folder: RunFolder,
    summary: dict[str, Any],
    metrics: Iterable[Iterable[Any]],
    pictures: dict[str, np.ndarray],
) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist([dict(zip(METRICS.names, row)) for row in metrics], METRICS), sink)
    folder.write("metrics.parquet", sink.getvalue().to_pybytes())
    for name, grid in pictures.items():
        folder.write(f"{name}.png", grid_png(grid))
    folder.write("report.html", render_page(summary, folder.read("config.yaml").decode(), pictures).encode())
    folder.write_json("summary.json", summary)  # last: it marks the run as finished
