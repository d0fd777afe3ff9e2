"""Sweeps: a folder of runs, each with its own driver process, that share one cluster."""

import fnmatch
import itertools
import logging
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from distcl.engine.sweep_features import compute_shared_features
from distcl.errors import InputError
from distcl.settings.config import Code, Config, load_config, presets, resolve_config
from distcl.settings.parsing import flatten, split_choices
from distcl.store.disk import PARTIAL
from distcl.store.folder import Folder, Location
from distcl.store.migrations import upgrade_config
from distcl.store.run_folder import RunFolder

log = logging.getLogger(__name__)

MAX_RUNS = 10_000
STOP_SECONDS = 25
"""How long interrupted runs get for a last checkpoint. Slurm and Kubernetes allow 30."""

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


def finish(folder: Folder, members: list[Member], address: str | None, arguments: list[str]) -> dict[str, str]:
    """Runs what is unfinished, and returns why each run that failed did. `arguments` go to each run's `resume`.

    A run starts only when all of its workers fit beside the running ones', so none waits for another's.
    Runs whose workers differ in size take turns.
    """
    from distcl.runtime.connect import connected, current_address
    from distcl.runtime.local import PRIVATE_CLUSTER

    failures: dict[str, str] = {}
    waiting = [each for each in members if not RunFolder(folder.child(each.name)).is_finished()]
    compute_shared_features([each.config for each in waiting], folder, address)
    for _, group in itertools.groupby(sorted(waiting, key=_worker_size), _worker_size):
        alike = list(group)
        cluster, environment = alike[0].config.cluster, dict(os.environ)
        with connected(cluster, address) as capacity:
            if capacity is None:
                room, counts, options = max(1, (os.cpu_count() or 1) // cluster.cpus_per_worker), [0] * len(alike), []
            else:
                share = max(1, capacity.room(cluster) // len(alike))
                counts = [capacity.workers(m.config.cluster, min(share, m.config.method.units(share))) for m in alike]
                room, options = max(capacity.room(cluster), *counts), ["--address", current_address()]
                options.append(f"cluster.gpus_per_worker={capacity.gpu_share(cluster)}")
                environment |= {} if address else PRIVATE_CLUSTER
            failures |= _schedule(folder, list(zip(alike, counts)), room, [*options, *arguments], environment)
    folder.delete(folder.cache_name)  # it can give away single images' features
    return failures


def _worker_size(member: Member) -> tuple[bool, int, str]:
    cluster = member.config.cluster
    return cluster.workers == 0, cluster.cpus_per_worker, str(cluster.gpus_per_worker)


def _schedule(
    folder: Folder, waiting: list[tuple[Member, int]], room: int, options: list[str], environment: dict[str, str]
) -> dict[str, str]:
    failures, total = {}, len(waiting)
    running: dict[subprocess.Popen[bytes], tuple[Member, int, IO[bytes]]] = {}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)  # the runs import what this process would
    with ExitStack() as stack:
        stack.callback(_stop, running)
        while waiting or running:
            free = room - sum(workers for _, workers, _ in running.values())
            if waiting and max(1, waiting[0][1]) <= free and len(running) < 2 * (os.cpu_count() or 1):
                member, workers = waiting.pop(0)
                errors: IO[bytes] = tempfile.TemporaryFile()  # noqa: SIM115
                command = _command(RunFolder(folder.child(member.name)), member.config, workers) + options
                process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=errors, env=environment
                )
                running[process] = member, max(1, workers), errors
                log.info("%s: started", member.name)
                continue
            time.sleep(0.1)
            for process in [process for process in running if process.poll() is not None]:
                member, _, errors = running.pop(process)
                with errors, process:
                    if process.returncode:
                        errors.seek(0)
                        lines = errors.read().decode(errors="replace").strip().splitlines() or [""]
                        killed = f"ended by signal {-process.returncode}"
                        failures[member.name] = killed if process.returncode < 0 else lines[-1].removeprefix("distcl: ")
                log.info("%s: %s", member.name, failures.get(member.name, "finished"))
                log.info("runs", extra={"progress": (total - len(waiting) - len(running), total, None)})
    return failures


def _command(run: RunFolder, config: Config, workers: int) -> list[str]:
    if not run.has("config.yaml"):
        run.make("checkpoints")
        run.write_config(config)
    cluster = config.cluster.model_dump() | {"workers": workers}
    changes = [f"cluster.{key}={value}" for key, value in cluster.items()]
    return [sys.executable, "-P", "-m", "distcl", "resume", "--in-sweep", run.address, *changes]


def _stop(processes: Collection["subprocess.Popen[bytes]"]) -> None:
    deadline = time.monotonic() + STOP_SECONDS
    for process in processes:
        process.terminate()
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0, deadline - time.monotonic()))
        process.kill()  # a run resumes from any moment, and its workers end with it
        process.wait()
