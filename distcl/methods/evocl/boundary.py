"""What a worker computes before and after a task's evolution: probes, the buffer and the fitted head."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.arrays import Tree, Weights, to_numpy, to_torch, weights_of
from distcl.data.split import Split
from distcl.methods.evocl import probes
from distcl.methods.evocl.config import EvoCLConfig
from distcl.methods.evocl.individual import Individual
from distcl.models.backbones import Architecture
from distcl.models.classifier import infer, pixels
from distcl.models.linear import fit_drift, fit_head
from distcl.randomness import Key, numpy_rng, reseed, seeded

DRIFT_RIDGE = 1e-3


class Boundary:
    """In `begin` and `finish`, `data` is the new classes' images for the buffer, and `drawn` all classes' probes."""

    def __init__(self, device: torch.device, key: Key, config: EvoCLConfig, architecture: Architecture) -> None:
        self.device, self.key, self.config, self.architecture = device, key, config, architecture

    def encode(self, data: Split, network: Weights) -> np.ndarray:
        """What the frozen stages make of the images."""
        stages = self._individual(network).frozen_stages(self.config)
        return to_numpy(infer(stages, data.images, self.device).contiguous())

    def describe(self, data: Split) -> list[Tree]:
        reseed(self.device, *self.key, "describe", int(data.labels[0]))
        return probes.describe(self._values(data), self.config.probes.clusters, self.config.probes.rank)

    def describe_rest(self, data: Split, mixtures: dict[int, list[Tree]], before: Tree) -> Tree:
        """What all classes so far have in common, of the variation that their own Gaussians leave."""
        left = [probes.residues(self._values(data.of_class(label)), mixture) for label, mixture in mixtures.items()]
        return probes.describe_rest(torch.cat(left), before, self.config.probes.shared_rank)

    def draw(self, labelled: tuple[int, list[Tree]], count: int, rest: Tree) -> Split:
        label, mixture = labelled
        rng = numpy_rng(*self.key, "draw", label)
        drawn = probes.draw(mixture, rest, count, self.config.probes, rng, self.device)
        are_pixels = not (self.config.pretrained or self.config.frozen_stages)
        return Split.of(to_numpy(drawn.clamp(0, 1).mul(255).round().byte() if are_pixels else drawn), label)

    def begin(self, network: Weights, buffer: Tree, data: Split, drawn: Split) -> Weights:
        """The parents' common start: the previous extractor, an identity adapter and a new head."""
        with seeded(*self.key, "begin"):
            fresh = Individual(self.architecture, int(data.labels.max()) + 1, self.config.adapter_width)
        weights = weights_of(fresh) | {name: value for name, value in network.items() if name.startswith("extractor")}
        if not self.config.refit:
            return weights
        individual = self._individual(weights)
        features, labels = self._extend(to_torch(buffer, self.device), individual, data)
        return weights | self._head(individual, features, labels, drawn)

    def finish(self, previous: Weights | None, best: Weights, buffer: Tree, data: Split, drawn: Split) -> Tree:
        """The network to keep, and the buffer in its feature space."""
        individual, buffer = self._individual(best), to_torch(buffer, self.device)
        if previous is not None and not self.config.refit:
            buffer["features"] = individual.adapt(buffer["features"].float())
        elif previous is not None and not self.config.freeze_extractor:
            witnesses = drawn[drawn.labels < data.labels.min()] if len(drawn) else data
            before, after = self._embed(self._individual(previous), witnesses), self._embed(individual, witnesses)
            matrix, shift = fit_drift(before, after, DRIFT_RIDGE)
            buffer["features"] = F.normalize(buffer["features"].float() @ matrix + shift)
        features, labels = self._extend(buffer, individual, data)
        network = {name: value for name, value in best.items() if not name.startswith("adapter")}
        if self.config.refit:
            network |= self._head(individual, features, labels, drawn)
        return {"network": network, "buffer": to_numpy({"features": features, "labels": labels})}

    def _values(self, data: Split) -> Tensor:
        return pixels(torch.tensor(data.images, device=self.device))

    def _embed(self, individual: Individual, data: Split) -> Tensor:
        return individual.embed(data, self.config.frozen_stages)

    def _individual(self, weights: Weights) -> Individual:
        return Individual.of(self.architecture, weights, self.device)

    def _extend(self, buffer: Tree, individual: Individual, data: Split) -> tuple[Tensor, Tensor]:
        labels = torch.tensor(data.labels, device=self.device)
        return torch.cat([buffer["features"], self._embed(individual, data)]), torch.cat([buffer["labels"], labels])

    def _head(self, individual: Individual, features: Tensor, labels: Tensor, drawn: Split) -> Weights:
        if len(drawn):
            features = torch.cat([features, self._embed(individual, drawn)])
            labels = torch.cat([labels, torch.tensor(drawn.labels, device=self.device)])
        weight, bias = fit_head(features, labels, individual.head.out_features, self.config.head_penalty)
        return to_numpy({"head.weight": weight, "head.bias": bias})
