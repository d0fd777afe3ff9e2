"""A finished task's network, as an ordinary one."""

import torch
from torch import nn

from distcl.common.arrays import load_weights
from distcl.data.inputs import Inputs
from distcl.methods.cleas.config import CleasConfig
from distcl.methods.cleas.network import Addition, Linear, SharedNetwork, TaskNetwork, margins
from distcl.models.backbones import Standardise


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


def trained_network(device: torch.device, config: CleasConfig, inputs: Inputs, *additions: Addition) -> nn.Module:
    """The last addition's. It is built from that and the earlier ones, so no later task can change it."""
    shared = SharedNetwork(config, inputs.shape)
    for addition in additions:
        network = shared.commit(addition)
    return as_module(network, inputs, bool(config.kernels)).to(device)
