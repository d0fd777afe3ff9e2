"""What runs in each of Ray Serve's replicas. Every request names its model, so a new replica needs no briefing."""

import asyncio
import logging
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import ray
from ray import serve
from ray.serve._private import replica as serve_replica
from ray.serve.handle import DeploymentHandle

from distcl.errors import InputError
from distcl.inference.model import Model
from distcl.inference.prediction import Question
from distcl.runtime.capacity import Capacity, Demand
from distcl.runtime.connect import inline_pool
from distcl.settings import ClusterConfig

BATCH_SIZE = 16

Answer = Mapping[str, str | float]


@dataclass(frozen=True)
class Edition:
    """A run's state and config, in the object store."""

    name: str
    content: ray.ObjectRef = field(compare=False)


class Job(NamedTuple):
    model: Model
    pixels: np.ndarray
    question: Question


class Replica:
    def __init__(self, cluster: ClusterConfig, has_gpu: bool) -> None:
        self.cluster = cluster.model_copy(update={"gpus_per_worker": "auto" if has_gpu else 0})
        self.models: dict[str, asyncio.Future[Model]] = {}
        self.compute = ThreadPoolExecutor(1)  # each thread would keep its own compiled kernels and its own helpers
        # Next, Serve opens a port on all interfaces, for a transport that is not used here. This is private API.
        open_port = serve_replica.add_port_to_grpc_server
        serve_replica.add_port_to_grpc_server = lambda server, address: open_port(server, "127.0.0.1:0")

    async def load(self, edition: Edition) -> None:
        await self._model(edition)

    async def label(self, edition: Edition, picture: bytes, question: Question) -> Answer:
        model = await self._model(edition)
        try:
            model.check(question)
            decoded = await asyncio.to_thread(model.frame.decode, picture, "the body")
        except InputError as error:
            message = str(error).replace("--top-k ", "?top_k=").replace("--task ", "?task=")
            return {"error": message.replace("--task", "?task").replace("--reject", "?reject")}
        return await self._batched(Job(model, decoded.pixels, question))

    @serve.batch(max_batch_size=BATCH_SIZE, batch_wait_timeout_s=0)  # what has come meanwhile; it waits for nothing
    async def _batched(self, jobs: list[Job]) -> list[Answer]:
        return await asyncio.wrap_future(self.compute.submit(_answer, jobs))

    async def _model(self, edition: Edition) -> Model:
        """It keeps the last two, since requests for both may mingle during a switch."""
        if edition.name not in self.models:
            self.models = dict(list(self.models.items())[-1:])
            self.models[edition.name] = asyncio.wrap_future(self.compute.submit(self._load, edition))
        return await asyncio.shield(self.models[edition.name])

    def _load(self, edition: Edition) -> Model:
        state, config = ray.get(edition.content)
        model = Model(state, config, inline_pool(self.cluster))
        task = next(index for index, classes in enumerate(model.method.tasks) if classes)
        blank = np.zeros(model.frame.shape, np.uint8)  # the networks are built for the first answer
        model.answer([("", blank)], Question(task if config.scenario.task_ids else None))
        return model


@contextmanager
def deployed(cluster: ClusterConfig, capacity: Capacity) -> Iterator[DeploymentHandle]:
    """`cluster.workers` replicas, under a name of their own, since a cluster may serve other things too."""
    name, gpus = f"distcl-{uuid.uuid4().hex[:8]}", capacity.gpu_share(cluster)
    quiet = {"log_level": "ERROR", "enable_access_log": False}
    deployment = serve.deployment(Replica).options(
        num_replicas=capacity.allot(cluster, Demand(1)).workers,
        max_ongoing_requests=2 * BATCH_SIZE,
        ray_actor_options={"num_cpus": cluster.threads, "num_gpus": gpus},
        logging_config=quiet,
    )
    logging.getLogger("ray.serve").disabled = True  # the server says what a user needs to know
    without_warnings = {"runtime_env": {"env_vars": {"PYTHONWARNINGS": "ignore"}}}  # of Ray's about Ray's own calls
    serve.start(proxy_location="Disabled", logging_config=quiet, controller_options=without_warnings)
    try:
        yield serve.run(deployment.bind(cluster, gpus > 0), name=name, route_prefix=None)
    finally:
        serve.delete(name)


def _answer(jobs: list[Job]) -> list[Answer]:
    alike: dict[tuple[Model, Question], list[int]] = defaultdict(list)
    for position, job in enumerate(jobs):
        alike[job.model, job.question].append(position)
    answers: dict[int, Answer] = {}
    for (model, question), positions in alike.items():
        predictions = model.answer([("", jobs[position].pixels) for position in positions], question)
        for position, prediction in zip(positions, predictions):
            answers[position] = {key: value for key, value in prediction.columns().items() if key != "input"}
    return [answers[position] for position in range(len(jobs))]
