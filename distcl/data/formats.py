"""Readers for class folders, Parquet, IDX and `.npz`."""

import gzip
import json
import math
import re
import unicodedata
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from distcl.data.images import Pictures, image_files
from distcl.errors import InputError, suggest
from distcl.settings import DataConfig

SPLITS = {"train": "train|training", "validation": "val|valid|validation", "test": "test|testing|t10k"}


@dataclass(frozen=True)
class Source:
    classes: list[str]
    """Names in their natural order."""
    train: Pictures
    test: Pictures | None
    validation: Pictures | None = None


def read_path(path: Path, config: DataConfig, names: Sequence[str] = ()) -> Source:
    """Finds the format from the files. `names` stand for integer labels in files that name no classes."""
    found = sorted(file for pattern in ("[!.]*", "[!.]*/[!.]*.parquet") for file in path.glob(pattern))
    if path.is_file():
        found, path = [path], path.parent
        if found[0].suffix.lower() not in (".npz", ".parquet"):
            raise InputError(f"{found[0]} is not a folder, a .parquet file or an .npz file")
    if archives := [file for file in found if file.suffix.lower() == ".npz"]:
        splits = (
            _read_npz(archives[0], config)
            if len(archives) == 1
            else {
                split: _read_npz(files[0], config)["train"]
                for split, files in _by_split(archives, path, one_each=True).items()
            }
        )
        return _source(splits)
    if shards := [file for file in found if file.suffix.lower() == ".parquet"]:
        splits = {}
        for split, files in _by_split(shards, path).items():
            splits[split], names = _read_shards(files, config, names)
        return _source(splits, names)
    if idx := [file for file in found if re.search(r"images[-.]idx3", file.name)]:
        return _source({split: _read_idx(files[0], names) for split, files in _by_split(idx, path).items()}, names)
    folders = {split: f for f in found for split, words in SPLITS.items() if re.fullmatch(words, f.name.lower())}
    # A class may be called "train" too, but then it holds images and not folders.
    if "train" in folders and any(each.is_dir() for each in folders["train"].glob("[!.]*")):
        return _source({split: _read_folders(folder) for split, folder in folders.items()})
    return _source({"train": _read_folders(path)})


def _by_split(files: list[Path], folder: Path, one_each: bool = False) -> dict[str, list[Path]]:
    """Sorts files by the word in their path. If they are all of one split, that is all the data there is."""
    splits: dict[str, list[Path]] = {}
    for file in files:
        splits.setdefault(_split_of(file.relative_to(folder).as_posix()), []).append(file)
    if one_each and (crowded := [each for each in splits.values() if len(each) > 1]):
        raise InputError(f"{folder} has both {crowded[0][0].name} and {crowded[0][1].name}: name one file")
    if "train" not in splits and len(splits) > 1:
        raise InputError(f"{folder} has test files but no training files")
    return splits if "train" in splits else {"train": files}


def _split_of(name: str) -> str:
    found = (split for split, words in SPLITS.items() if re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower()))
    return next(found, "train")


def _source(splits: dict[str, Pictures], order: Sequence[str] = ()) -> Source:
    """Classes come in `order`, else by name with numbers in numeric order. Validation stands in for an absent test."""
    present = set(splits["train"].names.tolist())
    for split, pictures in splits.items():
        if unseen := set(pictures.names.tolist()) - present:
            raise InputError(f"class '{min(unseen)}' has {split} images but no training images")

    def natural(name: str) -> list[int | str]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]

    listed = [name for name in dict.fromkeys(order) if name in present]
    classes = listed + sorted(sorted(present - set(listed)), key=natural)
    held_out = [splits.get(split) for split in ("test", "validation") if split in splits] + [None, None]
    return Source(classes, splits["train"], held_out[0], held_out[1])


def _read_npz(file: Path, config: DataConfig) -> dict[str, Pictures]:
    """Arrays are told apart by their dimensions, and put in splits by their names, such as `x_train`."""
    try:
        with np.load(file) as archive:
            arrays = dict(archive)
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{file} is cut off, holds Python objects, or is not .npz: {error}") from None
    splits = {}
    for split in SPLITS:
        mine = {name: array for name, array in arrays.items() if _split_of(name) == split}
        pictures = [name for name, array in mine.items() if array.ndim in (3, 4)]
        if not pictures and split != "train":
            continue
        images = mine[_pick(file, "image", [*mine], pictures, config.image_column)]
        columns = [name for name, array in mine.items() if array.shape in ((len(images),), (len(images), 1))]
        labels = mine[_pick(file, "label", [*mine], columns, config.label_column)].ravel()
        if len(labels) != len(images) or not len(images):
            raise InputError(f"{file} has {len(images)} images and {len(labels)} labels")
        if images.ndim == 4 and images.shape[3] not in (1, 3, 4):
            images = np.moveaxis(images, 1, 3)
        if images.dtype != np.uint8:
            if images.dtype.kind not in "fiub" or not 0 <= images.min() <= images.max() <= 255:
                raise InputError(f"{file}: pixel values must run from 0 to 255, or from 0 to 1")
            images = np.rint(images * (255.0 if images.max() <= 1 else 1.0)).astype(np.uint8)
        splits[split] = Pictures(images, _name_labels(labels, (), file), lambda row: f"{file}, image {row}")
    return splits


def _pick(file: Path, what: str, columns: list[str], fitting: list[str], asked: str) -> str:
    """The column that was asked for, or the only one that fits, or among several the one called `what`."""
    if asked:
        matches = [name for name in fitting if name == asked or (file.suffix == ".npz" and name.startswith(asked))]
        if not matches:
            raise InputError(f"data.{what}_column: {file} has no {what}s in '{asked}'; {suggest(asked, fitting)}")
        return matches[0]
    if len(fitting) == 1 or what in fitting:
        return what if what in fitting else fitting[0]
    if not fitting:
        raise InputError(f"{file} has no {what}s among its columns: {', '.join(columns)}")
    raise InputError(f"{file} could have its {what}s in {' or '.join(fitting)}: set data.{what}_column")


def _name_labels(labels: np.ndarray, names: Sequence[str], file: Path) -> np.ndarray:
    if labels.dtype.kind == "f":
        if (labels % 1 != 0).any():
            raise InputError(f"{file}, row {np.argmax(labels % 1 != 0)}: the label is missing or not a whole number")
        labels = labels.astype(np.int64)
    if labels.dtype.kind not in "iu":
        text = np.char.decode(labels) if labels.dtype.kind == "S" else labels.astype(str)
        if (blank := np.char.strip(text) == "").any():
            raise InputError(f"{file}, row {blank.argmax()}: the label is missing")
        return np.array([unicodedata.normalize("NFC", name) for name in text])
    if not names:
        return labels.astype(str)
    if (outside := (labels < 0) | (labels >= len(names))).any():
        raise InputError(f"{file}, row {outside.argmax()}: label {labels[outside.argmax()]} has no class name")
    return np.array(names)[labels]


def _read_shards(files: list[Path], config: DataConfig, names: Sequence[str]) -> tuple[Pictures, Sequence[str]]:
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
        image = table[_pick(file, "image", table.column_names, pictures, config.image_column)]
        fitting = [field.name for field in table.schema if _holds_labels(field)]
        column = _pick(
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
        raise InputError(f"{root} holds no class folders, Parquet, IDX or .npz files")
    return Pictures(files, np.array(names), lambda row: str(files[row]))
