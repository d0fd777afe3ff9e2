import sys

import numpy as np
import pytest
import timm
import torch
from hypothesis import settings
from safetensors.torch import save_file

from distcl.runtime.local import start_local_ray
from distcl.store.writer import CheckpointWriter
from tests import awkward
from tests.helpers import VIT, digits, run, tiny

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_plots(request, monkeypatch):
    """Drawing takes longer than a tiny run, so only the tests marked `plots` draw."""
    if not request.node.get_closest_marker("plots"):
        monkeypatch.setattr("distcl.reporting.results.run_page", lambda *_: "")


@pytest.fixture
def every_checkpoint(monkeypatch):
    """The driver waits for each checkpoint, so that none is passed over for a later one."""
    start = CheckpointWriter.start

    def start_and_wait(self, parts):
        start(self, parts)
        self.wait()

    monkeypatch.setattr(CheckpointWriter, "start", start_and_wait)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "digits.npz"
    images, labels = digits()
    np.savez(path, images=images, labels=labels)
    return path


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    awkward.write_all(root := tmp_path_factory.mktemp("inputs"))
    return root


@pytest.fixture(scope="session")
def trunk(tmp_path_factory):
    """A tiny ViT with random weights, as overrides."""
    path = tmp_path_factory.mktemp("trunk") / "vit.safetensors"
    torch.manual_seed(0)
    save_file(timm.create_model(VIT).state_dict(), path)
    return [f"method.pretrained={VIT}", f"method.pretrained_file={path}", "data.image_size=32", "cluster.workers=0"]


@pytest.fixture(scope="session")
def reference(data, tmp_path_factory):
    """Each method's tiny run, made once, in this process."""
    runs = {}

    def of(method):
        if method not in runs:
            runs[method] = run(tiny(method, data), tmp_path_factory.mktemp(method))
        return runs[method]

    return of


@pytest.fixture(scope="module")
def local_ray():
    """Its spare CPUs hold started processes, which spares each test's workers that wait."""
    start_local_ray(num_cpus=4, num_gpus=0)
    yield sys.modules["ray"]
    sys.modules["ray"].shutdown()
