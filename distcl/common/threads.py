"""The cores that this process may use, and work spread over its threads."""

import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

SPINS = 1000
"""How often an idle OpenMP thread looks for work before it sleeps. On a busy machine it may share a core with the
thread that it waits for, and even 20,000, where 300,000 is usual, then make a small step ten times as long."""
TRIAL_ITEMS, LEAST_SECONDS = 2, 5e-4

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
    """The first few items show whether threads pay: with small images, they would only take turns at Python's lock."""
    results, quickest = [], math.inf
    for item in items[:TRIAL_ITEMS]:
        begun = time.perf_counter()
        results.append(function(item))
        quickest = min(quickest, time.perf_counter() - begun)
    if threads == 1 or quickest < LEAST_SECONDS:
        return results + list(map(function, items[TRIAL_ITEMS:]))
    with ThreadPoolExecutor(threads) as executor:
        return results + list(executor.map(function, items[TRIAL_ITEMS:]))
