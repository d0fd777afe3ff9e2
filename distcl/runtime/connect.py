"""Opens the pool that a config asks for."""

import logging
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from distcl.errors import InputError
from distcl.runtime.inline import InlineBackend
from distcl.runtime.local import start_local_ray
from distcl.runtime.pool import Pool
from distcl.settings import ClusterConfig

log = logging.getLogger(__name__)


def inline_pool(config: ClusterConfig) -> Pool:
    cuda = torch.cuda.is_available()
    if config.gpus_per_worker not in ("auto", 0) and not cuda:
        raise InputError("cluster.gpus_per_worker asks for a GPU, but this machine has none")
    device = torch.device("cuda" if cuda and config.gpus_per_worker != 0 else "cpu")
    return Pool(InlineBackend(device, config.cpus_per_worker))


@contextmanager
def open_pool(config: ClusterConfig, units: int, address: str | None = None) -> Iterator[Pool]:
    """Uses the Ray that this process is connected to, else the one at `address`, else a private one."""
    with ExitStack() as stack:
        if config.workers == 0:
            if address:
                raise InputError("cluster.workers=0 runs without Ray, so it cannot use an address")
            pool = inline_pool(config)
            stack.callback(pool.backend.close)
            log.info("working in this process: %s", pool.backend.worker.describe())  # type: ignore[attr-defined]
            yield pool
            return
        if "ray" not in sys.modules or not sys.modules["ray"].is_initialized():
            stack.callback(_disconnect)
            _join(address) if address else start_local_ray()

        import ray

        from distcl.runtime.actors import ActorBackend

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        count, gpus = plan(config, units, nodes)
        backend = ActorBackend(count, config.cpus_per_worker, gpus, config.start_seconds)
        stack.callback(backend.close)
        backend.start()
        yield Pool(backend)


def plan(config: ClusterConfig, units: int, nodes: list[dict[str, float]]) -> tuple[int, float]:
    """How many workers to start on nodes with these resources, and each one's share of a GPU."""
    cpus, gpus = (sum(node.get(kind, 0) for node in nodes) for kind in ("CPU", "GPU"))
    share = float(gpus > 0) if config.gpus_per_worker == "auto" else config.gpus_per_worker

    def room(node: dict[str, float]) -> int:
        by_cpu = int(node.get("CPU", 0) // config.cpus_per_worker)
        return min(by_cpu, int(node.get("GPU", 0)) * math.floor(1 / share)) if share else by_cpu

    capacity = sum(map(room, nodes))
    count = max(1, min(capacity, units)) if config.workers == "auto" else config.workers
    if count > capacity:
        raise InputError(
            f"cluster.workers: {count} with {config.cpus_per_worker} CPU and {share:g} GPU each do not fit; "
            f"{len(nodes)} node(s) have {cpus:g} CPU and {gpus:g} GPU"
        )
    return count, share


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise InputError(f"cannot reach Ray at '{address}': {error}") from None


def _disconnect() -> None:
    if "ray" in sys.modules:
        sys.modules["ray"].shutdown()
