"""Probes: pseudo-images drawn from a mixture of low-rank Gaussians that describes one class."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.common.arrays import array_of
from distcl.common.randomness import Key, numpy_rng, reseed
from distcl.data.split import Split
from distcl.methods.evocl.config import ProbeConfig
from distcl.models.classifier import pixels
from distcl.models.products import linear

CLUSTER_IMAGES = 32
"""A Gaussian for every so many images at most, so that none stands for a single image."""
COMPONENT_IMAGES = 4
SPREAD = 1.2
"""Widens the kept components, to make up for the variance of the others."""


@dataclass(frozen=True)
class Gaussian:
    count: int
    """Of the images that it describes."""
    mean: np.ndarray
    """[C, H, W]"""
    axes: np.ndarray
    """[rank, values], each as long as the deviation along it."""


Mixture = list[Gaussian]


@dataclass(frozen=True)
class SharedVariation:
    """What all classes so far have in common, of the variation that their own Gaussians leave."""

    count: int
    axes: np.ndarray


class ProbeModel:
    """The functions below, on a worker."""

    def __init__(self, device: torch.device, key: Key, config: ProbeConfig) -> None:
        self.device, self.key, self.config = device, key, config

    def fit_mixture(self, data: Split) -> Mixture:
        reseed(self.device, *self.key, "describe", int(data.labels[0]))
        return fit_mixture(self._values(data), self.config.clusters, self.config.rank)

    def fit_shared_variation(
        self, data: Split, mixtures: dict[int, Mixture], before: SharedVariation | None
    ) -> SharedVariation:
        left = [residues(self._values(data.of_class(label)), mixture) for label, mixture in mixtures.items()]
        return fit_shared_variation(torch.cat(left), before, self.config.shared_rank)

    def draw(self, labelled: tuple[int, Mixture], count: int, shared: SharedVariation | None, as_pixels: bool) -> Split:
        label, mixture = labelled
        drawn = draw(mixture, shared, count, self.config, numpy_rng(*self.key, "draw", label), self.device)
        return Split.of(array_of(drawn.clamp(0, 1).mul(255).round().byte() if as_pixels else drawn), label)

    def _values(self, data: Split) -> Tensor:
        return pixels(torch.tensor(data.images, device=self.device))


def fit_mixture(images: Tensor, clusters: int, rank: int) -> Mixture:
    """Of images [N, C, H, W] from 0 to 1."""
    points = images.flatten(1)
    assigned = _k_means(points, max(1, min(clusters, len(points) // CLUSTER_IMAGES)))
    mixture = []
    for cluster in assigned.unique():
        members = points[assigned == cluster]
        mean = members.mean(0)
        kept = min(rank, len(members) // COMPONENT_IMAGES, points.shape[1])
        _, lengths, axes = torch.svd_lowrank(members - mean, q=min(kept + 8, *members.shape))
        axes = (axes * lengths).T[:kept] / len(members) ** 0.5
        mixture.append(Gaussian(len(members), array_of(mean.view(images.shape[1:]).half()), array_of(axes.half())))
    return mixture


def residues(images: Tensor, mixture: Mixture) -> Tensor:
    """[N, values]: what is left of each image beside the nearest Gaussian's mean and axes."""
    points = images.flatten(1)
    means = torch.stack([points.new_tensor(gaussian.mean).flatten() for gaussian in mixture])
    nearest, left = torch.cdist(points, means).argmin(1), []
    for cluster, gaussian in enumerate(mixture):
        offsets, axes = points[nearest == cluster] - means[cluster], F.normalize(points.new_tensor(gaussian.axes))
        left.append(offsets - offsets @ axes.T @ axes)
    return torch.cat(left)


def fit_shared_variation(left: Tensor, before: SharedVariation | None, rank: int) -> SharedVariation:
    """The main axes of these residues, together with those that came `before`."""
    count, scatter = len(left), linear(left.T, left.T)
    if before:
        axes = left.new_tensor(before.axes)
        count, scatter = count + before.count, scatter + before.count * axes.T @ axes
    variances, directions = torch.linalg.eigh(scatter / count)
    kept = max(1, min(rank, count // COMPONENT_IMAGES))
    return SharedVariation(count, array_of((directions * variances.clamp(min=0).sqrt()).T[-kept:].half()))


def draw(
    mixture: Mixture,
    shared: SharedVariation | None,
    count: int,
    config: ProbeConfig,
    rng: np.random.Generator,
    device: torch.device,
) -> Tensor:
    """[count, C, H, W], or one more to fill a mirrored pair."""

    def normal(*shape: int) -> Tensor:
        return torch.tensor(rng.standard_normal(shape, np.float32), device=device)

    def on_device(array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=device).float()

    count = math.ceil(count / 2) if config.mirrored else count
    sizes = np.array([gaussian.count for gaussian in mixture])
    shares = list(zip(mixture, rng.multinomial(count, sizes / sizes.sum())))
    means = torch.cat([on_device(gaussian.mean).expand(share, *gaussian.mean.shape) for gaussian, share in shares])
    offsets = torch.cat([normal(share, len(gaussian.axes)) @ on_device(gaussian.axes) for gaussian, share in shares])
    if shared:
        axes = on_device(shared.axes)
        offsets += normal(count, len(axes)) @ axes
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
