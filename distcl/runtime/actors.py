"""Workers as Ray actors."""

import itertools
import logging
from typing import Any

import ray
import torch
from ray.exceptions import NodeDiedError, ObjectLostError, OutOfMemoryError, RayActorError, RayTaskError

from distcl.errors import DistclError
from distcl.runtime.pool import LOST
from distcl.runtime.worker import Request, Worker

log = logging.getLogger(__name__)

LOSSES = (RayActorError, NodeDiedError, ObjectLostError, OutOfMemoryError)
MAX_FAILED_STARTS = 10


@ray.remote(max_restarts=0)  # a restarted actor would be blank, and the pool would not know
class Actor(Worker):
    def __init__(self, cpus: int) -> None:
        torch.set_num_threads(cpus)
        device = torch.device("cuda" if ray.get_gpu_ids() else "cpu")
        super().__init__(device, lambda value: ray.get(value) if isinstance(value, ray.ObjectRef) else value)


class ActorBackend:
    """Keeps `count` workers: a lost one is replaced, and the rest go on meanwhile."""

    def __init__(self, count: int, cpus: int, gpus: float, start_seconds: float) -> None:
        self.workers: list[int] = []
        self.actors: dict[int, Any] = {}
        self.count, self.cpus, self.gpus, self.start_seconds = count, cpus, gpus, start_seconds
        self._pending: dict[ray.ObjectRef, int] = {}
        self._numbers = itertools.count()
        self._failed_starts = 0

    def start(self) -> None:
        for _ in range(self.count):
            self._spawn()
        while len(self.workers) < self.count:
            self.receive()

    def share(self, value: Any) -> Any:
        return ray.put(value)

    def send(self, worker: int, request: Request) -> None:
        self._pending[self.actors[worker].run.remote(request)] = worker

    def receive(self) -> list[tuple[int, Any]]:
        busy = any(worker in self.workers for worker in self._pending.values())
        ready, _ = ray.wait(list(self._pending), timeout=None if busy else self.start_seconds)
        if not ready:
            raise DistclError(
                f"only {len(self.workers)} of {self.count} workers were up after {self.start_seconds:g} s "
                f"(cluster.start_seconds); free resources: {ray.available_resources()}"
            )
        worker = self._pending.pop(ready[0])
        try:
            result = ray.get(ready[0])
        except RayTaskError as error:  # the method's own error, which would only happen again
            if isinstance(error.cause, DistclError):
                raise error.cause from None
            raise
        except LOSSES as error:
            return self._replace(worker, error)
        if worker in self.workers:
            return [(worker, result)]
        log.info("worker %d: %s", worker, result)
        self.workers.append(worker)
        self._failed_starts = 0
        return []

    def close(self) -> None:
        for actor in self.actors.values():
            ray.kill(actor)

    def _spawn(self) -> None:
        worker = next(self._numbers)
        options = {"num_cpus": self.cpus, "num_gpus": self.gpus, "scheduling_strategy": "SPREAD"}
        self.actors[worker] = Actor.options(**options).remote(self.cpus)  # type: ignore[attr-defined]
        self._pending[self.actors[worker].describe.remote()] = worker

    def _replace(self, worker: int, error: Exception) -> list[tuple[int, Any]]:
        ray.kill(self.actors.pop(worker))  # an unreachable actor may still hold its resources
        self._spawn()
        if worker in self.workers:
            self.workers.remove(worker)
            return [(worker, LOST)]
        self._failed_starts += 1
        if self._failed_starts == MAX_FAILED_STARTS:
            raise DistclError(f"workers die as they start: {error}")
        return []
