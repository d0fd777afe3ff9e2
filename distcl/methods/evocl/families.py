"""How `weighted` divides a generation's children among layers and batches, and the noise that each child gets."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

SHARE_POWER = 2 / 3
"""A layer's share of the children grows with its outputs to this power."""


class Family(NamedTuple):
    """The children that mutate one layer, and are scored on one batch."""

    batch: int
    layer: int
    children: range
    """Their numbers in the generation."""


class Chunk(NamedTuple):
    """Children of one family that are scored in one pass."""

    family: Family
    members: range
    """Their positions in the family."""


def plan_chunks(families: list[Family], size: int) -> list[Chunk]:
    """The costliest come first, so that dealing them out in turn gives every worker about the same work."""
    chunks = []
    for family in families:
        members = range(len(family.children))
        chunks += [Chunk(family, members[start : start + size]) for start in members[::size]]
    return sorted(chunks, key=lambda chunk: (chunk.family.layer, -len(chunk.members)))


def plan_families(offspring: int, outputs: list[int]) -> list[Family]:
    """`outputs`: each layer's. Once a batch has all the children that it can use, more bring more batches."""
    batches = math.ceil(offspring / sum(map(hadamard_size, outputs)))
    families, first = [], 0
    for batch in range(batches):
        for layer, count in enumerate(share_out((offspring + batch) // batches, outputs)):
            families.append(Family(batch, layer, range(first, first + count)))
            first += count
    return families


def share_out(children: int, outputs: list[int]) -> list[int]:
    """How many children mutate each layer: at least one, and no more than its noises can be orthogonal."""
    counts, most = [1] * len(outputs), [hadamard_size(size) for size in outputs]
    for _ in range(min(children, sum(most)) - len(outputs)):
        unfilled = (layer for layer in range(len(outputs)) if counts[layer] < most[layer])
        counts[max(unfilled, key=lambda layer: outputs[layer] ** SHARE_POWER / (counts[layer] + 0.5))] += 1
    return counts


def hadamard_size(columns: int) -> int:
    """The side of the smallest Sylvester Hadamard matrix that has so many columns."""
    return 1 << (columns - 1).bit_length()


def draw_signs(rng: np.random.Generator, count: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """For `orthogonal_signs`: distinct rows of a Hadamard matrix, and a bit for each of its first `size` columns."""
    return rng.permutation(hadamard_size(size))[:count], rng.integers(2, size=size, dtype=np.uint8)


def orthogonal_signs(rows: Tensor, flips: Tensor) -> Tensor:
    """[rows, flips] of ±1: those rows of a Hadamard matrix, with the columns turned over whose bit is set.

    Each row is as random as independent signs are, but no two rows tell the same, and all rows tell everything.
    """
    # Entry (r, c) is the parity of r & c. Splitting their bits makes a row the outer product of two short ones.
    side = hadamard_size(len(flips))
    stride = hadamard_size(math.ceil(math.sqrt(side)))
    small = _hadamard(stride, rows.device)
    coarse, fine = small[rows // stride, : side // stride], small[rows % stride]
    return (coarse[:, :, None] * fine[:, None]).flatten(1)[:, : len(flips)] * (1.0 - 2 * flips)


@cache
def _hadamard(side: int, device: torch.device) -> Tensor:
    parity = np.bitwise_count(np.arange(side)[:, None] & np.arange(side)) & 1
    return torch.tensor(1 - 2 * parity.astype(np.float32), device=device)
