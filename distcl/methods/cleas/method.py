"""A task of CLEAS, from the driver: search, then commit the winner."""

import logging
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional as F

from distcl.data.split import Task
from distcl.methods.base import Method
from distcl.methods.cleas.config import CleasConfig
from distcl.methods.cleas.controller import UNUSABLE, search
from distcl.methods.cleas.needs import cleas_needs, step_work
from distcl.methods.cleas.network import Addition, Candidate, Choice, SharedNetwork
from distcl.methods.cleas.rollouts import Numbered, Rollouts, Winner
from distcl.methods.cleas.trained import trained_network
from distcl.methods.shared.footprint import Need, Scale
from distcl.methods.shared.predictor import Member, Predictor
from distcl.methods.state import Entries
from distcl.runtime.requests import Recipe
from distcl.training.workspace import Workspace

log = logging.getLogger(__name__)


class Cleas(Method[CleasConfig]):
    additions = Entries("network/{}", Addition)
    """By task. None is ever replaced."""

    def needs(self, scale: Scale) -> Iterator[Need]:
        return cleas_needs(self.config, self.inputs.shape, scale)

    @property
    def step_work(self) -> int:
        return step_work(self.config, self.inputs.shape)

    def learn(self, task: Task, work: Workspace) -> None:
        shared = SharedNetwork(self.config, self.inputs.shape)
        for earlier in range(task.index):
            shared.commit(self.additions[earlier])
        if task.index:
            winner, steps = self._search(shared, task, work), self.config.final_steps
        else:
            winner, steps = (0, shared.first_candidate()), self.config.first_steps
        _, candidate = winner
        for depth, choice in enumerate(candidate):
            for name, value in (("reused", len(choice.reused)), ("new", choice.added), ("kernel", choice.kernel)):
                work.record(f"layer {depth}", name, value)
        taken = ", ".join(f"{len(choice.reused)} + {choice.added}" for choice in candidate)
        log.info("task %d: reused + new neurons in each layer are %s", task.index, taken)
        job = work.train("network", Winner, shared, self.inputs, task.train, winner, steps)
        self.additions[task.index] = job.result()

    def predictor(self, task: int | None) -> Predictor:
        assert task is not None
        additions = [self.additions[index] for index in range(task + 1)]
        other_classes = self.tasks[task].start, self.tasks[-1].stop - self.tasks[task].stop
        member = Member(Recipe(trained_network, self.config, self.inputs, *additions))
        return Predictor([member], lambda outputs: F.pad(outputs[0], other_classes, value=-torch.inf))

    def _search(self, shared: SharedNetwork, task: Task, work: Workspace) -> Numbered:
        config = self.config
        rollouts = self.pool.host(Rollouts, work.key, shared, self.inputs, task.train)

        def reward(first: int, actions: np.ndarray) -> list[float]:
            if work.skips("candidates"):
                return [UNUSABLE] * len(actions)
            # The controller is keyed, so a resumed search asks the same questions and finds the answers here.
            rewards = work.load(f"rewards {first}", list[float])
            if rewards is None:
                candidates = [(number, decode(string, shared)) for number, string in enumerate(actions, first)]
                usable = [(number, each) for number, each in candidates if all(choice.width for choice in each)]
                size = config.group_size
                groups = [usable[start : start + size] for start in range(0, len(usable), size)]
                accuracies = [accuracy for group in rollouts.map(Rollouts.accuracies, groups) for accuracy in group]
                rewards = [UNUSABLE] * len(candidates)
                for (number, candidate), accuracy in zip(usable, accuracies):
                    rewards[number - first] = accuracy - config.alpha * sum(choice.added for choice in candidate)
                    work.record("search", "reward", rewards[number - first], number)
                work.save(f"rewards {first}", rewards)
            work.progress("candidates", first + len(actions), config.candidates)
            return rewards

        actions, rewards = search(config, shared.widths, work.key, reward)
        if (rewards == UNUSABLE).all():
            return len(rewards), decode(np.ones_like(actions[0]), shared)
        best = int(np.where(rewards == UNUSABLE, -np.inf, rewards).argmax())
        return best, decode(actions[best], shared)


def decode(actions: np.ndarray, shared: SharedNetwork) -> Candidate:
    """A kernel grows if more than half of the layer's neurons in play, used or not, vote for it."""
    ends = np.cumsum([width + shared.config.new for width in shared.widths])
    candidate = []
    for layer, old, kernel in zip(np.split(actions, ends[:-1]), shared.widths, shared.kernels):
        used, widen = layer & 1, layer >> 1
        candidate.append(Choice(np.flatnonzero(used[:old]), int(used[old:].sum()), kernel + int(widen.mean() > 0.5)))
    return candidate
