"""What `predict` takes: files, folders, archives, open files, PIL images and arrays."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, cast

import numpy as np
import torch

from distcl.data.listing import File, describe, kinds_of, list_archive, list_folder
from distcl.data.pixels import UNREADABLE_SUFFIXES, Picture, is_image
from distcl.errors import InputError

log = logging.getLogger(__name__)

Input = str | os.PathLike[str] | IO[bytes] | Picture


def pictures_in(inputs: Input | Iterable[Input]) -> Iterator[Picture]:
    if isinstance(inputs, str | os.PathLike):
        yield from _files(Path(inputs))
    elif isinstance(inputs, np.ndarray) and (inputs.ndim < 3 or (inputs.ndim == 3 and inputs.shape[2] in (1, 3, 4))):
        yield inputs
    elif hasattr(inputs, "read"):
        stream = cast(IO[bytes], inputs)
        if stream.seekable():
            stream.seek(0)  # it may have just been written
        yield stream.read()
    elif isinstance(inputs, Iterable) and not isinstance(inputs, bytes | torch.Tensor):
        for each in inputs:
            yield from pictures_in(cast(Input, each))
    else:
        yield cast(Picture, inputs)  # decoding refuses what is no picture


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
