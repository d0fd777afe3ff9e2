"""What `auto` starts, and that a run keeps to it."""

import sys

import numpy as np
import pytest
import torch
import yaml

import distcl
from distcl.engine.sweep_schedule import _job
from distcl.engine.sweeps import expand
from distcl.methods.baselines.bounds import Finetune
from distcl.runtime import capacity, gpus, slurm
from distcl.runtime.capacity import Capacity, Demand, of_hosts
from distcl.runtime.connect import Cluster
from distcl.settings import ClusterConfig
from distcl.settings.config import load_config
from tests.helpers import digits, log_of, run, tiny, update, weights

SERIAL, PARALLEL, MOSTLY_SERIAL = Demand(1, 1, 8), Demand(4, 4, 8), Demand(5, 1, 8)


@pytest.mark.parametrize(
    ("nodes", "keys", "demand", "expected"),
    [
        ([{"CPU": 2}], {}, SERIAL, (1, 2, 0)),
        ([{"CPU": 64}], {}, SERIAL, (1, 8, 0)),
        ([{"CPU": 2}], {}, PARALLEL, (2, 1, 0)),
        ([{"CPU": 16}], {}, PARALLEL, (4, 4, 0)),
        ([{"CPU": 6}] * 2, {}, PARALLEL, (4, 3, 0)),
        ([{"CPU": 2}], {}, MOSTLY_SERIAL, (1, 2, 0)),
        ([{"CPU": 32}], {}, MOSTLY_SERIAL, (4, 8, 0)),
        ([{"CPU": 4}], {"workers": 2}, SERIAL, (2, 2, 0)),
        ([{"CPU": 4}], {"workers": 0}, PARALLEL, (0, 4, 0)),
        ([{"CPU": 4}], {"cpus_per_worker": 1}, MOSTLY_SERIAL, (4, 1, 0)),
        ([{"CPU": 64}], {"max_cpus": 8}, PARALLEL, (4, 2, 0)),
        ([{"CPU": 9}], {}, MOSTLY_SERIAL, (1, 8, 0)),
        ([{"CPU": 16}] + [{"CPU": 8}] * 10, {}, Demand(500, 1, 16), (12, 8, 0)),
        ([{"CPU": 64, "GPU": 2}], {}, MOSTLY_SERIAL, (2, 1, 1)),
    ],
)
def test_auto_fills_the_cores_that_pay(nodes, keys, demand, expected):
    assert Capacity(nodes).allot(ClusterConfig(**keys), demand)[:3] == expected


def test_only_a_resumed_run_has_more_threads_than_cores():
    machine, config = Capacity([{"CPU": 4}]), ClusterConfig(workers=2, cpus_per_worker=4)
    assert machine.allot(config, SERIAL, may_crowd=True) == (2, 2, 0, config.threads)
    with pytest.raises(distcl.InputError, match="do not fit"):
        machine.allot(config, SERIAL)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_caller_s_modes_change_no_run(mode, data, reference, tmp_path):
    expected = weights(reference("finetune"))
    with mode():
        assert weights(run(tiny("finetune", data), tmp_path)) == expected


def test_a_lone_head_is_used_only_if_it_is_all_there_is():
    assert Capacity([{"CPU": 64, "GPU": 8}], known=False).allot(ClusterConfig(), Demand(99)) == (8, 1, 1, 1)
    growing = Capacity([{"CPU": 8}], known=False, may_grow=True)
    for cluster in (growing, Capacity([{"CPU": 0}], known=False)):
        with pytest.raises(distcl.InputError, match=r"set cluster\.workers"):
            cluster.allot(ClusterConfig(), PARALLEL)
    with pytest.raises(distcl.InputError, match=r"set cluster\.gpus_per_worker"):
        growing.allot(ClusterConfig(workers=4), PARALLEL)
    assert growing.allot(ClusterConfig(workers=4, gpus_per_worker=1), PARALLEL) == (4, 1, 1, 1)
    with pytest.raises(distcl.InputError, match="do not fit"):
        Capacity([{"CPU": 8}]).allot(ClusterConfig(gpus_per_worker=1), PARALLEL)


def test_seven_of_eight_nodes_are_enough_unless_the_minimum_says_otherwise(monkeypatch):
    monkeypatch.setattr(capacity, "STRAGGLER_SECONDS", 0)
    nodes = [{"CPU": 0}] + [{"CPU": 4, "GPU": 1}] * 7
    assert (
        of_hosts(lambda: nodes, 8, ClusterConfig()).allot(ClusterConfig(), Demand(99)).workers == 8
    )  # the last may yet come
    assert len(of_hosts(lambda: nodes[1:2], 1, ClusterConfig()).nodes) == 2  # a head that is half of a Slurm job
    with pytest.raises(distcl.DistclError, match="only 7 of 8"):
        of_hosts(lambda: nodes, 8, ClusterConfig(min_workers=8, start_seconds=0.01))
    with pytest.raises(distcl.DistclError, match="only 3 of 8"):
        of_hosts(lambda: nodes[:4], 8, ClusterConfig(start_seconds=0.01))


