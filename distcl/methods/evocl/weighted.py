"""The worker's half of `selection: weighted`: one parent, whose children all shape the next.

A child is the parent with one layer's outputs moved by a little noise. It reports how that changes the loss of each
image. The noises, weighted by those changes, estimate the slope of each image's loss along that layer's outputs, and
the layer's own inputs turn this into a step of its weights. Nothing passes backwards through any layer.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

from distcl.arrays import Tree, Weights, load_weights, to_numpy, to_torch, weights_of
from distcl.data.split import Split
from distcl.errors import InputError
from distcl.methods.evocl.config import EvoCLConfig
from distcl.methods.evocl.individual import Individual
from distcl.methods.evocl.objective import Batch, Objective
from distcl.models.backbones import Architecture
from distcl.models.products import full_precision_convolutions, linear
from distcl.randomness import Key, numpy_rng
from distcl.training.supervised import warm_cosine

Layer = nn.Linear | nn.Conv2d

SHARE_POWER = 2 / 3
"""A layer's share of the children grows with its outputs to this power."""


class Family(NamedTuple):
    """The children that mutate one layer, and are scored on one batch."""

    batch: int
    layer: int
    children: range
    """Their numbers in the generation."""


@dataclass(frozen=True)
class Trace:
    """The parent's pass over a batch, which its children start from."""

    batch: Batch
    stage_inputs: list[Tensor]
    layer_inputs: dict[Layer, Tensor]
    layer_outputs: dict[Layer, Tensor]
    features: Tensor
    """[1, B, latent]"""
    losses: Tensor
    """[1, rows, 3]"""


def share_out(children: int, outputs: list[int]) -> list[int]:
    """How many children mutate each layer: at least one, and no more than its noises can be orthogonal."""
    counts, most = [1] * len(outputs), [_padded(size) for size in outputs]
    for _ in range(min(children, sum(most)) - len(outputs)):
        unfilled = (layer for layer in range(len(outputs)) if counts[layer] < most[layer])
        counts[max(unfilled, key=lambda layer: outputs[layer] ** SHARE_POWER / (counts[layer] + 0.5))] += 1
    return counts


def orthogonal_signs(rng: np.random.Generator, count: int, size: int) -> np.ndarray:
    """[count, size] of ±1: distinct rows of a Hadamard matrix, with each column's sign drawn at random.

    Each row is as random as independent signs are, but no two rows tell the same, and all rows tell everything.
    """
    rows = rng.permutation(_padded(size))[:count].astype(np.uint32)
    odd = np.bitwise_count(rows[:, None] & np.arange(size, dtype=np.uint32)) ^ rng.integers(
        2, size=size, dtype=np.uint8
    )
    return 1 - 2 * (odd & 1).astype(np.float32)


