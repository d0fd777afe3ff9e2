"""What a method is: the half that runs on the driver, and decides."""

import copy
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np
import torch

from distcl.common import memory
from distcl.common.calibration import Calibration, Estimates
from distcl.common.plugins import import_own
from distcl.data.inputs import Inputs
from distcl.data.split import Split, Task
from distcl.errors import InputError
from distcl.methods.shared.footprint import Footprint, Need, Scale
from distcl.methods.shared.predictor import HostedMembers, Predictor
from distcl.methods.state import TRUNK, State, as_stored, trunk_in, with_types
from distcl.models.backbones import Architecture
from distcl.models.trunk import Trunk
from distcl.runtime.pool import Pool
from distcl.settings import MethodConfig, NetworkConfig, TrainConfig
from distcl.store.serialisation import arrays_in
from distcl.training.workspace import Workspace

ConfigT = TypeVar("ConfigT", bound=MethodConfig, covariant=True)
NetworkConfigT = TypeVar("NetworkConfigT", bound=NetworkConfig, covariant=True)


class Method(ABC, Generic[ConfigT]):
    """A way to learn one task after another. A subclass gives `learn`, and either `predictor` or `scores`.

    All that a method knows is in `state`, whose entries are replaced and never changed. Entries under `network`
    count as parameters, and the rest as stored bytes. After an interruption `learn` starts again from the state
    that it first saw, and finds its progress in the workspace.
    """

    def __init__(self, config: ConfigT, inputs: Inputs, pool: Pool) -> None:
        self.config, self.inputs, self.pool = config, inputs, pool
        self.state: State = {}
        self.trunk: Trunk | None = None
        """The run's pretrained model, which never changes."""
        self.tasks: list[range] = []
        """The classes of each task learned so far."""
        self.hosted_members = HostedMembers(pool)

    def needs(self, scale: Scale) -> Iterator[Need]:
        """The peaks in the method's use of memory. They follow from `config` and `inputs.shape` alone."""
        return iter(())

    @property
    def step_work(self) -> int:
        """About how many multiply-adds a training step's forward pass takes. It decides the workers' threads."""
        return 0

    def prepare(self, task: Task, work: Workspace) -> None:
        """May start work for a later task. Called for each of them, before every `learn`."""

    @abstractmethod
    def learn(self, task: Task, work: Workspace) -> None: ...

    def predictor(self, task: int | None) -> Predictor:
        """The model as it stands, for images of this task. `task` is None where task ids are withheld."""
        raise InputError(f"{self.config.name} needs `predictor` to be exported, and that or `scores` to be tested")

    def scores(self, images: Split, task: int | None) -> np.ndarray:
        """Logits [N, classes seen]."""
        predictor = self.predictor(task)
        outputs = self.hosted_members.outputs(task, predictor.members, images)
        return predictor.combine([torch.from_numpy(each) for each in outputs]).numpy()

    def pictures(self) -> dict[str, np.ndarray]:
        """Grids for the run folder and the report: uint8 [classes, examples, C, H, W], by name."""
        return {}

    @property
    def estimates(self) -> Estimates | None:
        """How it would do on new images, if its statistics can tell."""
        return None

    def calibration(self, measured: Calibration | None) -> Calibration | None:
        """That of its own estimates, or else the one `measured` on validation images."""
        return self.estimates.calibration if self.estimates else measured

    def regroup(self, groups: list[list[int]]) -> str | None:
        """Makes one class of each group of classes, and drops those in none. It says where these leave a trace."""
        raise InputError(
            f"{self.config.name} holds what it knows of all classes in shared weights, so it can rename a class but "
            "neither remove nor merge one. `lda`, the method of `photos`, can"
        )

    def predict(self, images: Split, task: int | None = None) -> np.ndarray:
        """Logits [N, classes seen]; with a task, the other tasks' classes have −∞."""
        logits = np.array(self.scores(images, task), np.float32)
        if task is not None:
            logits[:, : self.tasks[task].start] = logits[:, self.tasks[task].stop :] = -np.inf
        return logits

    def check(self, scale: Scale, on_this_machine: bool) -> None:
        """Raises `InputError` if the settings cannot fit in memory, before anything is allocated.

        What the workers hold counts only if they compute in the RAM of this machine.
        """
        for need in self.needs(scale):
            memory.require(need.size(on_this_machine), need.what, f"lower {need.keys}")

    @property
    def model(self) -> State:
        """All that a checkpoint keeps of the method."""
        trunk: State = {TRUNK: self.trunk} if self.trunk else {}
        return trunk | (as_stored(self.state) if self.config.is_own else self.state)

    @property
    def parameters(self) -> int:
        """Floating-point entries, which include batch-norm statistics."""
        networks = [value for name, value in self.state.items() if name.startswith("network")]
        if self.trunk:
            networks.append(self.trunk.frozen_weights)  # the others count in their trained form
        return sum(array.size for array in arrays_in(networks) if array.dtype.kind == "f")

    @property
    def stored_bytes(self) -> int:
        kept = [value for name, value in self.state.items() if not name.startswith("network")]
        return sum(array.nbytes for array in arrays_in(kept))

    @property
    def costs(self) -> dict[str, int]:
        return {"parameters": self.parameters, "stored_bytes": self.stored_bytes}


class NetworkMethod(Method[NetworkConfigT]):
    """A method built on one of the backbones, or on a pretrained model."""

    @cached_property
    def architecture(self) -> Architecture:
        trunk = None if self.config.learns_from_features else self.trunk
        return Architecture.of(self.config, self.inputs, trunk)

    def check(self, scale: Scale, on_this_machine: bool) -> None:
        output = Footprint.of(self.architecture).output if self.architecture.own else None
        if output and output != [self.config.latent]:
            remedy = f"set method.latent={output[0]}" if len(output) == 1 else "end it with nn.Flatten()"
            raise InputError(
                f"{self.config.backbone} gives {output} for an image, not [{self.config.latent}]: {remedy}"
            )
        super().check(scale, on_this_machine)

    @property
    def step_work(self) -> int:
        train = getattr(self.config, "train", TrainConfig())
        return train.batch_size * Footprint.of(self.architecture).multiply_adds


AnyMethod = Method[MethodConfig]


def create_method(config: MethodConfig, inputs: Inputs, pool: Pool, model: State, tasks: list[range]) -> AnyMethod:
    """The method as it was after these `tasks`. A user's own gets a copy of the `model`, which it might change."""
    kind = import_own(config.name) if config.is_own else pkgutil.resolve_name(config.implementation)
    method: AnyMethod = kind(config, inputs, pool)
    state = {name: value for name, value in model.items() if name != TRUNK}
    method.state = with_types(kind, copy.deepcopy(state) if config.is_own else state)
    method.trunk, method.tasks = trunk_in(model), list(tasks)
    return method
