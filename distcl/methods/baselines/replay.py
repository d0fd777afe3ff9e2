"""Experience replay (Chaudhry et al., arXiv 1902.10486): each step also learns from a reservoir of old images."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from distcl.common.arrays import Weights
from distcl.common.randomness import Key, numpy_rng
from distcl.data.split import Split, Task
from distcl.methods.baselines.config import ReplayConfig
from distcl.methods.shared.footprint import Need, Scale, training_needs
from distcl.methods.single_network import SingleNetwork
from distcl.methods.state import Entry
from distcl.models.backbones import Architecture
from distcl.training.supervised import ClassifierTraining
from distcl.training.workspace import Workspace


@dataclass(frozen=True)
class Reservoir:
    """Every image ever seen draws a number, and the lowest draws stay. So each has the same chance to be here."""

    images: np.ndarray
    labels: np.ndarray
    draws: np.ndarray
    logits: np.ndarray
    """[N, classes], if the method keeps them: those of the network that had just learned the image."""
    widths: np.ndarray
    """How many classes that network knew. Further logits are padding."""

    def joined(self, new: "Reservoir", size: int) -> "Reservoir":
        padding = new.logits.shape[1] - self.logits.shape[1]
        old = dataclasses.replace(self, logits=np.pad(self.logits, [(0, 0), (0, padding)]))
        kept = np.argsort(np.concatenate([old.draws, new.draws]), kind="stable")[:size]
        return Reservoir(*(np.concatenate(both)[kept] for both in zip(vars(old).values(), vars(new).values())))


class ReplayTraining(ClassifierTraining):
    """A batch is the task's images, then `replays` times as many from the reservoir."""

    replays: ClassVar[int] = 1

    def __init__(
        self,
        device: torch.device,
        key: Key,
        task: Split,
        reservoir: Reservoir,
        config: ReplayConfig,
        architecture: Architecture,
        classes: int,
        weights: Weights,
    ) -> None:
        self.method, self.reservoir, self.new_images = config, reservoir, len(task)
        data = Split.join([task, Split(reservoir.images, reservoir.labels)])
        super().__init__(device, key, data, config.train, architecture, classes, weights)

    def batches(self, epoch: int) -> list[Tensor]:
        rng = numpy_rng(*self.key, "epoch", epoch)
        new = np.array_split(rng.permutation(self.new_images), math.ceil(self.new_images / self.config.batch_size))
        both = [
            np.append(rows, rng.integers(self.new_images, len(self.labels), self.replays * len(rows))) for rows in new
        ]
        return list(torch.tensor(np.concatenate(both), device=self.device).split([len(rows) for rows in both]))


class Replay(SingleNetwork[ReplayConfig]):
    training: ClassVar[type[ReplayTraining]] = ReplayTraining
    reservoir = Entry("reservoir", Reservoir)

    def needs(self, scale: Scale) -> Iterator[Need]:
        views = 1 + self.training.replays
        return training_needs(self.config, self.architecture, scale.classes, scale.images, views=views)

    def learn(self, task: Task, work: Workspace) -> None:
        config, architecture, classes = self.config, self.architecture, task.classes.stop
        if self.tasks:
            job = work.train(
                "classifier", self.training, task.train, self.reservoir, config, architecture, classes, self.network
            )
        else:
            job = work.train("classifier", ClassifierTraining, task.train, config.train, architecture, classes)
        self.network = job.result()

        draws = numpy_rng(*work.key, "reservoir").random(len(task.train))
        rows = np.argsort(draws)[: config.exemplars]
        chosen = task.train[rows]
        logits = self.logits_to_keep(chosen)
        new = Reservoir(chosen.images, chosen.labels, draws[rows], logits, np.full(len(rows), logits.shape[1]))
        self.reservoir = self.reservoir.joined(new, config.exemplars) if self.tasks else new

    def logits_to_keep(self, images: Split) -> np.ndarray:
        return np.empty((len(images), 0), np.float32)
