"""Several task networks as one model, with a parameter only where they can learn.

Activations are [networks, neurons, batch] in an MLP, and [networks, filters, batch, H, W] otherwise; a layer
gives one tensor for its reused neurons and one for its new ones. Smaller networks are padded with neurons whose
weights are all zero, and which ReLU therefore keeps at zero.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from distcl.common.arrays import array_of
from distcl.methods.cleas.network import Linear, TaskNetwork, margins, narrow, widen

Activations = tuple[Tensor, Tensor]


class Layer(nn.Module):
    """Weights come in four blocks, by whether they lead to and from reused (`old`) or `new` neurons."""

    old_old: Tensor
    old_bias: Tensor
    cells: Tensor
    grown_cells: Tensor

    def __init__(self, layers: list[Linear], reused: list[tuple[int, int]], old_kernel: int) -> None:
        """`reused`: for each network, how many of the layer's outputs and inputs are."""
        super().__init__()
        self.shapes, self.reused = [layer.weight.shape for layer in layers], reused
        kernel = max(shape[-1] for shape in self.shapes)
        weights = [widen(layer.weight, kernel) for layer in layers]
        self.register_buffer("old_old", _stack([w[:o, :i] for w, (o, i) in zip(weights, reused)]))
        self.old_new = nn.Parameter(_stack([w[:o, i:] for w, (o, i) in zip(weights, reused)]))
        self.new_old = nn.Parameter(_stack([w[o:, :i] for w, (o, i) in zip(weights, reused)]))
        self.new_new = nn.Parameter(_stack([w[o:, i:] for w, (o, i) in zip(weights, reused)]))
        self.register_buffer("old_bias", _stack([layer.bias[:o] for layer, (o, _) in zip(layers, reused)]))
        self.new_bias = nn.Parameter(_stack([layer.bias[o:] for layer, (o, _) in zip(layers, reused)]))
        self.rim = nn.Parameter(torch.zeros_like(self.old_old)) if kernel > old_kernel else None
        if self.rim is not None:
            self.register_buffer("cells", _stack([widen(np.ones((1, 1, *s[2:]), "f"), kernel) for s in self.shapes]))
            old_cells = torch.tensor(widen(np.ones((old_kernel, old_kernel), "f"), kernel))
            self.register_buffer("grown_cells", self.cells - old_cells)

    def blocks(self) -> list[Tensor]:
        trained = [self.old_new, self.new_old, self.new_new]
        if self.rim is None:
            return [self.old_old, *trained]
        return [self.old_old + self.rim * self.grown_cells, *(block * self.cells for block in trained)]

    def forward(self, inputs: Activations, known: Tensor | None = None) -> Activations:
        """`known`: the reused neurons' outputs, if the caller has them."""
        old_old, old_new, new_old, new_new = self.blocks()
        old = _neurons(self.old_bias, (old_old, old_new), inputs) if known is None else known
        return old, _neurons(self.new_bias, (new_old, new_new), inputs)

    def unpack(self, index: int) -> Linear:
        outputs, inputs, kernel, _ = self.shapes[index]
        o, i = self.reused[index]
        a, b, c, d = (narrow(array_of(block[index]), kernel) for block in self.blocks())
        rows = [[a[:o, :i], b[:o, : inputs - i]], [c[: outputs - o, :i], d[: outputs - o, : inputs - i]]]
        bias = torch.cat([self.old_bias[index, :o], self.new_bias[index, : outputs - o]])
        return Linear(np.concatenate([np.concatenate(row, 1) for row in rows]), array_of(bias))


