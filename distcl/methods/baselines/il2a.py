"""IL2A: class and semantic augmentation (Zhu et al., NeurIPS 2021)."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from distcl.methods.baselines.config import Il2aConfig
from distcl.methods.baselines.prototypes import PrototypeLesson
from distcl.methods.shared.footprint import FLOAT, Need, Scale
from distcl.methods.single_network import LessonMethod


def semantic_margins(weight: Tensor, covariances: Tensor) -> Tensor:
    """[y, c]: ½ (w_c − w_y)ᵀ Σ_y (w_c − w_y). Added to the logits, it bounds the loss over all of N(μ_y, Σ_y)."""
    differences = weight - weight[: len(covariances), None]
    return (differences @ covariances * differences).sum(2) / 2


class Il2aLesson(PrototypeLesson[Il2aConfig]):
    def extra_outputs(self) -> int:
        return math.comb(self.classes - self.old, 2)

    def views(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Blends each image about evenly with another. A blend of two classes is a class for that pair."""
        partners = torch.randperm(len(labels), device=self.device)
        blends = images.lerp(images[partners], 0.4 + 0.2 * torch.rand(len(labels), 1, 1, 1, device=self.device))
        low, high = labels.minimum(labels[partners]) - self.old, labels.maximum(labels[partners]) - self.old
        pairs = self.classes + high * (high - 1) // 2 + low
        return torch.cat([images, blends]), torch.cat([labels, labels.where(low == high, pairs)])

    def replayed(self, labels: Tensor) -> Tensor:
        margins = semantic_margins(self.network.head.weight[: self.classes], self.known["covariances"])
        return super().replayed(labels)[:, : self.classes] + self.method.semantic * margins.index_select(0, labels)

    def describe(self, classes: list[Tensor]) -> dict[str, Tensor]:
        covariances = [features.T.cov(correction=0).view(features.shape[1], -1) for features in classes]
        return super().describe(classes) | {"covariances": torch.stack(covariances)}


class Il2a(LessonMethod[Il2aConfig]):
    lesson = Il2aLesson
    views = 2

    def needs(self, scale: Scale) -> Iterator[Need]:
        yield from super().needs(scale)
        latent, pairs = self.architecture.latent, math.comb(scale.new_classes, 2)
        covariances = FLOAT * scale.classes * latent**2
        yield Need("the classes' covariances", "method.latent", covariances, covariances)
        head, logits = FLOAT * pairs * latent, FLOAT * pairs * min(self.config.train.batch_size, scale.images)
        keys = "method.latent, or the classes in a task (with more scenario.tasks)"
        yield Need("an output for each pair of a task's classes", keys, 2 * head, 3 * (head + logits))
        differences = FLOAT * scale.old_classes * scale.classes * latent
        yield Need("the margins between all pairs of classes", "method.latent", working=3 * differences)
