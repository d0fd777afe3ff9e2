"""Runs a sweep's runs side by side, on one machine or one cluster.

Each is driven by a *runner*, a process that goes on to further runs, so that Python, Ray and workers start only once.
"""

import dataclasses
import itertools
import logging
import select
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, NamedTuple

from distcl.common.memory import without_garbage_collection
from distcl.common.threads import usable_cores
from distcl.engine.sweep_features import compute_shared_features
from distcl.engine.sweep_runner import Launcher, Runner, Seat
from distcl.engine.sweeps import Member
from distcl.engine.tuning import Judge, stopped_trials
from distcl.store.folder import Folder
from distcl.store.run_folder import RunFolder

if TYPE_CHECKING:
    from distcl.runtime.capacity import Capacity

log = logging.getLogger(__name__)

STOP_SECONDS = 25
"""How long interrupted runs get for a last checkpoint. Slurm and Kubernetes allow 30."""
ANY_CLASSES = 2**20
"""A run's classes are not known before it has read its data."""


class Job(NamedTuple):
    member: Member
    seat: Seat
    changes: dict[str, object]


def finish(
    folder: Folder,
    members: list[Member],
    address: str | None,
    changes: Mapping[str, object],
    trust_code: bool,
    judge: Judge | None,
) -> dict[str, str]:
    """Runs what is unfinished, and returns why each run that failed did. `changes` go to each run's `resume`.

    A run starts only when all of its workers fit beside the running ones', so none waits for another's.
    Runs whose workers differ in size take turns.
    """
    with without_garbage_collection():
        from distcl.runtime.connect import Cluster, current_address
        from distcl.runtime.local import PRIVATE_CLUSTER

    failures: dict[str, str] = {}
    stopped = stopped_trials(folder)
    waiting = [
        each for each in members if not (each.name in stopped or RunFolder(folder.child(each.name)).is_finished())
    ]
    compute_shared_features([each.config for each in waiting], folder, address)
    for _, group in itertools.groupby(sorted(waiting, key=_worker_size), _worker_size):
        alike = list(group)
        config = alike[0].config.cluster
        with closing(Cluster(address)) as cluster:
            capacity = cluster.capacity(config)
            room = capacity.room_for_auto(config, config.threads)
            if config.workers != 0 and capacity.gpu_share(config) and 1 < room <= len(alike):
                room -= cluster.hold_faulty_gpus(config, room)
            jobs = [_job(each, capacity, max(1, room // len(alike)), cluster.joins, changes) for each in alike]
            jobs.sort(key=lambda job: (not job.member.config.method.distributed, job.seat))  # the long ones first
            ray_address = None
            if any(job.seat.on_ray for job in jobs):
                cluster.connect(config)
                ray_address = current_address()
            environment = {} if cluster.joins else PRIVATE_CLUSTER
            room = max(room, *(job.seat.places for job in jobs))
            failures |= _schedule(folder, jobs, room, Launcher(ray_address, environment, trust_code), judge)
    folder.delete(folder.cache_name)  # it can give away single images' features
    return failures


def _worker_size(member: Member) -> tuple[bool, int, str]:
    cluster = member.config.cluster
    return cluster.workers == 0, cluster.threads, str(cluster.gpus_per_worker)


def _job(member: Member, capacity: "Capacity", share: int, joins: bool, changes: Mapping[str, object]) -> Job:
    """`share`: of the room, if all runs got the same."""
    from distcl.runtime.capacity import Demand

    config, method = member.config.cluster, member.config.method
    gpus = capacity.gpu_share(config)
    units = min(share, method.for_device(gpus > 0).units(ANY_CLASSES))
    workers = max(1, capacity.allot(config, Demand(units)).workers)
    if config.cpus_per_worker != "auto":
        places = workers
    elif joins or gpus:  # on several nodes, workers of unequal sizes might leave no node with room for the next
        places, config = workers, config.model_copy(update={"cpus_per_worker": 1})
    else:
        places = max(workers, share)
    could_use_more = places > 1 and (units > 1 or method.learns_from_features)
    is_lone = config.workers == "auto" and not (joins or gpus or method.distributed or could_use_more)

    keys = config.model_dump() | {"gpus_per_worker": gpus, "max_cpus": places * config.threads}
    keys["workers"] = 0 if is_lone else config.workers
    if member.config.cluster.cpus_per_worker == "auto":
        del keys["cpus_per_worker"]  # a run that has begun keeps its threads
    member = dataclasses.replace(member, config=member.config.model_copy(update={"cluster": config}))
    seat = Seat(places, keys["workers"] != 0, tuple(method.own_code()))
    return Job(member, seat, {**changes, **{f"cluster.{key}": value for key, value in keys.items()}})


def _schedule(folder: Folder, waiting: list[Job], room: int, launcher: Launcher, judge: Judge | None) -> dict[str, str]:
    failures, total, done = {}, len(waiting), 0
    runners: list[Runner] = []
    with ExitStack() as stack:
        stack.callback(_stop, runners)
        while done < total:
            while waiting and (runner := _runner_for(waiting[0].seat, runners, room, launcher)):
                job = waiting.pop(0)
                runner.start(job.member, begun(folder, job.member), job.changes, is_judged=judge is not None)
                log.info("%s: started", job.member.name)
            _stop(runners, [each for each in runners if each.member is None])
            for runner in select.select(runners, [], [])[0]:
                assert runner.member is not None
                name, news = runner.member.name, runner.news()
                if judge and news.kind == "task":
                    runner.answer(judge.goes_on(name, news.tasks, news.accuracy))
                    continue
                if judge and news.kind == "diverged":
                    judge.diverged(name)
                elif news.kind in ("failed", "diverged"):
                    failures[name] = news.text
                    _stop(runners, [runner])  # no run starts in what this one has left broken
                done += 1
                log.info("%s: %s", name, news.text or news.kind)
                log.info("runs", extra={"progress": (done, total, None)})
    return failures


def _runner_for(seat: Seat, runners: list[Runner], room: int, launcher: Launcher) -> Runner | None:
    """An idle one that suits, or else a new one if there is room."""
    idle = [each for each in runners if each.member is None]
    if suited := [each for each in idle if each.seat == seat]:
        return suited[0]
    _stop(runners, idle)  # they hold workers
    if seat.places + sum(each.seat.places for each in runners) > room or len(runners) >= 2 * usable_cores():
        return None
    runners.append(launcher.runner(seat))
    return runners[-1]


def begun(folder: Folder, member: Member) -> RunFolder:
    run = RunFolder(folder.child(member.name))
    if not run.has("config.yaml"):
        run.make("checkpoints")
        run.write(run.lock_name, b"")  # an object store has no empty folders
        run.write_config(member.config)
    return run


def _stop(runners: list[Runner], some: list[Runner] | None = None) -> None:
    ending, deadline = list(runners if some is None else some), time.monotonic() + STOP_SECONDS
    for runner in ending:
        runner.dismiss()
    for runner in ending:
        runner.close(deadline)
        runners.remove(runner)
