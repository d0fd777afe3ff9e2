"""AC-WGAN-GP's residual networks: one generator for several classes, and a critic that also names the class."""

from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from distcl.data.inputs import Shape
from distcl.models.generators import NOISE, Crop, halvings


class ConditionalNorm(nn.Module):
    """Batch norm with a scale and a shift for each class. It always uses the batch's own statistics."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(classes, channels, 1, 1))
        self.shift = nn.Parameter(torch.zeros(classes, channels, 1, 1))

    def forward(self, maps: Tensor, labels: Tensor) -> Tensor:
        normal = F.batch_norm(maps, None, None, training=True)
        # A product, because the gradient of a look-up is summed in no fixed order on a GPU.
        chosen = (labels[:, None] == torch.arange(len(self.scale), device=labels.device)).float()
        return normal * torch.tensordot(chosen, self.scale, 1) + torch.tensordot(chosen, self.shift, 1)


class UpBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, classes: int) -> None:
        super().__init__()
        self.first_norm, self.first = ConditionalNorm(inputs, classes), nn.Conv2d(inputs, outputs, 3, padding=1)
        self.second_norm, self.second = ConditionalNorm(outputs, classes), nn.Conv2d(outputs, outputs, 3, padding=1)
        self.shortcut, self.double_size = nn.Conv2d(inputs, outputs, 1), nn.Upsample(scale_factor=2)

    def forward(self, maps: Tensor, labels: Tensor) -> Tensor:
        body = self.first(self.double_size(self.first_norm(maps, labels).relu()))
        return self.second(self.second_norm(body, labels).relu()) + self.double_size(self.shortcut(maps))


class DownBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.ReLU(), nn.Conv2d(inputs, inputs, 3, padding=1), nn.ReLU(), nn.Conv2d(inputs, outputs, 3, padding=1)
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1)

    def forward(self, maps: Tensor) -> Tensor:
        return F.avg_pool2d(self.body(maps) + self.shortcut(maps), 2, ceil_mode=True)


class ConditionalGenerator(nn.Module):
    def __init__(self, shape: Shape, width: int, classes: int) -> None:
        super().__init__()
        depth, rows, columns = halvings(shape)
        channels = [width * 2 ** min(level, depth - 1) for level in reversed(range(depth + 1))]
        self.seed = nn.Sequential(nn.Linear(NOISE, channels[0] * rows * columns), nn.Unflatten(1, (-1, rows, columns)))
        self.blocks = nn.ModuleList(UpBlock(a, b, classes) for a, b in pairwise(channels))
        norm = nn.BatchNorm2d(width, track_running_stats=False)
        self.paint = nn.Sequential(norm, nn.ReLU(), nn.Conv2d(width, shape[0], 3, padding=1), Crop(shape), nn.Tanh())

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        maps = self.seed(noise)
        for block in self.blocks:
            maps = block(maps, labels)
        return self.paint(maps)


def conditional_critic(shape: Shape, width: int, classes: int) -> nn.Module:
    """Its outputs are the score, then the classes' logits."""
    depth, rows, columns = halvings(shape)
    channels = [width * 2 ** min(level, depth - 1) for level in range(depth + 1)]
    return nn.Sequential(
        nn.Conv2d(shape[0], width, 3, padding=1),
        *(DownBlock(a, b) for a, b in pairwise(channels)),
        nn.Flatten(),
        nn.Linear(channels[-1] * rows * columns, 1 + classes),
    )
