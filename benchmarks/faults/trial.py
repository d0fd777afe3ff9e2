"""One run, and the faults that it can suffer."""

import os
import re
import signal
import subprocess
import sys
import time

from benchmarks.faults import lab
from benchmarks.faults.lab import DISK, shell, ssh, start_node
from distcl.store.folder import Folder


class Trial:
    def __init__(self, arguments, path, rng, outage_seconds):
        self.path, self.folder, self.rng, self.outage_seconds = path, Folder(path), rng, outage_seconds
        self.ended = set()
        cluster = ["cluster.workers=2", "cluster.checkpoint_seconds=0.2", "cluster.silence_seconds=5"]
        self.launch("run", *arguments, *cluster, "--out", path)

    def launch(self, *arguments):
        command = [sys.executable, "-m", "benchmarks.faults.driver", *arguments, "--address", f"{lab.HEAD}:6379"]
        environment = os.environ | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{lab.DRIVERS_PORT}"}
        self.driver = subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=environment
        )

    def log(self):
        return self.folder.read("log.txt").decode()

    def until(self, condition):
        """False if the run ends first."""
        deadline = time.monotonic() + 180
        while not condition():
            if self.driver.poll() is not None:
                return False
            if time.monotonic() > deadline:
                raise TimeoutError(self.log())
            time.sleep(0.1 if self.folder.remote else 0.001)
        return True

    def progresses(self):
        """It waits for a checkpoint that is not the last."""

        def manifests():
            return {name for name in self.folder.list("checkpoints") if name.endswith(".json")}

        before = manifests()
        return self.until(lambda: manifests() - before) and not self.folder.has("summary.json")

    def victim(self):
        found = re.findall(r"worker \d+: node ([\d.]+), CPU, pid (\d+)", self.log().split("reading digits")[-1])
        alive = [worker for worker in found if worker not in self.ended]
        return self.rng.choice(alive or found), found

    def kill_worker(self, name="KILL"):
        (host, pid), _ = self.victim()
        self.ended.add((host, pid))
        ssh(host, f"kill -{name} {pid}")

    def freeze_worker(self):
        self.kill_worker("STOP")

    def fail_gpu(self):
        before = self.log().count("is faulty")
        self.driver.send_signal(signal.SIGUSR2)
        self.until(lambda: self.log().count("is faulty") > before)

    def kill_node(self):
        (host, _), found = self.victim()
        self.ended |= {worker for worker in found if worker[0] == host}
        start_node(host)  # it begins by killing all of Ray there

    def cut_off_node(self):
        (host, _), found = self.victim()
        self.ended |= {worker for worker in found if worker[0] == host}
        link = f"host{lab.HOSTS.index(host) + 1}"
        shell(f"ip link set {link} down")
        time.sleep(8)
        shell(f"ip link set {link} up")
        start_node(host)

    def kill_driver(self):
        """In the middle of a checkpoint, when a file is half written."""
        if self.until(lambda: any(name.endswith(".partial") for name in self.folder.list("checkpoints"))):
            self.driver.kill()
            self.driver.wait()
            self.launch("resume", self.path)

    def terminate_driver(self, before_resuming=lambda: None, changes=()):
        self.driver.terminate()
        complaint = self.driver.communicate()[1]
        assert self.driver.returncode in (0, 130) and "Traceback" not in complaint, complaint
        before_resuming()
        self.launch("resume", self.path, *changes)

    def start_without_a_node(self):
        host, before = self.rng.choice(lab.HOSTS), self.log().count("starting with 1 of 2")

        def lose_it():
            ssh(host, "ray stop --force")
            time.sleep(8)  # for Ray to notice

        self.terminate_driver(lose_it, ["cluster.start_seconds=20"])
        self.until(lambda: self.log().count("starting with 1 of 2") > before)
        start_node(host)

    def fill_disk(self):
        shell(f"cat /dev/zero > {DISK}/ballast", check=False)
        while self.driver.poll() is None:  # a checkpoint frees the one before the last
            shell(f"cat /dev/zero >> {DISK}/ballast", check=False)
        (DISK / "ballast").unlink()
        if self.driver.returncode:
            complaint = self.driver.stderr.read()
            assert "No space left" in complaint and "Traceback" not in complaint, complaint
            self.launch("resume", self.path)

    def store_outage(self):
        lab.doors[lab.DRIVERS_PORT].stop()
        time.sleep(self.outage_seconds)
        lab.open_door(lab.DRIVERS_PORT)
