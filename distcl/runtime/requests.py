"""What the driver asks of a worker."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, NamedTuple, ParamSpec, Self, TypeVar

import torch

P = ParamSpec("P")
T_co = TypeVar("T_co", covariant=True)


class Recipe(Generic[T_co]):
    """How to build something on any device, as `make(device, *arguments)`."""

    def __init__(
        self, make: Callable[Concatenate[torch.device, P], T_co], /, *arguments: P.args, **keywords: P.kwargs
    ) -> None:
        self.make: Callable[..., T_co] = make
        self.arguments: tuple[object, ...] = arguments
        self.keywords: dict[str, object] = keywords

    def build(self, device: torch.device) -> T_co:
        return self.make(device, *self.arguments, **self.keywords)

    @property
    def identity(self) -> Hashable:
        """Equal for recipes that are made of the very same objects, as long as those live."""
        parts = [*self.arguments, *self.keywords.values()]
        return self.make, *(part.identity if isinstance(part, Recipe) else id(part) for part in parts)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Invocation:
    method: str
    arguments: tuple[object, ...]
    keywords: dict[str, object]


class Request(NamedTuple):
    unit: int
    recipe: Recipe[object] | None
    """If this worker has yet to build the unit."""
    invocations: list[Invocation]
    """The changes that this worker's copy has missed, then the call whose result is wanted."""
    forget: Sequence[int]
    """Units that the driver has dropped."""


class Bulky:
    """A value that goes to the object store once, however many requests mention it. It never changes."""

    def pieces(self) -> Iterator[object]:
        """What is stored. The driver holds one piece at a time."""
        yield vars(self)

    @classmethod
    def of_pieces(cls, pieces: list[Any]) -> Self:
        return cls(**pieces[0])
