"""Probes: pseudo-images drawn from a mixture of low-rank Gaussians that describes one class."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.arrays import Tree, to_numpy, to_torch
from distcl.methods.evocl.config import ProbeConfig
from distcl.models.products import linear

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


def residues(images: Tensor, mixture: list[Tree]) -> Tensor:
    """[N, values]: what is left of each image beside the nearest Gaussian's mean and axes."""
    points, gaussians = images.flatten(1), to_torch(mixture, images.device)
    means = torch.stack([gaussian["mean"].flatten().float() for gaussian in gaussians])
    nearest, left = torch.cdist(points, means).argmin(1), []
    for cluster, gaussian in enumerate(gaussians):
        offsets, axes = points[nearest == cluster] - means[cluster], F.normalize(gaussian["axes"].float())
        left.append(offsets - offsets @ axes.T @ axes)
    return torch.cat(left)


def describe_rest(left: Tensor, before: Tree, rank: int) -> Tree:
    """The main `axes` [rank, values] of these residues, together with the `count` that came `before`."""
    count, scatter = len(left), linear(left.T, left.T)
    if before:
        axes = torch.tensor(before["axes"], device=left.device).float()
        count, scatter = count + before["count"], scatter + before["count"] * axes.T @ axes
    variances, directions = torch.linalg.eigh(scatter / count)
    kept = max(1, min(rank, count // COMPONENT_IMAGES))
    return to_numpy({"count": count, "axes": (directions * variances.clamp(min=0).sqrt()).T[-kept:].half()})


def draw(
    mixture: list[Tree], rest: Tree, count: int, config: ProbeConfig, rng: np.random.Generator, device: torch.device
) -> Tensor:
    """[count, C, H, W], or one more to fill a mirrored pair. `rest`: the variation that all classes share, if any."""

    def normal(*shape: int) -> Tensor:
        return torch.tensor(rng.standard_normal(shape, np.float32), device=device)

    def along(axes: Tensor, count: int) -> Tensor:
        return normal(count, len(axes)) @ axes.float()

    count = math.ceil(count / 2) if config.mirrored else count
    sizes, gaussians = np.array([gaussian["count"] for gaussian in mixture]), to_torch(mixture, device)
    shares = list(zip(gaussians, rng.multinomial(count, sizes / sizes.sum())))
    means = torch.cat([gaussian["mean"].expand(share, *gaussian["mean"].shape) for gaussian, share in shares])
    offsets = torch.cat([along(gaussian["axes"], share) for gaussian, share in shares])
    if rest:
        axes = to_torch(rest["axes"], device).float()
        offsets += along(axes, count)
        if config.jitter:
            offsets += (config.jitter * axes.square().sum(0).mean()).sqrt() * normal(*offsets.shape)
    else:
        offsets *= SPREAD
    offsets = offsets.view(means.shape)
    return torch.cat([means + offsets, means - offsets]) if config.mirrored else means + offsets


def _k_means(points: Tensor, count: int, rounds: int = 12) -> Tensor:
    centres = points[torch.randperm(len(points))[:count]]
    for _ in range(rounds):
        assigned = torch.addmm(centres.square().sum(1), points, centres.T, alpha=-2).argmin(1)
        members = F.one_hot(assigned, count).T.float()
        centres = members @ points / members.sum(1, keepdim=True).clamp(min=1)
    return assigned
