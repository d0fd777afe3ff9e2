"""A tuned sweep: its trials are drawn at the start, and the poor ones are stopped between tasks."""

import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter, ValidationError

from distcl.common.plugins import require
from distcl.engine import sweeps
from distcl.errors import InputError
from distcl.settings.config import Config, load_config
from distcl.settings.objects import with_code_named
from distcl.settings.parsing import flatten
from distcl.store.folder import Folder, Location

TUNABLE_DATA_KEYS = {"image_size", "fit", "channels", "pixel_range", "learn_held_out"}
"""Trials that differed in any other would be judged on different images."""
DRAWS_A_TRIAL = 20
"""A small space has fewer distinct trials than were asked for."""
HISTORY = "trials.json"
NO_VALIDATION = "tuning judges by validation images, and there are none: raise data.validation"


class Verdict(NamedTuple):
    trial: str
    tasks: int
    accuracy: float
    """On validation data, after so many `tasks`."""
    goes_on: bool


def draw(configs: Sequence[Location], grid: sweeps.Grid, trials: int) -> list[sweeps.Member]:
    """The same arguments give the same trials."""
    if not 0 < trials <= sweeps.MAX_RUNS:
        raise InputError(f"--trials {trials}: it must be from 1 to {sweeps.MAX_RUNS:,}")
    _require_tune()
    sources, choices = sweeps.sources_of(configs), sweeps.choices_of(grid)
    varied = [key for key, values in choices.items() if len(values) > 1 or sweeps.is_range(values[0])]
    if len(sources) == 1 and not varied:
        raise InputError("--trials needs something to tune, such as method.train.lr=1e-4..1e-2")
    members = sweeps.members_for(_combinations(sources, choices, trials), varied, most=trials)
    _refuse_different_protocols([member.config for member in members])
    return members


def _require_tune() -> None:
    require("tune", "pandas", "tensorboardX")


def _refuse_different_protocols(configs: list[Config]) -> None:
    first, *others = (
        dict(flatten(each.model_dump(include={"seed", "data", "scenario"}, exclude={"data": TUNABLE_DATA_KEYS})))
        for each in configs
    )
    for key, value in first.items():
        if any(other[key] != value for other in others):
            raise InputError(f"{key} cannot be tuned, since all trials must be judged alike: sweep it without --trials")


def _combinations(
    sources: list[str], choices: dict[str, list[Any]], trials: int
) -> Iterator[tuple[str, dict[str, Any]]]:
    from distcl.runtime import tune

    rng = np.random.default_rng(0)
    for _ in range(DRAWS_A_TRIAL * trials):
        source = tune.one_of(sources).sample(random_state=rng)
        changes = {key: tune.one_of(values).sample(random_state=rng) for key, values in choices.items()}
        settled = {key: value for key, value in changes.items() if not sweeps.is_range(value)}
        for key, value in changes.items():
            if ends := sweeps.ends_of(value):
                if ends[0] >= ends[1]:
                    raise InputError(f"{key}: the range {value} must go from the lower end to the higher")
                changes[key] = _draw_between(*ends, _takes_whole_numbers(source, settled, key, ends), rng)
            elif isinstance(value, tune.Domain):
                drawn = value.sample(random_state=rng)
                changes[key] = drawn.item() if isinstance(drawn, np.generic) else drawn
        yield source, changes


def _takes_whole_numbers(source: str, changes: dict[str, Any], key: str, ends: tuple[float, float]) -> bool:
    """Whether the range's ends are whole, and the config refuses a fraction for that key."""
    if not all(end.is_integer() for end in ends):
        return False
    try:
        load_config(source, with_code_named(changes | {key: ends[0] + 0.5}))
    except InputError:
        return True
    return False


def _draw_between(low: float, high: float, whole: bool, rng: np.random.Generator) -> float:
    """For a short name, a fraction keeps three digits beyond those that the range's ends share."""
    from distcl.runtime import tune

    value: float = tune.between(low, high, whole).sample(random_state=rng)
    if whole:
        return value
    shared = max(0, math.floor(math.log10(max(abs(low), abs(high)) / (high - low))))
    return min(high, max(low, float(f"{value:.{3 + shared}g}")))


class Judge:
    """It keeps its verdicts in the sweep's folder, and a resumed sweep's judge goes on from them."""

    def __init__(self, folder: Folder) -> None:
        _require_tune()
        from distcl.runtime.tune import EarlyStopping

        self.folder, self.verdicts, self._stopping = folder, _verdicts(folder), EarlyStopping()
        for trial, tasks, accuracy, _ in self.verdicts:
            self._stopping.goes_on(trial, tasks, accuracy)

    def goes_on(self, trial: str, tasks: int, accuracy: float | None) -> bool:
        if accuracy is None:
            raise InputError(NO_VALIDATION)
        self._note(Verdict(trial, tasks, accuracy, self._stopping.goes_on(trial, tasks, accuracy)))
        return self.verdicts[-1].goes_on

    def diverged(self, trial: str) -> None:
        """A range may well reach too far, so such a trial is poor and has not failed."""
        self._note(Verdict(trial, 0, 0.0, goes_on=False))

    def _note(self, verdict: Verdict) -> None:
        self.verdicts.append(verdict)
        self.folder.write(HISTORY, json.dumps([each._asdict() for each in self.verdicts], indent=1).encode())


def stopped_trials(folder: Folder) -> set[str]:
    """But for those that someone has resumed by hand."""
    stopped = {each.trial for each in _verdicts(folder) if not each.goes_on}
    return {name for name in stopped if not folder.has(f"{name}/summary.json")}


def _verdicts(folder: Folder) -> list[Verdict]:
    try:
        return TypeAdapter(list[Verdict]).validate_json(folder.read(HISTORY)) if folder.has(HISTORY) else []
    except ValidationError:
        raise InputError(f"{folder.child(HISTORY)} is damaged: delete it, and `distcl resume` judges anew") from None
