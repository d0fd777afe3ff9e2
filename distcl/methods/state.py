"""Typed attributes for the entries of a method's `state`, which a checkpoint gives back as plain trees."""

import inspect
import re
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar, cast

from distcl.errors import InputError
from distcl.models.trunk import Trunk
from distcl.store.serialisation import decode, encode, nodes_of, typed

T = TypeVar("T")
State = dict[str, object]

TRUNK = "network/trunk"
"""Where a run stores its pretrained model, beside the method's own entries."""


class Stateful(Protocol):
    state: State


@dataclass
class Entry(Generic[T]):
    """`network = Entry("network", Weights)` makes `self.network` stand for `self.state["network"]`."""

    name: str
    kind: type[T]

    def __get__(self, owner: Stateful, _: type | None = None) -> T:
        return cast(T, owner.state[self.name])

    def __set__(self, owner: Stateful, value: T) -> None:
        owner.state[self.name] = value


@dataclass
class Entries(Generic[T]):
    """`experts = Entries("network/{}", Weights)` makes `self.experts[3]` stand for `self.state["network/3"]`."""

    name: str
    kind: type[T]
    state: State = field(default_factory=dict)

    def __get__(self, owner: Stateful, _: type | None = None) -> "Entries[T]":
        return Entries(self.name, self.kind, owner.state)

    def __getitem__(self, number: int) -> T:
        return cast(T, self.state[self.name.format(number)])

    def __setitem__(self, number: int, value: T) -> None:
        self.state[self.name.format(number)] = value

    def __delitem__(self, number: int) -> None:
        del self.state[self.name.format(number)]


def with_types(method: type, stored: State) -> State:
    """Each entry as the `method` declares it."""
    declared = inspect.getmembers_static(method, lambda member: isinstance(member, Entry | Entries))
    kinds = {entry.name: entry.kind for _, entry in declared}
    patterns = {name: name if name in kinds else re.sub(r"\d+$", "{}", name) for name in stored}
    return {name: typed(tree, kinds.get(patterns[name], object)) for name, tree in stored.items()}


def trunk_in(stored: State) -> Trunk | None:
    return typed(stored[TRUNK], Trunk) if TRUNK in stored else None


def as_stored(state: State) -> State:
    """A copy, as a checkpoint would give it back."""
    try:
        keys = (key for node in nodes_of(state) if isinstance(node, dict) for key in node)
        if odd := [key for key in keys if not isinstance(key, str)]:
            raise TypeError(f"the key {odd[0]!r} would come back as text")
        return {name: decode(encode(value)) for name, value in state.items()}
    except (TypeError, ValueError) as error:
        raise InputError(f"a method's state takes NumPy arrays, numbers, text, lists and dicts: {error}") from None
