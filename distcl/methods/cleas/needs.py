"""The memory that CLEAS takes: the first task's network, a group of candidates, and the controller."""

import math
from collections.abc import Iterator
from itertools import pairwise

from distcl.data.inputs import Shape
from distcl.methods.cleas.config import CleasConfig
from distcl.methods.shared.footprint import FLOAT, Need, Scale

LSTM_GATES = 4


def cleas_needs(config: CleasConfig, shape: Shape, scale: Scale) -> Iterator[Need]:
    batch = min(config.batch_size, scale.images)
    weights, activations = _size(config, shape, config.widths, scale.new_classes)
    keys = "method.widths, method.kernels, method.head or data.image_size"
    yield Need("training the network", keys, 3 * weights, 5 * weights)  # its start, gradients and Adam's moments
    yield Need("a training step", f"method.batch_size, {keys}", working=2 * weights + batch * activations)

    # At first the controller takes every other neuron. Only weights that touch a new one are trained.
    rollouts = min(config.rollouts, config.candidates)
    weights, activations = _size(config, shape, [(w + config.new) // 2 for w in config.widths], scale.new_classes)
    trained, _ = _size(config, shape, [config.new // 2] * len(config.widths), scale.new_classes)
    group = min(config.group_size, rollouts) * (2 * weights + 3 * trained + batch * activations)
    yield Need("a group of candidates", "method.group, method.new, method.widths or method.batch_size", working=group)

    neurons, hidden = sum(width + config.new for width in config.widths), config.controller.hidden
    controller = config.rollouts * neurons + LSTM_GATES * hidden**2
    if config.controller.kind != "random":
        controller += LSTM_GATES * hidden * rollouts * neurons
    keys = "method.controller.hidden, method.rollouts, method.new or method.widths"
    yield Need("the controller", keys, FLOAT * controller)


def step_work(config: CleasConfig, shape: Shape) -> int:
    """Of the first task's network, less its head."""
    return config.batch_size * sum(weights * places for weights, _, places in _layers(config, shape, config.widths))


def _layers(config: CleasConfig, shape: Shape, widths: list[int]) -> Iterator[tuple[int, int, int]]:
    """Each one's weights, its width, and the places of the image at which it is applied."""
    inputs, rows, columns = shape if config.kernels else (math.prod(shape), 1, 1)
    for width, kernel in zip(widths, config.kernels or [1] * len(widths)):
        yield inputs * width * kernel**2, width, rows * columns
        inputs, rows, columns = width, (rows + 1) // 2, (columns + 1) // 2


def _size(config: CleasConfig, shape: Shape, widths: list[int], classes: int) -> tuple[int, int]:
    """The bytes of a network's weights, and of one image's activations."""
    layers = list(_layers(config, shape, widths))
    pooled = math.prod(math.ceil(side / 2 ** len(widths)) for side in shape[1:]) if config.kernels else 1
    head = sum(a * b for a, b in pairwise([widths[-1] * pooled, *config.head, classes]))
    activations = math.prod(shape) + sum(2 * width * places for _, width, places in layers) + sum(config.head)
    return FLOAT * (head + sum(weights for weights, _, _ in layers)), FLOAT * activations
