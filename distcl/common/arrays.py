"""State travels and is stored as read-only NumPy arrays; tensors exist only where work is done."""

import warnings
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

Weights = dict[str, np.ndarray]

CPU = torch.device("cpu")


def array_of(tensor: Tensor) -> np.ndarray:
    """A copy that later training cannot change."""
    array = tensor.detach().cpu().numpy().copy()
    array.flags.writeable = False
    return array


def arrays_of(tensors: Mapping[str, Tensor]) -> Weights:
    return {name: array_of(tensor) for name, tensor in tensors.items()}


def tensors_of(arrays: Mapping[str, np.ndarray], device: torch.device = CPU) -> dict[str, Tensor]:
    """Copies that may be changed."""
    return {name: torch.tensor(array, device=device) for name, array in arrays.items()}


def read_only_tensor(array: np.ndarray, device: torch.device) -> Tensor:
    """On a CPU it shares the array's memory, so nothing may write to it."""
    with warnings.catch_warnings(action="ignore"):  # torch warns that it cannot enforce that
        return torch.from_numpy(array).to(device)


def weights_of(module: nn.Module) -> Weights:
    return arrays_of(module.state_dict())


def load_weights(module: nn.Module, weights: Weights) -> None:
    module.load_state_dict(tensors_of(weights))
