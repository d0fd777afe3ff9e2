"""Connects to Ray, and opens the pool that a config asks for."""

import logging
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, chdir, closing, contextmanager
from pathlib import Path

import torch

from distcl.common.signals import keeping_sigterm
from distcl.errors import InputError
from distcl.runtime import gpus, slurm
from distcl.runtime.capacity import Allotment, Capacity, Demand, Node, of_cluster, of_hosts
from distcl.runtime.inline import InlineBackend
from distcl.runtime.local import PRIVATE_CLUSTER, start_local_ray
from distcl.runtime.pool import Pool
from distcl.settings import ClusterConfig

log = logging.getLogger(__name__)


def inline_pool(config: ClusterConfig) -> Pool:
    """For a stored model, which takes the CPU if the GPU is unusable and was not asked for."""
    share = torch.cuda.device_count() if config.gpus_per_worker == "auto" else config.gpus_per_worker
    try:
        return Pool(_inline_backend(share > 0, config.threads))
    except gpus.GpuFault as error:
        if config.gpus_per_worker != "auto":
            raise
        log.warning("%s", error)
        return Pool(_inline_backend(False, config.threads))


def _inline_backend(on_gpu: bool, cpus: int) -> InlineBackend:
    if on_gpu and not torch.cuda.device_count():
        raise InputError("cluster.gpus_per_worker asks for a GPU, but this machine has none")
    device = torch.device("cuda" if on_gpu else "cpu")
    try:
        if on_gpu:
            gpus.check(device)
    except gpus.GpuFault as error:
        raise gpus.GpuFault(f"GPU 0 cannot be used: {error}\ncluster.gpus_per_worker=0 takes the CPU") from None
    return InlineBackend(device, cpus)


class Cluster:
    """Where runs get their workers, one run at a time. It keeps its Ray and its last actors until it is closed."""

    def __init__(self, address: str | None = None, modules: Sequence[str] = (), resuming: bool = False) -> None:
        """`modules`: the user's own, which the workers need too. A `resuming` run keeps its threads anywhere."""
        self.address, self.modules, self.resuming = address, modules, resuming
        self.joins = address is not None or _is_connected()
        """Whether its Ray is somebody else's."""
        self._connection = ExitStack()
        self._capacity: Capacity | None = None
        self._pool: Pool | None = None

    def capacity(self, config: ClusterConfig) -> Capacity:
        if config.workers == 0 and self.address:
            raise InputError("cluster.workers=0 runs without Ray, so it cannot use an address")
        return self.connect(config) if self.joins and config.workers != 0 else Capacity.of_this_machine()

    def connect(self, config: ClusterConfig) -> Capacity:
        if self._capacity is None:
            self._capacity = self._connection.enter_context(connected(config, self.address, self.modules))
        return self._capacity

    def computes_here(self, config: ClusterConfig) -> bool:
        """Whether the workers will compute in this machine's RAM, and not on GPUs or on other nodes."""
        return _is_private(self.address) and (config.gpus_per_worker == 0 or not torch.cuda.device_count())

    def pool(self, config: ClusterConfig, demand: Demand) -> Pool:
        capacity = self.capacity(config)
        allotment = capacity.allot(config, demand, may_crowd=self.resuming)
        if allotment.threads > allotment.cpus:
            log.warning(
                "%d threads share %d core(s), to keep the run's bits; a lower cluster.cpus_per_worker is faster",
                *(allotment.threads, allotment.cpus),
            )
        is_lone = config.workers == "auto" and allotment.workers == 1 and not (demand.needs_actors or self.joins)
        if is_lone or config.workers == 0:
            try:
                return self._inline(allotment)
            except gpus.GpuFault:
                if config.workers == 0 or torch.cuda.device_count() == 1:
                    raise  # otherwise Ray finds another
        return self._actors(config, capacity, allotment)

    def hold_faulty_gpus(self, config: ClusterConfig, room: int) -> int:
        """Tries a worker in all of the `room`, and returns how much of it is lost. No other run then lands there."""
        backend = self.pool(config.model_copy(update={"workers": room, "min_workers": 1}), Demand(room)).backend
        from distcl.runtime.ray_backend import ActorBackend  # only now, since a private Ray must be the first to import

        assert isinstance(backend, ActorBackend)
        return backend.release_workers()

    def _inline(self, allotment: Allotment) -> Pool:
        self._close_pool()
        backend = _inline_backend(allotment.gpus > 0, allotment.threads)
        log.info("%s", *backend.describe())
        self._pool = Pool(backend)
        return self._pool

    def _actors(self, config: ClusterConfig, capacity: Capacity, allotment: Allotment) -> Pool:
        self.connect(config)
        from distcl.runtime.ray_backend import ActorBackend

        kept = self._pool.backend if self._pool else None
        if self._pool and isinstance(kept, ActorBackend) and (kept.allotment, kept.config) == (allotment, config):
            for line in kept.describe():
                log.info("%s", line)
            self._pool.begin_anew()
            return self._pool
        self._close_pool()
        room = math.inf if capacity.may_grow else capacity.room(config, allotment.cpus)
        backend = ActorBackend(allotment, config, room)
        self._pool = Pool(backend)
        backend.start()
        return self._pool

    def close(self) -> None:
        with self._connection:
            self._close_pool()

    def _close_pool(self) -> None:
        if self._pool:
            self._pool.backend.close()
            self._pool = None


