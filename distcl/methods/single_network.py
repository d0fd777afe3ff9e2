"""The common ground of methods whose model is one classifier."""

from typing import TypeVar

import numpy as np
import torch
from torch.nn import functional as F

from distcl.arrays import Weights
from distcl.data.split import Split
from distcl.methods.base import Method, in_shards
from distcl.models.backbones import Architecture
from distcl.models.classifier import Classifier, infer, place
from distcl.settings import NetworkConfig

ConfigT = TypeVar("ConfigT", bound=NetworkConfig)


class TrainedClassifier:
    """The unit that runs a finished classifier."""

    def __init__(self, device: torch.device, architecture: Architecture, weights: Weights) -> None:
        self.device, self.model = device, Classifier(architecture, len(weights["head.bias"])).inherit(weights)
        place(self.model, device).eval()

    def logits(self, split: Split) -> np.ndarray:
        return infer(self.model, split.images, self.device).cpu().numpy()

    def features(self, split: Split) -> np.ndarray:
        """Of unit length."""
        return F.normalize(infer(self.model.extractor, split.images, self.device)).cpu().numpy()


class SingleNetwork(Method[ConfigT]):
    """Keeps the classifier's weights in `state["network"]`."""

    @property
    def architecture(self) -> Architecture:
        return Architecture.of(self.config, self.inputs)

    def scores(self, images: Split, task: int | None) -> np.ndarray:
        return self.apply("logits", images)

    def apply(self, output: str, images: Split) -> np.ndarray:
        return in_shards(self.hosted("network", TrainedClassifier, self.architecture), output, images)
