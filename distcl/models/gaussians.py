"""One Gaussian for each class, in a feature space."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from distcl.models.classifier import Readout

Covariance = Literal["full", "diagonal", "none"]

BLOCK_VALUES = 2**18
"""Whitened coordinates computed at once on a CPU: they then stay in the cache."""


class Gaussians(NamedTuple):
    means: Tensor
    """[classes, D]"""
    covariances: Tensor
    """[classes, D, D]"""

    @staticmethod
    def fit(features: Tensor, labels: Tensor, shrinkage: float, kind: Covariance = "full") -> "Gaussians":
        """One for each label that occurs, in order.

        A covariance is drawn towards the classes' mean variance by `shrinkage`, and by one image's worth more,
        so that it can be inverted however few or alike the images are.
        """
        groups = [features[labels == label].double() for label in labels.unique()]
        means = torch.stack([group.mean(0) for group in groups])
        scatter = torch.stack([(x - mean).T @ (x - mean) / max(1, len(x) - 1) for x, mean in zip(groups, means)])
        variance = scatter.diagonal(dim1=1, dim2=2).mean().clamp(min=1e-3 * features.square().mean() + 1e-12)
        share = means.new_tensor([shrinkage + (1 - shrinkage) / len(group) for group in groups])[:, None, None]
        covariances = scatter.lerp(variance * _identity(scatter), share)
        return Gaussians(means.float(), _restrict(covariances.float(), kind))

    def join(self, other: "Gaussians") -> "Gaussians":
        return Gaussians(torch.cat([self.means, other.means]), torch.cat([self.covariances, other.covariances]))

    def moved(self, matrix: Tensor, shift: Tensor, noise: Tensor, kind: Covariance = "full") -> "Gaussians":
        """Those of `features @ matrix + shift`, plus noise with the covariance `noise`."""
        return Gaussians(self.means @ matrix + shift, _restrict(matrix.T @ self.covariances @ matrix + noise, kind))

    def whitening(self) -> tuple[Tensor, Tensor]:
        """In float64: matrices W with W·Σ·Wᵀ = I, and the log-determinant of each Σ."""
        covariances = self.covariances.double()
        rounding = 1e-6 * covariances.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]  # of float32 storage
        factors = torch.linalg.cholesky(covariances + rounding * _identity(covariances))
        inverses = torch.linalg.solve_triangular(factors, _identity(factors).expand_as(factors), upper=False)
        return inverses, 2 * factors.diagonal(dim1=1, dim2=2).log().sum(1)

    def divergences(self) -> Tensor:
        """[i, j]: KL(class i ‖ class j)."""
        whiten, log_dets = self.whitening()
        traces = self.covariances.double().flatten(1) @ (whiten.mT @ whiten).flatten(1).T
        distances = ((self.means - self.means[:, None]).double() @ whiten.mT).square().sum(2).T
        return (traces + distances - self.means.shape[1] + log_dets - log_dets[:, None]) / 2


class LogLikelihoods(Readout):
    """Of all classes, through one matrix product."""

    def __init__(self, gaussians: Gaussians) -> None:
        super().__init__()
        whiten, log_dets = gaussians.whitening()
        self.centre = gaussians.means.mean(0)  # keeps float32 sums small
        offsets = -whiten @ (gaussians.means - self.centre).double()[..., None]
        self.matrix, self.offsets = whiten.flatten(0, 1).T.float().contiguous(), offsets.flatten().float()
        self.constants = (-(log_dets + len(self.centre) * math.log(2 * math.pi)) / 2).float()
        self.rows_at_once = max(64, BLOCK_VALUES * (256 if self.offsets.is_cuda else 1) // len(self.offsets))

    def forward(self, features: Tensor) -> Tensor:
        white = torch.addmm(self.offsets, features - self.centre, self.matrix).unflatten(1, (len(self.constants), -1))
        return self.constants - torch.linalg.vector_norm(white, dim=2).square() / 2


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def _restrict(covariances: Tensor, kind: Covariance) -> Tensor:
    if kind == "none":
        return _identity(covariances).repeat(len(covariances), 1, 1)
    return covariances * _identity(covariances) if kind == "diagonal" else covariances
