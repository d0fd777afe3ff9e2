"""Starts Ray on this machine so that it listens on loopback only and contacts nothing outside."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from distcl.common.signals import holding_back_sigterm
from distcl.common.threads import usable_cores

LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # on Linux too
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` builds an environment for each worker
    "RAY_worker_niceness": "0",  # at Ray's 15, workers starve beside any busy program
}
PRIVATE_CLUSTER = QUIET | LOOPBACK | {"DISTCL_PRIVATE_CLUSTER": "1"}
"""The environment of another process that joins this one's local Ray."""
LONGEST_TMPDIR = 30
"""Ray's sockets lie about 70 characters below it, and a socket's path may have about 100."""


@contextmanager
def quiet(loopback: bool = True) -> Iterator[None]:
    """For starting a head."""
    from unittest import mock  # only here, since it imports asyncio

    with mock.patch.dict(os.environ, QUIET | (LOOPBACK if loopback else {})):
        from ray._private import node, ray_constants, services, utils

        # Its agent would wait three seconds for the usual port, if another Ray on this machine has that.
        start_raylet = partial(_start_deaf, services.start_raylet, {"dashboard_agent_listen_port": 0})

        with (
            # The variable is read on import, which the caller may have done already.
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", not loopback),
            # The API server asks cloud metadata addresses who hosts it, even with statistics off.
            mock.patch.object(services, "start_api_server", return_value=(None, None)),
            # Its handler would abort the process before a run can save its work.
            mock.patch.object(utils, "set_sigterm_handler"),
            mock.patch.object(services, "start_raylet", start_raylet),
            mock.patch.object(services, "start_gcs_server", partial(_start_deaf, services.start_gcs_server, {})),
            mock.patch.object(node.Node, "start_monitor"),  # the autoscaler, which has no node to add here
        ):
            yield


def _start_deaf(start: Callable[..., Any], changes: dict[str, int], *arguments: object, **options: object) -> Any:
    """Starts one of Ray's servers so that it ignores SIGTERM, which Slurm sends to every process of a job.

    If the server ended first, Ray's library would end the driver before its last checkpoint.
    """
    with holding_back_sigterm():
        server = start(*arguments, **options | changes)
    server.process.terminate = partial(kill_with_children, server.process.pid)  # for `ray.shutdown`
    return server


def kill_with_children(pid: int) -> None:
    server = psutil.Process(pid)
    for process in [server, *server.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def start_local_ray(loopback: bool = True, search_path: Sequence[str] = (), **options: Any) -> None:
    """Starts a head, which is private unless other nodes are to join it; `options` go to `ray.init`.

    Its workers look for modules on the `search_path` too.
    """
    with quiet(loopback):
        if search_path:  # until the end of the block
            os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(each).absolute()) for each in search_path)
        import ray

        temporary = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR", "")
        if len(os.fsencode(temporary)) > LONGEST_TMPDIR or not loopback:  # on a shared node, /tmp/ray may be another's
            options = {"_temp_dir": f"/tmp/ray-{os.getuid()}"} | options
        # Ray would count cores that this process may not use, and Apple's GPU.
        options = {"num_cpus": usable_cores(), "num_gpus": torch.cuda.device_count()} | options
        ray.init(address="local", include_dashboard=False, logging_level=logging.ERROR, **options)
