"""Prints docs/configuration.md from the config classes."""

import json
import typing
from collections.abc import Iterator
from types import UnionType
from typing import Any

from distcl.settings import Section, TrainConfig, registered_methods
from distcl.settings.config import Config

HEADER = """# Configuration

A config is a YAML file or a preset (`distcl list`), followed by `KEY=VALUE` changes such as `seed=1`,
`method.train.lr=3e-4` or `scenario.class_order=[3,1,4]`. Only `method.name` is required. Changing
`method.name` on the command line drops the file's other `method` keys. A file may take 1 MiB.

`make docs` writes this page.
"""


def reference() -> str:
    parts = [HEADER, "## Every run\n", _table(_rows(Config, ""))]
    for name, config in registered_methods().items():
        about = f"{config.__doc__} Scenarios: {', '.join(config.scenarios)}.\n"
        parts += [f"## `method.name: {name}`\n", about, _table(_rows(config, "method."))]
    parts += [
        "## Training sections\n",
        "The keys of every section of type `training`.\n",
        _table(_rows(TrainConfig, "")),
    ]
    return "\n".join(parts)


def _table(rows: Iterator[str]) -> str:
    return "| Key | Type | Default | Meaning |\n|---|---|---|---|\n" + "".join(rows)


def _rows(model: type[Section], prefix: str, defaults: Section | None = None) -> Iterator[str]:
    for key, field in model.model_fields.items():
        if field.is_required():
            continue
        default = getattr(defaults, key, field.default)
        if isinstance(default, TrainConfig):
            changed = ", ".join(f"{k} {_value(v)}" for k, v in default.model_dump(exclude_defaults=True).items())
            yield f"| `{prefix}{key}` | [training](#training-sections) | {changed} | {field.description} |\n"
        elif isinstance(default, Section):
            yield from _rows(type(default), f"{prefix}{key}.", default)
        else:
            yield f"| `{prefix}{key}` | {_type(field.annotation)} | {_value(default)} | {field.description} |\n"


def _value(value: Any) -> str:
    return "`" + json.dumps(value).replace('"', "") + "`"


def _type(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Literal:
        return ", ".join(map(_value, arguments))
    if origin is typing.Annotated:
        return _type(arguments[0])
    if origin in (typing.Union, UnionType):
        return " or ".join(map(_type, arguments))
    return f"list of {_type(arguments[0])}" if origin is list else annotation.__name__


if __name__ == "__main__":
    print(reference(), end="")
