"""Methods made of an extractor that never changes after the first task, and a readout that is fitted to it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from distcl.common.arrays import read_only_tensor
from distcl.common.randomness import Key
from distcl.data.split import Split, Task
from distcl.methods.baselines.config import FrozenConfig
from distcl.methods.shared.footprint import FLOAT, Need, Scale, training_needs
from distcl.methods.shared.predictor import Member, Predictor
from distcl.methods.single_network import SingleNetwork
from distcl.models.classifier import Readout
from distcl.runtime.requests import Recipe
from distcl.training.supervised import ClassifierTraining
from distcl.training.workspace import Workspace

ConfigT = TypeVar("ConfigT", bound=FrozenConfig)
StatisticsT = TypeVar("StatisticsT")


class Fitter(ABC, Generic[ConfigT, StatisticsT]):
    """Adds a task's features to the statistics that are `known`, on a worker."""

    def __init__(self, device: torch.device, config: ConfigT, known: StatisticsT | None) -> None:
        self.device, self.config, self.known = device, config, known

    @abstractmethod
    def fit(self, features: Tensor, labels: Tensor, classes: int, key: Key) -> StatisticsT: ...

    def fit_split(self, data: Split, classes: int, key: Key) -> StatisticsT:
        return self.fit(
            read_only_tensor(data.images, self.device), read_only_tensor(data.labels, self.device), classes, key
        )


def without_copy(tensor: Tensor) -> np.ndarray:
    """For large statistics that nothing changes any more."""
    return tensor.contiguous().cpu().numpy()


def _flatten(device: torch.device) -> nn.Module:
    return nn.Flatten()


def summed(rows: np.ndarray, groups: list[list[int]]) -> np.ndarray:
    """A row for each group of rows."""
    return np.stack([rows[group].sum(0) for group in groups])


class FrozenFeatures(SingleNetwork[ConfigT], Generic[ConfigT, StatisticsT]):
    """Its state is the `statistics` and, unless the features are a frozen trunk's, the first task's `network`."""

    statistics: StatisticsT
    fitter: Callable[[torch.device, ConfigT, StatisticsT | None], Fitter[ConfigT, StatisticsT]]
    readout: Callable[[torch.device, ConfigT, StatisticsT], Readout]

    @property
    def feature_size(self) -> int:
        return self.inputs.shape[0] if self.config.learns_from_features else self.architecture.latent

    @property
    def feature_key(self) -> str:
        """What sets `feature_size`, for messages."""
        return "the width of method.pretrained" if self.config.pretrained else "method.latent"

    @property
    def extractor_trace(self) -> str | None:
        """For `regroup`."""
        return None if self.config.learns_from_features else "the extractor, if they were in the first task"

    def needs(self, scale: Scale) -> Iterator[Need]:
        if not self.config.learns_from_features:
            yield from training_needs(self.config, self.architecture, scale.new_classes, scale.images)
        features = FLOAT * scale.images * self.feature_size
        yield Need("a task's features", self.feature_key, features, 2 * features)

    def learn(self, task: Task, work: Workspace) -> None:
        if not self.tasks and not self.config.learns_from_features:
            job = work.train(
                "extractor", ClassifierTraining, task.train, self.config.train, self.architecture, task.classes.stop
            )
            self.network = job.result()
        features = self.features(task.train)
        fitter = self.pool.host(self.fitter, self.config, self.statistics if self.tasks else None)
        self.statistics = fitter.call(
            Fitter.fit_split, Split(features, task.train.labels), task.classes.stop, work.key
        ).result()

    def predictor(self, task: int | None) -> Predictor:
        return Predictor([Member(self.extractor(), Recipe(self.readout, self.config, self.statistics))])

    def features(self, images: Split) -> np.ndarray:
        return images.images[..., 0, 0] if self.config.learns_from_features else super().features(images)

    def extractor(self) -> Recipe[nn.Module]:
        return Recipe(_flatten) if self.config.learns_from_features else super().extractor()
