"""The verbs. Each checks its input before it imports anything heavy."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distcl import sweeps
from distcl.config import Config, Overrides, load_config, parse_overrides
from distcl.errors import InputError
from distcl.plugins import require
from distcl.reporting.compare import Comparison, Entry
from distcl.reporting.console import logging_to, showing_progress
from distcl.reporting.outputs import check_output, write_output
from distcl.settings import ClusterConfig
from distcl.store.files import Folder, Location
from distcl.store.folder import RunFolder

if TYPE_CHECKING:
    from distcl.model import Input, Model, Prediction

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A finished run. It can stand for its folder's path."""

    path: str
    summary: dict[str, Any]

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
    folder = RunFolder.unused(name) if out is None else RunFolder(out)
    with folder.creating(resolved):
        return _execute(resolved, folder, address, progress)


def resume(
    path: Location, overrides: Overrides = (), *, address: str | None = None, progress: bool = True
) -> Run | Sweep:
    """Finishes an interrupted run or sweep. Only `cluster` keys may change."""
    folder, changes = RunFolder(path), parse_overrides(overrides)
    for key in changes:
        if key.split(".")[0] != "cluster":
            raise InputError(f"{key}: only cluster.* keys can change when a run resumes")
    if folder.has("sweep.json"):
        return _sweep(Folder(path), changes, address, progress)
    config = folder.config(changes)
    if folder.has("summary.json"):
        return Run(folder.location, folder.summary())
    with folder.locked():
        return _execute(config, folder, address, progress)


def update(
    path: Location,
    data: Location,
    overrides: Overrides = (),
    *,
    out: Location,
    address: str | None = None,
    progress: bool = True,
) -> Run:
    """Learns `data` as one more task, into a new run. The run at `path` is only read."""
    source, target = RunFolder(path), RunFolder(out)
    old = source.config()
    source.summary()  # refuses an unfinished run
    if old.method.sees_old_data:
        raise InputError(f"{old.method.name} needs the old data, so it cannot be updated")
    if f"{target.root}/".startswith(f"{source.root}/") and target.root != source.root:
        raise InputError(f"--out {target.location} is inside {source.location}, which an update never changes")
    fresh = {"data.source": os.fspath(data), "scenario.tasks": old.scenario.tasks + 1}
    if loan := old.method.loan():
        fresh[f"method.{loan[0]}"] = ""
    config = source.config({"scenario.class_order": "natural"} | parse_overrides(overrides) | fresh)
    for key in ("seed", "data.image_size", "scenario.kind", *(f"method.{key}" for key in ("name", *old.method.fixed))):
        if reduce(getattr, key.split("."), config) != reduce(getattr, key.split("."), old):
            raise InputError(f"{key} cannot change in an update: the stored model depends on it")
    from distcl.driver import inherit

    with target.creating(config, partial(inherit, source, target)):
        return _execute(config, target, address, progress)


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
    sweeps.create(folder := Folder(out), members)
    return _sweep(folder, {}, address, progress)


def load(path: Location) -> "Model":
    """Opens a run's model, in this process."""
    with _opened(path, None, ()) as model:
        return model


def predict(
    path: Location,
    inputs: "Input | Iterable[Input]",
    *,
    task: int | None = None,
    address: str | None = None,
    overrides: Overrides = (),
    unreadable: list[str] | None = None,
) -> "list[Prediction]":
    """`load(path).predict(...)`, across the cluster if there is an `address`. `overrides`: `cluster` keys."""
    with _opened(path, address, overrides) as model:
        return model.predict(inputs, task, unreadable)


def evaluate(
    path: Location, data: Location, overrides: Overrides = (), *, task: int | None = None, address: str | None = None
) -> dict[str, Any]:
    """`load(path).evaluate(...)`, across the cluster if there is an `address`. `overrides`: columns, `cluster` keys."""
    with _opened(path, address, overrides) as model:
        return model.evaluate(data, task, **model.config.data.model_dump(include={"image_column", "label_column"}))


def export(path: Location, output: Location, *, task: int | None = None) -> None:
    """Writes the model as one ONNX file; with a `task`, for that task's classes."""
    check_output(Path(output), [".onnx"])
    require("onnx", "onnx", "onnxscript")
    model = load(path)
    from distcl.onnx_file import to_onnx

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


def _compare(paths: Iterable[Location]) -> Comparison:
    entries, unfinished = [], []
    for folder in map(RunFolder, paths):
        if not folder.has("sweep.json"):
            entries.append(Entry.read(folder))
            continue
        for member in sweeps.members_of(folder):
            if folder.has(f"{member.name}/summary.json"):
                entries.append(Entry.read(RunFolder(folder.child(member.name)), member.label))
            else:
                unfinished.append(member.name)
    return Comparison(entries, unfinished)


@contextmanager
def _opened(path: Location, address: str | None, overrides: Overrides) -> Iterator["Model"]:
    folder = RunFolder(path)
    config = folder.config({"cluster": {}} | parse_overrides(overrides))
    import torch

    from distcl.model import Model
    from distcl.runtime.connect import inline_pool, open_pool

    if address is None:
        yield Model(folder, config, inline_pool(ClusterConfig(cpus_per_worker=torch.get_num_threads())))
        return
    with open_pool(config.cluster, 2**16, address, config.method.own_code()) as pool:
        yield Model(folder, config, pool)


def _sweep(folder: Folder, changes: Overrides, address: str | None, progress: bool) -> Sweep:
    members = sweeps.members_of(folder, changes)
    with folder.locked(), _logged(folder, progress):
        failures = sweeps.finish(folder, members, address)
        comparison = _compare([folder.location])
        if comparison.rows:
            folder.write("results.parquet", comparison.render(".parquet"))
            folder.write("report.html", comparison.render(".html"))
    return Sweep(folder.location, comparison, failures)


def _execute(config: Config, folder: RunFolder, address: str | None, progress: bool) -> Run:
    if config.tensorboard:
        require("tensorboard", "tensorboard")
        if folder.remote:
            raise InputError("tensorboard needs a local run folder")
    with _logged(folder, progress):
        log.info("%s, in %s", config.method.name, folder.location)
        from distcl.driver import execute

        return Run(folder.location, execute(config, folder, address))


@contextmanager
def _logged(folder: Folder, progress: bool) -> Iterator[None]:
    with folder.log_file() as file, logging_to(file):
        try:
            with showing_progress() if progress else nullcontext():
                yield
        except BaseException as error:
            log.info("stopped: %r", error)
            raise
