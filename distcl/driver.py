"""The one task loop: next task, the method learns, evaluate, checkpoint."""

import dataclasses
import logging
import time
from typing import Any

import numpy as np

from distcl.arrays import Tree
from distcl.config import Config
from distcl.data.classes import some_of
from distcl.data.scenarios import Scenario
from distcl.data.split import Split, Task
from distcl.errors import InputError
from distcl.evaluation import Evaluator
from distcl.methods.base import Method, create_method
from distcl.methods.workspace import Workspace
from distcl.reporting.files import write_results, write_tensorboard
from distcl.reporting.metrics import accuracy
from distcl.reporting.wording import percent
from distcl.runtime.pool import Pool
from distcl.state import State, final_state
from distcl.store.checkpoints import Checkpoints, decode, encode, section
from distcl.store.folder import CACHE, RunFolder
from distcl.store.migrations import FORMAT

log = logging.getLogger(__name__)


class Driver:
    def __init__(
        self, config: Config, scenario: Scenario, state: State, folder: RunFolder, checkpoints: Checkpoints, pool: Pool
    ) -> None:
        self.config, self.scenario, self.folder, self.checkpoints, self.pool = (
            config,
            scenario,
            folder,
            checkpoints,
            pool,
        )
        self.state = state
        """As the last finished task left it. It is replaced in one step, so an interruption finds it whole."""
        self.started, self.saved_at = time.monotonic() - state.record.seconds, time.monotonic()
        self.borrowed = self.borrow()
        self.method = self.restore(state.model, [range(*each) for each in state.record.tasks])
        self.evaluator = Evaluator(scenario, config.scenario)
        self.waiting: list[tuple[Task, Workspace]] = []
        for task in scenario.tasks[len(state.record.tasks) - scenario.tasks[0].index :]:
            work = Workspace(
                config.seed, task.index, pool, config.cluster.checkpoint_seconds / 3, self.checkpoint_if_due
            )
            work.saved = section(state.unfinished, f"work/{task.index}")
            for unit, name, step, value in state.unfinished.get(f"metrics/{task.index}", []):
                work.record(unit, name, value, step)
            self.waiting.append((task, work))

    def run(self) -> dict[str, Any]:
        if self.folder.has("summary.json"):  # a damaged run is being repaired
            self.checkpoint()
            self.folder.delete("summary.json")
        begun, count = time.monotonic(), len(self.waiting)
        try:
            for done in range(count):
                left = (time.monotonic() - begun) / done * (count - done) if done else None
                log.info("tasks", extra={"progress": (len(self.method.tasks), self.config.scenario.tasks, left)})
                for later in self.waiting:
                    self.method.prepare(*later)
                self.learn(*self.waiting[0])
                del self.waiting[0]
                self.checkpoint()
        except KeyboardInterrupt:
            self.checkpoint()
            log.info("saved a checkpoint: `distcl resume %s` continues from it", self.folder.location)
            raise
        return self.finish()

    def learn(self, task: Task, work: Workspace) -> None:
        names = [self.scenario.classes[label] for label in np.unique(task.train.labels)]
        log.info("task %d: %d images of %s", task.index, len(task.train), some_of(names))
        if self.config.method.sees_old_data:
            so_far = Split.join([earlier.train for earlier in self.scenario.tasks[: task.index + 1]])
            self.method.learn(dataclasses.replace(task, train=so_far), work)
        else:
            self.method.learn(task, work)
        self.method.tasks.append(task.classes)
        model = dict(self.method.state)
        if self.config.method.is_own:  # it is tested as `load` will rebuild it, whatever it changes in place
            model = _as_stored(model)
            self.method = self.restore(model, self.method.tasks)

        result, shown = self.evaluator.after_task(self.method), []
        for split in ("test", "validation"):
            if (value := accuracy(*result[split])) is not None:
                work.record(split, "accuracy", value)
            shown.append(percent(accuracy(*(each for each in result[split] if each is not None))))
        covered = "on the new data" if self.evaluator.inherited else "so far"
        log.info("task %d: accuracy %s is %s (test), %s (validation)", task.index, covered, *shown)
        if self.config.tensorboard:
            write_tensorboard(self.folder, task.index, work.rows())
        results = [*self.state.results, result | {"metrics": work.rows()}]
        finished = [(classes.start, classes.stop) for classes in self.method.tasks]
        self.state = dataclasses.replace(self.state, model=model, results=results).noting(tasks=finished)

    def finish(self) -> dict[str, Any]:
        history, pictures = self.state.history, self.method.pictures()
        summary = {
            "format": FORMAT,
            "method": self.config.method.name,
            **self.evaluator.figures(self.method, history),
            "classes": self.scenario.classes,
            "data_hash": self.scenario.data_hash,
            "model_hash": self.checkpoints.hash_of("model"),
            "parameters": self.method.parameters,
            "stored_bytes": self.method.stored_bytes,
            "seconds": round(time.monotonic() - self.started, 1),
            **self.evaluator.confusion(self.method),
        }
        # The difference between two models, like the cache, can give away a single image's feature.
        self.checkpoints.prune()
        self.folder.delete(CACHE)
        metrics = [[index, *row] for index, result in enumerate(history) for row in result["metrics"]]
        write_results(self.folder, self.config, summary, metrics, self.timeline(), pictures)
        return summary

    def restore(self, model: dict[str, Tree], tasks: list[range]) -> Method[Any]:
        method = create_method(self.config.method, self.state.record.inputs, self.pool)
        method.state = _as_stored(model) if self.config.method.is_own else dict(model)
        method.tasks, method.borrowed = tasks, self.borrowed
        return method

    def timeline(self) -> list[tuple[int, str, float, float]]:
        spans = [(s.worker, s.work, s.start - self.started, s.stop - self.started) for s in self.pool.spans]
        return self.state.record.timeline + spans

    def checkpoint_if_due(self) -> None:
        if time.monotonic() - self.saved_at >= self.config.cluster.checkpoint_seconds:
            self.checkpoint()

    def checkpoint(self) -> None:
        """The model as the last finished task left it, and the work done since."""
        unfinished: dict[str, Tree] = {}
        for task, work in self.waiting:
            if task.index >= len(self.state.record.tasks):
                unfinished |= {f"work/{task.index}/{name}": tree for name, tree in work.saved.items()}
                if work.metrics:
                    unfinished[f"metrics/{task.index}"] = work.rows()
        state = dataclasses.replace(self.state, unfinished=unfinished)
        state = state.noting(seconds=time.monotonic() - self.started, timeline=self.timeline())
        self.checkpoints.save(state.parts(self.config))
        self.saved_at = time.monotonic()

    def borrow(self) -> dict[str, Tree]:
        """The model of the run that the method's `loan` names."""
        if not (loan := self.config.method.loan()):
            return {}
        path_key, common_key = loan
        path = getattr(self.config.method, path_key)
        lender = RunFolder(path)
        if getattr(lender.described_config().method, common_key, None) != getattr(self.config.method, common_key):
            raise InputError(f"method.{path_key}: {path} has other method.{common_key} settings")
        state = final_state(lender)
        if state.record.fingerprint != self.scenario.fingerprint:
            raise InputError(f"method.{path_key}: {path} is not a finished run on the same data, tasks and seed")
        return state.model


def _as_stored(model: dict[str, Tree]) -> dict[str, Tree]:
    """A copy, as a checkpoint would give it back."""
    try:
        _refuse_odd_keys(model)
        return {name: decode(encode(tree)) for name, tree in model.items()}
    except (TypeError, ValueError) as error:
        raise InputError(f"a method's state takes NumPy arrays, numbers, text, lists and dicts: {error}") from None


def _refuse_odd_keys(tree: Tree) -> None:
    if isinstance(tree, dict):
        if odd := [key for key in tree if not isinstance(key, str)]:
            raise TypeError(f"the key {odd[0]!r} would come back as text")
        tree = list(tree.values())
    for branch in tree if isinstance(tree, list | tuple) else ():
        _refuse_odd_keys(branch)
