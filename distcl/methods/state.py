"""Typed attributes for the entries of a method's `state`, which a checkpoint gives back as plain trees."""

from typing import Generic, Protocol, TypeVar, cast

from distcl.errors import InputError
from distcl.models.trunk import Trunk
from distcl.store.serialisation import Tree, decode, encode, nodes_of, typed

T = TypeVar("T")


class Stateful(Protocol):
    state: dict[str, Tree]
    typed_state: dict[str, tuple[Tree, object]]


class Entry(Generic[T]):
    """`network = Entry("network", Weights)` makes `self.network` stand for `self.state["network"]`.

    It is the same object for as long as the entry is not replaced.
    """

    def __init__(self, name: str, kind: type[T]) -> None:
        self.name, self.kind = name, kind

    def __get__(self, owner: Stateful, _: type | None = None) -> T:
        stored = owner.state[self.name]
        if self.name not in owner.typed_state or owner.typed_state[self.name][0] is not stored:
            owner.typed_state[self.name] = stored, typed(stored, self.kind)
        return cast(T, owner.typed_state[self.name][1])

    def __set__(self, owner: Stateful, value: T) -> None:
        owner.state[self.name] = value
        owner.typed_state[self.name] = value, value


class Entries(Generic[T]):
    """`experts = Entries("network/{}", Weights)` makes `self.experts[3]` stand for `self.state["network/3"]`."""

    def __init__(self, pattern: str, kind: type[T]) -> None:
        self.pattern, self.kind = pattern, kind

    def __get__(self, owner: Stateful, _: type | None = None) -> "Numbered[T]":
        return Numbered(self, owner)


class Numbered(Generic[T]):
    def __init__(self, entries: Entries[T], owner: Stateful) -> None:
        self.pattern, self.kind, self.owner = entries.pattern, entries.kind, owner

    def __getitem__(self, number: int) -> T:
        return Entry(self.pattern.format(number), self.kind).__get__(self.owner)

    def __setitem__(self, number: int, value: T) -> None:
        Entry(self.pattern.format(number), self.kind).__set__(self.owner, value)

    def __delitem__(self, number: int) -> None:
        del self.owner.state[self.pattern.format(number)]
        self.owner.typed_state.pop(self.pattern.format(number), None)


TRUNK = Entry("network/trunk", Trunk)
"""The entry that a run with a pretrained model starts with."""


def as_stored(state: dict[str, Tree]) -> dict[str, Tree]:
    """A copy, as a checkpoint would give it back. The trunk is large and read-only, so it stays as it is."""
    try:
        keys = (key for node in nodes_of(state) if isinstance(node, dict) for key in node)
        if odd := [key for key in keys if not isinstance(key, str)]:
            raise TypeError(f"the key {odd[0]!r} would come back as text")
        return {name: value if name == TRUNK.name else decode(encode(value)) for name, value in state.items()}
    except (TypeError, ValueError) as error:
        raise InputError(f"a method's state takes NumPy arrays, numbers, text, lists and dicts: {error}") from None
