"""Feature extractors: images [N, C, H, W] from 0 to 1 in, features [N, latent] out."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from distcl.common.plugins import import_own
from distcl.data.inputs import Inputs
from distcl.models.trunk import Trunk, TrunkModule
from distcl.settings import NetworkConfig


@dataclass(frozen=True)
class Architecture:
    """All that a worker needs to build an extractor."""

    inputs: Inputs
    backbone: str
    widths: tuple[int, ...]
    latent: int
    trunk: Trunk | None = None
    """A pretrained network before the backbone or, if it learns, in the backbone's place."""
    bottleneck: bool = False
    """Whether a linear layer follows a trunk that learns."""
    own: Callable[..., nn.Module | list[nn.Module]] | None = None
    """The user's backbone. It travels itself, since a worker could not import one from a notebook."""

    @staticmethod
    def of(config: NetworkConfig, inputs: Inputs, trunk: Trunk | None = None) -> "Architecture":
        usual_widths = BACKBONES[config.backbone].widths if config.backbone in BACKBONES else ()
        latent = trunk.features if trunk and trunk.learns and not config.bottleneck else config.latent
        widths = tuple(config.widths) or usual_widths
        own = import_own(config.backbone) if ":" in config.backbone else None
        return Architecture(inputs, config.backbone, widths, latent, trunk, config.bottleneck, own)

    def build(self, final_relu: bool = False) -> nn.Sequential:
        """A sequence of stages, the first of which standardises. No activation follows the last layer."""
        if self.backbone == "insert":
            return nn.Sequential(nn.Flatten(), Residual(self.latent, self.widths[0]), FeedForward(self.latent))
        if self.backbone == "inner-insert":
            return nn.Sequential(nn.Flatten(), InnerInsert(self.latent, self.widths[0]))
        stages = self._stages()
        if final_relu and isinstance(stages[-1], GlobalMean):
            stages.insert(-1, nn.ReLU())
        elif final_relu and not isinstance(stages[-1], TrunkModule):
            stages.append(nn.ReLU())
        return nn.Sequential(Standardise(self.inputs), *stages)

    def _stages(self) -> list[nn.Module]:
        if self.own and self.trunk is None:
            return self._own_stages(self.own)
        if self.trunk is None:
            return list(BACKBONES[self.backbone].stages(self))
        trunk = trunk_module(self.trunk)
        if not self.trunk.learns:
            return [trunk, *_linear_layers(self.trunk.features, self)]
        return [trunk, nn.Linear(self.trunk.features, self.latent)] if self.bottleneck else [trunk]

    def _own_stages(self, make: Callable[..., nn.Module | list[nn.Module]]) -> list[nn.Module]:
        """It gets this architecture if it asks for an argument."""
        parameters = inspect.signature(make).parameters.values()
        asks = any(each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
        made = make(self) if asks else make()
        is_a_list = not isinstance(made, nn.Module) or type(made) in (nn.Sequential, nn.ModuleList)
        return list(made) if is_a_list else [made]  # type: ignore[arg-type, list-item]


def trunk_module(trunk: Trunk) -> TrunkModule:
    from distcl.models.pretrained import TimmTrunk

    return TimmTrunk(trunk)


class Standardise(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(inputs.mean).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(inputs.std).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class GlobalMean(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        return maps.mean((2, 3))


class Residual(nn.Module):
    """An MLP beside a shortcut. It starts as the identity."""

    def __init__(self, size: int, hidden: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(size, hidden), nn.Linear(hidden, size)
        nn.init.zeros_(self.down.weight)
        nn.init.zeros_(self.down.bias)

    def forward(self, values: Tensor) -> Tensor:
        return values + self.down(self.up(values).relu())


class FeedForward(nn.Module):
    """The end of a ViT: its last feed-forward part and final norm. Its weights are buffers, so nothing trains them."""

    def __init__(self, size: int) -> None:
        super().__init__()
        shapes = {"norm": (size,), "up": (4 * size, size), "down": (size, 4 * size), "final": (size,)}
        for name, shape in shapes.items():
            self.register_buffer(f"{name}_weight", torch.zeros(shape))
            self.register_buffer(f"{name}_bias", torch.zeros(shape[0]))
        self.register_buffer("gain", torch.ones(size))

    def normalised(self, tokens: Tensor, norm: str = "norm") -> Tensor:
        return F.layer_norm(tokens, tokens.shape[-1:], *self._layer(norm), 1e-6)

    def branch(self, normalised: Tensor) -> Tensor:
        hidden = F.gelu(F.linear(normalised, *self._layer("up")))
        return self.get_buffer("gain") * F.linear(hidden, *self._layer("down"))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.normalised(tokens + self.branch(self.normalised(tokens)), "final")

    def _layer(self, name: str) -> tuple[Tensor, Tensor]:
        return self.get_buffer(f"{name}_weight"), self.get_buffer(f"{name}_bias")


class InnerInsert(FeedForward):
    """The end of a ViT as EvoCL's released code has it: a `Residual` follows the norm, and there is no final norm."""

    def __init__(self, size: int, hidden: int) -> None:
        super().__init__(size)
        self.insert = Residual(size, hidden)

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens + self.branch(self.insert(self.normalised(tokens)))


class Block(nn.Module):
    """ResNet's basic block."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*_conv_bn(inputs, outputs, 3, stride), nn.ReLU(True), *_conv_bn(outputs, outputs, 3))
        same = stride == 1 and inputs == outputs
        self.shortcut, self.stride = nn.Sequential(*([] if same else _conv_bn(inputs, outputs, 1))), stride

    def forward(self, maps: Tensor) -> Tensor:
        # The same as a strided 1 × 1 convolution, whose gradient corrupts memory on AVX2 if it has few channels.
        subsampled = maps[:, :, :: self.stride, :: self.stride]
        return self.body(maps).add_(self.shortcut(subsampled)).relu_()


def _conv_bn(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    if not conv.weight.is_meta:  # where a network is only measured, this would import torch's compiler
        nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return [conv, nn.BatchNorm2d(outputs)]


def _mlp(spec: Architecture) -> list[nn.Module]:
    return _linear_layers(math.prod(spec.inputs.shape), spec)


def _linear_layers(inputs: int, spec: Architecture) -> list[nn.Module]:
    sizes = [inputs, *spec.widths]
    hidden = [nn.Sequential(nn.Flatten(), nn.Linear(a, b), nn.ReLU()) for a, b in pairwise(sizes)]
    return [*hidden, nn.Linear(sizes[-1], spec.latent)]


def _convolutions(spec: Architecture, stage: Callable[[int, int], list[nn.Module]]) -> list[nn.Module]:
    """Stages that each halve the image, then one linear layer."""
    channels, height, width = spec.inputs.shape
    stages = [nn.Sequential(*stage(a, b)) for a, b in pairwise([channels, *spec.widths])]
    height, width = (math.ceil(side / 2 ** len(stages)) for side in (height, width))
    return [*stages, nn.Sequential(nn.Flatten(), nn.Linear(spec.widths[-1] * height * width, spec.latent))]


def _convnet(spec: Architecture) -> list[nn.Module]:
    return _convolutions(spec, lambda a, b: [nn.Conv2d(a, b, 3, 2, 1), nn.GELU()])


def _lenet(spec: Architecture) -> list[nn.Module]:
    return _convolutions(spec, lambda a, b: [nn.Conv2d(a, b, 5, 1, 2), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()])


def _resnet(blocks: int, large_stem_from: float = math.inf) -> Callable[[Architecture], list[nn.Module]]:
    def stages(spec: Architecture) -> list[nn.Module]:
        channels, height, _ = spec.inputs.shape
        width = spec.widths[0]
        if height >= large_stem_from:
            stem = nn.Sequential(*_conv_bn(channels, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
        else:
            stem = nn.Sequential(*_conv_bn(channels, width, 3), nn.ReLU(True))
        layers: list[nn.Module] = [stem]
        for group, outputs in enumerate(spec.widths):
            for block in range(blocks):
                layers.append(Block(width, outputs, 2 if group and not block else 1))
                width = outputs
        return [*layers, nn.Conv2d(width, spec.latent, 1), GlobalMean()]

    return stages


class BuiltIn(NamedTuple):
    stages: Callable[[Architecture], list[nn.Module]]
    widths: tuple[int, ...]


BACKBONES = {
    "mlp": BuiltIn(_mlp, (256,)),
    "convnet": BuiltIn(_convnet, (16, 32)),
    "lenet": BuiltIn(_lenet, (32, 64)),
    "resnet10": BuiltIn(_resnet(2, large_stem_from=64), (32, 64)),
    "resnet18": BuiltIn(_resnet(2, large_stem_from=64), (64, 128, 256, 512)),
    "resnet20": BuiltIn(_resnet(3), (16, 32, 64)),
    "resnet32": BuiltIn(_resnet(5), (16, 32, 64)),
}
