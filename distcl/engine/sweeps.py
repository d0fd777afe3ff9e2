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
from distcl.settings.objects import with_code_named
from distcl.settings.parsing import flatten, split_choices
from distcl.store.disk import PARTIAL
from distcl.store.folder import Folder, Location
from distcl.store.migrations import upgrade_config

MAX_RUNS = 10_000
NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,2})?"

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


class SweepFile(BaseModel):
    runs: Annotated[list[ListedRun], Field(min_length=1)]
    tuned: bool = False


def expand(configs: Sequence[Location], grid: Grid) -> list[Member]:
    """Every distinct combination, checked before anything starts."""
    choices, sources = choices_of(grid), sources_of(configs)
    for key, values in choices.items():
        if any(map(is_range, values)):
            raise InputError(f"{key} is a range: add --trials N, to draw so many values and tune")
    count = len(sources) * math.prod(map(len, choices.values()))
    if count > MAX_RUNS:
        raise InputError(f"the sweep has {count:,} runs, and the limit is {MAX_RUNS:,}")
    product = itertools.product(sources, *choices.values())
    varied = [key for key, values in choices.items() if len(values) > 1]
    return members_for(((source, dict(zip(choices, values))) for source, *values in product), varied)


def members_for(
    combinations: Iterable[tuple[str, dict[str, Any]]], varied: list[str], most: int = MAX_RUNS
) -> list[Member]:
    """One for each config and its changes, unless an earlier one came to the same."""
    members: dict[str, Member] = {}
    names = set()
    for source, given in combinations:
        changes = with_code_named(given)
        try:
            config = load_config(source, changes)
        except InputError as error:
            raise error if source in str(error) else InputError(f"{source}: {error}") from None
        swept = [f"{key}={_text(changes[key])}" for key in varied]
        stem = source.removesuffix(".yaml").removesuffix(".yml")
        stem = Path(stem).name if Path(source).is_file() else stem
        name = re.sub(r"[^\w.=+-]+", "_", "_".join([stem, *swept]), flags=re.ASCII)[:120]
        if name.lower() in names:
            name += f"_{len(members)}"
        names.add(name.lower())
        head = str(changes.get("method.name", stem))  # another method leaves little of the config but its data
        told = [each for each in swept if not each.startswith(("seed=", "data.", "scenario.", "method.name="))]
        label = " ".join([head.removeprefix("__main__:"), *told])
        members.setdefault(config.model_dump_json(), Member(name, label, config))
        if len(members) == most:
            break
    return list(members.values())


def sources_of(configs: Sequence[Location]) -> list[str]:
    if not configs:
        raise InputError("a sweep needs a config or a preset")
    return [each for config in configs for each in _matching(os.fspath(config))]


def choices_of(grid: Grid) -> dict[str, list[Any]]:
    if isinstance(grid, Mapping):
        choices = {k: list(v) if isinstance(v, Iterable) and not isinstance(v, str) else [v] for k, v in grid.items()}
    else:
        choices = split_choices([grid] if isinstance(grid, str) else grid)
    for key, values in choices.items():
        if not values:
            raise InputError(f"{key} has no value")
    if not all(isinstance(each, str | os.PathLike) for each in choices.get("data.source", ())):
        raise InputError("data.source: a sweep's runs read their data from a path; save it first, as with numpy.savez")
    return choices


def is_range(value: object) -> bool:
    """`LOW..HIGH`, or one of Ray Tune's own."""
    return bool(ends_of(value)) or type(value).__module__.startswith("ray.tune.")


def ends_of(value: object) -> tuple[float, float] | None:
    match = re.fullmatch(rf"({NUMBER})\.\.({NUMBER})", value) if isinstance(value, str) else None
    return (float(match[1]), float(match[2])) if match else None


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


def create(folder: Folder, members: list[Member], tuned: bool = False) -> None:
    if folder.has("sweep.json"):
        raise InputError(f"{folder.location} already holds a sweep: choose another --out, or use `distcl resume`")
    folder.make("")
    if set(folder.list("")) - {f"sweep.json{PARTIAL}"}:
        raise InputError(f"{folder.location} is not empty: choose another --out")
    runs = [{"name": each.name, "label": each.label, "config": each.config.model_dump()} for each in members]
    folder.write_json("sweep.json", {"runs": runs, "tuned": tuned})


def listing(folder: Folder) -> SweepFile:
    try:
        return SweepFile.model_validate(folder.read_json("sweep.json"))
    except ValidationError:
        raise InputError(f"{folder.child('sweep.json')} is damaged: its runs can still be opened one by one") from None


def members_of(folder: Folder, changes: Mapping[str, Any], trust_code: bool) -> list[Member]:
    runs = listing(folder).runs
    code: Code = "import" if trust_code else "refuse"
    if "data.source" in changes and len({str(dict(flatten(run.config)).get("data.source")) for run in runs}) > 1:
        raise InputError("data.source: this sweep's runs have different data; resume them one by one")
    return [Member(run.name, run.label, resolve_config(upgrade_config(run.config), changes, code)) for run in runs]
