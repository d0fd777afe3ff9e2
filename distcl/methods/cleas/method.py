"""A task of CLEAS, from the driver: search, then commit the winner."""

import logging
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from distcl.arrays import Tree
from distcl.data.split import Split, Task
from distcl.methods.base import Method, in_shards
from distcl.methods.cleas.config import CleasConfig
from distcl.methods.cleas.controller import UNUSABLE, search
from distcl.methods.cleas.needs import cleas_needs
from distcl.methods.cleas.network import Candidate, Choice, Shared
from distcl.methods.cleas.rollouts import Numbered, Rollouts, Winner
from distcl.methods.cleas.trained import Trained
from distcl.methods.footprint import Need, Scale
from distcl.methods.workspace import Workspace

log = logging.getLogger(__name__)


class Cleas(Method[CleasConfig]):
    """`network/TASK` holds what that task added, and is never replaced."""

    def needs(self, scale: Scale) -> Iterator[Need]:
        return cleas_needs(self.config, self.inputs.shape, scale)

    def learn(self, task: Task, work: Workspace) -> None:
        shared = Shared(self.config, self.inputs.shape)
        for earlier in range(task.index):
            shared.commit(self.state[f"network/{earlier}"])
        if task.index:
            winner, steps = self._search(shared, task, work), self.config.final_steps
        else:
            winner, steps = (0, shared.first_candidate()), self.config.first_steps
        for depth, choice in enumerate(winner[1]):
            for name, value in (("reused", len(choice.reused)), ("new", choice.added), ("kernel", choice.kernel)):
                work.record(f"layer {depth}", name, value)
        taken = ", ".join(f"{len(choice.reused)} + {choice.added}" for choice in winner[1])
        log.info("task %d: reused + new neurons in each layer are %s", task.index, taken)
        job = work.train("network", Winner, shared, self.inputs, task.train, winner, steps)
        self.state[f"network/{task.index}"] = job.result()

    def scores(self, images: Split, task: int | None) -> np.ndarray:
        assert task is not None
        earlier: Tree = [self.state[f"network/{index}"] for index in range(task)]
        unit = self.hosted(f"network/{task}", Trained, self.config, self.inputs, earlier)
        scores = np.full((len(images), self.tasks[-1].stop), -np.inf, np.float32)
        scores[:, self.tasks[task].start : self.tasks[task].stop] = in_shards(unit, "logits", images)
        return scores

    def module(self, task: int | None) -> nn.Module:
        *earlier, own = (self.state[f"network/{index}"] for index in range((task or 0) + 1))
        return Trained(torch.device("cpu"), self.config, self.inputs, earlier, own).module

    def _search(self, shared: Shared, task: Task, work: Workspace) -> Numbered:
        config = self.config
        rollouts = self.pool.host(Rollouts, work.key, shared, self.inputs, task.train)

        def reward(first: int, actions: np.ndarray) -> list[float]:
            # The controller is keyed, so a resumed search asks the same questions and finds the answers here.
            if (rewards := work.saved.get(f"rewards {first}")) is None:
                candidates = [(number, decode(string, shared)) for number, string in enumerate(actions, first)]
                usable = [each for each in candidates if all(choice.width for choice in each[1])]
                groups = [usable[start : start + config.group] for start in range(0, len(usable), config.group)]
                accuracies = [accuracy for group in rollouts.map("accuracies", groups) for accuracy in group]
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


def decode(actions: np.ndarray, shared: Shared) -> Candidate:
    """A kernel grows if more than half of the layer's neurons in play, used or not, vote for it."""
    ends = np.cumsum([width + shared.config.new for width in shared.widths])
    return [
        Choice(np.flatnonzero(layer[:old] & 1), int((layer[old:] & 1).sum()), kernel + int((layer >> 1).mean() > 0.5))
        for layer, old, kernel in zip(np.split(actions, ends[:-1]), shared.widths, shared.kernels)
    ]
