"""The one task loop: next task, the method learns, evaluate, checkpoint."""

import dataclasses
import logging
import time
from functools import partial
from typing import Any

import numpy as np

from distcl.arrays import Tree
from distcl.config import Config
from distcl.data.scenarios import Past, Plan, Scenario
from distcl.data.split import Inputs, Split, Task
from distcl.embedding import CACHE, embed
from distcl.errors import InputError
from distcl.evaluation import Examiner
from distcl.methods.base import TRUNK, create_method
from distcl.methods.workspace import Workspace
from distcl.reporting.files import write_results, write_tensorboard
from distcl.reporting.metrics import accuracy
from distcl.reporting.wording import percent
from distcl.runtime.connect import open_pool
from distcl.runtime.inline import threads
from distcl.runtime.pool import Pool
from distcl.settings import TrunkConfig
from distcl.store.checkpoints import Checkpoints, section
from distcl.store.folder import RunFolder

log = logging.getLogger(__name__)


def execute(config: Config, folder: RunFolder, address: str | None) -> dict[str, Any]:
    """Takes the run in `folder` from its last checkpoint, if it has one, to its end."""
    started = time.monotonic()
    with threads(1):  # more would compete with local workers, and results would depend on the machine
        checkpoints = Checkpoints(folder)
        parts = checkpoints.load() or {}
        log.info("reading %s", config.data.source)
        plan = Plan(config.data, config.scenario, config.seed, _past(parts))
        if plan.revisited and not (plan.same_classes or config.method.revisits):
            raise InputError(
                f"{config.method.name} can only learn new classes, and already knows '{plan.revisited[0]}'"
            )
        config.method.check(len(plan.classes))
        units = config.method.units(len(plan.classes))

        if not (isinstance(config.method, TrunkConfig) and config.method.pretrained):
            scenario = plan.read(plan.decode)
            with open_pool(config.cluster, units, address, config.method.own_code()) as pool:
                return Driver(config, scenario, checkpoints, parts, pool, started).run()

        from distcl.models.pretrained import Embedder, fetch

        if f"model/{TRUNK}" not in parts:
            parts[f"model/{TRUNK}"] = fetch(config.method, config.data.image_size)
        units = max(units, sum(len(each[0].rows) for each in plan.parts.values()) // 64)
        with open_pool(config.cluster, units, address, config.method.own_code()) as pool:
            scenario = plan.read(partial(embed, pool.host(Embedder, parts[f"model/{TRUNK}"]), folder))
            return Driver(config, scenario, checkpoints, parts, pool, started).run()


def inherit(source: RunFolder, target: RunFolder) -> None:
    """Gives an update its first checkpoint: all that the finished run `source` has learned."""
    parts = Checkpoints(source).load() or {}
    config = source.config()
    if "run" not in parts or len(section(parts, "results")) != config.scenario.tasks:
        raise InputError(f"the last checkpoint of {source.location} is missing or damaged")
    run = parts["run"]
    data = source.summary()["data_hash"] or config.data.source
    past = {"tasks": len(run["tasks"]), "classes": len(run["classes"]), "data": data}
    Checkpoints(target).save(parts | {"run": run | {"past": past, "data": None, "seconds": 0, "timeline": []}})


def _past(parts: dict[str, Tree]) -> Past | None:
    if "run" not in parts or not (past := parts["run"]["past"]):
        return None
    shape = Inputs.of(parts["run"]["inputs"]).shape
    return Past(parts["run"]["classes"][: past["classes"]], past["tasks"], shape, past["data"])


class Driver:
    def __init__(
        self,
        config: Config,
        scenario: Scenario,
        checkpoints: Checkpoints,
        parts: dict[str, Tree],
        pool: Pool,
        started: float,
    ) -> None:
        """`parts`: those of the last checkpoint."""
        self.config, self.scenario, self.checkpoints, self.folder = config, scenario, checkpoints, checkpoints.folder
        self.before = parts.get("run") or {"past": None, "data": None, "tasks": [], "seconds": 0, "timeline": []}
        if self.before["data"] not in (None, scenario.fingerprint):
            raise InputError(f"{config.data.source} is not the data that this run began with")
        self.started, self.saved_at = started - self.before["seconds"], time.monotonic()
        self.learned = section(parts, "model")
        """The method's state after the last finished task."""
        self.results: list[Tree] = list(section(parts, "results").values())
        """Each finished task's tallies and metrics."""

        inputs = Inputs.of(self.before["inputs"]) if "run" in parts else Inputs.measure(scenario.tasks[0].train.images)
        self.method = create_method(config.method, inputs, pool)
        self.method.state, self.method.tasks = dict(self.learned), [range(*each) for each in self.before["tasks"]]
        self.examiner = Examiner(self.method, scenario, config.scenario)
        if loan := config.method.loan():
            self.borrow(*loan)
        self.waiting: list[tuple[Task, Workspace]] = []
        for task in scenario.tasks[len(self.results) - scenario.tasks[0].index :]:
            work = Workspace(
                config.seed, task.index, pool, config.cluster.checkpoint_seconds / 3, self.checkpoint_if_due
            )
            work.saved = section(parts, f"work/{task.index}")
            for unit, name, step, value in parts.get(f"metrics/{task.index}", []):
                work.record(unit, name, value, step)
            self.waiting.append((task, work))
        if self.before["data"]:
            log.info("resuming with %d of %d tasks done", len(self.results), config.scenario.tasks)

    def run(self) -> dict[str, Any]:
        begun, count = time.monotonic(), len(self.waiting)
        for done in range(count):
            left = (time.monotonic() - begun) / done * (count - done) if done else None
            log.info("tasks", extra={"progress": (len(self.results), self.config.scenario.tasks, left)})
            for later in self.waiting:
                self.method.prepare(*later)
            self.learn(*self.waiting[0])
            del self.waiting[0]
            self.checkpoint()
        return self.finish()

    def learn(self, task: Task, work: Workspace) -> None:
        names = [self.scenario.classes[label] for label in np.unique(task.train.labels)]
        log.info(
            "task %d: %d images of %s", task.index, len(task.train), ", ".join(names[:10]) + ", ..." * (len(names) > 10)
        )
        if self.config.method.sees_old_data:
            so_far = Split.join([earlier.train for earlier in self.scenario.tasks[: task.index + 1]])
            self.method.learn(dataclasses.replace(task, train=so_far), work)
        else:
            self.method.learn(task, work)
        self.method.tasks.append(task.classes)

        result, shown = self.examiner.examine(), []
        for split in ("test", "validation"):
            if (value := accuracy(*result[split])) is not None:
                work.record(split, "accuracy", value)
            shown.append(percent(accuracy(*(each for each in result[split] if each is not None))))
        log.info("task %d: accuracy so far is %s (test), %s (validation)", task.index, *shown)
        self.learned = dict(self.method.state)
        self.results.append(result | {"metrics": work.rows()})
        if self.config.tensorboard:
            write_tensorboard(self.folder, task.index, work.rows())

    def finish(self) -> dict[str, Any]:
        pictures, confusion = self.method.pictures(), self.examiner.confusion()
        summary = {
            "method": self.config.method.name,
            **self.examiner.figures(self.results),
            "classes": self.scenario.classes,
            "data_hash": self.scenario.data_hash,
            "parameters": self.method.parameters,
            "stored_bytes": self.method.stored_bytes,
            "seconds": round(time.monotonic() - self.started, 1),
            "confusion_matrix": confusion,
        }
        self.folder.delete(CACHE)
        metrics = [[index, *row] for index, result in enumerate(self.results) for row in result["metrics"]]
        write_results(self.folder, summary, metrics, self.timeline(), pictures)
        return summary

    def timeline(self) -> list[list[Any]]:
        spans = self.method.pool.spans
        return self.before["timeline"] + [
            [s.worker, s.work, s.start - self.started, s.stop - self.started] for s in spans
        ]

    def checkpoint_if_due(self) -> None:
        if time.monotonic() - self.saved_at >= self.config.cluster.checkpoint_seconds:
            self.checkpoint()

    def checkpoint(self) -> None:
        """The model as the last finished task left it, and the work done since."""
        finished = self.method.tasks[: len(self.results)]  # a background job may save while a task is being examined
        run = {
            "classes": self.scenario.classes,
            "tasks": [[classes.start, classes.stop] for classes in finished],
            "past": self.before["past"],
            "inputs": dataclasses.asdict(self.method.inputs),
            "data": self.scenario.fingerprint,
            "seconds": time.monotonic() - self.started,
            "timeline": self.timeline(),
        }
        parts = {"run": run} | {f"model/{name}": tree for name, tree in self.learned.items()}
        parts |= {f"results/{index}": result for index, result in enumerate(self.results)}
        for _, work in self.waiting:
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
