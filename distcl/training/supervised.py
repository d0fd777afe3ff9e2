"""Epochs of gradient descent over labelled images."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from distcl.common.arrays import Weights, read_only_tensor, weights_of
from distcl.common.randomness import Key, gpus_among, numpy_rng, reseed
from distcl.common.torch_settings import bfloat16_if, has_bfloat16, keep_narrow_convolutions_in_float32
from distcl.data.augment import augment
from distcl.data.split import Split
from distcl.models.backbones import Architecture
from distcl.models.classifier import Classifier, pixels, place
from distcl.models.trunk import TrunkModule
from distcl.settings import TrainConfig
from distcl.training.loop import Loop, R_co
from distcl.training.optimizers import AdamW, Optimizer, Sgd

WARM_UP = 0.1
AUGMENTED_VALUES = 2**25
"""Pixel values that a GPU augments at once. One batch at a time, it would spend longer on launches than on work."""


def learning_rate(config: TrainConfig, step: int, steps: int) -> float:
    if config.schedule == "steps":
        epoch = step * config.epochs // steps
        return config.lr * config.decay ** sum(epoch >= milestone for milestone in config.milestones)
    return config.lr * warm_cosine(step, steps)


def warm_cosine(step: int, steps: int) -> float:
    """A factor that rises to 1 over the first tenth of the steps, then falls to 0."""
    warm = math.ceil(WARM_UP * steps)
    if step < warm:
        return (step + 1) / warm
    return (1 + math.cos(math.pi * (step - warm) / (steps - warm))) / 2


def _optimizer(model: nn.Module, config: TrainConfig) -> Optimizer:
    """Of the new weights, then the pretrained trunk's, which have a rate of their own."""
    trunks = [module for module in model.modules() if isinstance(module, TrunkModule)]
    pretrained = {parameter for trunk in trunks for parameter in trunk.parameters()}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    kind = AdamW if config.optimizer == "adam" else Sgd
    optimizer = kind([each for each in trained if each not in pretrained], config.weight_decay)
    if trunks:
        factor = trunks[0].usual_lr_factor if config.pretrained_lr == "auto" else config.pretrained_lr
        optimizer.add([each for each in trained if each in pretrained], factor)
    return optimizer


class Supervised(Loop[R_co]):
    """A subclass calls `start` with its model, and may replace `loss` and `batches`."""

    def start(self, model: nn.Module, data: Split, config: TrainConfig) -> None:
        self.model, self.config = place(model, self.device), config
        self.images = read_only_tensor(data.images, self.device)
        self.labels = torch.tensor(data.labels, device=self.device)
        self.optimizers = [_optimizer(model, config)]
        self._begin_epoch(0)
        self.steps = config.epochs * len(self._batches)
        self.half = config.mixed_precision and has_bfloat16(self.device)
        if self.half and self.device.type == "cpu":
            keep_narrow_convolutions_in_float32(model)
        self._compiled = None
        if config.compile and self.device.type == "cuda":
            torch.compiler.reset()  # each task's head has another size, and the compiler gives up after eight
            self._compiled = torch.compile(self.loss)

    def batches(self, epoch: int) -> list[Tensor]:
        """The rows of each batch. Nearly equal sizes spare batch norm a last batch of one image."""
        order = torch.tensor(numpy_rng(*self.key, "epoch", epoch).permutation(len(self.labels)), device=self.device)
        return list(order.tensor_split(math.ceil(len(order) / self.config.batch_size)))

    def loss(self, images: Tensor, rows: Tensor) -> Tensor:
        """`images`: those of `rows`, augmented."""
        return F.cross_entropy(self.model(images), self.labels[rows])

    def step(self, index: int) -> Tensor:
        epoch, position = divmod(index, len(self._batches))
        if epoch != self.epoch:
            self._begin_epoch(epoch)
        rows = self._batches[position]
        images = self._augmented(rows) if self.device.type == "cpu" else self._augmented_in_groups(position)
        lr = learning_rate(self.config, index, self.steps)
        return self.descend(self._loss_in_its_precision, [images, rows], self.optimizers[0], lr, self.config.clip)

    def _begin_epoch(self, epoch: int) -> None:
        self.epoch = epoch
        self._batches = [rows.repeat(2) if len(rows) == 1 else rows for rows in self.batches(epoch)]  # for batch norm
        self._group: dict[int, Tensor] = {}

    def _augmented(self, rows: Tensor) -> Tensor:
        images = augment(pixels(self.images[rows]), self.config.augment)
        return images.contiguous(memory_format=torch.channels_last)

    def _augmented_in_groups(self, position: int) -> Tensor:
        """A group's draws have their own key, so that a run which resumes inside it gets the same images."""
        if position not in self._group:
            size = max(1, AUGMENTED_VALUES // (self.config.batch_size * self.images[0].numel()))
            first = position - position % size
            batches = self._batches[first : first + size]
            with torch.random.fork_rng(gpus_among(self.device)):
                reseed(self.device, *self.key, "augment", self.epoch, first)
                images = self._augmented(torch.cat(batches))
            self._group = dict(enumerate(images.split([len(rows) for rows in batches]), first))
        return self._group[position]

    def _loss_in_its_precision(self, images: Tensor, rows: Tensor) -> Tensor:
        with bfloat16_if(self.half, self.device):
            return (self._compiled or self.loss)(images, rows)


class ClassifierTraining(Supervised[Weights]):
    """Trains a classifier for `classes`, starting from an earlier one's weights if there are any."""

    def __init__(
        self,
        device: torch.device,
        key: Key,
        data: Split,
        config: TrainConfig,
        architecture: Architecture,
        classes: int,
        weights: Weights | None = None,
        dropout: float = 0.0,
    ) -> None:
        super().__init__(device, key)
        self.start(Classifier(architecture, classes, dropout).inherit(weights), data, config)

    def result(self) -> Weights:
        return weights_of(self.model)
