"""The worker's half of `selection: truncation`: a copy of the parents, from which it builds and scores any child.

In a generation, individuals 0 to μ−1 are the parents and the rest their children. A child follows from the
task's key, the generation and its number, so losses and numbers are all that travel.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.common.arrays import Weights, array_of
from distcl.common.randomness import Key, numpy_rng, seed_of
from distcl.data.split import Split
from distcl.methods.evocl.batched import BatchedObjective
from distcl.methods.evocl.individual import Individual
from distcl.methods.evocl.objective import Batch, Problem
from distcl.methods.evocl.population import Population
from distcl.methods.evocl.space import Layer, Space, SpaceDescription, describe_space
from distcl.models.classifier import pixels
from distcl.models.products import full_precision_convolutions, linear

NOISE_TABLE = 2**21
"""A child's noise is a window on one table of Gaussian numbers, which is the same on every device."""
STEERING_PROBES = 6144


class Individuals(NamedTuple):
    """Some individuals of a generation."""

    parents: Tensor
    """[individuals, 2]: each one's mother and father. A parent is both to itself."""
    shares: Tensor
    """[individuals, 2]"""
    windows: Tensor
    """[individuals]: where the noise starts in the table. A parent's window holds zeros."""

    def blend(self, of_parents: Tensor) -> Tensor:
        """The crossover: from values [μ, N] to [individuals, N]."""
        return F.embedding_bag(self.parents, of_parents, per_sample_weights=self.shares, mode="sum")

    def in_chunks(self, size: int) -> Iterator["Individuals"]:
        return map(Individuals, *(part.split(size) for part in self))


@dataclass(frozen=True)
class TruncationSnapshot:
    space: SpaceDescription
    parents: np.ndarray | None
    """Their genomes [μ, size], unless all are at the space's origin."""


