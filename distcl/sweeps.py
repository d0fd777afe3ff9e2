"""Sweeps: a folder of runs, each with its own driver process, that share one cluster."""

import fnmatch
import itertools
import logging
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from distcl.config import Config, Overrides, load_config, parse_overrides, presets, split_choices
from distcl.errors import InputError
from distcl.store.files import Folder, Location
from distcl.store.folder import RunFolder

log = logging.getLogger(__name__)

MAX_RUNS = 10_000

Grid = Iterable[str] | Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Member:
    name: str
    label: str
    """The config and the swept values, less the seed."""
    config: Config


def expand(configs: Sequence[Location], grid: Grid) -> list[Member]:
    """Every combination, checked before anything starts."""
    choices = {key: list(values) for key, values in grid.items()} if isinstance(grid, Mapping) else split_choices(grid)
    configs = [each for config in configs for each in _matching(config)]
    combinations = list(itertools.islice(itertools.product(configs, *choices.values()), MAX_RUNS + 1))
    if not 0 < len(combinations) <= MAX_RUNS:
        raise InputError(f"a sweep needs a config, a value for each key, and {MAX_RUNS:,} runs at most")
    members: dict[str, Member] = {}
    for source, *values in combinations:
        changes = dict(zip(choices, values))
        swept = [f"{key}={value}" for key, value in changes.items() if len(choices[key]) > 1]
        stem = os.fspath(source).removesuffix(".yaml").removesuffix(".yml")
        stem = Path(stem).name if Path(source).is_file() else stem
        name = re.sub(r"[^\w.=+-]+", "_", "_".join([stem, *swept]), flags=re.ASCII)[:120]
        name += f"_{len(members)}" * (name.lower() in members)
        label = " ".join([stem, *(each for each in swept if not each.startswith("seed="))])
        members[name.lower()] = Member(name, label, load_config(source, changes))
    return list(members.values())


def _matching(config: Location) -> Sequence[Location]:
    """The presets that a pattern stands for, or else the config itself."""
    found = [] if Path(config).is_file() else fnmatch.filter(presets(), os.fspath(config))
    return found or [config]


def create(folder: Folder, members: list[Member]) -> None:
    if folder.has("sweep.json"):
        raise InputError(f"{folder.location} already holds a sweep: choose another --out, or use `distcl resume`")
    folder.make("")
    if folder.list(""):
        raise InputError(f"{folder.location} is not empty: choose another --out")
    runs = [{"name": each.name, "label": each.label, "config": each.config.model_dump()} for each in members]
    folder.write_json("sweep.json", {"runs": runs})


def members_of(folder: Folder, overrides: Overrides = ()) -> list[Member]:
    runs = folder.read_json("sweep.json")["runs"]
    return [Member(run["name"], run["label"], load_config(run["config"], parse_overrides(overrides))) for run in runs]


def finish(folder: Folder, members: list[Member], address: str | None) -> dict[str, str]:
    """Runs what is unfinished, and returns why each run that failed did.

    A run starts only when all of its workers fit beside the running ones', so none waits for another's.
    Runs whose workers differ in size take turns.
    """
    from distcl.runtime.connect import connected, current_address
    from distcl.runtime.local import PRIVATE_CLUSTER

    failures: dict[str, str] = {}
    waiting = [each for each in members if not folder.has(f"{each.name}/summary.json")]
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
            failures |= _schedule(folder, list(zip(alike, counts)), room, options, environment)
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
                process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors, env=environment)
                running[process] = member, max(1, workers), errors
                log.info("%s: started", member.name)
                continue
            time.sleep(0.1)
            for process in [process for process in running if process.poll() is not None]:
                member, _, errors = running.pop(process)
                with errors:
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
        run.write("config.yaml", config.to_yaml().encode())
    cluster = config.cluster.model_dump() | {"workers": workers}
    changes = [f"cluster.{key}={value}" for key, value in cluster.items()]
    return [sys.executable, "-m", "distcl", "resume", run.location if run.remote else run.root, *changes]


def _stop(processes: Iterable["subprocess.Popen[bytes]"]) -> None:
    for process in processes:
        process.kill()  # a run resumes from any moment, and its workers end with it
        process.wait()
