"""The common ground of methods whose model is one classifier."""

from collections.abc import Iterator
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from distcl.arrays import Tree, Weights, to_numpy, weights_of
from distcl.data.split import Split, Task
from distcl.methods.base import Method, in_shards
from distcl.methods.footprint import Need, Scale, training_needs
from distcl.methods.workspace import Workspace
from distcl.models.backbones import Architecture
from distcl.models.classifier import Classifier, infer, place
from distcl.randomness import Key, reseed
from distcl.settings import NetworkConfig
from distcl.training.supervised import Supervised

ConfigT = TypeVar("ConfigT", bound=NetworkConfig)


class TrainedClassifier:
    """The unit that runs a finished classifier."""

    def __init__(self, device: torch.device, architecture: Architecture, weights: Weights) -> None:
        self.device, self.model = device, Classifier(architecture, len(weights["head.bias"])).inherit(weights)
        place(self.model, device).eval().requires_grad_(False)

    def logits(self, split: Split) -> np.ndarray:
        return infer(self.model, split.images, self.device).cpu().numpy()

    def features(self, split: Split) -> np.ndarray:
        return infer(self.model.extractor, split.images, self.device).cpu().numpy()

    def directions(self, split: Split) -> np.ndarray:
        """Features of unit length."""
        return F.normalize(torch.from_numpy(self.features(split))).numpy()


class SingleNetwork(Method[ConfigT]):
    """Keeps the classifier's weights in `state["network"]`."""

    @property
    def architecture(self) -> Architecture:
        return Architecture.of(self.config, self.inputs)

    def scores(self, images: Split, task: int | None) -> np.ndarray:
        return self.apply("logits", images)

    def module(self, task: int | None) -> nn.Module:
        return self.classifier()

    def classifier(self) -> Classifier:
        return TrainedClassifier(torch.device("cpu"), self.architecture, self.state["network"]).model

    def apply(self, output: str, images: Split) -> np.ndarray:
        return in_shards(self.hosted("network", TrainedClassifier, self.architecture), output, images)


class Lesson(Supervised, Generic[ConfigT]):
    """A task's training, from the previous network, which stays as the frozen `teacher`.

    A subclass gives its `loss`. What it returns from `remember` is the next task's `memory`.
    """

    def __init__(
        self,
        device: torch.device,
        key: Key,
        method: ConfigT,
        architecture: Architecture,
        task: Split,
        tasks: list[range],
        state: Tree,
    ) -> None:
        super().__init__(device, key)
        self.method, self.tasks, self.memory, weights = method, tasks, state.get("memory"), state.get("network")
        self.old, self.classes = tasks[-1].stop if tasks else 0, int(task.labels.max()) + 1
        self.teacher = TrainedClassifier(device, architecture, weights).model if weights else None
        self.network = Classifier(architecture, self.classes + self.extra_outputs()).inherit(weights)
        self.expand()
        settings = dict(method)
        self.start(self.network, task, settings.get("finetune", settings["train"]) if tasks else settings["train"])

    @property
    def rivals_from(self) -> int:
        """The first class of a cross-entropy among the new classes. One alone would have nothing to learn from."""
        return self.old if self.classes - self.old > 1 else 0

    def extra_outputs(self) -> int:
        """Rows that the head has for this task only, after the classes'."""
        return 0

    def expand(self) -> None:
        """May change `network` before training."""

    def remember(self) -> Tree:
        return None

    def result(self) -> Tree:
        weights = weights_of(self.network.eval())
        weights |= {name: weights[name][: self.classes] for name in ("head.weight", "head.bias")}
        reseed(self.device, *self.key, "remember")
        return {"network": weights, "memory": to_numpy(self.remember())}


class LessonMethod(SingleNetwork[ConfigT]):
    """A method that is nothing but its `lesson`."""

    lesson: ClassVar[type[Lesson[Any]]]
    views: ClassVar[int] = 1
    """Images that the lesson's loss makes of each one in a batch."""

    def needs(self, scale: Scale) -> Iterator[Need]:
        yield from training_needs(self.config, self.inputs, scale.classes, scale.images, "train", self.views)
        if scale.old_classes and hasattr(self.config, "finetune"):
            yield from training_needs(self.config, self.inputs, scale.classes, scale.images, "finetune", self.views)

    def learn(self, task: Task, work: Workspace) -> None:
        arguments = self.config, self.architecture, task.train, list(self.tasks), dict(self.state)
        self.state |= work.train("classifier", self.lesson, *arguments).result()
