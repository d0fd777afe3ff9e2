"""A finished task's network, as an ordinary one."""

import numpy as np
import torch
from torch import nn

from distcl.arrays import Tree, load_weights
from distcl.data.split import Inputs, Split
from distcl.methods.cleas.config import CleasConfig
from distcl.methods.cleas.network import Linear, Shared, TaskNetwork, margins
from distcl.models.backbones import Standardise
from distcl.models.classifier import infer


def as_module(network: TaskNetwork, inputs: Inputs, convolutional: bool) -> nn.Sequential:
    def loaded(module: nn.Linear | nn.Conv2d, layer: Linear) -> nn.Module:
        load_weights(module, {"weight": layer.weight.reshape(module.weight.shape), "bias": layer.bias})
        return module

    stages: list[nn.Module] = [Standardise(inputs)]
    for layer in network.layers if convolutional else ():
        outputs, channels, kernel, _ = layer.weight.shape
        stages += [nn.ZeroPad2d(margins(kernel) * 2), loaded(nn.Conv2d(channels, outputs, kernel), layer)]
        stages += [nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
    stages.append(nn.Flatten())
    for layer in network.head if convolutional else network.layers + network.head:
        stages += [loaded(nn.Linear(layer.weight[0].size, len(layer.bias)), layer), nn.ReLU()]
    return nn.Sequential(*stages[:-1])


class Trained:
    """Built from what its task and the earlier ones added, so no later task can change it."""

    def __init__(self, device: torch.device, config: CleasConfig, inputs: Inputs, earlier: Tree, own: Tree) -> None:
        shared = Shared(config, inputs.shape)
        for learned in earlier:
            shared.commit(learned)
        self.device, self.module = device, as_module(shared.commit(own), inputs, bool(config.kernels)).to(device)

    def logits(self, split: Split) -> np.ndarray:
        return infer(self.module, split.images, self.device).cpu().numpy()
