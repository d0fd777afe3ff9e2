"""Random whole numbers that are the same on every device. A GPU gets those of many steps in one upload."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

STEPS_AHEAD = 50


class Draws:
    def __init__(self, device: torch.device) -> None:
        self.device, self.ahead = device, 1 if device.type == "cpu" else STEPS_AHEAD
        self._steps = range(0)

    def of(self, step: int, draw: Callable[[int], Sequence[np.ndarray]]) -> Sequence[Tensor]:
        """`draw(step)` on the device. Its vectors have the same lengths in every step."""
        if step not in self._steps:
            self._steps = range(step, step + self.ahead)
            drawn = [draw(each) for each in self._steps]
            self._lengths = [len(vector) for vector in drawn[0]]
            table = np.stack([np.concatenate(vectors, dtype=np.int64) for vectors in drawn])
            self._table = torch.from_numpy(table).to(self.device, non_blocking=True)
        return self._table[step - self._steps.start].split(self._lengths)
