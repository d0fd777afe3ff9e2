"""No worker code may assume the CPU."""

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import distcl
from distcl.common.randomness import reseed
from distcl.common.torch_settings import bfloat16_if, keep_narrow_convolutions_in_float32
from distcl.settings import registered_methods
from distcl.settings.config import load_config
from distcl.training.loop import Loop
from distcl.training.updates import SWITCH
from tests.helpers import digits, run, tiny, weights

VARIANTS = [
    *((method, {}) for method in registered_methods()),
    ("evocl", {"backbone": "convnet", "widths": [4]}),
    ("evocl", {"optimizer": "sgd"}),
    ("evocl", {"selection": "truncation"}),
    ("evocl", {"selection": "truncation", "mutation": {"steer": False}}),
    (
        "seed",
        {"train": {"epochs": 1, "batch_size": 16, "augment": ["crop", "resized_crop", "flip", "policy", "cutout"]}},
    ),
    ("esgr", {"balance": "v2", "generator": {"kind": "conv", "width": 4, "iterations": 3, "group": 2}}),
    ("esgr", {"generator": {"kind": "conditional", "width": 4, "iterations": 3}}),
    ("cleas", {"widths": [4, 4], "kernels": [3, 3], "grow_kernels": True, "head": [5]}),
]
CUDA = pytest.param(
    "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")]
)

# First weights and the order of batches are the same on every device. A step's draws, such as dropout, are not.
NEVER_DRAW = {"finetune", "joint", "lwf", "icarl", "fetril", "fecam", "dsal", "ranpac", "lda"}
"""These agree between devices in every task. The others' later tasks draw, or make choices that rounding can turn."""
DRAW_FROM_THE_START = {"esgr", "dgr", "il2a"}
COMPARABLE = [
    (method, keys)
    for method, keys in VARIANTS
    if method not in DRAW_FROM_THE_START and not keys.get("train", {}).get("augment")
]


@pytest.fixture
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def run_on(device, config, out, *overrides):
    return run(config, out, f"cluster.gpus_per_worker={1 if device == 'cuda' else 0}", *overrides)


def labels_of(result):
    task = 0 if result.summary["task_ids"] else None
    return np.array([each.label for each in distcl.load(result).predict(digits()[0], task)])


def loss_curves(result):
    curves = {}
    for row in pq.read_table(f"{result.path}/metrics.parquet").to_pylist():
        if row["name"] == "loss":
            curves.setdefault((row["task"], row["unit"]), []).append(row["value"])
    return curves


def assert_trained_alike(actual, expected):
    """Every loss is within 5% of its curve's peak, and nine labels in ten are the same."""
    actual_curves, expected_curves = loss_curves(actual), loss_curves(expected)
    assert expected_curves and actual_curves.keys() == expected_curves.keys()
    for job, curve in expected_curves.items():
        np.testing.assert_allclose(actual_curves[job], curve, atol=0.05 * np.abs(curve).max(), err_msg=str(job))
    assert np.mean(labels_of(actual) == labels_of(expected)) > 0.9


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize(("method", "keys"), VARIANTS)
def test_training_resumed_in_slices_equals_uninterrupted_training(method, keys, device, data, tmp_path, monkeypatch):
    advance, resumed_at = Loop.advance, []

    def forget_and_advance(self, seconds):
        """Takes the shortest slice, and can only get it right by restoring the saved progress."""
        if self.done:
            progress = self._progress()
            resumed_at.append(self.done)
            self.done = 0
            for tensor in self.model.state_dict().values():
                tensor.zero_()
            for optimizer in self.optimizers:
                optimizer.moments.clear()
            self.restore(progress)
        return advance(self, 0)

    forget_and_advance.__name__ = "advance"
    config = tiny(method, data, **keys)
    uninterrupted = run_on(device, config, tmp_path / "uninterrupted")
    monkeypatch.setattr("distcl.training.loop.SYNC_STEPS", 2)
    monkeypatch.setattr(Loop, "advance", forget_and_advance)
    resumed = run_on(device, config, tmp_path / "resumed")

    assert resumed_at
    assert_trained_alike(resumed, uninterrupted)
    assert weights(resumed) == weights(uninterrupted)
    if device == "cuda":
        labels_on_cuda = labels_of(resumed)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        assert np.mean(labels_of(resumed) == labels_on_cuda) > 0.97


