"""Writes a run's results into its folder."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from distcl.reporting.outputs import parquet_bytes
from distcl.reporting.page import grid_png, run_page
from distcl.settings.config import Config
from distcl.store.folder import Folder

METRICS = pa.schema(
    {"task": pa.int32(), "unit": pa.string(), "name": pa.string(), "step": pa.int64(), "value": pa.float64()}
)
TIMELINE = pa.schema({"worker": pa.int32(), "work": pa.string(), "start": pa.float64(), "stop": pa.float64()})

Rows = Sequence[Sequence[Any]]


def write_results(
    folder: Folder,
    config: Config,
    summary: dict[str, Any],
    metrics: Rows,
    timeline: Rows,
    pictures: dict[str, np.ndarray],
) -> None:
    for name, schema, rows in (("metrics", METRICS, metrics), ("timeline", TIMELINE, timeline)):
        folder.write(f"{name}.parquet", parquet_bytes([dict(zip(schema.names, row)) for row in rows], schema))
    for name, grid in pictures.items():
        folder.write(f"{name}.png", grid_png(grid))
    folder.write("report.html", run_page(config, summary, metrics, timeline, pictures).encode())
    folder.write_json("summary.json", summary)  # last: it marks the run as finished
