"""Elastic weight consolidation (Kirkpatrick et al., PNAS 2017), with the tasks' Fisher information summed."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.arrays import Tree, to_torch
from distcl.methods.baselines.config import EwcConfig
from distcl.methods.single_network import Lesson, LessonMethod
from distcl.models.classifier import pixels


class EwcLesson(Lesson[EwcConfig]):
    """Cross-entropy runs over the task's own classes. The penalty is on the extractor."""

    @cached_property
    def fisher(self) -> list[Tensor]:
        return to_torch(self.memory, self.device) or [torch.zeros_like(p) for p in self.network.extractor.parameters()]

    def loss(self, images: Tensor, rows: Tensor) -> Tensor:
        loss = F.cross_entropy(self.model(images)[:, self.rivals_from :], self.labels[rows] - self.rivals_from)
        if self.teacher is None:
            return loss
        pairs = zip(self.fisher, self.network.extractor.parameters(), self.teacher.extractor.parameters())
        return loss + self.method.stiffness / 2 * sum((f * (now - then).square()).sum() for f, now, then in pairs)

    def remember(self) -> Tree:
        """Adds the mean squared gradient of the log-probability of a label that the network itself draws."""
        rows = torch.randperm(len(self.labels))[: self.method.fisher_images].tolist()
        fisher = [each.clone() for each in self.fisher]
        for row in rows:
            logits = self.model(pixels(self.images[row : row + 1]))[:, self.rivals_from :]
            loss = F.cross_entropy(logits, logits.softmax(1).multinomial(1)[0])
            for total, slope in zip(fisher, torch.autograd.grad(loss, list(self.network.extractor.parameters()))):
                total.addcmul_(slope, slope, value=1 / len(rows))
        return fisher


class Ewc(LessonMethod[EwcConfig]):
    lesson = EwcLesson
