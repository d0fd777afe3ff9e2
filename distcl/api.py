"""The verbs. Each checks its input before it imports anything heavy.

A stored run may name a module of its author's. A verb that needs that module imports it only with `trust_code`.
"""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distcl.common.memory import without_garbage_collection
from distcl.common.plugins import require
from distcl.common.signals import interrupting_on_sigterm
from distcl.common.threads import usable_cores
from distcl.engine import sweep_schedule, sweeps
from distcl.errors import InputError
from distcl.reporting.compare import Comparison, Entry
from distcl.reporting.console import logging_to, showing_progress
from distcl.reporting.outputs import check_output, write_output
from distcl.settings import READING_KEYS, ClusterConfig
from distcl.settings.config import Config, load_config, locate
from distcl.settings.parsing import Overrides, parse_overrides
from distcl.store.folder import Folder, Location
from distcl.store.run_folder import FINDING_KEYS, RunFolder

if TYPE_CHECKING:
    from distcl.inference.inputs import Input
    from distcl.inference.model import Model
    from distcl.inference.prediction import Prediction
    from distcl.runtime.connect import Cluster
    from distcl.runtime.pool import Pool

log = logging.getLogger(__name__)

FIXED_KEYS = ("seed", "data.image_size", "data.fit", "scenario.kind", "method.name")
"""With the method's own `fixed` keys, those that an update cannot change."""


@dataclass(frozen=True)
class Run:
    """A finished run. It can stand for its folder's path."""

    path: str
    summary: dict[str, Any]
    """What its `summary.json` holds."""

    def __fspath__(self) -> str:
        return self.path


@dataclass(frozen=True)
class Sweep:
    """A sweep whose runs have all been tried. It can stand for its folder's path."""

    path: str
    comparison: Comparison
    failures: dict[str, str]
    """For each run that failed, why."""

    def __fspath__(self) -> str:
        return self.path


def run(
    config: Location | Mapping[str, Any],
    overrides: Overrides = (),
    *,
    out: Location | None = None,
    address: str | None = None,
    progress: bool = True,
) -> Run:
    """Trains a preset, a YAML file or a mapping. `overrides`: `["seed=1"]` or `{"seed": 1}`."""
    resolved = load_config(config, overrides)
    name = resolved.method.name.split(":")[-1] if isinstance(config, Mapping) else Path(config).stem
    folder = RunFolder.unused(name, resolved) if out is None else RunFolder(out)
    with folder.creating(resolved):
        return _execute(resolved, folder, address, progress)


def resume(
    path: Location,
    overrides: Overrides = (),
    *,
    address: str | None = None,
    progress: bool = True,
    trust_code: bool = False,
) -> Run | Sweep:
    """Finishes an interrupted run or sweep, or repairs a damaged one.

    Only `cluster` keys may change, and those that say where the same data now is and how to read it.
    """
    folder, changes = RunFolder(path), _only(overrides, "when a run resumes", FINDING_KEYS)
    if "data.source" in changes:
        changes["data.source"] = locate(changes["data.source"])
    if folder.has("sweep.json"):
        return _sweep(Folder(path), changes, address, progress, trust_code)
    return resume_run(folder, changes, address, progress, trust_code)


def resume_run(
    folder: RunFolder, changes: dict[str, Any], where: "Cluster | str | None", progress: bool, trust_code: bool
) -> Run:
    """`where`: an address, or a cluster that outlasts the run."""
    if folder.is_finished():
        folder.described_config()  # it must open, too
        return Run(folder.location, folder.summary())
    config = folder.config(changes, trust_code=trust_code)
    folder.refuse_edits(config, trust_code)
    folder.make("checkpoints")
    with folder.locked():
        return _execute(config, folder, where, progress, resuming=True)


