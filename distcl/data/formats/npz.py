"""NumPy's `.npz` archives."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from distcl.data.formats.naming import SPLITS, name_labels, pick, split_of
from distcl.data.images import Pictures
from distcl.errors import InputError
from distcl.settings import DataConfig


def read_npz(file: Path, config: DataConfig) -> dict[str, Pictures]:
    """Arrays are told apart by their dimensions, and put in splits by their names, such as `x_train`."""
    try:
        with np.load(file) as archive:
            arrays = dict(archive)
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{file} is cut off, holds Python objects, or is not .npz: {error}") from None
    splits = {}
    for split in SPLITS:
        mine = {name: array for name, array in arrays.items() if split_of(name) == split}
        pictures = [name for name, array in mine.items() if array.ndim in (3, 4)]
        if not pictures and split != "train":
            continue
        images = mine[pick(file, "image", [*mine], pictures, config.image_column)]
        columns = [name for name, array in mine.items() if array.shape in ((len(images),), (len(images), 1))]
        labels = mine[pick(file, "label", [*mine], columns, config.label_column)].ravel()
        if len(labels) != len(images) or not len(images):
            raise InputError(f"{file} has {len(images)} images and {len(labels)} labels")
        if images.ndim == 4 and images.shape[3] not in (1, 3, 4):
            images = np.moveaxis(images, 1, 3)
        if images.dtype != np.uint8:
            if images.dtype.kind not in "fiub" or not 0 <= images.min() <= images.max() <= 255:
                raise InputError(f"{file}: pixel values must run from 0 to 255, or from 0 to 1")
            images = np.rint(images * (255.0 if images.max() <= 1 else 1.0)).astype(np.uint8)
        splits[split] = Pictures(images, name_labels(labels, (), file), lambda row: f"{file}, image {row}")
    return splits
