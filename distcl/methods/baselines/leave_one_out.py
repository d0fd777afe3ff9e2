"""Cross-validates a linear discriminant without any image.

A class's scatter says how its images deviate from their mean, up to a rotation among the images. A stand-in is the
first image under a random such rotation. It is scored by the statistics from which it has been taken out again.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.common.calibration import Calibration, Estimates, probabilities
from distcl.common.randomness import numpy_rng
from distcl.methods.baselines.scatter import ROUNDING, ClassScatter, PooledScatter, log_scores

CLASS_STAND_INS, ALL_STAND_INS = 64, 2**15
"""At most. A class always gets two."""
SAMPLE_ROWS = 2048
"""Stand-ins that choose the shrinkage and the temperature."""
BLOCK_VALUES = 2**21
DISTINCT_SHARE = 0.95
"""Of a class's scatter. The axes beyond it are taken for differences between copies of one image."""


class LeaveOneOut:
    def __init__(self, classes: list[ClassScatter], pooled: PooledScatter) -> None:
        self.pooled, axes = pooled, pooled.axes
        self.counts = axes.new_tensor([each.count for each in classes])
        distinct = [distinct_images(each) for each in classes]
        self.tried = [label for label, count in enumerate(distinct) if count > 1]
        self.images, self.distinct = sum(distinct[label] for label in self.tried), axes.new_tensor(distinct)

        each = min(CLASS_STAND_INS, max(2, ALL_STAND_INS // len(self.tried)))
        self.labels = torch.tensor(self.tried, device=axes.device).repeat_interleave(each)
        self.deviations = torch.cat([stand_ins(classes[label], distinct[label], each, axes) for label in self.tried])
        """[N, rank]: from their class's mean, along the pooled axes, which span them."""
        means = axes.new_tensor(np.stack([each.mean for each in classes]))
        means -= means.mean(0)
        self.means_along = means @ axes.T
        self.means_across = means - self.means_along @ axes
        rows = numpy_rng("sample").permutation(len(self.labels))[:SAMPLE_ROWS]
        self.sample = torch.tensor(rows, device=axes.device)

    def loss(self, shrinkage: float) -> float:
        """The log-loss of the true class, once calibrated."""
        logits, labels = self._sample(shrinkage)
        temperature = Calibration.fit(logits, labels, self.images).temperature
        return -float(np.log(probabilities(logits, temperature)[np.arange(len(labels)), labels] + 1e-9).mean())

    def estimates(self, shrinkage: float) -> Estimates:
        everyone = torch.arange(len(self.labels), device=self.labels.device)
        right = torch.cat([block.argmax(1) for block in self.logits(everyone, shrinkage)]) == self.labels
        accuracy = dict(zip(self.tried, right.view(len(self.tried), -1).float().mean(1).tolist()))
        calibration = Calibration.fit(*self._sample(shrinkage), self.images)
        return Estimates(calibration, [accuracy.get(label) for label in range(len(self.counts))])

    def logits(self, rows: Tensor, shrinkage: float) -> Iterator[Tensor]:
        """Of these stand-ins, in blocks.

        Let a class have n distinct images, in c copies each. Taking out one that deviates by e moves the mean by
        −e / (n − 1), and lowers the scatter by c·k·e·eᵀ with k = n / (n − 1). In coordinates that whiten the whole
        scatter, Sherman and Morrison's formula then makes any v's squared length |v|² + ck (v·e)² / (1 − ck |e|²).
        """
        ridge = self.pooled.ridge(shrinkage)
        whiten = (self.pooled.variances + ridge).rsqrt()
        along, across = self.means_along * whiten, self.means_across * ridge.rsqrt()
        for block in rows.split(max(1, BLOCK_VALUES // len(self.counts))):
            labels, e = self.labels[block], self.deviations[block] * whiten
            own, x = F.one_hot(labels, len(self.counts)).bool(), along[labels] + e
            k, copies = (self.distinct / (self.distinct - 1))[labels, None], (self.counts / self.distinct)[labels, None]
            leverage = e.square().sum(1, keepdim=True)
            squares = torch.cdist(x, along).square() + torch.cdist(across[labels], across).square()
            products = (x * e).sum(1, keepdim=True) - e @ along.T
            squares, products = squares.where(~own, k**2 * leverage), products.where(~own, k * leverage)
            distances = squares + copies * k * products.square() / (1 - copies * k * leverage).clamp(min=ROUNDING)
            yield log_scores(ridge * distances, self.counts - copies * own)

    def _sample(self, shrinkage: float) -> tuple[np.ndarray, np.ndarray]:
        logits = torch.cat(list(self.logits(self.sample, shrinkage)))
        return logits.cpu().numpy(), self.labels[self.sample].cpu().numpy()


def distinct_images(scatter: ClassScatter) -> int:
    """An image that was learned twice, or with the rest of its burst, adds no axis of any length to the scatter.

    It must be left out together with its copies, or the model would seem far better than it is.
    """
    energy = np.square(scatter.root, dtype=float).sum(1)
    if energy.sum() < ROUNDING:
        return 1
    if 4 * scatter.count > len(scatter.mean):  # the features' own size then limits the axes
        return scatter.count
    return 2 + int(np.searchsorted(energy.cumsum(), DISTINCT_SHARE * energy.sum()))


def stand_ins(scatter: ClassScatter, distinct: int, count: int, axes: Tensor) -> Tensor:
    """Their deviations from the class's mean, along the `axes`. They depend on nothing but that class."""
    rng, root = numpy_rng("stand-ins", distinct), scatter.root[: distinct - 1]
    mixtures, spare = rng.standard_normal((count, len(root))), distinct - 1 - len(root)
    # A point on a sphere of distinct − 1 dimensions, of which the scatter has use for the first ones.
    squares = np.square(mixtures).sum(1) + (rng.chisquare(spare, count) if spare else 0)
    mixtures *= np.sqrt((distinct - 1) / scatter.count / squares)[:, None]
    return torch.linalg.multi_dot([axes.new_tensor(mixtures), axes.new_tensor(root), axes.T])
