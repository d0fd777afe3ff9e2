"""`weighted`'s parent: its pass over a batch, and its children's, which start in the middle of that pass.

Hooks do the mutating, so it works with any backbone's own `forward`.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from distcl.methods.evocl.individual import Individual
from distcl.methods.evocl.layers import Layer, plain_layers
from distcl.methods.evocl.objective import Batch, Losses, Objective

BLOCK_VALUES = 2**19
"""Mutated outputs that go through the extractor at once on a CPU: they then stay in the cache."""


@dataclass(frozen=True)
class Trace:
    """The parent's pass over a batch."""

    batch: Batch
    stage_inputs: list[Tensor]
    layer_inputs: dict[Layer, Tensor]
    """[rows, ...]. The extractor's layers see the images' rows, and the later ones the buffer's too."""
    layer_outputs: dict[Layer, Tensor]
    """[rows, ...], of the layers that can evolve."""
    features: Tensor
    """[1, B, latent]"""
    losses: Losses


class Parent:
    def __init__(self, individual: Individual, objective: Objective) -> None:
        self.individual, self.objective = individual, objective
        self.stages = list(_unnested(individual.evolving_stages(objective.config)))
        self.stage_of = {module: position for position, stage in enumerate(self.stages) for module in stage.modules()}
        self.candidates = plain_layers(individual, objective.config)

    def trace(self, batch: Batch) -> Trace:
        """A layer can evolve if it runs once, with a row for each image.

        A backbone may work in place, so it is never left with a tensor that the trace keeps.
        """
        calls: dict[Layer, list[tuple[Tensor, Tensor]]] = {}

        def note(layer: Layer, arguments: tuple[Tensor], outputs: Tensor) -> None:
            call = arguments[0].clone(), outputs.clone()
            if layer not in self.stage_of:  # the head and the adapter take [individuals, rows, ·]
                call = call[0][0], call[1][0]
            calls.setdefault(layer, []).append(call)

        stage_inputs, values = [], self.objective.start_of(batch)
        with ExitStack() as hooks:
            for layer in self.candidates:
                hooks.enter_context(layer.register_forward_hook(note))
            for stage in self.stages:
                stage_inputs.append(values)
                values = stage(values.clone())
            features = F.normalize(values[None], dim=-1)
            losses = self.objective.losses(self.individual, features, batch)

        layer_inputs, layer_outputs = {}, {}
        for layer, ((inputs, outputs), *later_calls) in calls.items():
            if not later_calls and len(outputs) == len(batch.images if layer in self.stage_of else batch.labels):
                layer_inputs[layer], layer_outputs[layer] = inputs, outputs
        return Trace(batch, stage_inputs, layer_inputs, layer_outputs, features, losses)

    def losses_of_children(self, trace: Trace, layer: Layer, noise: Tensor) -> Losses:
        """Of the children that each add one `noise` [children, *one row's outputs] to the layer's outputs."""
        outputs = trace.layer_outputs[layer]
        if layer not in self.stage_of:
            with layer.register_forward_hook(lambda *_: outputs + noise[:, None]):
                return self.objective.losses(self.individual, trace.features, trace.batch)
        at_once = max(1, BLOCK_VALUES // outputs.numel()) if outputs.is_cpu else len(noise)
        features = torch.cat([self._extract(trace, layer, block) for block in noise.split(at_once)])
        return self.objective.losses(self.individual, F.normalize(features, dim=-1), trace.batch)

    def _extract(self, trace: Trace, layer: Layer, noise: Tensor) -> Tensor:
        """[children, B, latent]. Only what comes after the layer is computed again."""
        mutated = (trace.layer_outputs[layer] + noise[:, None]).flatten(0, 1)  # all children's rows as one batch
        position, values = self.stage_of[layer], mutated
        if self.stages[position] is not layer:  # the layer is inside a stage, which has to run from its start
            with layer.register_forward_hook(lambda *_: mutated):
                values = self.stages[position](torch.cat([trace.stage_inputs[position]] * len(noise)))
        for stage in self.stages[position + 1 :]:
            values = values.relu_() if type(stage) is nn.ReLU else stage(values)
        return values.unflatten(0, (len(noise), -1))


def _unnested(stages: nn.Module) -> Iterator[nn.Module]:
    """The finer the stages, the less a child runs again."""
    for stage in stages:  # type: ignore[attr-defined]
        yield from _unnested(stage) if type(stage) is nn.Sequential else [stage]
