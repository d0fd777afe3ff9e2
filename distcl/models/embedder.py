"""A frozen trunk, whose features stand for the images."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import nn

from distcl.common.torch_settings import bfloat16_if, has_bfloat16
from distcl.data.split import Split
from distcl.models.backbones import Standardise, trunk_module
from distcl.models.classifier import infer, place
from distcl.models.products import FastAttention, FastLinearLayers
from distcl.models.trunk import Trunk


def embedding_network(trunk: Trunk) -> nn.Module:
    """From images [N, 3, H, W], 0 to 1, to features [N, D, 1, 1]."""
    return nn.Sequential(Standardise(trunk.inputs((3, 1, 1))), trunk_module(trunk), nn.Unflatten(1, (-1, 1, 1))).eval()


class Embedder:
    """That network on a worker."""

    def __init__(self, device: torch.device, trunk: Trunk) -> None:
        self.device, self.network = device, place(embedding_network(trunk), device)
        self.half = trunk.bfloat16 and has_bfloat16(device)
        for layer in self.network.modules() if self.half else ():
            if isinstance(layer, nn.Linear):
                layer.bfloat16()  # once, where autocast would do it in every call

    def embed(self, images: Split) -> np.ndarray:
        with bfloat16_if(self.half, self.device), self._fastest_kernels():
            return infer(self.network, images.images, self.device).float().cpu().numpy()

    def _fastest_kernels(self) -> AbstractContextManager[object]:
        if not self.half:
            return FastLinearLayers()
        if self.device.type == "cpu" and not torch.cpu.get_capabilities().get("amx_bf16"):
            return FastAttention()
        return nullcontext()
