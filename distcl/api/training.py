"""The verbs that train one run: `run`, `resume` and `update`."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, overload

from distcl.api.comparing import finish_sweep
from distcl.api.outcomes import Run, Sweep
from distcl.common.memory import without_garbage_collection
from distcl.errors import InputError
from distcl.reporting.console import logged, showing_progress
from distcl.reporting.forecast import Forecast
from distcl.reporting.trackers import Listener, check_trackers
from distcl.settings.config import Config, load_config, locate
from distcl.settings.objects import source_of, without_data
from distcl.settings.parsing import Overrides, only_for_the_cluster, parse_overrides
from distcl.store.folder import Folder, Location
from distcl.store.run_folder import FINDING_KEYS, RunFolder

if TYPE_CHECKING:
    from distcl.runtime.connect import Cluster

log = logging.getLogger(__name__)

FIXED_KEYS = ("seed", "data.image_size", "data.fit", "scenario.kind", "method.name")
"""With the method's own `fixed` keys, those that an update cannot change."""
CHOSEN_ANEW = {
    "scenario.class_order": "natural",
    "scenario.classes": 0,
    "data.layout": "",
    "cluster.cpus_per_worker": "auto",
}
"""An update does not inherit these keys."""


class Caller(NamedTuple):
    """What a run gets beside its config."""

    progress: bool
    data: object = None
    """If it is given in Python."""
    on_task_end: Listener | None = None


@overload
def run(
    config: Location | Mapping[str, Any],
    overrides: Overrides = (),
    *,
    out: Location | None = None,
    address: str | None = None,
    progress: bool = True,
    on_task_end: Listener | None = None,
    dry_run: Literal[False] = False,
) -> Run: ...


@overload
def run(
    config: Location | Mapping[str, Any],
    overrides: Overrides = (),
    *,
    out: Location | None = None,
    address: str | None = None,
    progress: bool = True,
    dry_run: Literal[True],
) -> Forecast: ...


def run(
    config: Location | Mapping[str, Any],
    overrides: Overrides = (),
    *,
    out: Location | None = None,
    address: str | None = None,
    progress: bool = True,
    on_task_end: Listener | None = None,
    dry_run: bool = False,
) -> Run | Forecast:
    """Trains a preset, a YAML file or a mapping. `overrides`: `["seed=1"]` or `{"seed": 1}`.

    `data.source` may be the data itself, and `method.name` and `method.backbone` a class. `on_task_end` gets each
    task's metrics. A `dry_run` writes nothing, and says what the run would do and cost.
    """
    source, own_data = without_data(config) if isinstance(config, Mapping) else (config, None)
    changes, data = without_data(parse_overrides(overrides))
    resolved, caller = load_config(source, changes), Caller(progress, own_data if data is None else data, on_task_end)
    if dry_run:
        return _dry_run(resolved, address, caller)
    name = resolved.method.name.split(":")[-1] if isinstance(config, Mapping) else Path(config).stem
    folder = RunFolder.unused(name, resolved) if out is None else RunFolder(out)
    with folder.creating(resolved):
        return _execute(resolved, folder, _cluster(address, resolved), caller)


def resume(
    path: Location,
    overrides: Overrides = (),
    *,
    address: str | None = None,
    progress: bool = True,
    trust_code: bool = False,
    on_task_end: Listener | None = None,
) -> Run | Sweep:
    """Finishes an interrupted run or sweep, or repairs a damaged one.

    Only `cluster` keys may change, and those that say where the same data now is and how to read it.
    """
    changes, data = without_data(only_for_the_cluster(overrides, "when a run resumes", FINDING_KEYS))
    if "data.source" in changes:
        changes["data.source"] = locate(changes["data.source"])
    folder = RunFolder(path)
    if folder.has("sweep.json"):
        return finish_sweep(Folder(path), changes, address, progress, trust_code)
    caller = Caller(progress, data, on_task_end)
    return resume_run(folder, changes, trust_code, lambda config: _cluster(address, config, resuming=True), caller)


def resume_run(
    folder: RunFolder,
    changes: dict[str, Any],
    trust_code: bool,
    cluster_for: Callable[[Config], AbstractContextManager["Cluster"]],
    caller: Caller,
) -> Run:
    if folder.is_finished():
        folder.described_config()  # it must open, too
        return Run(folder.location, folder.summary())
    config = folder.config(changes, trust_code=trust_code)
    folder.refuse_edits(config, trust_code)
    folder.make("checkpoints")
    with folder.locked():
        return _execute(config, folder, cluster_for(config), caller)


def update(
    path: Location,
    data: object,
    overrides: Overrides = (),
    *,
    out: Location,
    address: str | None = None,
    progress: bool = True,
    trust_code: bool = False,
    on_task_end: Listener | None = None,
) -> Run:
    """Learns `data`, a path or the data itself, as one more task, into a new run. The run at `path` is only read."""
    source, target = RunFolder(path), RunFolder(out)
    old = source.config(trust_code=trust_code)
    source.refuse_edits(old, trust_code)
    if old.method.sees_old_data:
        raise InputError(f"{old.method.name} needs the old data, so it cannot be updated")
    target.refuse_inside(source)
    place, given = source_of(data)
    fresh = {"data.source": locate(place), "scenario.tasks": len(source.summary()["accuracy_matrix"]) + 1}
    fresh |= {f"method.{key}": type(old.method).model_fields[key].default for key in old.method.shortcuts}
    config = source.config(CHOSEN_ANEW | parse_overrides(overrides) | fresh, trust_code=trust_code)
    for key in (*FIXED_KEYS, *(f"method.{key}" for key in old.method.fixed)):
        if reduce(getattr, key.split("."), config) != reduce(getattr, key.split("."), old):
            raise InputError(f"{key} cannot change in an update: the stored model depends on it")
    if config.method.learns_from_features != old.method.learns_from_features:
        raise InputError("with a frozen pretrained model, augmentation cannot be turned on or off in an update")
    _, origin = source.final()
    with target.creating(config, origin):
        return _execute(config, target, _cluster(address, config), Caller(progress, given, on_task_end))


def _execute(config: Config, folder: RunFolder, cluster: AbstractContextManager["Cluster"], caller: Caller) -> Run:
    check_trackers(config, folder)
    with logged(folder, caller.progress):
        log.info("%s, in %s", config.method.name, folder.location)
        with without_garbage_collection():
            from distcl.engine.launch import execute

        with cluster as opened:
            return Run(folder.location, execute(config, folder, opened, caller.data, caller.on_task_end))


def _dry_run(config: Config, address: str | None, caller: Caller) -> Forecast:
    started = time.monotonic()
    with without_garbage_collection():
        from distcl.engine.dry_run import dry_run

    with showing_progress() if caller.progress else nullcontext(), _cluster(address, config) as cluster:
        return dry_run(config, cluster, caller.data, started)


@contextmanager
def _cluster(address: str | None, config: Config, resuming: bool = False) -> Iterator["Cluster"]:
    from distcl.runtime.connect import Cluster

    with closing(Cluster(address, config.method.own_code(), resuming)) as cluster:
        yield cluster
