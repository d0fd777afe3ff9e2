"""An individual as an ordinary network, and its first task, which is learned by gradient descent."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from distcl.common.arrays import Weights, load_weights, weights_of
from distcl.common.randomness import Key
from distcl.data.augment import quarter_turns
from distcl.data.split import Split
from distcl.methods.evocl.config import EvoCLConfig
from distcl.models.backbones import Architecture
from distcl.models.classifier import infer
from distcl.models.products import FastLinearLayers
from distcl.training.supervised import Supervised


class Individual(nn.Module):
    """An extractor of unit-length features, a head and, while a task is being learned, an adapter."""

    def __init__(self, architecture: Architecture, classes: int, adapter_width: int = 0) -> None:
        super().__init__()
        latent = architecture.latent
        self.extractor = architecture.build()
        self.head = nn.Linear(latent, classes)
        if adapter_width:
            output = nn.Linear(adapter_width, latent)
            nn.init.zeros_(output.weight)
            nn.init.zeros_(output.bias)
            self.adapter = nn.Sequential(nn.Linear(latent, adapter_width), nn.GELU(), output)
        self.frozen = {name for name, weight in self.named_parameters() if not weight.requires_grad}
        """The weights that the backbone's author has frozen."""

    @staticmethod
    def of(device: torch.device, architecture: Architecture, weights: Weights) -> "Individual":
        individual = Individual(architecture, len(weights["head.bias"]), len(weights.get("adapter.0.bias", ())))
        load_weights(individual, weights)
        return individual.to(device).eval().requires_grad_(False)

    def features(self, images: Tensor) -> Tensor:
        return F.normalize(self.extractor(images))

    def adapt(self, features: Tensor) -> Tensor:
        """Ψ: from the previous extractor's features to this one's."""
        return F.normalize(features + self.adapter(features), dim=-1)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))

    def evolving_stages(self, config: EvoCLConfig) -> nn.Sequential:
        """The end of the extractor that changes after the first task."""
        return nn.Sequential() if config.freeze_extractor else self.extractor[_cut(config.frozen_stages) :]

    def changing_weights(self, config: EvoCLConfig) -> list[nn.Parameter]:
        """Those that may change after the first task."""
        parts = [self.evolving_stages(config), self.head]
        if config.adapts:
            parts.append(self.adapter)
        in_parts = {weight for part in parts for weight in part.parameters()}
        return [weight for name, weight in self.named_parameters() if weight in in_parts and name not in self.frozen]

    def embed(self, split: Split, frozen_stages: int = 0) -> Tensor:
        """With `frozen_stages`, the split holds what those stages have made of the images."""
        rest = self.extractor[_cut(frozen_stages) :] if frozen_stages else self.extractor
        with FastLinearLayers():
            return F.normalize(infer(rest, split.images, self.head.weight.device))


def frozen_stages(device: torch.device, config: EvoCLConfig, architecture: Architecture, weights: Weights) -> nn.Module:
    return Individual.of(device, architecture, weights).extractor[: _cut(config.frozen_stages)]


def _cut(frozen_stages: int) -> int:
    """The extractor's first module only standardises, and is not counted as a stage."""
    return 1 + frozen_stages


class FirstTask(Supervised[Weights]):
    """With `rotations`, the head has a row for each class and turn, and keeps those of the upright classes."""

    def __init__(
        self,
        device: torch.device,
        key: Key,
        data: Split,
        config: EvoCLConfig,
        architecture: Architecture,
        classes: int,
        given: Weights,
    ) -> None:
        super().__init__(device, key)
        self.classes, self.rotations, self.temperature = classes, config.rotations, config.temperature
        individual = Individual(architecture, 4 * classes if config.rotations else classes)
        load_weights(individual, weights_of(individual) | given)
        self.start(individual, data, config.train)

    def loss(self, images: Tensor, rows: Tensor) -> Tensor:
        labels = self.labels[rows]
        if self.rotations:  # one turn for each image, so that an epoch costs no more
            positions = torch.arange(len(rows), device=self.device)
            turns = torch.randint_like(positions, 4)
            images = quarter_turns(images)[turns * len(rows) + positions].contiguous(memory_format=torch.channels_last)
            labels = labels + turns * self.classes
        return F.cross_entropy(self.model(images).float() / self.temperature, labels)

    def result(self) -> Weights:
        weights = weights_of(self.model)
        head = {name: weights[name][: self.classes] / self.temperature for name in ("head.weight", "head.bias")}
        return weights | head
