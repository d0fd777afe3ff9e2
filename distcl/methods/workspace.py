"""A task's unfinished work: what checkpoints keep of it, its metrics, and its training jobs."""

import logging
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from distcl.arrays import Tree
from distcl.randomness import Key
from distcl.runtime.pool import Future, Pool, Unit
from distcl.training.loop import Loop

log = logging.getLogger(__name__)

CURVE_POINTS = 100
"""Points that the metrics keep of a loss curve."""


class Workspace:
    def __init__(
        self,
        seed: int,
        task: int,
        pool: Pool,
        slice_seconds: float,
        on_save: Callable[[], None] = lambda: None,
    ) -> None:
        self.key: Key = (seed, task)
        self.task, self.pool, self.slice_seconds, self.on_save = task, pool, slice_seconds, on_save
        self.saved: dict[str, Tree] = {}
        self.metrics: dict[tuple[str, str, int], float] = {}
        """By (unit, name, step), so that work done twice is recorded once."""
        self.jobs: dict[str, Future] = {}
        self._started: dict[str, tuple[float, int]] = {}

    def save(self, name: str, value: Tree) -> None:
        """Keeps `value` in `saved` until the task ends, through interruptions too."""
        self.saved[name] = value
        self.on_save()

    def record(self, unit: str, name: str, value: float, step: int = 0) -> None:
        self.metrics[unit, name, step] = float(value)

    def rows(self) -> list[list[Any]]:
        return [[*key, value] for key, value in sorted(self.metrics.items())]

    def progress(self, name: str, done: int, total: int) -> None:
        since, first = self._started.setdefault(name, (time.monotonic(), done))
        left = (time.monotonic() - since) * (total - done) / (done - first) if done > first else None
        log.info("task %d, %s", self.task, name, extra={"progress": (done, total, left)})

    def train(self, name: str, loop: type[Loop], *arguments: Any, background: bool = False) -> Future:
        """Runs `loop(device, key, *arguments)` to its result, once, however often it is asked for.

        Background jobs yield to all other work, and among themselves go by task, then first come.
        """
        if name in self.jobs:
            return self.jobs[name]
        job = self.jobs[name] = Future(self.pool)
        if name in self.saved:
            job.set(self.saved[name])
            return job
        rank = (self.task, len(self.jobs)) if background else ()
        unit = self.pool.host(loop, (*self.key, name), *arguments, name=name)
        self._advance(job, name, unit, rank, min(1.0, self.slice_seconds))
        return job

    def _advance(self, job: Future, name: str, unit: Unit, rank: tuple[int, ...], seconds: float) -> None:
        def arrived(progress: Tree) -> None:
            losses = progress["losses"]
            self.progress(name, len(losses), progress["steps"])
            if "result" not in progress:
                self.save(f"{name}/progress", progress)
                # Short slices at first show progress early; longer ones cost less.
                self._advance(job, name, unit, rank, min(2 * seconds, self.slice_seconds))
                return
            for steps in np.array_split(np.arange(len(losses)), min(CURVE_POINTS, len(losses))):
                self.record(name, "loss", losses[steps].mean(), int(steps[-1]))
            self.saved.pop(f"{name}/progress", None)
            self.save(name, progress["result"])
            job.set(progress["result"])

        progress = self.saved.get(f"{name}/progress")
        unit.call("advance", progress, seconds, anywhere=True, rank=rank).callback = arrived