class TruncationPopulation(Population[TruncationSnapshot, list[int]]):
    def __init__(self, device: torch.device, key: Key, problem: Problem, data: Split) -> None:
        self.device, self.key, self.config, self.architecture = device, key, problem.config, problem.architecture
        self.objective, self.generations = BatchedObjective(device, problem, data), problem.generations
        self.table = torch.empty(0)

    def first_snapshot(self, weights: Weights) -> TruncationSnapshot:
        return self._snapshot_around(weights, generation=0)

    def snapshot(self, generation: int) -> TruncationSnapshot:
        """A steered search takes new directions, from the parents' mean."""
        if self.config.mutation.steer:
            return self._snapshot_around(self.space.express(self.parents.mean(0)), generation)
        return TruncationSnapshot(self.description, array_of(self.parents))

    def restore(self, snapshot: TruncationSnapshot) -> None:
        self.description, self.space = snapshot.space, Space(snapshot.space, self.device)
        self.parents = torch.zeros(self.config.parents, self.space.size, device=self.device)
        if snapshot.parents is not None:
            self.parents.copy_(torch.tensor(snapshot.parents))
        rank = self.config.mutation.rank
        if rank:
            self.noise_sizes = [rank * sum(layer.shape) for layer in self.space.layers]
        else:
            self.noise_sizes = [layer.stop - layer.start for layer in self.space.layers]
        window = sum(self.noise_sizes)
        if self.table.shape[-1] != window:
            normals = torch.from_numpy(numpy_rng(*self.key, "noise").standard_normal(NOISE_TABLE + window, np.float32))
            self.table = F.pad(normals, (0, window)).to(self.device).unfold(0, window, 1)

    def select(self, generation: int, survivors: list[int]) -> None:
        individuals = self._individuals(generation, [range(number, number + 1) for number in survivors])
        self.parents = individuals.blend(self.parents)
        for layer, genes, noise in zip(self.space.layers, self.space.genes(self.parents), self._noise(individuals)):
            self._mutate(genes, noise, self._sigma(layer, generation))

    def best(self) -> Weights:
        return self.space.express(self.parents[0])

    def checksum(self, _: int) -> np.ndarray:
        return array_of(self.parents.abs().sum(1))

    @torch.inference_mode()
    @full_precision_convolutions
    def score(self, numbers: range, generation: int) -> np.ndarray:
        """Losses [individuals, 3]. The range starts at a multiple of `chunk`, whatever the number of workers."""
        batch = self.objective.batch_of(self.objective.rows_of(self.key, generation))
        first = self._first_layer(batch, generation)
        layers = self.space.layers[1:] if first else self.space.layers
        offset, sigmas = layers[0].start, [self._sigma(layer, generation) for layer in layers]
        parents, losses = self.parents[:, offset:].contiguous(), []
        for individuals in self._individuals(generation, [numbers]).in_chunks(self.config.chunk_size):
            noises, genomes = self._noise(individuals), individuals.blend(parents)
            matrices = []
            for layer, sigma, noise in zip(layers, sigmas, noises[-len(layers) :]):
                genes = genomes[:, layer.start - offset : layer.stop - offset].unflatten(1, layer.shape)
                matrices.append(layer.matrices(self._mutate(genes, noise, sigma)))
            losses.append(self.objective.parts(matrices, batch, first(individuals, noises[0]) if first else None))
        return torch.cat(losses).cpu().numpy()

    @full_precision_convolutions
    def _snapshot_around(self, weights: Weights, generation: int) -> TruncationSnapshot:
        probes, objective = None, self.objective
        if self.config.mutation.steer:
            of_probes = np.arange(objective.task_images, len(objective.images))
            rows = numpy_rng(*self.key, "steer", generation).permutation(of_probes)[:STEERING_PROBES]
            probes = pixels(objective.images[rows]), objective.labels[rows]
        individual = Individual.of(self.device, self.architecture, weights)
        return TruncationSnapshot(describe_space(individual, self.config, probes), parents=None)

    def _first_layer(self, batch: Batch, generation: int) -> Callable[[Individuals, Tensor], Tensor] | None:
        """All individuals give an MLP's first layer the same input, so its matrix is never built for a child."""
        layer, rank = self.space.layers[0], self.config.mutation.rank
        needs_matrix = self.config.weight_penalty or (layer.basis is None and not rank)
        if self.config.backbone == "convnet" or self.config.freeze_extractor or needs_matrix:
            return None
        inputs = F.pad(self.objective.first_inputs(batch), (0, 1), value=1).T
        parents, sigma = self.space.genes(self.parents)[0], self._sigma(layer, generation)
        shared = linear(layer.base, inputs.T)

        if layer.basis is not None:
            coordinates, flat = layer.basis @ inputs, parents.flatten(1).contiguous()

            def steered(individuals: Individuals, noise: Tensor) -> Tensor:
                genes = self._mutate(individuals.blend(flat).unflatten(1, layer.shape), noise, sigma)
                return linear(genes.flatten(0, 1), coordinates.T).view(-1, *shared.shape).add_(shared)

            return steered

        outputs = torch.stack([linear(parent, inputs.T) for parent in parents]).add_(shared)

        def mixed(individuals: Individuals, noise: Tensor) -> Tensor:
            left, right = noise.unflatten(1, (rank, -1)).split(layer.shape, 2)
            blend = individuals.blend(outputs.flatten(1)).unflatten(1, outputs.shape[1:])
            return _add_outer(blend, left, right @ inputs, sigma)

        return mixed

    def _individuals(self, generation: int, runs: list[range]) -> Individuals:
        count, numbers = self.config.parents, np.concatenate([np.arange(run.start, run.stop) for run in runs])
        draws, is_parent = _draws(self.key, generation, runs), numbers < count
        parents = np.where(is_parent[:, None], numbers[:, None], (draws[:, :2] * count).astype(int))
        share = np.where(is_parent, 1, draws[:, 2]).astype(np.float32)
        windows = np.where(is_parent, len(self.table) - 1, (draws[:, 3] * NOISE_TABLE).astype(int))
        table = np.column_stack([parents, share, 1 - share, windows])  # one upload; float64 holds them all exactly
        columns = torch.from_numpy(table).to(self.device, non_blocking=True)
        return Individuals(columns[:, :2].long(), columns[:, 2:4].float(), columns[:, 4].long())

    def _noise(self, individuals: Individuals) -> tuple[Tensor, ...]:
        return self.table.index_select(0, individuals.windows).split_with_sizes(self.noise_sizes, 1)

    def _mutate(self, genes: Tensor, noise: Tensor, sigma: float) -> Tensor:
        if rank := self.config.mutation.rank:
            left, right = noise.unflatten(1, (rank, -1)).split_with_sizes(genes.shape[1:], 2)
            return _add_outer(genes, left, right, sigma)
        return genes.add_(noise.view(genes.shape), alpha=sigma)

    def _sigma(self, layer: Layer, generation: int) -> float:
        mutation, elapsed = self.config.mutation, generation / self.generations
        sigma = layer.scale * mutation.sigma * (1 - (1 - mutation.final) * elapsed)
        if elapsed >= mutation.head_only:
            return sigma
        return sigma * mutation.head_only_boost if layer.name == "head" else 0.0


def _draws(key: Key, generation: int, runs: list[range]) -> np.ndarray:
    """For each of these individuals: its two parents, their blend and its noise. It skips the others' draws."""
    stream, position, draws = np.random.PCG64(seed_of(*key, "children", generation)), 0, []
    for run in runs:
        stream.advance(4 * (run.start - position))
        draws.append(np.random.Generator(stream).random((len(run), 4)))
        position = run.stop
    return np.concatenate(draws)


def _add_outer(matrices: Tensor, left: Tensor, right: Tensor, sigma: float) -> Tensor:
    """Adds σ·Aᵀ·B/√r, whose entries have deviation σ, for thin factors [individuals, r, ·]."""
    rank = left.shape[1]
    for component in range(rank):
        matrices.addcmul_(left[:, component, :, None], right[:, component, None], value=sigma / rank**0.5)
    return matrices