@contextmanager
def open_pool(
    config: ClusterConfig, units: int, address: str | None = None, modules: Sequence[str] = ()
) -> Iterator[Pool]:
    """For work that can keep so many `units` busy all the time."""
    with closing(Cluster(address, modules)) as cluster:
        yield cluster.pool(config, Demand(units, units))


@contextmanager
def connected(config: ClusterConfig, address: str | None, modules: Sequence[str] = ()) -> Iterator[Capacity]:
    """Uses the Ray that this process is connected to, else the one at `address`, else a private one."""
    if _is_connected():
        yield Capacity(_alive())
        return
    with ExitStack() as stack:
        stack.callback(_disconnect)
        private = _is_private(address)
        # Ray puts the current folder first on its workers' path, and that folder may be somebody's run.
        harmless = Path(__file__).parents[2] if private or address == slurm.ADDRESS else Path(os.sep)
        with keeping_sigterm(), chdir(Path.cwd() if modules else harmless):
            if address is None:
                start_local_ray(search_path=sys.path if modules else ())
            elif address == slurm.ADDRESS:
                stack.enter_context(_on_slurm())
            else:
                _join(address, () if private else ["distcl", *modules])
        if address == slurm.ADDRESS:
            yield of_hosts(_alive, slurm.node_count() - 1, config)
        else:
            yield Capacity(_alive()) if private else of_cluster(_alive, config)


def _on_slurm() -> AbstractContextManager[None]:
    slurm.require_job()
    slurm.make_token()
    start_local_ray(loopback=False, search_path=(), **slurm.resources_here())
    return slurm.other_nodes(current_address())


def _disconnect() -> None:
    if "ray" in sys.modules:
        sys.modules["ray"].shutdown()


def current_address() -> str:
    import ray

    return str(ray.get_runtime_context().gcs_address)


def _is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def _is_private(address: str | None) -> bool:
    """A sweep's runs get the address of the sweep's own Ray."""
    return address is None or PRIVATE_CLUSTER.keys() <= os.environ.keys()


def _alive() -> list[Node]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def paths_of(names: Sequence[str]) -> list[str]:
    """Of the packages with these `module:name`s. What a script or a notebook defines travels inside the calls."""
    tops = [sys.modules[top] for top in sorted({re.split(r"[.:]", name)[0] for name in names} - {"__main__"})]
    return [next(iter(top.__path__)) if hasattr(top, "__path__") else str(top.__file__) for top in tops]


def _join(address: str, modules: Sequence[str]) -> None:
    """The nodes get this process's own copy of the `modules`, so they need only the dependencies."""
    if address == "local" or "://" in address:
        raise InputError(f"--address {address}: give HOST:PORT or 'auto', from one of the cluster's nodes")
    import ray

    paths = paths_of(modules)
    try:
        ray.init(address=address, logging_level=logging.ERROR, runtime_env={"py_modules": paths} if paths else None)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"cannot reach Ray at '{address}': {error}") from None
