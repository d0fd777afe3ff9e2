"""A phase of KC-EMA: a student learns from labels and the teacher, and is merged into it."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.swa_utils import get_ema_multi_avg_fn

from distcl.common.arrays import Weights, weights_of
from distcl.common.randomness import Key
from distcl.data.split import Split, Task
from distcl.methods.kcema.config import KcEmaConfig
from distcl.methods.shared.footprint import FLOAT, Need, Scale, training_needs
from distcl.methods.single_network import SingleNetwork
from distcl.models.backbones import Architecture, Standardise
from distcl.models.classifier import Classifier
from distcl.training.supervised import ClassifierTraining, Supervised
from distcl.training.workspace import Workspace


@dataclass(frozen=True)
class PhaseResult:
    network: Weights
    accuracy: list[list[float]]
    """For each epoch: the teacher's and the student's, on the phase's own images."""


class Phase(Supervised[PhaseResult]):
    def __init__(
        self,
        device: torch.device,
        key: Key,
        config: KcEmaConfig,
        architecture: Architecture,
        data: Split,
        weights: Weights,
    ) -> None:
        super().__init__(device, key)
        self.kcema = config
        self.student = Classifier(architecture, len(weights["head.bias"])).inherit(weights)
        self.teacher = copy.deepcopy(self.student).eval().requires_grad_(False)
        self.scale = Standardise(architecture.inputs)
        pair = nn.ModuleList([self.student, self.teacher, self.scale])
        pair.register_buffer("right", torch.zeros(config.finetune.epochs, 2))  # so that checkpoints keep it
        self.right_in_batch = torch.zeros(2, device=device)
        self.start(pair, data, config.finetune)

    def loss(self, images: Tensor, rows: Tensor) -> Tensor:
        labels, logits, advice = self.labels[rows], self.student(images).float(), self.teacher(images).float()
        right = torch.stack([advice, logits.detach()]).argmax(2) == labels
        self.right_in_batch.copy_(right.sum(1))
        loss = F.cross_entropy(logits, fuse(labels, advice) if self.kcema.fused_labels else labels)
        if not self.kcema.dust:
            return loss
        dusted = dust(self.scale(images), self.kcema.dust) * self.scale.std + self.scale.mean
        imitation = F.cross_entropy(self.student.eval()(dusted).float(), self.teacher(dusted).float().softmax(1))
        self.student.train()  # batch norm's statistics never see the dust
        return loss + self.kcema.dust_weight * imitation

    def step(self, index: int) -> Tensor:
        loss, config = super().step(index), self.kcema
        self.model.get_buffer("right")[self.epoch] += self.right_in_batch / len(self.labels)
        epoch, position = divmod(index + 1, len(self._batches))
        if config.average == "plain":
            self._merge(config.momentum)
        elif config.average == "intermittent" and not position:
            self._merge(teacher_share(config, epoch))
        return loss

    def result(self) -> PhaseResult:
        kept = self.student if self.kcema.average == "none" else self.teacher
        return PhaseResult(weights_of(kept), self.model.get_buffer("right").tolist())

    def _merge(self, share: float) -> None:
        kept, learned = (
            [values for values in network.state_dict().values() if values.is_floating_point()]
            for network in (self.teacher, self.student)
        )
        get_ema_multi_avg_fn(share)(kept, learned, None)


def fuse(labels: Tensor, advice: Tensor) -> Tensor:
    """The mean of the one-hot label and the teacher's probabilities."""
    return advice.softmax(1).scatter_add(1, labels[:, None], torch.ones_like(advice[:, :1])) / 2


def dust(standardised: Tensor, deviation: float) -> Tensor:
    """Adds noise, then gives each image's channels a mean of 0 and a variance of 1 again."""
    noisy = standardised + deviation * torch.randn_like(standardised)
    return F.layer_norm(noisy, noisy.shape[2:])


def teacher_share(config: KcEmaConfig, epoch: int) -> float:
    """α after an epoch, counted from 1. It is 1 where there is no merge."""
    if epoch <= config.freeze or epoch % config.interval:
        return 1.0
    return min(config.momentum, config.warm_up / (epoch + config.warm_up))


class KcEma(SingleNetwork[KcEmaConfig]):
    def needs(self, scale: Scale) -> Iterator[Need]:
        for key in ("train", "finetune"):
            yield from training_needs(self.config, self.architecture, scale.classes, scale.images, key)
        yield Need("each epoch's accuracies", "method.finetune.epochs", 2 * FLOAT * self.config.finetune.epochs)

    def learn(self, task: Task, work: Workspace) -> None:
        if not self.tasks:
            job = work.train(
                "base", ClassifierTraining, task.train, self.config.train, self.architecture, task.classes.stop
            )
            self.network = job.result()
            return
        phase = work.train("student", Phase, self.config, self.architecture, task.train, self.network).result()
        self.network = phase.network
        for epoch, accuracies in enumerate(phase.accuracy):
            for name, value in zip(("teacher", "student"), accuracies):
                work.record("accuracy", name, value, epoch)
