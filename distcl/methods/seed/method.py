"""SEED from the driver: which expert learns a task, and the ensemble's vote."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from distcl.common.arrays import Weights
from distcl.common.randomness import numpy_rng, seeded
from distcl.data.split import Task
from distcl.errors import InputError
from distcl.methods.base import NetworkMethod
from distcl.methods.seed.config import SeedConfig
from distcl.methods.seed.expert import Expert, ExpertTraining, StoredGaussians, log_likelihoods, trained_network
from distcl.methods.shared.footprint import DOUBLE, FLOAT, Need, Scale, training_needs
from distcl.methods.shared.predictor import Member, Predictor
from distcl.methods.state import Entries, Entry
from distcl.runtime.pool import Future, Unit, gather
from distcl.runtime.requests import Recipe
from distcl.training.workspace import Workspace

log = logging.getLogger(__name__)


class Seed(NetworkMethod[SeedConfig]):
    shared_stages = Entry("network/shared", Weights)
    experts = Entries("network/{}", Weights)
    """Each one's own stages, which follow the shared ones."""
    gaussians = Entries("gaussians/{}", StoredGaussians)
    """Expert k's, of the classes from task k on."""

    def needs(self, scale: Scale) -> Iterator[Need]:
        config = self.config
        yield from training_needs(config, self.architecture, scale.new_classes, scale.images)
        if scale.classes > config.experts * scale.new_classes:
            yield from training_needs(config, self.architecture, scale.new_classes, scale.images, "finetune")
        entries = scale.classes * config.latent**2  # the first expert's alone; it whitens them in float64
        yield Need("the classes' Gaussians", "method.latent", FLOAT * entries, (FLOAT + 3 * DOUBLE) * entries)

    def prepare(self, task: Task, work: Workspace) -> None:
        if self.tasks and task.index < self.config.experts:  # these depend on the first expert alone
            self._train_new_expert(task, work)

    def learn(self, task: Task, work: Workspace) -> None:
        if task.index < self.config.experts:
            self._add_expert(task, work)
        else:
            self._finetune_an_expert(task, work)

    def predictor(self, task: int | None) -> Predictor:
        """The experts that know the classes in question vote among those classes."""
        classes = range(self.tasks[-1].stop) if task is None else self.tasks[task]
        voters = min(len(self.tasks) if task is None else task + 1, self.config.experts)
        members = [
            Member(self._network(k), Recipe(log_likelihoods, self.gaussians[k]), f"expert {k}") for k in range(voters)
        ]
        return Predictor(members, partial(vote, classes=classes, temperature=self.config.temperature))

    def _add_expert(self, task: Task, work: Workspace) -> None:
        self._keep(task.index, self._train_new_expert(task, work).result())
        work.record("selection", "expert", task.index)
        *of_earlier, of_new = gather(
            [self._expert(k).call(Expert.fit_gaussians, task.train) for k in range(task.index + 1)]
        )
        for k, fitted in enumerate(of_earlier):
            self.gaussians[k] = self.gaussians[k].join(fitted)
        self.gaussians[task.index] = of_new

    def _finetune_an_expert(self, task: Task, work: Workspace) -> None:
        is_lone = len(task.classes) == 1
        views = gather(
            [
                self._expert(k).call(Expert.compare_classes, task.train, self.gaussians[k] if is_lone else None)
                for k in range(self.config.experts)
            ]
        )
        chosen = self._choose([view.divergence for view in views], work)
        for k, view in enumerate(views):
            if k != chosen:
                self.gaussians[k] = self.gaussians[k].join(view.gaussians)

        start = self._weights(chosen)
        job = work.train(
            f"expert {chosen}", ExpertTraining, self.config, self.architecture, task.train, start, finetune=True
        )
        self._keep(chosen, job.result())
        refitted = self._expert(chosen).call(
            Expert.refit_gaussians, task.train, self.gaussians[chosen], views[chosen].features
        )
        self.gaussians[chosen] = refitted.result()

    def _train_new_expert(self, task: Task, work: Workspace) -> Future[Weights]:
        start: Weights = {}
        if task.index:
            start = self._weights(0) if self.config.start == "copy" else self.shared_stages
        elif self.config.shared:
            self._check_shared()
        name = f"expert {task.index}"
        return work.train_in_background(
            name, ExpertTraining, self.config, self.architecture, task.train, start, finetune=False
        )

    def _check_shared(self) -> None:
        with seeded():
            most = len(self.architecture.build()) - 2
        if self.config.shared > most:
            raise InputError(f"method.shared: this {self.config.backbone} can share {most} stages at most")

    def _choose(self, divergences: list[float], work: Workspace) -> int:
        chosen = {
            "divergence": int(np.argmax(divergences)),
            "random": int(numpy_rng(*work.key, "choice").integers(len(divergences))),
            "round_robin": work.task % len(divergences),
        }[self.config.choice]
        work.record("selection", "expert", chosen)
        for k, divergence in enumerate(divergences):
            work.record(f"expert {k}", "divergence", divergence)
        shown = ", ".join(f"{divergence:.1f}" for divergence in divergences)
        log.info("task %d: the experts' divergences are %s; fine-tuning expert %d", work.task, shown, chosen)
        return chosen

    def _keep(self, k: int, weights: Weights) -> None:
        """A weight's name begins with the number of its stage. Stage 0 only standardises."""
        shared = {name: value for name, value in weights.items() if int(name.split(".")[0]) <= self.config.shared}
        self.experts[k] = {name: value for name, value in weights.items() if name not in shared}
        if not self.tasks:
            self.shared_stages = shared

    def _weights(self, k: int) -> Weights:
        return self.shared_stages | self.experts[k]

    def _network(self, k: int) -> Recipe[nn.Module]:
        return Recipe(trained_network, self.config, self.architecture, self.shared_stages, self.experts[k])

    def _expert(self, k: int) -> Unit[Expert]:
        return self.pool.host(Expert, self.config, self._network(k)).placed(f"expert {k}")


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
