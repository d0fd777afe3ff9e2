"""The one task loop: next task, the method learns, evaluate, checkpoint."""

import dataclasses
import logging
import time
from typing import Any

import numpy as np

from distcl.arrays import Tree
from distcl.config import Config
from distcl.data.scenarios import Scenario, build_scenario
from distcl.data.split import Inputs, Split, Task
from distcl.errors import InputError
from distcl.methods.base import create_method
from distcl.methods.workspace import Workspace
from distcl.report.files import write_results
from distcl.report.metrics import Tally, accuracy, accuracy_figures, class_figures, tally
from distcl.report.wording import percent
from distcl.runtime.connect import open_pool
from distcl.runtime.inline import threads
from distcl.runtime.pool import Pool
from distcl.store.checkpoints import Checkpoints, section
from distcl.store.folder import RunFolder

log = logging.getLogger(__name__)


def execute(config: Config, folder: RunFolder, address: str | None, started: float) -> dict[str, Any]:
    """Takes the run in `folder` from its last checkpoint, if it has one, to its end."""
    with threads(1):  # more would compete with local workers, and results would depend on the machine
        log.info("reading %s", config.data.source)
        scenario = build_scenario(config.data, config.scenario, config.seed)
        with open_pool(config.cluster, config.method.units(len(scenario.classes)), address) as pool:
            return Driver(config, scenario, folder, pool, started).run()


