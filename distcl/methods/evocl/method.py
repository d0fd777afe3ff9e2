"""A task of EvoCL, from the driver."""

from collections.abc import Iterator

import numpy as np

from distcl.common.arrays import Weights, weights_of
from distcl.common.randomness import numpy_rng, seeded
from distcl.data.split import Split, Task
from distcl.methods.base import NetworkMethod
from distcl.methods.evocl.config import EvoCLConfig
from distcl.methods.evocl.descent import Descent
from distcl.methods.evocl.evolution import SEARCHES
from distcl.methods.evocl.individual import FirstTask, Individual, frozen_stages
from distcl.methods.evocl.layers import check_layers
from distcl.methods.evocl.needs import evocl_needs
from distcl.methods.evocl.objective import Buffer, Problem
from distcl.methods.evocl.probes import Mixture, ProbeModel, SharedVariation
from distcl.methods.evocl.refitting import Refitting
from distcl.methods.shared.footprint import Need, Scale
from distcl.methods.shared.predictor import Member, Predictor
from distcl.methods.state import Entries, Entry
from distcl.runtime.requests import Recipe
from distcl.training.workspace import Workspace

LEAST_PROBES = 32
"""Of each class."""


class EvoCL(NetworkMethod[EvoCLConfig]):
    network = Entry("network", Weights)
    buffer = Entry("buffer", Buffer)
    mixtures = Entries("probes/{}", Mixture)
    """By class: what its probes are drawn from."""
    shared_variation = Entry("probes/rest", SharedVariation)

    def needs(self, scale: Scale) -> Iterator[Need]:
        return evocl_needs(self.config, self.architecture, scale)

    def learn(self, task: Task, work: Workspace) -> None:
        config = self.config
        if config.searches:
            with seeded():
                check_layers(Individual(self.architecture, task.classes.stop, config.adapter_width), config)
        previous = self.network if self.tasks else None
        best = previous or self._learn_first(task, work)

        images, classes = task.train, [task.train.of_class(label) for label in task.classes]
        if config.frozen_stages:  # from here on, their outputs stand for the images
            classes = self._through_frozen_stages(classes, best)
            images = Split.join(classes)
        rng = numpy_rng(*work.key, "buffer")
        samples = Split.join([each[rng.permutation(len(each))[: config.buffer]] for each in classes])
        probes = self._draw_probes(task, classes, images, work) if config.probes.clusters else images[:0]

        buffer = self._old_buffer()
        refitting = self.pool.host(Refitting, config, self.architecture, buffer, samples, probes)
        if previous is not None:
            best = refitting.call(Refitting.first_parent, previous, work.key).result()
            if config.searches:
                old_probes = int((probes.labels < task.classes.start).sum())
                problem = Problem(config, self.architecture, previous, buffer, len(images), old_probes)
                best = self._improve(problem, Split.join([images, probes]), best, work)
        self.network, self.buffer = refitting.call(Refitting.consolidate, previous, best).result()

    def predictor(self, task: int | None) -> Predictor:
        return Predictor([Member(Recipe(Individual.of, self.architecture, self.network))])

    def _learn_first(self, task: Task, work: Workspace) -> Weights:
        classes, given = task.classes.stop, self._pretrained_weights()
        if not self.config.evolve_first_task:
            return work.train(
                "first task", FirstTask, task.train, self.config, self.architecture, classes, given
            ).result()
        with seeded(*work.key, "first task"):
            start = weights_of(Individual(self.architecture, classes)) | given
        config = self.config.model_copy(update={"alpha": 0.0, "past_loss": False})
        problem = Problem(config, self.architecture, start, self._old_buffer(), len(task.train), old_probes=0)
        return self._improve(problem, task.train, start, work)

    def _improve(self, problem: Problem, data: Split, start: Weights, work: Workspace) -> Weights:
        if self.config.optimizer != "evolution":
            return work.train("descent", Descent, problem, data, start).result()
        return SEARCHES[self.config.selection](problem, data, work).evolve(start)

    def _old_buffer(self) -> Buffer:
        if self.tasks:
            return self.buffer
        return Buffer(np.empty((0, self.config.latent), np.float32), np.empty(0, np.int64))

    def _through_frozen_stages(self, classes: list[Split], network: Weights) -> list[Split]:
        stages = [Member(Recipe(frozen_stages, self.config, self.architecture, network))]
        return [Split(self.hosted_members.outputs("stages", stages, each)[0], each.labels) for each in classes]

    def _draw_probes(self, task: Task, classes: list[Split], images: Split, work: Workspace) -> Split:
        """Describes the new classes, then draws probes of all."""
        config = self.config.probes
        model = self.pool.host(ProbeModel, work.key, config)
        new = dict(zip(task.classes, model.map(ProbeModel.fit_mixture, classes)))
        for label, mixture in new.items():
            self.mixtures[label] = mixture
        shared = None
        if config.shared_rank:
            before = self.shared_variation if self.tasks else None
            shared = self.shared_variation = model.call(ProbeModel.fit_shared_variation, images, new, before).result()
        mixtures = [(label, self.mixtures[label]) for label in range(task.classes.stop)]
        count = max(LEAST_PROBES, config.draws // len(mixtures))
        return Split.join(model.map(ProbeModel.draw, mixtures, count, shared, images.are_pixels))

    def _pretrained_weights(self) -> Weights:
        """Those of the extractor that an insert takes from its ViT."""
        if self.trunk is None or not self.trunk.insert:
            return {}
        from distcl.models.pretrained import last_feed_forward

        stage = 2 if self.config.backbone == "insert" else 1
        return {f"extractor.{stage}.{name}": value for name, value in last_feed_forward(self.trunk).items()}
