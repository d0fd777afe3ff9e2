"""Cuts a data set into tasks."""

import hashlib
import logging
import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np

from distcl.common import memory
from distcl.common.randomness import numpy_rng
from distcl.data import grouping, holdouts
from distcl.data.classes import listed_classes, order_classes, refuse_near_names
from distcl.data.distortions import DISTORTED, Distortion
from distcl.data.fingerprint import Fingerprint
from distcl.data.formats import Request
from distcl.data.frames import Frame
from distcl.data.grouping import Group, Portion
from distcl.data.images import Images, Selection
from distcl.data.inputs import Past
from distcl.data.listing import describe
from distcl.data.sources import open_source
from distcl.data.split import Split, Task
from distcl.errors import InputError, some_of
from distcl.settings import ARCHIVES, DataConfig, ScenarioConfig

log = logging.getLogger(__name__)

IN_MEMORY_BYTES = 2**28
"""A data set whose pixels take more stays encoded, and each task is decoded when and where it is learned."""


@dataclass(frozen=True)
class Scenario:
    """The tasks whose data is at hand, with their held-out images; after an update, that is the last task alone."""

    classes: list[str]
    """Names in the order learned."""
    tasks: list[Task]
    validation: list[Split]
    test: list[Split]
    held_out: list[Split]
    """Those of the validation and test images that were taken from the data's training split."""
    limits: list[float]
    """As `Past` has them."""
    fingerprint: Fingerprint
    data_hash: str | None
    """Of all images and labels so far, whatever the seed and the method. A named data set alone needs none."""
    domains: list[str]
    """Each task's, if they have one."""

    @property
    def task_count(self) -> int:
        """With those that an update inherits."""
        return self.tasks[-1].index + 1

    def names_in(self, task: Task) -> list[str]:
        """Of the classes that it has images of."""
        return [self.classes[label] for label in np.unique(task.train.labels)]

    def with_earlier_data(self, task: Task) -> Task:
        return Task(task.index, task.classes, Split.join([each.train for each in self.tasks[: task.index + 1]]))