def update(
    path: Location,
    data: Location,
    overrides: Overrides = (),
    *,
    out: Location,
    address: str | None = None,
    progress: bool = True,
    trust_code: bool = False,
) -> Run:
    """Learns `data` as one more task, into a new run. The run at `path` is only read."""
    source, target = RunFolder(path), RunFolder(out)
    old = source.config(trust_code=trust_code)
    source.refuse_edits(old, trust_code)
    if old.method.sees_old_data:
        raise InputError(f"{old.method.name} needs the old data, so it cannot be updated")
    _refuse_inside(target, source)
    fresh = {"data.source": locate(data), "scenario.tasks": len(source.summary()["accuracy_matrix"]) + 1}
    fresh |= {f"method.{key}": type(old.method).model_fields[key].default for key in old.method.shortcuts}
    chosen_anew = {"scenario.class_order": "natural", "data.layout": "", "cluster.cpus_per_worker": "auto"}
    config = source.config(chosen_anew | parse_overrides(overrides) | fresh, trust_code=trust_code)
    for key in (*FIXED_KEYS, *(f"method.{key}" for key in old.method.fixed)):
        if reduce(getattr, key.split("."), config) != reduce(getattr, key.split("."), old):
            raise InputError(f"{key} cannot change in an update: the stored model depends on it")
    if config.method.learns_from_features != old.method.learns_from_features:
        raise InputError("with a frozen pretrained model, augmentation cannot be turned on or off in an update")
    _, origin = source.final()
    with target.creating(config, origin):
        return _execute(config, target, address, progress)


def edit(
    path: Location,
    *,
    out: Location,
    remove: Iterable[str] = (),
    rename: Mapping[str, str] | Iterable[str] = (),
    trust_code: bool = False,
) -> Run:
    """Removes and renames classes, into a new run; renaming onto a known class merges the two.

    `rename`: `{"old": "new"}` or `["old=new"]`. The run at `path` is only read.
    """
    source, target = RunFolder(path), RunFolder(out)
    config = source.config(trust_code=trust_code)
    _refuse_inside(target, source)
    with without_garbage_collection():
        from distcl.inference import editing

    return Run(target.location, editing.edit(source, target, config, _local_pool(ClusterConfig()), remove, rename))


def info(path: Location) -> dict[str, Any]:
    """What a finished run's model knows. It imports none of the run's code."""
    folder = RunFolder(path)
    method, summary, (state, _) = folder.described_config().method, folder.summary(), folder.final()
    channels, height, width = state.record.frame.shape
    return {
        "classes": dict(zip(state.record.classes, state.record.counts)),
        "method": method.name,
        "pretrained": getattr(method, "pretrained", None) or None,
        "tasks": len(state.record.tasks),
        "task_ids": summary["task_ids"],
        "image_size": height if height == width else [height, width],
        "channels": channels,
        "calibrated": summary["calibrated"],
        "trace_of_removed_classes": state.record.trace,
        "parameters": summary["parameters"],
        "stored_bytes": summary["stored_bytes"],
    }


def sweep(
    configs: Location | Sequence[Location],
    grid: sweeps.Grid = (),
    *,
    out: Location,
    address: str | None = None,
    progress: bool = True,
) -> Sweep:
    """Runs every combination side by side. `grid`: `["seed=0,1"]` or `{"seed": [0, 1]}`.

    A config may be a pattern of presets, such as `compare/*`.
    """
    members = sweeps.expand([configs] if isinstance(configs, str | os.PathLike) else configs, grid)
    folder = Folder(out)
    sweeps.create(folder, members)
    return _sweep(folder, {}, address, progress, trust_code=True)


def load(path: Location, overrides: Overrides = (), *, trust_code: bool = False) -> "Model":
    """Opens a finished run's model, in this process. `cluster.gpus_per_worker=0` keeps it on the CPU."""
    with opened(path, overrides=overrides, trust_code=trust_code) as model:
        return model


def predict(
    path: Location,
    inputs: "Input | Iterable[Input]",
    *,
    task: int | None = None,
    top_k: int = 1,
    reject: bool = False,
    address: str | None = None,
    overrides: Overrides = (),
    unreadable: list[str] | None = None,
    trust_code: bool = False,
) -> "list[Prediction]":
    """`load(path).predict(...)`, across the cluster if there is an `address`. `overrides`: `cluster` keys."""
    with opened(path, address, overrides, trust_code) as model:
        return model.predict(inputs, task, unreadable, top_k=top_k, reject=reject)


