"""SEED from the driver: which expert learns a task, and the ensemble's vote."""

import logging
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from distcl.arrays import Weights
from distcl.data.split import Split, Task
from distcl.errors import InputError
from distcl.methods.base import Method
from distcl.methods.footprint import DOUBLE, FLOAT, Need, Scale, training_needs
from distcl.methods.seed.config import SeedConfig
from distcl.methods.seed.expert import Blueprint, Expert, ExpertTraining
from distcl.methods.workspace import Workspace
from distcl.models.backbones import Architecture
from distcl.models.classifier import Pipeline
from distcl.models.gaussians import Gaussians, Scorer
from distcl.randomness import numpy_rng, seeded
from distcl.runtime.pool import Future, Unit

log = logging.getLogger(__name__)


class Seed(Method[SeedConfig]):
    """Expert k is `network/k` on top of `network/shared`, and `gaussians/k` for the classes from task k on."""

    @cached_property
    def blueprint(self) -> Blueprint:
        architecture = Architecture.of(self.config, self.inputs)
        with seeded():
            most = len(architecture.build()) - 2
        if self.config.shared > most:
            raise InputError(f"method.shared: this {self.config.backbone} can share {most} stages at most")
        return Blueprint(self.config, architecture)

    def needs(self, scale: Scale) -> Iterator[Need]:
        config = self.config
        yield from training_needs(config, self.inputs, scale.new_classes, scale.images)
        if scale.classes > config.experts * scale.new_classes:
            yield from training_needs(config, self.inputs, scale.new_classes, scale.images, "finetune")
        entries = scale.classes * config.latent**2  # the first expert's alone; it whitens them in float64
        yield Need("the classes' Gaussians", "method.latent", FLOAT * entries, (FLOAT + 3 * DOUBLE) * entries)

    def prepare(self, task: Task, work: Workspace) -> None:
        if self.tasks and task.index < self.config.experts:  # these depend on the first expert alone
            self._train_new(task, work)

    def learn(self, task: Task, work: Workspace) -> None:
        config, full = self.config, task.index >= self.config.experts
        if not full:
            self._keep(task.index, self._train_new(task, work).result())
        experts = range(min(task.index + 1, config.experts))
        studies = self.pool.gather(
            [self._expert(k).call("study", task.train, full, full and config.carry) for k in experts]
        )
        chosen = self._choose([study["score"] for study in studies], work) if full else task.index
        work.record("selection", "expert", chosen)

        for k, study in enumerate(studies):
            old = self.state.get(f"gaussians/{k}")
            if old is None:
                self.state[f"gaussians/{k}"] = study["gaussians"]
            elif k != chosen:
                self.state[f"gaussians/{k}"] = [np.concatenate(pair) for pair in zip(old, study["gaussians"])]
            else:
                job = work.train(f"expert {k}", ExpertTraining, self.blueprint, task.train, self._weights(k), True)
                self._keep(k, job.result())
                self.state[f"gaussians/{k}"] = (
                    self._expert(k).call("follow", task.train, old, study["features"]).result()
                )

    def scores(self, images: Split, task: int | None) -> np.ndarray:
        experts, classes = self._voters(task)
        likelihoods = self.pool.gather([self._expert(k).call("log_likelihoods", images) for k in experts])
        return vote([torch.tensor(each) for each in likelihoods], classes, self.config.temperature).numpy()

    def module(self, task: int | None) -> nn.Module:
        experts, classes = self._voters(task)
        scorers = [Scorer(Gaussians(*map(torch.tensor, self.state[f"gaussians/{k}"]))) for k in experts]
        members = SideBySide(Pipeline(self.blueprint.build(self._weights(k)), scorers[k].at_once) for k in experts)
        return Pipeline(members, lambda likelihoods: vote(likelihoods, classes, self.config.temperature))

    def _voters(self, task: int | None) -> tuple[range, range]:
        """The experts that know the classes in question, and those classes."""
        experts = range(min(len(self.tasks) if task is None else task + 1, self.config.experts))
        return experts, range(self.tasks[-1].stop) if task is None else self.tasks[task]

    def _train_new(self, task: Task, work: Workspace) -> Future:
        start: Weights = {}
        if task.index:
            start = self._weights(0) if self.config.start == "copy" else self.state["network/shared"]
        arguments = self.blueprint, task.train, start, False
        return work.train(f"expert {task.index}", ExpertTraining, *arguments, background=True)

    def _choose(self, scores: list[float], work: Workspace) -> int:
        chosen = {
            "divergence": int(np.argmax(scores)),
            "random": int(numpy_rng(*work.key, "choice").integers(len(scores))),
            "round_robin": work.task % len(scores),
        }[self.config.choice]
        for k, score in enumerate(scores):
            work.record(f"expert {k}", "divergence", score)
        shown = ", ".join(f"{score:.1f}" for score in scores)
        log.info("task %d: the experts' divergences are %s; fine-tuning expert %d", work.task, shown, chosen)
        return chosen

    def _keep(self, k: int, weights: Weights) -> None:
        shared, self.state[f"network/{k}"] = self.blueprint.divide(weights)
        self.state.setdefault("network/shared", shared)

    def _weights(self, k: int) -> Weights:
        return self.state["network/shared"] | self.state[f"network/{k}"]

    def _expert(self, k: int) -> Unit:
        unit = self.hosted(f"network/{k}", Expert, self.blueprint, self.state["network/shared"], name=f"expert {k}")
        gaussians = self.state.get(f"gaussians/{k}")
        if gaussians is not None and not (unit.journal and unit.journal[0][1][0] is gaussians):
            unit.tell("know", gaussians, resets=True)
        return unit


class SideBySide(nn.ModuleList):
    def forward(self, images: Tensor) -> list[Tensor]:
        return [member(images) for member in self]


def vote(likelihoods: Sequence[Tensor], classes: range, temperature: float) -> Tensor:
    """The log of each class's mean probability over the experts that know it; −∞ outside `classes`.

    An expert's log-likelihoods [N, known] are for the last classes seen; the first expert knows them all.
    """
    seen = likelihoods[0].shape[1]
    ballots, voters = [], torch.zeros(len(classes))
    for known in likelihoods:
        first = seen - known.shape[1]
        unknown = max(0, first - classes.start)
        logits = known[:, classes.start + unknown - first : classes.stop - first] / temperature
        ballots.append(F.pad(logits.log_softmax(1), (unknown, 0), value=-torch.inf))
        voters = voters + (torch.arange(len(classes)) >= unknown)
    stacked = torch.stack(ballots)
    most = stacked.amax(0)
    mean = most + ((stacked - most).exp().sum(0) / voters).log()
    return F.pad(mean, (classes.start, seen - classes.stop), value=-torch.inf)
