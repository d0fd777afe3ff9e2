"""The checks that every built-in method passes, for a method of your own: `check_method(MyMethod)`.

They are tiny runs on the bundled digits. All but one need no Ray.
"""

import itertools
import json
import logging
import os
import re
import signal
import tempfile
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

from distcl.api.outcomes import Run
from distcl.api.stored import load
from distcl.api.training import resume, run, update
from distcl.common.threads import usable_cores
from distcl.reporting.trackers import Listener, TaskReport
from distcl.runtime.connect import Cluster
from distcl.settings.config import load_config
from distcl.settings.parsing import Overrides, parse_overrides
from distcl.store.run_folder import RunFolder

Labelled = tuple[np.ndarray, np.ndarray]

CLASSES, TASKS, IMAGES_A_CLASS = 6, 3, 40


def check_method(method: type | str, overrides: Overrides = ()) -> None:
    """Runs every check on a class or a `module:name`. An AssertionError then names all those that failed.

    `overrides` should make the method quick, as `["method.train.epochs=2"]` does.
    """
    failures = []
    with tempfile.TemporaryDirectory() as folder:
        suite = Suite({"method": {"name": method}}, overrides, Path(folder))
        for check in CHECKS:
            title = check.__name__.replace("_", " ")
            try:
                check(suite)
            except Exception as error:
                is_verdict = isinstance(error, AssertionError)
                failures.append(f"{title}: {error if is_verdict else _last_frame(error)}")
                print(f"FAILED  {title}")
            else:
                print(f"passed  {title}")
    if failures:
        raise AssertionError("\n".join(failures))


def _last_frame(error: Exception) -> str:
    """The error, and the line that raised it."""
    return "".join(["it raised\n", *traceback.format_exception(error, limit=-1)[-2:]]).rstrip()


class Suite:
    """One method's runs."""

    def __init__(self, config: Mapping[str, Any], overrides: Overrides, folder: Path) -> None:
        alone = {"scenario.tasks": TASKS, "cluster": {"workers": 0, "cpus_per_worker": 1, "gpus_per_worker": 0}}
        self.config, self.overrides, self.folder = config, parse_overrides(overrides) | alone, folder
        self.settings = load_config(config, self.overrides)
        digits = load_digits()
        rows = np.concatenate([np.flatnonzero(digits.target == label)[:IMAGES_A_CLASS] for label in range(CLASSES)])
        self.images, self.labels = (digits.images[rows] * 15).astype(np.uint8), digits.target[rows]

    def data(self, classes: range = range(CLASSES)) -> dict[str, Labelled]:
        is_wanted, is_test = np.isin(self.labels, classes), np.arange(len(self.labels)) % 4 == 0
        sides = {"train": is_wanted & ~is_test, "test": is_wanted & is_test}
        return {split: (self.images[rows], self.labels[rows]) for split, rows in sides.items()}

    def run(self, name: str, changes: Mapping[str, Any] = {}, on_task_end: Listener | None = None) -> Run:
        overrides = self.overrides | {"data.source": self.data()} | dict(changes)
        return run(self.config, overrides, out=self.folder / name, progress=False, on_task_end=on_task_end)

    @cached_property
    def reference(self) -> Run:
        return self.run("reference")

    def expect_the_reference(self, other: Run, hint: str) -> None:
        _expect(other.summary["model_hash"] == self.reference.summary["model_hash"], f"the models differ. {hint}")


def the_same_seed_gives_the_same_model(suite: Suite) -> None:
    hint = "Draw from `numpy_rng(*work.key, ...)` on the driver, and keep nothing in a global or on the class"
    suite.expect_the_reference(suite.run("again"), hint)


