"""A program's own data: `(images, labels)`, a torch `Dataset`, a Hugging Face data set, or splits of them."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset

from distcl.common import memory
from distcl.data.formats.columns import USUAL_NAMES, Table, class_names, content_of, pick
from distcl.data.formats.naming import split_of
from distcl.data.formats.npz import as_pictures
from distcl.data.formats.parquet import BATCH_ROWS, holds_images, plain_columns
from distcl.data.formats.readings import Content, Part, Request, Source, source_of
from distcl.data.images import Pictures
from distcl.data.listing import File
from distcl.data.pixels import Picture
from distcl.data.spool import Spool
from distcl.errors import InputError

KINDS = (
    "(images, labels), a torch Dataset, a Hugging Face data set, or a dict of these under train, validation and test"
)
SMALL_PIXELS = 2**14
"""A larger PIL image waits in a spool, so that a data set of photos need not fit in memory."""


def read_object(data: object, request: Request) -> Source:
    splits = dict(data) if isinstance(data, Mapping) else {"data": data}
    if not splits or (isinstance(data, Mapping) and not all(split_of(str(name)) for name in splits)):
        raise InputError(f"the data has the keys {list(splits)}: give {KINDS}")
    spool = Spool()
    if all(map(is_hugging_face, splits.values())):
        content = content_of([_table(str(name), each, request, spool) for name, each in splits.items()], request)
    else:
        members = [(name, member) for name, each in splits.items() for member in _members(each)]
        parts = [Part(name, split_of(name), _pictures(name, member, request, spool)) for name, member in members]
        content = Content(parts, (), order=[name for _, member in members for name in _own_classes(member)])
    return source_of(content, "data given in Python", request.for_training)


def images_of(data: Any) -> Iterator[Picture]:
    """Of a data set of either library, one at a time. It needs no labels."""
    if is_hugging_face(data):
        for batch in _batches(data):
            yield from _encoded(batch, _image_column("the data", batch.schema, ""), "the data")
    else:
        yield from (as_picture(_fields(item)[0]) for item in _items(data))


def is_hugging_face(data: object) -> bool:
    return any(kind.__module__.startswith("datasets.") for kind in type(data).__mro__) and hasattr(data, "features")


def as_picture(image: Any) -> Picture:
    """Torch puts channels first."""
    if isinstance(image, str | os.PathLike):
        return File((Path(image).name,), os.fspath(image))
    if not isinstance(image, torch.Tensor | np.ndarray):
        return image  # decoding refuses what is no picture
    values = as_array(image)
    channels = [axis for axis in (0, 2) if values.ndim == 3 and values.shape[axis] in (1, 3, 4)]
    is_first = 0 in channels and (isinstance(image, torch.Tensor) or 2 not in channels)
    return np.moveaxis(values, 0, 2) if is_first else values


def as_array(values: torch.Tensor | np.ndarray) -> np.ndarray:
    if isinstance(values, np.ndarray):
        return values
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)


def _pictures(name: str, data: Any, request: Request, spool: Spool) -> Pictures:
    if isinstance(data, tuple) and len(data) in (2, 3):
        images, labels, *domains = data
        if not all(isinstance(column, Sized) for column in data):
            raise InputError(f"{name} is a tuple, but not of images and their labels: give {KINDS}")
        if any(len(column) != len(images) for column in data):
            raise InputError(
                f"{name} has {len(images)} images, but {' and '.join(str(len(c)) for c in data[1:])} labels"
            )
        if isinstance(labels, tuple) and any(getattr(each, "ndim", 0) > 2 for each in labels):
            raise InputError(f'{name} holds several splits: name them, as in {{"train": train, "test": test}}')
        if not isinstance(images, torch.Tensor | np.ndarray) or images.dtype == object:
            images = _together([_kept(image, spool) for image in images])
    elif isinstance(data, np.ndarray | torch.Tensor):
        raise InputError(f"{name} is one array, with no labels: give {KINDS}")
    elif isinstance(data, Iterable) or hasattr(data, "__getitem__"):
        images, labels, *domains = _columns(name, data, spool)
    else:
        raise InputError(f"the data is of type {type(data).__name__}: give a path, or {KINDS}")

    if isinstance(images, torch.Tensor | np.ndarray):
        if images.ndim not in (3, 4):
            raise InputError(f"{name} has images {list(images.shape)}: give [N, H, W], [N, H, W, C] or [N, C, H, W]")
        images = as_pictures(as_array(images), request.config)
    rows = [f"{name}[{row}]" for row in range(len(images))]
    names = class_names([_plain(label) for label in labels], _own_classes(data), rows)
    origins = [image.path if isinstance(image, File) else row for image, row in zip(images, rows)]
    if not (domains and request.by_domain):
        return Pictures(images, names, origins)
    return Pictures(images, names, origins, class_names([_plain(each) for each in domains[0]], (), rows, what="domain"))


def _columns(name: str, data: Any, spool: Spool) -> list[Any]:
    """A data set's images and labels and, if its items have a third field, domains."""
    rows: list[tuple[Any, ...]] = []
    for item in _items(data):
        image, *others = _fields(item)
        if not others:
            raise InputError(f"{name}[{len(rows)}] is not an image and a label: give {KINDS}")
        rows.append((_kept(image, spool), *map(_plain, others[:2])))
        if len(rows) == 1 and isinstance(rows[0][0], np.ndarray) and hasattr(data, "__len__"):
            memory.require(2 * len(data) * rows[0][0].nbytes, f"the images of {name}", "give their files in its place")
    if not rows:
        raise InputError(f"{name} has no images")
    images, *others = zip(*rows)
    return [_together(list(images)), *others]


