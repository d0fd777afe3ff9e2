"""One update by gradient descent, and its replay as a CUDA graph.

A small network's update is hundreds of kernels that each take less time to run than Python takes to launch them.
A graph launches them all at once.
"""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from distcl.common.memory import without_garbage_collection
from distcl.training.optimizers import Optimizer

Loss = Callable[..., Tensor]
"""A function of a batch's tensors."""

SWITCH = "DISTCL_CUDA_GRAPHS"
"""Set to 0, it turns graphs off."""
WARM_UP_UPDATES = 2
"""Run before a capture, so that the optimiser's moments and the libraries' workspaces exist."""


def update(loss_of: Loss, batch: Sequence[Tensor], optimizer: Optimizer, lr: float | Tensor, clip: float) -> Tensor:
    """Returns the loss before the update."""
    loss = loss_of(*batch)
    for parameter in optimizer.parameters:
        parameter.grad = None
    loss.backward(inputs=optimizer.parameters)
    if clip:
        nn.utils.clip_grad_norm_(optimizer.parameters, clip)
    optimizer.step(lr)
    return loss.detach()


def can_replay(*owners: object) -> bool:
    """A user's code may branch on a value or on a counter, and a graph would silently repeat its first branch."""
    if os.environ.get(SWITCH) == "0":
        return False
    return all(type(owner).__module__.startswith(("torch.", "distcl.")) for owner in owners)


class Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    batch: list[Tensor]
    """Where the graph reads its inputs."""
    loss: Tensor


class GraphedUpdates:
    """`update`, with a graph for each loss and shape of batch. A loss may read only tensors, not Python's state."""

    def __init__(self, device: torch.device) -> None:
        self.lr = torch.zeros((), device=device)
        self.stream, self.memory = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()
        self.warmed: dict[Hashable, int] = {}
        self.recordings: dict[Hashable, Recording] = {}

    def __call__(self, loss_of: Loss, batch: Sequence[Tensor], optimizer: Optimizer, lr: float, clip: float) -> Tensor:
        self.lr.fill_(lr)
        kind = (loss_of.__name__, *(tensor.shape for tensor in batch))
        if self.warmed.get(kind, 0) < WARM_UP_UPDATES:
            self.warmed[kind] = self.warmed.get(kind, 0) + 1
            with self._on_own_stream():
                return update(loss_of, batch, optimizer, self.lr, clip)
        if kind not in self.recordings:
            self.recordings[kind] = self._record(loss_of, batch, optimizer, clip)
        recording = self.recordings[kind]
        for place, tensor in zip(recording.batch, batch):
            place.copy_(tensor)
        recording.graph.replay()
        return recording.loss.clone()

    def _record(self, loss_of: Loss, batch: Sequence[Tensor], optimizer: Optimizer, clip: float) -> Recording:
        graph, places = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in batch]
        # Freeing an earlier graph would break the capture.
        with without_garbage_collection(), torch.cuda.graph(graph, self.memory, self.stream):
            loss = update(loss_of, places, optimizer, self.lr, clip)
        return Recording(graph, places, loss)

    @contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        """Workspaces belong to a stream, and the default stream cannot be captured."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            yield
        torch.cuda.current_stream().wait_stream(self.stream)
