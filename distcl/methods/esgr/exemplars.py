"""The real images that a method trains on, and those that it keeps under one budget for all classes."""

from typing import Any

import numpy as np
import torch

from distcl.data.split import Split, Task
from distcl.methods.esgr.config import Selection
from distcl.methods.single_network import SingleNetwork
from distcl.randomness import Key, numpy_rng


def real_images(task: Task, per_class: int, key: Key) -> Split:
    """A random `per_class` images of each new class, or with 0 all of them, sorted by class."""
    shuffled = task.train[numpy_rng(*key, "real").permutation(len(task.train))]
    return Split.join([shuffled.of_class(label)[: per_class or None] for label in task.classes])


def keep_exemplars(method: SingleNetwork[Any], task: Task, budget: int, selection: Selection, key: Key) -> None:
    """Sets `exemplars/LABEL` to each class's `images`, best first, and the `count` that it came with."""
    quota = budget // task.classes.stop
    for label in range(task.classes.start):
        if len((old := method.state[f"exemplars/{label}"])["images"]) > quota:
            method.state[f"exemplars/{label}"] = old | {"images": old["images"][:quota].copy()}
    for label in task.classes:
        images = task.train.of_class(label)
        order = _rank(method, images, min(quota, len(images)), selection, numpy_rng(*key, "exemplars", label))
        method.state[f"exemplars/{label}"] = {"images": images.images[order], "count": len(images)}


def exemplars_of(method: SingleNetwork[Any], label: int) -> Split:
    return Split.of(method.state[f"exemplars/{label}"]["images"], label)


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


def _rank(
    method: SingleNetwork[Any], images: Split, count: int, selection: Selection, rng: np.random.Generator
) -> np.ndarray:
    if selection == "random" or not count:
        return rng.permutation(len(images))[:count]
    if selection == "herding":
        return herd(method.apply("directions", images), count)
    confidence = torch.tensor(method.apply("logits", images)).double().log_softmax(1)[:, images.labels[0]]
    return np.argsort(-confidence.numpy(), kind="stable")[:count]
