"""Augments a whole batch [N, C, H, W] of values from 0 to 1, on its device, with a draw for each image."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.data.policy import autoaugment


def augment(images: Tensor, names: Sequence[str]) -> Tensor:
    for name in names:
        images = AUGMENTATIONS[name](images)
    return images


def crop(images: Tensor) -> Tensor:
    """Pads each side by an eighth (4 pixels of 32) and cuts a window of the old size."""
    count, channels, height, width = images.shape
    pad = max(1, min(height, width) // 8)
    top, left = torch.randint(2 * pad + 1, (2, count, 1, 1, 1), device=images.device)
    rows = top + torch.arange(height, device=images.device)[:, None]
    columns = left + torch.arange(width, device=images.device)
    padded = F.pad(images, (pad,) * 4)
    return padded.gather(2, rows.expand(-1, channels, -1, width + 2 * pad)).gather(3, columns.expand_as(images))


def flip(images: Tensor) -> Tensor:
    return torch.where(torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5, images.flip(3), images)


def cutout(images: Tensor) -> Tensor:
    """Blanks half the height and width about a random pixel."""

    def band(size: int) -> Tensor:
        offset = torch.arange(size, device=images.device) - torch.randint(size, (len(images), 1), device=images.device)
        return (offset >= -(size // 4)) & (offset < size // 4)

    return images.masked_fill(band(images.shape[2])[:, None, :, None] & band(images.shape[3])[:, None, None], 0)


def quarter_turns(images: Tensor) -> Tensor:
    """[4 N, C, H, W]: the batch upright, then turned once, twice and three times. Oblong ones are stretched."""
    turned = images.rot90(1, (2, 3))
    if turned.shape != images.shape:
        turned = F.interpolate(turned, images.shape[2:], mode="bilinear")
    return torch.cat([images, turned, images.flip(2, 3), turned.flip(2, 3)])


AUGMENTATIONS = {"crop": crop, "flip": flip, "cutout": cutout, "policy": autoaugment}
