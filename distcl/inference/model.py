"""A stored model, ready to label images. It needs neither the training data nor Ray."""

import logging
import math
import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import numpy as np
import torch

from distcl.data.distortions import Distortion
from distcl.data.frame_choice import refuse_unsuited
from distcl.data.frames import Frame
from distcl.data.images import Selection, refuse_broken
from distcl.data.listing import File, describe, kinds_of, list_archive, list_folder
from distcl.data.pixels import UNREADABLE_SUFFIXES, Picture, is_image
from distcl.data.sources import open_source
from distcl.data.split import SHARD_VALUES, Split
from distcl.engine.evaluation import MOST_SCORES
from distcl.engine.reading import SHARD
from distcl.errors import InputError, suggest
from distcl.methods.base import create_method
from distcl.models.embedder import Embedder
from distcl.runtime.pool import Pool
from distcl.settings import DataConfig
from distcl.settings.config import Config, locate
from distcl.store.state import RunState

log = logging.getLogger(__name__)

Input = str | os.PathLike[str] | IO[bytes] | Picture


class Prediction(NamedTuple):
    """An image's most probable class, and that class's probability."""

    input: str
    """The file, or the position among the inputs."""
    label: str
    confidence: float


class Model:
    """A finished run's model, which `distcl.load` opens. Several threads may use it at once."""

    def __init__(self, state: RunState, config: Config, pool: Pool) -> None:
        record = state.record
        self.config, self.frame = config, record.frame
        self.classes = record.classes
        """Their names, in the order learned."""
        self.method = create_method(config.method, record.inputs, pool, state.model, record.task_classes)
        self.embedding_trunk = self.method.trunk if config.method.learns_from_features else None
        self._embedder = pool.host(Embedder, self.embedding_trunk) if self.embedding_trunk else None
        self._pool_lock = threading.Lock()

    def predict(
        self, inputs: Input | Iterable[Input], task: int | None = None, unreadable: list[str] | None = None
    ) -> list[Prediction]:
        """Labels files, folders, open files, PIL images, or arrays [H, W], [H, W, C] or [N, H, W(, C)].

        An unreadable image raises `InputError`, unless there is a list `unreadable` for its message.
        """
        named = ((each.path if isinstance(each, File) else str(i), each) for i, each in enumerate(_expand(inputs)))
        return self._label(named, task, unreadable)

    def evaluate(self, data: str | os.PathLike[str], task: int | None = None, **keys: str) -> dict[str, Any]:
        """Accuracy, overall and for each class, on the test split of `data`, or on all of it if it has none.

        `keys`: `layout` and the columns, as in a config's `data` section. The columns default to the run's.
        """
        self.check_task(task)
        known = self.config.data.model_dump() | {"layout": ""}
        config = DataConfig.model_validate(known | keys | {"source": locate(data)})
        source = open_source(config, set(self.classes), for_training=False)
        split = "test" if "test" in source.splits else "train"
        pictures = source.splits[split]
        others = sum(map(len, source.splits.values())) - len(pictures)
        log.info("layout: %s", source.layout)
        log.info("left out: %s", describe(source.left_out + Counter({"images outside the test split": others})))
        present = set(pictures.names)
        if unknown := sorted(present - set(self.classes)):
            raise InputError(f"the model has not learned the class '{unknown[0]}'; {suggest(unknown[0], self.classes)}")

        refuse_unsuited(self.frame, [Selection(pictures, list(range(len(pictures))))])
        errors: list[str] = []
        predictions = self._label(zip(pictures.origins, pictures.items), task, errors)
        refuse_broken(errors)
        right = np.array([each.label == name for each, name in zip(predictions, pictures.names)])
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

    def distortion(self, task: int | None) -> Distortion:
        return Distortion(self.config.scenario.kind, self.config.seed, task or 0, *self.frame.shape[1:])

    def _label(
        self, named: Iterable[tuple[str, Picture]], task: int | None, unreadable: list[str] | None
    ) -> list[Prediction]:
        self.check_task(task)
        decoded, predictions = _decode(named, self.frame, unreadable), []
        size = max(SHARD, SHARD_VALUES // math.prod(self.frame.shape)) * self.method.pool.size
        distortion = self.distortion(task)
        while batch := list(islice(decoded, min(size, max(1, MOST_SCORES // len(self.classes))))):
            images = distortion.of_bytes(np.stack([pixels for _, pixels in batch]))
            for (name, _), row in zip(batch, self._probabilities(Split.of(images), task)):
                predictions.append(Prediction(name, self.classes[row.argmax()], float(row.max())))
        return predictions

    def _probabilities(self, images: Split, task: int | None) -> np.ndarray:
        """Threads decode side by side, and take turns here, where one call uses all cores."""
        with self._pool_lock:
            if self._embedder:
                images = Split.of(np.concatenate(self._embedder.map(Embedder.embed, images.in_batches(SHARD))))
            return self.method.predict(images, task)


def _decode(
    named: Iterable[tuple[str, Picture]], frame: Frame, unreadable: list[str] | None
) -> Iterator[tuple[str, np.ndarray]]:
    for name, picture in named:
        try:
            yield name, frame.decode(picture, f"input {name}" if name.isdigit() else name).pixels
        except InputError as error:
            if unreadable is None:
                raise
            unreadable.append(str(error))


def _expand(inputs: Input | Iterable[Input]) -> Iterator[Picture]:
    if isinstance(inputs, str | os.PathLike):
        yield from _files(Path(inputs))
    elif isinstance(inputs, np.ndarray) and (inputs.ndim < 3 or (inputs.ndim == 3 and inputs.shape[2] in (1, 3, 4))):
        yield inputs
    elif hasattr(inputs, "read"):
        stream = cast(IO[bytes], inputs)
        if stream.seekable():
            stream.seek(0)  # it may have just been written
        yield stream.read()
    elif isinstance(inputs, Iterable) and not isinstance(inputs, bytes | torch.Tensor):
        for each in inputs:
            yield from _expand(cast(Input, each))
    else:
        yield cast(Picture, inputs)  # decoding refuses what is no picture


def _files(path: Path) -> list[File]:
    """Every file that could be an image, so that each gets a label or an error."""
    given = File((path.name,), str(path))
    if not path.is_dir() and given.suffix != ".zip":
        return [given]
    listing = list_folder(path) if path.is_dir() else list_archive(given)
    images = [file for file in listing.files if file.suffix in UNREADABLE_SUFFIXES or is_image(file)]
    if not images:
        raise InputError(f"{path} holds no images")
    if left_out := listing.left_out + kinds_of(set(listing.files).difference(images)):
        log.info("left out of %s: %s", path, describe(left_out))
    return images
