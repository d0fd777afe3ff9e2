"""A task's batches, and the three-part loss on them."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from distcl.common.arrays import Weights, read_only_tensor
from distcl.common.randomness import Key, numpy_rng
from distcl.data.split import Split
from distcl.methods.evocl.config import EvoCLConfig
from distcl.methods.evocl.individual import Individual
from distcl.models.backbones import Architecture
from distcl.models.classifier import pixels
from distcl.training.draws import Draws

PARTS = ("current", "past", "mse")
ADAM_BETAS = (0.9, 0.99)


class Batch(NamedTuple):
    images: Tensor
    """[B, ...], standardised, or as the frozen stages leave them; those of the task's own classes come first."""
    previous: Tensor
    """[latent, B + P]: the previous extractor's features of the images, then P from the buffer. Empty if unused."""
    labels: Tensor
    """[B + P]"""
    current: int
    """How many images are of the task's own classes."""


class Losses(NamedTuple):
    """Each row's share of some individuals' losses. Either tensor may have one individual that stands for all."""

    entropy: Tensor
    """[individuals, B + P]"""
    errors: Tensor | None
    """[individuals, B]: the adapter's."""
    current: int

    def by_row(self) -> Tensor:
        """[individuals, B + P]"""
        if self.errors is None:
            return self.entropy
        return self.entropy + F.pad(self.errors, (0, self.entropy.shape[1] - self.errors.shape[1]))

    def parts(self) -> Tensor:
        """[individuals, 3]: the `PARTS`."""
        current, past = self.entropy[:, : self.current].sum(1), self.entropy[:, self.current :].sum(1)
        return torch.stack([current, past, torch.zeros_like(past) if self.errors is None else self.errors.sum(1)], 1)


class Mix(NamedTuple):
    """How many rows of a batch come from where, in their order."""

    images: int
    new_probes: int
    old_probes: int
    buffer: int


@dataclass(frozen=True)
class Buffer:
    """Features of the old classes, with unit length."""

    features: np.ndarray
    labels: np.ndarray


@dataclass(frozen=True)
class Problem:
    """What a search is given beside its data, which is the task's images, the old classes' probes, then the new's."""

    config: EvoCLConfig
    architecture: Architecture
    previous: Weights
    """The network as the last task left it."""
    buffer: Buffer
    images: int
    """How many rows of the data are the task's images."""
    old_probes: int

    @property
    def generations(self) -> int:
        return self.config.generations_for(self.images)


class Objective:
    def __init__(self, device: torch.device, problem: Problem, data: Split) -> None:
        self.device, self._draws = device, Draws(device)
        self.config = config = problem.config
        previous = Individual.of(device, problem.architecture, problem.previous)
        self.first_stage = nn.Identity() if config.frozen_stages else previous.extractor[0]
        self.last_stage = previous.extractor[-1]
        self.task_images, self.old_probes = problem.images, problem.old_probes
        self.old, self.seen = previous.head.out_features, int(data.labels.max()) + 1
        self.images = read_only_tensor(data.images, device)
        self.labels = torch.tensor(np.concatenate([data.labels, problem.buffer.labels]), device=device)
        if config.adapts or config.freeze_extractor:
            buffer = torch.tensor(problem.buffer.features, device=device).float()
            self.previous = torch.cat([previous.embed(data, config.frozen_stages), buffer])
        else:
            self.previous = torch.empty(len(self.labels), 0, device=device)

    def rows_of(self, key: Key, generation: int) -> Tensor:
        """Of a search that takes one batch a generation."""
        return self._draws.of(generation, lambda number: [self.draw_rows(numpy_rng(*key, "batch", number))])[0]

    def draw_rows(self, rng: np.random.Generator) -> np.ndarray:
        boundary, images = self.task_images + self.old_probes, len(self.images)
        spans = [(0, self.task_images), (boundary, images), (self.task_images, boundary), (images, len(self.labels))]
        return np.concatenate([rng.integers(*span, count) for span, count in zip(spans, self.mix) if count])

    def batch_of(self, rows: Tensor) -> Batch:
        inputs = self.first_stage(pixels(self.images.index_select(0, rows[: self.config.batch_size])))
        current = self.mix.images + self.mix.new_probes
        return Batch(inputs, self.previous[rows].T.contiguous(), self.labels[rows], current)

    @cached_property
    def mix(self) -> Mix:
        """All classes weigh alike. Half of the new classes' images are probes, or being one would mark the old."""
        size = self.config.batch_size
        if not self.config.past_loss:
            return Mix(size, 0, 0, 0)
        if self.old_probes:
            old = min(size - 1, round(size * self.old / self.seen))
            mix = Mix(math.ceil((size - old) / 2), (size - old) // 2, old, old // 4)
        else:
            mix = Mix(size, 0, 0, round(size * self.old / (self.seen - self.old)))
        # Without an adapter, the buffer's features say nothing of this extractor.
        return mix if self.config.adapts else mix._replace(buffer=0)

    def start_of(self, batch: Batch) -> Tensor:
        """What the evolving stages take."""
        return batch.previous[:, : len(batch.images)].T if self.config.freeze_extractor else batch.images

    def features(self, individual: Individual, batch: Batch) -> Tensor:
        """[1, B, latent]"""
        return F.normalize(individual.evolving_stages(self.config)(self.start_of(batch))[None], dim=-1)

    def losses(self, individual: Individual, features: Tensor, batch: Batch) -> Losses:
        """Given features [individuals, B, latent].

        A layer of the adapter or the head may turn one individual into many, by adding each one's noise.
        """
        size, errors = len(batch.images), None
        if self.config.adapts:
            adapted = individual.adapt(batch.previous.T[None])
            errors = (adapted[:, :size] - features).square().sum(2) * (self.config.alpha / size)
            count = len(errors)
            features = torch.cat([features.expand(count, -1, -1), adapted[:, size:].expand(count, -1, -1)], 1)
        entropy = cross_entropy(individual.head(features).mT, batch.labels) / len(batch.labels)
        return Losses(entropy, errors, batch.current)


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """[individuals, rows] for logits [individuals, classes, rows]. In last place, few classes are much slower."""
    return -logits.log_softmax(1).gather(1, labels.expand(len(logits), 1, -1))[:, 0]
