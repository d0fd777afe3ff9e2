"""Probes: pseudo-images drawn from a mixture of low-rank Gaussians that describes one class."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.arrays import Tree, to_numpy, to_torch

CLUSTER_IMAGES = 32
"""A Gaussian for every so many images at most, so that none stands for a single image."""
COMPONENT_IMAGES = 4
SPREAD = 1.2
"""Widens the kept components, to make up for the variance of the others."""


def describe(images: Tensor, clusters: int, rank: int) -> list[Tree]:
    """Images [N, C, H, W] from 0 to 1 as Gaussians, each a `count`, a `mean` and `axes` [rank, pixels]."""
    points = images.flatten(1)
    assigned = _k_means(points, max(1, min(clusters, len(points) // CLUSTER_IMAGES)))
    mixture = []
    for cluster in assigned.unique():
        members = points[assigned == cluster]
        mean = members.mean(0)
        kept = min(rank, len(members) // COMPONENT_IMAGES, points.shape[1])
        _, lengths, axes = torch.svd_lowrank(members - mean, q=min(kept + 8, *members.shape))
        axes = (axes * lengths).T[:kept] / len(members) ** 0.5
        mixture.append({"count": len(members), "mean": mean.view(images.shape[1:]).half(), "axes": axes.half()})
    return to_numpy(mixture)


def draw(mixture: list[Tree], count: int, rng: np.random.Generator, device: torch.device) -> Tensor:
    """[count, C, H, W]"""
    sizes = np.array([gaussian["count"] for gaussian in mixture])
    drawn = []
    for gaussian, share in zip(to_torch(mixture, device), rng.multinomial(count, sizes / sizes.sum())):
        noise = torch.tensor(rng.standard_normal((share, len(gaussian["axes"])), np.float32), device=device)
        offsets = SPREAD * noise @ gaussian["axes"].float()
        drawn.append(gaussian["mean"] + offsets.view(share, *gaussian["mean"].shape))
    return torch.cat(drawn)


def _k_means(points: Tensor, count: int, rounds: int = 12) -> Tensor:
    centres = points[torch.randperm(len(points))[:count]]
    for _ in range(rounds):
        assigned = torch.addmm(centres.square().sum(1), points, centres.T, alpha=-2).argmin(1)
        members = F.one_hot(assigned, count).T.float()
        centres = members @ points / members.sum(1, keepdim=True).clamp(min=1)
    return assigned
