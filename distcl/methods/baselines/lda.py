"""Linear discriminant analysis that keeps each class's statistics apart.

All else is computed from those: the shrinkage, the calibration and each class's expected accuracy. So a model
from which a class is removed is the model that never met it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.common.arrays import read_only_tensor
from distcl.common.calibration import Estimates
from distcl.common.randomness import Key
from distcl.methods.baselines.config import LdaConfig
from distcl.methods.baselines.frozen import Fitter, FrozenFeatures, without_copy
from distcl.methods.baselines.leave_one_out import LeaveOneOut, distinct_images
from distcl.methods.baselines.scatter import ClassScatter, PooledScatter, log_scores
from distcl.methods.shared.footprint import FLOAT, Need, Scale
from distcl.methods.state import Entry
from distcl.models.classifier import Readout

SHRINKAGES = (0.1, 0.3, 1.0, 3.0, 10.0)


@dataclass(frozen=True)
class Discriminant:
    classes: list[ClassScatter]
    shrinkage: float
    damping: np.ndarray
    """A [rank, D]: the inverse of the shrunk covariance is a multiple of I − AᵀA."""
    estimates: Estimates | None


class LdaFitter(Fitter[LdaConfig, Discriminant]):
    def fit(self, features: Tensor, labels: Tensor, classes: int, key: Key) -> Discriminant:
        scatters = dict(enumerate(self.known.classes if self.known else []))
        present, counts = labels.unique(return_counts=True)
        by_class = F.normalize(features)[labels.argsort(stable=True)].split(counts.tolist())
        for label, members in zip(present.tolist(), by_class):
            new = ClassScatter.of(members)
            scatters[label] = ClassScatter.merged([scatters[label], new], self.device) if label in scatters else new
        return self._discriminant([scatters[label] for label in range(classes)])

    def regroup(self, groups: list[list[int]]) -> Discriminant:
        assert self.known is not None
        members = [[self.known.classes[label] for label in group] for group in groups]
        return self._discriminant([ClassScatter.merged(each, self.device) for each in members])

    def _discriminant(self, classes: list[ClassScatter]) -> Discriminant:
        pooled = PooledScatter.of(classes, self.device)
        choices = SHRINKAGES if self.config.shrinkage == "auto" else (self.config.shrinkage,)
        shrinkage, estimates = choices[0], None
        if len(classes) > 1 and any(distinct_images(each) > 1 for each in classes):
            trial = LeaveOneOut(classes, pooled)
            shrinkage = min(choices, key=trial.loss)
            estimates = trial.estimates(shrinkage)
        shares = pooled.variances / (pooled.variances + pooled.ridge(shrinkage))
        return Discriminant(classes, shrinkage, without_copy(shares.sqrt()[:, None] * pooled.axes), estimates)


class LdaReadout(Readout):
    """For P = I − AᵀA and a class's mean μ, (x − μ)ᵀ P (x − μ) = xᵀ P x + `weight` x + `bias`."""

    def __init__(self, device: torch.device, config: LdaConfig, fitted: Discriminant) -> None:
        super().__init__()
        means = torch.tensor(np.stack([each.mean for each in fitted.classes]), device=device)
        self.counts = means.new_tensor([each.count for each in fitted.classes])
        self.damping = read_only_tensor(fitted.damping, device) if len(fitted.damping) else 0 * means[:1]
        self.centre = means.mean(0)  # x and μ are measured from here, which keeps float32 sums small
        centred = means - self.centre
        damped = centred - centred @ self.damping.T @ self.damping
        self.weight, self.bias = -2 * damped, (damped * centred).sum(1)

    def forward(self, features: Tensor) -> Tensor:
        x = F.normalize(features) - self.centre
        squares = x.square().sum(1, keepdim=True) - F.linear(x, self.damping).square().sum(1, keepdim=True)
        return log_scores(squares + F.linear(x, self.weight, self.bias), self.counts)


class Lda(FrozenFeatures[LdaConfig, Discriminant]):
    statistics = Entry("readout", Discriminant)
    fitter, readout = LdaFitter, LdaReadout

    @property
    def estimates(self) -> Estimates | None:
        return self.statistics.estimates

    def regroup(self, groups: list[list[int]]) -> str | None:
        fitter = self.pool.host(LdaFitter, self.config, self.statistics)
        self.statistics = fitter.call(LdaFitter.regroup, groups).result()
        return self.extractor_trace

    def needs(self, scale: Scale) -> Iterator[Need]:
        yield from super().needs(scale)
        size = self.feature_size
        rows = scale.classes * min(scale.class_images, size)
        axes = FLOAT * size * min(rows, size)
        yield Need("the classes' scatters", self.feature_key, 2 * rows * size + axes, FLOAT * rows * size + 3 * axes)
