"""Gives calls to workers, and gives them again if a worker is lost. A call's cost does not grow with the workers."""

import heapq
import itertools
import logging
import math
import time
import weakref
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch

from distcl.errors import DistclError
from distcl.runtime.requests import Invocation, Recipe, Request
from distcl.runtime.timeline import Span, Timeline

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 5
HOMES_COMPARED = 8
"""A new home is the least crowded among so many of the workers that have been idle longest."""
LOST = object()
"""Stands for the result of a worker that is gone."""


class Backend(Protocol):
    """Where workers live. Each has a number, which a replacement does not reuse."""

    workers: list[int]
    cpus: int
    """Threads of each."""
    device_here: torch.device | None
    """The worker's, if it is inside this process."""

    def send(self, requests: dict[int, Request], together: bool) -> None:
        """By worker. If they are wanted `together`, no result is of use before the last."""

    def receive(self) -> list[tuple[int, object]]:
        """Waits a moment for something to happen, and returns the workers that finished, with their results."""

    def describe(self) -> list[str]:
        """Where each worker is, and on which device."""

    def close(self) -> None: ...


class Copies:
    """A unit's copies on the workers, and what it takes to bring one up to date."""

    _ids = itertools.count()

    def __init__(self, recipe: Recipe[object]) -> None:
        self.id, self.recipe = next(self._ids), recipe
        self.journal: list[Invocation] = []
        self.version = 0
        """How many changes there have been. The journal has the last of them."""
        self.versions: dict[int, int] = {}
        """Of each worker's copy."""
        self.last_worker: int | None = None
        self.home: str | None = None
        self.movable = False
        self.rank: tuple[int, ...] = ()

    def change(self, invocation: Invocation) -> None:
        self.journal.append(invocation)
        self.version += 1


class Receiver(Protocol):
    def set(self, value: Any) -> None: ...


class Call(NamedTuple):
    """The first two fields order it in the queue."""

    rank: tuple[int, ...]
    number: int
    unit: Copies
    invocation: Invocation
    receiver: Receiver
    attempts: int = 0
    lost_at: float = -math.inf


@dataclass(slots=True)
class Slot:
    """What the driver knows of a worker."""

    running: Call | None = None
    since: float = 0.0
    heard_at: float = field(default_factory=time.monotonic)
    """When it was last known to be alive."""
    waiting: list[Call] = field(default_factory=list)
    """Calls whose home it is."""
    dropped: list[int] = field(default_factory=list)
    """Units that it has yet to forget."""


class Scheduler:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.timeline = backend, Timeline()
        self._queue: list[Call] = []
        self._numbers = itertools.count()
        self._slots: dict[int, Slot] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()
        """In the order in which they finished."""
        self._homes: dict[str, int] = {}
        self._residents: Counter[int] = Counter()

    def submit(self, unit: Copies, invocation: Invocation, receiver: Receiver) -> None:
        heapq.heappush(self._queue, Call(unit.rank, next(self._numbers), unit, invocation, receiver))

    def advance(self) -> None:
        """Gives out what can run, and takes the results that come in the next moment."""
        if len(self._slots) != len(self.backend.workers):
            for worker in sorted(set(self.backend.workers) - self._slots.keys(), reverse=True):
                self._slots[worker], self._idle[worker] = Slot(), None
        self._dispatch()
        for worker, result in self.backend.receive():
            self._settle(worker, result)

    def _dispatch(self) -> None:
        requests: dict[int, Request] = {}
        while self._idle and self._queue:
            call = heapq.heappop(self._queue)
            worker = self._choose(call.unit)
            if worker in self._idle:
                requests[worker] = self._start(call, worker)
            else:
                self._slots[worker].waiting.append(call)
        if requests:
            one_map = len({request.unit for request in requests.values()}) == 1
            self.backend.send(requests, together=one_map and not self._queue)

    def _choose(self, unit: Copies) -> int:
        if unit.home is None:  # a worker that has just finished is the likeliest to have a copy
            last = unit.last_worker
            return last if last is not None and last in self._idle else next(reversed(self._idle))
        if unit.home in self._homes:
            home = self._homes[unit.home]
            if home in self._idle or (home in self._slots and not unit.movable):
                return home
            self._residents[home] -= 1
        home = min(itertools.islice(self._idle, HOMES_COMPARED), key=self._residents.__getitem__)
        self._homes[unit.home] = home
        self._residents[home] += 1
        return home

    def _start(self, call: Call, worker: int) -> Request:
        unit, slot, recipe = call.unit, self._slots[worker], None
        if worker not in unit.versions:
            recipe = unit.recipe
            weakref.finalize(unit, slot.dropped.append, unit.id)
        missed = unit.version - unit.versions.get(worker, 0)
        changes = unit.journal[-missed:] if missed else []
        unit.versions[worker], unit.last_worker = unit.version, worker
        del self._idle[worker]
        slot.running, slot.since = call, time.monotonic()
        forget = tuple(slot.dropped)
        del slot.dropped[: len(forget)]  # the garbage collector may add to it at any moment
        return Request(unit.id, recipe, [*changes, call.invocation], forget)

    def _settle(self, worker: int, result: object) -> None:
        slot = self._slots[worker]
        assert slot.running is not None
        call, slot.running = slot.running, None
        kind, now = call.unit.recipe.make.__name__, time.monotonic()
        self.timeline.note(Span(worker, kind, slot.since, now))
        while slot.waiting:
            heapq.heappush(self._queue, slot.waiting.pop())
        if result is not LOST:
            self._idle[worker], slot.heard_at = None, now
            call.receiver.set(result)
            return

        del self._slots[worker]
        if slot.heard_at > call.lost_at:  # otherwise it may have died with the last one, as a node's idle workers do
            call = call._replace(attempts=call.attempts + 1, lost_at=now)
        what = f"{kind}.{call.invocation.method}"
        if call.attempts == MAX_ATTEMPTS:
            raise DistclError(f"{MAX_ATTEMPTS} workers died in {what}; they may be running out of memory")
        log.warning("lost worker %d in %s; its work goes to another", worker, what)
        heapq.heappush(self._queue, call)
