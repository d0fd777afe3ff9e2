"""How features spread about their class's mean: in one class, and pooled over all."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distcl.common.arrays import array_of, read_only_tensor

SMALL_CLASS_POWER = 0.75
"""At 1, a small class would get all of the allowance that its noisy mean explains, at the large classes' cost."""
ROUNDING = 1e-6
"""Of float32, in a squared distance between features of unit length, and in an eigenvalue beside the largest."""


@dataclass(frozen=True)
class ClassScatter:
    count: int
    mean: np.ndarray
    root: np.ndarray
    """R [min(count − 1, D), D] of float16, along the principal axes: RᵀR is the scatter about the mean."""

    @staticmethod
    def of(features: Tensor) -> "ClassScatter":
        return ClassScatter._of(len(features), features.mean(0), features - features.mean(0))

    @staticmethod
    def merged(parts: list["ClassScatter"], device: torch.device) -> "ClassScatter":
        """Of all the parts' images."""
        if len(parts) == 1:
            return parts[0]
        means = torch.tensor(np.stack([part.mean for part in parts]), device=device)
        counts = means.new_tensor([part.count for part in parts])
        mean = counts @ means / counts.sum()
        between = counts.sqrt()[:, None] * (means - mean)
        return ClassScatter._of(sum(part.count for part in parts), mean, torch.cat([_roots(parts, device), between]))

    @staticmethod
    def _of(count: int, mean: Tensor, deviations: Tensor) -> "ClassScatter":
        _, lengths, axes = torch.linalg.svd(deviations, full_matrices=False)
        return ClassScatter(count, array_of(mean), array_of((lengths[:, None] * axes)[: count - 1].half()))


class PooledScatter(NamedTuple):
    """The sum of the classes' scatters, as its eigenvalues and eigenvectors; those of length 0 are left out."""

    variances: Tensor
    axes: Tensor
    """[rank, D]"""

    @staticmethod
    def of(classes: list[ClassScatter], device: torch.device) -> "PooledScatter":
        roots = _roots(classes, device)
        is_wide = len(roots) < roots.shape[1]  # the smaller product then has the same eigenvalues
        values, vectors = torch.linalg.eigh(roots @ roots.T if is_wide else roots.T @ roots)
        kept = values > ROUNDING * values[-1:].clamp(min=ROUNDING)
        values, vectors = values[kept], vectors.T[kept]
        return PooledScatter(values, vectors @ roots / values.sqrt()[:, None] if is_wide else vectors)

    def ridge(self, shrinkage: float) -> Tensor:
        """What is added to the diagonal."""
        return shrinkage * self.variances.sum() / self.axes.shape[1]


def log_scores(distances: Tensor, counts: Tensor) -> Tensor:
    """Logits, from squared Mahalanobis distances to the means of classes with `counts` images.

    The noise in a mean of n images lengthens distances by 1 + 1/n, which would crush a small class. The logarithm
    is a heavy-tailed likelihood's: an image that is far from every class is given to none with confidence.
    """
    return SMALL_CLASS_POWER * (1 + 1 / counts).log() - distances.clamp(min=ROUNDING).log()


def _roots(classes: list[ClassScatter], device: torch.device) -> Tensor:
    return read_only_tensor(np.concatenate([each.root for each in classes]), device).float()
