"""The command, on its own private Ray."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
import yaml

import distcl
from tests.helpers import ROOT, cli, log_of, needs_namespaces, run, tiny, wait_for, weights


def written(config, path):
    path.write_text(yaml.safe_dump(config))
    return path


def running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@needs_namespaces
@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_it_listens_on_loopback_and_contacts_nothing_else(data, tmp_path):
    """In a namespace with an interface and a route that lead nowhere, so that Ray could choose them."""
    network = "ip link add out type bridge; ip addr add 10.9.9.9/24 dev out; ip link set out up"
    network += "; ip route add default via 10.9.9.1"
    trace = f"strace -f --seccomp-bpf -qq -e trace=connect,bind,sendto,sendmsg -o {tmp_path}/trace"
    config = written(tiny("evocl", data), tmp_path / "c.yaml")
    command = f"{network}; {trace} {sys.executable} -m distcl sweep {config} cluster.workers=2 --out {tmp_path}/sweep"
    done = subprocess.run([ROOT / "tests/bin/sealed", "sh", "-c", command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    calls = re.findall(r'(\w+)\(.*?port=htons\((\d+)\).*?"([\da-f.:]+)"', (tmp_path / "trace").read_text())
    assert len(calls) > 10
    assert {call for call in calls if call[2] not in ("127.0.0.1", "::1", "::ffff:127.0.0.1")} == set()


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_inside_a_task_leaves_no_process_and_the_run_resumes(sent, data, tmp_path):
    config, out = tiny("evocl", data, generations=300, round=100), tmp_path / "run"
    arguments = [
        written(config, tmp_path / "c.yaml"),
        "cluster.workers=2",
        "cluster.checkpoint_seconds=0.05",
        "--out",
        out,
    ]
    driver = psutil.Popen(
        [sys.executable, "-m", "distcl", "run", *arguments], stderr=subprocess.PIPE, start_new_session=True
    )
    wait_for(lambda: "task 1:" in log_of(out))
    seen = set(out.glob("checkpoints/*.json"))
    wait_for(lambda: len(seen.__ior__(set(out.glob("checkpoints/*.json")))) > 5)
    family = driver.children(recursive=True)
    if sent == signal.SIGKILL:  # Ray's two agents then take about a minute to notice
        family = [each for each in family if "Agent" not in str(each.cmdline())]
    if sent == signal.SIGTERM:  # Slurm signals Ray's processes too, and they may get it first
        raylet = next(each for each in family if each.name() == "raylet")
        raylet.terminate()
        time.sleep(0.5)
        assert running(raylet)
    driver.kill() if sent == signal.SIGKILL else os.killpg(driver.pid, sent)
    errors = driver.communicate()[1].decode()
    assert "Traceback" not in errors
    assert driver.returncode == (-9 if sent == signal.SIGKILL else 130), errors
    assert ("saved a checkpoint" in log_of(out)) == (sent != signal.SIGKILL)

    with suppress(AssertionError):
        wait_for(lambda: not any(map(running, family)), 30)
    assert [each.cmdline() for each in family if running(each)] == []
    assert weights(distcl.resume(out, ["cluster.workers=0"], progress=False)) == weights(
        run(config, tmp_path / "whole")
    )


def test_a_sweep_with_more_runs_than_workers_outlives_a_failure_and_resumes(data, reference, tmp_path):
    config = written(tiny("finetune", data) | {"cluster": {"gpus_per_worker": 0}}, tmp_path / "c.yaml")
    done = cli("sweep", config, "seed=0,1", "method.train.lr=0.01,1e30", "--out", tmp_path / "sweep")
    assert done.returncode == 1 and done.stderr.count("failed: the loss became") == 2, done.stderr
    assert re.search(r"c method.train.lr=0.01 +2 +[\d.]+ ± [\d.]+", done.stdout)
    first = tmp_path / "sweep/c_seed=0_method.train.lr=0.01"
    assert weights(first) == weights(reference("finetune"))
    (first / "summary.json").unlink()
    resumed = distcl.resume(tmp_path / "sweep", ["cluster.workers=0"], progress=False)
    assert len(resumed.failures) == 2 and resumed.comparison.records()[0]["seeds"] == 2
    assert (tmp_path / "sweep/results.parquet").exists()
    assert "unfinished: c_seed=0_method.train.lr=1e30, c_seed=1" in cli("report", tmp_path / "sweep").stderr


def test_a_sweep_s_runs_share_their_processes_and_nothing_else(data, reference, tmp_path):
    for method in ("evocl", "finetune"):
        written(tiny(method, data) | {"cluster": {"gpus_per_worker": 0, "max_cpus": 1}}, tmp_path / f"{method}.yaml")
    assert not distcl.sweep(sorted(tmp_path.glob("*.yaml")), ["seed=1,0"], out=tmp_path / "s", progress=False).failures
    for method, where in (("evocl", "worker 0: node"), ("finetune", "working in this process")):
        first, second = (re.search(f"{where}.*", log_of(tmp_path / f"s/{method}_seed={seed}"))[0] for seed in (1, 0))
        assert first == second and weights(tmp_path / f"s/{method}_seed=0") == weights(reference(method))
