"""Those who hear of each task's metrics as they come: a program's own function, TensorBoard, MLflow and W&B."""

import logging
import os
import re
import sys
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import PurePosixPath
from typing import NamedTuple, TypedDict

from distcl.common.plugins import require
from distcl.errors import DistclError, InputError
from distcl.settings.config import Config
from distcl.settings.parsing import flatten
from distcl.store.run_folder import TRACKER_ID, RunFolder
from distcl.store.state import Metric

log = logging.getLogger(__name__)

PROJECT = "distcl"
"""Unless the tracker's own environment variable names another."""


class TaskReport(TypedDict):
    """What `on_task_end` gets. Accuracies are fractions, on all tasks so far; None lacks its images."""

    task: int
    tasks: int
    """How many the run has."""
    classes: list[str]
    """Those that the task brought images of."""
    accuracy: float | None
    validation_accuracy: float | None
    task_accuracies: list[float | None]
    """On each task's test images."""
    metrics: list[Metric]


Listener = Callable[[TaskReport], object]


class Point(NamedTuple):
    name: str
    axis: str
    """What its steps count."""
    step: int
    value: float


class Tracker(ABC):
    """`run_id` stays the same when a run resumes, so that its curves go on."""

    @abstractmethod
    def __init__(self, folder: RunFolder, config: Config, run_id: str) -> None: ...

    @abstractmethod
    def log(self, points: list[Point]) -> None: ...

    @abstractmethod
    def close(self, finished: bool) -> None: ...


class TensorBoard(Tracker):
    def __init__(self, folder: RunFolder, config: Config, run_id: str) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(folder.child("tensorboard"))

    def log(self, points: list[Point]) -> None:
        for point in points:
            self.writer.add_scalar(point.name, point.value, point.step)
        self.writer.flush()

    def close(self, finished: bool) -> None:
        self.writer.close()


class MLflow(Tracker):
    def __init__(self, folder: RunFolder, config: Config, run_id: str) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self.client, name = MlflowClient(), os.environ.get("MLFLOW_EXPERIMENT_NAME", PROJECT)
        found = self.client.get_experiment_by_name(name)
        experiment = found.experiment_id if found else self.client.create_experiment(name)
        if begun := self.client.search_runs([experiment], f"tags.distcl_run = '{run_id}'"):
            self.run = begun[0].info.run_id
            self.client.update_run(self.run, "RUNNING")
            return
        self.run = self.client.create_run(experiment, tags={"distcl_run": run_id}, run_name=_name(folder)).info.run_id
        self.client.log_batch(self.run, params=[Param(key, str(value)) for key, value in flatten(config.model_dump())])

    def log(self, points: list[Point]) -> None:
        from mlflow import entities

        now = round(1000 * time.time())
        named = [(re.sub(r"[^\w./ -]", "_", each.name), each) for each in points]
        self.client.log_batch(self.run, [entities.Metric(name, each.value, now, each.step) for name, each in named])

    def close(self, finished: bool) -> None:
        self.client.set_terminated(self.run, "FINISHED" if finished else "KILLED")


class WeightsAndBiases(Tracker):
    def __init__(self, folder: RunFolder, config: Config, run_id: str) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        self.run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", PROJECT),
            name=_name(folder),
            id=run_id,
            config=config.model_dump(),
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(console="off", quiet=True),
        )

    def log(self, points: list[Point]) -> None:
        """Its own step can only rise, so each curve gets an axis of its own."""
        for name, axis in {(point.name, point.axis) for point in points}:
            self.run.define_metric(name, step_metric=axis)
        for point in points:
            self.run.log({point.name: point.value, point.axis: point.step})

    def close(self, finished: bool) -> None:
        self.run.finish(exit_code=0 if finished else 1)


TRACKERS: dict[str, type[Tracker]] = {"tensorboard": TensorBoard, "mlflow": MLflow, "wandb": WeightsAndBiases}
"""By their key in a config, which is also the name of their extra and of their module."""


def check_trackers(config: Config, folder: RunFolder) -> None:
    for name in _wanted(config):
        require(name, name)
    if config.tensorboard and folder.remote:
        raise InputError("tensorboard needs a local run folder")


@contextmanager
def tracking(config: Config, folder: RunFolder) -> Iterator[Listener]:
    """A tracker that cannot start stops the run before it trains. One that fails later costs only its own points."""
    trackers: dict[str, Tracker] = {}

    def hear(report: TaskReport) -> None:
        for name, tracker in trackers.items():
            with _tolerating(name):
                tracker.log(list(_points(report)))

    def close(failure: object, *_: object) -> None:
        for name, tracker in trackers.items():
            with _tolerating(name):
                tracker.close(finished=failure is None)

    with ExitStack() as stack:
        stack.push(close)
        for name in _wanted(config):
            if not folder.has(TRACKER_ID):
                folder.write(TRACKER_ID, uuid.uuid4().hex.encode())
            try:
                with redirect_stdout(sys.stderr):
                    trackers[name] = TRACKERS[name](folder, config, folder.read(TRACKER_ID).decode())
            except Exception as error:  # each client has its own
                raise DistclError(f"{name} could not start: {error}") from None
        yield hear


@contextmanager
def _tolerating(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("%s failed, but metrics.parquet will have everything: %s", name, error)


def _points(report: TaskReport) -> Iterator[Point]:
    """Curves go under their task; what has one value a task is drawn over the tasks."""
    task, curves = report["task"], {(unit, name) for unit, name, step, _ in report["metrics"] if step}
    for unit, name, step, value in report["metrics"]:
        if (unit, name) in curves:
            yield Point(f"task {task}/{unit} {name}", "step", step, value)
        else:
            yield Point(f"{unit}/{name}", "task", task, value)


def _wanted(config: Config) -> list[str]:
    return [name for name in TRACKERS if getattr(config, name)]


def _name(folder: RunFolder) -> str:
    return PurePosixPath(folder.root).name
