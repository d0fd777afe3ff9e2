"""What a step would ask of a GPU, counted on the `meta` device. So no worker code may assume the CPU, either."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from distcl.data.inputs import Inputs
from distcl.data.split import Split
from distcl.methods.seed.expert import ExpertTraining
from distcl.models.backbones import Architecture
from distcl.runtime.worker import Worker
from distcl.settings.config import load_config
from distcl.training.loop import Loop
from tests.helpers import CPU, run, tiny
from tests.test_devices import VARIANTS

pytestmark = pytest.mark.filterwarnings("ignore:for .* copying from a non-meta")

META, aten = torch.device("meta"), torch.ops.aten
REPEATED = {"restore", "select", "score", "sample", "use_readout", "with_readout", "without_readout"}
"""The calls that repeat. The rest, once a task, read values, which `meta` tensors do not have."""
MOST_OPERATIONS = {"evocl": 200, "truncation": 500, "seed": 220, "esgr": 500, "dgr": 270}
"""In a step of the tiny configs. Every other method has the `USUAL_OPERATIONS`."""
USUAL_OPERATIONS = 120


class Launches(TorchDispatchMode):
    """Counts `operations`, `uploads` and `syncs`. What comes back from the device is zeros."""

    def __init__(self, device):
        super().__init__()
        self.device, self.counts = device, Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        from_device = any(each.device == self.device for each in given)
        if from_device and function is aten._local_scalar_dense.default:
            self.counts["syncs"] += 1
            return 0
        if from_device and self.device != CPU == kwargs.get("device"):
            self.counts["syncs"] += 1
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if function.name().startswith("aten::_fused"):  # the optimisers know no meta device
            self.counts["operations"] += 1
            return None
        result = function(*args, **kwargs)
        if from_device or any(getattr(each, "device", None) == self.device for each in tree_leaves(result)):
            is_free = function.is_view or "empty" in function.name() or function is aten._unsafe_view.default
            is_upload = "empty" not in function.name() and any(
                each.device != self.device and each.ndim for each in given
            )
            self.counts.update(["uploads"] if is_upload else [] if is_free else ["operations"])
        return result


@pytest.fixture
def launches(monkeypatch):
    """`launches(work, *arguments)` counts. `torch.tensor` copies without a dispatch, so it goes through `to`."""
    tensor = torch.tensor

    def count(work, *arguments, device=META):
        with monkeypatch.context() as patch, Launches(device) as mode:
            patch.setattr(torch, "tensor", lambda data, device=None, **keys: tensor(data, **keys).to(device))
            work(*arguments)
        return mode.counts

    return count


def test_the_counting_sees_each_kind(launches):
    def work():
        values = torch.tensor([1.0, 2.0], device=META) + torch.from_numpy(np.ones(2)).to(META)
        return values.view(2, 1).sum().item(), values.cpu()

    assert launches(work) == {"uploads": 2, "operations": 2, "syncs": 2}


@pytest.mark.parametrize(("method", "keys"), VARIANTS)
def test_a_step_keeps_to_its_budget(method, keys, data, tmp_path, monkeypatch, launches):
    requests, answer = [], Worker.run
    monkeypatch.setattr(Worker, "run", lambda self, request: requests.append(request) or answer(self, request))
    run(tiny(method, data, **keys), tmp_path, *["method.batch_size=8"] * (method == "cleas"))

    units, steps, generations = {}, [], []

    def replay(request):
        if request.recipe:
            units[request.unit] = request.recipe.build(META)
        for call in request.invocations:
            if call.method in REPEATED:
                getattr(units[request.unit], call.method)(*call.arguments)

    for request in requests:
        counts = launches(replay, request)
        if [call.method for call in request.invocations] == ["select", "score"]:
            generations.append(counts)
        elif isinstance(loop := units[request.unit], Loop):
            launches(loop.step, 0)  # an epoch's order, and the draws of many steps, go up here
            steps.append(launches(loop.step, 1))

    assert steps and bool(generations) == (method == "evocl" and "optimizer" not in keys)
    assert {(counts["uploads"], counts["syncs"]) for counts in steps} == {(0, 0)}
    uploads = 2 if keys.get("selection") == "truncation" else 1  # the survivors, and then the children's parents
    assert {(counts["uploads"], counts["syncs"]) for counts in generations} <= {(uploads, 1)}
    most = max(counts["operations"] for counts in steps + generations)
    assert most <= MOST_OPERATIONS.get(keys.get("selection", method), USUAL_OPERATIONS)


@pytest.mark.parametrize("finetune", [False, True])
def test_a_step_of_the_published_seed_launches_under_450_operations(finetune, launches, monkeypatch):
    """The update is counted on the CPU, since `meta` has neither autocast nor kernels for many tensors at once."""
    monkeypatch.setattr("distcl.training.supervised.has_bfloat16", lambda device: device == CPU)
    config, shape = load_config("paper/seed-cifar100").method, (3, 32, 32)

    def training(device, images):
        data = Split(np.zeros((images, *shape), np.uint8), np.arange(images) % 10)
        architecture = Architecture.of(config, Inputs.neutral(shape))
        return ExpertTraining(device, (0, 0, "expert"), config, architecture, data, {}, finetune)

    whole_task, one_batch = training(META, 4500), training(CPU, 2)
    epoch = range(len(whole_task._batches))
    augmenting = launches(lambda: [whole_task._augmented_in_groups(position) for position in epoch])
    images = one_batch._augmented(one_batch._batches[0])
    monkeypatch.setattr(one_batch, "_augmented", lambda rows: images)
    one_batch.step(0)
    updating = launches(one_batch.step, 0, device=CPU)
    assert 300 < updating.total() + augmenting.total() / len(epoch) < 450
