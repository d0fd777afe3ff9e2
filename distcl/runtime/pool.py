"""Schedules calls on workers, and rebuilds what a lost worker held.

A *unit* is a plain class that the pool builds on a worker as `cls(device, *arguments)`. The driver keeps
those arguments and a journal of changes, so any worker can build a copy. A call's result must depend on
these and on its own arguments alone; then it does not matter where, or how often, the call runs.
"""

import itertools
import logging
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Protocol

from distcl.data.split import Split
from distcl.errors import DistclError
from distcl.runtime.worker import Invocation, Request

log = logging.getLogger(__name__)

MAX_ATTEMPTS = 5
SPAN_GAP_SECONDS = 0.2
LOST = object()
"""Stands for the result of a worker that is gone."""


class Backend(Protocol):
    """Where workers live. Each has a number, which a replacement does not reuse."""

    workers: list[int]

    def share(self, value: Any) -> Any:
        """A handle that workers resolve, so that a large value is sent once."""

    def send(self, worker: int, request: Request) -> None: ...

    def receive(self) -> list[tuple[int, Any]]:
        """Waits a moment for something to happen, and returns the workers that finished, with their results."""

    def close(self) -> None: ...


class Future:
    def __init__(self, pool: "Pool") -> None:
        self.pool = pool
        self.done = False
        self.value: Any = None
        self.callback: Callable[[Any], None] | None = None

    def set(self, value: Any) -> None:
        self.done, self.value = True, value
        if self.callback:
            self.callback(value)

    def result(self) -> Any:
        return self.pool.gather([self])[0]


class Unit:
    """The driver's handle on a unit. Workers drop their copies once it is garbage."""

    def __init__(self, pool: "Pool", id: int, name: str | None, recipe: tuple[type, tuple[Any, ...]]) -> None:
        self.pool, self.id, self.name, self.recipe = pool, id, name, recipe
        self.journal: list[Invocation] = []
        self.version = 0

    def call(self, method: str, *arguments: Any, anywhere: bool = False, rank: tuple[int, ...] = ()) -> Future:
        """Queues a call; low ranks go first. A named unit's calls wait for its home, unless `anywhere`."""
        call = _Call(self, (method, self.pool.pack(arguments)), anywhere or not self.name, rank, Future(self.pool))
        self.pool.queue.append(call)
        return call.future

    def map(self, method: str, items: Iterable[Any], *arguments: Any) -> list[Any]:
        """Calls `method(item, *arguments)` for each item, on copies of the unit on all workers."""
        return self.pool.gather([self.call(method, item, *arguments, anywhere=True) for item in items])

    def tell(self, method: str, *arguments: Any, resets: bool = False) -> None:
        """Changes every copy, between calls; the change travels with a copy's next call.

        A change that `resets` the unit makes all earlier ones needless.
        """
        if resets:
            self.journal = []
        self.journal.append((method, arguments))
        self.version += 1


@dataclass(eq=False)
class _Call:
    unit: Unit
    invocation: Invocation
    anywhere: bool
    rank: tuple[int, ...]
    future: Future
    attempts: int = 0


@dataclass
class _Slot:
    """What the driver knows of a worker."""

    call: _Call | None = None
    since: float = 0.0
    versions: dict[int, int] = field(default_factory=dict)


@dataclass
class Span:
    """A worker's time on units of one class, by `time.monotonic`."""

    worker: int
    work: str
    start: float
    stop: float


class Pool:
    """Work advances only inside `gather`, so the driver needs no threads or locks."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.queue: list[_Call] = []
        self.homes: dict[str, int] = {}
        self.spans: list[Span] = []
        self._latest: dict[int, Span] = {}
        self._slots: dict[int, _Slot] = {}
        self._ids = itertools.count()
        self._units: weakref.WeakValueDictionary[int, Unit] = weakref.WeakValueDictionary()
        self._shared: weakref.WeakKeyDictionary[Split, Any] = weakref.WeakKeyDictionary()

    @property
    def size(self) -> int:
        return max(1, len(self.backend.workers))

    def host(self, kind: type, *arguments: Any, name: str | None = None) -> Unit:
        """Units of one `name` share a home: the worker that last ran a call for that name."""
        unit = Unit(self, next(self._ids), name, (kind, self.pack(arguments)))
        self._units[unit.id] = unit
        return unit

    def pack(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """Images go to the object store, once."""
        for value in arguments:
            if isinstance(value, Split) and value not in self._shared:
                self._shared[value] = self.backend.share(Split(value.images, value.labels, value.id))
        return tuple(self._shared[value] if isinstance(value, Split) else value for value in arguments)

    def gather(self, futures: Iterable[Future]) -> list[Any]:
        futures = list(futures)
        for future in futures:
            while not future.done:
                self._dispatch()
                for worker, result in self.backend.receive():
                    self._settle(worker, result)
        return [future.value for future in futures]

    def _dispatch(self) -> None:
        idle = [w for w in self.backend.workers if self._slots.setdefault(w, _Slot()).call is None]
        for call in sorted(self.queue, key=lambda call: call.rank) if idle else ():
            worker = self._choose(call, idle)
            if worker is not None:
                self.queue.remove(call)
                idle.remove(worker)
                self._send(call, worker)
            if not idle:
                return

    def _choose(self, call: _Call, idle: list[int]) -> int | None:
        if call.unit.name is None:
            return min(idle, key=lambda worker: call.unit.id not in self._slots[worker].versions)
        home = self.homes.get(call.unit.name)
        if home in idle:
            return home
        if home is not None and not call.anywhere:
            return None
        residents = Counter(self.homes.values())
        self.homes[call.unit.name] = min(idle, key=lambda worker: residents[worker])
        return self.homes[call.unit.name]

    def _send(self, call: _Call, worker: int) -> None:
        slot, unit = self._slots[worker], call.unit
        forget = [id for id in slot.versions if id not in self._units]
        for id in forget:
            del slot.versions[id]
        recipe = None if unit.id in slot.versions else unit.recipe
        missed = unit.version - slot.versions.get(unit.id, 0)
        changes = unit.journal[-missed:] if missed else []
        slot.call, slot.since, slot.versions[unit.id] = call, time.monotonic(), unit.version
        self.backend.send(worker, Request(unit.id, recipe, [*changes, call.invocation], forget))

    def _note(self, span: Span) -> None:
        last = self._latest.get(span.worker)
        if last and last.work == span.work and span.start - last.stop < SPAN_GAP_SECONDS:
            last.stop = span.stop
        else:
            self._latest[span.worker] = span
            self.spans.append(span)

    def _settle(self, worker: int, result: Any) -> None:
        call, self._slots[worker].call = self._slots[worker].call, None
        assert call is not None
        self._note(Span(worker, call.unit.recipe[0].__name__, self._slots[worker].since, time.monotonic()))
        if result is not LOST:
            call.future.set(result)
            return
        del self._slots[worker]
        self.homes = {name: home for name, home in self.homes.items() if home != worker}
        call.attempts += 1
        what = f"{call.unit.recipe[0].__name__}.{call.invocation[0]}"
        if call.attempts == MAX_ATTEMPTS:
            raise DistclError(f"{MAX_ATTEMPTS} workers died in {what}; they may be running out of memory")
        log.warning("lost worker %d in %s; its work goes to another", worker, what)
        self.queue.insert(0, call)
