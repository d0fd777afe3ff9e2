"""The one task loop: next task, the method learns, evaluate, checkpoint."""

import dataclasses
import logging
import time

import numpy as np

from distcl.data.classes import some_of
from distcl.data.scenarios import Scenario
from distcl.data.split import Split, Task
from distcl.engine.evaluation import Evaluator
from distcl.engine.recorder import Recorder
from distcl.methods.base import AnyMethod, create_method
from distcl.runtime.pool import Pool
from distcl.settings.config import Config
from distcl.store.migrations import Summary
from distcl.training.workspace import Workspace

log = logging.getLogger(__name__)


class Driver:
    def __init__(
        self, config: Config, scenario: Scenario, pool: Pool, recorder: Recorder, evaluator: Evaluator
    ) -> None:
        self.config, self.scenario, self.pool = config, scenario, pool
        self.recorder, self.evaluator = recorder, evaluator
        self.method = self._stored_method()

    def run(self) -> None:
        # Each task gets a `Split` of its own, so that what is decoded or sent of it goes when the task is over.
        waiting = [
            (dataclasses.replace(task, train=task.train[:]), self.recorder.workspace(task.index))
            for task in self.scenario.tasks
            if task.index >= len(self.method.tasks)
        ]
        begun, count = time.monotonic(), len(waiting)
        for done in range(count):
            left = (time.monotonic() - begun) / done * (count - done) if done else None
            log.info("tasks", extra={"progress": (len(self.method.tasks), self.config.scenario.tasks, left)})
            for later in waiting:
                self.method.prepare(*later)
            self.learn(*waiting.pop(0))

    def learn(self, task: Task, work: Workspace) -> None:
        names = [self.scenario.classes[label] for label in np.unique(task.train.labels)]
        log.info("task %d: %d images of %s", task.index, len(task.train), some_of(names))
        labels = task.train.labels
        if self.config.method.sees_old_data:
            so_far = Split.join([earlier.train for earlier in self.scenario.tasks[: task.index + 1]])
            task = dataclasses.replace(task, train=so_far)
        before = self.evaluator.before_task(self.method, task)
        self.method.learn(task, work)
        self.method.tasks.append(task.classes)

        model = self.method.model
        if self.config.method.is_own:  # it is tested as `load` will rebuild it, whatever it changes in place
            self.method = create_method(self.config.method, self.method.inputs, self.pool, model, self.method.tasks)
        result = self.evaluator.after_task(self.method, work, before)
        self.recorder.finish_task(task, labels, model, result)

    def learn_held_out(self, figures: Summary) -> None:
        """They have given the run's `figures`, and now become more images of known classes."""
        images, classes = Split.join(self.scenario.held_out), len(self.scenario.classes)
        log.info("learning the %d held-out images too", len(images))
        task = Task(len(self.method.tasks), range(classes, classes), images)
        self.method.learn(task, self.recorder.workspace(task.index))
        description = self.evaluator.description(self.method, self.recorder.state.history[-1])
        self.recorder.finish_held_out(images.labels, self.method.model, figures | description)

    def _stored_method(self) -> AnyMethod:
        state = self.recorder.state
        return create_method(self.config.method, state.record.inputs, self.pool, state.model, state.record.task_classes)
