"""NumPy's `.npz` archives."""

import math
import zipfile
import zlib
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy

from distcl.common import memory
from distcl.data.formats.columns import class_names, pick
from distcl.data.formats.naming import data_sets, is_plain, split_of, split_of_file
from distcl.data.formats.readings import UNLABELLED, Content, Part, Reading, Request
from distcl.data.images import Pictures
from distcl.data.levels import Levels, suits, to_8_bits
from distcl.data.listing import File
from distcl.errors import InputError
from distcl.settings import DataConfig

Arrays = dict[str, np.ndarray]


class Keys(NamedTuple):
    """Of one split's arrays."""

    name: str
    split: str | None
    images: str
    labels: str | None
    domains: str | None


def npz_readings(files: list[File], request: Request) -> list[Reading]:
    """Files whose names give no split are not taken for shards: each is a data set of its own."""
    found: dict[str, list[File]] = {}
    for name, together in data_sets(files).items():
        found |= {name: together} if any(map(split_of_file, together)) else {file.name: [file] for file in together}
    return [
        Reading(name, f"the arrays in {' and '.join(file.name for file in each[:3])}", partial(_read, each, request))
        for name, each in found.items()
    ]


def _read(files: list[File], request: Request) -> Content:
    content = Content([], files)
    for file in files:
        arrays = _load(file)
        used = set()
        for name, split, image_key, label_key, domain_key in _by_split(file, arrays, request):
            images = as_pictures(arrays[image_key], request.config)
            rows = [f"{file.path}, {image_key}[{row}]" for row in range(len(images))]
            if label_key is None:
                names = [UNLABELLED] * len(images)
            else:
                names = class_names(arrays[label_key].ravel().tolist(), (), rows)
            domains = class_names(arrays[domain_key].ravel().tolist(), (), rows, what="domain") if domain_key else []
            content.parts.append(Part(name, split, Pictures(images, names, rows, domains)))
            used |= {image_key, label_key, domain_key}
        content.left_out["other arrays"] += len(arrays.keys() - used)
    return content


def as_pictures(array: np.ndarray, config: DataConfig) -> np.ndarray:
    """[N, H, W, C], from that, [N, H, W] or [N, C, H, W]."""
    images = array if array.ndim == 4 else array[..., None]
    if images.shape[3] not in (1, 3, 4):
        images = np.moveaxis(images, 1, 3)
    return images if config.pixel_range else _as_bytes_if_usual(images)


def _as_bytes_if_usual(images: np.ndarray) -> np.ndarray:
    """Arrays from 0 to 1 or from 0 to 255 are 8-bit images in a wider type. A 16-bit type means what it says."""
    if images.dtype.name in ("uint8", "uint16", "int16") or images.dtype.kind not in "biuf" or not images.size:
        return images
    extent = Levels(float(images.min()), float(images.max()))
    for levels in (Levels(0, 1), Levels(0, 255)):
        if suits(levels, extent, clipped=0):
            return np.concatenate(
                [to_8_bits(chunk, levels) for chunk in np.array_split(images, len(images) // 1024 + 1)]
            )
    return images


def _by_split(file: File, arrays: Arrays, request: Request) -> list[Keys]:
    """Arrays are told apart by their dimensions, and placed by name."""
    groups: dict[str | None, Arrays] = defaultdict(dict)
    for key, array in arrays.items():
        groups[split_of(key)][key] = array
    found = []
    for split, own in groups.items():
        pictures = [key for key, array in own.items() if array.ndim in (3, 4)]
        if not pictures and len(groups) > 1:
            continue
        images = _pick(file, "image", own, pictures, request.config.image_column)
        place = split or split_of_file(file)
        if place is None and len(groups) > 1 and "train" not in groups and is_plain(images):
            place = "train"  # as in x, y, x_test and y_test
        count = len(own[images])
        fitting = [key for key, array in own.items() if array.shape in ((count,), (count, 1))]
        wanted = request.config.domain_column or "domain"
        domains = next((key for key in fitting if request.by_domain and key.startswith(wanted)), None)
        fitting = [key for key in fitting if key != domains]
        unlabelled = len(own) == 1 and place not in ("train", None)
        labels = None if unlabelled else _pick(file, "label", own, fitting, request.config.label_column)
        found.append(Keys(f"{images} in {file.path}", place, images, labels, domains))
    return found


def _pick(file: File, what: str, arrays: Arrays, fitting: list[str], asked: str) -> str:
    """`asked` may leave out the split, as `y` does for `y_train`."""
    matches = [key for key in fitting if key == asked] or [key for key in fitting if asked and key.startswith(asked)]
    shapes = [f"{key} {list(array.shape)}" for key, array in arrays.items()]
    return pick(file, what, shapes, fitting, matches[0] if matches else asked)


def _load(file: File) -> Arrays:
    try:
        with file.open() as stream, zipfile.ZipFile(stream) as archive:
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            size = sum(_promised_bytes(archive, name) for name in names)
            memory.require(size, f"the arrays in {file.path}", "give a part of the data")
            return {name.removesuffix(".npy"): npy.read_array(archive.open(name)) for name in names}
    except (OSError, ValueError, EOFError, TypeError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{file.path} is cut off, holds Python objects, or is not .npz: {error}") from None


def _promised_bytes(archive: zipfile.ZipFile, name: str) -> int:
    with archive.open(name) as member:
        read_header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(member)
    return math.prod(shape) * dtype.itemsize