def evaluate(
    path: Location,
    data: Location,
    overrides: Overrides = (),
    *,
    task: int | None = None,
    against: Location | None = None,
    output: Location | None = None,
    address: str | None = None,
    trust_code: bool = False,
) -> dict[str, Any]:
    """`load(path).evaluate(...)`, across the cluster if there is an `address`.

    `overrides`: `data.layout`, the columns, and `cluster` keys. `against`: an earlier run to compare with.
    `output`: an HTML or CSV file for the wrong images.
    """
    changes = _only(overrides, "for a stored model", READING_KEYS)
    if output is not None:
        check_output(Path(output), [".html", ".csv"])
    if against is not None:
        tasks = len(RunFolder(against).summary()["accuracy_matrix"])  # now, and not after the first model's work
        if task is not None and task >= tasks:
            raise InputError(f"--against {against}: that run has no task {task}")
    with opened(path, address, changes, trust_code, READING_KEYS) as model:
        model.check_task(task)
        from distcl.inference import mistakes
        from distcl.inference.assessment import read_labelled

        keys = {key: getattr(model.config.data, key) for key in READING_KEYS if f"data.{key}" in changes}
        found = model.assess(read_labelled(data, model.config.data, model.classes, keys), task)
    earlier = None
    if against is not None:
        with opened(against, address, changes, trust_code, READING_KEYS) as other:
            earlier = other.assess(found.pictures, task)
    figures = found.figures(earlier)
    if output is not None:
        is_page = Path(output).suffix.lower() == ".html"
        content = mistakes.as_page(found, figures, model.frame, os.fspath(path)) if is_page else mistakes.as_csv(found)
        write_output(Path(output), content)
    return figures