@pytest.mark.usefixtures("exact_convolutions")
@pytest.mark.parametrize("device", ["cpu with other draws", CUDA])
@pytest.mark.parametrize(("method", "keys"), COMPARABLE)
def test_training_on_another_device_agrees_with_the_cpu(method, keys, device, data, tmp_path, monkeypatch):
    """Without a GPU, this checks that what is compared does not depend on a device's random stream."""

    def reseed_steps_differently(device, seed, task, unit, *step):
        reseed(device, seed, task, unit, *(-1 - index for index in step))

    config = tiny(method, data, **keys)
    overrides = [] if method in NEVER_DRAW else ["scenario.tasks=1"]
    for name, section in load_config(config).method:
        if hasattr(section, "mixed_precision"):
            overrides.append(f"method.{name}.mixed_precision=false")

    on_cpu = run_on("cpu", config, tmp_path / "cpu", *overrides)
    if device != "cuda":
        monkeypatch.setattr("distcl.training.loop.reseed", reseed_steps_differently)
    on_device = run_on(device, config, tmp_path / "other", *overrides)
    assert_trained_alike(on_device, on_cpu)


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize(("method", "keys"), VARIANTS)
def test_graphs_give_the_weights_that_plain_launches_give(method, keys, device, data, tmp_path, monkeypatch):
    replay, replays = torch.cuda.CUDAGraph.replay, []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: replays.append(1) or replay(self))
    config = tiny(method, data, **keys)
    graphed = run_on(device, config, tmp_path / "graphed")
    assert replays
    replays.clear()
    monkeypatch.setenv(SWITCH, "0")
    assert weights(run_on(device, config, tmp_path / "plain")) == weights(graphed)
    assert not replays


class Counting(torch.nn.Linear):
    calls = 0

    def forward(self, values):
        Counting.calls += torch.is_grad_enabled()
        return super().forward(values)


def counting(architecture):
    return [torch.nn.Flatten(), Counting(64, architecture.latent)]


@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_a_user_s_python_runs_in_every_step(device, data, tmp_path, monkeypatch):
    monkeypatch.setattr(Counting, "calls", 0)
    config = tiny("finetune", data, backbone="tests.test_devices:counting")
    steps = sum(map(len, loss_curves(run_on(device, config, tmp_path)).values()))
    assert Counting.calls >= steps > 20


@pytest.mark.parametrize("device", [CUDA])
def test_compiled_training_agrees_with_plain_training(device, data, tmp_path):
    config = tiny("lwf", data)
    compiled = run_on(device, config, tmp_path / "compiled", "method.train.compile=true")
    assert_trained_alike(compiled, run_on(device, config, tmp_path / "plain"))


@pytest.mark.parametrize("device", [CUDA])
def test_a_pretrained_trunk_agrees_with_the_cpu(device, data, trunk, tmp_path):
    on_cpu, on_device = (run_on(each, tiny("fecam", data), tmp_path / each, *trunk) for each in ("cpu", device))
    assert np.mean(labels_of(on_device) == labels_of(on_cpu)) > 0.97


@pytest.mark.parametrize("device", [CUDA])
def test_a_run_leaves_the_caller_s_torch_as_it_was(device, data, tmp_path):
    def settings():
        cudnn = torch.backends.cudnn
        return cudnn.deterministic, cudnn.allow_tf32, torch.cuda.get_rng_state().tolist()

    before = settings()
    run_on(device, tiny("evocl", data), tmp_path)
    assert settings() == before


@pytest.mark.parametrize(("width", "stride"), [(1, 2), (3, 4), (4, 2)])
def test_a_convolution_s_gradient_in_bfloat16_is_close_to_that_in_float32(width, stride):
    torch.manual_seed(0)
    layer, images = torch.nn.Conv2d(32, 32, 3, stride, padding=1), torch.randn(8, 32, width, width)
    (exact,) = torch.autograd.grad(layer(images).square().sum(), layer.weight)
    keep_narrow_convolutions_in_float32(layer)
    with bfloat16_if(True, images.device):
        outputs = layer(images)
    (gradient,) = torch.autograd.grad(outputs.float().square().sum(), layer.weight)
    assert outputs.dtype == (torch.float32 if width < stride else torch.bfloat16)
    assert (gradient - exact).norm() < 0.02 * exact.norm()
