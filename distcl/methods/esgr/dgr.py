"""Deep generative replay (Shin et al., NeurIPS 2017), as ESGR's supplement ran it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.data.split import Split, Task
from distcl.methods.esgr.config import DgrConfig
from distcl.methods.esgr.exemplars import real_images
from distcl.methods.esgr.gan import GanTraining, Sampler
from distcl.methods.esgr.needs import classifier_needs, generator_needs
from distcl.methods.footprint import Need, Scale
from distcl.methods.single_network import SingleNetwork
from distcl.methods.workspace import Workspace
from distcl.randomness import Key
from distcl.training.supervised import ClassifierTraining


class WeightedTraining(ClassifierTraining):
    def __init__(self, device: torch.device, key: Key, old_classes: int, real_weight: float, *arguments: Any) -> None:
        super().__init__(device, key, *arguments)
        self.weights = torch.where(self.labels < old_classes, 1 - real_weight, real_weight)

    def loss(self, images: Tensor, rows: Tensor) -> Tensor:
        return (self.weights[rows] * F.cross_entropy(self.model(images), self.labels[rows], reduction="none")).mean()


class Dgr(SingleNetwork[DgrConfig]):
    """Its state is the `network`, `generator TASK`, and `sizes`: how many images stand for each task."""

    def needs(self, scale: Scale) -> Iterator[Need]:
        yield from classifier_needs(self.config, self.inputs, scale, replays=True)
        yield from generator_needs(self.config.generator, self.inputs.shape, classes=1, kept=1)

    def learn(self, task: Task, work: Workspace) -> None:
        config, sizes = self.config, self.state.get("sizes", [])
        real = real_images(task, config.per_class, work.key)
        data, past = real, real.images[:0]
        if task.index:
            past = self._sample(task.index - 1, sum(sizes), work)
            data = Split.join([real, Split(past, self.apply("logits", Split.of(past)).argmax(1))])
            if config.replay == "each":
                past = np.concatenate([self._sample(earlier, size, work) for earlier, size in enumerate(sizes)])

        name, everything = f"generator {task.index}", Split.of(np.concatenate([real.images, past]), 0)
        generator = work.train(name, GanTraining, config.generator, everything, background=True)
        arguments = data, config.train, self.architecture, task.classes.stop, self.state.get("network"), config.dropout
        classifier = work.train("classifier", WeightedTraining, task.classes.start, config.real_weight, *arguments)
        self.state |= {"network": classifier.result(), name: generator.result(), "sizes": [*sizes, len(real)]}
        if config.replay == "latest":
            self.state.pop(f"generator {task.index - 1}", None)

    def _sample(self, task: int, count: int, work: Workspace) -> np.ndarray:
        name = f"generator {task}"
        sampler = self.pool.host(Sampler, self.config.generator, self.inputs.shape, self.state[name], name=name)
        return sampler.call("sample", count, (*work.key, "sample", task)).result()[0]
