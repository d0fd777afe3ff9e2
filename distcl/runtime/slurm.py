"""Starts Ray on the nodes of a Slurm job, with exactly the job's cores and GPUs.

The head is inside the driver's process, as a private Ray is. Each other node runs this module, under `srun`.
"""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from distcl.common.signals import holding_back_sigterm, interrupting_on_sigterm
from distcl.errors import InputError
from distcl.runtime.local import QUIET, kill_with_children

ADDRESS = "slurm"
PYTHON = (sys.executable, "-P", "-m")
STOP_SECONDS = 15
OBJECT_STORE_SHARE = 0.3
"""Of the job's memory. Ray would take as much of the whole node's."""


def require_job() -> None:
    if "SLURMD_NODENAME" not in os.environ:
        raise InputError(f"--address {ADDRESS} works inside a batch job: submit cluster/slurm.sbatch")


def node_count() -> int:
    return int(os.environ["SLURM_JOB_NUM_NODES"])


def resources_here() -> dict[str, int]:
    """The job's on this node, as `ray.init` takes them."""
    cpus = int(os.environ["SLURM_CPUS_ON_NODE"])
    resources = {"num_cpus": cpus, "num_gpus": int(os.environ.get("SLURM_GPUS_ON_NODE", 0))}
    megabytes = int(os.environ.get("SLURM_MEM_PER_NODE", 0)) or cpus * int(os.environ.get("SLURM_MEM_PER_CPU", 0))
    return resources | {"object_store_memory": int(OBJECT_STORE_SHARE * megabytes * 2**20)} if megabytes else resources


def make_token() -> None:
    """Before Ray is imported. It reaches the other nodes in the environment, which other users cannot read."""
    os.environ["RAY_AUTH_MODE"] = "token"
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))


@contextmanager
def other_nodes(head: str) -> Iterator[None]:
    others = node_count() - 1
    if not others:
        yield
        return
    this_node = os.environ["SLURMD_NODENAME"]
    where = [f"--nodes={others}", f"--ntasks={others}", "--ntasks-per-node=1", f"--exclude={this_node}"]
    all_of_each_node = ["--overlap", "--whole", "--cpu-bind=none", "--export=ALL"]
    despite_losses = ["--no-kill", "--kill-on-bad-exit=0", "--wait=0"]
    command = ["srun", "--quiet", *where, *all_of_each_node, *despite_losses, *PYTHON, __name__, head]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as srun:
        try:
            yield
        finally:
            try:
                srun.communicate(timeout=STOP_SECONDS)
            except subprocess.TimeoutExpired:  # a frozen node must not keep the job from queueing itself again
                srun.kill()


def _be_a_node(head: str) -> None:
    """Until the driver closes `srun`'s input, or Slurm ends the job."""
    options = [f"--{name.replace('_', '-')}={value}" for name, value in resources_here().items()]
    # Another job on the node may have taken the usual ones.
    free_ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
    start = [*PYTHON, "ray.scripts.scripts", "--logging-level=error", "start", f"--address={head}", "--block"]
    environment = os.environ | QUIET
    with suppress(KeyboardInterrupt), interrupting_on_sigterm():
        with holding_back_sigterm():  # or it would try to hand its work over to a head that is ending too
            node = subprocess.Popen([*start, *options, *free_ports], stdin=subprocess.DEVNULL, env=environment)
        try:
            sys.stdin.read()
        finally:
            kill_with_children(node.pid)


if __name__ == "__main__":
    _be_a_node(sys.argv[1])
