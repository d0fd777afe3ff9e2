"""What `predict` takes: files, folders, archives, open files, PIL images, arrays, tensors and data sets."""

import logging
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from numbers import Number
from pathlib import Path
from typing import IO, cast

import numpy as np
import torch
from torch.utils.data import Dataset

from distcl.data.formats.objects import as_picture, images_of, is_hugging_face
from distcl.data.listing import File, describe, kinds_of, list_archive, list_folder
from distcl.data.pixels import UNREADABLE_SUFFIXES, Picture, has_image_suffix, is_image
from distcl.errors import InputError

log = logging.getLogger(__name__)

Input = str | os.PathLike[str] | IO[bytes] | Picture | torch.Tensor | Dataset[object]


def pictures_in(inputs: Input | Iterable[Input]) -> Iterator[Picture]:
    if isinstance(inputs, str | os.PathLike):
        yield from _files(Path(inputs))
    elif isinstance(inputs, np.ndarray | torch.Tensor) and not _holds_objects(inputs):
        yield from _arrays(inputs)
    elif isinstance(inputs, Dataset) or is_hugging_face(inputs):
        yield from images_of(inputs)
    elif isinstance(inputs, Mapping):
        if len(inputs) != 1:
            raise InputError(f"the data has the keys {list(inputs)}: give the images of one, as in data['test']")
        yield from pictures_in(*inputs.values())
    elif isinstance(inputs, tuple) and len(inputs) in (2, 3) and all(map(_are_labels, inputs[1:])):
        yield from pictures_in(inputs[0])
    elif hasattr(inputs, "read"):
        stream = cast(IO[bytes], inputs)
        if stream.seekable():
            stream.seek(0)  # it may have just been written
        yield stream.read()
    elif isinstance(inputs, Iterable) and not isinstance(inputs, bytes):
        for each in inputs:
            yield from pictures_in(cast(Input, each))
    else:
        yield cast(Picture, inputs)  # decoding refuses what is no picture


def _holds_objects(values: np.ndarray | torch.Tensor) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in "OU"


def _arrays(values: np.ndarray | torch.Tensor) -> Iterator[Picture]:
    """Of three axes, a tensor's first or an array's last are channels if they are 1, 3 or 4 long."""
    channels = 0 if isinstance(values, torch.Tensor) else -1
    is_one = values.ndim < 3 or (values.ndim == 3 and values.shape[channels] in (1, 3, 4))
    return map(as_picture, [values] if is_one else values)


def _are_labels(values: object) -> bool:
    """Whether they are single numbers or names, or one number. Names of files that exist are more images."""
    if _is_number(values):
        return True
    if isinstance(values, str | bytes) or not isinstance(values, Collection) or getattr(values, "ndim", 1) != 1:
        return False
    return all(
        not os.path.lexists(each) and not has_image_suffix(each) if isinstance(each, str) else _is_number(each)
        for each in values
    )


def _is_number(value: object) -> bool:
    return isinstance(value, Number) or getattr(value, "ndim", None) == 0


def _files(path: Path) -> list[File]:
    """Every file that could be an image, so that each gets a label or an error."""
    given = File((path.name,), str(path))
    if not path.is_dir() and given.suffix != ".zip":
        return [given]
    listing = list_folder(path) if path.is_dir() else list_archive(given)
    images = [file for file in listing.files if file.suffix in UNREADABLE_SUFFIXES or is_image(file)]
    if not images:
        raise InputError(f"{path} holds no images")
    if left_out := listing.left_out + kinds_of(set(listing.files).difference(images)):
        log.info("left out of %s: %s", path, describe(left_out))
    return images
