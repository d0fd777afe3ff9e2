"""The cores that this process may use, and work spread over its threads."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

SPINS = 20_000
"""How often an idle OpenMP thread looks for work before it sleeps. The usual 300,000 starve a busy machine."""

Item = TypeVar("Item")
R = TypeVar("R")


def usable_cores() -> int:
    """Slurm, `taskset` and containers allow fewer than the machine has."""
    import joblib

    return joblib.cpu_count()


def spin_briefly() -> None:
    """It must come before torch is imported, and is passed on to the workers."""
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", str(SPINS))


def map_on_threads(function: Callable[[Item], R], items: Sequence[Item], threads: int) -> list[R]:
    """Each thread gets one share of the items, since handing over a small image costs as much as decoding it."""
    size = math.ceil(len(items) / threads) or 1
    shares = [items[start : start + size] for start in range(0, len(items), size)]
    with ThreadPoolExecutor(threads) as executor:
        return list(chain.from_iterable(executor.map(lambda share: list(map(function, share)), shares)))
