"""An expert on its worker: training, and fitting Gaussians."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from distcl.common.arrays import Weights, array_of, tensors_of, weights_of
from distcl.common.randomness import Key
from distcl.data.split import Split
from distcl.methods.seed.config import SeedConfig
from distcl.models.backbones import Architecture
from distcl.models.classifier import fold_batch_norm, infer, place
from distcl.models.gaussians import Gaussians, LogLikelihoods
from distcl.models.linear import fit_drift
from distcl.runtime.requests import Recipe
from distcl.training.supervised import Supervised

DRIFT_RIDGE = 0.01


class StoredGaussians(NamedTuple):
    means: np.ndarray
    covariances: np.ndarray

    @staticmethod
    def of(gaussians: Gaussians) -> "StoredGaussians":
        return StoredGaussians(array_of(gaussians.means), array_of(gaussians.covariances))

    def on(self, device: torch.device) -> Gaussians:
        return Gaussians(torch.tensor(self.means, device=device), torch.tensor(self.covariances, device=device))

    def join(self, other: "StoredGaussians") -> "StoredGaussians":
        return StoredGaussians(*(np.concatenate(pair) for pair in zip(self, other)))


@dataclass(frozen=True)
class NewClasses:
    """How an expert sees a task's classes."""

    gaussians: StoredGaussians
    divergence: float
    """Their mean KL divergence from each other, by which an expert is chosen."""
    features: np.ndarray | None


def build_network(config: SeedConfig, architecture: Architecture, weights: Weights) -> nn.Sequential:
    """Stages that `weights` leaves out start at random."""
    network = architecture.build(config.final_relu)
    network.load_state_dict(tensors_of(weights), strict=False)
    return network


def trained_network(
    device: torch.device, config: SeedConfig, architecture: Architecture, shared: Weights, own: Weights
) -> nn.Module:
    return place(fold_batch_norm(build_network(config, architecture, shared | own)), device)


def log_likelihoods(device: torch.device, gaussians: StoredGaussians) -> LogLikelihoods:
    return LogLikelihoods(gaussians.on(device))


class ExpertTraining(Supervised[Weights]):
    """Cross-entropy through a temporary head. Fine-tuning adds distillation, and freezes batch-norm statistics."""

    def __init__(
        self,
        device: torch.device,
        key: Key,
        config: SeedConfig,
        architecture: Architecture,
        data: Split,
        start: Weights,
        finetune: bool,
    ) -> None:
        super().__init__(device, key)
        self.network = build_network(config, architecture, start)
        self.alpha, self.first = config.alpha, int(data.labels.min())
        self.head = nn.Linear(config.latent, int(data.labels.max()) + 1 - self.first)
        self.network.train(not finetune)
        if start:
            self.network[: config.shared + 1].eval().requires_grad_(False)
        self.start(nn.Sequential(self.network, self.head), data, config.finetune if finetune else config.train)
        self.teacher = None
        if finetune:
            self.teacher = place(fold_batch_norm(copy.deepcopy(self.network), self.half), device).requires_grad_(False)

    def loss(self, images: Tensor, rows: Tensor) -> Tensor:
        features = self.network(images)
        entropy = F.cross_entropy(self.head(features), self.labels[rows] - self.first)
        if self.teacher is None:
            return entropy
        return (1 - self.alpha) * entropy + self.alpha * F.mse_loss(features, self.teacher(images))

    def result(self) -> Weights:
        return weights_of(self.network)


class Expert:
    """A finished network."""

    def __init__(self, device: torch.device, config: SeedConfig, network: Recipe[nn.Module]) -> None:
        self.device, self.config, self.network = device, config, network.build(device)

    def fit_gaussians(self, data: Split) -> StoredGaussians:
        return StoredGaussians.of(self._fit(data)[1])

    def compare_classes(self, data: Split, old: StoredGaussians | None) -> NewClasses:
        """A lone class has no pairs, so it is held against the `old` ones."""
        features, fitted = self._fit(data)
        count = len(fitted.means)
        if old is None:
            divergence = float(fitted.divergences().sum()) / (count * (count - 1))
        else:
            divergences = old.on(self.device).join(fitted).divergences()
            divergence = float(divergences[-1, :-1].mean() + divergences[:-1, -1].mean()) / 2
        return NewClasses(StoredGaussians.of(fitted), divergence, array_of(features) if self.config.carry else None)

    def refit_gaussians(self, data: Split, old: StoredGaussians, before: np.ndarray | None) -> StoredGaussians:
        """After fine-tuning: all its Gaussians. The old ones move as the features moved from `before`."""
        after, fitted = self._fit(data)
        gaussians = old.on(self.device)
        if before is not None:
            features = torch.tensor(before, device=self.device)
            matrix, shift = fit_drift(features, after, DRIFT_RIDGE)
            residuals = after - features @ matrix - shift
            gaussians = gaussians.moved(matrix, shift, residuals.T @ residuals / len(after), self.config.covariance)
        return StoredGaussians.of(gaussians.join(fitted))

    def _fit(self, data: Split) -> tuple[Tensor, Gaussians]:
        views: list[Callable[[Tensor], Tensor]] = [self.network]
        if self.config.mirror and data.are_pixels:
            views.append(lambda images: self.network(images.flip(3)))
        features = torch.cat([infer(view, data.images, self.device) for view in views])
        labels = torch.tensor(data.labels, device=self.device).repeat(len(views))
        return features, Gaussians.fit(features, labels, self.config.shrinkage, self.config.covariance)
