"""Connects to Ray, and opens the pool that a config asks for."""

import logging
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import chdir, closing, contextmanager
from pathlib import Path

import torch

from distcl.common.signals import keeping_sigterm
from distcl.errors import InputError
from distcl.runtime.capacity import Capacity, Node, of_cluster
from distcl.runtime.inline import InlineBackend
from distcl.runtime.local import PRIVATE_CLUSTER, start_local_ray
from distcl.runtime.pool import Pool
from distcl.settings import ClusterConfig

log = logging.getLogger(__name__)


def inline_pool(config: ClusterConfig) -> Pool:
    return Pool(_inline_backend(config))


def _inline_backend(config: ClusterConfig) -> InlineBackend:
    cuda = torch.cuda.is_available()
    if config.gpus_per_worker not in ("auto", 0) and not cuda:
        raise InputError("cluster.gpus_per_worker asks for a GPU, but this machine has none")
    device = torch.device("cuda" if cuda and config.gpus_per_worker != 0 else "cpu")
    return InlineBackend(device, config.cpus_per_worker)


def computes_here(config: ClusterConfig, address: str | None) -> bool:
    """Whether the workers will compute in this machine's RAM, and not on GPUs or on other nodes."""
    return _is_private(address) and (config.gpus_per_worker == 0 or not torch.cuda.is_available())


@contextmanager
def open_pool(
    config: ClusterConfig, units: int, address: str | None = None, modules: Sequence[str] = ()
) -> Iterator[Pool]:
    """`modules`: the user's own, which the workers need too."""
    with connected(config, address, modules) as capacity:
        if capacity is None:
            with closing(_inline_backend(config)) as inline:
                log.info("working in this process: %s", inline.worker.describe())
                yield Pool(inline)
            return
        from distcl.runtime.ray_backend import ActorBackend

        with closing(ActorBackend(capacity.workers(config, units), capacity.gpu_share(config), config)) as backend:
            backend.start()
            yield Pool(backend)


@contextmanager
def connected(config: ClusterConfig, address: str | None, modules: Sequence[str] = ()) -> Iterator[Capacity | None]:
    """Uses the Ray that this process is connected to, else the one at `address`, else a private one.

    It gives None for a config that needs no Ray.
    """
    if config.workers == 0:
        if address:
            raise InputError("cluster.workers=0 runs without Ray, so it cannot use an address")
        yield None
        return
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield Capacity(_alive())
        return
    try:
        private = _is_private(address)
        # Ray puts the current folder first on its workers' path, and that folder may be somebody's run.
        harmless = Path(__file__).parents[2] if private else Path(os.sep)
        with keeping_sigterm(), chdir(Path.cwd() if modules else harmless):
            if address is None:
                start_local_ray()
            else:
                _join(address, () if private else ["distcl", *modules])
        yield Capacity(_alive()) if private else of_cluster(_alive, config)
    finally:
        if "ray" in sys.modules:
            sys.modules["ray"].shutdown()


def current_address() -> str:
    import ray

    return str(ray.get_runtime_context().gcs_address)


def _is_private(address: str | None) -> bool:
    """A sweep's runs get the address of the sweep's own Ray."""
    return address is None or PRIVATE_CLUSTER.keys() <= os.environ.keys()


def _alive() -> list[Node]:
    import ray

    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def _join(address: str, modules: Sequence[str]) -> None:
    """The nodes get this process's own copy of the `modules`, so they need only the dependencies."""
    if address == "local" or "://" in address:
        raise InputError(f"--address {address}: give HOST:PORT or 'auto', from one of the cluster's nodes")
    import ray

    tops = (sys.modules[name.split(".")[0]] for name in modules)
    paths = [str(Path(str(top.__file__)).parent if hasattr(top, "__path__") else top.__file__) for top in tops]
    try:
        ray.init(address=address, logging_level=logging.ERROR, runtime_env={"py_modules": paths} if paths else None)
    except (ConnectionError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise InputError(f"cannot reach Ray at '{address}': {error}") from None
