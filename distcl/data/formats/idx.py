"""IDX files, which MNIST comes in."""

import gzip
import math
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from distcl.data.formats.naming import name_labels
from distcl.data.images import Pictures
from distcl.errors import InputError


def read_idx(file: Path, names: Sequence[str]) -> Pictures:
    label_file = file.with_name(re.sub(r"images([-.])idx3", r"labels\1idx1", file.name))
    images, labels = _idx_array(file, 3), _idx_array(label_file, 1)
    if len(images) != len(labels):
        raise InputError(f"{file} has {len(images)} images, but {label_file.name} has {len(labels)} labels")
    return Pictures(images, name_labels(labels, names, label_file), lambda row: f"{file}, image {row}")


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
