"""Tests a method on held-out images: after each task, and for the run's summary."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np

from distcl.common.calibration import Calibration
from distcl.data.scenarios import Scenario
from distcl.data.split import Split, Task
from distcl.engine.changes import before_update, changes
from distcl.engine.metrics import accuracy, accuracy_at_hand, accuracy_figures, class_figures, difference, tally
from distcl.methods.base import AnyMethod
from distcl.reporting.wording import percent
from distcl.settings import ScenarioConfig
from distcl.store.migrations import Summary
from distcl.store.state import BeforeUpdate, Tally, TaskResult
from distcl.training.workspace import Workspace

log = logging.getLogger(__name__)

Answers = list[tuple[np.ndarray, np.ndarray]]
"""True and predicted labels, for each task that is at hand and has been learned."""

LEAST_BATCH = 256
"""Smaller tasks' images are classified together, so that many tasks do not mean many calls."""
MOST_SCORES = 2**23
"""Images × classes in one call."""
MOST_SHARDS = 16
"""Classified at a time, so that no more of them are ever decoded."""
CALIBRATION_SCORES, LEAST_CALIBRATION_IMAGES = 2**20, 1024
"""Images × classes that calibrate the model, unless that leaves too few images."""
DENSE_CLASSES = 200
"""With more, a full confusion matrix would be nearly all zeros."""


