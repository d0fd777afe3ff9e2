"""Units, and the calls that the driver makes on them.

A *unit* is a plain class that the pool builds on a worker as `cls(device, *arguments)`. The driver keeps
those arguments and a journal of changes, so any worker can build a copy. A call's result must depend on
these and on its own arguments alone; then it does not matter where, or how often, the call runs.
"""

from collections.abc import Callable, Iterable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import torch

from distcl.runtime.requests import Invocation, Recipe
from distcl.runtime.scheduler import Backend, Copies, Scheduler
from distcl.runtime.timeline import Timeline

P = ParamSpec("P")
R = TypeVar("R")
Item = TypeVar("Item")
T_co = TypeVar("T_co", covariant=True)


class Future(Generic[R]):
    __slots__ = ("_scheduler", "_value", "done", "on_result")

    def __init__(self, pool: "Pool") -> None:
        self._scheduler = pool.scheduler
        self.done = False
        self.on_result: Callable[[R], None] | None = None

    def set(self, value: R) -> None:
        self.done, self._value = True, value
        if self.on_result:
            self.on_result(value)

    def result(self) -> R:
        """All queued work advances meanwhile, so the driver needs no threads or locks."""
        while not self.done:
            self._scheduler.advance()
        return self._value


class Unit(Generic[T_co]):
    """The driver's handle on a unit. Workers drop their copies once it is garbage.

    A method is given as the function, such as `Expert.fit_gaussians`, or by its name, which mypy cannot check.
    """

    def __init__(self, pool: "Pool", recipe: Recipe[T_co]) -> None:
        self.pool, self.recipe = pool, recipe
        self.copies = Copies(recipe)

    def placed(self, home: str | None, movable: bool = False, rank: tuple[int, ...] = ()) -> Self:
        """Units with the same `home` stay on one worker, and their calls wait for it unless they are `movable`.

        Calls of a low `rank` go first.
        """
        self.copies.home, self.copies.movable, self.copies.rank = home, movable, rank
        return self

    @overload
    def call(
        self, method: Callable[Concatenate[T_co, P], R], /, *arguments: P.args, **keywords: P.kwargs
    ) -> Future[R]: ...

    @overload
    def call(self, method: str, /, *arguments: object, **keywords: object) -> Future[Any]: ...

    def call(self, method: Callable[..., Any] | str, /, *arguments: object, **keywords: object) -> Future[Any]:
        """Queues a call."""
        future: Future[Any] = Future(self.pool)
        name = method if isinstance(method, str) else method.__name__
        self.pool.scheduler.submit(self.copies, Invocation(name, arguments, keywords), future)
        return future

    @overload
    def map(
        self,
        method: Callable[Concatenate[T_co, Item, P], R],
        items: Iterable[Item],
        /,
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> list[R]: ...

    @overload
    def map(self, method: str, items: Iterable[object], /, *arguments: object, **keywords: object) -> list[Any]: ...

    def map(self, method: Any, items: Iterable[object], /, *arguments: object, **keywords: object) -> list[Any]:
        """Calls `method(item, *arguments)` for each item, on copies of the unit on all workers."""
        return gather([self.call(method, item, *arguments, **keywords) for item in items])

    def tell(self, method: Callable[Concatenate[T_co, P], None], /, *arguments: P.args, **keywords: P.kwargs) -> None:
        """Changes every copy, between calls. The change travels with a copy's next call."""
        self.copies.change(Invocation(method.__name__, arguments, keywords))

    def reset(self, method: Callable[Concatenate[T_co, P], None], /, *arguments: P.args, **keywords: P.kwargs) -> None:
        """As `tell`, for a change that makes all earlier ones needless."""
        self.copies.journal = []
        self.tell(method, *arguments, **keywords)

    def mark_last_copy_current(self) -> None:
        """Says that the last call has itself left its copy as the changes would, so they are not sent to it."""
        assert self.copies.last_worker is not None
        self.copies.versions[self.copies.last_worker] = self.copies.version


class Pool:
    def __init__(self, backend: Backend) -> None:
        self.backend, self.scheduler = backend, Scheduler(backend)

    @property
    def size(self) -> int:
        return max(1, len(self.backend.workers))

    def begin_anew(self) -> None:
        """For the next run on the same workers."""
        self.scheduler.timeline = Timeline()

    def host(
        self, kind: Callable[Concatenate[torch.device, P], R], /, *arguments: P.args, **keywords: P.kwargs
    ) -> Unit[R]:
        """The unit `kind(device, *arguments)`. A worker builds it when it gets its first call."""
        return Unit(self, Recipe(kind, *arguments, **keywords))


def gather(futures: list[Future[R]]) -> list[R]:
    return [future.result() for future in futures]
