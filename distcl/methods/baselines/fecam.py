"""FeCAM: feature covariance-aware metric (Goswami et al., NeurIPS 2023)."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.common.arrays import read_only_tensor
from distcl.common.randomness import Key
from distcl.methods.baselines.config import FecamConfig
from distcl.methods.baselines.frozen import Fitter, FrozenFeatures, summed, without_copy
from distcl.methods.shared.footprint import DOUBLE, FLOAT, Need, Scale
from distcl.methods.state import Entry
from distcl.models.classifier import Readout

BLOCK_VALUES = 2**20
"""Entries of [D, D] matrices that are worked on at once, so that temporaries stay small beside the scatters."""
MIN_ROWS = 256
"""Images scored at once, at least. With fewer, the time goes into reading the classes' matrices."""


@dataclass(frozen=True)
class Moments:
    """Of each class, so that more images merge in exactly."""

    counts: np.ndarray
    means: np.ndarray
    scatters: np.ndarray
    """[classes, D, D] about the means, or [1, D, D] for all classes."""
    raw_sums: np.ndarray | None = None
    """[classes, D]: of the features before Tukey's transformation, unless they get `unit_length`."""


def tukey(features: Tensor, power: float) -> Tensor:
    return features.sign() * features.abs() ** power


def shrunk(covariances: Tensor, diagonal: float, rest: float, to_correlations: bool) -> Tensor:
    """Σ + γ₁·V₁·I + γ₂·V₂·(1 − I) for each Σ of [classes, D, D], scaled to a diagonal of ones, or of one on average.

    V₁ and V₂ are the means on and off the diagonal.
    """
    size, variances = covariances.shape[1], covariances.diagonal(dim1=1, dim2=2)
    on = variances.mean(1, keepdim=True)
    off = (covariances.sum((1, 2))[:, None] - size * on) / max(1, size * (size - 1))
    off = (rest * off).clamp(-diagonal * on / size, diagonal * on / 2)  # past these it could have no inverse
    widened = variances + diagonal * on + 1e-12
    scale = (widened if to_correlations else widened.mean(1, keepdim=True)).rsqrt()
    matrices = (covariances + off[..., None]).mul_(scale[:, None]).mul_(scale[..., None])
    matrices.diagonal(dim1=1, dim2=2).copy_(widened * scale**2)
    return matrices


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


class FecamFitter(Fitter[FecamConfig, Moments]):
    def fit(self, features: Tensor, labels: Tensor, classes: int, key: Key) -> Moments:
        raw_sums = None if self.config.unit_length else self._raw_sums(features, labels, classes)
        features, size = tukey(features, self.config.power), features.shape[1]
        features = F.normalize(features) if self.config.unit_length else features
        common = self.config.covariance == "common"
        counts, means = features.new_zeros(classes), features.new_zeros(classes, size)
        scatters = features.new_zeros(1 if common else classes, size, size)
        if self.known:
            for grown, known in zip(
                (counts, means, scatters), (self.known.counts, self.known.means, self.known.scatters)
            ):
                grown[: len(known)] = read_only_tensor(known, self.device)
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
        return Moments(without_copy(counts), without_copy(means), without_copy(scatters), raw_sums)

    def _raw_sums(self, features: Tensor, labels: Tensor, classes: int) -> np.ndarray:
        sums = np.zeros((classes, features.shape[1]), np.float32)
        if self.known and self.known.raw_sums is not None:
            sums[: len(self.known.raw_sums)] = self.known.raw_sums
        np.add.at(sums, labels.cpu().numpy(), features.cpu().numpy())
        return sums


class FecamReadout(Readout):
    """Minus half the squared Mahalanobis distances, in units of the mean variance.

    For a class's mean μ and precision P, −½ (x − μ)ᵀ P (x − μ) = −½ `squares`(x) + `weight` x + `bias`.
    """

    def __init__(self, device: torch.device, config: FecamConfig, moments: Moments) -> None:
        super().__init__()
        self.config = config
        scatters, means = read_only_tensor(moments.scatters, device), read_only_tensor(moments.means, device)
        matrices, size, _ = scatters.shape
        self.rows_at_once = max(MIN_ROWS, BLOCK_VALUES // (size * min(size, matrices)))

        images = read_only_tensor(moments.counts, device).sum()
        variance = scatters.diagonal(dim1=1, dim2=2).mean(1).sum() / images + 1e-8
        if moments.raw_sums is not None:  # the variance too is then brought to the scale of unit length
            variance = variance / (means.square().sum(1).mean() + size * variance)
            means = F.normalize(tukey(read_only_tensor(moments.raw_sums, device), config.power))
        to_correlations = config.covariance == "class" or config.correlate_common
        precisions, count = torch.empty_like(scatters), _matrices_at_once(size)
        for block, inverses in zip(scatters.split(count), precisions.split(count)):
            scaled = shrunk(block.double(), config.shrink_diagonal, config.shrink_rest, to_correlations)
            inverses.copy_(torch.cholesky_inverse(torch.linalg.cholesky(scaled)))
        precisions /= variance

        self.centre = means.mean(0)  # x and μ are measured from here, which keeps float32 sums small
        centred = means - self.centre
        self.squares = QuadraticForms(precisions)
        self.weight = (centred.view(matrices, -1, size) @ precisions).flatten(0, 1)
        self.bias = -(self.weight * centred).sum(1) / 2

    def forward(self, features: Tensor) -> Tensor:
        x = F.normalize(tukey(features, self.config.power)) - self.centre
        linear = F.linear(x, self.weight, self.bias)
        if self.config.covariance == "common":
            return linear  # less a term that all classes share
        return linear.sub_(self.squares(x), alpha=0.5)


def _matrices_at_once(size: int) -> int:
    return max(1, BLOCK_VALUES // size**2)


class Fecam(FrozenFeatures[FecamConfig, Moments]):
    statistics = Entry("readout", Moments)
    fitter, readout = FecamFitter, FecamReadout

    def regroup(self, groups: list[list[int]]) -> str | None:
        old, common = self.statistics, self.config.covariance == "common"
        counts = summed(old.counts, groups)
        means = summed(old.counts[:, None] * old.means, groups) / counts[:, None]
        scatters = old.scatters.copy() if common else summed(old.scatters, groups)
        for label, group in enumerate(groups):
            if len(group) > 1:
                gaps = np.sqrt(old.counts[group, None]) * (old.means[group] - means[label])
                scatters[0 if common else label] += gaps.T @ gaps
        self.statistics = Moments(
            counts, means, scatters, None if old.raw_sums is None else summed(old.raw_sums, groups)
        )
        return "the covariance that all classes share" if common else self.extractor_trace

    def needs(self, scale: Scale) -> Iterator[Need]:
        yield from super().needs(scale)
        common, entries = self.config.covariance == "common", self.feature_size**2
        scatters = FLOAT * entries * (1 if common else scale.classes)
        keys = self.feature_key if common else f"{self.feature_key}, or set method.covariance=common"
        yield Need("the covariances and their inverses", keys, scatters, 2 * scatters + 2 * DOUBLE * entries)
