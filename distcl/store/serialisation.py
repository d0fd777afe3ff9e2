"""Values as the bytes of a safetensors file, and back.

A stored value comes back as a `Tree`, and `typed` makes it what it was.
"""

import dataclasses
import json
from collections.abc import Iterator
from functools import cache
from typing import Any, TypeVar

import numpy as np
import safetensors.numpy
from pydantic import ConfigDict, TypeAdapter, ValidationError

from distcl.errors import InputError

Tree = Any
"""Nested dicts (with text keys) and lists, of arrays and JSON values."""

T = TypeVar("T")


class DamagedError(InputError):
    """What a run has stored is not whole."""


def encode(value: object) -> bytes:
    """The file's metadata holds the tree as JSON, with `{"$array": name}` for each array. A dataclass is a dict."""
    arrays: dict[str, np.ndarray] = {}

    def as_json(node: object) -> object:
        if isinstance(node, np.generic):
            return node.item()
        if dataclasses.is_dataclass(node):
            return _fields_of(node)
        if not isinstance(node, np.ndarray):
            raise TypeError(f"a {type(node).__name__} cannot be stored")
        name = str(len(arrays))
        arrays[name] = np.asarray(node, order="C")
        return {"$array": name}

    structure = json.dumps(value, default=as_json)
    return safetensors.numpy.save(arrays, {"tree": structure})


def decode(content: bytes) -> Tree:
    arrays = safetensors.numpy.load(content)
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    return json.loads(
        header["__metadata__"]["tree"],
        object_hook=lambda node: arrays[node["$array"]] if "$array" in node else node,
    )


def typed(tree: Tree, kind: type[T]) -> T:
    """It shares the tree's arrays."""
    try:
        return _adapter(kind).validate_python([tree])[0]  # type: ignore[arg-type]
    except ValidationError as error:
        first = error.errors()[0]
        where = "/".join(map(str, [kind.__name__, *first["loc"][1:]]))
        raise DamagedError(f"a checkpoint holds something unexpected at {where}: {first['msg']}") from None


def nodes_of(value: object) -> Iterator[object]:
    """The value, and everything inside it."""
    yield value
    if dataclasses.is_dataclass(value):
        value = _fields_of(value)
    if isinstance(value, dict | list | tuple):
        for branch in value.values() if isinstance(value, dict) else value:
            yield from nodes_of(branch)


def arrays_in(value: object) -> Iterator[np.ndarray]:
    return (node for node in nodes_of(value) if isinstance(node, np.ndarray))


def _fields_of(instance: Any) -> dict[str, object]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    """For a list, because pydantic takes no settings for a bare dataclass."""
    return TypeAdapter(list[kind], config=ConfigDict(arbitrary_types_allowed=True))
