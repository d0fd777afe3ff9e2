"""A task's unfinished work: what checkpoints keep of it, its metrics, and its training jobs."""

import logging
import time
import typing
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
import torch

from distcl.common.randomness import Key
from distcl.runtime.pool import Future, Pool, Unit
from distcl.runtime.requests import Recipe
from distcl.store.serialisation import typed
from distcl.store.state import Metric, UnfinishedTask
from distcl.training.loop import Finished, Loop, Progress

log = logging.getLogger(__name__)

CURVE_POINTS = 100
"""Points that the metrics keep of a loss curve."""

P = ParamSpec("P")
R = TypeVar("R")
LoopClass = Callable[Concatenate[torch.device, Key, P], Loop[R]]


class Workspace:
    def __init__(
        self,
        seed: int,
        task: int,
        pool: Pool,
        slice_seconds: float,
        on_save: Callable[[], None] = lambda: None,
        has_this_data: Callable[[str | None], bool] = lambda fingerprint: False,
        on_progress: Callable[[float | None], None] = lambda seconds_left: None,
    ) -> None:
        self.key: Key = (seed, task)
        self.task, self.pool, self.slice_seconds, self.on_save = task, pool, slice_seconds, on_save
        self.on_progress = on_progress
        self.has_this_data = has_this_data
        """Whether a stored run with this fingerprint had the same images, tasks and hold-outs."""
        self.saved: dict[str, object] = {}
        self.jobs: dict[str, Future[Any]] = {}
        self._metrics: dict[tuple[str, str, int], float] = {}
        """By (unit, name, step), so that work done twice is recorded once."""
        self._started: dict[str, tuple[float, int]] = {}

    def save(self, name: str, value: object) -> None:
        """Keeps `value` until the task ends, through interruptions too. It must not change afterwards."""
        self.saved[name] = value
        self.on_save()

    def load(self, name: str, kind: type[R]) -> R | None:
        return typed(self.saved[name], kind) if name in self.saved else None

    def record(self, unit: str, name: str, value: float, step: int = 0) -> None:
        self._metrics[unit, name, step] = float(value)

    def metrics(self) -> list[Metric]:
        return [Metric(*key, value) for key, value in sorted(self._metrics.items())]

    def progress(self, name: str, done: int, total: int) -> None:
        _, left = self._pace(name, done, total)
        log.info("task %d, %s", self.task, name, extra={"progress": (done, total, left)})
        self.on_progress(left)

    def skips(self, name: str) -> bool:
        """Whether a loop on the driver that reports this `progress` may end early, as in a dry run."""
        return False

    def snapshot(self) -> UnfinishedTask:
        return UnfinishedTask(dict(self.saved), self.metrics())

    def restore(self, snapshot: UnfinishedTask) -> None:
        self.saved = dict(snapshot.saved)
        self._metrics = {(unit, name, step): value for unit, name, step, value in snapshot.metrics}

    def train(self, name: str, loop: LoopClass[P, R], /, *arguments: P.args, **keywords: P.kwargs) -> Future[R]:
        """Runs `loop(device, key, *arguments)` to its result, once, however often it is asked for."""
        return self._job(name, Recipe(loop, (*self.key, name), *arguments, **keywords), rank=())

    def train_in_background(
        self, name: str, loop: LoopClass[P, R], /, *arguments: P.args, **keywords: P.kwargs
    ) -> Future[R]:
        """As `train`. Such jobs yield to all other work, and among themselves go by task, then first come."""
        return self._job(name, Recipe(loop, (*self.key, name), *arguments, **keywords), (self.task, len(self.jobs)))

    def _pace(self, name: str, done: int, total: int) -> tuple[float, float | None]:
        """The seconds since the work first reported, and those that it has left."""
        since, first = self._started.setdefault(name, (time.monotonic(), done))
        spent = time.monotonic() - since
        return spent, spent * (total - done) / (done - first) if done > first else None

    def _job(self, name: str, recipe: Recipe[Loop[R]], rank: tuple[int, ...]) -> Future[R]:
        if name in self.jobs:
            return self.jobs[name]
        job = self.jobs[name] = Future[R](self.pool)
        if name in self.saved:
            job.set(typed(self.saved[name], _result_type(recipe.make)))
            return job
        loop = Unit(self.pool, recipe).placed(name, movable=True, rank=rank)
        if progress := self.load(f"{name}/progress", Progress):
            loop.reset(Loop.restore, progress)
        self._run_slice(name, loop, min(1.0, self.slice_seconds))
        return job

    def _run_slice(self, name: str, loop: Unit[Loop[R]], seconds: float) -> None:
        def arrived(outcome: Progress | Finished[R]) -> None:
            if isinstance(outcome, Finished):
                self._finish(name, outcome)
                return
            self.progress(name, len(outcome.losses), outcome.steps)
            loop.reset(Loop.restore, outcome)  # for any other worker that goes on with it
            loop.mark_last_copy_current()
            self.save(f"{name}/progress", outcome)
            # Short slices at first show progress early; longer ones cost less.
            self._run_slice(name, loop, min(2 * seconds, self.slice_seconds))

        loop.call(Loop.advance, seconds).on_result = arrived

    def _finish(self, name: str, outcome: Finished[R]) -> None:
        losses = outcome.losses
        self.progress(name, len(losses), len(losses))
        for steps in np.array_split(np.arange(len(losses)), min(CURVE_POINTS, len(losses))):
            self.record(name, "loss", losses[steps].mean(), int(steps[-1]))
        self.saved.pop(f"{name}/progress", None)
        self.save(name, outcome.result)
        self.jobs[name].set(outcome.result)


def _result_type(loop: Any) -> Any:
    """As the loop's `result` is annotated."""
    return typing.get_type_hints(loop.result).get("return", object)
