"""How each task of the `permuted` and `rotated` scenarios shows an image. The first shows it as it is."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.common.randomness import numpy_rng

DISTORTED = ("permuted", "rotated")


class Distortion(torch.nn.Module):
    """For images [N, C, H, W] of whole numbers from 0 to 255, as floats."""

    def __init__(self, kind: str, seed: int, task: int, height: int, width: int) -> None:
        super().__init__()
        rng = numpy_rng(seed, kind, task)
        self.order = self.grid = None
        if task and kind == "permuted":
            self.order = torch.tensor(rng.permutation(height * width))
        elif task and kind == "rotated":
            angle = rng.uniform(0, math.pi)
            cos, sin = math.cos(angle), math.sin(angle)
            turn = torch.tensor([[[cos, -sin * height / width, 0], [sin * width / height, cos, 0]]])
            self.grid = F.affine_grid(turn, [1, 1, height, width], align_corners=False)

    def forward(self, images: Tensor) -> Tensor:
        if self.order is not None:
            return images.flatten(2)[..., self.order].view(images.shape)
        if self.grid is not None:
            return F.grid_sample(images, self.grid.expand(images.shape[0], -1, -1, -1), align_corners=False).round()
        return images

    def of_bytes(self, images: np.ndarray) -> np.ndarray:
        """The same for uint8."""
        if (self.order is None and self.grid is None) or not len(images):
            return images
        return torch.cat([self(chunk.float()).byte() for chunk in torch.tensor(images).split(1024)]).numpy()
