"""ESGR from the driver: generators in the background, the replay mix, and exemplars."""

from collections.abc import Iterator

import numpy as np

from distcl.data.split import Split, Task
from distcl.methods.esgr.config import EsgrConfig
from distcl.methods.esgr.exemplars import exemplars_of, keep_exemplars
from distcl.methods.esgr.gan import Sampler, training_for
from distcl.methods.esgr.needs import classifier_needs, generator_needs
from distcl.methods.esgr.replay import PooledTraining, new_portion, old_portion
from distcl.methods.footprint import Need, Scale
from distcl.methods.single_network import SingleNetwork
from distcl.methods.workspace import Workspace
from distcl.randomness import Key, numpy_rng
from distcl.runtime.pool import Future
from distcl.training.supervised import ClassifierTraining

SHOWN = 16


class Esgr(SingleNetwork[EsgrConfig]):
    """Its state is the `network`, `exemplars/LABEL`, and `generator LABEL` for each group's first class."""

    def needs(self, scale: Scale) -> Iterator[Need]:
        yield from classifier_needs(self.config, self.inputs, scale, replays=True)
        if groups := self._groups(range(scale.new_classes)):
            size = len(groups[0])
            kept = 1 if self.config.generator.kind == "conditional" else scale.classes // size
            yield from generator_needs(self.config.generator, self.inputs.shape, size, kept)

    def prepare(self, task: Task, work: Workspace) -> None:
        for group in self._groups(task.classes):
            name = f"generator {group.start}"
            if name not in work.jobs and name not in self.borrowed:
                data = Split.join([task.train.of_class(label) for label in group])
                work.train(name, training_for(self.config.generator), self.config.generator, data, background=True)

    def learn(self, task: Task, work: Workspace) -> None:
        config, old = self.config, task.classes.start
        rng = numpy_rng(*work.key, "real")
        new = [task.train.of_class(label) for label in task.classes]
        real = [exemplars_of(self, label) for label in range(old)] + [each[rng.permutation(len(each))] for each in new]
        portions = [old_portion(config, self.state[f"exemplars/{c}"]["count"], len(real[c])) for c in range(old)]
        portions += [new_portion(config, len(images), old) for images in new]

        if any(portion.generated for portion in portions[old:]):
            self._collect_generators(task, work)
        generated = self._generate([*self.tasks, task.classes], [p.generated for p in portions], work.key)
        kept = [images[np.resize(np.arange(p.distinct), p.real)] for images, p in zip(real, portions)]
        data = Split.join(kept + generated)

        arguments = data, config.train, self.architecture, task.classes.stop, self.state.get("network"), config.dropout
        if old and config.balance == "v2" and config.variant != "reals":
            self.state["network"] = work.train("classifier", PooledTraining, old, *arguments).result()
        else:
            self.state["network"] = work.train("classifier", ClassifierTraining, *arguments).result()
        keep_exemplars(self, task, 0 if config.variant == "gens" else config.exemplars, config.selection, work.key)
        self._collect_generators(task, work)

    def pictures(self) -> dict[str, np.ndarray]:
        samples = self._generate(self.tasks, [SHOWN] * self.tasks[-1].stop, ("picture",))
        return {"samples": np.stack([split.images for split in samples])} if samples else {}

    def _groups(self, classes: range) -> list[range]:
        """The classes of a task that share a training job."""
        if self.config.variant == "reals":
            return []
        size = len(classes) if self.config.generator.kind == "conditional" else self.config.generator.group
        return [classes[start : start + size] for start in range(0, len(classes), size)]

    def _collect_generators(self, task: Task, work: Workspace) -> None:
        for group in self._groups(task.classes):
            name = f"generator {group.start}"
            self.state[name] = self.borrowed.get(name) or work.jobs[name].result()

    def _generate(self, tasks: list[range], counts: list[int], key: Key) -> list[Split]:
        """`counts[label]` images of each class, from all generators at once."""
        groups = [group for classes in tasks for group in self._groups(classes) if any(counts[c] for c in group)]
        drawn = self.pool.gather([self._sample(group, max(counts[c] for c in group), key) for group in groups])
        return [
            Split.of(images[: counts[label]], label)
            for group, samples in zip(groups, drawn)
            for label, images in zip(group, samples)
        ]

    def _sample(self, group: range, count: int, key: Key) -> Future:
        name = f"generator {group.start}"
        sampler = self.hosted(name, Sampler, self.config.generator, self.inputs.shape, name=name)
        return sampler.call("sample", count, (*key, "sample", group.start))