def an_interrupted_run_resumes_to_the_same_model(suite: Suite) -> None:
    """It is stopped after every task, and at some reports of progress inside one."""

    class Stop(Exception):
        pass

    def stop(report: TaskReport) -> None:
        raise Stop

    def stop_now_and_then(record: logging.LogRecord) -> bool:
        if hasattr(record, "progress") and next(reports) in (1, 4, 9, 20, 50):
            raise Stop
        return True

    reports, logger, path = itertools.count(), logging.getLogger("distcl.training.workspace"), suite.folder / "resumed"
    logger.addFilter(stop_now_and_then)
    try:
        with suppress(Stop):
            suite.run(path.name, {"cluster.checkpoint_seconds": 0}, stop)
        while not (path / "summary.json").exists():
            with suppress(Stop):
                resume(path, {"data.source": suite.data()}, progress=False, trust_code=True, on_task_end=stop)
    finally:
        logger.removeFilter(stop_now_and_then)
    hint = "Keep all that later tasks need in `state`, and progress inside a task with `work.save`"
    suite.expect_the_reference(Run(str(path), RunFolder(path).summary()), hint)


def an_update_equals_a_task_of_the_first_run(suite: Suite) -> None:
    """So a task's model cannot depend on later data either."""
    if suite.settings.method.sees_old_data or suite.settings.scenario.kind not in ("class", "task"):
        return
    cut = CLASSES - CLASSES // TASKS
    first = suite.run("first", {"data.source": suite.data(range(cut)), "scenario.tasks": TASKS - 1})
    later, out = suite.data(range(cut, CLASSES)), suite.folder / "updated"
    second = update(first, later, {"cluster.cpus_per_worker": 1}, out=out, progress=False, trust_code=True)
    suite.expect_the_reference(second, "`learn` must need only `state` and its own task, and `prepare` change nothing")


def the_stored_model_answers_as_the_run_did(suite: Suite) -> None:
    scenario, size = suite.settings.scenario, CLASSES // TASKS
    model, confusion = load(suite.reference, trust_code=True), np.zeros((CLASSES, CLASSES), int)
    for task in range(TASKS):
        has_all_classes = scenario.kind in ("permuted", "rotated")
        images, labels = suite.data(range(CLASSES) if has_all_classes else range(task * size, (task + 1) * size))[
            "test"
        ]
        answers = model.predict(images, task if scenario.task_ids else None)
        np.add.at(confusion, (labels, np.array([model.classes.index(each.label) for each in answers])), 1)
    hint = "its answers differ. An image's scores must depend on `state` alone, and not on the other images"
    _expect(confusion.tolist() == suite.reference.summary["confusion_matrix"], hint)


def odd_classes_give_finite_results(suite: Suite) -> None:
    """Classes of 17, 1, 5 and identical images, and tasks of one class."""
    rows = [np.flatnonzero(suite.labels == label) for label in range(4)]
    odd = np.concatenate([rows[0][:17], rows[1][:1], rows[2][:5], rows[3][[0] * 9]])
    data = dict.fromkeys(["train", "test"], (suite.images[odd], suite.labels[odd]))
    result = suite.run("odd", {"data.source": data, "data.validation": 0})
    answers = load(result, trust_code=True).predict(suite.images, 0 if result.summary["task_ids"] else None)
    is_finite = "NaN" not in json.dumps(result.summary) and all(0 < each.confidence <= 1 for each in answers)
    _expect(is_finite, "some scores are not finite. A class may have one image, or no variance")


def workers_change_nothing_even_if_one_dies(suite: Suite) -> None:
    def kill_a_worker(report: TaskReport) -> None:
        if report["task"] == 0:
            pids = re.findall(r"worker \d+: .*pid (\d+)", (suite.folder / "workers/log.txt").read_text("utf-8"))
            os.kill(int(pids[0]), signal.SIGKILL)

    if Cluster().joins:  # the worker's process would be another machine's
        raise AssertionError("it needs a Ray of its own: call `ray.shutdown()` first")
    changes = {"cluster.workers": min(2, usable_cores())}
    hint = "A call's result must depend on its arguments and its unit's alone, and units share no memory"
    suite.expect_the_reference(suite.run("workers", changes, kill_a_worker), hint)


CHECKS: list[Callable[[Suite], None]] = [
    the_same_seed_gives_the_same_model,
    an_interrupted_run_resumes_to_the_same_model,
    an_update_equals_a_task_of_the_first_run,
    the_stored_model_answers_as_the_run_did,
    odd_classes_give_finite_results,
    workers_change_nothing_even_if_one_dies,
]


def _expect(condition: bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)
