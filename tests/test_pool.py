"""The pool on real Ray, with three nodes and logical GPUs."""

import os
import signal
import sys
import time

import pytest
import yaml

import distcl
from distcl.runtime import ray_backend
from distcl.runtime.capacity import Capacity, promised
from distcl.runtime.connect import open_pool
from distcl.runtime.local import quiet
from distcl.runtime.pool import gather
from distcl.settings import ClusterConfig
from tests.helpers import ROOT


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

    def fail(self, path):
        with path.open("a") as file:
            file.write("x")
        raise KeyError("the method's own")


@pytest.fixture(scope="module")
def cluster():
    with quiet():
        import ray
        from ray.cluster_utils import Cluster

        nodes = Cluster(True, head_node_args={"num_cpus": 0, "include_dashboard": False})
        for _ in range(2):
            nodes.add_node(num_cpus=2, num_gpus=2)
        ray.init(address=nodes.address)
    yield nodes
    ray.shutdown()
    nodes.shutdown()


@pytest.mark.parametrize(("share", "units", "devices"), [("auto", 100, 4), ("auto", 2, 2), (0.5, 4, None)])
def test_workers_get_their_own_gpu_on_all_nodes(share, units, devices, cluster):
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
    with (
        open_pool(ClusterConfig(workers=2, cpus_per_worker=2), 2),
        pytest.raises(distcl.DistclError, match="only 0 of 1"),
    ):
        open_pool(ClusterConfig(workers=1, start_seconds=1), 1).__enter__()


def test_a_head_alone_is_never_used_in_silence():
    head = [{"CPU": 8}]
    with pytest.raises(distcl.InputError, match=r"set cluster\.workers"):
        Capacity(head, known=False).workers(ClusterConfig(), 9)
    with pytest.raises(distcl.InputError, match=r"set cluster\.gpus_per_worker"):
        Capacity(head, known=False, may_grow=True).workers(ClusterConfig(workers=4), 9)
    with pytest.raises(distcl.InputError, match="do not fit"):
        Capacity(head).workers(ClusterConfig(gpus_per_worker=1), 9)
    assert Capacity(head, known=False, may_grow=True).workers(ClusterConfig(workers=4, gpus_per_worker=1), 9) == 4


@pytest.mark.parametrize("name", ["onprem", "aws", "gcp"])
def test_the_cluster_files_are_valid(name, cluster):
    from ray.autoscaler._private.util import prepare_config, validate_config

    file = prepare_config(yaml.safe_load((ROOT / f"cluster/{name}.yaml").read_text()))
    validate_config(file)
    assert "nightly" not in str(file) and "latest" not in str(file["worker_setup_commands"])
    if name != "onprem":
        assert sys.modules["ray"].__version__ in file["docker"]["image"]
        assert (promised(file).workers(ClusterConfig(), 100), promised(file).gpu_share(ClusterConfig())) == (8, 1)


def test_the_kuberay_job_asks_for_what_its_cluster_can_give():
    spec = yaml.safe_load((ROOT / "cluster/kuberay.yaml").read_text())["spec"]
    _, _, preset, *changes = spec["entrypoint"].split(" --")[0].split()
    most = spec["rayClusterSpec"]["workerGroupSpecs"][0]["maxReplicas"]
    assert distcl.settings.config.load_config(preset, changes).cluster.workers == most
