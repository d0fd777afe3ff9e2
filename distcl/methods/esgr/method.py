"""ESGR from the driver: generators in the background, the replay mix, and exemplars."""

from collections.abc import Iterator

import numpy as np

from distcl.common.randomness import Key, numpy_rng
from distcl.data.inputs import Inputs
from distcl.data.split import Split, Task
from distcl.methods.esgr.borrowing import lent_state
from distcl.methods.esgr.config import EsgrConfig
from distcl.methods.esgr.replay import PooledTraining, new_portion, old_portion
from distcl.methods.rehearsal.exemplars import KeepsExemplars
from distcl.methods.rehearsal.gan import Generator, Sampler, training_for
from distcl.methods.rehearsal.needs import classifier_needs, generator_needs
from distcl.methods.shared.footprint import Need, Scale
from distcl.methods.state import Entries
from distcl.runtime.pool import Future, Pool, Unit, gather
from distcl.store.serialisation import typed
from distcl.training.supervised import ClassifierTraining
from distcl.training.workspace import Workspace

SHOWN = 16


class Esgr(KeepsExemplars[EsgrConfig]):
    generators = Entries("generator {}", Generator)
    """By the first class of their group."""

    def __init__(self, config: EsgrConfig, inputs: Inputs, pool: Pool) -> None:
        super().__init__(config, inputs, pool)
        self._lent: dict[str, object] = {}
        self._samplers: dict[int, Unit[Sampler]] = {}  # a generator never changes, so it stays on its worker

    def needs(self, scale: Scale) -> Iterator[Need]:
        yield from classifier_needs(self.config, self.architecture, scale, replays=True)
        if groups := self._groups(range(scale.new_classes)):
            size = len(groups[0])
            kept = 1 if self.config.generator.kind == "conditional" else scale.classes // size
            yield from generator_needs(self.config.generator, self.inputs.shape, size, kept)

    def prepare(self, task: Task, work: Workspace) -> None:
        """A generator needs only its own classes' images, so all tasks' generators can start at once."""
        if self.config.generators_from and not self._lent:
            self._lent = lent_state(self.config, work)
        for group in self._groups(task.classes):
            name = f"generator {group.start}"
            if name not in work.jobs and name not in self._lent:
                data = Split.join([task.train.of_class(label) for label in group])
                work.train_in_background(name, training_for(self.config.generator), self.config.generator, data)

    def learn(self, task: Task, work: Workspace) -> None:
        config, architecture, start = self.config, self.architecture, self.previous_network
        data = self._training_set(task, work)
        if self.tasks and config.balance == "v2" and config.variant != "reals":
            job = work.train("classifier", PooledTraining, data, config, architecture, task.classes, start)
        else:
            seen = task.classes.stop
            job = work.train(
                "classifier", ClassifierTraining, data, config.train, architecture, seen, start, config.dropout
            )
        self.network = job.result()
        self.keep_exemplars(task, 0 if config.variant == "gens" else config.exemplars, config.selection, work.key)
        self._collect_generators(task, work)

    def pictures(self) -> dict[str, np.ndarray]:
        samples = self._generate(self.tasks, [SHOWN] * self.tasks[-1].stop, ("picture",))
        return {"samples": np.stack([split.images for split in samples])} if samples else {}

    def _training_set(self, task: Task, work: Workspace) -> Split:
        """Each class's portion of real images, then of generated ones."""
        old, rng = range(task.classes.start), numpy_rng(*work.key, "real")
        new = [task.train.of_class(label) for label in task.classes]
        real = [self.exemplars_of(label) for label in old] + [images[rng.permutation(len(images))] for images in new]
        old_portions = [old_portion(self.config, self.exemplars[label].count, len(real[label])) for label in old]
        new_portions = [new_portion(self.config, len(images), len(old)) for images in new]
        portions = old_portions + new_portions

        if any(portion.generated for portion in new_portions):
            self._collect_generators(task, work)
        generated = self._generate([*self.tasks, task.classes], [each.generated for each in portions], work.key)
        repeated = [images[np.resize(np.arange(each.distinct), each.real)] for images, each in zip(real, portions)]
        return Split.join(repeated + generated)

    def _groups(self, classes: range) -> list[range]:
        """The classes of a task that share a training job."""
        if self.config.variant == "reals":
            return []
        size = len(classes) if self.config.generator.kind == "conditional" else self.config.generator.group_size
        return [classes[start : start + size] for start in range(0, len(classes), size)]

    def _collect_generators(self, task: Task, work: Workspace) -> None:
        for group in self._groups(task.classes):
            name = f"generator {group.start}"
            if name in self._lent:
                self.generators[group.start] = typed(self._lent[name], Generator)
            else:
                self.generators[group.start] = work.jobs[name].result()

    def _generate(self, tasks: list[range], counts: list[int], key: Key) -> list[Split]:
        """`counts[label]` images of each class, from all generators at once."""
        groups = [group for classes in tasks for group in self._groups(classes) if any(counts[c] for c in group)]
        drawn = gather([self._sample(group.start, max(counts[c] for c in group), key) for group in groups])
        return [
            Split.of(images[: counts[label]], label)
            for group, samples in zip(groups, drawn)
            for label, images in zip(group, samples)
        ]

    def _sample(self, first: int, count: int, key: Key) -> Future[np.ndarray]:
        if first not in self._samplers:
            sampler = self.pool.host(Sampler, self.config.generator, self.inputs.shape, self.generators[first])
            self._samplers[first] = sampler.placed(f"generator {first}")
        return self._samplers[first].call(Sampler.sample, count, (*key, "sample", first))
