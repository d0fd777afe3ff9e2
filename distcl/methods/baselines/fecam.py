"""FeCAM: feature covariance-aware metric (Goswami et al., NeurIPS 2023)."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.arrays import Tree
from distcl.methods.baselines.config import FecamConfig
from distcl.methods.baselines.frozen import FrozenFeatures, Readout
from distcl.randomness import Key


def shrunk_correlation(covariance: Tensor, diagonal: float, rest: float) -> Tensor:
    """Σ + γ₁·V₁·I + γ₂·V₂·(1 − I), scaled to a diagonal of ones. V₁ and V₂ are the means on and off the diagonal."""
    size = len(covariance)
    on, identity = covariance.diagonal().mean(), torch.eye(size, device=covariance.device)
    off = (covariance.sum() - size * on) / max(1, size * (size - 1))
    off = (rest * off).clamp(-diagonal * on / size, diagonal * on / 2)  # past these it could have no inverse
    shrunk = covariance + (diagonal * on + 1e-12) * identity + off * (1 - identity)
    scale = shrunk.diagonal().rsqrt()
    return shrunk * scale * scale[:, None]


class FecamReadout(Readout[FecamConfig]):
    """Keeps each class's `counts` and `means`, and `scatters` about them, so that more images merge in exactly."""

    def fit(self, features: Tensor, labels: Tensor, classes: int, key: Key) -> Tree:
        features, size, common = self._transform(features), features.shape[1], self.config.covariance == "common"
        shapes = {"counts": (classes,), "means": (classes, size), "scatters": (1 if common else classes, size, size)}
        memory = {name: features.new_zeros(shape) for name, shape in shapes.items()}
        for name, known in self.memory.items():
            memory[name][: len(known)] = known
        counts, means, scatters = memory.values()
        for label in labels.unique():
            group = features[labels == label]
            centred, gap = group - group.mean(0), group.mean(0) - means[label]
            share = len(group) / (counts[label] + len(group))
            scatters[0 if common else label] += centred.T @ centred + counts[label] * share * gap.outer(gap)
            means[label] += share * gap
            counts[label] += len(group)
        return memory

    def logits(self, features: Tensor) -> Tensor:
        """Minus half the squared distances, in units of the mean variance."""
        features, means = self._transform(features), self.memory["means"]
        if self.config.covariance == "common":
            white, centres = (
                (features - means.mean(0)) @ self._whitening[0],
                (means - means.mean(0)) @ self._whitening[0],
            )
            return white @ centres.T - centres.square().sum(1) / 2  # less a term that all classes share
        return torch.stack([((features - m) @ w).square().sum(1) for m, w in zip(means, self._whitening)], 1) / -2

    @cached_property
    def _whitening(self) -> list[Tensor]:
        scatters, counts, config = self.memory["scatters"], self.memory["counts"], self.config
        variance = scatters.diagonal(dim1=1, dim2=2).mean(1).sum() / counts.sum() + 1e-8
        correlations = (
            shrunk_correlation(each.double(), config.shrink_diagonal, config.shrink_rest) for each in scatters
        )
        return [(torch.linalg.inv(torch.linalg.cholesky(each)).T / variance.sqrt()).float() for each in correlations]

    def _transform(self, features: Tensor) -> Tensor:
        return F.normalize(features.sign() * features.abs() ** self.config.power)


class Fecam(FrozenFeatures[FecamConfig]):
    readout = FecamReadout
