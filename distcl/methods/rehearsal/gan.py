"""Trains a WGAN-GP for each of some classes, or one AC-WGAN-GP for them all, and samples from the result."""

import copy
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.swa_utils import get_ema_multi_avg_fn

from distcl.common.arrays import Weights, load_weights, read_only_tensor, weights_of
from distcl.common.randomness import Key, numpy_rng
from distcl.common.torch_settings import bfloat16_if, has_bfloat16
from distcl.data.inputs import Shape
from distcl.data.split import Split
from distcl.methods.rehearsal.config import GeneratorConfig
from distcl.models import conditional, generators
from distcl.models.classifier import place
from distcl.models.generators import NOISE, gradient_penalty
from distcl.training.loop import Loop
from distcl.training.optimizers import AdamW

NETWORKS = {
    "mlp": (generators.mlp_generator, generators.mlp_critic),
    "conv": (generators.conv_generator, generators.conv_critic),
    "conditional": (conditional.ConditionalGenerator, conditional.conditional_critic),
}
SAMPLE_BATCH = 256


@dataclass(frozen=True)
class Generator:
    weights: Weights
    classes: int


class GanTraining(Loop[Generator]):
    """`data` is sorted by class."""

    def __init__(self, device: torch.device, key: Key, config: GeneratorConfig, data: Split) -> None:
        super().__init__(device, key)
        self.config, self.steps = config, config.iterations
        self.images = read_only_tensor(data.images, device)
        _, starts, counts = np.unique(data.labels, return_index=True, return_counts=True)
        self.starts, self.counts = torch.tensor(starts, device=device), torch.tensor(counts, device=device)
        shape: Shape = data.images.shape[1:]
        self.generator, self.critic = (build(shape, config.width, len(counts)) for build in NETWORKS[config.kind])
        self.average = copy.deepcopy(self.generator)
        self.model = nn.ModuleList([self.generator, self.critic, self.average])
        if device.type != "cpu":
            place(self.model, device)
        self.half = config.mixed_precision and device.type == "cuda" and has_bfloat16(device)
        self.optimizers = [
            AdamW(network.parameters(), betas=(config.momentum, 0.9)) for network in (self.generator, self.critic)
        ]

    def step(self, index: int) -> Tensor:
        lr = self.config.lr * (1 - index / self.steps) if self.config.anneal else self.config.lr
        if index:
            self.descend(self.generator_loss, [], self.optimizers[0], lr)
            self._update_average(min(self.config.average, index / (index + 9)))
        for _ in range(self.config.critic_steps):
            loss = self.descend(self.critic_loss, [], self.optimizers[1], lr)
        return loss / len(self.counts)

    def generator_loss(self) -> Tensor:
        return -self._scores(self._fakes()).mean(0).sum()

    def critic_loss(self) -> Tensor:
        size, classes = self.config.batch_size, len(self.counts)
        real = self._real(torch.arange(classes, device=self.device).expand(size, -1))
        with torch.no_grad():
            fake = self._fakes().reshape(real.shape)
        between = real.lerp(fake, torch.rand(size, classes, 1, 1, 1, device=self.device)).flatten(1, 2).requires_grad_()
        of_real, of_fake = self._scores(torch.cat([real, fake]).flatten(1, 2)).chunk(2)
        penalty = self.config.penalty * gradient_penalty(self._scores(between), between)
        return (of_fake - of_real).mean(0).sum() + penalty

    def result(self) -> Generator:
        return Generator(weights_of(self.average), len(self.counts))

    def _forward(self, network: nn.Module, *inputs: Tensor) -> Tensor:
        """The losses and the gradient penalty stay in float32."""
        with bfloat16_if(self.half, self.device):
            return network(*inputs).float()

    def _scores(self, images: Tensor) -> Tensor:
        return self._forward(self.critic, images)

    def _fakes(self) -> Tensor:
        noise = torch.randn(self.config.batch_size, len(self.counts) * NOISE, device=self.device)
        return self._forward(self.generator, noise)

    def _real(self, classes: Tensor) -> Tensor:
        """A random image of each of these classes."""
        rows = self.starts[classes] + torch.randint_like(classes, 2**62) % self.counts[classes]
        return self.images[rows] / 127.5 - 1

    @torch.no_grad()
    def _update_average(self, decay: float) -> None:
        get_ema_multi_avg_fn(decay)([*self.average.parameters()], [*self.generator.parameters()], None)
        for statistic, current in zip(self.average.buffers(), self.generator.buffers()):
            statistic.copy_(current)


class ConditionalGanTraining(GanTraining):
    def generator_loss(self) -> Tensor:
        labels = self._labels(self.config.batch_size)
        outputs = self._scores(self._fakes_of(labels))
        return -outputs[:, 0].mean() + 0.1 * F.cross_entropy(outputs[:, 1:], labels)

    def critic_loss(self) -> Tensor:
        labels = self._labels(max(2, self.config.batch_size // 2))
        real = self._real(labels)
        real = real * (255 / 256) + (torch.rand_like(real) - 0.5) / 128  # spreads each grey level over its bin
        with torch.no_grad():
            fake = self._fakes_of(labels)
        between = real.lerp(fake, torch.rand(len(labels), 1, 1, 1, device=self.device)).requires_grad_()
        of_real, of_fake = self._scores(torch.cat([real, fake])).chunk(2)
        penalty = self.config.penalty * gradient_penalty(self._scores(between)[:, :1], between)
        return (of_fake - of_real)[:, 0].mean() + penalty + F.cross_entropy(of_real[:, 1:], labels)

    def _labels(self, count: int) -> Tensor:
        return torch.randint(len(self.counts), (count,), device=self.device)

    def _fakes_of(self, labels: Tensor) -> Tensor:
        return self._forward(self.generator, torch.randn(len(labels), NOISE, device=self.device), labels)


def training_for(config: GeneratorConfig) -> type[GanTraining]:
    return ConditionalGanTraining if config.kind == "conditional" else GanTraining


class Sampler:
    """A finished generator. It is on the device only while it samples."""

    def __init__(self, device: torch.device, config: GeneratorConfig, shape: Shape, trained: Generator) -> None:
        self.device, self.config, self.shape, self.trained = device, config, shape, trained

    @torch.no_grad()
    def sample(self, count: int, key: Key) -> np.ndarray:
        """uint8 [classes, count, C, H, W]."""
        classes, rng = self.trained.classes, numpy_rng(*key)
        generator = NETWORKS[self.config.kind][0](self.shape, self.config.width, classes)
        load_weights(generator, self.trained.weights)
        generator.to(self.device).eval()
        size = math.ceil(SAMPLE_BATCH / classes)
        batches = []
        for _ in range(max(1, math.ceil(count / size))):
            noise = torch.tensor(rng.standard_normal((size, classes, NOISE), np.float32), device=self.device)
            if self.config.kind == "conditional":  # all classes in each batch, as its statistics saw in training
                images = generator(noise.flatten(0, 1), torch.arange(classes, device=self.device).repeat(size))
            else:
                images = generator(noise.flatten(1))
            batches.append(((images + 1) * 127.5).round().byte().reshape(size, classes, *self.shape).cpu())
        return torch.cat(batches)[:count].transpose(0, 1).contiguous().numpy()
