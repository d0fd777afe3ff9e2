"""Parquet files: shards that hold their images, as Hugging Face writes them, and tables that name files."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distcl.common import memory
from distcl.data.formats.columns import USUAL_NAMES, Table, content_of, pick, plain_cells
from distcl.data.formats.naming import data_sets, first_for_training
from distcl.data.formats.readings import Content, Reading, Request
from distcl.data.listing import File
from distcl.data.spool import Spool, Spooled
from distcl.errors import InputError

BATCH_ROWS = 256
BUFFER_BYTES = 2**20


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
            columns = [field.name for field in parquet.schema_arrow if holds_images(field)]
            first = next(parquet.iter_batches(1, columns=columns), None) if columns else None
    except InputError:
        return True
    if first is None:
        return bool(columns)
    return any(not isinstance(value, dict) or value["bytes"] is not None for value in first.to_pylist()[0].values())


def read_columns(file: File) -> tuple[dict[str, list[object]], dict[str, list[str]]]:
    """Of a file that holds no images: its values, and the classes that a column's integers stand for."""
    with _opened(file) as parquet:
        table = _read_plain(parquet, file, parquet.schema_arrow.names)
    columns = plain_columns(table)
    for field in table.schema:
        if pa.types.is_struct(field.type) and field.type.get_field_index("path") >= 0:
            columns[field.name] = pc.struct_field(table[field.name], "path").to_pylist()
    return columns, _numbered(table.schema, file)


def _read_shards(files: list[File], request: Request) -> Content:
    _refuse_missing_shards(files)
    spool = Spool()
    return content_of([_read_shard(file, request.config.image_column, spool) for file in files], request)


def _read_shard(file: File, asked: str, spool: Spool) -> Table:
    with _opened(file) as parquet:
        schema = parquet.schema_arrow
        fitting = [field.name for field in schema if holds_images(field)]
        column = pick(file, "image", schema.names, fitting, asked)
        table = _read_plain(parquet, file, [name for name in schema.names if name not in fitting])
        rows = [f"{file.path}, row {row}" for row in range(parquet.metadata.num_rows)]
        images: list[Spooled] = []
        for content in _contents(parquet, file, column):
            if content is None:
                raise InputError(f"{rows[len(images)]}: the image is missing")
            images.append(spool.add(content))
    return Table(file, column, images, rows, plain_columns(table), _numbered(schema, file))


def _contents(parquet: pq.ParquetFile, file: File, column: str) -> Iterator[bytes | None]:
    """One row group at a time. A task's rows lie all over the file, so they are not read from it again."""
    for group in range(parquet.num_row_groups):
        size = parquet.metadata.row_group(group).total_byte_size
        memory.require(size, f"a row group of {file.path}", "write the file with smaller row groups")
        for batch in parquet.iter_batches(BATCH_ROWS, [group], [column], use_threads=False):
            images = batch[column]
            yield from (pc.struct_field(images, "bytes") if pa.types.is_struct(images.type) else images).to_pylist()


@contextmanager
def _opened(file: File) -> Iterator[pq.ParquetFile]:
    try:
        with file.open() as stream:
            yield pq.ParquetFile(stream, buffer_size=BUFFER_BYTES, pre_buffer=False)
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{file.path} is cut off or not Parquet: {error}") from None


def _read_plain(parquet: pq.ParquetFile, file: File, columns: list[str]) -> pa.Table:
    groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
    chunks = (group.column(position) for group in groups for position in range(group.num_columns))
    size = sum(chunk.total_uncompressed_size for chunk in chunks if chunk.path_in_schema.split(".")[0] in columns)
    # Once in Arrow, and once as Python's objects, with a name and an origin for each row.
    memory.require(2 * size + 128 * parquet.metadata.num_rows, file.path, "give a part of the data")
    return parquet.read(columns, use_threads=False)


def plain_columns(table: pa.Table) -> dict[str, list[object]]:
    columns = {}
    for field in table.schema:
        bulky = holds_images(field) or (pa.types.is_nested(field.type) and field.name not in USUAL_NAMES["label"])
        if not bulky and not field.name.startswith("__"):
            columns[field.name] = table[field.name].to_pylist()
    return plain_cells(columns)


def _numbered(schema: pa.Schema, file: File) -> dict[str, list[str]]:
    try:
        info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        kinds = {name: kind for name, kind in info.get("features", {}).items() if name in schema.names}
        return {name: [*map(str, kind["names"])] for name, kind in kinds.items() if "names" in kind}
    except (ValueError, AttributeError, TypeError) as error:
        raise InputError(f"the class names in the metadata of {file.path} are damaged: {error}") from None


def _refuse_missing_shards(files: list[File]) -> None:
    sets: dict[tuple[str, str], list[File]] = defaultdict(list)
    for file in files:
        if match := re.fullmatch(r"(.*-)\d{5}-of-(\d{5}).*", file.name):
            sets[match[1], match[2]].append(file)
    for (start, count), found in sets.items():
        if len(found) < int(count):
            raise InputError(f"{found[0].path} comes with only {len(found)} of the files {start}*-of-{count}")


def holds_images(field: pa.Field) -> bool:
    if pa.types.is_struct(field.type):
        return field.type.get_field_index("bytes") >= 0
    return bool(pa.types.is_binary(field.type) or pa.types.is_large_binary(field.type))
