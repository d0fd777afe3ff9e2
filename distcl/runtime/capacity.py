"""How many workers a run gets, and with how many threads: by the nodes that are up, or that a cluster file promises."""

import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml

from distcl.common.threads import usable_cores
from distcl.errors import DistclError, InputError
from distcl.settings import ClusterConfig

log = logging.getLogger(__name__)

Node = dict[str, float]
"""A node's resources."""

STRAGGLER_SECONDS = 60
"""How long to wait for the rest, once enough are up to begin with."""
REPORT_SECONDS = 30
CLUSTER_FILE = "~/ray_bootstrap_config.yaml"
"""Where `ray up` leaves it on the head."""


class Demand(NamedTuple):
    """What a job can make use of."""

    units: int
    """The most workers that it can keep busy."""
    steady_units: int = 1
    """How many of them are busy for most of the time."""
    threads: int = 1
    """The most that speed up a worker on a CPU."""
    needs_actors: bool = True
    """Otherwise a lone worker on this machine runs without Ray."""


class Allotment(NamedTuple):
    workers: int
    cpus: int
    gpus: float
    """Both are reserved for each worker."""
    threads: int = 1
    """As many as its `cpus`, unless a resumed run keeps more."""


@dataclass(frozen=True)
class Capacity:
    nodes: list[Node]
    known: bool = True
    """Whether these are all the nodes that the cluster is meant to have."""
    may_grow: bool = False

    @staticmethod
    def of_this_machine() -> "Capacity":
        return Capacity([{"CPU": usable_cores(), "GPU": torch.cuda.device_count()}])

    def gpu_share(self, config: ClusterConfig) -> float:
        if config.gpus_per_worker == "auto":
            return float(any(node.get("GPU") for node in self.nodes))
        return config.gpus_per_worker

    def room(self, config: ClusterConfig, cpus: int) -> int:
        """For workers with so many `cpus` each."""
        share = self.gpu_share(config)
        by_cpus = [node.get("CPU", 0) // cpus for node in self.nodes]
        by_gpus = [node.get("GPU", 0) * math.floor(1 / share) if share else math.inf for node in self.nodes]
        return sum(int(min(limits)) for limits in zip(by_cpus, by_gpus))

    def room_for_auto(self, config: ClusterConfig, cpus: int) -> int:
        room = self.room(config, cpus)
        return min(room, config.max_cpus // cpus) if config.max_cpus else room

    def allot(self, config: ClusterConfig, demand: Demand, may_crowd: bool = False) -> Allotment:
        """It settles every key that is `auto`. A worker that `may_crowd` gets fewer cores than threads, if it must."""
        self._refuse_a_bare_head(config)
        cpus, share = self._threads(config, demand), self.gpu_share(config)
        if may_crowd:
            cpus = max(self._fitting(config, cpus, 1 if config.workers == "auto" else config.workers), default=cpus)
        most = min(self.room_for_auto(config, cpus), demand.units)
        count = max(1, most) if config.workers == "auto" else config.workers
        if count > self.room(config, cpus) and not self.may_grow:
            all_cpus, all_gpus = (sum(node.get(kind, 0) for node in self.nodes) for kind in ("CPU", "GPU"))
            raise InputError(
                f"cluster.workers: {count} with {cpus} CPU and {share:g} GPU each do not fit; "
                f"{len(self.nodes)} node(s) have {all_cpus:g} CPU and {all_gpus:g} GPU"
                + (". Lower it, or cluster.cpus_per_worker" if cpus > 1 else "")
            )
        return Allotment(count, cpus, share, max(cpus, config.threads))

    def _threads(self, config: ClusterConfig, demand: Demand) -> int:
        """Those that keep the most cores at work, and leave room for all workers that would always be busy."""
        if config.cpus_per_worker != "auto" or self.gpu_share(config):
            return config.threads
        if config.workers == "auto":
            steady, most = min(demand.steady_units, self.room_for_auto(config, 1)), demand.units
        else:
            steady = most = max(1, config.workers)

        def cores_at_work(cpus: int) -> int:
            """Those that always are, and those that sometimes are."""
            return cpus * steady + cpus * min(most, self.room_for_auto(config, cpus))

        return max(self._fitting(config, demand.threads, steady), key=cores_at_work, default=1)

    def _fitting(self, config: ClusterConfig, most_cpus: int, workers: int) -> list[int]:
        """The numbers of cores, from the largest, that so many workers can each have."""
        return [cpus for cpus in range(most_cpus, 0, -1) if self.room_for_auto(config, cpus) >= max(1, workers)]

    def _refuse_a_bare_head(self, config: ClusterConfig) -> None:
        if self.known or len(self.nodes) > 1:
            return
        if config.workers == "auto" and (self.may_grow or not self.room(config, 1)):
            raise InputError("only the cluster's head is up, and its size is unknown: set cluster.workers")
        if self.may_grow and config.gpus_per_worker == "auto" and not self.gpu_share(config):
            raise InputError("only the cluster's head is up, and its GPUs are unknown: set cluster.gpus_per_worker")


class Arrivals:
    """The wait for nodes or workers. It ends when all are up, or a while after enough are."""

    def __init__(self, what: str, config: ClusterConfig) -> None:
        self.what, self.seconds, self._reported = what, config.start_seconds, time.monotonic()
        self._deadline = time.monotonic() + self.seconds

    def goes_on(self, up: int, expected: int, enough: bool) -> bool:
        now, count = time.monotonic(), f"{up} of {expected} {self.what}"
        if up >= expected:
            return False
        if enough:
            self._deadline = min(self._deadline, now + STRAGGLER_SECONDS)
        if now > self._deadline and not enough:
            raise DistclError(
                f"only {count} were up after {self.seconds:g} s: raise cluster.start_seconds, "
                "or lower cluster.min_workers"
            )
        if now > self._deadline:
            log.warning("starting with %s", count)
            return False
        if now - self._reported > REPORT_SECONDS:
            log.info("waiting: %s are up", count)
            self._reported = now
        return True


def of_cluster(alive: Callable[[], list[Node]], config: ClusterConfig) -> Capacity:
    """The capacity of a cluster that this process has joined."""
    path = Path(CLUSTER_FILE).expanduser()
    if not path.is_file():
        return Capacity(alive(), known=False, may_grow="KUBERNETES_SERVICE_HOST" in os.environ)
    file = yaml.safe_load(path.read_bytes())
    if file["provider"]["type"] != "local":
        return promised(file)
    return of_hosts(alive, min(file["max_workers"], len(file["provider"].get("worker_ips", ()))), config)


def of_hosts(alive: Callable[[], list[Node]], hosts: int, config: ClusterConfig) -> Capacity:
    """So many are to join the head. Only they know their resources, so a missing one is taken to be like the others."""
    arrivals = Arrivals("further nodes", config)
    while True:
        nodes = alive()
        up = len(nodes) - 1
        usual = max(nodes, key=lambda node: (node.get("GPU", 0), node.get("CPU", 0)))
        whole, room = Capacity(nodes + [usual] * (hosts - up)), Capacity(nodes).room(config, config.threads)
        wanted = whole.room(config, config.threads) if config.workers == "auto" else config.workers
        if not arrivals.goes_on(up, hosts, enough=room >= max(1, config.least_of(wanted))):
            return whole
        time.sleep(0.2)


def promised(file: dict[str, Any]) -> Capacity:
    """The head, and as many of each node type as the autoscaler may start."""
    types, workers = file["available_node_types"], []
    for name, kind in sorted(types.items(), key=lambda item: -item[1]["resources"].get("GPU", 0)):
        by_default = 0 if name == file["head_node_type"] else file["max_workers"]
        workers += [kind["resources"]] * kind.get("max_workers", by_default)
    return Capacity([types[file["head_node_type"]]["resources"], *workers[: file["max_workers"]]])
