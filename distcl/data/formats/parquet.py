"""Parquet files: shards that hold their images, as Hugging Face writes them, and tables that name files."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distcl import memory
from distcl.data.formats.columns import USUAL_NAMES, Table, content_of, pick, plain_cells
from distcl.data.formats.naming import data_sets, first_for_training
from distcl.data.formats.readings import Content, Reading, Request
from distcl.data.listing import File
from distcl.errors import InputError


def shard_readings(files: list[File], request: Request) -> list[Reading]:
    return [
        Reading(
            name, f"Parquet files such as {first_for_training(shards).name}", partial(_read_shards, shards, request)
        )
        for name, shards in data_sets(files).items()
    ]


def is_shard(file: File) -> bool:
    """Whether it holds images. A damaged file counts, so that it is reported and not passed over."""
    try:
        with _opened(file) as parquet:
            columns = [field.name for field in parquet.schema_arrow if _holds_images(field)]
            first = next(parquet.iter_batches(1, columns=columns), None) if columns else None
    except InputError:
        return True
    if first is None:
        return bool(columns)
    return any(not isinstance(value, dict) or value["bytes"] is not None for value in first.to_pylist()[0].values())


def read_columns(file: File) -> tuple[dict[str, list[object]], dict[str, list[str]]]:
    """Of a file that holds no images: its values, and the classes that a column's integers stand for."""
    table = _read(file)
    columns = _plain_columns(table)
    for field in table.schema:
        if pa.types.is_struct(field.type) and field.type.get_field_index("path") >= 0:
            columns[field.name] = pc.struct_field(table[field.name], "path").to_pylist()
    return columns, _numbered(table, file)


def _read_shards(files: list[File], request: Request) -> Content:
    _refuse_missing_shards(files)
    return content_of([_read_shard(file, request.config.image_column) for file in files], request)


def _read_shard(file: File, asked: str) -> Table:
    table = _read(file)
    fitting = [field.name for field in table.schema if _holds_images(field)]
    column = pick(file, "image", table.column_names, fitting, asked)
    images = table[column]
    if pa.types.is_struct(images.type):
        images = pc.struct_field(images, "bytes")
    rows = [f"{file.path}, row {row}" for row in range(len(table))]
    if images.null_count:
        raise InputError(f"{rows[images.is_null().to_numpy().argmax()]}: the image is missing")
    return Table(file, column, images.to_pylist(), rows, _plain_columns(table), _numbered(table, file))


@contextmanager
def _opened(file: File) -> Iterator[pq.ParquetFile]:
    try:
        with file.open() as stream:
            yield pq.ParquetFile(stream)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{file.path} is cut off or not Parquet: {error}") from None


def _read(file: File) -> pa.Table:
    with _opened(file) as parquet:
        size = sum(parquet.metadata.row_group(group).total_byte_size for group in range(parquet.num_row_groups))
        # Once in Arrow, and once as Python's objects, with a name and an origin for each row.
        memory.require(2 * size + 128 * parquet.metadata.num_rows, file.path, "give a part of the data")
        return parquet.read(use_threads=False)


def _plain_columns(table: pa.Table) -> dict[str, list[object]]:
    columns = {}
    for field in table.schema:
        bulky = _holds_images(field) or (pa.types.is_nested(field.type) and field.name not in USUAL_NAMES["label"])
        if not bulky and not field.name.startswith("__"):
            columns[field.name] = table[field.name].to_pylist()
    return plain_cells(columns)


def _numbered(table: pa.Table, file: File) -> dict[str, list[str]]:
    try:
        info = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        kinds = {name: kind for name, kind in info.get("features", {}).items() if name in table.column_names}
        return {name: [*map(str, kind["names"])] for name, kind in kinds.items() if "names" in kind}
    except (ValueError, AttributeError, TypeError) as error:
        raise InputError(f"the class names in the metadata of {file.path} are damaged: {error}") from None


def _refuse_missing_shards(files: list[File]) -> None:
    for file in files:
        if match := re.fullmatch(r"(.*-)\d{5}(-of-(\d{5})).*", file.name):
            found = sum(other.name.startswith(match[1]) and match[2] in other.name for other in files)
            if found < int(match[3]):
                raise InputError(f"{file.path} comes with only {found} of the files {match[1]}*{match[2]}")


def _holds_images(field: pa.Field) -> bool:
    if pa.types.is_struct(field.type):
        return field.type.get_field_index("bytes") >= 0
    return bool(pa.types.is_binary(field.type) or pa.types.is_large_binary(field.type))
