"""The cores that this process may use, and work spread over its threads."""

import math
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import TypeVar

Item = TypeVar("Item")
R = TypeVar("R")


def usable_cores() -> int:
    """Slurm and `taskset` allow fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_on_threads(function: Callable[[Item], R], items: Sequence[Item], threads: int) -> list[R]:
    """Each thread gets one share of the items, since handing over a small image costs as much as decoding it."""
    size = math.ceil(len(items) / threads) or 1
    shares = [items[start : start + size] for start in range(0, len(items), size)]
    with ThreadPoolExecutor(threads) as executor:
        return list(chain.from_iterable(executor.map(lambda share: list(map(function, share)), shares)))
