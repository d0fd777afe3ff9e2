"""Randomness keyed by the work (seed, task, unit, step), never by the worker or by what ran before."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

Key = tuple[int | str, ...]


def seed_of(*key: int | str) -> int:
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def numpy_rng(*key: int | str) -> np.random.Generator:
    """A stream that is the same on every device."""
    return np.random.default_rng(seed_of(*key))


def reseed(device: torch.device, *key: int | str) -> None:
    """Keys torch's own streams, which initialisation, dropout and augmentation draw from."""
    torch.default_generator.manual_seed(seed_of(*key))
    if device.type == "cuda":
        torch.cuda.manual_seed(seed_of(*key))


def gpus_among(device: torch.device) -> list[torch.device]:
    """As `torch.random.fork_rng` wants them."""
    return [device] if device.type == "cuda" else []


@contextmanager
def seeded(*key: int | str) -> Iterator[None]:
    """Keys torch's CPU stream inside the block, and puts it back afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed_of(*key))
        yield
