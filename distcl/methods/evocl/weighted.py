"""The worker's half of `selection: weighted`: one parent, whose children all shape the next.

A child is the parent with one layer's outputs moved by a little noise. It reports how that changes the loss of each
image. The noises, weighted by those changes, estimate the slope of each image's loss along that layer's outputs, and
the layer's own inputs turn this into a step of its weights. Nothing passes backwards through any layer.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distcl.common.arrays import Weights, array_of, weights_of
from distcl.common.randomness import Key, numpy_rng
from distcl.data.split import Split
from distcl.methods.evocl.families import Family, draw_signs, orthogonal_signs, plan_chunks, plan_families
from distcl.methods.evocl.individual import Individual
from distcl.methods.evocl.layers import weight_slopes
from distcl.methods.evocl.objective import ADAM_BETAS, Objective, Problem
from distcl.methods.evocl.parent import Parent, Trace
from distcl.methods.evocl.population import Population
from distcl.models.products import FastLinearLayers, full_precision_convolutions, linear
from distcl.training.draws import Draws
from distcl.training.optimizers import AdamW
from distcl.training.supervised import warm_cosine

SMALLEST_OUTPUTS = 1e-2
"""A layer whose outputs are smaller, such as one that starts at zero, is mutated as if they had this size."""


@dataclass(frozen=True)
class Generation:
    """What scoring and selection both need."""

    number: int
    traces: list[Trace]
    """One for each batch."""
    noises: dict[Family, Tensor]
    """[children, *one row's outputs]"""


@dataclass(frozen=True)
class Scores:
    children: np.ndarray
    """Their numbers in the generation."""
    changes: np.ndarray
    """[children, rows]: each row's loss, less the parent's."""
    parent_losses: np.ndarray
    """The `PARTS` of the parent's loss."""


@dataclass(frozen=True)
class WeightedSnapshot:
    weights: Weights
    moments: dict[str, Weights]
    """Adam's, by the weight's position."""


class WeightedPopulation(Population[WeightedSnapshot, np.ndarray]):
    def __init__(self, device: torch.device, key: Key, problem: Problem, data: Split) -> None:
        self.device, self.key, self.config, self.architecture = device, key, problem.config, problem.architecture
        self.objective, self.generations = Objective(device, problem, data), problem.generations
        self.families: list[Family] = []
        self._draws = Draws(device)
        self._current: Generation | None = None

    def first_snapshot(self, weights: Weights) -> WeightedSnapshot:
        return WeightedSnapshot(weights, moments={})

    def snapshot(self, generation: int) -> WeightedSnapshot:
        moments = {str(position): each for position, each in enumerate(self.optimizer.saved())}
        return WeightedSnapshot(self.best(), moments)

    def restore(self, snapshot: WeightedSnapshot) -> None:
        self.parent = Parent(Individual.of(self.device, self.architecture, snapshot.weights), self.objective)
        rows = torch.tensor(self.objective.draw_rows(numpy_rng(*self.key)), device=self.device)
        outputs = self.parent.trace(self.objective.batch_of(rows)).layer_outputs
        self.layers, self.sizes = list(outputs), [each[0].numel() for each in outputs.values()]
        if not self.families:
            self.families = plan_families(self.config.offspring, self.sizes)
            self.chunks = plan_chunks(self.families, self.config.chunk_size)
        self._current = None

        self.weights = self.parent.individual.changing_weights(self.config)
        self.optimizer = AdamW(self.weights, betas=ADAM_BETAS)
        self.optimizer.restore([snapshot.moments.get(str(position), {}) for position in range(len(self.weights))])

    def best(self) -> Weights:
        return weights_of(self.parent.individual)

    def checksum(self, _: int) -> np.ndarray:
        return array_of(torch.stack([layer.weight.abs().sum() for layer in self.layers]))

    @full_precision_convolutions
    def score(self, worker: int, workers: int, generation: int) -> Scores:
        """Scores one worker's share of the children."""
        current, chunks, changes = self._generation(generation), self.chunks[worker::workers], []
        for family, members in chunks:
            trace, noise = current.traces[family.batch], current.noises[family][members.start : members.stop]
            with FastLinearLayers():
                losses = self.parent.losses_of_children(trace, self.layers[family.layer], noise)
            changes.append(losses.by_row() - trace.losses.by_row())
        children = np.concatenate([np.add(members, family.children.start) for family, members in chunks])
        parts = current.traces[0].losses.parts()[0]
        both = array_of(torch.cat([parts, torch.cat(changes).flatten()]))  # so that a GPU is waited for once
        return Scores(children, both[len(parts) :].reshape(len(children), -1), both[: len(parts)])

    @full_precision_convolutions
    def select(self, generation: int, changes: np.ndarray) -> None:
        """Makes the next parent, from what `score` gave for all children."""
        current, all_changes = self._generation(generation), torch.tensor(changes, device=self.device)
        estimate: dict[Tensor, Tensor] = {}
        for position, layer in enumerate(self.layers):
            inputs, slopes = [], []
            for family in (each for each in self.families if each.layer == position):
                inputs.append(current.traces[family.batch].layer_inputs[layer])
                own_changes = all_changes[family.children.start : family.children.stop, : len(inputs[-1])]
                slopes.append(_output_slopes(own_changes, current.noises[family]))
            for weight, slope in weight_slopes(layer, torch.cat(inputs), torch.cat(slopes) / len(slopes)).items():
                estimate[weight] = slope.add_(estimate[weight]) if weight in estimate else slope  # layers may share it
        for weight in self.weights:
            weight.grad = estimate.get(weight)
        self.optimizer.step(self.config.step * warm_cosine(generation, self.generations))
        self._current = None

    def _generation(self, number: int) -> Generation:
        if self._current is None or self._current.number != number:
            drawn = iter(self._draws.of(number, self._draw))
            batches = [self.objective.batch_of(next(drawn)) for _ in range(self.families[-1].batch + 1)]
            with FastLinearLayers():
                traces = [self.parent.trace(batch) for batch in batches]
            noises = {}
            for family in self.families:
                rows, flips = next(drawn), next(drawn)
                noises[family] = self._noise(orthogonal_signs(rows, flips), family, traces[family.batch])
            self._current = Generation(number, traces, noises)
        return self._current

    def _draw(self, generation: int) -> list[np.ndarray]:
        """Each batch's rows, then what makes each family's signs."""
        batches = range(self.families[-1].batch + 1)
        drawn = [self.objective.draw_rows(numpy_rng(*self.key, "batch", generation, batch)) for batch in batches]
        for family in self.families:
            rng = numpy_rng(*self.key, generation, family.children.start)
            drawn += draw_signs(rng, len(family.children), self.sizes[family.layer])
        return drawn

    def _noise(self, signs: Tensor, family: Family, trace: Trace) -> Tensor:
        outputs = trace.layer_outputs[self.layers[family.layer]]
        size = self.config.noise * outputs.square().mean().sqrt().clamp(min=SMALLEST_OUTPUTS)
        return signs.mul_(size).view(-1, *outputs.shape[1:])


def _output_slopes(changes: Tensor, noise: Tensor) -> Tensor:
    """[rows, *outputs]: the children's noises, averaged with the `changes` [children, rows] as weights."""
    flat = noise.flatten(1)
    variance = flat[0, 0].square()  # all entries have one size
    return linear(changes.T / (len(noise) * variance), flat.T).view(-1, *noise.shape[1:])
