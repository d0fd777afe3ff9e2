"""Estimates of the memory that a method's settings ask for, made without allocating it.

Each counts only what is sure to be held at one time, so that nothing is refused that would fit. The arithmetic
is on Python's integers, which no setting can overflow.
"""

import importlib
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from distcl.common.randomness import seeded
from distcl.data.inputs import Shape
from distcl.models.backbones import Architecture
from distcl.settings import NetworkConfig, TrainConfig
from distcl.training.supervised import has_bfloat16

FLOAT, DOUBLE = 4, 8
OVERFLOW = 2**63
"""Stands for a number of weights that torch cannot even count."""


@dataclass(frozen=True)
class Scale:
    """How much a run has to learn."""

    classes: int
    """At the run's end."""
    images: int
    """In the largest task."""
    new_classes: int
    """The most that one task brings."""
    class_images: int
    """About how many images a class has."""

    @property
    def old_classes(self) -> int:
        """Those known before the last task, at least."""
        return self.classes - self.new_classes


class Need(NamedTuple):
    """One peak in the use of memory. A method's needs come at different times, so they are not added up."""

    what: str
    keys: str
    """The config keys that lower it."""
    stored: int = 0
    """Bytes that the driver holds, as state or as progress."""
    working: int = 0
    """Bytes that a worker holds beside them."""

    def size(self, on_this_machine: bool) -> int:
        """What is stored exists twice while it is joined, replaced or written to a checkpoint."""
        return self.stored + max(self.stored, self.working if on_this_machine else 0)


class Footprint:
    """The size of the network that `build` returns. One that cannot be measured counts as empty."""

    def __init__(self, build: Callable[[], nn.Module], shape: Shape) -> None:
        self.shape, self.weights = shape, 0
        self._network: nn.Module = nn.Identity()
        self._output: list[int] | None = None
        try:
            with seeded(), warnings.catch_warnings(action="ignore"), torch.device("meta"):
                self._network = build()
            self.weights = sum(weight.numel() for weight in self._network.parameters() if weight.requires_grad)
        except Exception as error:  # a user's backbone may need real tensors; its true faults show when it trains
            self.weights = OVERFLOW if "overflow" in str(error).lower() else 0

    @staticmethod
    def of(architecture: Architecture) -> "Footprint":
        if architecture.trunk:  # first, or its own tensors would be made on the meta device
            importlib.import_module("timm")
        return Footprint(architecture.build, architecture.inputs.shape)

    @property
    def activations(self) -> list[int]:
        """The values for one image that come out of each layer that has weights."""
        return [outputs for outputs, _ in self._layers]

    @property
    def multiply_adds(self) -> int:
        """For one image."""
        return sum(outputs * fan_in for outputs, fan_in in self._layers)

    @property
    def output(self) -> list[int] | None:
        """Its shape for one image, if that can be measured."""
        return self._output if self._layers else None

    @cached_property
    def _layers(self) -> list[tuple[int, int]]:
        """Each one's outputs for an image, and the weights that go into one output.

        A batch of no images passes through weights that are never touched, and so take no memory. On the meta
        device, the pass would spend over a second on importing torch's compiler.
        """
        network, sizes = self._network, []

        def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            sizes.append((math.prod(output.shape[1:]), math.prod(next(layer.parameters(recurse=False)).shape[1:])))

        with suppress(Exception), ExitStack() as hooks, seeded(), warnings.catch_warnings(action="ignore"):
            for layer in network.modules():
                if list(layer.parameters(recurse=False)):
                    hooks.enter_context(layer.register_forward_hook(note))
            tensors = [*network.named_parameters(), *network.named_buffers()]
            blank = {name: torch.empty(tensor.shape, dtype=tensor.dtype) for name, tensor in tensors}
            self._output = list(torch.func.functional_call(network, blank, torch.empty(0, *self.shape)).shape[1:])
        return sizes


def training_needs(
    config: NetworkConfig, architecture: Architecture, outputs: int, images: int, key: str = "train", views: int = 1
) -> Iterator[Need]:
    """For training the backbone under a head of `outputs` as `config.KEY` says, on `views` of each image."""
    train: TrainConfig = getattr(config, key)
    network, steps = Footprint.of(architecture), -(-images // train.batch_size)
    weights = FLOAT * (network.weights + architecture.latent * outputs)
    moments = weights * (2 if train.optimizer == "adam" else 1)
    progress = weights + moments if steps * train.epochs > 1 else weights
    with_gradients = 2 * weights + moments
    yield Need("training the network", "method.latent, method.widths or data.image_size", progress, with_gradients)

    half = train.mixed_precision and has_bfloat16(torch.device("cpu"))
    image = FLOAT * (math.prod(architecture.inputs.shape) + 2 * outputs) + (2 if half else FLOAT) * sum(
        network.activations
    )
    keys = f"method.{key}.batch_size, data.image_size, method.widths or method.latent"
    yield Need("a training step", keys, working=weights + views * (images // max(1, steps)) * image)


def head_fit_bytes(rows: int, size: int) -> int:
    """What `fit_head` holds for features [rows, size]: three forms of them, or their covariance and its axes."""
    return max(3 * FLOAT * rows * size, 3 * DOUBLE * size**2)
