"""Workers as Ray actors."""

import itertools
import logging
import time
from typing import Any

import ray
import torch
from ray.exceptions import NodeDiedError, ObjectLostError, OutOfMemoryError, RayActorError, RayTaskError
from rich.text import Text

from distcl.errors import DistclError
from distcl.runtime.pool import LOST
from distcl.runtime.worker import Request, Worker
from distcl.settings import ClusterConfig

log = logging.getLogger(__name__)

LOSSES = (RayActorError, NodeDiedError, ObjectLostError, OutOfMemoryError)
MAX_FAILED_STARTS = 10
WAITING_LINE_SECONDS = 30


# Never restarted: it would be blank, and the pool would not know.
@ray.remote(max_restarts=0, concurrency_groups={"pulse": 1})  # type: ignore[call-overload]
class Actor(Worker):
    def __init__(self, cpus: int) -> None:
        device = torch.device("cuda" if ray.get_gpu_ids() else "cpu")
        super().__init__(device, cpus, lambda value: ray.get(value) if isinstance(value, ray.ObjectRef) else value)

    def describe(self) -> str:
        gpus = "".join(f", GPU {number}" for number in ray.get_gpu_ids())
        return f"node {ray.util.get_node_ip_address()}{gpus}, {super().describe()}"

    @ray.method(concurrency_group="pulse")
    def pulse(self) -> None:
        """Answers while `run` is busy, unless the process is frozen or cut off."""


class ActorBackend:
    """Keeps `count` workers: a lost one is replaced, and the rest go on meanwhile.

    An actor that waits for resources is also what asks Ray's autoscaler for a node.
    """

    def __init__(self, count: int, gpus: float, config: ClusterConfig) -> None:
        self.workers: list[int] = []
        self.actors: dict[int, Any] = {}
        self.count, self.gpus, self.config = count, gpus, config
        self._pending: dict[ray.ObjectRef, int] = {}
        self._pulses: dict[int, tuple[ray.ObjectRef, float]] = {}
        self._numbers = itertools.count()
        self._failed_starts = 0
        self._listened = self._heard = time.monotonic()

    def start(self) -> None:
        for _ in range(self.count):
            self._spawn()
        said = begun = time.monotonic()
        while len(self.workers) < self.count:
            self.receive()
            self._heard = begun  # one deadline for them all
            if time.monotonic() - said > WAITING_LINE_SECONDS:
                log.info("waiting for workers: %d of %d are up", len(self.workers), self.count)
                said = time.monotonic()

    def share(self, value: Any) -> Any:
        return ray.put(value)

    def send(self, worker: int, request: Request) -> None:
        self._pending[self.actors[worker].run.remote(request)] = worker

    def receive(self) -> list[tuple[int, Any]]:
        busy = [worker for worker in self._pending.values() if worker in self.workers]
        if busy:
            self._heard = time.monotonic()
        if lost := self._listen(busy):
            return lost
        ready, _ = ray.wait(list(self._pending), timeout=1)
        if ready:
            return self._collect(ready[0])
        if not busy and time.monotonic() - self._heard > self.config.start_seconds:
            free = {kind: ray.available_resources().get(kind, 0) for kind in ("CPU", "GPU")}
            raise DistclError(
                f"only {len(self.workers)} of {self.count} workers with {self.config.cpus_per_worker} CPU and "
                f"{self.gpus:g} GPU each were up after {self.config.start_seconds:g} s (cluster.start_seconds); "
                f"{free['CPU']:g} CPU and {free['GPU']:g} GPU are free"
            )
        return []

    def close(self) -> None:
        for actor in self.actors.values():
            ray.kill(actor)

    def _collect(self, reference: ray.ObjectRef) -> list[tuple[int, Any]]:
        worker = self._pending.pop(reference)
        self._pulses.pop(worker, None)
        try:
            result = ray.get(reference)
        except RayTaskError as error:  # the method's own error, which would only happen again
            if isinstance(error.cause, DistclError):
                raise error.cause from None
            raise DistclError(f"worker {worker} failed:\n{Text.from_ansi(str(error)).plain}") from None
        except LOSSES as error:
            return self._replace(worker, str(error))
        if worker in self.workers:
            return [(worker, result)]
        log.info("worker %d: %s", worker, result)
        self.workers.append(worker)
        self._failed_starts = 0
        return []

    def _listen(self, busy: list[int]) -> list[tuple[int, Any]]:
        """Once a second, takes the busy workers' pulse. Ray itself never notices a frozen process."""
        now = time.monotonic()
        if now - self._listened < 1:
            return []
        self._listened = now
        for worker in busy:
            pulse, since = self._pulses.get(worker, (None, now))
            if pulse is None or ray.wait([pulse], timeout=0)[0]:
                self._pulses[worker] = self.actors[worker].pulse.remote(), now
            elif now - since > self.config.silence_seconds:
                return self._replace(worker, "it stopped answering")
        return []

    def _spawn(self) -> None:
        worker, cpus = next(self._numbers), self.config.cpus_per_worker
        options = {"num_cpus": cpus, "num_gpus": self.gpus, "scheduling_strategy": "SPREAD"}
        self.actors[worker] = Actor.options(**options).remote(cpus)  # type: ignore[attr-defined]
        self._pending[self.actors[worker].describe.remote()] = worker

    def _replace(self, worker: int, reason: str) -> list[tuple[int, Any]]:
        ray.kill(self.actors.pop(worker))  # an unreachable actor may still hold its resources
        self._pending = {reference: owner for reference, owner in self._pending.items() if owner != worker}
        self._spawn()
        if worker in self.workers:
            self.workers.remove(worker)
            return [(worker, LOST)]
        self._failed_starts += 1
        if self._failed_starts == MAX_FAILED_STARTS:
            raise DistclError(f"workers die as they start: {reason}")
        return []
