"""How many workers a cluster can hold: by the nodes that are up, or those that its cluster file promises."""

import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from distcl.errors import DistclError, InputError
from distcl.settings import ClusterConfig

log = logging.getLogger(__name__)

Node = dict[str, float]
"""A node's resources."""

STRAGGLER_SECONDS = 60
"""How long to wait for more nodes when those that are up can already hold the workers."""
CLUSTER_FILE = "~/ray_bootstrap_config.yaml"
"""Where `ray up` leaves it on the head."""


@dataclass(frozen=True)
class Capacity:
    nodes: list[Node]
    known: bool = True
    """Whether these are all the nodes that the cluster is meant to have."""
    may_grow: bool = False

    def gpu_share(self, config: ClusterConfig) -> float:
        if config.gpus_per_worker == "auto":
            return float(any(node.get("GPU") for node in self.nodes))
        return config.gpus_per_worker

    def room(self, config: ClusterConfig) -> int:
        share = self.gpu_share(config)
        by_cpus = [node.get("CPU", 0) // config.cpus_per_worker for node in self.nodes]
        by_gpus = [node.get("GPU", 0) * math.floor(1 / share) if share else math.inf for node in self.nodes]
        return sum(int(min(limits)) for limits in zip(by_cpus, by_gpus))

    def workers(self, config: ClusterConfig, units: int) -> int:
        """How many to start for a method that can keep `units` busy."""
        if not self.known and len(self.nodes) == 1:
            if config.workers == "auto":
                raise InputError("only the cluster's head is up, and its size is unknown: set cluster.workers")
            if self.may_grow and config.gpus_per_worker == "auto" and not self.gpu_share(config):
                raise InputError("only the cluster's head is up, and its GPUs are unknown: set cluster.gpus_per_worker")
        count = max(1, min(self.room(config), units)) if config.workers == "auto" else config.workers
        if count > self.room(config) and not self.may_grow:
            cpus, gpus = (sum(node.get(kind, 0) for node in self.nodes) for kind in ("CPU", "GPU"))
            raise InputError(
                f"cluster.workers: {count} with {config.cpus_per_worker} CPU and {self.gpu_share(config):g} GPU each "
                f"do not fit; {len(self.nodes)} node(s) have {cpus:g} CPU and {gpus:g} GPU"
            )
        return count


def of_cluster(alive: Callable[[], list[Node]], config: ClusterConfig) -> Capacity:
    """The capacity of a cluster that this process has joined."""
    path = Path(CLUSTER_FILE).expanduser()
    if not path.is_file():
        return Capacity(alive(), known=False, may_grow="KUBERNETES_SERVICE_HOST" in os.environ)
    file = yaml.safe_load(path.read_bytes())
    if file["provider"]["type"] != "local":
        return promised(file)

    # The file names an on-premises cluster's hosts, but only they know their resources.
    expected = 1 + min(file["max_workers"], len(file["provider"].get("worker_ips", ())))
    begun, reported = time.monotonic(), 0
    while len(nodes := alive()) < expected:
        waited = time.monotonic() - begun
        enough = config.workers != "auto" and len(nodes) > 1 and Capacity(nodes).room(config) >= config.workers
        if enough and waited > min(STRAGGLER_SECONDS, config.start_seconds):
            break
        if waited > config.start_seconds:
            raise DistclError(
                f"only {len(nodes)} of the cluster's {expected} nodes were up after {config.start_seconds:g} s "
                "(cluster.start_seconds); to run on fewer, set cluster.workers"
            )
        if len(nodes) != reported:
            reported = len(nodes)
            log.info("waiting for nodes: %d of %d are up", reported, expected)
        time.sleep(1)
    return Capacity(nodes)


def promised(file: dict[str, Any]) -> Capacity:
    """The head, and as many of each node type as the autoscaler may start."""
    types, workers = file["available_node_types"], []
    for name, kind in sorted(types.items(), key=lambda item: -item[1]["resources"].get("GPU", 0)):
        by_default = 0 if name == file["head_node_type"] else file["max_workers"]
        workers += [kind["resources"]] * kind.get("max_workers", by_default)
    return Capacity([types[file["head_node_type"]]["resources"], *workers[: file["max_workers"]]])
