"""iCaRL (Rebuffi et al., CVPR 2017)."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from distcl.arrays import Weights
from distcl.data.split import Split, Task
from distcl.methods.esgr.config import IcarlConfig
from distcl.methods.esgr.exemplars import exemplars_of, keep_exemplars, real_images
from distcl.methods.esgr.needs import classifier_needs
from distcl.methods.footprint import Need, Scale
from distcl.methods.single_network import SingleNetwork, TrainedClassifier
from distcl.methods.workspace import Workspace
from distcl.models.backbones import Architecture
from distcl.models.classifier import Pipeline
from distcl.randomness import Key
from distcl.training.supervised import ClassifierTraining

SHARPNESS = 20
"""Turns cosines into logits, for confidences. It changes no label."""


class DistilledTraining(ClassifierTraining):
    """Binary cross-entropy; the targets of old classes are the previous network's outputs."""

    def __init__(
        self,
        device: torch.device,
        key: Key,
        data: Split,
        config: IcarlConfig,
        architecture: Architecture,
        classes: int,
        weights: Weights | None,
    ) -> None:
        super().__init__(device, key, data, config.train, architecture, classes, weights, config.dropout)
        self.teacher = TrainedClassifier(device, architecture, weights).model if weights else None

    def loss(self, images: Tensor, rows: Tensor) -> Tensor:
        logits = self.model(images).float()
        targets = torch.zeros_like(logits).scatter_(1, self.labels[rows, None], 1)
        if self.teacher:
            with torch.no_grad():
                old = self.teacher(images).sigmoid()
            targets[:, : old.shape[1]] = old
        return F.binary_cross_entropy_with_logits(logits, targets)


class Icarl(SingleNetwork[IcarlConfig]):
    """Its state is the `network`, `exemplars/LABEL` and their `means`."""

    def needs(self, scale: Scale) -> Iterator[Need]:
        return classifier_needs(self.config, self.inputs, scale, replays=False)

    def learn(self, task: Task, work: Workspace) -> None:
        config, seen = self.config, task.classes.stop
        old = [exemplars_of(self, label) for label in range(task.classes.start)]
        data = Split.join([*old, real_images(task, config.per_class, work.key)])
        arguments = data, config, self.architecture, seen, self.state.get("network")
        self.state["network"] = work.train("classifier", DistilledTraining, *arguments).result()
        keep_exemplars(self, task, config.exemplars, "herding", work.key)

        kept = Split.join([exemplars_of(self, label) for label in range(seen)])
        features = self.apply("directions", kept)
        if "flip" in config.train.augment:
            features = features + self.apply("directions", Split(kept.images[..., ::-1].copy(), kept.labels))
        means = np.stack([features[kept.labels == label].mean(0) for label in range(seen)])
        self.state["means"] = F.normalize(torch.from_numpy(means)).numpy()

    def module(self, task: int | None) -> nn.Module:
        means = SHARPNESS * torch.tensor(self.state["means"])
        return Pipeline(self.classifier().extractor, lambda features: F.normalize(features) @ means.T)

    def scores(self, images: Split, task: int | None) -> np.ndarray:
        return SHARPNESS * np.einsum("nd,cd->nc", self.apply("directions", images), self.state["means"])
