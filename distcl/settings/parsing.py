"""Reads YAML and `KEY=VALUE` arguments into plain trees."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import yaml

from distcl.errors import InputError

MAX_CONFIG_BYTES = 2**20
MAX_VALUES = 200_000

Overrides = Iterable[str] | Mapping[str, Any]


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for their key's type to read, so `1e-4` is a number and a class `no` a name."""

    values = 0

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """An alias gives a copy, so that a change to one key leaves the other, and counts each time that it is used."""
        self.values += 1
        if self.values > MAX_VALUES:
            problem = f"with its aliases written out it has over {MAX_VALUES:,} values, the limit for a config"
            raise yaml.MarkedYAMLError(problem=problem)
        value = super().construct_object(node, deep)
        del self.constructed_objects[node]
        return value

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key must be a name", problem_mark=key.start_mark)
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' appears twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


def parse_config(text: bytes, origin: str) -> dict[str, Any]:
    if len(text) > MAX_CONFIG_BYTES:
        raise InputError(f"{origin} is larger than 1 MiB, the limit for a config")
    tree = _parse_yaml(text, origin)
    if not isinstance(tree, dict):
        raise InputError(f"{origin} holds no config: expected keys such as 'method:'")
    return tree


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    if isinstance(overrides, Mapping):
        return dict(overrides)
    changes = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"'{override}' is not KEY=VALUE")
        changes[key] = _parse_yaml(text, key) if text.startswith(("[", "{", "'", '"')) else text
    return changes


def only_for_the_cluster(overrides: Overrides, when: str, data_keys: Sequence[str] = ()) -> dict[str, Any]:
    """The overrides, if all are in the `cluster` section or among these keys of the `data` section."""
    changes, keys = parse_overrides(overrides), [f"data.{key}" for key in data_keys]
    for key in changes:
        if key not in keys and key.split(".")[0] != "cluster":
            raise InputError(f"{key}: only {', '.join(['cluster.* keys', *keys])} can change {when}")
    return changes


def split_choices(arguments: Iterable[str]) -> dict[str, list[Any]]:
    """`KEY=A,B` as lists of values. Commas inside brackets or quotes belong to a value."""
    choices = {}
    for argument in arguments:
        key, _, text = argument.partition("=")
        if key in choices:
            raise InputError(f"{key} is given twice")
        choices[key] = _parse_yaml(f"[{text}]", key)
    return choices


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value, under its dotted key."""
    for key, value in tree.items():
        yield from flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else [(f"{prefix}{key}", value)]


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: {error.problem}") from None
    except yaml.YAMLError:
        raise InputError(f"{origin} is not text in UTF-8 or UTF-16") from None
    except RecursionError:
        raise InputError(f"{origin} is nested too deeply to be a config") from None