def _items(data: Any) -> Iterable[Any]:
    """A `Dataset` need not end with an IndexError."""
    return data if isinstance(data, Iterable) else (data[row] for row in range(len(data)))


def _fields(item: Any) -> Sequence[Any]:
    """The image, then any label and domain."""
    if isinstance(item, Mapping):
        keys = ("image", "img", "pixel_values", "x"), (*USUAL_NAMES["label"], "target", "y"), ("domain",)
        found = [next((key for key in usual if key in item), None) for usual in keys]
        if found[0] is None:
            raise InputError(f"the data's items have the keys {list(item)}: call the image 'image'")
        return [item[key] for key in found[: 3 if found[1] else 1] if key]
    return item if isinstance(item, tuple | list) else [item]


def _kept(image: Any, spool: Spool) -> Picture:
    picture = as_picture(image)
    if isinstance(picture, np.ndarray):
        return picture.copy()  # a data set may fill one array again and again
    if not isinstance(picture, Image.Image):
        return picture
    is_plain = picture.mode in ("L", "RGB") and not picture.info.keys() & {"exif", "icc_profile", "transparency"}
    if is_plain and picture.width * picture.height <= SMALL_PIXELS:
        return np.atleast_3d(np.asarray(picture))
    encoded, profile = io.BytesIO(), picture.info.get("icc_profile")
    kind = "TIFF" if picture.mode in ("F", "I", "CMYK") else "PNG"
    picture.save(encoded, kind, compress_level=0, exif=picture.getexif(), icc_profile=profile)
    return spool.add(encoded.getvalue())


def _together(images: list[Any]) -> list[Picture] | np.ndarray:
    """As one array if they can be, which then needs no decoding."""
    are_alike = all(isinstance(each, np.ndarray) and each.shape == images[0].shape for each in images)
    return np.stack(images) if images and are_alike else images


def _plain(label: Any) -> object:
    value = label.tolist() if hasattr(label, "tolist") else label
    if isinstance(value, list):
        return tuple(map(_plain, value))
    return None if isinstance(value, Mapping) else value


def _members(data: Any) -> list[Any]:
    """Each of a `ConcatDataset`'s has its own names for the labels."""
    if type(data) is ConcatDataset:
        return [member for each in data.datasets for member in _members(each)]
    return [data]


def _own_classes(data: Any) -> list[str]:
    """As torchvision's data sets name them, unless a transform has changed the labels, as any other wrapper may."""
    if type(data) is Subset:
        return _own_classes(data.dataset)
    if type(data) is ConcatDataset:
        first, *others = map(_own_classes, data.datasets)
        if any(each != first for each in others):
            raise InputError("a Subset joins data sets with different classes: take a Subset of each, and join those")
        return first
    classes = getattr(data, "classes", None)
    return [*map(str, classes)] if isinstance(classes, list) and not getattr(data, "target_transform", None) else []


def _table(name: str, data: Any, request: Request, spool: Spool) -> Table:
    images: list[Picture] = []
    columns: dict[str, list[object]] = {}
    column = ""
    for batch in _batches(data):
        column = _image_column(name, batch.schema, request.config.image_column)
        images += [spool.add(each) if isinstance(each, bytes) else each for each in _encoded(batch, column, name)]
        for key, cells in plain_columns(batch).items():
            columns.setdefault(key, []).extend(cells)
    numbered = {key: list(kind.names) for key, kind in (data.features or {}).items() if hasattr(kind, "names")}
    rows = [f"{name}[{row}]" for row in range(len(images))]
    return Table(File((name,), name), column, images, rows, columns, numbered)


def _batches(data: Any) -> Iterator[pa.Table]:
    """In this form the images stay encoded."""
    if getattr(data, "format", {}).get("type") == "custom":
        raise InputError("the data set has a transform, which would be lost: apply it with `map`, or `reset_format()`")
    return data.with_format("arrow").iter(BATCH_ROWS)


def _image_column(name: str, schema: pa.Schema, asked: str) -> str:
    return pick(File((name,), name), "image", schema.names, [each.name for each in schema if holds_images(each)], asked)


def _encoded(batch: pa.Table, column: str, name: str) -> Iterator[Picture]:
    for cell in batch[column].to_pylist():
        image = (cell["bytes"] or cell["path"]) if isinstance(cell, dict) else cell
        if not image:
            raise InputError(f"an image of {name} is missing")
        yield as_picture(image)
