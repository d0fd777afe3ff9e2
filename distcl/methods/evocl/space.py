"""The space that evolution searches.

Each layer is a matrix [outputs, inputs + 1] whose last column is the bias. An individual's matrix is
`base + genes @ basis`. A steered layer has a basis of a few directions; any other has a gene for each weight.
"""

import math
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from distcl.common.arrays import Weights, array_of, weights_of
from distcl.common.randomness import numpy_rng
from distcl.methods.evocl.config import EvoCLConfig
from distcl.methods.evocl.individual import Individual

SHRINKAGE = 0.1
TOLERANCE_PROBES = 256
NUDGE = 1e-3


@dataclass(frozen=True)
class Layer:
    name: str
    base: Tensor
    basis: Tensor | None
    scale: float
    """The deviation of a gene's noise, in units of `mutation.sigma`."""
    start: int
    """Where its genes begin in a genome."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.base), self.base.shape[1] if self.basis is None else len(self.basis)

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    def matrices(self, genes: Tensor) -> Tensor:
        """Genes [individuals, *shape] to [individuals, outputs, inputs + 1]."""
        if self.basis is None:
            return self.base + genes
        return (genes.flatten(0, 1) @ self.basis).view(-1, *self.base.shape).add_(self.base)


@dataclass(frozen=True)
class Directions:
    """How a layer mutates; see `Layer`."""

    basis: np.ndarray | None
    scale: float


@dataclass(frozen=True)
class SpaceDescription:
    weights: Weights
    layers: dict[str, Directions]


class Space:
    """Its layers are those that evolve, in the order extractor, head, adapter."""

    def __init__(self, description: SpaceDescription, device: torch.device) -> None:
        self.weights = description.weights
        self.layers: list[Layer] = []
        for name, layer in description.layers.items():
            weight, bias = (torch.tensor(self.weights[f"{name}.{kind}"], device=device) for kind in ("weight", "bias"))
            base = torch.cat([weight.flatten(1), bias[:, None]], 1)
            basis = None if layer.basis is None else torch.tensor(layer.basis, device=device)
            self.layers.append(Layer(name, base, basis, layer.scale, self.size))

    @property
    def size(self) -> int:
        return self.layers[-1].stop if self.layers else 0

    def genes(self, genomes: Tensor) -> list[Tensor]:
        """Views [individuals, *shape] of genomes [individuals, size], one for each layer."""
        return [genomes[:, layer.start : layer.stop].unflatten(1, layer.shape) for layer in self.layers]

    def express(self, genome: Tensor) -> Weights:
        """The weights of the `Individual` with this genome."""
        weights = dict(self.weights)
        for layer, genes in zip(self.layers, self.genes(genome[None])):
            matrix, shape = layer.matrices(genes)[0], weights[f"{layer.name}.weight"].shape
            weights[f"{layer.name}.weight"] = array_of(matrix[:, :-1].reshape(shape))
            weights[f"{layer.name}.bias"] = array_of(matrix[:, -1])
        return weights


def describe_space(
    individual: Individual, config: EvoCLConfig, probes: tuple[Tensor, Tensor] | None
) -> SpaceDescription:
    """Describes the space around an individual. `probes`, images and labels, steer it, by forward passes alone.

    The first layer is steered by how the classes' inputs differ, and later ones by what the probes' errors
    have in common. Each layer's noise is scaled to move the logits alike.
    """
    mutation = config.mutation
    modules = {name: m for name, m in individual.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    inputs: dict[nn.Module, Tensor] = {}
    if probes is not None:
        with ExitStack() as hooks:
            for module in modules.values():
                hooks.enter_context(module.register_forward_pre_hook(lambda m, x: inputs.update({m: x[0]})))
            classes = F.one_hot(probes[1], individual.head.out_features).float()
            errors = classes - individual(probes[0]).softmax(1)

    layers = {}
    for position, (name, module) in enumerate(modules.items()):
        part = name.split(".")[0]
        if (part == "extractor" and config.freeze_extractor) or (part == "adapter" and not config.adapts):
            continue
        factors = {"head": mutation.head, "adapter": mutation.adapter}
        basis, scale = None, factors.get(part, 1.0 if position else mutation.first_layer)
        if probes is not None and module in inputs:
            scale *= _tolerance(individual, module, probes[0][:TOLERANCE_PROBES])
            if isinstance(module, nn.Linear):
                basis = array_of(discriminants(inputs[module], errors if position else classes))
            else:
                scale /= max(1e-6, float(inputs[module].square().mean().sqrt())) * math.sqrt(module.weight[0].numel())
        layers[name] = Directions(basis, scale)
    return SpaceDescription(weights_of(individual), layers)


def _tolerance(individual: Individual, layer: nn.Module, images: Tensor) -> float:
    """The deviation of noise on a layer's outputs that moves the logits by 1; at most the outputs' own size."""
    sizes = []

    def disturb(module: nn.Module, inputs: tuple[Tensor], outputs: Tensor) -> Tensor:
        sizes.append(float(outputs.square().mean().sqrt()) + 1e-3)
        noise = numpy_rng("tolerance").standard_normal(outputs.shape, np.float32)
        return outputs + NUDGE * sizes[0] * torch.tensor(noise, device=outputs.device)

    with layer.register_forward_hook(disturb):
        disturbed = individual(images)
    moved = float((disturbed - individual(images)).var(1).mean().sqrt())
    return sizes[0] * NUDGE / max(NUDGE, moved)


def discriminants(inputs: Tensor, targets: Tensor) -> Tensor:
    """A basis [classes + 1, D + 1] for inputs [N, D]: a ridge regression onto targets [N, classes], and the bias.

    It is scaled so that an input's coordinates have a mean squared length near 1.
    """
    mean = inputs.mean(0)
    x, y = inputs - mean, targets
    damping = SHRINKAGE * x.square().sum(0).mean() + 1e-6
    if x.shape[1] <= len(x):
        directions = torch.linalg.solve(x.T @ x + damping * torch.eye(x.shape[1], device=x.device), x.T @ y)
    else:  # the same, through the smaller matrix
        directions = x.T @ torch.linalg.solve(x @ x.T + damping * torch.eye(len(x), device=x.device), y)
    directions = directions.T / (x @ directions).square().sum(1).mean().sqrt().clamp(min=1e-6)
    basis = F.pad(torch.cat([directions, -directions @ mean[:, None]], 1), (0, 0, 0, 1))
    basis[-1, -1] = len(basis) ** -0.5
    return basis
