"""The worker's half of CLEAS: trains candidates, and the winner."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from distcl.common.arrays import read_only_tensor
from distcl.common.randomness import Key, numpy_rng
from distcl.data.inputs import Inputs
from distcl.data.split import Split
from distcl.methods.cleas.batched import Networks
from distcl.methods.cleas.network import Addition, Candidate, SharedNetwork
from distcl.models.backbones import Standardise
from distcl.models.classifier import infer
from distcl.training.loop import Loop
from distcl.training.optimizers import AdamW
from distcl.training.supervised import warm_cosine

Numbered = tuple[int, Candidate]
"""A candidate, and its number in the task, which keys its starting weights."""

EVALUATION_BATCH = 500


class Rollouts:
    """A task's images, and what all of its candidates have in common."""

    def __init__(self, device: torch.device, key: Key, shared: SharedNetwork, inputs: Inputs, data: Split) -> None:
        self.device, self.key, self.shared, self.config = device, key, shared, shared.config
        self.standardise = Standardise(inputs).to(device)
        self.images = read_only_tensor(data.images, device)
        self.labels = torch.tensor(data.labels - data.labels.min(), device=device)
        self.classes = int(np.ptp(data.labels)) + 1
        self.everything = numpy_rng(*key, "holdout").permutation(len(data))
        held = math.ceil(self.config.holdout * len(data))
        self.held_out, self.training = self.everything[:held], self.everything[min(held, len(data) - 1) :]
        self.frozen = None
        if not self.config.kernels and shared.widths[0]:
            weight, bias = (torch.tensor(array, device=device) for array in shared.layers[0])

            def first_layer(images: Tensor) -> Tensor:
                return F.linear(self.standardise(images).flatten(1), weight.flatten(1), bias).relu_()

            self.frozen = F.pad(infer(first_layer, data.images, device), (0, 1))  # a zero for padded neurons

    @torch.no_grad()
    def accuracies(self, group: list[Numbered]) -> list[float]:
        """Trains candidates as one model, and tries them on the held-out images."""
        with torch.enable_grad():
            training = Training(self.device, (*self.key, f"candidate {group[0][0]}"), self, group, self.config.steps)
            training.finish()
        right = torch.zeros(len(group), device=self.device)
        for rows in torch.tensor(self.held_out, device=self.device).split(EVALUATION_BATCH):
            right += (training.logits(rows).argmax(1) == self.labels[rows]).sum(1)
        return [count / len(self.held_out) for count in right.tolist()]


class Training(Loop[Addition]):
    """All candidates of a task see the same batches, whichever group they are in."""

    def __init__(self, device: torch.device, key: Key, task: Rollouts, group: list[Numbered], steps: int) -> None:
        super().__init__(device, key)
        self.task, self.config, self.steps, self.rows = task, task.config, steps, task.training
        starts = [task.shared.network(c, task.classes, numpy_rng(*task.key, "start", number)) for number, c in group]
        self.model = self.networks = Networks(starts, task.shared.kernels).to(device)
        reused = [torch.tensor(candidate[0].reused) for _, candidate in group]
        self.reused = pad_sequence(reused, batch_first=True, padding_value=task.shared.widths[0]).to(device)
        parameters = [parameter for parameter in self.model.parameters() if parameter.numel()]
        self.optimizers = [AdamW(parameters, self.config.weight_decay)]
        self._epoch, self._order = -1, torch.empty(0)

    def logits(self, rows: Tensor) -> Tensor:
        known = None
        if self.task.frozen is not None:
            outputs = self.task.frozen.index_select(0, rows).T.contiguous()
            known = outputs.index_select(0, self.reused.flatten()).view(*self.reused.shape, len(rows))
        images = self.task.images.index_select(0, rows)
        images = self.task.standardise(images if images.is_floating_point() else images / 255)
        return self.model(images.transpose(0, 1) if self.config.kernels else images.flatten(1).T, known)

    def loss(self, rows: Tensor) -> Tensor:
        """The sum of the candidates' mean losses."""
        logits = self.logits(rows)
        return F.cross_entropy(logits, self.task.labels[rows].expand(len(logits), -1), reduction="sum") / len(rows)

    def step(self, index: int) -> Tensor:
        size = min(self.config.batch_size, len(self.rows))
        epoch, position = divmod(index, len(self.rows) // size)
        if epoch != self._epoch:
            order = numpy_rng(*self.task.key, "epoch", epoch).permutation(self.rows)
            self._epoch, self._order = epoch, torch.tensor(order, device=self.device)
        rows = self._order[position * size : (position + 1) * size]
        factor = warm_cosine(index, self.steps) if self.config.schedule == "cosine" else 1
        return self.descend(self.loss, [rows], self.optimizers[0], self.config.lr * factor)

    def result(self) -> Addition:
        """Of the group's first candidate."""
        return self.task.shared.addition(self.networks.unpack(0))


class Winner(Training):
    """Trains one candidate again from its start, so that no rollout has to keep or send its weights."""

    def __init__(
        self,
        device: torch.device,
        key: Key,
        shared: SharedNetwork,
        inputs: Inputs,
        data: Split,
        winner: Numbered,
        steps: int,
    ) -> None:
        task = Rollouts(device, key[:-1], shared, inputs, data)
        super().__init__(device, key, task, [winner], steps or shared.config.steps)
        self.rows = task.everything if steps else task.training
