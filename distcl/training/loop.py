"""The training loop of every method. It runs on a worker, in slices that any worker can continue."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from distcl.common.arrays import Weights, load_weights, weights_of
from distcl.common.randomness import Key, reseed
from distcl.errors import DivergedError
from distcl.store.serialisation import arrays_in
from distcl.training.optimizers import Optimizer
from distcl.training.updates import GraphedUpdates, Loss, can_replay, update

SYNC_STEPS = 50
"""Steps between looks at the losses on a GPU, where a look stalls the device."""
UNTIMED_STEPS = 2
"""The first steps compile kernels and allocate."""

R_co = TypeVar("R_co", covariant=True)


@dataclass(frozen=True)
class Progress:
    """All that another worker needs to go on."""

    model: Weights
    optimizers: list[list[Weights]]
    """For each optimiser and each of its parameters, the moments."""
    losses: np.ndarray
    """Of the steps taken."""
    steps: int
    """How many there will be in all."""


@dataclass(frozen=True)
class Finished(Generic[R_co]):
    result: R_co
    losses: np.ndarray


class Loop(ABC, Generic[R_co]):
    """A subclass builds its model and optimisers, and says what one step does.

    Torch's random streams are keyed before construction and before each step, so a subclass just draws.
    """

    model: nn.Module
    optimizers: list[Optimizer]
    steps: int

    def __init__(self, device: torch.device, key: Key) -> None:
        self.device, self.key = device, key
        self.done, self._losses = 0, np.empty(0, np.float32)
        self._graphs: GraphedUpdates | None = None
        reseed(device, *key)

    @abstractmethod
    def step(self, index: int) -> Tensor:
        """Takes step `index`, and returns its loss."""

    def descend(
        self, loss_of: Loss, batch: Sequence[Tensor], optimizer: Optimizer, lr: float, clip: float = 0.0
    ) -> Tensor:
        """Updates the optimiser's weights along `loss_of(*batch)`, and returns that loss.

        On CUDA the call may be recorded and replayed, so whatever changes from step to step must be in a tensor.
        """
        if self._graphs is None and self.device.type == "cuda" and can_replay(self, *self.model.modules()):
            self._graphs = GraphedUpdates(self.device)
        return (self._graphs or update)(loss_of, batch, optimizer, lr, clip)

    @abstractmethod
    def result(self) -> R_co:
        """What the finished loop gives. Its annotation says how to read it back from a checkpoint."""

    def advance(self, seconds: float) -> Progress | Finished[R_co]:
        """Goes on for about so long."""
        losses, deadline = [self._losses], time.monotonic() + seconds
        while self.done < self.steps:
            losses.append(self._run(SYNC_STEPS if self.device.type == "cuda" else 1))
            if time.monotonic() >= deadline:
                break
        self._losses = np.concatenate(losses)

        outcome = Finished(self.result(), self._losses) if self.done == self.steps else self._progress()
        if not all(np.isfinite(array).all() for array in arrays_in(outcome)):
            raise self._diverged("a weight is no longer finite", self.done - 1)
        return outcome

    def cut_short(self, seconds: float) -> tuple[Finished[R_co], float]:
        """For a dry run: the result after about so long, and the seconds that the remaining steps would take."""
        stride = SYNC_STEPS if self.device.type == "cuda" else 1
        losses = [self._run(max(stride, UNTIMED_STEPS))]
        begun, first = time.monotonic(), self.done
        while self.done < self.steps and time.monotonic() < begun + seconds:
            losses.append(self._run(stride))
        left = (time.monotonic() - begun) * (self.steps - self.done) / max(1, self.done - first)
        return Finished(self.result(), np.concatenate(losses)), left

    def restore(self, progress: Progress) -> None:
        load_weights(self.model, progress.model)
        for optimizer, moments in zip(self.optimizers, progress.optimizers):
            optimizer.restore(moments)
        self._losses, self.done = progress.losses, len(progress.losses)
        self._graphs = None  # they point to the old moments

    def finish(self) -> None:
        """Takes all remaining steps, for work that is too short to be worth a checkpoint."""
        while self.done < self.steps:
            self._run(SYNC_STEPS)

    def _run(self, count: int) -> np.ndarray:
        pending = []
        for index in range(self.done, min(self.done + count, self.steps)):
            reseed(self.device, *self.key, index)
            pending.append(self.step(index).detach().float())
        losses = torch.stack(pending).cpu().numpy()
        finite = np.isfinite(losses)
        if not finite.all():
            raise self._diverged(f"the loss became {losses[finite.argmin()]}", self.done + int(finite.argmin()))
        self.done += len(losses)
        return losses

    def _progress(self) -> Progress:
        moments = [optimizer.saved() for optimizer in self.optimizers]
        return Progress(weights_of(self.model), moments, self._losses, self.steps)

    def _diverged(self, what: str, step: int) -> DivergedError:
        _, task, name = self.key
        return DivergedError(f"{what} in task {task}, {name}, step {step}; try a lower learning rate")
