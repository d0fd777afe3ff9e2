"""Keeps a run's state as it advances, and puts it into the run's folder: as checkpoints, and at the end as results."""

import dataclasses
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import numpy as np

from distcl.data.scenarios import Scenario
from distcl.data.split import Task
from distcl.reporting.results import write_results
from distcl.runtime.pool import Pool
from distcl.runtime.timeline import Span, coarsened
from distcl.settings.config import Config
from distcl.store.checkpoints import Checkpoints
from distcl.store.migrations import FORMAT, Summary, is_same_data
from distcl.store.run_folder import RunFolder
from distcl.store.state import MODEL, RunState, TaskResult, TimelineRow, UnfinishedTask
from distcl.store.writer import CheckpointWriter
from distcl.training.workspace import Workspace

log = logging.getLogger(__name__)

SLICES_A_CHECKPOINT = 3


class Recorder:
    def __init__(
        self,
        config: Config,
        scenario: Scenario,
        state: RunState,
        folder: RunFolder,
        checkpoints: Checkpoints,
        pool: Pool,
    ) -> None:
        self.config, self.scenario, self.pool = config, scenario, pool
        self.folder, self.checkpoints, self.writer = folder, checkpoints, CheckpointWriter(checkpoints)
        self.state = state
        """As the last finished task left it. It is replaced in one step, so an interruption finds it whole."""
        self.workspaces: dict[int, Workspace] = {}
        self._interval = config.cluster.checkpoint_interval(folder.remote)
        self._saved_at = time.monotonic()
        self._started = self._saved_at - state.record.seconds

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Every checkpoint is written by the end of the block, and an interruption adds a last one."""
        with closing(self.writer):
            if self.folder.has("summary.json"):  # a damaged run is being repaired
                self.checkpoints.save(self.state.parts(self.config))
                self.folder.delete("summary.json")
            try:
                yield
                self.writer.wait()
            except KeyboardInterrupt:
                self.checkpoint()
                self.writer.wait()
                log.info("saved a checkpoint: `distcl resume %s` continues from it", self.folder.location)
                raise

    def workspace(self, task: int, on_progress: Callable[[float | None], None] = lambda left: None) -> Workspace:
        """With the progress that the last checkpoint has of that task."""
        seconds = self._interval / SLICES_A_CHECKPOINT
        work = Workspace(
            self.config.seed, task, self.pool, seconds, self._checkpoint_if_due, self._has_this_data, on_progress
        )
        work.restore(self.state.unfinished.get(task, UnfinishedTask()))
        self.workspaces[task] = work
        return work

    def finish_task(self, task: Task, labels: np.ndarray, model: dict[str, object], result: TaskResult) -> None:
        """`labels`: of the images that were new in it."""
        unfinished = {index: each for index, each in self.state.unfinished.items() if index > task.index}
        state = dataclasses.replace(
            self.state, model=model, unfinished=unfinished, results=[*self.state.results, result]
        )
        tasks = [*state.record.tasks, (task.classes.start, task.classes.stop)]
        self.state = state.noting(tasks=tasks, counts=state.record.counts_with(labels))
        del self.workspaces[task.index]
        self.checkpoint()

    def finish_held_out(self, labels: np.ndarray, model: dict[str, object], figures: Summary) -> None:
        """The figures can no longer be measured, so they are stored with the model."""
        state = dataclasses.replace(self.state, model=model, summary=self.summary(figures))
        self.state = state.noting(counts=state.record.counts_with(labels))
        self.workspaces.clear()
        self.checkpoint()

    def checkpoint(self) -> None:
        """Starts to write the model as the last finished task left it, and the work done since."""
        tasks = self.state.unfinished | {task: work.snapshot() for task, work in self.workspaces.items()}
        unfinished = {task: each for task, each in tasks.items() if task >= len(self.state.record.tasks)}
        state = dataclasses.replace(self.state, unfinished=unfinished)
        self.writer.start(state.noting(seconds=self._seconds(), timeline=self._timeline()).parts(self.config))
        self._saved_at = time.monotonic()

    def summary(self, figures: Summary) -> Summary:
        return {
            "format": FORMAT,
            "method": self.config.method.name,
            "classes": self.scenario.classes,
            "data_hash": self.scenario.data_hash,
            "seconds": round(self._seconds(), 1),
            **figures,
        }

    def finish(self, figures: Summary, pictures: dict[str, np.ndarray]) -> Summary:
        state = self.state.noting(timeline=self._timeline())
        return finish_run(self.checkpoints, self.config, state, state.summary or self.summary(figures), pictures)

    def _checkpoint_if_due(self) -> None:
        if time.monotonic() - self._saved_at >= self._interval:
            self.checkpoint()

    def _has_this_data(self, stored: str | None) -> bool:
        return is_same_data(stored, self.scenario.fingerprint)

    def _seconds(self) -> float:
        return time.monotonic() - self._started

    def _timeline(self) -> list[TimelineRow]:
        earlier = [Span(*row) for row in self.state.record.timeline]
        spans = self.pool.scheduler.timeline.spans
        later = [Span(each.worker, each.work, each.start - self._started, each.stop - self._started) for each in spans]
        return [(span.worker, span.work, span.start, span.stop) for span in coarsened(earlier + later)]


def finish_run(
    checkpoints: Checkpoints, config: Config, state: RunState, summary: Summary, pictures: dict[str, np.ndarray]
) -> Summary:
    """Writes the results of the `state`, which the last checkpoint holds."""
    folder, summary = checkpoints.folder, summary | {"model_hash": checkpoints.hash_of(MODEL)}
    # The difference between two models, like the cache, can give away a single image's feature.
    checkpoints.prune()
    folder.delete(folder.cache_name)
    metrics = [[task, *metric] for task, result in enumerate(state.history) for metric in result.metrics]
    write_results(folder, config, summary, metrics, state.record.timeline, pictures)
    return summary
