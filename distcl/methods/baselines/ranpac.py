"""RanPAC: random projections and pretrained models (McDonnell et al., NeurIPS 2023)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.common.randomness import Key, numpy_rng
from distcl.methods.baselines.config import RanpacConfig
from distcl.methods.baselines.frozen import Fitter, FrozenFeatures, summed, without_copy
from distcl.methods.shared.footprint import DOUBLE, FLOAT, Need, Scale
from distcl.methods.state import Entry
from distcl.models.classifier import Readout

RIDGES = 10.0 ** np.arange(-8, 9)
ROUNDING = 1e-4
"""The least λ, as a share of G's mean diagonal. A smaller one would drown in the rounding of float32."""
CHOOSING_IMAGES = 5000
"""Of a task, at most. The time to choose λ grows with their cube."""
BLOCK = 4096


@dataclass(frozen=True)
class Regression:
    expand: np.ndarray
    """W [D, M]: the random layer."""
    gram: np.ndarray
    """G [M, M]"""
    sums: np.ndarray
    """Qᵀ [classes, M]: of each class's expanded features."""
    ridge: float
    weight: np.ndarray
    """[classes, M]"""


def choose_ridge(expanded: Tensor, targets: Tensor) -> float:
    """The λ whose fit to four fifths of the rows has the least squared error on the rest."""
    cut = len(expanded) * 4 // 5
    fitted, held_out = expanded[:cut].double(), expanded[cut:].double()
    is_wide = cut < expanded.shape[1]  # the dual form, with a row for each image, is then the smaller
    values, vectors = torch.linalg.eigh(fitted @ fitted.T if is_wide else fitted.T @ fitted)  # it serves every λ
    if is_wide:
        left, right = held_out @ fitted.T @ vectors, vectors.T @ targets[:cut].double()
    else:
        left, right = held_out @ vectors, vectors.T @ (fitted.T @ targets[:cut].double())
    errors = [F.mse_loss(left / (values.clamp(min=0) + ridge) @ right, targets[cut:].double()) for ridge in RIDGES]
    return float(RIDGES[int(torch.stack(errors).argmin())])


class RanpacFitter(Fitter[RanpacConfig, Regression]):
    def fit(self, features: Tensor, labels: Tensor, classes: int, key: Key) -> Regression:
        size, known = self.config.expansion, self.known
        drawn = known.expand if known else numpy_rng(*key, "expand").standard_normal((features.shape[1], size))
        expand, sums = features.new_tensor(drawn), features.new_zeros(classes, size)
        gram = features.new_tensor(known.gram) if known else features.new_zeros(size, size)
        if known:
            sums[: len(known.sums)] = features.new_tensor(known.sums)
        for block, block_labels in zip(features.split(BLOCK), labels.split(BLOCK)):
            expanded = (block @ expand).relu()
            gram.addmm_(expanded.T, expanded)
            sums.index_add_(0, block_labels, expanded)

        if known and classes - len(known.sums) < 2:  # no task of the usual kind, and too little to choose by
            ridge = known.ridge
        else:
            rows = numpy_rng(*key, "ridge").permutation(len(labels))[:CHOOSING_IMAGES]
            ridge = choose_ridge(
                (features[rows] @ expand).relu(), F.one_hot(labels[rows].unique(return_inverse=True)[1])
            )
        ridge = max(ridge, ROUNDING * float(gram.diagonal().mean()))
        damped = gram.double()
        damped.diagonal().add_(ridge)
        weight = torch.cholesky_solve(sums.T.double(), torch.linalg.cholesky(damped)).T.float()
        return Regression(without_copy(expand), without_copy(gram), without_copy(sums), ridge, without_copy(weight))


class RanpacReadout(Readout):
    def __init__(self, device: torch.device, config: RanpacConfig, regression: Regression) -> None:
        super().__init__()
        self.expand, self.weight = (
            torch.tensor(each, device=device) for each in (regression.expand, regression.weight)
        )

    def forward(self, features: Tensor) -> Tensor:
        return F.linear((features @ self.expand).relu(), self.weight)


class Ranpac(FrozenFeatures[RanpacConfig, Regression]):
    statistics = Entry("readout", Regression)
    fitter, readout = RanpacFitter, RanpacReadout

    def regroup(self, groups: list[list[int]]) -> str:
        known = self.statistics
        self.statistics = replace(known, sums=summed(known.sums, groups), weight=summed(known.weight, groups))
        return "the Gram matrix, which is a sum over all images"

    def needs(self, scale: Scale) -> Iterator[Need]:
        yield from super().needs(scale)
        size = self.config.expansion
        stored = FLOAT * size * (size + self.feature_size + 2 * scale.classes)
        yield Need("the regression", f"method.expansion or {self.feature_key}", stored, stored + 2 * DOUBLE * size**2)
