"""Removes, renames and merges a finished run's classes, into a new run."""

import dataclasses
import hashlib
import logging
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise

from distcl.data.classes import near_names
from distcl.data.inputs import Inputs
from distcl.engine.metrics import accuracy_figures, class_figures
from distcl.engine.recorder import finish_run
from distcl.errors import InputError, suggest
from distcl.methods.base import create_method
from distcl.runtime.pool import Pool
from distcl.settings.config import Config
from distcl.store.checkpoints import Checkpoints
from distcl.store.migrations import FORMAT, UNKNOWN, Summary
from distcl.store.run_folder import RunFolder
from distcl.store.serialisation import encode
from distcl.store.state import RunState, TaskResult

log = logging.getLogger(__name__)

Renames = Mapping[str, str] | Iterable[str]
Groups = dict[str, list[int]]
"""Each class of the new run, in order, with the old classes that make it up. The first gives it its place."""


def edit(
    source: RunFolder, target: RunFolder, config: Config, pool: Pool, remove: Iterable[str], rename: Renames
) -> Summary:
    state, _ = source.final()
    groups = plan_groups(state.record.classes, remove, rename)
    summary = source.summary() | {"format": FORMAT, "edited": True, "classes": list(groups), "changes": None}
    config = config.model_copy(update={"scenario": config.scenario.model_copy(update={"class_order": "natural"})})
    if len(groups) < len(state.record.classes):
        state, figures = _regrouped(state, config, pool, groups)
        summary |= figures
        for name, group in groups.items():
            if len(group) > 1:
                log.info("merged %d classes into %s", len(group), name)
        # The path of an update's data may well be a class's name.
        config = config.model_copy(update={"data": config.data.model_copy(update={"source": target.address})})
    state = dataclasses.replace(state, summary=summary).noting(classes=list(groups))
    method = create_method(config.method, state.record.inputs, pool, state.model, state.record.task_classes)
    with target.creating(config, state=state):
        checkpoints = Checkpoints(target)
        checkpoints.load()
        return finish_run(checkpoints, config, state, summary, method.pictures())


def plan_groups(classes: list[str], remove: Iterable[str], rename: Renames) -> Groups:
    """All changes refer to the old names, so two classes can swap theirs."""
    removed = {_known(name, classes, "--remove") for name in ([remove] if isinstance(remove, str) else remove)}
    renamed = _new_names(rename, classes)
    if not removed and not renamed:
        raise InputError("there is nothing to do: give --remove NAME or --rename OLD=NEW")
    if both := removed & renamed.keys():
        raise InputError(f"'{min(both)}' cannot be both removed and renamed")
    groups: Groups = defaultdict(list)
    for label, name in sorted(enumerate(classes), key=lambda each: each[1] in renamed):
        if name not in removed:
            groups[renamed.get(name, name)].append(label)
    if not groups:
        raise InputError("--remove: no class would be left")
    if slips := near_names(groups.keys() - renamed.values(), renamed.values(), listed=classes):
        raise InputError(f"--rename: {slips[0]} are nearly the same name. To merge two classes, give the very same one")
    return dict(sorted(groups.items(), key=lambda item: item[1]))


def _new_names(rename: Renames, classes: list[str]) -> dict[str, str]:
    if isinstance(rename, Mapping):
        pairs = list(rename.items())
    else:
        pairs = [_pair(text, classes) for text in ([rename] if isinstance(rename, str) else rename)]
    names: dict[str, str] = {}
    for given, wanted in pairs:
        old, new = _known(given, classes, "--rename"), unicodedata.normalize("NFC", str(wanted)).strip()
        if not new or any(unicodedata.category(character) in ("Cc", "Cs") for character in new):
            raise InputError(f"--rename: the new name of '{old}' is empty, has a control character, or is not in UTF-8")
        if names.setdefault(old, new) != new:
            raise InputError(f"--rename: '{old}' cannot become both '{names[old]}' and '{new}'")
    return names


def _pair(text: str, classes: list[str]) -> tuple[str, str]:
    """A class's name may have an equals sign of its own."""
    cuts = [(text[:position], text[position + 1 :]) for position, character in enumerate(text) if character == "="]
    if not cuts:
        raise InputError(f"--rename {text}: write it as OLD=NEW")
    return next((cut for cut in reversed(cuts) if cut[0] in classes), (cuts[0][0].strip(), cuts[0][1]))


def _known(name: str, classes: list[str], option: str) -> str:
    name = unicodedata.normalize("NFC", str(name))
    if name not in classes:
        raise InputError(f"{option}: the model has no class '{name}'; {suggest(name, classes)}")
    return name


def _regrouped(state: RunState, config: Config, pool: Pool, groups: Groups) -> tuple[RunState, Summary]:
    """The new state, and what changes in the summary. All that was measured with the old classes goes."""
    record, members = state.record, list(groups.values())
    for name, group in groups.items() if config.scenario.task_ids else ():
        if not any(all(label in task for label in group) for task in record.task_classes):
            raise InputError(f"--rename: in a 'task' scenario, '{name}' cannot merge classes of different tasks")
    inputs = record.inputs
    if config.method.learns_from_features:  # its mean is over the first task's images, and no readout uses it
        inputs = Inputs.neutral(inputs.shape)
    method = create_method(config.method, inputs, pool, state.model, record.task_classes)
    where, removes = method.regroup(members), sum(map(len, members)) < len(record.classes)
    trace = where if removes else None
    if trace:
        log.warning(
            "%s never answers with a removed class, but their images have left a trace in %s", config.method.name, trace
        )

    sizes = [sum(group[0] in task for group in members) for task in record.task_classes]
    blank = [TaskResult([None] * count, [None] * count) for count in range(1, len(sizes) + 1)]
    if trace or not removes:  # it is an average over images of all the old classes
        blank[-1] = dataclasses.replace(blank[-1], calibration=state.history[-1].calibration)
    counts = [[record.counts[label] for label in group] for group in members]
    regrouped = RunState(record, method.model, inherited=blank).noting(
        tasks=list(pairwise(accumulate(sizes, initial=0))),
        counts=[None if None in each else sum(filter(None, each)) for each in counts],
        limits=[min(record.limits[label] for label in group) for group in members],
        inputs=inputs,
        past=None,
        trace=trace or record.trace,
        fingerprint=UNKNOWN,
        seconds=0,
        timeline=[],
    )
    history = [result.test for result in blank]
    figures: Summary = accuracy_figures(history) | class_figures(history) | method.costs
    return regrouped, figures | {
        "validation": accuracy_figures(history),
        "inherited_tasks": len(blank),
        "test_images": 0,
        "task_aware_accuracy": None,
        "confusion": [],
        "confusion_matrix": None,
        "data_hash": hashlib.sha256(encode(method.state)).hexdigest(),
        "seconds": 0.0,
        "calibrated": method.calibration(blank[-1].calibration) is not None,
    }