class WeightedPopulation:
    def __init__(
        self,
        device: torch.device,
        key: Key,
        config: EvoCLConfig,
        architecture: Architecture,
        data: Split,
        past: Tree,
        generations: int,
    ) -> None:
        self.device, self.key, self.config, self.architecture = device, key, config, architecture
        self.objective, self.generations = Objective(device, config, architecture, data, past), generations
        self._traces: dict[tuple[int, int], Trace] = {}
        self._noises: dict[tuple[int, Family], Tensor] = {}

    def around(self, weights: Weights) -> Tree:
        """A snapshot of a parent that has not moved yet."""
        return {"weights": weights, "moments": {}}

    def snapshot(self, generation: int) -> Tree:
        moments = {str(position): each for position, each in self.optimizer.state_dict()["state"].items()}
        return {"weights": weights_of(self.parent), "moments": to_numpy(moments)}

    def restore(self, snapshot: Tree) -> None:
        if not hasattr(self, "parent"):
            self.parent = Individual.of(self.architecture, snapshot["weights"], self.device)
            self.stages = list(_unnested(self.objective.evolving_stages(self.parent)))
        load_weights(self.parent, snapshot["weights"])
        self._traces, self._noises = {}, {}
        weights = [weight for layer in self.layers for weight in layer.parameters()]
        self.optimizer = torch.optim.Adam(weights, betas=(0.9, 0.99), fused=True)
        moments = {int(position): to_torch(each, torch.device("cpu")) for position, each in snapshot["moments"].items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": moments})

    def best(self) -> Weights:
        return weights_of(self.parent)

    def checksum(self, _: int) -> np.ndarray:
        return to_numpy(torch.stack([layer.weight.abs().sum() for layer in self.layers]))

    @cached_property
    def layers(self) -> list[Layer]:
        """Those that evolve: every linear layer and convolution that runs once on each of a batch's images."""
        found: list[Layer] = []
        with ExitStack() as hooks:
            for layer in self.parent.modules():
                if type(layer) in (nn.Linear, nn.Conv2d):
                    hooks.enter_context(layer.register_forward_hook(lambda layer, *_: found.append(layer)))
            batch = self.objective.batch(numpy_rng(*self.key))
            self.objective.row_losses(self.parent, self.objective.features(self.parent, batch), batch)
        return [layer for layer in found if found.count(layer) == 1]

    @cached_property
    def output_sizes(self) -> list[int]:
        """How many values each layer gives for one row."""
        outputs = self._trace(0, 0).layer_outputs
        return [math.prod(self._noise_shape(layer, outputs[layer])) for layer in self.layers]

    @cached_property
    def families(self) -> list[Family]:
        """Once one batch has all the children that it can use, more children bring more batches."""
        sizes, offspring = self.output_sizes, self.config.offspring
        if offspring < len(sizes):
            raise InputError(f"method.offspring: this network has {len(sizes)} layers, and each needs a child")
        batches, families, first = math.ceil(offspring / sum(map(_padded, sizes))), [], 0
        for batch in range(batches):
            children = (offspring + batch) // batches
            for layer, count in enumerate(share_out(children, sizes)):
                families.append(Family(batch, layer, range(first, first + count)))
                first += count
        return families

    @torch.no_grad()
    @full_precision_convolutions()
    def score(self, chunks: list[range], generation: int) -> tuple[list[np.ndarray], np.ndarray]:
        """For each chunk of children, [children, rows]: each row's loss, less the parent's. Then the parent's parts."""
        changes = []
        for chunk in chunks:
            parts = []
            for family in self.families:
                start, stop = (
                    np.clip(end, family.children.start, family.children.stop) for end in (chunk.start, chunk.stop)
                )
                if start < stop:
                    noise = self._noise(generation, family)[
                        start - family.children.start : stop - family.children.start
                    ]
                    trace = self._trace(generation, family.batch)
                    losses = self._mutated_losses(self.layers[family.layer], noise, trace)
                    parts.append((losses - trace.losses).sum(2))
            changes.append(torch.cat(parts).cpu().numpy())
        return changes, self._trace(generation, 0).losses[0].sum(0).cpu().numpy()

    @torch.no_grad()
    @full_precision_convolutions()
    def select(self, generation: int, changes: np.ndarray) -> None:
        """Makes the next parent, from what `score` gave for all children."""
        all_changes = torch.tensor(changes, device=self.device)
        for position, layer in enumerate(self.layers):
            inputs, slopes = [], []
            for family in self.families[position :: len(self.layers)]:
                trace, noise = self._trace(generation, family.batch), self._noise(generation, family)
                own, outputs = all_changes[family.children.start : family.children.stop], trace.layer_outputs[layer]
                rows = outputs.shape[self._is_in_tail(layer)]  # the extractor sees no rows from the buffer
                flat = noise.flatten(1)
                slope = linear(own[:, :rows].T, flat.T) / (len(noise) * flat[0, 0].square())
                inputs.append(trace.layer_inputs[layer])
                slopes.append(slope.view(outputs.shape))
            _set_slopes(layer, torch.cat(inputs), torch.cat(slopes) / len(slopes))
        self.optimizer.param_groups[0]["lr"] = self.config.step * warm_cosine(generation, self.generations)
        self.optimizer.step()
        self._traces, self._noises = {}, {}

    def _trace(self, generation: int, number: int) -> Trace:
        if (generation, number) in self._traces:
            return self._traces[generation, number]
        batch = self.objective.batch(numpy_rng(*self.key, "batch", generation, number))
        stage_inputs, layer_inputs, layer_outputs = [], {}, {}

        def note(layer: Layer, inputs: tuple[Tensor], outputs: Tensor) -> None:
            layer_inputs[layer], layer_outputs[layer] = inputs[0], outputs.clone()  # a ReLU may work in place

        with ExitStack() as hooks:
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_hook(note))
            values = self.objective.start_of(batch)
            for stage in self.stages:
                stage_inputs.append(values)
                values = _run(stage, values)
                if stage in self.layers and stage not in layer_outputs:
                    note(stage, (stage_inputs[-1],), values)
            features = F.normalize(values[None], dim=-1)
            losses = self.objective.row_losses(self.parent, features, batch)
        trace = Trace(batch, stage_inputs, layer_inputs, layer_outputs, features, losses)
        return self._traces.setdefault((generation, number), trace)

    def _noise(self, generation: int, family: Family) -> Tensor:
        """[children, *one image's outputs]. It is the same on every device."""
        if (generation, family) not in self._noises:
            layer = self.layers[family.layer]
            outputs = self._trace(generation, family.batch).layer_outputs[layer]
            shape, rng = self._noise_shape(layer, outputs), numpy_rng(*self.key, generation, family.children.start)
            signs = torch.from_numpy(orthogonal_signs(rng, len(family.children), math.prod(shape))).to(self.device)
            size = self.config.noise * outputs.square().mean().sqrt().clamp(min=1e-2)
            self._noises[generation, family] = (size * signs).view(-1, *shape)
        return self._noises[generation, family]

    def _mutated_losses(self, layer: Layer, noise: Tensor, trace: Trace) -> Tensor:
        """[children, rows, 3]. Only what comes after the layer's stage is computed again."""
        if self._is_in_tail(layer):
            with layer.register_forward_hook(lambda *call: call[2] + noise[:, None]):
                return self.objective.row_losses(self.parent, trace.features, trace.batch)
        position = next(position for position, stage in enumerate(self.stages) if layer in set(stage.modules()))
        mutated = (trace.layer_outputs[layer] + noise[:, None]).flatten(0, 1)
        if self.stages[position] is layer:
            values = mutated
        else:
            inputs = trace.stage_inputs[position]
            with layer.register_forward_hook(lambda *_: mutated):
                values = self.stages[position](torch.cat([inputs] * len(noise)))
        for stage in self.stages[position + 1 :]:
            values = values.relu_() if type(stage) is nn.ReLU else _run(stage, values)
        features = F.normalize(values.unflatten(0, (len(noise), -1)), dim=-1)
        return self.objective.row_losses(self.parent, features, trace.batch)

    def _is_in_tail(self, layer: Layer) -> bool:
        """The head and the adapter take [individuals, rows, ·], and the extractor [images, ·]."""
        return layer not in set(self.parent.extractor.modules())

    def _noise_shape(self, layer: Layer, outputs: Tensor) -> torch.Size:
        return outputs.shape[2:] if self._is_in_tail(layer) else outputs.shape[1:]


