"""An extractor with a linear head that grows as classes arrive, and inference in batches."""

from collections.abc import Callable
from itertools import pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from distcl.common.arrays import Weights, tensors_of
from distcl.models.backbones import Architecture

BATCH_VALUES = 2**18
"""Pixel values in a batch at inference on a CPU: its activations then stay in the cache."""

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class Head(nn.Linear):
    """Stays in float32 on a CPU, where bfloat16 would compile and keep 2 MB of kernels for each size that it has."""

    def forward(self, features: Tensor) -> Tensor:
        if not torch.is_autocast_enabled("cpu"):
            return super().forward(features)
        with torch.autocast("cpu", enabled=False):
            return super().forward(features.float())


class Classifier(nn.Module):
    def __init__(self, architecture: Architecture, classes: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.extractor = architecture.build(final_relu=True)
        self.dropout = nn.Dropout(dropout)
        self.head = Head(architecture.latent, classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.dropout(self.extractor(images)))

    def inherit(self, weights: Weights | None) -> "Classifier":
        """Takes an earlier classifier's weights; the rows of new classes keep their fresh values."""
        if weights is not None:
            state = tensors_of(weights, self.head.weight.device)
            for name, fresh in self.head.state_dict(prefix="head.").items():
                state[name] = torch.cat([state[name], fresh[len(state[name]) :]])
            self.load_state_dict(state)
        return self


class Readout(nn.Module):
    """A fixed function from features [N, D] to scores [N, classes]. It is built on its device."""

    rows_at_once = 4096


def trained_classifier(device: torch.device, architecture: Architecture, weights: Weights) -> Classifier:
    classifier = Classifier(architecture, len(weights["head.bias"])).inherit(weights)
    return place(classifier, device).eval().requires_grad_(False)


def trained_extractor(device: torch.device, architecture: Architecture, weights: Weights) -> nn.Module:
    return trained_classifier(device, architecture, weights).extractor


def place(module: ModuleT, device: torch.device) -> ModuleT:
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def fold_batch_norm(network: nn.Module, half: bool = False) -> nn.Module:
    """For inference alone: merges each batch norm into the convolution before it, in place.

    With `half`, for a network that runs under autocast, the merged weights are cast once and for all.
    """
    for stages in [module for module in network.eval().modules() if type(module) is nn.Sequential]:
        for position, (first, second) in enumerate(pairwise(list(stages))):
            if type(first) is not nn.Conv2d or list(first.children()):  # a child is an adapter
                continue
            if type(second) is nn.BatchNorm2d and second.track_running_stats:
                merged = fuse_conv_bn_eval(first, second)
                stages[position], stages[position + 1] = merged.bfloat16() if half else merged, nn.Identity()
    return network


def pixels(images: Tensor) -> Tensor:
    """uint8 to values from 0 to 1, channels last. Pretrained features stay as they are."""
    return images.contiguous(memory_format=torch.channels_last) / 255 if images.dtype == torch.uint8 else images


@torch.no_grad()
def infer(network: Callable[[Tensor], Tensor], images: np.ndarray, device: torch.device) -> Tensor:
    """The network's outputs for uint8 images [N, C, H, W], N ≥ 1."""
    size = max(8, BATCH_VALUES * (16 if device.type == "cuda" else 1) // images[0].size)
    batches = (torch.tensor(images[start : start + size], device=device) for start in range(0, len(images), size))
    return torch.cat([network(pixels(batch)) for batch in batches])
