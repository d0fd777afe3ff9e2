"""FeTrIL: feature translation (Petit et al., WACV 2023), with a logistic head."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.common.randomness import Key, numpy_rng
from distcl.methods.baselines.config import FetrilConfig
from distcl.methods.baselines.frozen import Fitter, FrozenFeatures, without_copy
from distcl.methods.shared.footprint import Need, Scale, head_fit_bytes
from distcl.methods.state import Entry
from distcl.models.classifier import Readout
from distcl.models.linear import fit_head


@dataclass(frozen=True)
class MeansAndHead:
    means: np.ndarray
    weight: np.ndarray
    bias: np.ndarray


def translate(old_means: Tensor, new_means: Tensor, new: list[Tensor]) -> list[Tensor]:
    """For each old class, the features of the most similar new one, moved to the old class's mean."""
    nearest = (F.normalize(old_means) @ F.normalize(new_means).T).argmax(1).tolist()
    return [new[source] - new_means[source] + mean for source, mean in zip(nearest, old_means)]


class FetrilFitter(Fitter[FetrilConfig, MeansAndHead]):
    def fit(self, features: Tensor, labels: Tensor, classes: int, key: Key) -> MeansAndHead:
        new = list(features[labels.argsort(stable=True)].split(labels.unique(return_counts=True)[1].tolist()))
        means, rng = torch.stack([each.mean(0) for each in new]), numpy_rng(*key, "features")
        new = [each[rng.permutation(len(each))[: self.config.per_class]] for each in new]
        old_means = means.new_tensor(self.known.means) if self.known else means[:0]
        groups = translate(old_means, means, new) + new
        targets = torch.cat([labels.new_full((len(group),), label) for label, group in enumerate(groups)])
        weight, bias = fit_head(F.normalize(torch.cat(groups)), targets, classes, self.config.penalty)
        return MeansAndHead(without_copy(torch.cat([old_means, means])), without_copy(weight), without_copy(bias))


class FetrilReadout(Readout):
    def __init__(self, device: torch.device, config: FetrilConfig, fitted: MeansAndHead) -> None:
        super().__init__()
        self.weight, self.bias = torch.tensor(fitted.weight, device=device), torch.tensor(fitted.bias, device=device)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features), self.weight, self.bias)


class Fetril(FrozenFeatures[FetrilConfig, MeansAndHead]):
    statistics = Entry("readout", MeansAndHead)
    fitter, readout = FetrilFitter, FetrilReadout

    def needs(self, scale: Scale) -> Iterator[Need]:
        yield from super().needs(scale)
        rows = scale.classes * min(self.config.per_class, scale.class_images)
        keys = f"{self.feature_key} or method.per_class"
        yield Need("fitting the head", keys, working=head_fit_bytes(rows, self.feature_size))
