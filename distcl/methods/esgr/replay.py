"""How many real and generated images stand for a class, and the batches of balance `v2`."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distcl.common.arrays import Weights
from distcl.common.randomness import Key, numpy_rng
from distcl.data.split import Split
from distcl.methods.esgr.config import EsgrConfig
from distcl.models.backbones import Architecture
from distcl.training.supervised import ClassifierTraining


class Portion(NamedTuple):
    distinct: int
    """Real images."""
    real: int
    """The same, with their repeats."""
    generated: int


def old_portion(config: EsgrConfig, images: int, exemplars: int) -> Portion:
    """For a class that came with `images` and has `exemplars` left."""
    total = min(images, config.per_class or images)
    distinct = 0 if config.variant == "gens" else min(total, exemplars)
    if config.variant == "reals":
        return Portion(distinct, total if distinct else 0, 0)
    real = max(distinct, round(config.real_share * total)) if distinct else 0
    return Portion(distinct, real, total - real)


def new_portion(config: EsgrConfig, images: int, old_classes: int) -> Portion:
    total = min(images, config.per_class or images)
    if config.balance == "none" or config.variant == "reals" or (not old_classes and config.variant == "mix"):
        return Portion(total, total, 0)
    like_old = old_portion(config, images, config.exemplars // max(1, old_classes))
    if config.balance == "v1" or not like_old.real:
        return like_old
    return Portion(total, total, total * like_old.generated // like_old.real)


def old_batch_size(batch_size: int, old_classes: int, classes: int) -> int:
    return max(1, batch_size * old_classes // classes)


class PooledTraining(ClassifierTraining):
    """An epoch is a pass over the old classes' images; each batch is filled up from the new classes' pool."""

    def __init__(
        self,
        device: torch.device,
        key: Key,
        data: Split,
        config: EsgrConfig,
        architecture: Architecture,
        classes: range,
        weights: Weights | None,
    ) -> None:
        self.classes = classes
        self.old, self.pool = np.flatnonzero(data.labels < classes.start), np.flatnonzero(data.labels >= classes.start)
        super().__init__(device, key, data, config.train, architecture, classes.stop, weights, config.dropout)

    def batches(self, epoch: int) -> list[Tensor]:
        rng = numpy_rng(*self.key, "epoch", epoch)
        size = old_batch_size(self.config.batch_size, self.classes.start, self.classes.stop)
        old, fill = rng.permutation(self.old), min(max(1, self.config.batch_size - size), len(self.pool))
        rows = [
            np.concatenate([old[step * size : (step + 1) * size], rng.choice(self.pool, fill, replace=False)])
            for step in range(math.ceil(len(old) / size))
        ]
        return list(torch.tensor(np.concatenate(rows), device=self.device).split([len(each) for each in rows]))
