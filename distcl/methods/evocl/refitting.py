"""What a worker fits before and after a task's evolution: the head, and the feature buffer."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.common.arrays import Weights, array_of, arrays_of, weights_of
from distcl.common.randomness import Key, seeded
from distcl.data.split import Split
from distcl.methods.evocl.config import EvoCLConfig
from distcl.methods.evocl.individual import Individual
from distcl.methods.evocl.objective import Buffer
from distcl.models.backbones import Architecture
from distcl.models.linear import fit_drift, fit_head

DRIFT_RIDGE = 1e-3


class Refitting:
    def __init__(
        self,
        device: torch.device,
        config: EvoCLConfig,
        architecture: Architecture,
        buffer: Buffer,
        samples: Split,
        probes: Split,
    ) -> None:
        """`samples`: the new classes' images for the buffer. `probes`: of all classes."""
        self.device, self.config, self.architecture = device, config, architecture
        self.samples, self.probes = samples, probes
        self.old_features = torch.tensor(buffer.features, device=device)
        self.labels = torch.tensor(np.concatenate([buffer.labels, samples.labels]), device=device)

    def first_parent(self, previous: Weights, key: Key) -> Weights:
        """Where the search starts: the previous extractor, an identity adapter and a new head."""
        with seeded(*key, "begin"):
            fresh = Individual(self.architecture, int(self.samples.labels.max()) + 1, self.config.adapter_width)
        extractor = {name: value for name, value in previous.items() if name.startswith("extractor")}
        weights = weights_of(fresh) | extractor
        if not self.config.refit:
            return weights
        individual = self._individual(weights)
        return weights | self._fit_head(individual, self._with_samples(self.old_features, individual))

    def consolidate(self, previous: Weights | None, best: Weights) -> tuple[Weights, Buffer]:
        """The network to keep, and the buffer in its feature space."""
        individual, old_features = self._individual(best), self.old_features
        if previous is not None and not self.config.refit:
            old_features = individual.adapt(old_features.float())
        elif previous is not None and not self.config.freeze_extractor:
            old_probes = self.probes[self.probes.labels < self.samples.labels.min()]
            witnesses = old_probes if len(self.probes) else self.samples
            before, after = self._embed(self._individual(previous), witnesses), self._embed(individual, witnesses)
            matrix, shift = fit_drift(before, after, DRIFT_RIDGE)
            old_features = F.normalize(old_features.float() @ matrix + shift)
        features = self._with_samples(old_features, individual)
        network = {name: value for name, value in best.items() if not name.startswith("adapter")}
        if self.config.refit:
            network |= self._fit_head(individual, features)
        return network, Buffer(array_of(features), array_of(self.labels))

    def _with_samples(self, old_features: Tensor, individual: Individual) -> Tensor:
        return torch.cat([old_features, self._embed(individual, self.samples)])

    def _fit_head(self, individual: Individual, features: Tensor) -> Weights:
        labels = self.labels
        if len(self.probes):
            features = torch.cat([features, self._embed(individual, self.probes)])
            labels = torch.cat([labels, labels.new_tensor(self.probes.labels)])
        weight, bias = fit_head(features, labels, individual.head.out_features, self.config.head_penalty)
        return arrays_of({"head.weight": weight, "head.bias": bias})

    def _embed(self, individual: Individual, data: Split) -> Tensor:
        return individual.embed(data, self.config.frozen_stages)

    def _individual(self, weights: Weights) -> Individual:
        return Individual.of(self.device, self.architecture, weights)
