"""A tuned sweep: its trials are drawn at the start, and the poor ones are stopped between tasks."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from pydantic import TypeAdapter, ValidationError

from distcl.common.plugins import require
from distcl.engine import sweeps
from distcl.errors import InputError
from distcl.settings.config import load_config
from distcl.settings.parsing import flatten
from distcl.store.folder import Folder, Location

PROTOCOL_KEYS = ("seed", "scenario.", "data.source", "data.test", "data.validation")
"""Trials that differed in these would be judged on different images."""
DRAWS_A_TRIAL = 20
"""A small space has fewer distinct trials than were asked for."""
HISTORY = "trials.json"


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
    require("tune", "pandas", "tensorboardX")
    sources, choices = sweeps.sources_of(configs), sweeps.choices_of(grid)
    varied = [key for key, values in choices.items() if len(values) > 1 or sweeps.is_range(values[0])]
    for key in varied:
        if key.startswith(PROTOCOL_KEYS):
            raise InputError(f"{key} cannot be tuned, since all trials must be judged alike: sweep it without --trials")
    if len(sources) == 1 and not varied:
        raise InputError("--trials needs something to tune, such as method.train.lr=1e-4..1e-2")
    return sweeps.members_for(_combinations(sources, choices, varied, trials), varied, most=trials)


def _combinations(
    sources: list[str], choices: dict[str, list[Any]], varied: list[str], trials: int
) -> Iterator[tuple[str, dict[str, Any]]]:
    from distcl.runtime import tune

    fixed = {key: values[0] for key, values in choices.items() if key not in varied}
    config = load_config(sources[0], fixed)
    usual, rng = dict(flatten(config.model_dump())), np.random.default_rng(config.seed)

    def value_of(key: str) -> Any:
        value = tune.one_of(choices[key]).sample(random_state=rng)
        if ends := sweeps.ends_of(value):
            if ends[0] >= ends[1]:
                raise InputError(f"{key}: the range {value} must go from the lower end to the higher")
            whole = not isinstance(usual.get(key), float) and all(end.is_integer() for end in ends)
            value = tune.between(*ends, whole)
        if isinstance(value, tune.Domain):
            value = value.sample(random_state=rng)
        return float(f"{value:.3g}") if isinstance(value, float) else value

    for _ in range(DRAWS_A_TRIAL * trials):
        source = tune.one_of(sources).sample(random_state=rng)
        yield source, {key: value_of(key) if key in varied else fixed[key] for key in choices}


class Judge:
    """It keeps its verdicts in the sweep's folder, and a resumed sweep's judge goes on from them."""

    def __init__(self, folder: Folder) -> None:
        require("tune", "pandas", "tensorboardX")
        from distcl.runtime.tune import EarlyStopping

        self.folder, self.verdicts, self._stopping = folder, _verdicts(folder), EarlyStopping()
        for trial, tasks, accuracy, _ in self.verdicts:
            self._stopping.goes_on(trial, tasks, accuracy)

    def goes_on(self, trial: str, tasks: int, accuracy: float | None) -> bool:
        if accuracy is None:
            raise InputError("tuning judges by validation images, and there are none: raise data.validation")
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
