"""Turns a model's logits into confidences that can be trusted, and into a measure of how strange an image is.

It is fitted to the logits of held-out images, and keeps only averages over them.
"""

from dataclasses import astuple, dataclass
from functools import cached_property

import numpy as np

LOG_TEMPERATURES = np.arange(-12, 12.5, 0.5)
"""To base 2."""
RIVALS = 2
"""The best class's lead is over the mean of so many next ones."""
DISTANCE_ALLOWANCE = 1.0
"""Deviations by which a low best logit must stand out before it counts: known classes in new light have one too."""
KEPT_SHARE = 0.95
"""Of the held-out images, whose novelty is below the threshold."""
LEAST_IMAGES = 20
"""With fewer, that share cannot be told."""
BINS = 15


@dataclass(frozen=True)
class Calibration:
    images: int
    losses: list[float]
    """At each temperature: the log-loss of the confidence, as a forecast of whether the label is right."""
    means: list[float]
    """Of the two `_signs` of a stranger."""
    deviations: list[float]
    threshold: float
    """The novelty above which an image is taken for a stranger."""

    @staticmethod
    def fit(logits: np.ndarray, labels: np.ndarray, images: int) -> "Calibration":
        """The logits [N, classes] stand for so many real `images`."""
        # Laplace's rule: a few right answers do not prove that a model never errs.
        targets = ((logits.argmax(1) == labels) * images + 1) / (images + 2)
        losses = []
        for temperature in 2**LOG_TEMPERATURES:
            confidence = probabilities(logits, temperature).max(1).astype(float).clip(1e-9, 1 - 1e-9)
            losses.append(-float(np.mean(targets * np.log(confidence) + (1 - targets) * np.log1p(-confidence))))
        signs = _signs(logits)
        means, deviations = signs.mean(0).tolist(), signs.std(0).clip(min=1e-6).tolist()
        novelty = Calibration(images, losses, means, deviations, 0).novelty(logits)
        return Calibration(images, losses, means, deviations, float(np.quantile(novelty, KEPT_SHARE, method="weibull")))

    def joined(self, other: "Calibration") -> "Calibration":
        """For the images of both."""
        weights = [self.images, other.images]
        _, *averages = (np.average(pair, 0, weights).tolist() for pair in zip(astuple(self), astuple(other)))
        return Calibration(sum(weights), *averages)

    @cached_property
    def temperature(self) -> float:
        """At the least loss, on a parabola through the best of the grid and its neighbours."""
        best = int(np.argmin(self.losses))
        if best in (0, len(self.losses) - 1):
            return float(2 ** LOG_TEMPERATURES[best])
        square, slope, _ = np.polyfit(LOG_TEMPERATURES[best - 1 : best + 2], self.losses[best - 1 : best + 2], 2)
        return float(2 ** np.clip(-slope / (2 * square), LOG_TEMPERATURES[best - 1], LOG_TEMPERATURES[best + 1]))

    def novelty(self, logits: np.ndarray) -> np.ndarray:
        """[N]: by how many standard deviations an image is stranger than the usual held-out one."""
        small_lead, low_logit = ((_signs(logits) - self.means) / self.deviations).T
        return np.maximum(small_lead, low_logit - DISTANCE_ALLOWANCE)


@dataclass(frozen=True)
class Estimates:
    """What a method can tell from its statistics alone."""

    calibration: Calibration
    accuracy: list[float | None]
    """On new images of each class, if that has learned more than one."""


def probabilities(logits: np.ndarray, temperature: float) -> np.ndarray:
    weights = np.exp((logits - logits.max(1, keepdims=True)) / np.float32(temperature))
    return weights / weights.sum(1, keepdims=True)


def calibration_error(confidences: np.ndarray, right: np.ndarray) -> float:
    """The mean gap between confidence and accuracy, in `BINS` bins of equal width."""
    bins = np.minimum((confidences * BINS).astype(int), BINS - 1)
    return float(np.abs(np.bincount(bins, confidences - right)).sum() / len(right))


def _signs(logits: np.ndarray) -> np.ndarray:
    """[N, 2]: minus the best class's lead, which finds near strangers, and minus its logit, which finds far ones."""
    best = np.sort(logits, 1)[:, : -RIVALS - 2 : -1].astype(float)
    rivals = np.ma.masked_invalid(best[:, 1:])  # other tasks' classes have −∞
    leads = (best[:, :1] - rivals).sum(1).filled(0) / rivals.count(1).clip(min=1)
    return -np.stack([leads, best[:, 0]], 1)
