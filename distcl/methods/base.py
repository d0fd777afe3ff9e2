"""What a method is: the half that runs on the driver, and decides."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import nn

from distcl import memory
from distcl.arrays import Tree, count_bytes, count_parameters
from distcl.data.split import Inputs, Split, Task
from distcl.errors import InputError
from distcl.methods.footprint import Need, Scale
from distcl.methods.workspace import Workspace
from distcl.plugins import import_own
from distcl.runtime.pool import Pool, Unit
from distcl.settings import MethodConfig

ConfigT = TypeVar("ConfigT", bound=MethodConfig)

TRUNK = "network/trunk"
"""The entry of the state in which the driver keeps a pretrained trunk."""
SHARD = 4096
"""Images in one call at inference. Fixed, so that results do not depend on the number of workers."""


class Method(ABC, Generic[ConfigT]):
    """All that a method knows is in `state`, whose entries are replaced and never changed.

    Entries under `network` count as parameters, and the rest as stored bytes. After an interruption
    `learn` starts again from the state that it first saw, and finds its progress in the workspace.
    """

    def __init__(self, config: ConfigT, inputs: Inputs, pool: Pool) -> None:
        self.config, self.inputs, self.pool = config, inputs, pool
        self.state: dict[str, Tree] = {}
        self.tasks: list[range] = []
        """The classes of each task learned so far."""
        self.borrowed: dict[str, Tree] = {}
        """The state of the run that the config's `loan` names."""
        self._hosted: dict[str, tuple[Tree, Unit]] = {}

    def needs(self, scale: Scale) -> Iterator[Need]:
        """The peaks in the method's use of memory. They follow from `config` and `inputs.shape` alone."""
        return iter(())

    def check_memory(self, classes: int, images: int, on_this_machine: bool, new_classes: int | None = None) -> None:
        """Raises `InputError` if the settings cannot fit in memory, before anything is allocated.

        There are `classes` at the run's end, and at most `images` and `new_classes` in a task. What the workers
        hold counts only if they compute in the RAM of this machine.
        """
        scale = Scale(classes, images, new_classes or 1, images // (new_classes or classes))
        for need in self.needs(scale):
            memory.require(need.size(on_this_machine), need.what, f"lower {need.keys}")

    def prepare(self, task: Task, work: Workspace) -> None:
        """May start work for a later task. Called for each of them, before every `learn`."""

    @abstractmethod
    def learn(self, task: Task, work: Workspace) -> None: ...

    @abstractmethod
    def scores(self, images: Split, task: int | None) -> np.ndarray:
        """Logits [N, classes seen]. `task` is None where task ids are withheld."""

    def module(self, task: int | None) -> nn.Module:
        """For export: one network from images [N, C, H, W], 0 to 1, to `scores`, or to those of the task's classes."""
        raise InputError(f"{self.config.name} cannot be exported")

    def pictures(self) -> dict[str, np.ndarray]:
        """Grids for the run folder and the report: uint8 [classes, examples, C, H, W], by name."""
        return {}

    def predict(self, images: Split, task: int | None = None) -> np.ndarray:
        """Probabilities [N, classes seen]; with a task, only its classes have any."""
        logits = torch.tensor(self.scores(images, task))
        if task is not None:
            logits[:, : self.tasks[task].start] = logits[:, self.tasks[task].stop :] = -torch.inf
        return logits.softmax(1).numpy()

    @property
    def parameters(self) -> int:
        return count_parameters([tree for name, tree in self.state.items() if name.startswith("network")])

    @property
    def stored_bytes(self) -> int:
        return count_bytes([tree for name, tree in self.state.items() if not name.startswith("network")])

    def hosted(self, entry: str, kind: type, *arguments: Any, name: str | None = None) -> Unit:
        """The unit `kind(device, *arguments, state[entry])`. It stays on the workers until the entry is replaced."""
        if entry not in self._hosted or self._hosted[entry][0] is not self.state[entry]:
            self._hosted[entry] = self.state[entry], self.pool.host(kind, *arguments, self.state[entry], name=name)
        return self._hosted[entry][1]


def in_shards(unit: Unit, method: str, images: Split, size: int = SHARD) -> np.ndarray:
    """Calls `method(shard)` on all workers, and joins the rows that it returns."""
    return np.concatenate(unit.map(method, [images[start : start + size] for start in range(0, len(images), size)]))


def create_method(config: MethodConfig, inputs: Inputs, pool: Pool) -> Method[Any]:
    kind = import_own(config.name) if config.is_own else pkgutil.resolve_name(config.implementation)
    return kind(config, inputs, pool)
