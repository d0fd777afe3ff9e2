"""Settings that cannot fit in memory are refused, and costs grow no faster than the model."""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.nn import functional as F

import distcl
from distcl.data.inputs import Inputs
from distcl.errors import DistclError, InputError
from distcl.methods.base import create_method
from distcl.methods.baselines import fecam
from distcl.methods.shared.footprint import Footprint, Scale
from distcl.models import linear
from distcl.models.backbones import Architecture
from distcl.models.classifier import Classifier
from distcl.runtime.inline import InlineBackend
from distcl.runtime.pool import Pool
from distcl.settings import registered_methods
from distcl.settings.config import load_config, presets
from tests.helpers import CPU, ROOT, digits, run, tiny

GIB = 2**30
DIGITS = Inputs((1, 8, 8), (0.0,), (1.0,))


@pytest.fixture(autouse=True)
def _eight_gib(monkeypatch):
    monkeypatch.setattr("distcl.common.memory.available", lambda: 8 * GIB)


def method_of(preset, *keys, shape=DIGITS.shape):
    config = load_config(preset, [f"method.{key}" for key in keys]).method
    return create_method(config, Inputs(shape, (0.0,), (1.0,)), Pool(InlineBackend(CPU)), {}, [])


def check(name, *keys, shape=DIGITS.shape, classes=10, images=300, here=True, new_classes=2):
    method_of(f"{name}-digits", *keys, shape=shape).check(
        Scale(classes, images, new_classes, images // new_classes), here
    )


@pytest.mark.parametrize("here", [True, False])
@pytest.mark.parametrize("latent", [10**7, 10**18, 10**30, 10**400], ids=["1e7", "1e18", "1e30", "1e400"])
@pytest.mark.parametrize(
    "name", [name for name, config in registered_methods().items() if "latent" in config.model_fields]
)
def test_a_huge_latent_is_refused(name, latent, here):
    with pytest.raises(InputError, match=r"method\.latent"):
        check(name, f"latent={latent}", here=here)


HUGE = [
    ("finetune", "widths=[{0},{0}]", 10**5),
    ("fecam", "latent={}", 20_000),
    ("seed", "latent={}", 20_000),
    ("il2a", "latent={}", 20_000),
    ("fetril", "latent={}", 50_000),
    ("dsal", "expansion={}", 50_000),
    ("esgr", "generator.width={}", 50_000),
    ("dgr", "generator.batch_size={}", 10**8),
    ("kcema", "finetune.epochs={}", 10**10),
    ("cleas", "widths=[{0},{0}]", 10**5),
    ("cleas", "head=[{}]", 10**8),
    ("cleas", "new={}", 10**5),
    ("cleas", "rollouts={}", 10**9),
    ("cleas", "controller.hidden={}", 10**5),
    ("evocl", "batch_size={}", 10**7),
    ("evocl", "probes.draws={}", 10**9),
    ("evocl", "adapter_width={}", 10**7),
]


@pytest.mark.parametrize("absurd", [False, True])
@pytest.mark.parametrize(("name", "setting", "value"), HUGE)
def test_a_huge_setting_is_refused_by_its_key(name, setting, value, absurd):
    with pytest.raises(InputError, match=rf"method\.{setting.split('=')[0]}\b"):
        check(name, setting.format(10**30 if absurd else value))


@pytest.mark.parametrize(
    ("name", "keys", "scale", "named"),
    [
        ("finetune", ["backbone=resnet20"], {"shape": (1, 960, 960)}, "data.image_size"),
        ("pass", ["backbone=resnet20", "train.batch_size=2"], {"shape": (1, 256, 256)}, "finetune.batch_size"),
        ("il2a", [], {"classes": 10_000, "images": 50_000, "new_classes": 10}, "pairs of classes"),
        ("fetril", ["per_class=100000"], {"classes": 1000, "images": 200_000}, "per_class"),
        ("cleas", ["kernels=[3,3]", "batch_size=300"], {"shape": (3, 512, 512)}, "batch_size"),
        ("cleas", ["widths=[2000,2000]", "group=1000", "rollouts=1000", "candidates=1000"], {}, "group"),
        ("evocl", ["selection=truncation", "chunk=100000", "offspring=100000"], {}, "chunk"),
        (
            "evocl",
            ["selection=truncation", "parents=1024", "widths=[8000]", "mutation.steer=false"],
            {"shape": (1, 16, 16)},
            "parents",
        ),
    ],
)
def test_what_workers_hold_counts_only_on_this_machine(name, keys, scale, named):
    check(name, *keys, **scale, here=False)
    with pytest.raises(InputError, match=named):
        check(name, *keys, **scale)


def test_evocl_s_scores_and_noise_count():
    with pytest.raises(InputError, match=r"method\.offspring"):
        check("evocl", f"offspring={2**20}", here=False)
    with pytest.raises(InputError, match=r"method\.mutation\.rank"):
        check("evocl", "selection=truncation", f"mutation.rank={10**7}")


def test_il2a_s_pairs_are_those_of_one_task():
    check("il2a", classes=2000, images=5000, new_classes=100)
    with pytest.raises(InputError, match=r"scenario\.tasks"):
        check("il2a", classes=5000, images=25_000, new_classes=5000)


def test_limits_that_the_data_never_reaches_are_accepted():
    check("esgr", *(f"{key}={10**30}" for key in ("per_class", "exemplars", "train.batch_size", "generator.group")))
    check("evocl", *(f"{key}={10**30}" for key in ("chunk", "buffer", "probes.clusters")))
    check("cleas", f"group={10**30}", f"batch_size={10**30}")
    check("fecam", classes=10_000, images=50_000, new_classes=10_000)


def test_every_preset_fits_and_no_random_stream_moves():
    before = torch.get_rng_state()
    for preset in presets():
        method_of(preset, shape=(3, 32, 32)).check(Scale(100, 5000, 1, 50), True)
    assert torch.get_rng_state().equal(before)


def test_the_check_does_not_import_torch_s_compiler():
    script = """
import sys
from distcl.settings.config import load_config
from distcl.data.inputs import Inputs
from distcl.methods.base import create_method
from distcl.methods.shared.footprint import Scale
for preset in ("paper/seed-cifar100", "paper/esgr-dogs", "evocl-digits"):
    inputs = Inputs((3, 32, 32), (0.0,), (1.0,))
    create_method(load_config(preset).method, inputs, None, {}, []).check(Scale(10, 100, 1, 10), True)
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


def test_a_footprint_counts_weights_and_activations():
    footprint = Footprint(Architecture(DIGITS, "convnet", (4, 6), 5).build, DIGITS.shape)
    assert footprint.weights == (9 + 1) * 4 + (4 * 9 + 1) * 6 + (6 * 2 * 2 + 1) * 5
    assert footprint.activations == [4 * 4 * 4, 6 * 2 * 2, 5]


OWN = """
import torch
from torch import nn

TABLE = torch.ones(1)

def wide(spec):
    return [nn.Flatten(), nn.Linear(64, spec.widths[0]), nn.Linear(spec.widths[0], spec.latent)]

def needs_values(spec):
    return [nn.Flatten(), nn.Linear(int(torch.tensor(64).item()), spec.latent)]
"""


def test_a_user_s_backbone_is_measured_if_it_can_be(tmp_path, monkeypatch):
    (tmp_path / "measured.py").write_text(OWN)
    monkeypatch.syspath_prepend(tmp_path)
    check("finetune", "backbone=measured:needs_values")
    assert not sys.modules["measured"].TABLE.is_meta
    with pytest.raises(InputError, match=r"method\.widths"):
        check("finetune", "backbone=measured:wide", "widths=[100000000]")


class Greedy:
    def __init__(self, device):
        pass

    def in_torch(self):
        torch.empty(2**60, dtype=torch.uint8)

    def in_numpy(self):
        np.empty(2**60, np.uint8)

    def on_a_gpu(self):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 GiB.\nSee the documentation")

    def otherwise(self):
        raise RuntimeError("a bug")


@pytest.mark.parametrize("how", ["in_torch", "in_numpy", "on_a_gpu"])
def test_a_failed_allocation_is_one_line(how):
    with pytest.raises(DistclError, match=r"^a worker ran out of (GPU )?memory when it asked for [^\n]*$"):
        Pool(InlineBackend(CPU)).host(Greedy).call(how).result()


def test_other_errors_keep_their_traceback():
    with pytest.raises(RuntimeError, match="a bug"):
        Pool(InlineBackend(CPU)).host(Greedy).call("otherwise").result()


def test_the_growing_head_brings_no_new_bfloat16_kernels():
    model = Classifier(Architecture(DIGITS, "mlp", (8,), 4), 3)
    with torch.autocast("cpu", torch.bfloat16):
        assert model.extractor(torch.rand(2, 1, 8, 8)).dtype == torch.bfloat16
        assert model(torch.rand(2, 1, 8, 8)).dtype == torch.float32


@pytest.mark.parametrize("classes", [3, 20])
def test_quadratic_forms_agree_by_either_route(classes):
    roots, x = torch.randn(classes, 5, 5), torch.randn(7, 5)
    torch.testing.assert_close(fecam.QuadraticForms(roots @ roots.mT)(x), (x @ roots).square().sum(2).T)


def test_fecam_does_not_depend_on_its_blocks(monkeypatch):
    config, labels = load_config("fecam-digits").method, torch.cat([torch.arange(30), torch.randint(30, (100,))])
    features = torch.rand(len(labels), 6)

    def scores():
        return fecam.FecamReadout(CPU, config, fecam.FecamFitter(CPU, config, None).fit(features, labels, 30, ()))(
            features
        )

    whole = scores()
    monkeypatch.setattr(fecam, "BLOCK_VALUES", 100)
    np.testing.assert_allclose(scores(), whole, atol=1e-3)


def test_a_fitted_head_does_not_depend_on_its_blocks(monkeypatch):
    labels = torch.randint(4, (200,))
    features = torch.randn(200, 4) + F.one_hot(labels)
    whole = linear.fit_head(features, labels, 4, 1e-2)
    monkeypatch.setattr(linear, "BLOCK_VALUES", 4 * 30)
    torch.testing.assert_close(linear.fit_head(features, labels, 4, 1e-2), whole, atol=1e-2, rtol=0)


def test_fecam_s_exported_graph_does_not_grow_with_the_classes(data, tmp_path):
    images, nodes = digits()[0], []
    for latent in (12, 4):  # fewer classes than features, then more
        result = run(tiny("fecam", data, latent=latent), tmp_path / str(latent))
        distcl.export(result, path := tmp_path / f"{latent}.onnx")
        (probabilities,) = onnxruntime.InferenceSession(path).run(None, {"images": images[..., None]})
        confidences = [each.confidence for each in distcl.predict(result, images)]
        np.testing.assert_allclose(probabilities.max(1), confidences, atol=2e-3)
        nodes.append([node.op_type for node in onnx.load(path).graph.node])
    assert all(kinds.count("MatMul") + kinds.count("Gemm") <= 4 for kinds in nodes)  # two are the extractor's
