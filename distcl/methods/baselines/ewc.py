"""Elastic weight consolidation (Kirkpatrick et al., PNAS 2017), with the tasks' Fisher information summed."""

import warnings
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, grad, vmap
from torch.nn import functional as F

from distcl.methods.baselines.config import EwcConfig
from distcl.methods.single_network import Lesson, LessonMethod
from distcl.models.classifier import pixels
from distcl.store.serialisation import typed

GRADIENT_VALUES = 2**22
"""Images × weights, of the gradients that are held at once."""


class EwcLesson(Lesson[EwcConfig]):
    """Cross-entropy runs over the task's own classes. The penalty is on the extractor."""

    @cached_property
    def fisher(self) -> list[Tensor]:
        if self.memory:
            return [torch.tensor(values, device=self.device) for values in typed(self.memory, list[np.ndarray])]
        return [torch.zeros_like(weight) for weight in self.network.extractor.parameters()]

    def loss(self, images: Tensor, rows: Tensor) -> Tensor:
        loss = F.cross_entropy(self.model(images)[:, self.rivals_from :], self.labels[rows] - self.rivals_from)
        if self.teacher is None:
            return loss
        pairs = zip(self.fisher, self.network.extractor.parameters(), self.teacher.extractor.parameters())
        return loss + self.method.stiffness / 2 * sum((f * (now - then).square()).sum() for f, now, then in pairs)

    @torch.no_grad()
    def remember(self) -> list[Tensor]:
        """Adds the mean squared gradient of the log-probability of a label that the network itself draws."""
        weights: dict[str, Tensor] = dict(self.network.extractor.named_parameters("extractor"))

        def loss_of_one(weights: dict[str, Tensor], image: Tensor, label: Tensor) -> Tensor:
            return F.cross_entropy(functional_call(self.network, weights, image[None])[:, self.rivals_from :], label)

        rows = torch.randperm(len(self.labels))[: self.method.fisher_images]
        fisher = [each.clone() for each in self.fisher]
        for block in rows.split(max(1, GRADIENT_VALUES // sum(map(torch.numel, fisher)))):
            images = pixels(self.images[block.to(self.device)])
            labels = self.network(images)[:, self.rivals_from :].softmax(1).multinomial(1)
            with warnings.catch_warnings(action="ignore"):  # of layers that torch maps one image at a time
                slopes = vmap(grad(loss_of_one), in_dims=(None, 0, 0))(weights, images, labels)
            for total, slope in zip(fisher, slopes.values()):
                total += slope.square().sum(0) / len(rows)
        return fisher


class Ewc(LessonMethod[EwcConfig]):
    lesson = EwcLesson
