"""A stored model, ready to label images. It needs neither the training data nor Ray."""

import logging
import math
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import numpy as np
import torch

from distcl.common.calibration import LEAST_IMAGES, probabilities
from distcl.common.threads import map_on_threads
from distcl.common.torch_settings import decoding_threads
from distcl.data.distortions import Distortion
from distcl.data.frame_choice import refuse_unsuited
from distcl.data.frames import Decoded
from distcl.data.images import Pictures, Selection, refuse_broken
from distcl.data.listing import File
from distcl.data.pixels import Picture
from distcl.data.split import SHARD_IMAGES, SHARD_VALUES, Split
from distcl.engine.evaluation import MOST_SCORES
from distcl.engine.reading import SHARD
from distcl.errors import InputError
from distcl.inference.assessment import Assessment, read_labelled
from distcl.inference.inputs import Input, pictures_in
from distcl.inference.prediction import Prediction, Question
from distcl.methods.base import create_method
from distcl.models.embedder import Embedder
from distcl.runtime.pool import Pool
from distcl.settings.config import Config
from distcl.store.state import RunState

log = logging.getLogger(__name__)

Named = tuple[str, Picture]


class Model:
    """A finished run's model, which `distcl.load` opens. Several threads may use it at once."""

    def __init__(self, state: RunState, config: Config, pool: Pool) -> None:
        record = state.record
        self.config, self.frame, self.pool = config, record.frame, pool
        self.classes = record.classes
        """Their names, in the order learned."""
        self.method = create_method(config.method, record.inputs, pool, state.model, record.task_classes)
        self.calibration = self.method.calibration(state.history[-1].calibration)
        self.temperature = self.calibration.temperature if self.calibration else 1.0
        self.embedding_trunk = self.method.trunk if config.method.learns_from_features else None
        self._embedder = pool.host(Embedder, self.embedding_trunk) if self.embedding_trunk else None
        self._pool_lock = threading.Lock()

    def predict(
        self,
        inputs: Input | Iterable[Input],
        task: int | None = None,
        unreadable: list[str] | None = None,
        *,
        top_k: int = 1,
        reject: bool = False,
    ) -> list[Prediction]:
        """Labels files, folders, open files, PIL images, arrays [(N,) H, W(, C)], tensors or data sets.

        An unreadable image raises `InputError`, unless there is a list `unreadable` for its message.
        """
        return list(self.stream(inputs, task, unreadable, top_k=top_k, reject=reject))

    def stream(
        self,
        inputs: Input | Iterable[Input],
        task: int | None = None,
        unreadable: list[str] | None = None,
        *,
        top_k: int = 1,
        reject: bool = False,
    ) -> Iterator[Prediction]:
        """As `predict`, but it yields each batch's answers as soon as it has them."""
        question = Question(task, top_k, reject)
        self.check(question)
        named: Iterable[Named] = (
            (each.path if isinstance(each, File) else str(i), each) for i, each in enumerate(pictures_in(inputs))
        )
        given = inputs if isinstance(inputs, list | tuple) else [inputs]
        if all(isinstance(each, str | os.PathLike | Picture) for each in given):  # they can be counted at no cost
            named = list(named)
        return self._label(named, question, unreadable)

    def evaluate(self, data: object, task: int | None = None, **keys: str) -> dict[str, Any]:
        """Accuracy, overall and for each class, on the test split of `data`, or on all of it if it has none.

        `keys`: `layout` and the columns, as in a config's `data` section. The columns default to the run's.
        """
        return self.assess(read_labelled(data, self.config, self.classes, keys), task).figures()

    def assess(self, pictures: Pictures, task: int | None) -> Assessment:
        question = Question(task, reject=self.can_reject)
        self.check(question)
        refuse_unsuited(self.frame, [Selection(pictures, list(range(len(pictures))))])
        errors: list[str] = []
        predictions = list(self._label(list(zip(pictures.origins, pictures.items)), question, errors))
        refuse_broken(errors)
        return Assessment(self.classes_of(task), pictures, predictions)

    def check_task(self, task: int | None) -> None:
        tasks = f"from 0 to {len(self.method.tasks) - 1}"
        if task is None and self.config.scenario.task_ids:
            raise InputError(f"this model was trained with task ids: give the images' task with --task, {tasks}")
        if task is not None and not 0 <= task < len(self.method.tasks):
            raise InputError(f"--task {task}: this model's tasks run {tasks}")
        if task is not None and not self.method.tasks[task]:
            raise InputError(f"--task {task}: that task has no class of its own")

    def check(self, question: Question) -> None:
        self.check_task(question.task)
        if question.top_k < 1:
            raise InputError(f"--top-k {question.top_k}: it must be at least 1")
        if question.reject and not self.can_reject:
            raise InputError(
                f"--reject needs a model that was calibrated on {LEAST_IMAGES} images or more: update this one with "
                "more images. All methods but lda take them from data.validation"
            )

    @property
    def can_reject(self) -> bool:
        return self.calibration is not None and self.calibration.images >= LEAST_IMAGES

    def classes_of(self, task: int | None) -> list[str]:
        """Those that an answer can name."""
        return self.classes if task is None else [self.classes[label] for label in self.method.tasks[task]]

    def distortion(self, task: int | None) -> Distortion:
        return Distortion(self.config.scenario.kind, self.config.seed, task or 0, *self.frame.shape[1:])

    def _label(self, named: Iterable[Named], question: Question, unreadable: list[str] | None) -> Iterator[Prediction]:
        total, done, begun = len(named) if isinstance(named, list) else 0, 0, time.monotonic()
        for batch in self._decoded(named):
            for _, image in batch:
                if isinstance(image, InputError):
                    if unreadable is None:
                        raise image
                    unreadable.append(str(image))
            if readable := [(name, image.pixels) for name, image in batch if isinstance(image, Decoded)]:
                yield from self.answer(readable, question)
            done += len(batch)
            if total > len(batch):
                log.info("images", extra={"progress": (done, total, (time.monotonic() - begun) * (total / done - 1))})

    def answer(self, images: Sequence[tuple[str, np.ndarray]], question: Question) -> list[Prediction]:
        """For named images that the `frame` has decoded."""
        names, pixels = zip(*images)
        logits = self._logits(Split.of(self.distortion(question.task).of_bytes(np.stack(pixels))), question.task)
        confidences = probabilities(logits, self.temperature)
        choices = len(self.classes_of(question.task))
        ranks = np.argsort(-logits, 1, kind="stable")[:, : min(question.top_k, choices)]
        predictions = [
            Prediction.of(name, [(self.classes[label], float(row[label])) for label in ranked])
            for name, row, ranked in zip(names, confidences, ranks.tolist())
        ]
        if not (question.reject and self.calibration):
            return predictions
        novelties = self.calibration.novelty(logits).tolist()
        return [each.judged(novelty, self.calibration.threshold) for each, novelty in zip(predictions, novelties)]

    def _logits(self, images: Split, task: int | None) -> np.ndarray:
        """Threads decode side by side, and take turns here, where one call uses all cores."""
        with self._pool_lock:
            if self._embedder:
                images = Split.of(np.concatenate(self._embedder.map(Embedder.embed, images.in_batches(SHARD))))
            return self.method.predict(images, task)

    def _decoded(self, named: Iterable[Named]) -> Iterator[list[tuple[str, Decoded | InputError]]]:
        """In batches. Unless this machine's cores label them too, the next is decoded while one is labelled."""
        device = self.pool.backend.device_here
        threads = decoding_threads(device) if device else torch.get_num_threads()
        size = SHARD if self.method.trunk else min(SHARD_IMAGES, SHARD_VALUES // math.prod(self.frame.shape))
        size, waiting = max(1, min(size * self.pool.size, MOST_SCORES // len(self.classes))), iter(named)

        def decode(each: Named) -> tuple[str, Decoded | InputError]:
            name, picture = each
            return name, self.frame.try_to_decode(picture, f"input {name}" if name.isdigit() else name)

        def next_batch() -> list[tuple[str, Decoded | InputError]]:
            if isinstance(named, list):
                return map_on_threads(decode, list(islice(waiting, size)), threads)
            return list(map(decode, islice(waiting, size)))  # each at once: a generator may refill one array

        if device and device.type == "cpu":
            yield from iter(next_batch, [])
            return
        with ThreadPoolExecutor(1) as ahead:
            coming = ahead.submit(next_batch)
            while batch := coming.result():
                coming = ahead.submit(next_batch)
                yield batch
