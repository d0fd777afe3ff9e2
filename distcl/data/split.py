"""Images in memory, and the tasks that they form."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

Shape = tuple[int, int, int]
"""Channels, height, width."""


@dataclass(frozen=True, eq=False)
class Split:
    """`images` [N, C, H, W] of uint8 and their `labels` [N]: classes' positions in the order learned.

    Behind a pretrained trunk the images are its features, [N, D, 1, 1] of float32.
    """

    images: np.ndarray
    labels: np.ndarray
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Lets a worker recognise images that it has seen."""

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: np.ndarray | slice) -> "Split":
        return Split(self.images[rows], self.labels[rows])

    def of_class(self, label: int) -> "Split":
        return self[self.labels == label]

    @staticmethod
    def of(images: np.ndarray, label: int = -1) -> "Split":
        """Images of one class, or of an unknown one."""
        return Split(images, np.full(len(images), label, np.int64))

    @staticmethod
    def join(splits: Sequence["Split"]) -> "Split":
        return Split(np.concatenate([s.images for s in splits]), np.concatenate([s.labels for s in splits]))


@dataclass(frozen=True)
class Task:
    """All that a method may see of a task."""

    index: int
    classes: range
    """The task's classes. For a method that `revisits`, `train` may hold earlier ones too."""
    train: Split


@dataclass(frozen=True)
class Inputs:
    """The images' shape, and each channel's mean and deviation (0 to 1) in the first task."""

    shape: Shape
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @staticmethod
    def measure(images: np.ndarray) -> "Inputs":
        sample = images[:: max(1, images.size // 2**24)] / (255 if images.dtype == np.uint8 else 1)
        mean, std = sample.mean((0, 2, 3)), sample.std((0, 2, 3)).clip(min=1e-2)
        return Inputs(images.shape[1:], tuple(mean.tolist()), tuple(std.tolist()))