def test_a_sweep_s_share_does_not_take_workers_for_classes():
    (member,) = expand(["esgr-mnist"], ["method.generator.group=4"])
    assert _job(member, Capacity([{"CPU": 8, "GPU": 8}]), 4, True, {}).changes["cluster.max_cpus"] == 4


def test_slurm_s_allocation_is_taken_as_it_is(monkeypatch):
    with pytest.raises(distcl.InputError, match="inside a batch job"):
        Cluster("slurm").capacity(ClusterConfig())
    for name, value in {"SLURM_CPUS_ON_NODE": "8", "SLURM_GPUS_ON_NODE": "2", "SLURM_MEM_PER_CPU": "1280"}.items():
        monkeypatch.setenv(name, value)
    assert slurm.resources_here() == {"num_cpus": 8, "num_gpus": 2, "object_store_memory": 3 * 2**30}


def test_a_baseline_starts_no_ray_and_resumes_with_the_threads_that_it_had(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "a.npz", x=rng.integers(256, size=(1100, 32, 32), dtype=np.uint8), y=np.arange(1100) % 6)
    config = tiny("finetune", tmp_path / "a.npz", widths=[256], train={"epochs": 1}) | {
        "cluster": {"gpus_per_worker": 0}
    }
    monkeypatch.setitem(sys.modules, "ray", None)  # so that importing it fails
    monkeypatch.setattr("distcl.runtime.connect._is_connected", lambda: False)
    monkeypatch.setattr(capacity, "usable_cores", lambda: 2)
    whole, learn = run(config, tmp_path / "whole"), Finetune.learn
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Finetune, "learn", lambda self, task, work: 1 / 0 if task.index else learn(self, task, work))
        run(config, tmp_path / "stopped")
    assert yaml.safe_load((tmp_path / "stopped/config.yaml").read_text())["cluster"]["cpus_per_worker"] == 2

    monkeypatch.setattr(capacity, "usable_cores", lambda: 1)
    assert weights(distcl.resume(tmp_path / "stopped", progress=False)) == weights(whole)
    assert log_of(tmp_path / "stopped").count(", 2 threads") == 2
    monkeypatch.setattr(capacity, "usable_cores", lambda: 3)
    update(whole, tmp_path / "a.npz", tmp_path / "updated")
    assert "3 threads" in log_of(tmp_path / "updated")


@pytest.mark.parametrize(
    ("preset", "key", "on_cpu", "on_gpu"),
    [
        ("evocl-mnist", "chunk", 32, 256),
        ("evocl-cifar100-truncation", "chunk", 24, 24),
        ("cleas-permuted-mnist", "group", 4, 16),
        ("esgr-mnist", "generator.group", 1, 10),
        ("paper/esgr-cifar100", "generator.group", 1, 1),
    ],
)
def test_sizes_go_by_the_device_once(preset, key, on_cpu, on_gpu):
    for gpu, expected in ((False, on_cpu), (True, on_gpu)):
        settled = load_config(preset).for_device(gpu)
        assert settled == settled.for_device(not gpu) == load_config(preset, {f"method.{key}": expected})


@pytest.mark.skipif(torch.cuda.is_available(), reason="its GPU must fail the real check")
def test_an_unusable_gpu_stops_a_run_before_training_and_a_stored_model_takes_the_cpu(
    data, reference, tmp_path, monkeypatch
):
    stored = reference("finetune")
    expected = distcl.predict(stored, digits()[0])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(distcl.DistclError, match=r"(?s)GPU 0 cannot be used: .*gpus_per_worker=0"):
        run(tiny("finetune", data), tmp_path, "cluster.gpus_per_worker=auto")
    assert "task 0" not in log_of(tmp_path) and distcl.predict(stored, digits()[0]) == expected
    monkeypatch.setattr(gpus, "check", lambda device: None)
    assert distcl.load(stored, ["cluster.gpus_per_worker=0"]).predict(digits()[0]) == expected


@pytest.mark.parametrize("message", ["an illegal memory access was encountered", "device-side assert triggered"])
def test_a_kernel_s_own_error_is_no_fault_of_the_gpu(message):
    with pytest.raises(gpus.GpuFault):
        gpus.raise_if_faulty(RuntimeError("CUDA error: unspecified launch failure"))
    assert gpus.raise_if_faulty(RuntimeError(f"CUDA error: {message}")) is None
