"""Deep generative replay (Shin et al., NeurIPS 2017), as ESGR's supplement ran it."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.common.arrays import Weights
from distcl.common.randomness import Key
from distcl.data.split import Split, Task
from distcl.methods.baselines.config import DgrConfig
from distcl.methods.rehearsal.exemplars import real_images
from distcl.methods.rehearsal.gan import GanTraining, Generator, Sampler
from distcl.methods.rehearsal.needs import classifier_needs, generator_needs
from distcl.methods.shared.footprint import Need, Scale
from distcl.methods.single_network import SingleNetwork
from distcl.methods.state import Entries, Entry
from distcl.models.backbones import Architecture
from distcl.training.supervised import ClassifierTraining
from distcl.training.workspace import Workspace


class WeightedTraining(ClassifierTraining):
    """An image of the task's own `classes` weighs `real_weight`, and a replayed one the rest."""

    def __init__(
        self,
        device: torch.device,
        key: Key,
        data: Split,
        config: DgrConfig,
        architecture: Architecture,
        classes: range,
        weights: Weights | None,
    ) -> None:
        super().__init__(device, key, data, config.train, architecture, classes.stop, weights, config.dropout)
        self.weights = torch.where(self.labels < classes.start, 1 - config.real_weight, config.real_weight)

    def loss(self, images: Tensor, rows: Tensor) -> Tensor:
        return (self.weights[rows] * F.cross_entropy(self.model(images), self.labels[rows], reduction="none")).mean()


class Dgr(SingleNetwork[DgrConfig]):
    generators = Entries("generator {}", Generator)
    """By task."""
    sizes = Entry("sizes", list[int])
    """How many images stand for each task."""

    def needs(self, scale: Scale) -> Iterator[Need]:
        yield from classifier_needs(self.config, self.architecture, scale, replays=True)
        yield from generator_needs(self.config.generator, self.inputs.shape, classes=1, kept=1)

    def learn(self, task: Task, work: Workspace) -> None:
        config, sizes = self.config, self.sizes if self.tasks else []
        real = real_images(task, config.per_class, work.key)
        labelled, past = [real], []
        if self.tasks:
            past = [self._sample(task.index - 1, sum(sizes), work)]
            labelled.append(Split(past[0].images, self.logits(past[0]).argmax(1)))
            if config.replay == "each":
                past = [self._sample(earlier, size, work) for earlier, size in enumerate(sizes)]

        as_one_class = Split.of(Split.join([real, *past]).values, label=0)
        generator = work.train_in_background(f"generator {task.index}", GanTraining, config.generator, as_one_class)
        data, start = Split.join(labelled), self.previous_network
        classifier = work.train("classifier", WeightedTraining, data, config, self.architecture, task.classes, start)
        self.network = classifier.result()
        self.generators[task.index] = generator.result()
        self.sizes = [*sizes, len(real)]
        if self.tasks and config.replay == "latest":
            del self.generators[task.index - 1]

    def _sample(self, task: int, count: int, work: Workspace) -> Split:
        sampler = self.pool.host(Sampler, self.config.generator, self.inputs.shape, self.generators[task])
        return Split.of(sampler.call(Sampler.sample, count, (*work.key, "sample", task)).result()[0])
