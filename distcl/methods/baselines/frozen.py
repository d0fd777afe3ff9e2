"""What FeTrIL, FeCAM and DS-AL share: an extractor that never changes after the first task, and a readout."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from distcl.arrays import Tree, map_leaves, to_torch
from distcl.data.split import Split, Task
from distcl.methods.base import SHARD, in_shards
from distcl.methods.baselines.config import FrozenConfig
from distcl.methods.footprint import FLOAT, Need, Scale, training_needs
from distcl.methods.single_network import SingleNetwork
from distcl.methods.workspace import Workspace
from distcl.models.classifier import Pipeline
from distcl.randomness import Key
from distcl.training.supervised import ClassifierTraining

ConfigT = TypeVar("ConfigT", bound=FrozenConfig)


class Readout(Generic[ConfigT]):
    """A classifier of features [N, D], on a worker. `memory` is what `fit` last returned, or empty."""

    def __init__(self, device: torch.device, config: ConfigT, memory: Tree) -> None:
        self.device, self.config, self.memory = device, config, to_torch(memory, device)

    @abstractmethod
    def fit(self, features: Tensor, labels: Tensor, classes: int, key: Key) -> Tree: ...

    @abstractmethod
    def logits(self, features: Tensor) -> Tensor: ...

    def rows_at_once(self) -> int:
        return SHARD

    def learn(self, data: Split, classes: int, key: Key) -> Tree:
        features, labels = to_torch([data.images, data.labels], self.device)
        memory = self.fit(features, labels, classes, key)
        return map_leaves(lambda tensor: tensor.contiguous().cpu().numpy(), memory)  # no copy: nothing changes it

    def score(self, data: Split) -> np.ndarray:
        blocks = to_torch(data.images, self.device).split(self.rows_at_once())
        return torch.cat([self.logits(block) for block in blocks]).cpu().numpy()


class FrozenFeatures(SingleNetwork[ConfigT]):
    """Its state is the `readout` and, unless the features are pretrained, the first task's `network`."""

    readout: ClassVar[type[Readout[Any]]]

    @property
    def feature_size(self) -> int:
        return self.inputs.shape[0] if self.config.pretrained else self.config.latent

    @property
    def feature_key(self) -> str:
        """What sets `feature_size`, for messages."""
        return "the width of method.pretrained" if self.config.pretrained else "method.latent"

    def needs(self, scale: Scale) -> Iterator[Need]:
        if not self.config.pretrained:
            yield from training_needs(self.config, self.inputs, scale.new_classes, scale.images)
        features = FLOAT * scale.images * self.feature_size
        yield Need("a task's features", self.feature_key, features, 2 * features)

    def learn(self, task: Task, work: Workspace) -> None:
        if not (self.tasks or self.config.pretrained):
            arguments = task.train, self.config.train, self.architecture, task.classes.stop, None
            self.state["network"] = work.train("extractor", ClassifierTraining, *arguments).result()
        unit = self.pool.host(self.readout, self.config, self.state.get("readout", {}))
        self.state["readout"] = unit.call("learn", self._features(task.train), task.classes.stop, work.key).result()

    def scores(self, images: Split, task: int | None) -> np.ndarray:
        return in_shards(self.hosted("readout", self.readout, self.config), "score", self._features(images))

    def module(self, task: int | None) -> nn.Module:
        extractor = nn.Flatten() if self.config.pretrained else self.classifier().extractor
        readout = self.readout(torch.device("cpu"), self.config, self.state["readout"])
        readout.logits(extractor(torch.zeros(1, *self.inputs.shape)))  # what it works out once is then a constant
        return Pipeline(extractor, readout.logits)

    def _features(self, images: Split) -> Split:
        features = images.images[:, :, 0, 0] if self.config.pretrained else self.apply("features", images)
        return Split(features, images.labels)
