"""Tests a method on held-out images: after each task, and for the run's summary."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distcl.arrays import Tree
from distcl.data.scenarios import Scenario
from distcl.data.split import Split
from distcl.methods.base import Method
from distcl.reporting.metrics import Tally, accuracy, accuracy_figures, class_figures, difference, tally
from distcl.settings import ScenarioConfig

Answers = list[tuple[np.ndarray, np.ndarray]]
"""True and predicted labels, for each task that is at hand and has been learned."""


@dataclass
class Examiner:
    method: Method[Any]
    scenario: Scenario
    config: ScenarioConfig
    latest: Answers | None = None
    """On the test images."""

    @property
    def inherited(self) -> int:
        """Tasks that came from the run that was updated, and whose data is gone."""
        return self.scenario.tasks[0].index

    def examine(self) -> dict[str, Any]:
        """The `test` and `validation` tallies. An `instance` run begins and ends with its accuracy on the `base`."""
        self.latest = self._answers(self.scenario.test)
        result: dict[str, Any] = {
            "test": self._tallies(self.latest),
            "validation": self._tallies(self._answers(self.scenario.validation)),
        }
        if self.config.kind == "instance" and not self.inherited and len(self.method.tasks) in (1, self.config.tasks):
            result["base"] = accuracy(*self._tallies(self._answers([self.scenario.tasks[0].train])))
        return result

    def figures(self, results: list[Tree]) -> dict[str, Any]:
        """`results`: what `examine` found after each task."""
        history = [result["test"] for result in results]
        summary = {
            "task_ids": self.config.task_ids,
            "inherited_tasks": self.inherited,
            **accuracy_figures(history),
            **class_figures(history),
            "task_aware_accuracy": None,
            "validation": accuracy_figures([result["validation"] for result in results]),
        }
        if self.config.kind == "instance":
            for figures in (summary, summary["validation"]):
                curve = figures["incremental_accuracy"]
                figures["promotion"] = None if self.inherited else difference(curve[-1], curve[0])
            summary["base_forgetting"] = difference(results[0].get("base"), results[-1].get("base"))
        elif not self.inherited:
            aware = history[-1] if self.config.task_ids else self._tallies(self._answers(self.scenario.test, True))
            summary["task_aware_accuracy"] = accuracy(*aware)
        return summary

    def confusion(self) -> list[list[int]]:
        counts = np.zeros((len(self.scenario.classes),) * 2, int)
        for labels in self.latest or self._answers(self.scenario.test):
            np.add.at(counts, labels, 1)
        return counts.tolist()

    def _answers(self, splits: Sequence[Split], task_ids: bool = False) -> Answers:
        answers = []
        for index, split in zip(range(self.inherited, len(self.method.tasks)), splits):
            task = index if task_ids or self.config.task_ids else None
            answers.append((split.labels, self.method.predict(split, task).argmax(1) if len(split) else split.labels))
        return answers

    def _tallies(self, answers: Answers) -> list[Tally | None]:
        """None stands for each task whose data is gone. An `instance` scenario has one set for all its tasks."""
        gone = 0 if self.config.kind == "instance" else self.inherited
        return [None] * gone + [tally(*labels) for labels in answers]
