"""iCaRL (Rebuffi et al., CVPR 2017)."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.common.arrays import Weights
from distcl.common.randomness import Key
from distcl.data.split import Split, Task
from distcl.methods.baselines.config import IcarlConfig
from distcl.methods.rehearsal.exemplars import KeepsExemplars, real_images
from distcl.methods.rehearsal.needs import classifier_needs
from distcl.methods.shared.footprint import Need, Scale
from distcl.methods.shared.predictor import Member, Predictor
from distcl.methods.state import Entry
from distcl.models.backbones import Architecture
from distcl.models.classifier import Readout, trained_classifier
from distcl.runtime.requests import Recipe
from distcl.training.supervised import ClassifierTraining
from distcl.training.workspace import Workspace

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
        self.teacher = trained_classifier(device, architecture, weights) if weights else None

    def loss(self, images: Tensor, rows: Tensor) -> Tensor:
        logits = self.model(images).float()
        targets = torch.zeros_like(logits).scatter_(1, self.labels[rows, None], 1)
        if self.teacher:
            with torch.no_grad():
                old = self.teacher(images).sigmoid()
            targets[:, : old.shape[1]] = old
        return F.binary_cross_entropy_with_logits(logits, targets)


class NearestMean(Readout):
    def __init__(self, device: torch.device, means: np.ndarray) -> None:
        super().__init__()
        self.means = SHARPNESS * torch.tensor(means, device=device)

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features) @ self.means.T


class Icarl(KeepsExemplars[IcarlConfig]):
    means = Entry("means", np.ndarray)
    """[classes, latent]: of the exemplars' features, with unit length."""

    def needs(self, scale: Scale) -> Iterator[Need]:
        return classifier_needs(self.config, self.architecture, scale, replays=False)

    def learn(self, task: Task, work: Workspace) -> None:
        config, seen = self.config, task.classes.stop
        old = [self.exemplars_of(label) for label in range(task.classes.start)]
        data = Split.join([*old, real_images(task, config.per_class, work.key)])
        job = work.train("classifier", DistilledTraining, data, config, self.architecture, seen, self.previous_network)
        self.network = job.result()
        self.keep_exemplars(task, config.exemplars, "herding", work.key)

        kept = Split.join([self.exemplars_of(label) for label in range(seen)])
        features = self.unit_features(kept)
        if "flip" in config.train.augment:
            features = features + self.unit_features(Split(kept.images[..., ::-1].copy(), kept.labels))
        means = np.stack([features[kept.labels == label].mean(0) for label in range(seen)])
        self.means = F.normalize(torch.from_numpy(means)).numpy()

    def predictor(self, task: int | None) -> Predictor:
        return Predictor([Member(self.extractor(), Recipe(NearestMean, self.means))])
