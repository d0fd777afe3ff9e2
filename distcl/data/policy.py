"""AutoAugment's CIFAR-10 policy on whole batches.

Choices are drawn on the CPU, so the device is never asked which images an operation applies to.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F


def autoaugment(images: Tensor) -> Tensor:
    """Each image takes one of 25 pairs of operations, each with its own probability and strength."""
    operation, probability, level = _policy()[torch.randint(25, (len(images),))].permute(2, 1, 0)
    operation = operation.where(torch.rand_like(probability) < probability, -1)
    level = level * (torch.randint(2, level.shape) * 2 - 1)
    images = images.clone()
    for stage in range(2):
        for index, apply in enumerate(OPERATIONS.values()):
            rows = (operation[stage] == index).nonzero()[:, 0]
            if len(rows):
                strength = level[stage, rows].to(images.device, non_blocking=True).view(-1, 1, 1, 1)
                rows = rows.to(images.device, non_blocking=True)
                images[rows] = apply(images[rows], strength)
    return images


@cache
def _policy() -> Tensor:
    """[25 pairs, 2 stages, (operation, probability, strength from 0 to 1)]"""
    from torchvision.transforms import AutoAugment, AutoAugmentPolicy

    names = list(OPERATIONS)
    pairs = AutoAugment(AutoAugmentPolicy.CIFAR10).policies
    return torch.tensor([[(names.index(name), p, (level or 0) / 9) for name, p, level in pair] for pair in pairs])


def _warp(images: Tensor, *matrix: Tensor | float) -> Tensor:
    """`matrix`: the six entries that map output coordinates (-1 to 1) to input coordinates."""
    zero = images.new_zeros(len(images), 1, 1, 1)
    theta = torch.cat([zero + entry for entry in matrix], dim=1).view(-1, 2, 3)
    grid = F.affine_grid(theta, list(images.shape), align_corners=False)
    return F.grid_sample(images, grid, mode="nearest", align_corners=False)


def _rotate(images: Tensor, level: Tensor) -> Tensor:
    cos, sin = (level * math.radians(30)).cos(), (level * math.radians(30)).sin()
    return _warp(images, cos, -sin, 0, sin, cos, 0)


def _blend(images: Tensor, other: Tensor | float, level: Tensor) -> Tensor:
    return (images + 0.9 * level * (images - other)).clamp(0, 1)


def _grey(images: Tensor) -> Tensor:
    return images if images.shape[1] == 1 else 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


def _sharpen(images: Tensor, level: Tensor) -> Tensor:
    smooth = images.clone()
    smooth[..., 1:-1, 1:-1] = (9 * F.avg_pool2d(images, 3, 1) + 4 * images[..., 1:-1, 1:-1]) / 13
    return _blend(images, smooth, level)


def _posterize(images: Tensor, level: Tensor) -> Tensor:
    step = 2 ** (4 * level.abs()).round()
    return ((images * 255).round() / step).floor() * step / 255


def _autocontrast(images: Tensor, level: Tensor) -> Tensor:
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return torch.where(high > low, (images - low) / (high - low), images)


def _equalize(images: Tensor, level: Tensor) -> Tensor:
    values = (images * 255).round().long().flatten(2)
    counts = values.new_zeros(*values.shape[:2], 256).scatter_add_(2, values, torch.ones_like(values))
    step = (values.shape[2] - counts.gather(2, values.amax(2, keepdim=True))) // 255
    table = ((counts.cumsum(2) - counts + step // 2) // step.clamp(min=1)).clamp(max=255)
    return torch.where(step > 0, table.gather(2, values), values).view(images.shape) / 255


OPERATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {  # the level runs from -1 to 1
    "ShearY": lambda images, level: _warp(images, 1, 0, 0, 0.3 * level, 1, 0.3 * level),
    "TranslateX": lambda images, level: _warp(images, 1, 0, -2 * 150 / 331 * level, 0, 1, 0),
    "TranslateY": lambda images, level: _warp(images, 1, 0, 0, 0, 1, -2 * 150 / 331 * level),
    "Rotate": _rotate,
    "Brightness": lambda images, level: _blend(images, 0, level),
    "Color": lambda images, level: _blend(images, _grey(images), level),
    "Contrast": lambda images, level: _blend(images, _grey(images).mean((1, 2, 3), keepdim=True), level),
    "Sharpness": _sharpen,
    "Posterize": _posterize,
    "Solarize": lambda images, level: torch.where(images >= 1 - level.abs(), 1 - images, images),
    "AutoContrast": _autocontrast,
    "Equalize": _equalize,
    "Invert": lambda images, level: 1 - images,
}
