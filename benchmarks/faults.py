"""Injects faults into runs on three real nodes, and compares the weights with undisturbed runs'.

    tests/bin/ray-lab 2 python -m benchmarks.faults [COUNT]

Each of the four methods gets COUNT faults of six kinds, in a seeded order. It needs root. With COUNT 0,
the methods share one of each fault between them and nothing is published.
"""

import collections
import os
import random
import re
import secrets
import subprocess
import sys
import time
from pathlib import Path

import distcl
from benchmarks.common import publish
from tests.helpers import weights

FAULTS = ("kill_worker", "freeze_worker", "kill_node", "cut_off_node", "kill_driver", "fill_disk")
RUNS = {
    "evocl": ["method.generations=60"],
    "seed": ["method.train.epochs=60", "method.finetune.epochs=100"],
    "esgr": ["method.generator.iterations=100"],
    "cleas": [],
}
HEAD, DISK = "10.77.0.1", Path(os.environ.get("LAB_DIR", ""), "disk")
ENVIRONMENT = {
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "3000",
}


def shell(command, check=True):
    return subprocess.run(command, shell=True, check=check, capture_output=True, text=True).stdout


def ssh(host, command):
    options = f"-i {os.environ['LAB_KEY']} -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null"
    return shell(f"ssh {options} root@{host} '{command}'", check=False)


def start_node(host):
    ssh(host, "ray stop --force")
    start = f"ray start --address={HEAD}:6379 --num-cpus=2 --object-store-memory=200000000"
    ssh(host, f"RAY_AUTH_TOKEN={ENVIRONMENT['RAY_AUTH_TOKEN']} {start} >/dev/null 2>&1")


class Trial:
    """One run, and the faults that it can suffer."""

    def __init__(self, method, path, rng):
        self.path, self.rng, self.ended = path, rng, set()
        cluster = ["cluster.workers=2", "cluster.checkpoint_seconds=0.2", "cluster.silence_seconds=5"]
        self.launch("run", f"{method}-digits", *RUNS[method], *cluster, "--out", str(path))

    def launch(self, *arguments):
        command = [sys.executable, "-m", "distcl", *arguments, "--address", f"{HEAD}:6379"]
        self.driver = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)

    def log(self):
        return (self.path / "log.txt").read_text()

    def until(self, condition):
        """False if the run ends first."""
        deadline = time.monotonic() + 180
        while not condition():
            if self.driver.poll() is not None:
                return False
            if time.monotonic() > deadline:
                raise TimeoutError(self.log())
            time.sleep(0.001)
        return True

    def progresses(self):
        def manifests():
            return {path.name for path in self.path.glob("checkpoints/*.json")}

        before = manifests()
        return self.until(lambda: manifests() - before)

    def victim(self):
        found = re.findall(r"worker \d+: node ([\d.]+), CPU, pid (\d+)", self.log().split("reading digits")[-1])
        alive = [worker for worker in found if worker not in self.ended]
        return self.rng.choice(alive or found), found

    def kill_worker(self, signal="KILL"):
        (host, pid), _ = self.victim()
        self.ended.add((host, pid))
        ssh(host, f"kill -{signal} {pid}")

    def freeze_worker(self):
        self.kill_worker("STOP")

    def kill_node(self):
        (host, _), found = self.victim()
        self.ended |= {worker for worker in found if worker[0] == host}
        start_node(host)  # it begins by killing all of Ray there

    def cut_off_node(self):
        (host, _), found = self.victim()
        self.ended |= {worker for worker in found if worker[0] == host}
        link = f"host{os.environ['LAB_IPS'].split().index(host) + 1}"
        shell(f"ip link set {link} down")
        time.sleep(8)
        shell(f"ip link set {link} up")
        start_node(host)

    def kill_driver(self):
        """In the middle of a checkpoint, when a file is half written."""
        if self.until(lambda: any(self.path.glob("checkpoints/*.partial"))):
            self.driver.kill()
            self.driver.wait()
            self.launch("resume", str(self.path))

    def fill_disk(self):
        shell(f"cat /dev/zero > {DISK}/ballast", check=False)
        while self.driver.poll() is None:  # a checkpoint frees the one before the last
            shell(f"cat /dev/zero >> {DISK}/ballast", check=False)
        (DISK / "ballast").unlink()
        if self.driver.returncode:
            complaint = self.driver.stderr.read()
            assert "No space left" in complaint and "Traceback" not in complaint, complaint
            self.launch("resume", str(self.path))


def main(count):
    os.environ.update(ENVIRONMENT)
    rng, injected, noticed, changed, runs = random.Random(0), collections.Counter(), 0, 0, 0
    shell(f"mkdir {DISK} && mount -t tmpfs -o size=48m none {DISK}")
    shell(
        f"ray start --head --node-ip-address={HEAD} --num-cpus=0 --include-dashboard=false "
        "--object-store-memory=200000000"
    )
    for host in os.environ["LAB_IPS"].split():
        start_node(host)

    for position, method in enumerate(RUNS):
        changes = [*RUNS[method], "cluster.workers=0"]
        expected = weights(distcl.run(f"{method}-digits", changes, out=DISK.parent / method, progress=False))
        faults = rng.sample((FAULTS * count)[position:][:count], count) if count else list(FAULTS[position::4])
        while faults:
            trial = Trial(method, DISK / "run", rng)
            while faults and trial.progresses():
                getattr(trial, fault := faults.pop())()
                injected[fault] += 1
            complaint = trial.driver.communicate(timeout=300)[1]
            assert trial.driver.returncode == 0, complaint
            runs, noticed = runs + 1, noticed + trial.log().count("lost worker")
            changed += weights(trial.path) != expected
            print(method, f"{injected.total()} faults so far, {changed} runs changed", flush=True)
            shell(f"rm -r {trial.path}")
    if count:
        publish(
            "faults",
            {
                "faults": injected.total(),
                "by_kind": injected,
                "runs": runs,
                "workers_lost": noticed,
                "runs_changed": changed,
            },
        )
    sys.exit(changed)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 13)