class Plan:
    """Which classes go to which task. It decodes nothing: `scenario` takes its `selections`, once read."""

    def __init__(
        self, data: DataConfig, config: ScenarioConfig, seed: int, past: Past | None = None, given: object = None
    ) -> None:
        """`given`: the data, if it comes from Python."""
        self.data, self.config, self.seed, self.past = data, config, seed, past
        known, self.listed = past.classes if past else [], set(listed_classes(config))
        self.source = open_source(Request(data, self.listed.union(known), by_domain=config.uses_domains), given)
        domains = grouping.domains_of(self.source, data, config) if config.uses_domains and not past else []
        present = order_classes(self.source.classes, config, seed)
        if config.classes > len(present):
            raise InputError(f"scenario.classes: {config.classes} are asked for, but there are {len(present)}")
        present = present[: config.classes or None]
        if config.kind == "domain" and not past:
            present = grouping.by_first_domain(present, domains, self.source)

        labels = {name: label for label, name in enumerate(dict.fromkeys([*known, *present]))}
        self.classes, self.new = list(labels), list(labels)[len(known) :]
        self.revisited = [name for name in present if labels[name] < len(known)]
        self.same_classes = config.kind in (*DISTORTED, "instance")
        self.groups: list[Group]
        """What each task brings; just one, if all tasks are made from the same images."""
        if past or self.same_classes:
            self.groups = [[Portion(label) for label in sorted(labels[name] for name in present)]]
        elif config.kind == "domain":
            self.groups = grouping.by_domain(self.classes, domains, self.source)
        else:
            self.groups = grouping.by_class(self.classes, config.tasks, domains, self.source)
        repeats = self.same_classes and not past
        self.count = config.tasks if repeats and isinstance(config.tasks, int) else len(self.groups)
        self.portions = [portion for group in self.groups for portion in group]

    def check(self) -> None:
        """Refuses what is most likely a mistake."""
        if self.same_classes and self.past and self.new:
            raise InputError(f"class '{self.new[0]}' is new, but a '{self.config.kind}' scenario has fixed classes")
        if self.config.kind == "task" and self.revisited:
            raise InputError(
                f"the model already knows '{self.revisited[0]}', and in a 'task' scenario a class belongs to one task: "
                "give new classes only"
            )
        if len(self.classes) == 1 and not self.listed:
            raise InputError(
                f"{self.data.source} has one class in all, '{self.classes[0]}', so there is nothing to tell apart. "
                "Give a folder of class folders or, to begin with one class, list it in scenario.class_order"
            )
        refuse_near_names(self.past.classes if self.past else [], self.new, self.listed)
        if not all(self.groups):
            raise InputError(
                f"scenario.tasks: {self.count} tasks need as many classes, but there are {len(self.classes)}"
            )

    @property
    def shares(self) -> holdouts.Shares:
        """What is held out of the source's training split."""
        given = self.source.splits
        return holdouts.Shares(
            0 if "test" in given else self.data.test, 0 if "validation" in given else self.data.validation
        )

    @cached_property
    def selections(self) -> list[Selection]:
        """For each portion, its images in each split that the source has."""
        return [self._select(portion, split) for portion in self.portions for split in self.source.splits]

    @property
    def training_selections(self) -> list[list[Selection]]:
        """For each task, its classes' images in the source's training split."""
        return [[self._select(portion, "train") for portion in group] for group in self.groups]

    @property
    def held_out_selections(self) -> list[Selection]:
        """The images of the source's own validation and test splits."""
        return [each for each in self.selections if each.pictures is not self.source.splits["train"]]

    @property
    def images(self) -> int:
        return sum(len(each.rows) for each in self.selections)

    def fits_in_memory(self, frame: Frame) -> bool:
        """Whether to decode all images once and for all. Arrays that are in memory already stay there."""
        arrays = [pictures.items for pictures in self.source.splits.values()]
        are_decoded = all(isinstance(each, np.ndarray) and frame.takes_as_it_is(each) for each in arrays)
        return are_decoded or self.images * math.prod(frame.shape) <= IN_MEMORY_BYTES

    def learned_images(self, all_tasks: bool) -> int:
        """About how many images the largest task learns, or all tasks."""
        counts = [sum(len(each.rows) for each in task) for task in self.training_selections]
        images = sum(counts) if all_tasks else max(counts)
        return math.ceil(images * (1 - self.shares.test) * (1 - self.shares.validation))

    def check_memory(self, frame: Frame, all_tasks: bool, on_this_machine: bool) -> None:
        """For a method that learns from pixels. The workers' memory counts only if they are `on_this_machine`."""
        if self.fits_in_memory(frame):
            count = self.images
            copies = 2 + (self.count if self.config.kind in DISTORTED else 0)  # by class, by task, and each distortion
        elif on_this_machine:
            count, copies = self.learned_images(all_tasks), 1
        else:
            return
        _, height, width = frame.shape
        what = f"{count:,} images of {width} × {height} pixels"
        memory.require(copies * count * math.prod(frame.shape), what, "lower data.image_size")

    def scenario(self, decoded: list[Images], by_content: bool) -> Scenario:
        """It empties `decoded`, so that no image is held three times."""
        before = (self.past.limits if self.past else []) + [1.0] * len(self.new)
        limits = list(before)
        sides: dict[Portion, list[Images]] = {}
        for portion in reversed(self.portions):
            given = {split: decoded.pop() for split in reversed(self.source.splits)}
            sides[portion], limit = self._hold_out(portion, given, by_content, before[portion.label])
            limits[portion.label] = min(limit, limits[portion.label])
        sides = dict(reversed(sides.items()))
        self._log(sides)

        train, validation, test = (
            [Split.join([Split.of(sides[each][side].values, each.label) for each in group]) for group in self.groups]
            for side in range(3)
        )
        held_out = [*(validation if self.shares.validation else []), *(test if self.shares.test else [])]
        first, old = (self.past.tasks, len(self.past.classes)) if self.past else (0, 0)
        indices, kind = range(first, first + self.count), self.config.kind
        if kind == "instance":
            train = self._phases(train[0])
        elif kind in DISTORTED:
            _, height, width = train[0].values[0].shape
            distortions = [Distortion(kind, self.seed, index, height, width) for index in indices]
            train = [train[0].distorted(each) for each in distortions]
            validation = [validation[0].distorted(each) for each in distortions]
            test = [test[0].distorted(each) for each in distortions]
        if self.same_classes:
            classes = [range(len(self.classes))] * self.count
        else:
            known = accumulate((int(split.labels.max()) + 1 for split in train), max, initial=old)
            classes = [range(*bounds) for bounds in pairwise(known)]
        tasks = [Task(*each) for each in zip(indices, classes, train)]
        outline = repr([self.classes, classes, kind])
        fingerprint = Fingerprint([images for each in sides.values() for images in each], outline)
        data_hash = self._data_hash(sides, by_content)
        domains = [domain for (_, domain), *_ in self.groups if domain is not None]
        return Scenario(self.classes, tasks, validation, test, held_out, limits, fingerprint, data_hash, domains)

    def _select(self, portion: Portion, split: str) -> Selection:
        pictures = self.source.splits[split]
        return Selection(pictures, pictures.rows_of(self.classes[portion.label], portion.domain))

    def _name(self, portion: Portion) -> str:
        name = self.classes[portion.label]
        return name if portion.domain is None else f"{portion.domain}/{name}"

    def _hold_out(
        self, portion: Portion, given: dict[str, Images], by_content: bool, limit: float
    ) -> tuple[list[Images], float]:
        """A portion's images for training, validation and test, and its next limit."""
        pool, shares = given["train"], self.shares
        if by_content:
            rows, limit = holdouts.by_content(pool.digests, shares, limit)
            given = {split: images.take(np.argsort(images.digests, kind="stable")) for split, images in given.items()}
        else:
            if self.data.learn_held_out and not limit:  # an earlier run has learned them
                shares = holdouts.Shares(0, 0)
            test_seed = 0 if self.data.source in ARCHIVES else self.seed  # one test split serves all seeds
            rows = holdouts.by_position(len(pool.values), shares, self.seed, test_seed, self._name(portion))
            limit = limit if self.data.named else 0.0
        held_out = [given.get(split) or pool.take(getattr(rows, split)) for split in ("validation", "test")]
        return [pool.take(rows.train), *held_out], 0.0 if self.data.learn_held_out else limit

    def _log(self, sides: dict[Portion, list[Images]]) -> None:
        train, validation, test = (np.concatenate([each[side].digests for each in sides.values()]) for side in range(3))
        unlisted = sum(map(len, self.source.splits.values())) - len(train) - len(validation) - len(test)
        left_out = self.source.left_out + Counter({"images of classes or domains that the scenario omits": unlisted})
        log.info("layout: %s", self.source.layout)
        log.info("images: %d to learn, %d for validation, %d for the test", len(train), len(validation), len(test))
        for kind, names in (("new", self.new), ("known", self.revisited)):
            log.info("%s classes: %d%s", kind, len(names), f" ({some_of(names)})" if names else "")
        log.info("left out: %s", describe(left_out))
        for split, digests in (("validation", validation), ("test", test)):
            if repeated := int(np.isin(digests, train).sum()):
                log.info("the data's own %s split repeats %d of its training images", split, repeated)
        limits = self.past.limits if self.past else []
        spent = [self.classes[label] for label, _ in sides if label < len(limits) and limits[label] < self.shares.test]
        if spent:
            log.info("an earlier run may have learned more images of %s, so fewer or none are held out", some_of(spent))

    def _data_hash(self, sides: dict[Portion, list[Images]], by_content: bool) -> str | None:
        earlier = self.past.data if self.past else ""
        if self.data.named:
            return hashlib.sha256((earlier + self.data.source).encode()).hexdigest() if earlier else None
        whole = hashlib.sha256(repr([earlier, by_content, list(self.source.splits)]).encode())
        for portion in sorted(sides, key=self._name):
            digests = np.concatenate([images.digests for images in sides[portion]])
            whole.update(self._name(portion).encode() + np.sort(digests).tobytes())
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
