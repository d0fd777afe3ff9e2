"""A stored model, ready to label images. It needs neither the training data nor Ray."""

import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from distcl.data.images import Picture, decode, image_files
from distcl.data.scenarios import distort
from distcl.data.split import Inputs, Split
from distcl.errors import InputError
from distcl.methods.base import create_method
from distcl.runtime.connect import inline_pool
from distcl.settings import ClusterConfig
from distcl.store.checkpoints import Checkpoints, section
from distcl.store.folder import RunFolder

BATCH = 1024

Input = str | os.PathLike[str] | Picture


class Prediction(NamedTuple):
    input: str
    """The file, or the position among the inputs."""
    label: str
    confidence: float


class Model:
    """The model as the run's last finished task left it."""

    def __init__(self, folder: RunFolder) -> None:
        self.config = folder.config()
        parts = Checkpoints(folder).load(lambda name: name == "run" or name.startswith("model/"))
        if parts is None or not parts["run"]["tasks"]:
            raise InputError(f"{folder.location} has not finished a task yet: `distcl resume` continues it")
        run = parts["run"]
        inputs = Inputs(*(tuple(run["inputs"][name]) for name in ("shape", "mean", "std")))
        pool = inline_pool(ClusterConfig(cpus_per_worker=torch.get_num_threads()))
        self.method = create_method(self.config.method, inputs, pool)
        self.method.state = section(parts, "model")
        self.method.tasks = [range(*bounds) for bounds in run["tasks"]]
        self.classes: list[str] = run["classes"][: self.method.tasks[-1].stop]

    def predict(
        self, inputs: Input | Iterable[Input], task: int | None = None, unreadable: list[str] | None = None
    ) -> list[Prediction]:
        """Labels files, folders, PIL images, or uint8 arrays [H, W], [H, W, C] or [N, H, W(, C)].

        An unreadable image raises `InputError`, unless there is a list `unreadable` for its message.
        """
        self._check(task)
        decoded = self._decode(inputs, unreadable)
        predictions = []
        while batch := list(islice(decoded, BATCH)):
            images = np.stack([pixels for _, pixels in batch])
            images = distort(images, self.config.scenario.kind, self.config.seed, task or 0)
            for (name, _), row in zip(batch, self.method.predict(Split.of(images), task)):
                predictions.append(Prediction(name, self.classes[row.argmax()], float(row.max())))
        return predictions

    def _check(self, task: int | None) -> None:
        tasks = f"from 0 to {len(self.method.tasks) - 1}"
        if task is None and self.config.scenario.task_ids:
            raise InputError(f"this model was trained with task ids: give the images' task with --task, {tasks}")
        if task is not None and not 0 <= task < len(self.method.tasks):
            raise InputError(f"--task {task}: this model's tasks run {tasks}")

    def _decode(
        self, inputs: Input | Iterable[Input], unreadable: list[str] | None
    ) -> Iterator[tuple[str, np.ndarray]]:
        for position, picture in enumerate(_expand(inputs)):
            name = str(picture if isinstance(picture, Path) else position)
            try:
                yield (
                    name,
                    decode(
                        picture,
                        self.method.inputs.shape,
                        name if isinstance(picture, Path) else f"input {name}",
                    ),
                )
            except InputError as error:
                if unreadable is None:
                    raise
                unreadable.append(str(error))


def _expand(inputs: Input | Iterable[Input]) -> Iterator[Picture]:
    if isinstance(inputs, str | os.PathLike):
        files = image_files(Path(inputs)) if Path(inputs).is_dir() else [Path(inputs)]
        if not files:
            raise InputError(f"{inputs} holds no images")
        yield from files
    elif isinstance(inputs, np.ndarray) and (inputs.ndim < 3 or (inputs.ndim == 3 and inputs.shape[2] in (1, 3, 4))):
        yield inputs
    elif isinstance(inputs, Iterable) and not isinstance(inputs, bytes):
        for each in inputs:
            yield from _expand(each)
    else:
        yield inputs
