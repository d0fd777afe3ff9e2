"""Workers as Ray actors, from the driver."""

import itertools
import logging
import math
import time
import uuid
from typing import Any, NamedTuple

import ray
import torch
from ray import exceptions
from ray.exceptions import RayError, RayTaskError
from rich.text import Text

from distcl.errors import DistclError
from distcl.runtime.actor import LOSSES, Actor, Fault
from distcl.runtime.capacity import Allotment, Arrivals
from distcl.runtime.packing import Message, Packer
from distcl.runtime.requests import Request
from distcl.runtime.scheduler import LOST
from distcl.settings import ClusterConfig

log = logging.getLogger(__name__)

MAX_FAILED_STARTS = 10
RELAY_FROM = 6
"""With so many requests at once, the driver calls about √n workers, and each of those calls the rest of its group."""
REFUSALS: dict[type[RayError], str] = {
    exceptions.RuntimeEnvSetupError: "a node could not unpack the code that the driver sent",
    exceptions.ActorUnschedulableError: "no node can hold a worker",
    exceptions.ObjectStoreFullError: "Ray's object store is full: give it more memory, or lower data.image_size",
    exceptions.OutOfDiskError: "Ray's object store and the disk that it spills to are full: free some of that disk",
}

Results = list[tuple[int, object]]


class Pending(NamedTuple):
    worker: int
    group: dict[int, Message] | None = None
    """What the worker relays, its own message included."""


class ActorBackend:
    """Keeps the allotted workers: a lost one is replaced, and the rest go on meanwhile.

    An actor that waits for resources is also what asks Ray's autoscaler for a node.
    """

    def __init__(self, allotment: Allotment, config: ClusterConfig, room: float = math.inf) -> None:
        """`room`: for how many such workers the cluster can ever have it."""
        self.workers: list[int] = []
        self.device_here: torch.device | None = None
        self.actors: dict[int, Any] = {}
        self.allotment, self.config, self.room = allotment, config, room
        self.cpus = allotment.threads
        self._descriptions: dict[int, str] = {}
        self._faults: list[Fault] = []
        self._retired: list[Any] = []
        """Actors that only hold a faulty GPU, so that no replacement is put on it."""
        self._packer, self._prefix = Packer(), uuid.uuid4().hex
        self._pending: dict[ray.ObjectRef[Any], Pending] = {}
        self._starting: set[int] = set()
        self._busy: set[int] = set()
        self._pulses: dict[int, tuple[ray.ObjectRef[None], float]] = {}
        self._numbers = itertools.count()
        self._failed_starts = 0
        self._listened = self._heard = time.monotonic()

    def start(self) -> None:
        """Workers that come later join the run."""
        for _ in range(self.allotment.workers):
            self._spawn()
        arrivals, least = Arrivals("workers", self.config), self.config.least_of(self.allotment.workers)
        while arrivals.goes_on(len(self.workers), self._possible, enough=len(self.workers) >= least):
            self._listen()
            self._refuse_fewer_than(least)
        self._heard = time.monotonic()

    def describe(self) -> list[str]:
        return [f"worker {worker}: {self._descriptions[worker]}" for worker in sorted(self.workers)]

    def send(self, requests: dict[int, Request], together: bool) -> None:
        try:
            messages = [(worker, self._packer.pack(request)) for worker, request in sorted(requests.items())]
        except RayError as error:
            raise _refusal(error) from None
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
        results = self._take_pulses() or self._listen()
        self._refuse_fewer_than(1)
        if not (results or self.workers) and time.monotonic() - self._heard > self.config.start_seconds:
            seconds = self.config.start_seconds
            raise DistclError(f"all workers are lost, and no other was up after {seconds:g} s (cluster.start_seconds)")
        return results

    def release_workers(self) -> int:
        """Lets all go but those that hold faulty GPUs, and returns how many those are."""
        while self.actors:
            ray.kill(self.actors.popitem()[1])
        return len(self._retired)

    def close(self) -> None:
        self.release_workers()
        for actor in self._retired:
            ray.kill(actor)

    @property
    def _possible(self) -> int:
        return int(min(self.allotment.workers, self.room - len(self._retired)))

    def _refuse_fewer_than(self, least: float) -> None:
        if self._possible < least:
            causes = dict.fromkeys(f"{fault.place} cannot be used: {fault.cause}" for fault in self._faults)
            remedy = "Too few GPUs are left: mend them, or set cluster.gpus_per_worker=0 to use CPUs"
            raise DistclError("\n".join([*causes, remedy]))

    def _listen(self) -> Results:
        ready, others = ray.wait(list(self._pending), timeout=1)
        if ready and len(others) > 1:
            ready += ray.wait(others, num_returns=len(others), timeout=0)[0]
        return [result for reference in ready for result in self._collect(reference)]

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
            if isinstance(error.cause, RayError):
                raise _refusal(error.cause) from None
            raise DistclError(f"a worker failed:\n{Text.from_ansi(str(error)).plain}") from None
        except LOSSES as error:
            return self._replace(worker, str(error))
        except RayError as error:
            raise _refusal(error) from None

        group = self._pending.pop(reference).group
        results = [(worker, answer)] if group is None else self._results_of_group(group, answer)
        return [settled for each in results for settled in self._settle(*each)]

    def _settle(self, worker: int, answer: object) -> Results:
        if isinstance(answer, Fault):
            log.warning("worker %d: %s is faulty: %s", worker, answer.place, answer.cause)
            # A new process mends many faults, so a GPU that did work gets one more chance.
            is_lasting = worker in self._starting or any(fault.place == answer.place for fault in self._faults)
            self._faults.append(answer)
            return self._replace(worker, answer.cause, retire=is_lasting and self.allotment.gpus > 0)
        if worker in self._starting:
            log.info("worker %d: %s", worker, answer)
            self._starting.remove(worker)
            self.workers.append(worker)
            self._descriptions[worker], self._failed_starts = str(answer), 0
            return []
        self._finish(worker)
        return [(worker, answer)]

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
        worker, cpus, gpus = next(self._numbers), self.allotment.cpus, self.allotment.gpus
        name = self._name(worker)
        options = {"name": name, "num_cpus": cpus, "num_gpus": gpus, "scheduling_strategy": "SPREAD"}
        self.actors[worker] = Actor.options(**options).remote(name, self.cpus)  # type: ignore[attr-defined]
        self._starting.add(worker)
        self._pending[self.actors[worker].describe.remote()] = Pending(worker)

    def _replace(self, worker: int, reason: str, retire: bool = False) -> Results:
        if retire:
            self._retired.append(self.actors.pop(worker))
        else:
            ray.kill(self.actors.pop(worker))  # an unreachable actor may still hold its resources
        self._finish(worker)
        for reference in [reference for reference, pending in self._pending.items() if pending.worker == worker]:
            self._results_of_group(self._pending.pop(reference).group or {}, answers={})
        self._spawn()
        if worker not in self._starting:
            self.workers.remove(worker)
            return [(worker, LOST)]
        self._starting.remove(worker)
        self._failed_starts += not retire
        if self._failed_starts == MAX_FAILED_STARTS:
            raise DistclError(f"workers die as they start: {reason}")
        return []


def _refusal(error: RayError) -> DistclError:
    """For what Ray cannot do, and would not do at a second try."""
    cause = Text.from_ansi(str(error)).plain.strip()
    return DistclError(f"{REFUSALS.get(type(error), 'Ray failed')}:\n{cause}")
