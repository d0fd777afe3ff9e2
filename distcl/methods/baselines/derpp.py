"""DER++ (Buzzega et al., NeurIPS 2020): replay that also holds old images to the logits that they once had."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from distcl.data.split import Split
from distcl.methods.baselines.config import DerppConfig
from distcl.methods.baselines.replay import Replay, ReplayTraining


class DerppTraining(ReplayTraining):
    method: DerppConfig
    replays = 2

    @cached_property
    def stored(self) -> tuple[Tensor, Tensor]:
        """The reservoir's logits, and which of them are no padding."""
        logits, widths = self.reservoir.logits, self.reservoir.widths
        known = np.arange(logits.shape[1]) < widths[:, None]
        return torch.tensor(logits, device=self.device), torch.tensor(known, device=self.device)

    def loss(self, images: Tensor, rows: Tensor) -> Tensor:
        new, distilled, replayed = self.model(images).float().chunk(3)
        new_rows, distilled_rows, replayed_rows = rows.chunk(3)
        targets, known = (each[distilled_rows - self.new_images] for each in self.stored)
        errors = (distilled[:, : targets.shape[1]] - targets).square() * known
        return (
            F.cross_entropy(new, self.labels[new_rows])
            + self.method.alpha * errors.sum() / known.sum()
            + self.method.beta * F.cross_entropy(replayed, self.labels[replayed_rows])
        )


class Derpp(Replay):
    training = DerppTraining

    def logits_to_keep(self, images: Split) -> np.ndarray:
        return self.logits(images)
