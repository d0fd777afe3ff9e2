"""PASS: prototype augmentation and self-supervision (Zhu et al., CVPR 2021)."""

import torch
from torch import Tensor

from distcl.data.augment import quarter_turns
from distcl.methods.baselines.config import PassConfig
from distcl.methods.baselines.prototypes import PrototypeLesson
from distcl.methods.single_network import LessonMethod


class PassLesson(PrototypeLesson[PassConfig]):
    def extra_outputs(self) -> int:
        return 3 * (self.classes - self.old)

    def views(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        new = self.classes - self.old
        return quarter_turns(images), torch.cat([labels + turn * new for turn in range(4)])

    def replayed(self, labels: Tensor) -> Tensor:
        """Noise has one radius for all classes: the root of the first task's mean variance."""
        means, radius = self.known["means"][labels], self.known["variances"][: len(self.tasks[0])].mean().sqrt()
        return self.network.head(means + radius * torch.randn_like(means))

    def describe(self, classes: list[Tensor]) -> dict[str, Tensor]:
        variances = torch.stack([features.var(0, correction=0).mean() for features in classes])
        return super().describe(classes) | {"variances": variances}


class Pass(LessonMethod[PassConfig]):
    lesson = PassLesson
    views = 4
