"""Readers for Parquet, IDX and class folders."""

import gzip
import json
import math
import re
import unicodedata
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distcl.data.images import Pictures, image_files
from distcl.errors import InputError


@dataclass(frozen=True)
class Source:
    classes: list[str]
    """Names in their natural order."""
    train: Pictures
    test: Pictures | None


def read_path(path: Path, names: Sequence[str] = ()) -> Source:
    """Finds the format from the files. `names` stand for integer labels in files that name no classes."""
    if path.is_file():
        return _read_parquet([path], [], names)
    visible = sorted(file for pattern in ("[!.]*", "[!.]*/[!.]*.parquet") for file in path.glob(pattern))
    if shards := [file for file in visible if file.suffix.lower() == ".parquet"]:
        return _read_parquet(*_train_and_test(shards, path), names)
    if idx := [file for file in visible if re.search(r"images[-.]idx3", file.name)]:
        train, test = _train_and_test(idx, path)
        return _source(_read_idx(train[0], names), _read_idx(test[0], names) if test else None, names)
    if (path / "train").is_dir():
        held_out = [path / name for name in ("test", "val") if (path / name).is_dir()]
        return _source(_read_folders(path / "train"), _read_folders(held_out[0]) if held_out else None)
    return _source(_read_folders(path), None)


def _train_and_test(files: list[Path], folder: Path) -> tuple[list[Path], list[Path]]:
    """Sorts files by the word in their path. Validation files stand in for absent test files."""

    def named(words: str) -> list[Path]:
        pattern = re.compile(rf"(?<![a-z])({words})(?![a-z])", re.IGNORECASE)
        return [file for file in files if pattern.search(file.relative_to(folder).as_posix())]

    test, validation = named("test|t10k"), named("val|valid|validation")
    train = [file for file in files if file not in test + validation]
    if not train:
        raise InputError(f"{folder} has test files but no training files")
    return train, test or validation


def _source(train: Pictures, test: Pictures | None, order: Sequence[str] = ()) -> Source:
    """Classes come in `order`, else by name with numbers in numeric order."""
    present = set(train.names.tolist())
    if test is not None and (unseen := set(test.names.tolist()) - present):
        raise InputError(f"class '{min(unseen)}' has test images but no training images")

    def natural(name: str) -> list[int | str]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]

    listed = [name for name in dict.fromkeys(order) if name in present]
    return Source(listed + sorted(sorted(present - set(listed)), key=natural), train, test)


def _name_labels(labels: np.ndarray, names: Sequence[str], file: Path) -> np.ndarray:
    if labels.dtype.kind == "f":
        if (labels % 1 != 0).any():
            raise InputError(f"{file}, row {np.argmax(labels % 1 != 0)}: the label is not a whole number")
        labels = labels.astype(np.int64)
    if not names or labels.dtype.kind not in "iu":
        return labels.astype(str)
    if (outside := (labels < 0) | (labels >= len(names))).any():
        raise InputError(f"{file}, row {outside.argmax()}: label {labels[outside.argmax()]} has no class name")
    return np.array(names)[labels]


def _read_parquet(train: list[Path], test: list[Path], names: Sequence[str]) -> Source:
    pictures, names = _read_shards(train, names)
    return _source(pictures, _read_shards(test, names)[0] if test else None, names)


def _read_shards(files: list[Path], names: Sequence[str]) -> tuple[Pictures, Sequence[str]]:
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
        image = table[_column(table, file, "image", _holds_images)]
        column = _column(table, file, "label", lambda f, named=named: f.name in named if named else _holds_labels(f))  # type: ignore[misc]
        if pa.types.is_struct(image.type):
            image = pc.struct_field(image, "bytes")
        for what, values in (("image", image), ("label", table[column])):
            if values.null_count:
                raise InputError(f"{file}, row {values.is_null().to_numpy().argmax()}: the {what} is missing")
        names = named.get(column, names)
        starts.append(len(items))
        items += image.to_pylist()
        labels.append(_name_labels(np.array(table[column].to_pylist()), names, file))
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


def _column(table: pa.Table, file: Path, what: str, fits: Callable[[pa.Field], bool]) -> str:
    found = [field.name for field in table.schema if fits(field)]
    if len(found) == 1:
        return found[0]
    for usual in (what, f"fine_{what}"):
        if usual in found:
            return usual
    problem = f"could have its {what}s in {' or '.join(found)}" if found else f"has no {what} column"
    raise InputError(f"{file} {problem}; name the right column '{what}'")


def _read_idx(file: Path, names: Sequence[str]) -> Pictures:
    label_file = file.with_name(re.sub(r"images([-.])idx3", r"labels\1idx1", file.name))
    images, labels = _idx_array(file, 3), _idx_array(label_file, 1)
    if len(images) != len(labels):
        raise InputError(f"{file} has {len(images)} images, but {label_file.name} has {len(labels)} labels")
    return Pictures(images, _name_labels(labels, names, label_file), lambda row: f"{file}, image {row}")


def _idx_array(file: Path, dimensions: int) -> np.ndarray:
    try:
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{file} is missing, cut off or damaged: {error}") from None
    start = 4 + 4 * dimensions
    if content[:4] != bytes([0, 0, 8, dimensions]) or len(content) < start:
        raise InputError(f"{file} is not an IDX file of bytes with {dimensions} dimensions")
    shape = np.frombuffer(content, ">u4", dimensions, offset=4).tolist()
    if len(content) - start != math.prod(shape):
        raise InputError(f"{file} is cut off or damaged: its header promises {shape[0]} items")
    return np.frombuffer(content, np.uint8, offset=start).reshape(shape)


def _read_folders(root: Path) -> Pictures:
    files: list[Path] = []
    names: list[str] = []
    for folder in sorted(path for path in root.glob("[!.]*") if path.is_dir() and path.name != "__MACOSX"):
        found = image_files(folder)
        if not found:
            raise InputError(f"class folder {folder} has no images")
        files += found
        names += [unicodedata.normalize("NFC", folder.name)] * len(found)
    if not files:
        raise InputError(f"{root} holds no Parquet files, IDX files or class folders")
    return Pictures(files, np.array(names), lambda row: str(files[row]))
