"""A task of EvoCL, from the driver."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from distcl.arrays import Tree, Weights, weights_of
from distcl.data.split import Split, Task
from distcl.methods.base import TRUNK, Method, in_shards
from distcl.methods.evocl.boundary import Boundary
from distcl.methods.evocl.config import EvoCLConfig
from distcl.methods.evocl.descent import Descent
from distcl.methods.evocl.evolution import evolve
from distcl.methods.evocl.individual import FirstTask, Individual
from distcl.methods.evocl.layers import check_layers
from distcl.methods.evocl.needs import evocl_needs
from distcl.methods.evocl.objective import Problem
from distcl.methods.evocl.truncation import TruncationPopulation
from distcl.methods.evocl.weighted import WeightedPopulation
from distcl.methods.footprint import Need, Scale
from distcl.methods.workspace import Workspace
from distcl.models.backbones import Architecture
from distcl.models.classifier import infer
from distcl.randomness import numpy_rng, seeded
from distcl.runtime.pool import Unit


class Trained:
    def __init__(self, device: torch.device, architecture: Architecture, weights: Weights) -> None:
        self.device, self.individual = device, Individual.of(architecture, weights, device)

    def logits(self, split: Split) -> np.ndarray:
        return infer(self.individual, split.images, self.device).cpu().numpy()


class EvoCL(Method[EvoCLConfig]):
    """Its state is the `network`, the feature `buffer`, `probes/LABEL` for each class, and `probes/rest`."""

    @property
    def architecture(self) -> Architecture:
        return Architecture.of(self.config, self.inputs)

    def needs(self, scale: Scale) -> Iterator[Need]:
        return evocl_needs(self.config, self.inputs, scale)

    def learn(self, task: Task, work: Workspace) -> None:
        config, previous = self.config, self.state.get("network")
        if config.selection == "weighted" and config.optimizer == "evolution" and config.searches:
            with seeded():
                check_layers(Individual(self.architecture, task.classes.stop, config.adapter_width), config)
        boundary = self.pool.host(Boundary, work.key, config, self.architecture)
        if previous is None:
            best = self._learn_first(task, work)
        classes = [task.train.of_class(label) for label in task.classes]
        images = task.train
        if config.frozen_stages:  # from here on, their outputs stand for the images
            classes = list(map(Split.of, boundary.map("encode", classes, previous or best), task.classes))
            images = Split.join(classes)
        rng = numpy_rng(*work.key, "buffer")
        kept = Split.join([each[rng.permutation(len(each))[: config.buffer]] for each in classes])
        buffer = self._buffer()
        drawn = self._draw_probes(boundary, task.classes, classes, images) if config.probes.clusters else images[:0]

        if previous is not None:
            best = boundary.call("begin", previous, buffer, kept, drawn).result()
            if config.searches:
                old_probes = int((drawn.labels < task.classes.start).sum())
                problem = Problem(config, self.architecture, previous, buffer, len(images), old_probes)
                best = self._improve(problem, Split.join([images, drawn]), best, work)
        self.state |= boundary.call("finish", previous, best, buffer, kept, drawn).result()

    def _learn_first(self, task: Task, work: Workspace) -> Weights:
        if not self.config.evolve_first_task:
            arguments = task.train, self.config, self.architecture, task.classes.stop, self._given()
            return work.train("first task", FirstTask, *arguments).result()
        with seeded(*work.key, "first task"):
            start = weights_of(Individual(self.architecture, task.classes.stop)) | self._given()
        config = self.config.model_copy(update={"alpha": 0.0, "past_loss": False})
        problem = Problem(config, self.architecture, start, self._buffer(), len(task.train), old_probes=0)
        return self._improve(problem, task.train, start, work)

    def _buffer(self) -> Tree:
        empty = {"features": np.empty((0, self.config.latent), np.float32), "labels": np.empty(0, np.int64)}
        return self.state.get("buffer", empty)

    def _draw_probes(self, boundary: Unit, labels: range, classes: list[Split], images: Split) -> Split:
        """Describes the new classes, then draws probes of all."""
        new = dict(zip(labels, boundary.map("describe", classes)))
        self.state |= {f"probes/{label}": mixture for label, mixture in new.items()}
        if self.config.probes.shared_rank:
            before = self.state.get("probes/rest")
            self.state["probes/rest"] = boundary.call("describe_rest", images, new, before).result()
        mixtures = [(label, self.state[f"probes/{label}"]) for label in range(labels.stop)]
        count = max(32, self.config.probes.draws // len(mixtures))
        return Split.join(boundary.map("draw", mixtures, count, self.state.get("probes/rest")))

    def _given(self) -> Weights:
        """The extractor's pretrained weights."""
        if not self.config.inserts:
            return {}
        from distcl.models.pretrained import last_feed_forward

        stage = 2 if self.config.backbone == "insert" else 1
        return {f"extractor.{stage}.{name}": value for name, value in last_feed_forward(self.state[TRUNK]).items()}

    def _improve(self, problem: Problem, data: Split, start: Weights, work: Workspace) -> Weights:
        if self.config.optimizer != "evolution":
            return work.train("descent", Descent, problem, data, start).result()
        kind = WeightedPopulation if self.config.selection == "weighted" else TruncationPopulation
        return evolve(self.pool.host(kind, work.key, problem, data), self.config, start, problem.generations, work)

    def module(self, task: int | None) -> nn.Module:
        return Individual.of(self.architecture, self.state["network"], torch.device("cpu"))

    def scores(self, images: Split, task: int | None) -> np.ndarray:
        return in_shards(self.hosted("network", Trained, self.architecture), "logits", images)
