"""A run's config: a YAML file or preset, then `KEY=VALUE` overrides."""

import copy
import os
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import yaml
from pydantic import Field, SerializeAsAny, ValidationError

from distcl.common.addresses import is_remote, refuse_password
from distcl.common.plugins import GIVEN, import_own
from distcl.errors import InputError, refuse_non_utf8, suggest
from distcl.settings.methods import MethodConfig, UnreadConfig, registered_methods
from distcl.settings.objects import with_code_named
from distcl.settings.parsing import MAX_CONFIG_BYTES, Overrides, flatten, parse_config, parse_overrides
from distcl.settings.sections import (
    ARCHIVES,
    DATA_SETS,
    IN_PYTHON,
    ClusterConfig,
    DataConfig,
    ScenarioConfig,
    Section,
    UnknownKey,
)

SectionT = TypeVar("SectionT", bound=Section)

_PACKAGE = Path(__file__).parents[1]
PRESETS = _PACKAGE / "presets" if (_PACKAGE / "presets").is_dir() else _PACKAGE.parent / "configs"


Code = Literal["import", "refuse", "skip"]
"""What to do about a module that a config names. `skip` leaves the keys of a user's own method unchecked."""


class Config(Section):
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Root of all randomness."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, into a local run folder. Needs the `tensorboard` extra."""
    mlflow: bool = False
    """Also send them to [MLflow](watching.md#trackers). Needs the `mlflow` extra."""
    wandb: bool = False
    """Also send them to [Weights & Biases](watching.md#trackers). Needs the `wandb` extra."""
    data: DataConfig = DataConfig()
    scenario: ScenarioConfig = ScenarioConfig()
    method: SerializeAsAny[MethodConfig]
    cluster: ClusterConfig = ClusterConfig()

    def for_device(self, gpu: bool) -> "Config":
        return self.model_copy(update={"method": self.method.for_device(gpu)})

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(), sort_keys=False, allow_unicode=True)


def presets() -> dict[str, Path]:
    paths = sorted(PRESETS.rglob("*.yaml"), key=lambda path: (len(path.parts), path))
    return {path.relative_to(PRESETS).with_suffix("").as_posix(): path for path in paths}


def load_config(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Overrides = ()) -> Config:
    """Reads a preset's name, a YAML file or a mapping, applies the overrides and checks the result."""
    tree = source if isinstance(source, Mapping) else _read(os.fspath(source))
    changes = parse_overrides(overrides)
    is_preset = not isinstance(source, Mapping) and not Path(source).is_file()  # it can only mean a named data set
    typed = dict(flatten(changes if is_preset else {**tree, **changes})).get("data.source")
    if typed and isinstance(typed, str | os.PathLike):
        changes["data.source"] = locate(typed)
    return resolve_config(tree, changes)


def resolve_config(tree: Mapping[str, Any], overrides: Overrides = (), code: Code = "import") -> Config:
    tree, changes = copy.deepcopy(with_code_named(tree)), with_code_named(parse_overrides(overrides))
    method = tree.get("method")
    if isinstance(method, dict) and changes.get("method.name", method.get("name")) != method.get("name"):
        del tree["method"]  # one method's keys mean nothing to another
    for key, value in changes.items():
        _assign(tree, key, value)
    if code == "refuse":
        refuse_code(tree)
    return _resolve(tree, imports=code != "skip")


def locate(source: str | os.PathLike[str]) -> str:
    """The data that a user has asked for: a data set's name, or an absolute path, so a run resumes from any folder."""
    if source == IN_PYTHON:
        return IN_PYTHON
    if is_remote(source):
        refuse_password(os.fspath(source))
        return os.fspath(source)
    shelved = Path(os.environ.get("DISTCL_DATA") or os.devnull, source)
    is_only_a_folder = source in ARCHIVES and Path(source).is_dir() and not shelved.exists()
    if is_only_a_folder or not (isinstance(source, str) and source in DATA_SETS):
        path = str(Path(os.path.expanduser(source)).absolute())  # noqa: PTH111 (Path's own fails on an unknown ~name)
        refuse_non_utf8(path)
        return path
    if Path(source).is_dir() and not (shelved.exists() and shelved.samefile(source)):
        raise InputError(
            f"'{source}' is both a folder here and a named data set: write ./{source} for the folder, "
            "or run from another folder for the data set"
        )
    return source


