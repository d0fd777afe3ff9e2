"""Cuts a data set into tasks."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from distcl.data.distortions import DISTORTED, distort
from distcl.data.formats import Source
from distcl.data.images import Pictures
from distcl.data.sources import open_source
from distcl.data.split import Shape, Split, Task
from distcl.errors import InputError, suggest
from distcl.randomness import numpy_rng
from distcl.settings import DATA_SETS, DataConfig, ScenarioConfig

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


class Selection(NamedTuple):
    """Some images of one class."""

    pictures: Pictures
    rows: np.ndarray


Reader = Callable[[list[Selection]], tuple[list[np.ndarray], bytes]]
"""Gives each selection's images, and a hash of them all that is the same on any machine."""


@dataclass(frozen=True)
class Past:
    """What an update starts from."""

    classes: list[str]
    tasks: int
    shape: Shape
    data: str
    """The hash of what it learned from, or that data set's name."""


@dataclass(frozen=True)
class Scenario:
    """The tasks whose data is at hand, with their held-out images; after an update, that is the last task alone."""

    classes: list[str]
    """Names in the order learned."""
    tasks: list[Task]
    validation: list[Split]
    test: list[Split]
    fingerprint: str
    """Changes with the data, so that a run cannot resume on other data."""
    data_hash: str | None
    """Of all images and labels so far, whatever the seed and the method. A named data set alone needs none."""


class Plan:
    """Which images go where. Nothing is decoded until `read`."""

    def __init__(self, data: DataConfig, config: ScenarioConfig, seed: int, past: Past | None = None) -> None:
        self.data, self.config, self.seed, self.past = data, config, seed, past
        source = open_source(data)
        known = past.classes if past else []
        present = _order(source.classes, config, seed)
        self.classes = known + [name for name in present if name not in known]
        self.revisited = [name for name in present if name in known]
        self.same_classes = config.kind in (*DISTORTED, "instance")
        self.count = 1 if past else config.tasks
        if self.same_classes and past and self.classes != known:
            raise InputError(
                f"class '{self.classes[len(known)]}' is new, but a '{config.kind}' scenario has fixed classes"
            )
        if not self.same_classes and self.count > len(present):
            raise InputError(f"scenario.tasks: {self.count} tasks need as many classes, but there are {len(present)}")
        labels = {name: label for label, name in enumerate(self.classes)}
        self.parts = {
            labels[name]: _split_class(source, name, data.validation, seed)
            for name in sorted(present, key=labels.__getitem__)
        }
        cuts = np.array_split(list(self.parts), 1 if self.same_classes else self.count)
        self.groups: list[list[int]] = [cut.tolist() for cut in cuts]
        for index, group in enumerate(self.groups):
            if not any(len(self.parts[label][2].rows) for label in group):
                raise InputError(f"task {index} (from class '{self.classes[group[0]]}') has no test images")

    def decode(self, selections: list[Selection]) -> tuple[list[np.ndarray], bytes]:
        """The `Reader` for a method that learns from pixels."""
        shape = self.past.shape if self.past else self._shape()
        copies = self.count if self.config.kind in DISTORTED else 1
        if (size := math.prod(shape) * sum(len(each.rows) for each in selections) * copies) > MAX_DECODED_BYTES:
            raise InputError(
                f"the images would take {size / 2**30:.0f} GiB, and the limit is 64: lower data.image_size"
            )
        arrays, digest = [pictures.decode(rows, shape) for pictures, rows in selections], hashlib.sha256()
        for array in arrays:
            digest.update(array.tobytes())
        return arrays, digest.digest()

    def read(self, reader: Reader) -> Scenario:
        arrays, digest = reader([selection for parts in self.parts.values() for selection in parts])
        by_class = {label: arrays[3 * position : 3 * position + 3] for position, label in enumerate(self.parts)}
        train, validation, test = (
            [Split.join([Split.of(by_class[label][part], label) for label in group]) for group in self.groups]
            for part in range(3)
        )
        first, old = (self.past.tasks, len(self.past.classes)) if self.past else (0, 0)
        indices, kind = range(first, first + self.count), self.config.kind
        if kind == "instance":
            train = self._phases(train[0])
        elif kind in DISTORTED:
            train, validation, test = (
                [Split(distort(split.images, kind, self.seed, index), split.labels) for index in indices]
                for (split,) in (train, validation, test)
            )
        if self.same_classes:
            classes = [range(len(self.classes))] * self.count
        else:
            classes = [range(max(old, group[0]), max(old, group[-1] + 1)) for group in self.groups]
        tasks = [Task(*each) for each in zip(indices, classes, train)]
        fingerprint = hashlib.sha256(digest + repr([self.classes, classes, kind]).encode()).hexdigest()
        return Scenario(self.classes, tasks, validation, test, fingerprint, self._data_hash())

    def _data_hash(self) -> str | None:
        earlier = self.past.data if self.past else ""
        if self.data.source in DATA_SETS:
            return hashlib.sha256((earlier + self.data.source).encode()).hexdigest() if earlier else None
        whole = hashlib.sha256(earlier.encode())
        for label in sorted(self.parts, key=self.classes.__getitem__):
            images = (pictures.encoded(row) for pictures, rows in self.parts[label] for row in rows)
            hashes = sorted(hashlib.sha256(bytes(image)).digest() for image in images)  # type: ignore[arg-type]
            whole.update(self.classes[label].encode(errors="surrogateescape") + b"".join(hashes))
        return whole.hexdigest()

    def _phases(self, images: Split) -> list[Split]:
        """Half of the images are the base; the rest come in equal phases, whatever their classes."""
        if self.count == 1:
            return [images]
        if len(images) // 2 < self.count - 1:
            raise InputError(f"scenario.tasks: {len(images)} training images are too few for {self.count} phases")
        order = numpy_rng(self.seed, "phases").permutation(len(images))
        base = math.ceil(len(order) / 2)
        return [images[rows] for rows in (order[:base], *np.array_split(order[base:], self.count - 1))]

    def _shape(self) -> Shape:
        """Decided by the first task's images, since later tasks must not change what it learns."""
        pictures = self.parts[0][0].pictures
        rows = np.concatenate([self.parts[label][0].rows for label in self.groups[0]])
        shapes = {pictures.shape_of(row) for row in rows[:: max(1, len(rows) // 1000)]}
        channels = max(shape[0] for shape in shapes)
        if isinstance(size := self.data.image_size, int):
            return channels, size, size
        if len({shape[1:] for shape in shapes}) > 1:
            return channels, 64, 64
        _, height, width = shapes.pop()
        return (channels, height, width) if max(height, width) <= 224 else (channels, 64, 64)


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


def _split_class(source: Source, name: str, validation: float, seed: int) -> list[Selection]:
    """For training, validation and test. The draw depends on the class's name and the seed alone."""
    train = source.train.rows_of(name)
    held_out = []
    for purpose, given in (("test", source.test), ("validation", source.validation)):
        if given is not None:
            held_out.append(Selection(given, given.rows_of(name)))
            continue
        count = math.ceil(TEST_SHARE * len(train)) if purpose == "test" else round(validation * len(train))
        shuffled, count = numpy_rng(seed, purpose, name).permutation(train), min(count, len(train) - 1)
        train = np.sort(shuffled[count:])
        held_out.append(Selection(source.train, np.sort(shuffled[:count])))
    return [Selection(source.train, train), *reversed(held_out)]
