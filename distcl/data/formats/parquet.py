"""Parquet shards."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distcl.data.formats.naming import name_labels, pick
from distcl.data.images import Pictures
from distcl.errors import InputError
from distcl.settings import DataConfig


def read_shards(files: list[Path], config: DataConfig, names: Sequence[str]) -> tuple[Pictures, Sequence[str]]:
    """The Hugging Face layout: images as `{bytes, path}`, and class names in the schema's metadata."""
    _check_shards(files)
    items: list[bytes] = []
    labels, starts = [], []
    for file in files:
        try:
            table = pq.ParquetFile(file).read()
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"{file} is cut off or not Parquet: {error}") from None
        info = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        named = {key: kind["names"] for key, kind in info.get("features", {}).items() if "names" in kind}
        pictures = [field.name for field in table.schema if _holds_images(field)]
        image = table[pick(file, "image", table.column_names, pictures, config.image_column)]
        fitting = [field.name for field in table.schema if _holds_labels(field)]
        column = pick(
            file,
            "label",
            table.column_names,
            fitting if config.label_column else [*named] or fitting,
            config.label_column,
        )
        if pa.types.is_struct(image.type):
            image = pc.struct_field(image, "bytes")
        for what, values in (("image", image), ("label", table[column])):
            if values.null_count:
                raise InputError(f"{file}, row {values.is_null().to_numpy().argmax()}: the {what} is missing")
        names = named.get(column, names)
        starts.append(len(items))
        items += image.to_pylist()
        labels.append(name_labels(np.array(table[column].to_pylist()), names, file))
    if not items:
        raise InputError(f"{files[0]} has no rows")

    def origin(row: int) -> str:
        shard = int(np.searchsorted(starts, row, side="right")) - 1
        return f"{files[shard]}, row {row - starts[shard]}"

    return Pictures(items, np.concatenate(labels), origin), names


def _check_shards(files: list[Path]) -> None:
    for file in files:
        if match := re.fullmatch(r"(.*-)\d{5}(-of-(\d{5})).*", file.name):
            found = sum(other.name.startswith(match[1]) and match[2] in other.name for other in files)
            if found < int(match[3]):
                raise InputError(f"{file.parent} has only {found} of the files {match[1]}*{match[2]}")


def _holds_images(field: pa.Field) -> bool:
    if pa.types.is_struct(field.type):
        return field.type.get_field_index("bytes") >= 0
    return pa.types.is_binary(field.type) or pa.types.is_large_binary(field.type)


def _holds_labels(field: pa.Field) -> bool:
    return not (_holds_images(field) or pa.types.is_nested(field.type) or field.name.startswith("__"))
