"""The three-part loss of many individuals on one batch. Activations are [individuals, units, batch]."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.arrays import Tree, to_torch
from distcl.data.split import Split
from distcl.methods.evocl.config import EvoCLConfig
from distcl.methods.evocl.individual import Individual
from distcl.models.backbones import Architecture
from distcl.models.classifier import pixels

PARTS = ("current", "past", "mse")


class Batch(NamedTuple):
    images: Tensor
    """[B, C, H, W], standardised; those of the task's own classes come first."""
    previous: Tensor
    """[latent, B + P]: the previous extractor's features of the images, then P from the buffer."""
    labels: Tensor
    """[B + P]"""
    current: int
    """How many images are of the task's own classes."""


class Objective:
    """`data`: the task's images, then the probes of the old classes, then those of the new ones."""

    def __init__(
        self, device: torch.device, config: EvoCLConfig, architecture: Architecture, data: Split, past: Tree
    ) -> None:
        self.device, self.config = device, config
        previous = Individual.of(architecture, past["network"], device)
        self.first_stage, self.last_stage = previous.extractor[0], previous.extractor[-1]
        self.real, self.old_probes = past["real"], past["old_probes"]
        self.old, self.seen = len(past["network"]["head.bias"]), int(data.labels.max()) + 1
        buffer = to_torch(past["buffer"], device)
        self.images = torch.tensor(data.images, device=device)
        self.labels = torch.cat([torch.tensor(data.labels, device=device), buffer["labels"]])
        self.previous = torch.cat([previous.embed(data), buffer["features"].float()])

    def batch(self, rng: np.random.Generator) -> Batch:
        """All classes weigh alike. Half of the new classes' images are probes, or being one would mark the old."""
        size, images = self.config.batch_size, len(self.images)
        counts = [size, 0, 0, round(size * self.old / (self.seen - self.old)) * self.config.past_loss]
        if self.config.past_loss and self.old_probes:
            old = min(size - 1, round(size * self.old / self.seen))
            counts = [math.ceil((size - old) / 2), (size - old) // 2, old, old // 4]
        boundary = self.real + self.old_probes
        spans = [(0, self.real), (boundary, images), (self.real, boundary), (images, len(self.labels))]
        drawn = np.concatenate([rng.integers(*span, count) for span, count in zip(spans, counts) if count])
        rows = torch.from_numpy(drawn).to(self.device)
        inputs = self.first_stage(pixels(self.images.index_select(0, rows[:size])))
        return Batch(inputs, self.previous[rows].T.contiguous(), self.labels[rows], counts[0] + counts[1])

    def losses(self, matrices: list[Tensor], batch: Batch, first: Tensor | None = None) -> Tensor:
        """[individuals, 3]: the `PARTS`, weighted so that their sum is the loss.

        `matrices` are those of the space's layers, less the first if its output is given as `first`.
        """
        *extractor, head = matrices[:-2] if self.config.adapts else matrices
        size, rows = len(batch.images), len(batch.labels)
        features = self._extract(extractor, batch, first, len(head))
        entropy = _cross_entropy(affine(head, features), batch.labels[:size])
        current, past = entropy[:, : batch.current].sum(1), entropy[:, batch.current :].sum(1)
        error = torch.zeros_like(past)
        if self.config.adapts:
            adapter_in, adapter_out = matrices[-2:]
            previous = batch.previous.expand(len(head), -1, -1)
            adapted = _unit(affine(adapter_out, F.gelu(affine(adapter_in, previous))).add_(previous))
            past = past + _cross_entropy(affine(head, adapted[..., size:]), batch.labels[size:]).sum(1)
            error = (adapted[..., :size] - features).square().sum((1, 2)) * (self.config.alpha / size)
        return torch.stack([current / rows, past / rows, error], 1)

    def _extract(self, matrices: list[Tensor], batch: Batch, first: Tensor | None, count: int) -> Tensor:
        if self.config.freeze_extractor:
            return batch.previous[:, : len(batch.images)].expand(count, -1, -1)
        if self.config.backbone == "convnet":
            return _unit(affine(matrices[-1], _convolve(matrices[:-1], batch.images)))
        if first is None:
            first, matrices = (
                affine(matrices[0], batch.images.flatten(1).T.expand(count, -1, -1)),
                matrices[1:],
            )
        for matrix in matrices:
            first = affine(matrix, first.relu_())
        if self.config.backbone == "insert":
            first = self.last_stage(first.mT + batch.images).mT
        return _unit(first)


def affine(matrices: Tensor, inputs: Tensor) -> Tensor:
    return torch.baddbmm(matrices[..., -1:], matrices[..., :-1], inputs)


def _convolve(matrices: list[Tensor], maps: Tensor) -> Tensor:
    """The `convnet` backbone's stages, with each individual as one group of channels."""
    count = len(matrices[0])
    for depth, matrix in enumerate(matrices):
        kernels = matrix[..., :-1].flatten(0, 1).unflatten(1, (-1, 3, 3))
        maps = F.gelu(F.conv2d(maps, kernels, matrix[..., -1].flatten(), 2, 1, groups=count if depth else 1))
    return maps.reshape(len(maps), count, -1).permute(1, 2, 0)


def _unit(features: Tensor) -> Tensor:
    return features * features.square().sum(1, keepdim=True).clamp(min=1e-24).rsqrt()


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return -logits.log_softmax(1).gather(1, labels.expand(len(logits), 1, -1))[:, 0]
