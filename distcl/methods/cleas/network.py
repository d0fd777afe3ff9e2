"""The network that all tasks share, and the part of it that one task uses.

Every weight is [outputs, inputs, k, k], with k = 1 in an MLP. Neurons are numbered in the order in which they
were added, and a task's network lists those that it reuses before its own.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from distcl.data.inputs import Shape
from distcl.methods.cleas.config import CleasConfig


class Choice(NamedTuple):
    """What a task takes of one layer."""

    reused: np.ndarray
    added: int
    kernel: int

    @property
    def width(self) -> int:
        return len(self.reused) + self.added


Candidate = list[Choice]


class Linear(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray


@dataclass(frozen=True)
class TaskNetwork:
    candidate: Candidate
    layers: list[Linear]
    head: list[Linear]
    """The private layers, with weights [outputs, inputs, positions]."""


@dataclass(frozen=True)
class AddedLayer:
    """A task's `Choice`, with the values that it trained."""

    reused: np.ndarray
    added: int
    kernel: int
    weights: np.ndarray
    biases: np.ndarray


@dataclass(frozen=True)
class Addition:
    """What a task adds to the shared network."""

    layers: list[AddedLayer]
    head: list[Linear]


class SharedNetwork:
    """The frozen neurons of the tasks committed so far."""

    def __init__(self, config: CleasConfig, shape: Shape) -> None:
        self.config = config
        self.inputs = shape[0] if config.kernels else math.prod(shape)
        halved = 2 ** len(config.kernels)
        self.positions = math.ceil(shape[1] / halved) * math.ceil(shape[2] / halved) if config.kernels else 1
        self.layers = [
            Linear(np.zeros((0, 0 if depth else self.inputs, k, k), np.float32), np.zeros(0, np.float32))
            for depth, k in enumerate(config.kernels or [1] * len(config.widths))
        ]

    @property
    def widths(self) -> list[int]:
        return [len(layer.bias) for layer in self.layers]

    @property
    def kernels(self) -> list[int]:
        return [layer.weight.shape[-1] for layer in self.layers]

    def first_candidate(self) -> Candidate:
        return [Choice(np.arange(0), width, kernel) for width, kernel in zip(self.config.widths, self.kernels)]

    def network(self, candidate: Candidate, classes: int, rng: np.random.Generator) -> TaskNetwork:
        """The candidate before training: reused weights, and fresh ones wherever a new neuron is touched."""

        def fresh(*shape: int) -> np.ndarray:
            bound = math.prod(shape[1:]) ** -0.5
            return rng.uniform(-bound, bound, shape).astype(np.float32)

        layers = []
        for layer, (below, choice) in zip(self.layers, self._pairs(candidate)):
            weight, bias = fresh(choice.width, below.width, choice.kernel, choice.kernel), np.zeros(choice.width, "f")
            old = widen(layer.weight[np.ix_(choice.reused, below.reused)], choice.kernel)
            weight[: old.shape[0], : old.shape[1]], bias[: len(old)] = old, layer.bias[choice.reused]
            layers.append(Linear(weight, bias))
        sizes = enumerate(pairwise([candidate[-1].width, *self.config.head, classes]))
        head = [Linear(fresh(b, a, 1 if depth else self.positions), np.zeros(b, "f")) for depth, (a, b) in sizes]
        return TaskNetwork(candidate, layers, head)

    def addition(self, network: TaskNetwork) -> Addition:
        layers = []
        for depth, (layer, choice) in enumerate(zip(network.layers, network.candidate)):
            weights = layer.weight[self._trainable(network.candidate, depth)]
            layers.append(AddedLayer(*choice, weights, layer.bias[len(choice.reused) :]))
        return Addition(layers, network.head)

    def commit(self, addition: Addition) -> TaskNetwork:
        """Freezes a task's new neurons into the shared layers, and returns that task's network."""
        candidate = [Choice(each.reused, each.added, each.kernel) for each in addition.layers]
        masks = [self._trainable(candidate, depth) for depth in range(len(candidate))]
        layers, columns, inputs = [], np.arange(self.inputs), self.inputs
        for depth, (old, choice, values) in enumerate(zip(self.layers, candidate, addition.layers)):
            weight = widen(old.weight, choice.kernel)
            weight = np.pad(weight, [(0, choice.added), (0, inputs - weight.shape[1]), (0, 0), (0, 0)])
            bias = np.concatenate([old.bias, values.biases])
            rows = np.concatenate([choice.reused, len(old.bias) + np.arange(choice.added)])
            own = weight[np.ix_(rows, columns)]
            own[masks[depth]] = values.weights
            weight[np.ix_(rows, columns)] = own
            self.layers[depth], columns, inputs = Linear(weight, bias), rows, len(bias)
            layers.append(Linear(own, bias[rows]))
        return TaskNetwork(candidate, layers, addition.head)

    def _pairs(self, candidate: Candidate) -> list[tuple[Choice, Choice]]:
        return list(pairwise([Choice(np.arange(self.inputs), 0, 1), *candidate]))

    def _trainable(self, candidate: Candidate, depth: int) -> np.ndarray:
        """All of a layer's weights but the old cells between reused neurons."""
        below, choice = self._pairs(candidate)[depth]
        old = self.kernels[depth]
        mask = np.ones((choice.width, below.width, choice.kernel, choice.kernel), bool)
        mask[: len(choice.reused), : len(below.reused)] = ~widen(np.ones((old, old), bool), choice.kernel)
        return mask


def margins(kernel: int) -> tuple[int, int]:
    """How far a kernel reaches before and after its pixel."""
    return (kernel - 1) // 2, kernel // 2


def widen(cells: np.ndarray, kernel: int) -> np.ndarray:
    """Pads square kernels with zeros, so that each cell stays on its input pixel."""
    extra = tuple(new - old for new, old in zip(margins(kernel), margins(cells.shape[-1])))
    return np.pad(cells, [(0, 0)] * (cells.ndim - 2) + [extra] * 2)


def narrow(cells: np.ndarray, kernel: int) -> np.ndarray:
    start = margins(cells.shape[-1])[0] - margins(kernel)[0]
    return cells[..., start : start + kernel, start : start + kernel]
