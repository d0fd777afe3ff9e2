"""A sweep: a folder of runs, one for each combination of configs and values."""

import fnmatch
import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from distcl.errors import InputError
from distcl.settings.config import Code, Config, load_config, presets, resolve_config
from distcl.settings.parsing import flatten, split_choices
from distcl.store.disk import PARTIAL
from distcl.store.folder import Folder, Location
from distcl.store.migrations import upgrade_config

MAX_RUNS = 10_000

Grid = Iterable[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Member:
    name: str
    label: str
    """The config and the swept values, less those that make the protocol, and the seed."""
    config: Config


class ListedRun(BaseModel):
    """A member as `sweep.json` has it."""

    name: Annotated[str, Field(pattern=r"^[\w.=+-]*[\w=+-][\w.=+-]*$")]
    label: str
    config: dict[str, Any]


class _SweepFile(BaseModel):
    runs: Annotated[list[ListedRun], Field(min_length=1)]


def expand(configs: Sequence[Location], grid: Grid) -> list[Member]:
    """Every distinct combination, checked before anything starts."""
    choices, sources = _choices(grid), [each for config in configs for each in _matching(os.fspath(config))]
    if not sources:
        raise InputError("a sweep needs a config or a preset")
    count = len(sources) * math.prod(map(len, choices.values()))
    if count > MAX_RUNS:
        raise InputError(f"the sweep has {count:,} runs, and the limit is {MAX_RUNS:,}")
    members: dict[str, Member] = {}
    names = set()
    for source, *values in itertools.product(sources, *choices.values()):
        changes = dict(zip(choices, values))
        try:
            config = load_config(source, changes)
        except InputError as error:
            raise error if source in str(error) else InputError(f"{source}: {error}") from None
        swept = [f"{key}={_text(value)}" for key, value in changes.items() if len(choices[key]) > 1]
        stem = source.removesuffix(".yaml").removesuffix(".yml")
        stem = Path(stem).name if Path(source).is_file() else stem
        name = re.sub(r"[^\w.=+-]+", "_", "_".join([stem, *swept]), flags=re.ASCII)[:120]
        if name.lower() in names:
            name += f"_{len(members)}"
        names.add(name.lower())
        head = str(changes.get("method.name", stem))  # another method leaves little of the config but its data
        told = [each for each in swept if not each.startswith(("seed=", "data.", "scenario.", "method.name="))]
        label = " ".join([head, *told])
        members.setdefault(config.model_dump_json(), Member(name, label, config))
    return list(members.values())


def _choices(grid: Grid) -> dict[str, list[Any]]:
    if isinstance(grid, Mapping):
        choices = {k: list(v) if isinstance(v, Iterable) and not isinstance(v, str) else [v] for k, v in grid.items()}
    else:
        choices = split_choices([grid] if isinstance(grid, str) else grid)
    for key, values in choices.items():
        if not values:
            raise InputError(f"{key} has no value")
    return choices


def _matching(config: str) -> list[str]:
    """The presets that a pattern stands for, or else the config itself. As in a shell, `*` stops at a slash."""
    if Path(config).is_file() or not set(config) & set("*?["):
        return [config]
    found = [name for name in fnmatch.filter(presets(), config) if name.count("/") == config.count("/")]
    if not found:
        raise InputError(f"no preset matches '{config}': `distcl list` shows them")
    return found


def _text(value: Any) -> str:
    return f"[{','.join(map(_text, value))}]" if isinstance(value, list) else str(value)


def create(folder: Folder, members: list[Member]) -> None:
    if folder.has("sweep.json"):
        raise InputError(f"{folder.location} already holds a sweep: choose another --out, or use `distcl resume`")
    folder.make("")
    if set(folder.list("")) - {f"sweep.json{PARTIAL}"}:
        raise InputError(f"{folder.location} is not empty: choose another --out")
    runs = [{"name": each.name, "label": each.label, "config": each.config.model_dump()} for each in members]
    folder.write_json("sweep.json", {"runs": runs})


def listed_runs(folder: Folder) -> list[ListedRun]:
    try:
        return _SweepFile.model_validate(folder.read_json("sweep.json")).runs
    except ValidationError:
        raise InputError(f"{folder.child('sweep.json')} is damaged: its runs can still be opened one by one") from None


def members_of(folder: Folder, changes: Mapping[str, Any], trust_code: bool) -> list[Member]:
    runs = listed_runs(folder)
    code: Code = "import" if trust_code else "refuse"
    if "data.source" in changes and len({str(dict(flatten(run.config)).get("data.source")) for run in runs}) > 1:
        raise InputError("data.source: this sweep's runs have different data; resume them one by one")
    return [Member(run.name, run.label, resolve_config(upgrade_config(run.config), changes, code)) for run in runs]
