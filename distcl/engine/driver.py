"""The one task loop: next task, the method learns, evaluate, checkpoint."""

import dataclasses
import logging

from distcl.data.scenarios import Scenario
from distcl.data.split import Split, Task
from distcl.engine.evaluation import Evaluator
from distcl.engine.metrics import accuracy, accuracy_at_hand
from distcl.engine.progress import RunProgress
from distcl.engine.recorder import Recorder
from distcl.errors import some_of
from distcl.methods.base import AnyMethod, create_method
from distcl.reporting.trackers import Listener, TaskReport
from distcl.runtime.pool import Pool
from distcl.settings.config import Config
from distcl.store.migrations import Summary
from distcl.store.state import TaskResult
from distcl.training.workspace import Workspace

log = logging.getLogger(__name__)


class Driver:
    def __init__(
        self,
        config: Config,
        scenario: Scenario,
        pool: Pool,
        recorder: Recorder,
        evaluator: Evaluator,
        listeners: list[Listener],
    ) -> None:
        self.config, self.scenario, self.pool = config, scenario, pool
        self.recorder, self.evaluator, self.listeners = recorder, evaluator, listeners
        self.method = self._stored_method()

    def run(self) -> None:
        progress = RunProgress(len(self.method.tasks), self.scenario.task_count)
        # Each task gets a `Split` of its own, so that what is decoded or sent of it goes when the task is over.
        waiting = [
            (dataclasses.replace(task, train=task.train[:]), self.recorder.workspace(task.index, progress.note))
            for task in self.scenario.tasks
            if task.index >= len(self.method.tasks)
        ]
        while waiting:
            progress.note()
            for later in waiting:
                self.method.prepare(*later)
            self.learn(*waiting.pop(0))
            progress.finish_task()

    def learn(self, task: Task, work: Workspace) -> None:
        names, labels = self.scenario.names_in(task), task.train.labels
        domain = f", from {self.scenario.domains[task.index]}" if self.scenario.domains else ""
        log.info("task %d: %d images of %s%s", task.index, len(task.train), some_of(names), domain)
        if self.config.method.sees_old_data:
            task = self.scenario.with_earlier_data(task)
        before = self.evaluator.before_task(self.method, task)
        self.method.learn(task, work)
        self.method.tasks.append(task.classes)

        model = self.method.model
        if self.config.method.is_own:  # it is tested as `load` will rebuild it, whatever it changes in place
            self.method = create_method(self.config.method, self.method.inputs, self.pool, model, self.method.tasks)
        result = self.evaluator.after_task(self.method, work, before)
        self.recorder.finish_task(task, labels, model, result)
        for listener in self.listeners:
            listener(self._report(task, names, result))

    def learn_held_out(self, figures: Summary) -> None:
        """They have given the run's `figures`, and now become more images of known classes."""
        images, classes = Split.join(self.scenario.held_out), len(self.scenario.classes)
        log.info("learning the %d held-out images too", len(images))
        task = Task(len(self.method.tasks), range(classes, classes), images)
        self.method.learn(task, self.recorder.workspace(task.index))
        description = self.evaluator.description(self.method, self.recorder.state.history[-1])
        self.recorder.finish_held_out(images.labels, self.method.model, figures | description)

    def _report(self, task: Task, names: list[str], result: TaskResult) -> TaskReport:
        return TaskReport(
            task=task.index,
            tasks=self.scenario.task_count,
            classes=names,
            accuracy=accuracy_at_hand(result.test),
            validation_accuracy=accuracy_at_hand(result.validation),
            task_accuracies=[accuracy(tally) for tally in result.test],
            metrics=list(result.metrics),
        )

    def _stored_method(self) -> AnyMethod:
        state = self.recorder.state
        return create_method(self.config.method, state.record.inputs, self.pool, state.model, state.record.task_classes)
