"""Workers as Ray actors, from the driver."""

import itertools
import logging
import math
import time
import uuid
from typing import Any, NamedTuple

import ray
import torch
from ray.exceptions import RayTaskError
from rich.text import Text

from distcl.errors import DistclError
from distcl.runtime.actor import LOSSES, Actor
from distcl.runtime.packing import Message, Packer
from distcl.runtime.requests import Request
from distcl.runtime.scheduler import LOST
from distcl.settings import ClusterConfig

log = logging.getLogger(__name__)

MAX_FAILED_STARTS = 10
WAITING_LINE_SECONDS = 30
RELAY_FROM = 6
"""With so many requests at once, the driver calls about √n workers, and each of those calls the rest of its group."""

Results = list[tuple[int, object]]


class Pending(NamedTuple):
    worker: int
    group: dict[int, Message] | None = None
    """What the worker relays, its own message included."""


class ActorBackend:
    """Keeps `count` workers: a lost one is replaced, and the rest go on meanwhile.

    An actor that waits for resources is also what asks Ray's autoscaler for a node.
    """

    def __init__(self, count: int, gpus: float, config: ClusterConfig) -> None:
        self.workers: list[int] = []
        self.device_here: torch.device | None = None
        self.actors: dict[int, Any] = {}
        self.count, self.gpus, self.config = count, gpus, config
        self._packer, self._prefix = Packer(), uuid.uuid4().hex
        self._pending: dict[ray.ObjectRef[Any], Pending] = {}
        self._starting: set[int] = set()
        self._busy: set[int] = set()
        self._pulses: dict[int, tuple[ray.ObjectRef[None], float]] = {}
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

    def send(self, requests: dict[int, Request], together: bool) -> None:
        messages = [(worker, self._packer.pack(request)) for worker, request in sorted(requests.items())]
        self._busy.update(requests)
        if not together or len(messages) < RELAY_FROM:
            for worker, message in messages:
                self._send_directly(worker, message)
            return
        size = math.ceil(math.sqrt(len(messages)))
        for start in range(0, len(messages), size):
            relay, group = messages[start][0], dict(messages[start : start + size])
            named = {self._name(worker): message for worker, message in group.items()}
            self._pending[self.actors[relay].relay.remote(named)] = Pending(relay, group)

    def receive(self) -> Results:
        if self._busy:
            self._heard = time.monotonic()
        if lost := self._take_pulses():
            return lost
        ready, others = ray.wait(list(self._pending), timeout=1)
        if ready and len(others) > 1:
            ready += ray.wait(others, num_returns=len(others), timeout=0)[0]
        if not ready and not self._busy and time.monotonic() - self._heard > self.config.start_seconds:
            free = {kind: ray.available_resources().get(kind, 0) for kind in ("CPU", "GPU")}
            raise DistclError(
                f"only {len(self.workers)} of {self.count} workers with {self.config.cpus_per_worker} CPU and "
                f"{self.gpus:g} GPU each were up after {self.config.start_seconds:g} s (cluster.start_seconds); "
                f"{free['CPU']:g} CPU and {free['GPU']:g} GPU are free"
            )
        return [result for reference in ready for result in self._collect(reference)]

    def close(self) -> None:
        for actor in self.actors.values():
            ray.kill(actor)

    def _name(self, worker: int) -> str:
        return f"{self._prefix}-{worker}"

    def _send_directly(self, worker: int, message: Message) -> None:
        self._pending[self.actors[worker].run.remote(message)] = Pending(worker)

    def _collect(self, reference: "ray.ObjectRef[Any]") -> Results:
        worker = self._pending[reference].worker
        try:
            answer = ray.get(reference)
        except RayTaskError as error:  # the method's own error, which would only happen again
            del self._pending[reference]
            self._finish(worker)
            if isinstance(error.cause, DistclError):
                raise error.cause from None
            raise DistclError(f"a worker failed:\n{Text.from_ansi(str(error)).plain}") from None
        except LOSSES as error:
            return self._replace(worker, str(error))

        group = self._pending.pop(reference).group
        if worker in self._starting:
            log.info("worker %d: %s", worker, answer)
            self._starting.remove(worker)
            self.workers.append(worker)
            self._failed_starts = 0
            return []
        results = [(worker, answer)] if group is None else self._results_of_group(group, answer)
        for each, _ in results:
            self._finish(each)
        return results

    def _results_of_group(self, group: dict[int, Message], answers: dict[str, object]) -> Results:
        """A worker without an answer is asked directly, which shows whether it is lost."""
        results: Results = []
        for worker in group.keys() & self.actors.keys():
            if self._name(worker) in answers:
                results.append((worker, answers[self._name(worker)]))
            else:
                self._send_directly(worker, group[worker])
        return results

    def _finish(self, worker: int) -> None:
        self._busy.discard(worker)
        self._pulses.pop(worker, None)

    def _take_pulses(self) -> Results:
        """Once a second, of the busy workers. Ray itself never notices a frozen process."""
        now = time.monotonic()
        if now - self._listened < 1:
            return []
        self._listened = now
        asked = [pulse for pulse, _ in self._pulses.values()]
        silent = set(ray.wait(asked, num_returns=len(asked), timeout=0)[1]) if asked else set()
        for worker in self._busy:
            pulse, since = self._pulses.get(worker, (None, now))
            if pulse not in silent:
                self._pulses[worker] = self.actors[worker].pulse.remote(), now
            elif now - since > self.config.silence_seconds:
                return self._replace(worker, "it stopped answering")
        return []

    def _spawn(self) -> None:
        worker, cpus = next(self._numbers), self.config.cpus_per_worker
        name = self._name(worker)
        options = {"name": name, "num_cpus": cpus, "num_gpus": self.gpus, "scheduling_strategy": "SPREAD"}
        self.actors[worker] = Actor.options(**options).remote(name, cpus)  # type: ignore[attr-defined]
        self._starting.add(worker)
        self._pending[self.actors[worker].describe.remote()] = Pending(worker)

    def _replace(self, worker: int, reason: str) -> Results:
        ray.kill(self.actors.pop(worker))  # an unreachable actor may still hold its resources
        self._finish(worker)
        for reference in [reference for reference, pending in self._pending.items() if pending.worker == worker]:
            self._results_of_group(self._pending.pop(reference).group or {}, answers={})
        self._spawn()
        if worker not in self._starting:
            self.workers.remove(worker)
            return [(worker, LOST)]
        self._starting.remove(worker)
        self._failed_starts += 1
        if self._failed_starts == MAX_FAILED_STARTS:
            raise DistclError(f"workers die as they start: {reason}")
        return []