class Driver:
    def __init__(self, config: Config, scenario: Scenario, folder: RunFolder, pool: Pool, started: float) -> None:
        self.config, self.scenario, self.folder, self.started = config, scenario, folder, started
        self.checkpoints, self.saved_at = Checkpoints(folder), time.monotonic()
        self.method = create_method(config.method, Inputs.measure(scenario.tasks[0].train.images), pool)
        slice_seconds = config.cluster.checkpoint_seconds / 3
        self.workspaces = [
            Workspace(config.seed, task.index, pool, slice_seconds, self.checkpoint_if_due) for task in scenario.tasks
        ]
        self.learned: dict[str, Tree] = {}
        """The method's state after the last finished task."""
        self.results: list[Tree] = []
        """Each finished task's tallies and metrics."""
        self.restore()
        if loan := config.method.loan():
            self.borrow(*loan)

    def run(self) -> dict[str, Any]:
        tasks, first = self.scenario.tasks, len(self.results)
        begun = time.monotonic()
        for task in tasks[first:]:
            left = (
                (time.monotonic() - begun) / (task.index - first) * (len(tasks) - task.index)
                if task.index > first
                else None
            )
            log.info("tasks", extra={"progress": (task.index, len(tasks), left)})
            for later in tasks[task.index :]:
                self.method.prepare(later, self.workspaces[later.index])
            self.learn(task, self.workspaces[task.index])
        return self.finish()

    def learn(self, task: Task, work: Workspace) -> None:
        names = [self.scenario.classes[label] for label in task.classes]
        log.info(
            "task %d: %d images of %s",
            task.index,
            len(task.train),
            ", ".join(names[:10]) + ", ..." * (len(names) > 10),
        )
        if self.method.sees_old_data:
            so_far = Split.join([earlier.train for earlier in self.scenario.tasks[: task.index + 1]])
            self.method.learn(dataclasses.replace(task, train=so_far), work)
        else:
            self.method.learn(task, work)
        self.method.tasks.append(task.classes)

        result = {
            "test": self.evaluate(self.scenario.test),
            "validation": self.evaluate(self.scenario.validation),
        }
        for split, tallies in result.items():
            if (value := accuracy(*tallies)) is not None:
                work.record(split, "accuracy", value)
        shown = (percent(accuracy(*tallies)) for tallies in result.values())
        log.info("task %d: accuracy on all seen is %s (test), %s (validation)", task.index, *shown)
        self.learned = dict(self.method.state)
        self.results.append(result | {"metrics": work.rows()})
        work.saved.clear()
        work.jobs.clear()
        self.checkpoint()

    def classify(self, split: Split, task: int | None) -> np.ndarray:
        return self.method.predict(split, task).argmax(1) if len(split) else split.labels

    def evaluate(self, splits: list[Split], task_ids: bool = False) -> list[Tally]:
        task_ids = task_ids or self.config.scenario.task_ids
        return [
            tally(split.labels, self.classify(split, index if task_ids else None), classes)
            for index, (split, classes) in enumerate(zip(splits, self.method.tasks))
        ]

    def finish(self) -> dict[str, Any]:
        task_ids, classes = self.config.scenario.task_ids, self.scenario.classes
        confusion = np.zeros((len(classes), len(classes)), int)
        for index, split in enumerate(self.scenario.test):
            np.add.at(confusion, (split.labels, self.classify(split, index if task_ids else None)), 1)
        history = [result["test"] for result in self.results]
        pictures = self.method.pictures()
        summary = {
            "method": self.config.method.name,
            "task_ids": task_ids,
            **accuracy_figures(history),
            **class_figures(history),
            "task_aware_accuracy": accuracy(*self.evaluate(self.scenario.test, task_ids=True)),
            "validation": accuracy_figures([result["validation"] for result in self.results]),
            "classes": classes,
            "parameters": self.method.parameters,
            "stored_bytes": self.method.stored_bytes,
            "seconds": round(time.monotonic() - self.started, 1),
            "confusion_matrix": confusion.tolist(),
        }
        metrics = ([index, *row] for index, result in enumerate(self.results) for row in result["metrics"])
        write_results(self.folder, summary, metrics, pictures)
        return summary

    def checkpoint_if_due(self) -> None:
        if time.monotonic() - self.saved_at >= self.config.cluster.checkpoint_seconds:
            self.checkpoint()

    def checkpoint(self) -> None:
        """The model as the last finished task left it, and the work done since."""
        run = {
            "classes": self.scenario.classes,
            "tasks": [[task.classes.start, task.classes.stop] for task in self.scenario.tasks[: len(self.results)]],
            "inputs": dataclasses.asdict(self.method.inputs),
            "data": self.scenario.fingerprint,
            "seconds": time.monotonic() - self.started,
        }
        parts = {"run": run} | {f"model/{name}": tree for name, tree in self.learned.items()}
        parts |= {f"results/{index}": result for index, result in enumerate(self.results)}
        for work in self.workspaces[len(self.results) :]:
            parts |= {f"work/{work.task}/{name}": tree for name, tree in work.saved.items()}
            if work.metrics:
                parts[f"metrics/{work.task}"] = work.rows()
        self.checkpoints.save(parts)
        self.saved_at = time.monotonic()

    def borrow(self, path_key: str, common_key: str) -> None:
        path = getattr(self.config.method, path_key)
        lender = RunFolder(path)
        if getattr(lender.config().method, common_key, None) != getattr(self.config.method, common_key):
            raise InputError(f"method.{path_key}: {path} has other method.{common_key} settings")
        parts = Checkpoints(lender).load() if lender.has("summary.json") else None
        if parts is None or parts["run"]["data"] != self.scenario.fingerprint:
            raise InputError(f"method.{path_key}: {path} is not a finished run on the same data, tasks and seed")
        self.method.borrowed = section(parts, "model")

    def restore(self) -> None:
        if (parts := self.checkpoints.load()) is None:
            return
        if parts["run"]["data"] != self.scenario.fingerprint:
            raise InputError(f"{self.config.data.source} is not the data that this run began with")
        self.started -= parts["run"]["seconds"]
        self.results = list(section(parts, "results").values())
        self.learned = section(parts, "model")
        self.method.state = dict(self.learned)
        self.method.tasks = [task.classes for task in self.scenario.tasks[: len(self.results)]]
        for work in self.workspaces:
            work.saved = section(parts, f"work/{work.task}")
            for unit, name, step, value in parts.get(f"metrics/{work.task}", []):
                work.record(unit, name, value, step)
        log.info("resuming with %d of %d tasks done", len(self.results), len(self.scenario.tasks))
