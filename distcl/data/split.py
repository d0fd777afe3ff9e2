"""Labelled images, and the tasks that they form."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from distcl.common.threads import map_on_threads
from distcl.data.distortions import Distortion
from distcl.data.encoded import Encoded
from distcl.data.inputs import Inputs
from distcl.runtime.requests import Bulky

SHARD_IMAGES, SHARD_VALUES = 4096, 2**24
"""The most that one call gets. They are fixed, so that results do not depend on the number of workers."""


@dataclass(frozen=True, eq=False)
class Split(Bulky):
    """`images` [N, C, H, W] of uint8 and their `labels` [N]: classes' positions in the order learned.

    Behind a frozen pretrained trunk the images may be its features, [N, D, 1, 1] of float32.
    Selecting and joining never decode, so the driver can do both with a data set of any size.
    """

    values: np.ndarray
    """The `images` themselves, or [N] objects of which each is an `Encoded` image or an array [C, H, W]."""
    labels: np.ndarray
    name: str | None = None
    """Of images that come again and again, so that a worker can keep their features."""

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: np.ndarray | slice) -> "Split":
        return Split(self.values[rows], self.labels[rows])

    @cached_property
    def images(self) -> np.ndarray:
        """Decodes them if they are not, on all of this process's threads."""
        if not self._is_encoded or not len(self):
            return self.values
        images = np.empty((len(self), *self.values[0].shape), np.uint8)

        def decode(row: int) -> None:
            image = self.values[row]
            images[row] = image.decode() if isinstance(image, Encoded) else image

        map_on_threads(decode, range(len(self)), torch.get_num_threads())
        return images

    @property
    def are_pixels(self) -> bool:
        return self.values.dtype.kind != "f"

    @property
    def shard_size(self) -> int:
        return min(SHARD_IMAGES, max(1, SHARD_VALUES // math.prod(self.values[0].shape))) if len(self) else 1

    @cached_property
    def shards(self) -> list["Split"]:
        """They stay the same objects, so each goes to the object store once."""
        return self.in_batches(self.shard_size)

    def in_batches(self, size: int) -> list["Split"]:
        cuts = (slice(start, start + size) for start in range(0, len(self), size))
        return [Split(self.values[cut], self.labels[cut], self.name and f"{self.name}/{cut.start}") for cut in cuts]

    def named(self, name: str | None) -> "Split":
        return Split(self.values, self.labels, name)

    def of_class(self, label: int) -> "Split":
        return self[self.labels == label]

    def distorted(self, distortion: Distortion) -> "Split":
        if self._is_encoded:
            distorted = (dataclasses.replace(image, distortion=distortion) for image in self.values)
            return Split(np.fromiter(distorted, object), self.labels)
        return Split(distortion.of_bytes(self.values), self.labels)

    def forget_pixels(self) -> None:
        """Frees what `images` has decoded."""
        for split in (self, *self.shards):
            vars(split).pop("images", None)

    def measure(self) -> Inputs:
        sample = self[:: max(1, len(self) * math.prod(self.values[0].shape) // SHARD_VALUES)].images
        sample = sample / (255 if self.are_pixels else 1)
        mean, std = sample.mean((0, 2, 3)), sample.std((0, 2, 3)).clip(min=1e-2)
        return Inputs(sample.shape[1:], tuple(mean.tolist()), tuple(std.tolist()))

    @staticmethod
    def of(images: np.ndarray, label: int = -1) -> "Split":
        """Images of one class, or of an unknown one."""
        return Split(images, np.full(len(images), label, np.int64))

    @staticmethod
    def join(splits: Sequence["Split"]) -> "Split":
        values = [split.values for split in splits]
        if any(split._is_encoded for split in splits):
            values = [np.fromiter(each, object) for each in values]
        return Split(np.concatenate(values), np.concatenate([split.labels for split in splits]))

    def pieces(self) -> Iterator[object]:
        if not self._is_encoded or not len(self):
            yield self.values, self.labels, self.name
            return
        for shard in self.in_batches(self.shard_size):
            read = (image.for_workers() if isinstance(image, Encoded) else image for image in shard.values)
            yield np.fromiter(read, object), shard.labels, self.name

    @classmethod
    def of_pieces(cls, pieces: list[Any]) -> "Split":
        first, *others = (Split(*piece) for piece in pieces)
        return Split.join([first, *others]).named(first.name) if others else first

    @property
    def _is_encoded(self) -> bool:
        return self.values.dtype == object


@dataclass(frozen=True)
class Task:
    """All that a method may see of a task."""

    index: int
    classes: range
    """The task's classes. For a method that `revisits`, `train` may hold earlier ones too."""
    train: Split