class HeldOut:
    """Each task's test or validation images, in batches that stay the same objects, so each is sent once."""

    def __init__(self, name: str, splits: Sequence[Split], classes: int) -> None:
        self.name, self.splits, self.most = name, splits, max(1, MOST_SCORES // classes)
        self._batches: dict[range, list[Split]] = {}
        self.stride = 1 + sum(map(len, splits)) // max(LEAST_CALIBRATION_IMAGES, CALIBRATION_SCORES // classes)
        self.sample: list[tuple[np.ndarray, np.ndarray]] = []
        """The logits and the labels of every `stride`th image, in the latest `answers`."""

    def answers(self, method: AnyMethod, first: int, task_ids: bool) -> Answers:
        """`first`: the index of the first task at hand."""
        splits = self.splits[: len(method.tasks) - first]
        predicted, self.sample = [np.empty(0, np.int64)], []
        for tasks in self._runs(len(splits), task_ids):
            task = first + tasks.start if task_ids else None
            for batch in self._batches_of(tasks):
                logits = method.predict(batch, task)
                predicted.append(logits.argmax(1))
                self.sample.append((logits[:: self.stride].copy(), batch.labels[:: self.stride]))
                batch.forget_pixels()
        ends = np.cumsum([len(split) for split in splits])
        return list(zip((split.labels for split in splits), np.split(np.concatenate(predicted), ends[:-1])))

    def _runs(self, count: int, task_ids: bool) -> Iterator[range]:
        """Runs of consecutive tasks that are classified together."""
        start = images = 0
        for stop in range(1, count + 1):
            images += len(self.splits[stop - 1])
            if task_ids or images >= LEAST_BATCH or stop == count:
                yield range(start, stop)
                start, images = stop, 0

    def _batches_of(self, tasks: range) -> list[Split]:
        if tasks in self._batches:
            return self._batches[tasks]
        joined = self.splits[tasks.start] if len(tasks) == 1 else Split.join(self.splits[tasks.start : tasks.stop])
        size = min(self.most, MOST_SHARDS * joined.shard_size)
        if len(tasks) > 1 and len(joined) < LEAST_BATCH:  # this run grows with the next task
            return joined.in_batches(size)
        self._batches[tasks] = joined.named(f"{self.name} {tasks}").in_batches(size)
        return self._batches[tasks]


class Evaluator:
    def __init__(self, scenario: Scenario, config: ScenarioConfig, inherited: list[TaskResult]) -> None:
        self.config, self.names, self.classes = config, scenario.classes, len(scenario.classes)
        self.tasks, self.domains = scenario.task_count, scenario.domains
        self.earlier_calibration = inherited[-1].calibration if inherited else None
        self.inherited = scenario.tasks[0].index
        """Tasks that came from the run that was updated, and whose data is gone."""
        self.test = HeldOut("test", scenario.test, self.classes)
        self.validation = HeldOut("validation", scenario.validation, self.classes)
        self.base = HeldOut("base", [scenario.tasks[0].train], self.classes)
        self.latest: Answers | None = None
        """On the test images."""

    def before_task(self, method: AnyMethod, task: Task) -> BeforeUpdate | None:
        return before_update(method, task, self.names, self.config.task_ids) if self.inherited else None

    def measure(self, method: AnyMethod) -> tuple[list[Tally | None], list[Tally | None]]:
        """On each task's test and validation images."""
        self.latest = self._answers(method, self.test)
        return self._tallies(self.latest), self._tallies(self._answers(method, self.validation))

    def after_task(self, method: AnyMethod, work: Workspace, before: BeforeUpdate | None) -> TaskResult:
        """An `instance` run also begins and ends with its accuracy on the first task's training images."""
        test, validation = self.measure(method)
        base = None
        if self.config.kind == "instance" and not self.inherited and len(method.tasks) in (1, self.tasks):
            base = accuracy(*self._tallies(self._answers(method, self.base)))

        shown = []
        for split, tallies in (("test", test), ("validation", validation)):
            overall, at_hand = accuracy(*tallies), accuracy_at_hand(tallies)
            if overall is not None:
                work.record(split, "accuracy", overall)
            elif at_hand is not None:
                work.record(split, "accuracy on the new data", at_hand)
            shown.append(percent(at_hand))
        covered = "on the new data" if self.inherited else "so far"
        log.info("task %d: accuracy %s is %s (test), %s (validation)", work.task, covered, *shown)
        calibration = self._calibration() if len(method.tasks) == self.tasks else None
        return TaskResult(test, validation, base, work.metrics(), calibration, before)

    def figures(self, method: AnyMethod, results: list[TaskResult]) -> Summary:
        """`results`: what `after_task` found each time."""
        history = [result.test for result in results]
        summary: Summary = {
            "task_ids": self.config.task_ids,
            "inherited_tasks": self.inherited,
            "test_images": sum(map(len, self.test.splits)),
            **accuracy_figures(history),
            **class_figures(history),
            "task_aware_accuracy": None,
            "validation": accuracy_figures([result.validation for result in results]),
        }
        if self.domains:
            summary["domains"] = self.domains
        if self.config.kind == "instance":
            for figures in (summary, summary["validation"]):
                curve = figures["incremental_accuracy"]
                figures["promotion"] = None if self.inherited else difference(curve[-1], curve[0])
            summary["base_forgetting"] = difference(results[0].base, results[-1].base)
        elif self.config.kind != "domain" and not self.inherited:
            aware = history[-1] if self.config.task_ids else self._tallies(self.test.answers(method, 0, task_ids=True))
            summary["task_aware_accuracy"] = accuracy(*aware)
        return summary | self._confusion(method)

    def description(self, method: AnyMethod, last: TaskResult) -> Summary:
        """What the summary says of the model as it stands."""
        return {
            **method.costs,
            "calibrated": method.calibration(last.calibration) is not None,
            "changes": last.before_update and changes(last.before_update, method, self.names),
        }

    def _calibration(self) -> Calibration | None:
        if not self.validation.sample:
            return self.earlier_calibration
        logits, labels = map(np.concatenate, zip(*self.validation.sample))
        fitted = Calibration.fit(logits, labels, sum(map(len, self.validation.splits)))
        return self.earlier_calibration.joined(fitted) if self.earlier_calibration else fitted

    def _confusion(self, method: AnyMethod) -> dict[str, list[list[int]] | None]:
        """The cells that are not zero, as [true class, predicted class, images], and the matrix if it is small."""
        answers = self.latest or self._answers(method, self.test)
        pairs, counts = np.unique(np.concatenate([np.stack(each, 1) for each in answers]), axis=0, return_counts=True)
        matrix = None
        if self.classes <= DENSE_CLASSES:
            matrix = np.zeros((self.classes, self.classes), int)
            matrix[pairs[:, 0], pairs[:, 1]] = counts
        cells = np.column_stack([pairs, counts]).tolist()
        return {"confusion": cells, "confusion_matrix": None if matrix is None else matrix.tolist()}

    def _answers(self, method: AnyMethod, images: HeldOut) -> Answers:
        return images.answers(method, self.inherited, self.config.task_ids)

    def _tallies(self, answers: Answers) -> list[Tally | None]:
        """None stands for each task whose data is gone. An `instance` scenario has one set for all its tasks."""
        gone = 0 if self.config.kind == "instance" else self.inherited
        return [None] * gone + [tally(*labels) for labels in answers]