def serve(
    path: Location,
    overrides: Overrides = (),
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    replicas: int = 1,
    max_megabytes: float = 32,
    address: str | None = None,
    trust_code: bool = False,
) -> None:
    """Answers `POST /predict` until it is interrupted, with whichever finished run is at `path`.

    `overrides`: `cluster.cpus_per_worker` and `cluster.gpus_per_worker`, for each replica.
    """
    require("serve", "starlette", "uvicorn")
    if replicas < 1 or not max_megabytes > 0:
        raise InputError("--replicas and --max-megabytes must be above 0")
    folder, changes = RunFolder(path), _only(overrides, "for a stored model")
    if address is None:
        changes.setdefault("cluster.cpus_per_worker", max(1, usable_cores() // replicas))
    read_config = partial(folder.config, {"cluster": {}, **changes, "cluster.workers": replicas}, trust_code=trust_code)
    folder.summary()  # refuses an unfinished run before Ray starts
    from distcl.inference.serving import serve_forever

    with interrupting_on_sigterm():
        serve_forever(folder, read_config, (host, port), max_megabytes * 2**20, address)


def export(path: Location, output: Location, *, task: int | None = None, trust_code: bool = False) -> None:
    """Writes the model as one ONNX file; with a `task`, for that task's classes."""
    check_output(Path(output), [".onnx"])
    require("onnx", "onnx", "onnxscript")
    model = load(path, trust_code=trust_code)
    from distcl.inference.onnx_file import to_onnx

    write_output(Path(output), to_onnx(model, task))


def report(paths: Location | Sequence[Location], output: Location | None = None) -> Comparison:
    """Compares runs and sweeps. The `output`'s suffix picks HTML, Markdown, CSV, LaTeX or Parquet."""
    if output is not None:
        check_output(Path(output), Comparison.SUFFIXES)
    comparison = _compare([paths] if isinstance(paths, str | os.PathLike) else paths)
    if not comparison.rows:
        raise InputError("none of the runs is finished: `distcl resume` continues them")
    if output is not None:
        write_output(Path(output), comparison.render(Path(output).suffix.lower()))
    return comparison


def _only(overrides: Overrides, when: str, data_keys: Sequence[str] = ()) -> dict[str, Any]:
    """The overrides, if all are in the `cluster` section or among these keys of the `data` section."""
    changes, keys = parse_overrides(overrides), [f"data.{key}" for key in data_keys]
    for key in changes:
        if key not in keys and key.split(".")[0] != "cluster":
            raise InputError(f"{key}: only {', '.join(['cluster.* keys', *keys])} can change {when}")
    return changes


def _compare(paths: Iterable[Location]) -> Comparison:
    entries, unfinished = [], []
    for folder in map(RunFolder, paths):
        if not folder.has("sweep.json"):
            entries.append(Entry.read(folder))
            continue
        for member in sweeps.listed_runs(folder):
            if folder.has(f"{member.name}/summary.json"):
                entries.append(Entry.read(RunFolder(folder.child(member.name)), member.label))
            else:
                unfinished.append(member.name)
    return Comparison(entries, unfinished)


@contextmanager
def opened(
    path: Location,
    address: str | None = None,
    overrides: Overrides = (),
    trust_code: bool = False,
    data_keys: Sequence[str] = (),
) -> Iterator["Model"]:
    """A run's model, in this process or, for the length of the block, across the cluster at `address`."""
    folder = RunFolder(path)
    config = folder.config({"cluster": {}} | _only(overrides, "for a stored model", data_keys), trust_code=trust_code)
    state, _ = folder.final()
    with without_garbage_collection():
        from distcl.inference.model import Model
        from distcl.runtime.connect import open_pool

    if address is None:
        yield Model(state, config, _local_pool(config.cluster))
        return
    with open_pool(config.cluster, 2**16, address, config.method.own_code()) as pool:
        yield Model(state, config, pool)


def _local_pool(config: ClusterConfig) -> "Pool":
    import torch

    from distcl.runtime.connect import inline_pool

    if config.cpus_per_worker == "auto":
        config = config.model_copy(update={"cpus_per_worker": torch.get_num_threads()})
    return inline_pool(config)


def _refuse_inside(target: RunFolder, source: RunFolder) -> None:
    if f"{target.root}/".startswith(f"{source.root}/") and target.root != source.root:
        raise InputError(f"--out {target.location} is inside {source.location}, which never changes")


def _sweep(folder: Folder, changes: dict[str, Any], address: str | None, progress: bool, trust_code: bool) -> Sweep:
    members = sweeps.members_of(folder, changes, trust_code)
    finding = {key: value for key, value in changes.items() if key.startswith("data.")}
    with folder.locked(), _logged(folder, progress):
        failures = sweep_schedule.finish(folder, members, address, finding, trust_code)
        comparison = _compare([folder.location])
        if comparison.rows:
            folder.write("results.parquet", comparison.render(".parquet"))
            folder.write("report.html", comparison.render(".html"))
    return Sweep(folder.location, comparison, failures)


def _execute(
    config: Config, folder: RunFolder, where: "Cluster | str | None", progress: bool, resuming: bool = False
) -> Run:
    if config.tensorboard:
        require("tensorboard", "tensorboard")
        if folder.remote:
            raise InputError("tensorboard needs a local run folder")
    with _logged(folder, progress):
        log.info("%s, in %s", config.method.name, folder.location)
        with without_garbage_collection():
            from distcl.engine.launch import execute
            from distcl.runtime.connect import Cluster

        if isinstance(where, Cluster):
            return Run(folder.location, execute(config, folder, where))
        with closing(Cluster(where, config.method.own_code(), resuming)) as cluster:
            return Run(folder.location, execute(config, folder, cluster))


@contextmanager
def _logged(folder: Folder, progress: bool) -> Iterator[None]:
    with interrupting_on_sigterm(), folder.log_file() as file, logging_to(file):
        try:
            with showing_progress() if progress else nullcontext():
                yield
        except BaseException as error:
            log.info("stopped: %r", error)
            raise
