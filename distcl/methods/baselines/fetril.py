"""FeTrIL: feature translation (Petit et al., WACV 2023), with a logistic head."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.arrays import Tree
from distcl.methods.baselines.config import FetrilConfig
from distcl.methods.baselines.frozen import FrozenFeatures, Readout
from distcl.methods.footprint import Need, Scale, head_fit_bytes
from distcl.models.linear import fit_head
from distcl.randomness import Key, numpy_rng


def translate(old_means: Tensor, new_means: Tensor, new: list[Tensor]) -> list[Tensor]:
    """For each old class, the features of the most similar new one, moved to the old class's mean."""
    nearest = (F.normalize(old_means) @ F.normalize(new_means).T).argmax(1).tolist()
    return [new[source] - new_means[source] + mean for source, mean in zip(nearest, old_means)]


class FetrilReadout(Readout[FetrilConfig]):
    def fit(self, features: Tensor, labels: Tensor, classes: int, key: Key) -> Tree:
        new = list(features[labels.argsort(stable=True)].split(labels.unique(return_counts=True)[1].tolist()))
        means, rng = torch.stack([each.mean(0) for each in new]), numpy_rng(*key, "features")
        new = [each[rng.permutation(len(each))[: self.config.per_class]] for each in new]
        old_means = self.memory.get("means", means[:0])
        groups = translate(old_means, means, new) + new
        targets = torch.cat([labels.new_full((len(group),), label) for label, group in enumerate(groups)])
        weight, bias = fit_head(F.normalize(torch.cat(groups)), targets, classes, self.config.penalty)
        return {"means": torch.cat([old_means, means]), "weight": weight, "bias": bias}

    def logits(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features), self.memory["weight"], self.memory["bias"])


class Fetril(FrozenFeatures[FetrilConfig]):
    readout = FetrilReadout

    def needs(self, scale: Scale) -> Iterator[Need]:
        yield from super().needs(scale)
        rows = scale.classes * min(self.config.per_class, scale.class_images)
        keys = f"{self.feature_key} or method.per_class"
        yield Need("fitting the head", keys, working=head_fit_bytes(rows, self.feature_size))
