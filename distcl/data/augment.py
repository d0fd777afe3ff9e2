"""Augments a whole batch [N, C, H, W] of values from 0 to 1, on its device, with a draw for each image."""

import math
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


def resized_crop(images: Tensor) -> Tensor:
    """Scales a window of 8% to 100% of the area, with proportions from 3:4 to 4:3, to the whole size.

    As in torchvision, a window that would not fit is drawn again, and after ten draws it is the whole image.
    """
    count, device = len(images), images.device
    areas = torch.empty(count, 10, 1, device=device).uniform_(0.08, 1)
    ratios = torch.empty(count, 10, 1, device=device).uniform_(math.log(3 / 4), math.log(4 / 3)).exp()
    ratios *= images.shape[2] / images.shape[3]
    tries = torch.cat([areas * ratios, areas / ratios], 2).sqrt()  # width and height, as shares of the image's
    tries = F.pad(tries, (0, 0, 0, 1), value=1)
    first_fit = (tries <= 1).all(2).byte().argmax(1)
    sides = tries[torch.arange(count, device=device), first_fit]
    centres = (1 - sides) * (2 * torch.rand_like(sides) - 1)
    grid = F.affine_grid(torch.cat([sides.diag_embed(), centres[..., None]], 2), [*images.shape], align_corners=False)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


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


AUGMENTATIONS = {"crop": crop, "resized_crop": resized_crop, "flip": flip, "cutout": cutout, "policy": autoaugment}