def _unnested(stages: nn.Module) -> Iterator[nn.Module]:
    for stage in stages.children():
        yield from _unnested(stage) if type(stage) is nn.Sequential else [stage]


def _run(stage: nn.Module, values: Tensor) -> Tensor:
    return linear(values, stage.weight, stage.bias) if type(stage) is nn.Linear else stage(values)


def _set_slopes(layer: Layer, inputs: Tensor, slopes: Tensor) -> None:
    """From the slopes along a layer's outputs to those along its own weights, which Adam takes as `grad`."""
    if isinstance(layer, nn.Linear):
        slopes = slopes.flatten(0, -2)
        layer.weight.grad, bias = linear(slopes.T, inputs.flatten(0, -2).T), slopes.sum(0)
    else:
        padding = [side // 2 for side in layer.kernel_size] if layer.padding == "same" else layer.padding
        options = layer.stride, 0 if padding == "valid" else padding, layer.dilation, layer.groups
        layer.weight.grad = conv2d_weight(inputs, layer.weight.shape, slopes, *options).contiguous()
        bias = slopes.sum((0, 2, 3))
    if layer.bias is not None:
        layer.bias.grad = bias


def _padded(size: int) -> int:
    """The side of the smallest Hadamard matrix that has so many columns."""
    return 1 << (size - 1).bit_length()
