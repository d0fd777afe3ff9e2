"""What an update does to a model: which classes are new, what they resemble, and what the old ones may lose."""

import dataclasses

import numpy as np

from distcl.data.split import Task
from distcl.methods.base import AnyMethod
from distcl.store.migrations import Summary
from distcl.store.state import BeforeUpdate, NewClass

COMPARED_IMAGES = 64
"""Of each new class."""


def before_update(method: AnyMethod, task: Task, names: list[str], task_ids: bool) -> BeforeUpdate:
    labels = range(method.tasks[-1].stop, task.classes.stop)
    if task_ids:  # no two tasks' classes compete
        return BeforeUpdate([NewClass(names[label]) for label in labels], accuracy=[])
    new_classes = []
    for label in labels:
        images = task.train.of_class(label)[:COMPARED_IMAGES]
        votes = np.bincount(method.predict(images).argmax(1))
        new_classes.append(NewClass(names[label], names[votes.argmax()], float(votes.max() / votes.sum())))
    return BeforeUpdate(new_classes, method.estimates.accuracy if method.estimates else [])


def changes(before: BeforeUpdate, method: AnyMethod, names: list[str]) -> Summary:
    accuracies = zip(names, before.accuracy, method.estimates.accuracy if method.estimates else [])
    return {
        "new_classes": [dataclasses.asdict(each) for each in before.new_classes],
        "expected_loss": {name: old - now for name, old, now in accuracies if old is not None and now is not None},
    }
