"""FeCAM: feature covariance-aware metric (Goswami et al., NeurIPS 2023)."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.arrays import Tree
from distcl.methods.baselines.config import FecamConfig
from distcl.methods.baselines.frozen import FrozenFeatures, Readout
from distcl.methods.footprint import DOUBLE, FLOAT, Need, Scale
from distcl.randomness import Key

BLOCK_VALUES = 2**20
"""Entries of [D, D] matrices that are worked on at once, so that temporaries stay small beside the scatters."""
MIN_ROWS = 256
"""Images scored at once, at least. With fewer, the time goes into reading the classes' matrices."""


def shrunk_correlation(covariances: Tensor, diagonal: float, rest: float) -> Tensor:
    """Σ + γ₁·V₁·I + γ₂·V₂·(1 − I) for each Σ of [classes, D, D], scaled to a diagonal of ones.

    V₁ and V₂ are the means on and off the diagonal.
    """
    size, variances = covariances.shape[1], covariances.diagonal(dim1=1, dim2=2)
    on = variances.mean(1, keepdim=True)
    off = (covariances.sum((1, 2))[:, None] - size * on) / max(1, size * (size - 1))
    off = (rest * off).clamp(-diagonal * on / size, diagonal * on / 2)  # past these it could have no inverse
    scale = (variances + diagonal * on + 1e-12).rsqrt()
    correlations = (covariances + off[..., None]).mul_(scale[:, None]).mul_(scale[..., None])
    correlations.diagonal(dim1=1, dim2=2).fill_(1)
    return correlations


def classes_of_equal_size(labels: Tensor, most: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Up to `most` classes [K] at a time that have n images each, and those images' rows [K, n]."""
    order, sizes = labels.argsort(stable=True), labels.bincount()
    starts = sizes.cumsum(0) - sizes
    for size in sizes[sizes > 0].unique().tolist():
        for classes in (sizes == size).nonzero()[:, 0].split(most):
            yield classes, order[starts[classes, None] + torch.arange(size, device=labels.device)]


class QuadraticForms:
    """xᵀ P x for rows x [N, D] and each symmetric P of [classes, D, D], in one matrix product.

    It goes through [N, classes, D] or, where that would be larger, through the products of x's pairs of entries.
    """

    def __init__(self, matrices: Tensor) -> None:
        classes, size, _ = matrices.shape
        self.by_pairs = classes > size
        if self.by_pairs:
            self.rows, self.columns = torch.triu_indices(size, size, device=matrices.device)
            self.weight = matrices[:, self.rows, self.columns].mul_(1 + (self.rows != self.columns))
        else:
            self.weight = matrices.flatten(0, 1)

    def __call__(self, x: Tensor) -> Tensor:
        if self.by_pairs:
            return (x.T.index_select(0, self.rows) * x.T.index_select(0, self.columns)).T @ self.weight.T
        return (F.linear(x, self.weight).unflatten(1, (-1, x.shape[1])) * x[:, None]).sum(2)


class Metric(NamedTuple):
    """−½ (x − μ)ᵀ P (x − μ) = −½ `squares`(x) + `weight` x + `bias`, for each class's mean μ and precision P."""

    centre: Tensor
    """[D]: x and μ are measured from the mean of all μ, which keeps float32 sums small."""
    squares: QuadraticForms
    weight: Tensor
    bias: Tensor


class FecamReadout(Readout[FecamConfig]):
    """Keeps each class's `counts` and `means`, and `scatters` about them, so that more images merge in exactly."""

    def fit(self, features: Tensor, labels: Tensor, classes: int, key: Key) -> Tree:
        features, size, common = self._transform(features), features.shape[1], self.config.covariance == "common"
        shapes = {"counts": (classes,), "means": (classes, size), "scatters": (1 if common else classes, size, size)}
        memory = {name: features.new_zeros(shape) for name, shape in shapes.items()}
        for name, known in self.memory.items():
            memory[name][: len(known)] = known
        counts, means, scatters = memory.values()
        for group, rows in classes_of_equal_size(labels, _matrices_at_once(size)):
            members, added = features[rows], rows.shape[1]
            new_means, share = members.mean(1), added / (counts[group, None] + added)
            gaps = new_means - means[group]
            between = (counts[group, None] * share).sqrt() * gaps  # the scatter of the old mean and the new one
            deviations = torch.cat([members - new_means[:, None], between[:, None]], 1)
            if common:
                scatters[0] += deviations.flatten(0, 1).T @ deviations.flatten(0, 1)
            else:
                scatters.index_add_(0, group, deviations.mT @ deviations)
            means[group] += share * gaps
            counts[group] += added
        return memory

    def logits(self, features: Tensor) -> Tensor:
        """Minus half the squared distances, in units of the mean variance."""
        centre, squares, weight, bias = self._metric
        x = self._transform(features) - centre
        linear = F.linear(x, weight, bias)
        if self.config.covariance == "common":
            return linear  # less a term that all classes share
        return linear.sub_(squares(x), alpha=0.5)

    def rows_at_once(self) -> int:
        matrices, size, _ = self.memory["scatters"].shape
        return max(MIN_ROWS, BLOCK_VALUES // (size * min(size, matrices)))

    @cached_property
    def _metric(self) -> Metric:
        scatters, means, config = self.memory["scatters"], self.memory["means"], self.config
        variance = scatters.diagonal(dim1=1, dim2=2).mean(1).sum() / self.memory["counts"].sum() + 1e-8
        precisions, count = torch.empty_like(scatters), _matrices_at_once(means.shape[1])
        for block, inverses in zip(scatters.split(count), precisions.split(count)):
            correlations = shrunk_correlation(block.double(), config.shrink_diagonal, config.shrink_rest)
            inverses.copy_(torch.cholesky_inverse(torch.linalg.cholesky(correlations)))
        precisions /= variance
        centre = means.mean(0)
        centred = means - centre
        weight = (centred.view(len(precisions), -1, len(centre)) @ precisions).flatten(0, 1)
        return Metric(centre, QuadraticForms(precisions), weight, -(weight * centred).sum(1) / 2)

    def _transform(self, features: Tensor) -> Tensor:
        return F.normalize(features.sign() * features.abs() ** self.config.power)


def _matrices_at_once(size: int) -> int:
    return max(1, BLOCK_VALUES // size**2)


class Fecam(FrozenFeatures[FecamConfig]):
    readout = FecamReadout

    def needs(self, scale: Scale) -> Iterator[Need]:
        yield from super().needs(scale)
        common, entries = self.config.covariance == "common", self.feature_size**2
        scatters = FLOAT * entries * (1 if common else scale.classes)
        keys = self.feature_key if common else f"{self.feature_key}, or set method.covariance=common"
        yield Need("the covariances and their inverses", keys, scatters, 2 * scatters + 2 * DOUBLE * entries)
