"""All that a checkpoint holds. No other module knows the names of its parts, but for `config` and migrations."""

import dataclasses
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from distcl.common.calibration import Calibration
from distcl.data.frames import Frame
from distcl.data.inputs import Inputs, Past
from distcl.settings.config import Config
from distcl.store.checkpoints import section
from distcl.store.migrations import Parts, Summary
from distcl.store.serialisation import typed

MODEL = "model"
"""The section of the parts that holds the method's state."""

Tally = list[list[int]]
"""For each class among a task's images: how many were labelled right, and how many there are."""
TimelineRow = tuple[int, str, float, float]
"""A worker, its work, and the seconds of the run at which that began and ended."""


class Metric(NamedTuple):
    unit: str
    name: str
    step: int
    value: float


@dataclass(frozen=True)
class NewClass:
    name: str
    resembles: str | None = None
    share: float | None = None
    """Of its images, that the earlier model took for the class which it `resembles`."""


@dataclass(frozen=True)
class BeforeUpdate:
    """How the model saw things before it learned an update's task."""

    new_classes: list[NewClass]
    accuracy: list[float | None]
    """As its `Estimates` had it; empty if the method has none."""


@dataclass(frozen=True)
class TaskResult:
    """What was measured after a task. None stands for each earlier task whose data is gone."""

    test: list[Tally | None]
    validation: list[Tally | None]
    base: float | None = None
    """In an `instance` run: the accuracy on the first task's training images."""
    metrics: list[Metric] = field(default_factory=list)
    calibration: Calibration | None = None
    """After a run's last task: by its validation images, and those of the runs that it updates."""
    before_update: BeforeUpdate | None = None


@dataclass(frozen=True)
class UnfinishedTask:
    saved: dict[str, object] = field(default_factory=dict)
    metrics: list[Metric] = field(default_factory=list)


class Record(BaseModel, frozen=True):
    """What the driver knows of a run."""

    classes: list[str]
    """Names in the order learned, those of tasks to come included."""
    tasks: list[tuple[int, int]] = []
    """The range of classes of each finished task."""
    counts: list[int | None] = []
    """The images learned of each class so far; None where an earlier release did not count them."""
    frame: Frame
    inputs: Inputs
    past: Past | None = None
    by_content: bool
    """Whether images are held out by their content, or by their position."""
    limits: list[float]
    fingerprint: str | None
    """Of the data. None until it has been read."""
    trace: str | None = None
    """Where classes that an edit removed have left one."""
    seconds: float = 0
    timeline: list[TimelineRow] = []

    @property
    def task_classes(self) -> list[range]:
        return [range(*bounds) for bounds in self.tasks]

    def counts_with(self, labels: np.ndarray) -> list[int | None]:
        """Once images with these labels are learned too."""
        added = np.bincount(labels).tolist()
        return [None if old is None else old + new for old, new in zip_longest(self.counts, added, fillvalue=0)]


@dataclass(frozen=True)
class RunState:
    record: Record
    model: dict[str, object]
    """The method's state after the last finished task."""
    inherited: list[TaskResult] = field(default_factory=list)
    """Of the tasks before an update."""
    results: list[TaskResult] = field(default_factory=list)
    """Of each later task."""
    unfinished: dict[int, UnfinishedTask] = field(default_factory=dict)
    """By the task's index."""
    summary: Summary | None = None
    """If the model has changed since it was measured: by learning its held-out images, or by an edit."""

    @staticmethod
    def of(parts: Parts) -> "RunState":
        begun = {int(name.split("/")[1]) for name in parts if name.startswith(("work/", "metrics/"))}
        unfinished = {
            task: UnfinishedTask(section(parts, f"work/{task}"), typed(parts.get(f"metrics/{task}", []), list[Metric]))
            for task in begun
        }
        inherited = typed(parts.get("inherited", []), list[TaskResult])
        results = typed(list(section(parts, "results").values()), list[TaskResult])
        record = typed(parts.get("run"), Record)
        return RunState(record, section(parts, MODEL), inherited, results, unfinished, parts.get("summary"))

    def parts(self, config: Config) -> Parts:
        parts: Parts = {"config": config.model_dump(exclude={"cluster"}), "run": self.record.model_dump()}
        parts |= {f"{MODEL}/{name}": value for name, value in self.model.items()}
        parts |= {f"results/{index}": result for index, result in enumerate(self.results, len(self.inherited))}
        if self.inherited:
            parts["inherited"] = self.inherited
        if self.summary:
            parts["summary"] = self.summary
        for index, task in self.unfinished.items():
            parts |= {f"work/{index}/{name}": value for name, value in task.saved.items()}
            if task.metrics:
                parts[f"metrics/{index}"] = task.metrics
        return parts

    @property
    def has_read_data(self) -> bool:
        """An update's first checkpoint holds only what it inherits."""
        return self.record.fingerprint is not None

    @property
    def history(self) -> list[TaskResult]:
        return self.inherited + self.results

    def noting(self, **changes: object) -> "RunState":
        """With these fields of the record changed."""
        return dataclasses.replace(self, record=self.record.model_copy(update=changes))

    def for_update(self, data: str) -> "RunState":
        """Where an update of this finished run starts. `data`: as `Past` has it."""
        past = Past(self.record.classes, len(self.record.tasks), data, self.record.limits)
        inherited = RunState(self.record, self.model, inherited=self.history)
        return inherited.noting(past=past, fingerprint=None, seconds=0, timeline=[])