def refuse_code(tree: Mapping[str, Any]) -> None:
    """Refuses a config that names a module."""
    method = tree.get("method")
    for name in (method.get("name"), method.get("backbone")) if isinstance(method, dict) else ():
        if ":" in str(name) and str(name) not in GIVEN:
            raise InputError(
                f"this run needs the code {name!r:.200}, and importing it can do anything on this machine. "
                "If you trust it, add --trust-code (in Python, trust_code=True)"
            )


def _read(name: str) -> dict[str, Any]:
    path = Path(name) if Path(name).is_file() else presets().get(name)
    if path is None:
        raise InputError(f"'{name}' is neither a config file nor a preset; {suggest(name, presets())}")
    with path.open("rb") as file:
        return parse_config(file.read(MAX_CONFIG_BYTES + 1), name)


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".")
    for section in sections:
        tree[section] = tree.get(section) or {}
        tree = tree[section]
        if not isinstance(tree, dict):
            raise InputError(f"{key}: '{section}' is a value, not a section")
    tree[last] = copy.deepcopy(value)  # a later change may reach into it


def _resolve(tree: dict[str, Any], imports: bool) -> Config:
    section = tree.get("method")
    name = section.get("name") if isinstance(section, dict) else None
    if not isinstance(name, str):
        _validate(Config, tree | {"method": {"name": ""}})  # a misspelt heading is the likelier cause
        raise InputError(f"method.name is missing; {suggest('', registered_methods())}")
    method = _validate(_config_class(name) if imports or ":" not in name else UnreadConfig, section, "method")
    for own in method.own_code() if imports else ():
        import_own(own)
    config = _validate(Config, tree | {"method": method})

    if "kind" not in (tree.get("scenario") or {}):
        scenario = config.scenario.model_copy(update={"kind": method.scenarios[0]})
        config = config.model_copy(update={"scenario": scenario})
    if config.scenario.kind not in method.scenarios:
        kinds = ", ".join(method.scenarios)
        raise InputError(f"scenario.kind: {name} cannot learn '{config.scenario.kind}'; choose from {kinds}")
    if isinstance(config.scenario.tasks, list) and config.scenario.kind not in ("class", "task"):
        raise InputError(
            f"scenario.tasks: every task of a '{config.scenario.kind}' scenario has all classes, so give no list"
        )
    if config.scenario.domains and config.scenario.kind not in ("class", "task", "domain"):
        raise InputError(f"scenario.domains: a '{config.scenario.kind}' scenario has no domains")
    if method.learns_from_features and config.scenario.kind in ("permuted", "rotated"):
        raise InputError(f"scenario.kind: '{config.scenario.kind}' needs pixels, not a frozen model's features")
    if config.data.learn_held_out and not method.adds_up:
        config = config.model_copy(update={"data": config.data.model_copy(update={"learn_held_out": False})})
    if not config.data.named:
        config = config.model_copy(
            update={"data": config.data.model_copy(update={"source": locate(config.data.source)})}
        )
    return config


def _config_class(name: str) -> type[MethodConfig]:
    if ":" not in name:
        if name not in registered_methods():
            raise InputError(f"method.name: unknown method '{name}'; {suggest(name, registered_methods())}")
        return registered_methods()[name]
    ancestors = getattr(import_own(name), "__mro__", ())
    for base in (base for ancestor in ancestors for base in vars(ancestor).get("__orig_bases__", ())):
        for config in typing.get_args(base):
            if isinstance(config, type) and issubclass(config, MethodConfig):
                return config
    raise InputError(f"method.name: {name} must be a subclass of Method[ItsConfig]")


def _validate(model: type[SectionT], tree: object, *prefix: str) -> SectionT:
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
