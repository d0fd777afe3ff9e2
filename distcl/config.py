"""A run's config: a YAML file or preset, then `KEY=VALUE` overrides."""

import copy
import os
import typing
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import (
    Field,
    SerializeAsAny,
    ValidationError,
)

from distcl.errors import InputError, suggest
from distcl.methods import METHODS
from distcl.plugins import import_own
from distcl.settings import (
    DATA_SETS,
    ClusterConfig,
    DataConfig,
    MethodConfig,
    ScenarioConfig,
    Section,
    UnknownKey,
)

MAX_CONFIG_BYTES = 2**20

_PACKAGE = Path(__file__).parent
PRESETS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "configs"

Overrides = Iterable[str] | Mapping[str, Any]


class Config(Section):
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Root of all randomness."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, into a local run folder. Needs the `tensorboard` extra."""
    data: DataConfig = DataConfig()
    scenario: ScenarioConfig = ScenarioConfig()
    method: SerializeAsAny[MethodConfig]
    cluster: ClusterConfig = ClusterConfig()

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(), sort_keys=False, allow_unicode=True)


def presets() -> dict[str, Path]:
    paths = sorted(PRESETS.rglob("*.yaml"), key=lambda path: (len(path.parts), path))
    return {path.relative_to(PRESETS).with_suffix("").as_posix(): path for path in paths}


def load_config(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides = ()) -> Config:
    """Reads a preset's name, a YAML file or a mapping, applies the overrides and checks the result."""
    tree = copy.deepcopy(dict(source)) if isinstance(source, Mapping) else _read(os.fspath(source))
    return _override(tree, overrides)


def config_from_yaml(text: bytes, origin: str, overrides: Overrides = ()) -> Config:
    return _override(_tree(text, origin), overrides)


def _override(tree: dict[str, Any], overrides: Overrides) -> Config:
    changes = parse_overrides(overrides)
    method = tree.get("method")
    if isinstance(method, dict) and changes.get("method.name", method.get("name")) != method.get("name"):
        del tree["method"]  # one method's keys mean nothing to another
    for key, value in changes.items():
        _assign(tree, key, value)
    return _resolve(tree)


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


def split_choices(arguments: Iterable[str]) -> dict[str, list[Any]]:
    """`KEY=A,B` as lists of values. Commas inside brackets or quotes belong to a value."""
    choices = {}
    for argument in arguments:
        key, _, text = argument.partition("=")
        if key in choices:
            raise InputError(f"{key} is given twice")
        choices[key] = _parse_yaml(f"[{text}]", key)
    return choices


class _TextLoader(yaml.BaseLoader):
    """Leaves scalars as text for their key's type to read, so `1e-4` is a number and a class `no` a name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' appears twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: {error.problem}") from None
    except yaml.YAMLError:
        raise InputError(f"{origin} is not text in UTF-8 or UTF-16") from None


def _read(name: str) -> dict[str, Any]:
    path = Path(name) if Path(name).is_file() else presets().get(name)
    if path is None:
        raise InputError(f"'{name}' is neither a config file nor a preset; {suggest(name, presets())}")
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{name} is larger than 1 MiB, the limit for a config")
    return _tree(path.read_bytes(), name)


def _tree(text: bytes, name: str) -> dict[str, Any]:
    tree = _parse_yaml(text, name)
    if not isinstance(tree, dict):
        raise InputError(f"{name} holds no config: expected keys such as 'method:'")
    return tree


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".")
    for section in sections:
        tree[section] = tree.get(section) or {}
        tree = tree[section]
        if not isinstance(tree, dict):
            raise InputError(f"{key}: '{section}' is a value, not a section")
    tree[last] = value


def _resolve(tree: dict[str, Any]) -> Config:
    section = tree.get("method")
    name = section.get("name") if isinstance(section, dict) else None
    if not isinstance(name, str):
        _validate(Config, tree | {"method": {"name": ""}})  # a misspelt heading is the likelier cause
        raise InputError(f"method.name is missing; {suggest('', METHODS)}")
    method = _validate(_config_class(name), section, "method")
    for own in method.own_code():
        import_own(own)
    config: Config = _validate(Config, tree | {"method": method})

    if "kind" not in (tree.get("scenario") or {}):
        scenario = config.scenario.model_copy(update={"kind": method.scenarios[0]})
        config = config.model_copy(update={"scenario": scenario})
    if config.scenario.kind not in method.scenarios:
        kinds = ", ".join(method.scenarios)
        raise InputError(f"scenario.kind: {name} cannot learn '{config.scenario.kind}'; choose from {kinds}")
    if getattr(method, "pretrained", "") and config.scenario.kind in ("permuted", "rotated"):
        raise InputError(f"scenario.kind: '{config.scenario.kind}' needs pixels, not pretrained features")
    if config.data.source not in DATA_SETS:
        source = str(Path(config.data.source).expanduser().absolute())  # so a run resumes from any folder
        config = config.model_copy(update={"data": config.data.model_copy(update={"source": source})})
    return config


def _config_class(name: str) -> type[MethodConfig]:
    if ":" not in name:
        if name not in METHODS:
            raise InputError(f"method.name: unknown method '{name}'; {suggest(name, METHODS)}")
        return METHODS[name]
    for base in getattr(import_own(name), "__orig_bases__", ()):
        for config in typing.get_args(base):
            if isinstance(config, type) and issubclass(config, MethodConfig):
                return config
    raise InputError(f"method.name: {name} must be a subclass of Method[ItsConfig]")


def _validate(model: type[Section], tree: Any, *prefix: str) -> Any:
    try:
        return model.model_validate(tree)
    except ValidationError as failure:
        # A union reports once for each of its types, under names that are no keys.
        problems: dict[str, list[str]] = {}
        given = {}
        for error in failure.errors():
            cause = error.get("ctx", {}).get("error")
            path = [
                *prefix,
                *_keys(model, error["loc"]),
                *([cause.key] if isinstance(cause, UnknownKey) else []),
            ]
            key = ".".join(map(str, path))
            message = "should be a section of keys" if error["type"] == "model_type" else error["msg"]
            problems.setdefault(key, []).append(str(cause or message).removeprefix("Input ").split(", unable")[0])
            given[key] = "" if cause else f" (got {error['input']!r:.60})"
        lines = (f"{key}: {', or '.join(dict.fromkeys(found))}{given[key]}" for key, found in problems.items())
        raise InputError("\n".join(lines)) from None


def _keys(model: Any, location: tuple[int | str, ...]) -> list[int | str]:
    """The part of an error's location that names config keys."""
    if not location or location[0] not in (model.model_fields if hasattr(model, "model_fields") else ()):
        return []
    return [location[0], *_keys(model.model_fields[location[0]].annotation, location[1:])]
