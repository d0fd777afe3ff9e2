"""Cuts a data set into tasks."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch.nn import functional as F

from distcl.data.formats import Source
from distcl.data.images import Pictures
from distcl.data.sources import open_source
from distcl.data.split import Shape, Split, Task
from distcl.errors import InputError, suggest
from distcl.randomness import numpy_rng
from distcl.settings import DataConfig, ScenarioConfig

TEST_SHARE = 0.2
"""Held out from a source that has no test split."""
MAX_DECODED_BYTES = 2**36

# fmt: off
ICARL_ORDER = [
    68, 56, 78, 8, 23, 84, 90, 65, 74, 76, 40, 89, 3, 92, 55, 9, 26, 80, 43, 38, 58, 70, 77, 1, 85,
    19, 17, 50, 28, 53, 13, 81, 45, 82, 6, 59, 83, 16, 15, 44, 91, 41, 72, 60, 79, 52, 20, 10, 31, 54,
    37, 95, 14, 71, 96, 98, 97, 2, 64, 66, 42, 22, 35, 86, 24, 34, 87, 21, 99, 0, 88, 27, 18, 94, 11,
    12, 47, 25, 30, 46, 62, 69, 36, 61, 7, 63, 75, 5, 32, 4, 51, 48, 73, 93, 39, 67, 29, 49, 57, 33,
]
# fmt: on


@dataclass(frozen=True)
class Scenario:
    classes: list[str]
    """Names in the order learned."""
    tasks: list[Task]
    validation: list[Split]
    test: list[Split]

    @cached_property
    def fingerprint(self) -> str:
        """Changes with the training data, so that a run cannot resume on other data."""
        digest = hashlib.sha256(repr([self.classes, [task.classes for task in self.tasks]]).encode())
        for task in self.tasks:
            if task.index == 0 or task.classes.start:  # distorted copies follow from the first task
                digest.update(task.train.images.data)
                digest.update(task.train.labels.data)
        return digest.hexdigest()


def build_scenario(data: DataConfig, config: ScenarioConfig, seed: int) -> Scenario:
    source = open_source(data.source)
    classes = _order(source.classes, config, seed)
    same_classes = config.kind in ("permuted", "rotated")
    if not same_classes and config.tasks > len(classes):
        raise InputError(f"scenario.tasks: {config.tasks} tasks need as many classes, but there are {len(classes)}")
    groups = [
        range(int(group[0]), int(group[-1]) + 1)
        for group in np.array_split(np.arange(len(classes)), 1 if same_classes else config.tasks)
    ]

    rows = [_split_class(source, name, data.validation, seed) for name in classes]
    shape = _shape(source.train, np.concatenate([rows[label][0] for label in groups[0]]), data.image_size)
    size = math.prod(shape) * sum(len(part) for each in rows for part in each) * (config.tasks if same_classes else 1)
    if size > MAX_DECODED_BYTES:
        raise InputError(f"the images would take {size / 2**30:.0f} GiB, and the limit is 64: lower data.image_size")

    def decode(pictures: Pictures, part: int) -> list[Split]:
        splits = [
            Split.join([Split.of(pictures.decode(rows[label][part], shape), label) for label in group])
            for group in groups
        ]
        if same_classes:
            images, labels = splits[0].images, splits[0].labels
            return [Split(distort(images, config.kind, seed, task), labels) for task in range(config.tasks)]
        return splits

    train, validation, test = (
        decode(source.train, 0),
        decode(source.train, 1),
        decode(source.test or source.train, 2),
    )
    for index, split in enumerate(test):
        if not len(split):
            raise InputError(f"task {index} (from class '{classes[groups[index][0]]}') has no test images")
    tasks = [Task(index, groups[0 if same_classes else index], split) for index, split in enumerate(train)]
    return Scenario(classes, tasks, validation, test)


def distort(images: np.ndarray, kind: str, seed: int, task: int) -> np.ndarray:
    """Images [N, C, H, W] as a task of the `permuted` or `rotated` scenario shows them."""
    if task == 0 or kind not in ("permuted", "rotated") or not len(images):
        return images
    rng = numpy_rng(seed, kind, task)
    count, channels, height, width = images.shape
    if kind == "permuted":
        order = rng.permutation(height * width)
        return images.reshape(count, channels, -1).take(order, axis=2).reshape(images.shape)
    angle = rng.uniform(0, math.pi)
    cos, sin = math.cos(angle), math.sin(angle)
    turn = torch.tensor([[[cos, -sin * height / width, 0], [sin * width / height, cos, 0]]])
    grid = F.affine_grid(turn, [1, 1, height, width], align_corners=False)
    planes = torch.tensor(images).view(1, -1, height, width).split(4096, dim=1)
    turned = [F.grid_sample(chunk.float(), grid, align_corners=False).round().byte() for chunk in planes]
    return torch.cat(turned, dim=1).view(images.shape).numpy()


def _order(classes: list[str], config: ScenarioConfig, seed: int) -> list[str]:
    order = config.class_order
    if order == "natural":
        return classes
    if order == "shuffled":
        return [classes[i] for i in numpy_rng(seed, "class order").permutation(len(classes))]
    if order == "icarl":
        if len(classes) != len(ICARL_ORDER):
            raise InputError(f"scenario.class_order: 'icarl' orders 100 classes, but there are {len(classes)}")
        return [classes[i] for i in ICARL_ORDER]
    for position, name in enumerate(order):
        if name not in classes:
            raise InputError(f"scenario.class_order: no class is named '{name}'; {suggest(name, classes)}")
        if name in order[:position]:
            raise InputError(f"scenario.class_order: '{name}' is listed twice")
    if not order:
        raise InputError("scenario.class_order: the list is empty")
    return order


def _split_class(source: Source, name: str, validation: float, seed: int) -> tuple[np.ndarray, ...]:
    """Rows for training, validation and test. The draw depends on the class's name and the seed alone."""

    def hold_out(rows: np.ndarray, count: int, purpose: str) -> tuple[np.ndarray, np.ndarray]:
        shuffled, count = numpy_rng(seed, purpose, name).permutation(rows), min(count, len(rows) - 1)
        return np.sort(shuffled[count:]), np.sort(shuffled[:count])

    train = np.flatnonzero(source.train.names == name)
    if source.test is None:
        train, test = hold_out(train, math.ceil(TEST_SHARE * len(train)), "test")
    else:
        test = np.flatnonzero(source.test.names == name)
    return *hold_out(train, round(validation * len(train)), "validation"), test


def _shape(pictures: Pictures, rows: np.ndarray, size: int | str) -> Shape:
    """Decided by the first task's images, since later tasks must not change what it learns."""
    shapes = {pictures.shape_of(row) for row in rows[:: max(1, len(rows) // 1000)]}
    channels = max(shape[0] for shape in shapes)
    if isinstance(size, int):
        return channels, size, size
    if len({shape[1:] for shape in shapes}) > 1:
        return channels, 64, 64
    _, height, width = shapes.pop()
    return (channels, height, width) if max(height, width) <= 224 else (channels, 64, 64)
