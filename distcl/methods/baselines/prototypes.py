"""What PASS, IL2A and SSRE share: a mean feature for each old class, replayed through the head."""

from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.common.arrays import Weights, tensors_of
from distcl.methods.baselines.config import PrototypeConfig
from distcl.methods.single_network import Lesson
from distcl.models.classifier import pixels
from distcl.store.serialisation import typed

ConfigT = TypeVar("ConfigT", bound=PrototypeConfig)


class PrototypeLesson(Lesson[ConfigT]):
    """loss = cross-entropy + `distillation` × feature distance + `replay` × the prototypes' cross-entropy"""

    @cached_property
    def known(self) -> dict[str, Tensor]:
        return tensors_of(typed(self.memory or {}, Weights), self.device)

    def views(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """The batch with its extra images, whose labels come after the classes'."""
        return images, labels

    def replayed(self, labels: Tensor) -> Tensor:
        """Logits for these old classes."""
        return self.network.head(self.known["means"][labels])

    def shares(self, features: Tensor) -> tuple[Tensor | float, Tensor | float]:
        """Each image's weight in the cross-entropy, and in distillation."""
        return 1.0, 1.0

    def describe(self, classes: list[Tensor]) -> dict[str, Tensor]:
        """What to keep, with a row for each new class, given their features."""
        return {"means": torch.stack([features.mean(0) for features in classes])}

    def loss(self, images: Tensor, rows: Tensor) -> Tensor:
        config = self.method
        images, labels = self.views(images, self.labels[rows])
        features = self.network.extractor(images)
        entropy = F.cross_entropy(self.network.head(features) / config.temperature, labels, reduction="none")
        if self.teacher is None:
            return entropy.mean()
        distance = torch.linalg.vector_norm((features - self.teacher.extractor(images)).float(), dim=1)
        teaches, distils = self.shares(features.detach())
        old = torch.randint(self.old, (len(rows),), device=self.device)
        replay = F.cross_entropy(self.replayed(old) / config.temperature, old)
        return (teaches * entropy + config.distillation * distils * distance).mean() + config.replay * replay

    @torch.no_grad()
    def remember(self) -> dict[str, Tensor]:
        features = torch.cat([self.network.extractor(pixels(batch)) for batch in self.images.split(256)])
        new = self.describe([features[self.labels == label] for label in range(self.old, self.classes)])
        return {name: torch.cat([self.known.get(name, rows[:0]), rows]) for name, rows in new.items()}
