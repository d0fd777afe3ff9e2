"""IDX files, which MNIST comes in."""

import gzip
import math
import re
import zlib
from functools import partial

import numpy as np

from distcl.common import memory
from distcl.data.formats.columns import class_names
from distcl.data.formats.naming import data_sets, first_for_training, split_of_file
from distcl.data.formats.readings import Content, Part, Reading, Request
from distcl.data.images import Pictures
from distcl.data.listing import File
from distcl.errors import InputError

IDX_NAME = re.compile(r"[-.]idx\d")


def idx_readings(files: list[File], request: Request) -> list[Reading]:
    # torchvision keeps each file both packed and unpacked.
    unique = {file.name.removesuffix(".gz"): file for file in reversed(files) if IDX_NAME.search(file.name)}
    images = [file for _, file in sorted(unique.items()) if re.search(r"images[-.]idx3", file.parts[-1])]
    return [
        Reading(name, f"IDX files such as {first_for_training(found).name}", partial(_read, found, unique, request))
        for name, found in data_sets(images).items()
    ]


def _read(files: list[File], beside: dict[str, File], request: Request) -> Content:
    parts, used = [], []
    for file in files:
        name = re.sub(r"images([-.])idx3(?!.*/)", r"labels\1idx1", file.name.removesuffix(".gz"))
        if name not in beside:
            raise InputError(f"{file.path} has no labels: {name} is missing")
        images, labels = _array(file, 3), _array(beside[name], 1)
        if len(images) != len(labels):
            raise InputError(f"{file.path} has {len(images)} images, but {name} has {len(labels)} labels")
        rows = [f"{file.path}, image {row}" for row in range(len(images))]
        names = class_names(labels.tolist(), request.numbered, rows)
        parts.append(Part(file.path, split_of_file(file), Pictures(images[..., None], names, rows)))
        used += [file, beside[name]]
    return Content(parts, used, request.numbered)


def _array(file: File, dimensions: int) -> np.ndarray:
    try:
        with file.open() as raw, gzip.open(raw) if file.suffix == ".gz" else raw as stream:
            header = stream.read(4 + 4 * dimensions)
            if header[:4] != bytes([0, 0, 8, dimensions]) or len(header) < 4 + 4 * dimensions:
                raise InputError(f"{file.path} is not an IDX file of bytes with {dimensions} dimensions")
            shape = np.frombuffer(header, ">u4", offset=4).tolist()
            memory.require(math.prod(shape), f"the {shape[0]:,} items of {file.path}", "give a part of the data")
            content = stream.read(math.prod(shape) + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{file.path} is missing, cut off or damaged: {error}") from None
    if len(content) != math.prod(shape):
        raise InputError(f"{file.path} is cut off or damaged: its header promises {shape[0]} items")
    return np.frombuffer(content, np.uint8).reshape(shape)
