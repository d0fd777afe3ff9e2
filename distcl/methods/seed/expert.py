"""An expert on its worker: training, fitting Gaussians, and scoring images."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from distcl.arrays import Tree, Weights, to_numpy, to_torch, weights_of
from distcl.data.split import Split
from distcl.methods.seed.config import SeedConfig
from distcl.models.backbones import Architecture
from distcl.models.classifier import fold_batch_norm, infer, place
from distcl.models.gaussians import Gaussians, Scorer
from distcl.models.linear import fit_drift
from distcl.randomness import Key
from distcl.training.supervised import Supervised

CACHED_IMAGES = 2**20
DRIFT_RIDGE = 0.01


@dataclass(frozen=True)
class Blueprint:
    config: SeedConfig
    architecture: Architecture

    def build(self, weights: Weights) -> nn.Sequential:
        """Stages that `weights` leaves out start at random."""
        network = self.architecture.build(self.config.final_relu)
        network.load_state_dict(to_torch(weights, torch.device("cpu")), strict=False)
        return network

    def divide(self, weights: Weights) -> tuple[Weights, Weights]:
        """The shared stages' weights, and the rest. Stage 0 only standardises."""
        shared = {name: value for name, value in weights.items() if int(name.split(".")[0]) <= self.config.shared}
        return shared, {name: value for name, value in weights.items() if name not in shared}


class ExpertTraining(Supervised):
    """Cross-entropy through a temporary head. Fine-tuning adds distillation, and freezes batch-norm statistics."""

    def __init__(
        self, device: torch.device, key: Key, blueprint: Blueprint, data: Split, start: Weights, finetune: bool
    ) -> None:
        super().__init__(device, key)
        config, self.network = blueprint.config, blueprint.build(start)
        self.alpha, self.first = config.alpha, int(data.labels.min())
        self.head = nn.Linear(config.latent, int(data.labels.max()) + 1 - self.first)
        self.teacher = place(copy.deepcopy(self.network), device).eval().requires_grad_(False) if finetune else None
        self.network.train(not finetune)
        if start:
            self.network[: config.shared + 1].eval().requires_grad_(False)
        self.start(nn.Sequential(self.network, self.head), data, config.finetune if finetune else config.train)

    def loss(self, images: Tensor, rows: Tensor) -> Tensor:
        features = self.network(images)
        entropy = F.cross_entropy(self.head(features), self.labels[rows] - self.first)
        if self.teacher is None:
            return entropy
        return (1 - self.alpha) * entropy + self.alpha * F.mse_loss(features, self.teacher(images))

    def result(self) -> Weights:
        return weights_of(self.network)


class Expert:
    """A finished network. Gaussians travel as `[means, covariances]`."""

    def __init__(self, device: torch.device, blueprint: Blueprint, shared: Weights, own: Weights) -> None:
        self.device, self.config = device, blueprint.config
        self.network = place(fold_batch_norm(blueprint.build(shared | own)), device)
        self.cache: dict[str, Tensor] = {}

    def know(self, gaussians: Tree) -> None:
        self.known = Gaussians(*to_torch(gaussians, self.device))
        self.scorer = Scorer(self.known)

    def study(self, data: Split, compare: bool, keep_features: bool) -> Tree:
        """The new classes' Gaussians and, to `compare` experts, their mean KL divergence from each other."""
        features, fitted = self._fit(data)
        found: Tree = {"gaussians": fitted, "features": features if keep_features else None}
        if compare and len(fitted.means) == 1:  # a lone class has no pairs, so it is held against the old ones
            divergences = self.known.join(fitted).divergences()
            found["score"] = float(divergences[-1, :-1].mean() + divergences[:-1, -1].mean()) / 2
        elif compare:
            found["score"] = float(fitted.divergences().sum()) / (len(fitted.means) * (len(fitted.means) - 1))
        return to_numpy(found)

    def follow(self, data: Split, old: Tree, before: np.ndarray | None) -> Tree:
        """After fine-tuning: all its Gaussians. The old ones move as the features moved from `before`."""
        (after, fitted), gaussians = self._fit(data), Gaussians(*to_torch(old, self.device))
        if before is not None:
            features = to_torch(before, self.device)
            matrix, shift = fit_drift(features, after, DRIFT_RIDGE)
            residuals = after - features @ matrix - shift
            gaussians = gaussians.moved(matrix, shift, residuals.T @ residuals / len(after), self.config.covariance)
        return to_numpy(gaussians.join(fitted))

    def log_likelihoods(self, images: Split) -> np.ndarray:
        """[N, known classes]. Test images come again after every task, so their features are kept."""
        if images.id not in self.cache:
            if sum(map(len, self.cache.values())) > CACHED_IMAGES:
                self.cache.clear()
            self.cache[images.id] = infer(self.network, images.images, self.device)
        return self.scorer(self.cache[images.id]).cpu().numpy()

    def _fit(self, data: Split) -> tuple[Tensor, Gaussians]:
        mirror = self.config.mirror and not self.config.pretrained
        views: list[Callable[[Tensor], Tensor]] = [self.network]
        views += [lambda images: self.network(images.flip(3))] * mirror
        features = torch.cat([infer(view, data.images, self.device) for view in views])
        labels = torch.tensor(data.labels, device=self.device).repeat(len(views))
        return features, Gaussians.fit(features, labels, self.config.shrinkage, self.config.covariance)
