"""A stored model, ready to label images. It needs neither the training data nor Ray."""

import os
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distcl.config import Config
from distcl.data.distortions import distort
from distcl.data.images import Frame, Picture, decode, image_files
from distcl.data.sources import open_source
from distcl.data.split import Inputs, Split
from distcl.embedding import SHARD
from distcl.errors import InputError, suggest
from distcl.methods.base import TRUNK, create_method, in_shards
from distcl.runtime.pool import Pool
from distcl.settings import DataConfig
from distcl.store.checkpoints import Checkpoints, section
from distcl.store.folder import RunFolder

BATCH_VALUES = 2**24
"""Pixel values that are decoded at a time, for each worker."""

Input = str | os.PathLike[str] | Picture


class Prediction(NamedTuple):
    input: str
    """The file, or the position among the inputs."""
    label: str
    confidence: float


class Model:
    """The model as the run's last finished task left it."""

    def __init__(self, folder: RunFolder, config: Config, pool: Pool) -> None:
        self.config = config
        parts = Checkpoints(folder).load(lambda name: name == "run" or name.startswith("model/"))
        if parts is None or not parts["run"]["tasks"]:
            raise InputError(f"{folder.location} has not finished a task yet: `distcl resume` continues it")
        run = parts["run"]
        self.method = create_method(self.config.method, Inputs.of(run["inputs"]), pool)
        self.method.state = section(parts, "model")
        self.method.tasks = [range(*bounds) for bounds in run["tasks"]]
        self.classes: list[str] = run["classes"][: self.method.tasks[-1].stop]

    @cached_property
    def frame(self) -> Frame:
        if TRUNK not in self.method.state:
            return Frame(self.method.inputs.shape)
        from distcl.models.pretrained import frame_of

        return frame_of(self.method.state[TRUNK])

    def predict(
        self, inputs: Input | Iterable[Input], task: int | None = None, unreadable: list[str] | None = None
    ) -> list[Prediction]:
        """Labels files, folders, PIL images, or uint8 arrays [H, W], [H, W, C] or [N, H, W(, C)].

        An unreadable image raises `InputError`, unless there is a list `unreadable` for its message.
        """
        named = ((str(each if isinstance(each, Path) else i), each) for i, each in enumerate(_expand(inputs)))
        return self._label(named, task, unreadable)

    def evaluate(self, data: str | os.PathLike[str], task: int | None = None, **columns: str) -> dict[str, Any]:
        """Accuracy, overall and for each class, on the test split of `data`, or on all of it if it has none."""
        self.check_task(task)
        source = open_source(DataConfig(source=os.fspath(data), **columns))  # type: ignore[arg-type]
        pictures = source.test or source.train
        present = set(pictures.names.tolist())
        if unknown := sorted(present - set(self.classes)):
            raise InputError(f"the model has not learned the class '{unknown[0]}'; {suggest(unknown[0], self.classes)}")
        predictions = self._label(((pictures.origin(row), item) for row, item in enumerate(pictures.items)), task, None)
        right = np.array([each.label for each in predictions]) == pictures.names
        per_class = {name: right[pictures.rows_of(name)] for name in self.classes if name in present}
        return {
            "accuracy": float(right.mean()),
            "images": len(right),
            "per_class": {
                name: {"accuracy": float(each.mean()), "images": len(each)} for name, each in per_class.items()
            },
        }

    def check_task(self, task: int | None) -> None:
        tasks = f"from 0 to {len(self.method.tasks) - 1}"
        if task is None and self.config.scenario.task_ids:
            raise InputError(f"this model was trained with task ids: give the images' task with --task, {tasks}")
        if task is not None and not 0 <= task < len(self.method.tasks):
            raise InputError(f"--task {task}: this model's tasks run {tasks}")
        if task is not None and not self.method.tasks[task]:
            raise InputError(f"--task {task}: that task brought no class of its own")

    def _label(
        self, named: Iterable[tuple[str, Picture]], task: int | None, unreadable: list[str] | None
    ) -> list[Prediction]:
        self.check_task(task)
        decoded, predictions = self._decode(named, unreadable), []
        size = max(SHARD, BATCH_VALUES // int(np.prod(self.frame.shape))) * self.method.pool.size
        while batch := list(islice(decoded, size)):
            images = np.stack([pixels for _, pixels in batch])
            images = distort(images, self.config.scenario.kind, self.config.seed, task or 0)
            for (name, _), row in zip(batch, self.method.predict(self._embed(Split.of(images)), task)):
                predictions.append(Prediction(name, self.classes[row.argmax()], float(row.max())))
        return predictions

    def _decode(
        self, named: Iterable[tuple[str, Picture]], unreadable: list[str] | None
    ) -> Iterator[tuple[str, np.ndarray]]:
        for name, picture in named:
            try:
                yield name, decode(picture, self.frame, f"input {name}" if name.isdigit() else name)
            except InputError as error:
                if unreadable is None:
                    raise
                unreadable.append(str(error))

    def _embed(self, images: Split) -> Split:
        if TRUNK not in self.method.state:
            return images
        from distcl.models.pretrained import Embedder

        return Split.of(in_shards(self.method.hosted(TRUNK, Embedder), "embed", images, SHARD))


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
