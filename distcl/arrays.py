"""State travels and is stored as trees of NumPy arrays; tensors exist only where work is done."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

Tree = Any
"""Nested dicts (with text keys) and lists of arrays and JSON values. Never changed once it is made."""
Weights = dict[str, np.ndarray]


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    if isinstance(tree, dict):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [map_leaves(function, value) for value in tree]
    return function(tree)


def arrays_in(tree: Tree) -> Iterator[np.ndarray]:
    if isinstance(tree, np.ndarray):
        yield tree
    elif isinstance(tree, dict | list | tuple):
        for value in tree.values() if isinstance(tree, dict) else tree:
            yield from arrays_in(value)


def to_numpy(tree: Tree) -> Tree:
    """A copy that later training cannot change."""
    return map_leaves(lambda x: x.detach().cpu().numpy().copy() if torch.is_tensor(x) else x, tree)


def to_torch(tree: Tree, device: torch.device) -> Tree:
    """A copy that may be changed."""
    return map_leaves(lambda x: torch.tensor(x, device=device) if isinstance(x, np.ndarray) else x, tree)


def weights_of(module: nn.Module) -> Weights:
    return to_numpy(module.state_dict())


def load_weights(module: nn.Module, weights: Weights) -> None:
    module.load_state_dict(to_torch(weights, torch.device("cpu")))


def count_parameters(tree: Tree) -> int:
    """Floating-point entries, which include batch-norm statistics."""
    return sum(array.size for array in arrays_in(tree) if array.dtype.kind == "f")


def count_bytes(tree: Tree) -> int:
    return sum(array.nbytes for array in arrays_in(tree))
