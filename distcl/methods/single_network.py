"""The common ground of methods whose model is one classifier."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Generic

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.common.arrays import Weights, array_of, weights_of
from distcl.common.randomness import Key, reseed
from distcl.data.split import Split, Task
from distcl.methods.base import NetworkConfigT, NetworkMethod
from distcl.methods.shared.footprint import Need, Scale, training_needs
from distcl.methods.shared.predictor import Member, Predictor
from distcl.methods.state import Entry
from distcl.models.backbones import Architecture
from distcl.models.classifier import Classifier, trained_classifier, trained_extractor
from distcl.runtime.requests import Recipe
from distcl.settings import NetworkConfig
from distcl.training.supervised import Supervised
from distcl.training.workspace import Workspace


class SingleNetwork(NetworkMethod[NetworkConfigT]):
    network = Entry("network", Weights)
    """The classifier's weights."""

    @property
    def previous_network(self) -> Weights | None:
        return self.network if self.tasks else None

    def predictor(self, task: int | None) -> Predictor:
        return Predictor([Member(self.classifier())])

    def classifier(self) -> Recipe[Classifier]:
        return Recipe(trained_classifier, self.architecture, self.network)

    def extractor(self) -> Recipe[torch.nn.Module]:
        return Recipe(trained_extractor, self.architecture, self.network)

    def logits(self, images: Split) -> np.ndarray:
        return self.hosted_members.outputs("logits", [Member(self.classifier())], images)[0]

    def features(self, images: Split) -> np.ndarray:
        return self.hosted_members.outputs("features", [Member(self.extractor())], images)[0]

    def unit_features(self, images: Split) -> np.ndarray:
        return F.normalize(torch.from_numpy(self.features(images))).numpy()


@dataclass(frozen=True)
class Learned:
    network: Weights
    memory: object
    """What `Lesson.remember` gave, with arrays for its tensors."""


class Lesson(Supervised[Learned], Generic[NetworkConfigT]):
    """A task's training, from the previous network, which stays as the frozen `teacher`.

    A subclass gives its `loss`, and finds its config in `method`. What it returns from `remember` is the next
    task's `memory`.
    """

    def __init__(
        self,
        device: torch.device,
        key: Key,
        method: NetworkConfigT,
        architecture: Architecture,
        task: Split,
        tasks: list[range],
        previous: Learned | None,
    ) -> None:
        super().__init__(device, key)
        self.method, self.tasks = method, tasks
        weights = previous.network if previous else None
        self.memory = previous.memory if previous else None
        self.old = tasks[-1].stop if tasks else 0
        self.classes = max(self.old, int(task.labels.max()) + 1)
        self.revisits = int(task.labels.min()) < self.old
        self.teacher = trained_classifier(device, architecture, weights) if weights else None
        self.network = Classifier(architecture, self.classes + self.extra_outputs()).inherit(weights)
        self.expand()
        self.start(self.network, task, getattr(method, _training_key(method, is_first=not tasks)))

    @property
    def rivals_from(self) -> int:
        """The first class of a cross-entropy among the new classes. One alone would have nothing to learn from."""
        return self.old if self.classes - self.old > 1 and not self.revisits else 0

    def extra_outputs(self) -> int:
        """Rows that the head has for this task only, after the classes'."""
        return 0

    def expand(self) -> None:
        """May change `network` before training."""

    def remember(self) -> object:
        """Tensors and plain values, in lists and dicts."""
        return None

    def result(self) -> Learned:
        weights = weights_of(self.network.eval())
        weights |= {name: weights[name][: self.classes] for name in ("head.weight", "head.bias")}
        reseed(self.device, *self.key, "remember")
        return Learned(weights, _with_arrays(self.remember()))


class LessonMethod(SingleNetwork[NetworkConfigT]):
    """A method that is nothing but its `lesson`."""

    lesson: ClassVar[type[Lesson[NetworkConfig]]]
    views: ClassVar[int] = 1
    """Images that the lesson's loss makes of each one in a batch."""
    memory = Entry("memory", object)

    def needs(self, scale: Scale) -> Iterator[Need]:
        for key in dict.fromkeys(["train", _training_key(self.config, is_first=not scale.old_classes)]):
            yield from training_needs(self.config, self.architecture, scale.classes, scale.images, key, self.views)

    def learn(self, task: Task, work: Workspace) -> None:
        previous = Learned(self.network, self.memory) if self.tasks else None
        job = work.train(
            "classifier", self.lesson, self.config, self.architecture, task.train, list(self.tasks), previous
        )
        self.network, self.memory = job.result().network, job.result().memory


def _with_arrays(value: object) -> object:
    if isinstance(value, dict):
        return {name: _with_arrays(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_with_arrays(each) for each in value]
    return array_of(value) if isinstance(value, Tensor) else value


def _training_key(config: NetworkConfig, is_first: bool) -> str:
    """Later tasks follow the config's `finetune` section, if it has one."""
    return "train" if is_first or not hasattr(config, "finetune") else "finetune"
