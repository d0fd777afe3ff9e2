"""The cluster, the small disk and the object store that the faults strike."""

import os
import secrets
import subprocess
from pathlib import Path

import yaml
from moto.server import ThreadedMotoServer
from pyarrow import fs

from distcl.runtime.capacity import CLUSTER_FILE

HEAD, DISK, HOSTS = "10.77.0.1", Path(os.environ["LAB_DIR"], "disk"), os.environ["LAB_IPS"].split()
DRIVERS_PORT, OWN_PORT = 9000, 9001
"""Two doors to one store, so that a run can be watched during an outage."""
ENVIRONMENT = {
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "3000",
    "AWS_ACCESS_KEY_ID": "a",
    "AWS_SECRET_ACCESS_KEY": "b",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{OWN_PORT}",
    "no_proxy": "*",
}
doors = {}


def shell(command, check=True):
    return subprocess.run(command, shell=True, check=check, capture_output=True, text=True).stdout


def ssh(host, command):
    options = f"-i {os.environ['LAB_KEY']} -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null"
    return shell(f"ssh {options} root@{host} '{command}'", check=False)


def start_node(host):
    ssh(host, "ray stop --force")
    start = f"ray start --address={HEAD}:6379 --num-cpus=2 --object-store-memory=200000000"
    ssh(host, f"RAY_AUTH_TOKEN={ENVIRONMENT['RAY_AUTH_TOKEN']} RAY_worker_niceness=0 {start} >/dev/null 2>&1")


def open_door(port):
    doors[port] = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    doors[port].start()


def start():
    os.environ.update(ENVIRONMENT)
    shell(f"mkdir {DISK} && mount -t tmpfs -o size=48m none {DISK}")
    head = f"--node-ip-address={HEAD} --num-cpus=0 --include-dashboard=false --object-store-memory=200000000"
    shell(f"ray start --head {head}")
    promise = {"provider": {"type": "local", "worker_ips": HOSTS}, "max_workers": len(HOSTS)}
    Path(CLUSTER_FILE).expanduser().write_text(yaml.safe_dump(promise))
    for host in HOSTS:
        start_node(host)
    for port in (DRIVERS_PORT, OWN_PORT):
        open_door(port)
    fs.S3FileSystem(endpoint_override=ENVIRONMENT["AWS_ENDPOINT_URL"], allow_bucket_creation=True).create_dir("bucket")
