"""The verbs that use a finished run's model."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from distcl.api.outcomes import Run
from distcl.common.memory import without_garbage_collection
from distcl.common.plugins import require
from distcl.common.signals import interrupting_on_sigterm
from distcl.common.threads import usable_cores
from distcl.errors import InputError
from distcl.reporting.outputs import check_output, write_output
from distcl.settings import READING_KEYS, ClusterConfig
from distcl.settings.parsing import Overrides, only_for_the_cluster
from distcl.store.folder import Location
from distcl.store.run_folder import RunFolder

if TYPE_CHECKING:
    from distcl.inference.inputs import Input
    from distcl.inference.model import Model
    from distcl.inference.prediction import Prediction
    from distcl.runtime.pool import Pool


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
    target.refuse_inside(source)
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
    data: object,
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
    changes = only_for_the_cluster(overrides, "for a stored model", READING_KEYS)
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
        found = model.assess(read_labelled(data, model.config, model.classes, keys), task)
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
    folder, changes = RunFolder(path), only_for_the_cluster(overrides, "for a stored model")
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
    config = folder.config(
        {"cluster": {}} | only_for_the_cluster(overrides, "for a stored model", data_keys), trust_code=trust_code
    )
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
