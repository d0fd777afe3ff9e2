"""AdamW and SGD, on torch's fused kernels.

Torch's own optimiser classes import its compiler, which takes longer than a small run trains.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from distcl.common.arrays import Weights, arrays_of

MOMENTUM = 0.9


class Optimizer(ABC):
    def __init__(self, parameters: Iterable[Tensor], weight_decay: float = 0.0) -> None:
        self.weight_decay = weight_decay
        self.parameters: list[Tensor] = []
        self.moments: dict[Tensor, dict[str, Tensor]] = {}
        self._groups: list[tuple[list[Tensor], float]] = []
        self.add(parameters)

    def add(self, parameters: Iterable[Tensor], lr_factor: float = 1.0) -> None:
        group = list(parameters)
        self.parameters += group
        self._groups.append((group, lr_factor))

    @torch.no_grad()
    def step(self, lr: float | Tensor) -> None:
        """Moves each parameter that has a gradient."""
        for group, factor in self._groups:
            gradients = {parameter: parameter.grad for parameter in group if parameter.grad is not None}
            if gradients:
                self._move(list(gradients), list(gradients.values()), lr if factor == 1 else lr * factor)

    def saved(self) -> list[Weights]:
        """Each parameter's moments; none if it has yet to move."""
        return [arrays_of(self.moments.get(parameter, {})) for parameter in self.parameters]

    def restore(self, saved: list[Weights]) -> None:
        self.moments = {
            parameter: {name: _like(parameter, value) for name, value in moments.items()}
            for parameter, moments in zip(self.parameters, saved)
            if moments
        }

    @abstractmethod
    def _move(self, parameters: list[Tensor], gradients: list[Tensor], lr: float | Tensor) -> None: ...

    def _all(self, moment: str, parameters: list[Tensor], is_scalar: bool = False) -> list[Tensor]:
        """A moment starts at zero."""
        found = []
        for parameter in parameters:
            moments = self.moments.setdefault(parameter, {})
            if moment not in moments:
                moments[moment] = torch.zeros((), device=parameter.device) if is_scalar else torch.zeros_like(parameter)
            found.append(moments[moment])
        return found


class AdamW(Optimizer):
    def __init__(
        self, parameters: Iterable[Tensor], weight_decay: float = 0.0, betas: tuple[float, float] = (0.9, 0.999)
    ) -> None:
        super().__init__(parameters, weight_decay)
        self.betas = betas

    def _move(self, parameters: list[Tensor], gradients: list[Tensor], lr: float | Tensor) -> None:
        adamw(
            parameters,
            gradients,
            exp_avgs=self._all("exp_avg", parameters),
            exp_avg_sqs=self._all("exp_avg_sq", parameters),
            max_exp_avg_sqs=[],
            state_steps=self._all("step", parameters, is_scalar=True),
            lr=lr,
            beta1=self.betas[0],
            beta2=self.betas[1],
            weight_decay=self.weight_decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
            fused=True,
        )


class Sgd(Optimizer):
    def _move(self, parameters: list[Tensor], gradients: list[Tensor], lr: float | Tensor) -> None:
        sgd(
            parameters,
            gradients,
            [*self._all("momentum_buffer", parameters)],
            lr=lr,
            momentum=MOMENTUM,
            weight_decay=self.weight_decay,
            dampening=0,
            nesterov=False,
            maximize=False,
            fused=True,
        )


def _like(parameter: Tensor, value: np.ndarray) -> Tensor:
    """Fused kernels need a moment to be laid out as its parameter is."""
    tensor = torch.tensor(value, device=parameter.device)
    return torch.empty_like(parameter).copy_(tensor) if tensor.shape == parameter.shape else tensor
