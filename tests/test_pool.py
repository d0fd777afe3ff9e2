"""The pool on real Ray, with three nodes and logical GPUs."""

import os
import signal
import sys
import time
from contextlib import ExitStack, closing

import pytest
import torch

import distcl
from distcl.runtime import capacity, connect, ray_backend
from distcl.runtime.connect import open_pool
from distcl.runtime.local import quiet
from distcl.runtime.pool import gather
from distcl.settings import ClusterConfig
from tests.helpers import wait_for


class Probe:
    def __init__(self, device):
        self.device, self.total = device, 0

    def where(self, _=None):
        import ray

        return (
            ray.get_runtime_context().get_node_id(),
            os.environ.get("CUDA_VISIBLE_DEVICES"),
            self.device.type,
            os.getpid(),
        )

    def add(self, amount):
        self.total += amount

    def read(self, seconds):
        time.sleep(seconds)
        return self.total

    def fail_on(self, _, place):
        if self.where()[:2] == place:
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered\nSearch for it in the docs")
        time.sleep(0.05)
        return self.where()[:2]

    def fail(self, path):
        with path.open("a") as file:
            file.write("x")
        raise KeyError("the method's own")


def pretending_gpus(broken):
    """A hook for each worker: the GPUs pass their check, but for the numbers in the file `broken`."""

    def hook():
        from distcl.runtime import gpus

        def check(device):
            if device.type == "cuda" and os.environ["CUDA_VISIBLE_DEVICES"] in broken.read_text():
                real_check(device)

        real_check, gpus.check = gpus.check, check
        torch.cuda.get_device_name = lambda _: "a logical GPU"

    return hook


@pytest.fixture(scope="module")
def broken_gpus(tmp_path_factory):
    (path := tmp_path_factory.mktemp("gpus") / "broken").write_text("")
    return path


@pytest.fixture(scope="module")
def cluster(broken_gpus):
    with quiet():
        import ray
        from ray.cluster_utils import Cluster

        nodes = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False})
        for _ in range(2):
            nodes.add_node(num_cpus=2, num_gpus=2)
        hook = {"worker_process_setup_hook": pretending_gpus(broken_gpus)}
        ray.init(address=nodes.address, runtime_env=hook)
    yield nodes
    ray.shutdown()
    nodes.shutdown()


@pytest.mark.parametrize(("share", "units", "devices"), [("auto", 100, 4), ("auto", 2, 2), (0.5, 4, None)])
def test_workers_get_their_own_gpu_on_all_nodes(share, units, devices, cluster):
    import ray

    wait_for(lambda: ray.available_resources().get("GPU") == 4)  # an earlier test's workers take a moment to go
    with open_pool(ClusterConfig(gpus_per_worker=share), units) as pool:
        places = pool.host(Probe).map(Probe.where, range(pool.size))
    assert len(places) == min(units, 4) and {place[2] for place in places} == {"cuda"}
    assert len({place[0] for place in places}) == 2
    assert len({place[:2] for place in places}) == (devices or 2)


def test_faults_and_errors(cluster, tmp_path):
    with open_pool(ClusterConfig(workers=2, gpus_per_worker=0, silence_seconds=3), 2) as pool:
        unit, home = pool.host(Probe), pool.host(Probe).placed("expert")
        unit.tell(Probe.add, 5)
        assert unit.map(Probe.read, [5, 5]) == [5, 5] and pool.backend.workers in ([0, 1], [1, 0])  # busy is not frozen
        assert len({home.call(Probe.where).result() for _ in range(5)}) == 1

        os.kill(unit.map(Probe.where, range(2))[0][3], signal.SIGSTOP)
        unit.tell(Probe.add, 2)
        assert unit.map(Probe.read, [0, 0]) == [7, 7]
        while pool.size < 2:  # its replacement is taken up
            unit.map(Probe.read, [0.2])
        assert unit.map(Probe.read, [0, 0]) == [7, 7]

        with pytest.raises(distcl.DistclError, match=r"(?s)in fail.*KeyError"):
            unit.call(Probe.fail, tmp_path / "calls").result()
        assert (tmp_path / "calls").read_text() == "x"


def test_relayed_calls_take_effect_once_whichever_worker_is_lost(cluster, monkeypatch):
    monkeypatch.setattr(ray_backend, "RELAY_FROM", 2)
    with open_pool(ClusterConfig(workers=4, gpus_per_worker=0), 4) as pool:
        unit, relays = pool.host(Probe), []
        for round, position in enumerate([0, 1], 1):  # of two groups of two, the first relays for the second
            while pool.size < 4:
                unit.map(Probe.read, [0.2])
            pids = [place[3] for place in unit.map(Probe.where, range(4))]
            unit.tell(Probe.add, 5)
            futures = [unit.call(Probe.read, 2) for _ in range(4)]
            pool.scheduler.advance()
            relays.append([sorted(pending.group) for pending in pool.backend._pending.values()])
            victim = pool.backend.actors[relays[-1][0][position]]
            sys.modules["ray"].kill(victim)
            assert gather(futures) == [5 * round] * 4 and len(set(pids)) == 4
    assert relays[0] == [[0, 1], [2, 3]]


def test_a_request_that_is_not_met_ends_in_a_message(cluster):
    with pytest.raises(
        distcl.InputError, match=r"5 with 1 CPU and 1 GPU each do not fit; 3 node\(s\) have 4 CPU and 4 GPU"
    ):
        open_pool(ClusterConfig(workers=5), 9).__enter__()


def test_it_starts_with_the_workers_that_came_if_they_are_enough(cluster, monkeypatch):
    monkeypatch.setattr(capacity, "STRAGGLER_SECONDS", 0)
    with ExitStack() as others:
        others.enter_context(open_pool(ClusterConfig(workers=1, cpus_per_worker=2), 1))
        with pytest.raises(distcl.DistclError, match=r"only . of 2 workers.*cluster\.min_workers"):
            open_pool(ClusterConfig(workers=2, min_workers=2, cpus_per_worker=2, start_seconds=2), 2).__enter__()
        with open_pool(ClusterConfig(workers=2, cpus_per_worker=2), 2) as pool:
            assert pool.host(Probe).map(Probe.read, [0, 0]) == [0, 0] and pool.size == 1
            others.close()
            wait_for(lambda: pool.host(Probe).map(Probe.read, [0.1]) and pool.size == 2)


@pytest.mark.skipif(torch.cuda.is_available(), reason="its GPUs must fail the real check")
def test_unusable_gpus_are_named_and_left_out(cluster, broken_gpus):
    broken_gpus.write_text("1")
    try:
        with closing(connect.Cluster()) as sweep:
            assert sweep.hold_faulty_gpus(ClusterConfig(), 4) == 2
            with open_pool(ClusterConfig(), 2) as pool:
                assert {place[1] for place in pool.host(Probe).map(Probe.where, range(8))} == {"0"}
                assert not pool.backend._faults
        with pytest.raises(distcl.DistclError, match=r"(?s)GPU 1 cannot be used: .*Too few GPUs"):
            open_pool(ClusterConfig(min_workers=3), 4).__enter__()
    finally:
        broken_gpus.write_text("")


def test_a_gpu_that_keeps_failing_costs_its_worker_alone(cluster):
    with open_pool(ClusterConfig(), 4) as pool:
        unit = pool.host(Probe)
        faulty, answers = unit.call(Probe.where).result()[:2], []
        wait_for(lambda: answers.extend(unit.map(Probe.fail_on, range(8), faulty)) or pool.backend._retired)
        assert len(set(answers)) == pool.size == 3 and faulty not in answers
