"""A task of EvoCL, from the driver."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from distcl.arrays import Tree, Weights
from distcl.data.split import Split, Task
from distcl.methods.base import TRUNK, Method, in_shards
from distcl.methods.evocl.boundary import Boundary
from distcl.methods.evocl.config import EvoCLConfig
from distcl.methods.evocl.descent import Descent
from distcl.methods.evocl.evolution import evolve
from distcl.methods.evocl.individual import FirstTask, Individual
from distcl.methods.evocl.needs import evocl_needs
from distcl.methods.evocl.population import Population
from distcl.methods.footprint import Need, Scale
from distcl.methods.workspace import Workspace
from distcl.models.backbones import Architecture
from distcl.models.classifier import infer
from distcl.randomness import numpy_rng


class Trained:
    def __init__(self, device: torch.device, architecture: Architecture, weights: Weights) -> None:
        self.device, self.individual = device, Individual.of(architecture, weights, device)

    def logits(self, split: Split) -> np.ndarray:
        return infer(self.individual, split.images, self.device).cpu().numpy()


class EvoCL(Method[EvoCLConfig]):
    """Its state is the `network`, the feature `buffer`, and `probes/LABEL` for each class."""

    @property
    def architecture(self) -> Architecture:
        return Architecture.of(self.config, self.inputs)

    def needs(self, scale: Scale) -> Iterator[Need]:
        return evocl_needs(self.config, self.inputs, scale)

    def learn(self, task: Task, work: Workspace) -> None:
        config, previous = self.config, self.state.get("network")
        boundary = self.pool.host(Boundary, work.key, config, self.architecture)
        classes = [task.train.of_class(label) for label in task.classes]
        rng = numpy_rng(*work.key, "buffer")
        kept = Split.join([images[rng.permutation(len(images))[: config.buffer]] for images in classes])
        empty = {"features": np.empty((0, config.latent), np.float32), "labels": np.empty(0, np.int64)}
        buffer = self.state.get("buffer", empty)

        drawn = task.train[:0]
        if config.probes.clusters:
            for label, mixture in zip(task.classes, boundary.map("describe", classes)):
                self.state[f"probes/{label}"] = mixture
            mixtures = [(label, self.state[f"probes/{label}"]) for label in range(task.classes.stop)]
            drawn = Split.join(boundary.map("draw", mixtures, max(32, config.probes.draws // len(mixtures))))

        if previous is None:
            arguments = task.train, config.train, self.architecture, task.classes.stop, self._given()
            best = work.train("first task", FirstTask, *arguments).result()
        else:
            best = boundary.call("begin", previous, buffer, kept, drawn).result()
            if not (config.freeze_extractor and config.refit):  # or the final fit would replace all that evolves
                old_probes = int((drawn.labels < task.classes.start).sum())
                past = {
                    "network": previous,
                    "buffer": buffer,
                    "real": len(task.train),
                    "old_probes": old_probes,
                }
                best = self._improve(best, Split.join([task.train, drawn]), past, work)
        self.state |= boundary.call("finish", previous, best, buffer, kept, drawn).result()

    def _given(self) -> Weights:
        """The extractor's pretrained weights."""
        if self.config.backbone != "insert":
            return {}
        from distcl.models.pretrained import last_feed_forward

        return {f"extractor.2.{name}": value for name, value in last_feed_forward(self.state[TRUNK]).items()}

    def _improve(self, start: Weights, data: Split, past: Tree, work: Workspace) -> Weights:
        generations = self.config.generations_for(past["real"])
        arguments = self.config, self.architecture, data, past, generations
        if self.config.optimizer == "sgd":
            return work.train("descent", Descent, *arguments, start).result()
        return evolve(self.pool.host(Population, work.key, *arguments), self.config, start, generations, work)

    def module(self, task: int | None) -> nn.Module:
        return Individual.of(self.architecture, self.state["network"], torch.device("cpu"))

    def scores(self, images: Split, task: int | None) -> np.ndarray:
        return in_shards(self.hosted("network", Trained, self.architecture), "logits", images)