class Networks(nn.Module):
    def __init__(self, networks: list[TaskNetwork], old_kernels: list[int]) -> None:
        super().__init__()
        self.networks = networks
        counts = [[net.layers[0].weight.shape[1], *(len(c.reused) for c in net.candidate)] for net in networks]
        self.layers = nn.ModuleList(
            Layer([net.layers[depth] for net in networks], [(c[depth + 1], c[depth]) for c in counts], kernel)
            for depth, kernel in enumerate(old_kernels)
        )
        readouts = [(net.head[0].weight, count[-1]) for net, count in zip(networks, counts)]
        self.read_old = nn.Parameter(_stack([weight[:, :reused] for weight, reused in readouts]))
        self.read_new = nn.Parameter(_stack([weight[:, reused:] for weight, reused in readouts]))
        head = list(zip(*(net.head for net in networks)))
        self.weights = nn.ParameterList(_stack([each.weight[..., 0] for each in layer]) for layer in head[1:])
        self.biases = nn.ParameterList(_stack([each.bias[:, None] for each in layer]) for layer in head)

    def forward(self, inputs: Tensor, known: Tensor | None = None) -> Tensor:
        """Logits [networks, classes, batch] for inputs [pixels, batch] or [C, batch, H, W].

        `known`: the outputs of the first layer's reused neurons, if the caller has them.
        """
        values = inputs[None], inputs[None, :0]
        for depth, layer in enumerate(self.layers):
            values = layer(values, None if depth else known)
        logits = self.biases[0]
        for weight, value in zip((self.read_old, self.read_new), values):
            logits = torch.baddbmm(logits, weight.flatten(2), value.movedim(2, -1).flatten(1, -2))
        for weight, bias in zip(self.weights, list(self.biases)[1:]):
            logits = torch.baddbmm(bias, weight, logits.relu())
        return logits

    def unpack(self, index: int) -> TaskNetwork:
        candidate = self.networks[index].candidate
        old, new = self.read_old[index, :, : len(candidate[-1].reused)], self.read_new[index, :, : candidate[-1].added]
        weights = [torch.cat([old, new], 1), *(weight[index, ..., None] for weight in self.weights)]
        head = [Linear(array_of(weight), array_of(bias[index, :, 0])) for weight, bias in zip(weights, self.biases)]
        return TaskNetwork(candidate, [layer.unpack(index) for layer in self.layers if isinstance(layer, Layer)], head)


def _neurons(bias: Tensor, weights: Sequence[Tensor], inputs: Activations) -> Tensor:
    """ReLU(bias + Σ weight·input), pooled if it is an image. An input may be one for all networks."""
    batch = inputs[0].shape[2:]
    total = bias.view(*bias.shape, *[1] * len(batch))
    for weight, values in zip(weights, inputs):
        if weight.numel():
            total = total + (_multiply if len(batch) == 1 else _convolve)(weight, values)
    total = total.expand(*bias.shape, *batch)
    if len(batch) == 3:
        halved = [(side + 1) // 2 for side in batch[1:]]
        pooled = F.max_pool2d(total.flatten(0, 1), 2, ceil_mode=True) if bias.numel() else total[..., ::2, ::2]
        total = pooled.reshape(*bias.shape, batch[0], *halved)
    return total.relu()


def _multiply(weight: Tensor, values: Tensor) -> Tensor:
    if len(values) == 1:
        return (weight.view(-1, weight.shape[2]) @ values[0]).unflatten(0, weight.shape[:2])
    return torch.bmm(weight.flatten(2), values)


def _convolve(weight: Tensor, values: Tensor) -> Tensor:
    images = F.pad(values.flatten(0, 1).transpose(0, 1), margins(weight.shape[-1]) * 2)
    return F.conv2d(images, weight.flatten(0, 1), groups=len(values)).transpose(0, 1).unflatten(0, weight.shape[:2])


def _stack(arrays: Sequence[np.ndarray]) -> Tensor:
    """Pads arrays with zeros to one shape."""
    stacked = np.zeros((len(arrays), *np.max([array.shape for array in arrays], axis=0)), np.float32)
    for target, array in zip(stacked, arrays):
        target[tuple(map(slice, array.shape))] = array
    return torch.tensor(stacked)
