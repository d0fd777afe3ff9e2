"""Requests in the form in which they travel. What several of them have in common is pickled and stored once."""

import io
import pickle
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import ray
from ray import cloudpickle

from distcl.runtime.requests import Bulky, Invocation, Recipe, Request

LARGE_BYTES = 100_000
"""From this size on, a pickle goes through the object store, and an array is read there without a copy."""


class Parcel(NamedTuple):
    """A bulky value's pieces in the object store."""

    kind: type[Bulky]
    pieces: list["ray.ObjectRef[object]"]


# Plain tuples, because pickling a class's name would cost more than all the rest of a small message.
Pickled = tuple[bytes, list[pickle.PickleBuffer], list[Parcel]]
Packed: TypeAlias = "Pickled | ray.ObjectRef[Pickled]"
Message: TypeAlias = "tuple[int, int, Packed | None, list[Packed], Sequence[int]]"
"""A serial number, then the fields of a `Request`."""


class Packer:
    """The driver's side. What it has stored stays for as long as the original lives."""

    def __init__(self) -> None:
        self._sent = 0
        self._parcels: weakref.WeakKeyDictionary[Bulky, Parcel] = weakref.WeakKeyDictionary()
        self._packed: weakref.WeakKeyDictionary[object, Packed] = weakref.WeakKeyDictionary()

    def pack(self, request: Request) -> Message:
        self._sent += 1
        recipe = None if request.recipe is None else self._once(request.recipe)
        return self._sent, request.unit, recipe, list(map(self._once, request.invocations)), request.forget

    def parcel_of(self, value: Bulky) -> Parcel:
        if value not in self._parcels:
            self._parcels[value] = Parcel(type(value), [ray.put(piece) for piece in value.pieces()])
        return self._parcels[value]

    def _once(self, value: Recipe[object] | Invocation) -> Packed:
        if value not in self._packed:
            plain = value if isinstance(value, Recipe) else (value.method, value.arguments, value.keywords)
            pickled = content, buffers, _ = _Pickler(self).pickled(plain)
            self._packed[value] = ray.put(pickled) if buffers or len(content) >= LARGE_BYTES else pickled
        return self._packed[value]


class Unpacker:
    """A worker's side. It keeps the last value that came in several pieces, since a task's calls all mention it."""

    def __init__(self) -> None:
        self._kept: tuple[str, Bulky] | None = None

    def unpack(self, message: Message) -> Request:
        _, unit, packed_recipe, invocations, forget = message
        recipe = None if packed_recipe is None else self._load(packed_recipe)
        return Request(unit, recipe, [Invocation(*self._load(each)) for each in invocations], forget)

    def _load(self, packed: Packed) -> Any:
        content, buffers, parcels = packed if isinstance(packed, tuple) else ray.get(packed)
        return _Unpickler(content, buffers, list(map(self._open, parcels))).load()

    def _open(self, parcel: Parcel) -> Bulky:
        if len(parcel.pieces) == 1:
            return parcel.kind.of_pieces(ray.get(parcel.pieces))
        name = parcel.pieces[0].hex()  # a reference would keep the pieces in the object store
        if self._kept is None or self._kept[0] != name:
            self._kept = None  # first, so that two are never held
            self._kept = name, parcel.kind.of_pieces(ray.get(parcel.pieces))
        return self._kept[1]


class _Pickler(cloudpickle.CloudPickler):
    def __init__(self, packer: Packer) -> None:
        self.packer, self.file = packer, io.BytesIO()
        self.parcels: list[Parcel] = []
        buffers: list[pickle.PickleBuffer] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if buffer.raw().nbytes < LARGE_BYTES:
                return True
            buffers.append(buffer)
            return False

        self.buffers = buffers
        super().__init__(self.file, 5, stays_inside)

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, Bulky):
            return None
        self.parcels.append(self.packer.parcel_of(value))
        return len(self.parcels) - 1

    def pickled(self, value: object) -> Pickled:
        self.dump(value)
        return self.file.getvalue(), self.buffers, self.parcels


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, buffers: list[pickle.PickleBuffer], bulky: list[Bulky]) -> None:
        super().__init__(io.BytesIO(content), buffers=buffers)
        self.bulky = bulky

    def persistent_load(self, position: int) -> Bulky:
        return self.bulky[position]
