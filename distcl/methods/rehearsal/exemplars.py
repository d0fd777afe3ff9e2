"""The real images that a method trains on, and those that it keeps under one budget for all classes."""

from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from distcl.common.randomness import Key, numpy_rng
from distcl.data.split import Split, Task
from distcl.methods.rehearsal.config import RehearsalConfig, Selection
from distcl.methods.single_network import SingleNetwork
from distcl.methods.state import Entries

ConfigT = TypeVar("ConfigT", bound=RehearsalConfig)


@dataclass(frozen=True)
class Exemplars:
    images: np.ndarray
    """The best come first."""
    count: int
    """How many images the class came with."""


class KeepsExemplars(SingleNetwork[ConfigT]):
    exemplars = Entries("exemplars/{}", Exemplars)
    """By class."""

    def exemplars_of(self, label: int) -> Split:
        return Split.of(self.exemplars[label].images, label)

    def keep_exemplars(self, task: Task, budget: int, selection: Selection, key: Key) -> None:
        """The old classes give up their last exemplars, to make room for the task's."""
        quota = budget // task.classes.stop
        for label in range(task.classes.start):
            old = self.exemplars[label]
            if len(old.images) > quota:
                self.exemplars[label] = Exemplars(old.images[:quota].copy(), old.count)
        for label in task.classes:
            images = task.train.of_class(label)
            order = self._rank(images, min(quota, len(images)), selection, numpy_rng(*key, "exemplars", label))
            pixels = images[order].images if len(order) else np.empty((0, *self.inputs.shape), np.uint8)
            self.exemplars[label] = Exemplars(pixels, len(images))

    def _rank(self, images: Split, count: int, selection: Selection, rng: np.random.Generator) -> np.ndarray:
        if selection == "random" or not count:
            return rng.permutation(len(images))[:count]
        if selection == "herding":
            return herd(self.unit_features(images), count)
        confidence = torch.tensor(self.logits(images)).double().log_softmax(1)[:, images.labels[0]]
        return np.argsort(-confidence.numpy(), kind="stable")[:count]


def real_images(task: Task, per_class: int, key: Key) -> Split:
    """A random `per_class` images of each new class, or with 0 all of them, sorted by class."""
    shuffled = task.train[numpy_rng(*key, "real").permutation(len(task.train))]
    return Split.join([shuffled.of_class(label)[: per_class or None] for label in task.classes])


def herd(features: np.ndarray, count: int) -> np.ndarray:
    """Distinct rows of unit-length `features`, each the one that brings the mean so far closest to the whole's."""
    mean, chosen = features.mean(0), np.empty(count, int)
    wanted = mean.copy()
    for position in range(count):
        fit = np.einsum("nd,d->n", features, wanted)  # not BLAS, whose threads would compete with the workers
        fit[chosen[:position]] = -np.inf
        chosen[position] = fit.argmax()
        wanted += mean - features[chosen[position]]
    return chosen
