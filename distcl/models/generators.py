"""WGAN generators and critics for several classes at once, which share nothing but their kernels' calls.

Images run from −1 to 1, as [N, classes × C, H, W].
"""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from distcl.data.inputs import Shape

NOISE = 128


def halvings(shape: Shape) -> tuple[int, int, int]:
    """How often an image is halved to reach about 4×4, and the height and width that are left."""
    depth = max(1, math.ceil(math.log2(max(shape[1:]) / 4)))
    return depth, math.ceil(shape[1] / 2**depth), math.ceil(shape[2] / 2**depth)


class GroupedLinear(nn.Module):
    """[N, groups × inputs] to [N, groups × outputs]."""

    def __init__(self, groups: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = math.sqrt(6 / (inputs + outputs))
        self.weight = nn.Parameter(torch.empty(groups, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(groups, 1, outputs))

    def forward(self, values: Tensor) -> Tensor:
        grouped = values.flatten(1).unflatten(1, self.weight.shape[:2]).transpose(0, 1)
        return torch.baddbmm(self.bias, grouped, self.weight).transpose(0, 1).flatten(1)


class Crop(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, images: Tensor) -> Tensor:
        return images[..., : self.shape[1], : self.shape[2]]


def mlp_generator(shape: Shape, width: int, groups: int) -> nn.Module:
    layers: list[nn.Module] = []
    for a, b in pairwise([NOISE, width, 2 * width]):
        layers += [GroupedLinear(groups, a, b), nn.ReLU()]
    return nn.Sequential(
        *layers, GroupedLinear(groups, 2 * width, math.prod(shape)), nn.Tanh(), nn.Unflatten(1, (-1, *shape[1:]))
    )


def mlp_critic(shape: Shape, width: int, groups: int) -> nn.Module:
    layers: list[nn.Module] = []
    for a, b in pairwise([math.prod(shape), width, width]):
        layers += [GroupedLinear(groups, a, b), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, GroupedLinear(groups, width, 1))


def conv_generator(shape: Shape, width: int, groups: int) -> nn.Module:
    depth, rows, columns = halvings(shape)
    channels = [width * 2**level for level in reversed(range(depth))]
    size = channels[0] * rows * columns
    layers = [GroupedLinear(groups, NOISE, size), nn.BatchNorm1d(groups * size, 1e-3, 0.01), nn.ReLU()]
    layers.append(nn.Unflatten(1, (-1, rows, columns)))
    for a, b in pairwise(channels):
        layers += [_doubling(a, b, groups), nn.BatchNorm2d(groups * b, 1e-3, 0.01), nn.ReLU()]
    return nn.Sequential(*layers, _doubling(width, shape[0], groups), Crop(shape), nn.Tanh())


def conv_critic(shape: Shape, width: int, groups: int) -> nn.Module:
    depth, rows, columns = halvings(shape)
    channels = [shape[0], *(width * 2**level for level in range(depth))]
    layers: list[nn.Module] = []
    for a, b in pairwise(channels):
        layers += [_start(nn.Conv2d(groups * a, groups * b, 5, 2, 2, groups=groups), a + b / 4), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, GroupedLinear(groups, channels[-1] * rows * columns, 1))


def _doubling(inputs: int, outputs: int, groups: int) -> nn.Module:
    return _start(nn.ConvTranspose2d(groups * inputs, groups * outputs, 5, 2, 2, 1, groups), inputs / 4 + outputs)


def _start(conv: nn.Conv2d | nn.ConvTranspose2d, channels: float) -> nn.Module:
    bound = math.sqrt(3 * 4 / (25 * channels))
    nn.init.uniform_(conv.weight, -bound, bound)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return conv


def gradient_penalty(scores: Tensor, images: Tensor) -> Tensor:
    """Σ over classes of mean (‖∇D(x)‖ − 1)², for `scores` [N, classes] computed from `images`."""
    (slopes,) = torch.autograd.grad(scores.sum(), images, create_graph=True)
    lengths = slopes.reshape(*scores.shape, -1).norm(dim=2)
    return F.mse_loss(lengths, torch.ones_like(lengths)) * scores.shape[1]
