"""Pretrained backbones that learn."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import yaml
from safetensors.torch import save_file
from torch import nn

import distcl
from distcl.models.embedder import Embedder
from distcl.models.low_rank import add_adapters
from distcl.models.pretrained import TimmTrunk, fetch
from distcl.runtime.worker import Worker
from distcl.settings import NetworkConfig, registered_methods
from distcl.settings.config import load_config
from distcl.store.folder import Folder
from distcl.store.serialisation import arrays_in
from tests.helpers import digits, run, schedule_in_this_process, state_of, tiny, update, weights

IMAGES, LABELS = digits()
SHORT = ["method.train.epochs=1", "scenario.tasks=2", "data.image_size=16"]
WITH_A_BACKBONE = [name for name, config in registered_methods().items() if issubclass(config, NetworkConfig)]


@pytest.fixture(scope="module")
def resnet(tmp_path_factory):
    """A tiny ResNet with random weights and batch-norm statistics, as overrides."""
    path = tmp_path_factory.mktemp("trunk") / "resnet.safetensors"
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", zero_init_last=False)
    network(torch.randn(8, 3, 32, 32))
    save_file(network.state_dict(), path)
    return ["method.pretrained=test_resnet.r160_in1k", f"method.pretrained_file={path}"]


def trunk_of(*overrides):
    config = load_config(tiny("finetune", "digits"), overrides)
    return fetch(config.method, config.data)[0]


def of_the_trunk(network):
    return {name.split("network.")[1]: each for name, each in network.items() if ".network." in name and each.ndim}


@pytest.mark.parametrize("trainable", ["last", "lora"])
@pytest.mark.parametrize("method", WITH_A_BACKBONE)
def test_every_method_trains_the_part_that_is_asked_for(method, trainable, data, trunk, resnet, tmp_path):
    """The last block of a ResNet, or a ViT's adapters."""
    changes = [*trunk, *SHORT, f"method.trainable={trainable}", "method.last_blocks=1", "method.train.augment=[flip]"]
    changes += resnet if trainable == "last" else []
    changes += ["method.offspring=64", "method.generations=2"] if method == "evocl" else []
    result = run(tiny(method, data), tmp_path, *changes)
    state = state_of(result)
    given, trained = state["network/trunk"]["weights"], of_the_trunk(state.get("network") or state["network/1"])
    if trainable == "last":
        assert {name.split(".")[0] for name in trained} == {"layer4"}
        assert not np.array_equal(trained["layer4.0.conv1.weight"], given["layer4.0.conv1.weight"])
    else:
        assert all(".adapter." in name for name in trained) and trained["blocks.0.attn.qkv.adapter.1.weight"].any()
    assert len(distcl.predict(result, IMAGES[:3])) == 3


@pytest.mark.parametrize("name", ["eva02_tiny_patch14_224", "beit_base_patch16_224", "swinv2_tiny_window8_256"])
def test_adapters_reach_attention_that_reads_its_weights_directly(name):
    small = {"depths": (1,), "num_heads": (3,)} if "swin" in name else {"depth": 1, "embed_dim": 48}
    network = timm.create_model(name, num_classes=0, **small).eval()
    images = torch.randn(1, *network.pretrained_cfg["input_size"])
    before = network(images)
    add_adapters(network, 2)
    torch.testing.assert_close(network(images), before, atol=1e-4, rtol=1e-4)
    network(images).square().sum().backward()
    assert [name for name, weight in network.named_parameters() if "qkv.adapter" in name and weight.grad is not None]


@pytest.mark.parametrize("method", ["cleas", "lwf", "esgr", "pass"])
def test_a_frozen_trunk_serves_methods_with_and_without_pixels(method, data, resnet, tmp_path):
    state = state_of(run(tiny(method, data), tmp_path, *resnet, *SHORT[1:]))
    assert "network/trunk" in state and not of_the_trunk(state.get("network", {}))


@pytest.mark.parametrize("trainable", ["none", "all", "last", "lora"])
def test_a_trunk_starts_as_timm_s_own_model_and_keeps_its_statistics(trainable, resnet):
    trunk, images = trunk_of(*resnet, f"method.trainable={trainable}"), torch.randn(4, 3, 32, 32)
    theirs = timm.create_model("test_resnet", checkpoint_path=resnet[1].split("=")[1]).eval()
    ours = TimmTrunk(trunk).train()
    for _ in range(2):
        torch.testing.assert_close(ours(images), theirs.forward_head(theirs.forward_features(images), pre_logits=True))
    stages = {name.split(".")[1] for name in ours.state_dict() if "tracked" not in name}
    everything = {"conv1", "bn1", "layer1", "layer2", "layer3", "layer4"}
    assert (
        stages
        == {"none": set(), "all": everything, "last": {"layer3", "layer4"}, "lora": everything - {"bn1"}}[trainable]
    )


def test_tokens_are_timm_s_own_from_three_blocks(trunk):
    ours, images = TimmTrunk(trunk_of(*trunk, "method.features=tokens")), torch.randn(2, 3, 32, 32)
    theirs, expected = ours.network, []
    tokens = theirs.norm_pre(theirs._pos_embed(theirs.patch_embed(images)))
    for depth, block in enumerate(theirs.blocks):
        tokens = block(tokens)
        if depth in (1, 3, 5):
            expected += [theirs.norm(tokens)[:, 0], theirs.norm(tokens)[:, 1:].mean(1)]
    torch.testing.assert_close(ours(images), torch.cat([nn.functional.normalize(each) for each in expected], 1))


def test_ranpac_s_adapters_start_at_nothing_and_learn_the_first_task_alone(data, trunk, tmp_path):
    adapted, images = [*trunk, "method.trainable=adaptformer"], torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(TimmTrunk(trunk_of(*adapted))(images), TimmTrunk(trunk_of(*trunk))(images))
    first = run(tiny("ranpac", data), tmp_path / "a", *adapted, *SHORT)
    trained = of_the_trunk(state_of(first)["network"])
    assert {name.split(".")[3] for name in trained} == {"down", "up"} and trained["blocks.0.mlp.up.weight"].any()
    assert weights(update(first, data, tmp_path / "b"))["network"] == weights(first)["network"]


def test_an_adapter_adds_a_product_of_its_rank_to_the_weights():
    layer, images = nn.Conv2d(3, 5, 3, stride=2, padding=1), torch.randn(2, 3, 8, 8)
    add_adapters(layer, rank=2)
    down, up = (nn.init.normal_(each.weight) for each in layer.adapter)
    merged = layer.weight + torch.einsum("or,rihw->oihw", up[:, :, 0, 0], down)
    torch.testing.assert_close(layer(images), torch.conv2d(images, merged, layer.bias, 2, 1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("trainable", "given", "factor"), [("all", 0.25, 0.25), ("all", "auto", 0.01), ("last", "auto", 0.1)]
)
def test_pretrained_weights_move_at_their_own_rate(trainable, given, factor, data, trunk, tmp_path):
    """Adam's first step moves every weight by the learning rate."""
    changes = [f"method.trainable={trainable}", "method.train.batch_size=1000", f"method.train.pretrained_lr={given}"]
    state = state_of(run(tiny("finetune", data), tmp_path, *trunk, *SHORT, "scenario.tasks=1", *changes))
    name = "blocks.5.mlp.fc1.weight"
    moved = np.abs(of_the_trunk(state["network"])[name] - state["network/trunk"]["weights"][name])
    assert np.median(moved) == pytest.approx(factor * 0.01, rel=0.05)


def test_frozen_weights_are_written_once_never_come_back_and_count_once(data, trunk, tmp_path, monkeypatch):
    answer, write, results, written = Worker.run, Folder.write, [], []
    monkeypatch.setattr(Worker, "run", lambda *arguments: results.append(answer(*arguments)) or results[-1])
    monkeypatch.setattr(Folder, "write", lambda *arguments: written.append(len(arguments[2])) or write(*arguments))
    changes = [*trunk, *SHORT, "method.trainable=last", "method.last_blocks=1", "method.train.optimizer=sgd"]
    result = run(tiny("finetune", data), tmp_path, *changes, "cluster.checkpoint_seconds=0")
    size = sum(array.size for array in state_of(result)["network/trunk"]["weights"].values())
    assert max(sum(array.size for array in arrays_in(each)) for each in results) < size / 2
    assert sum(length > 4 * size / 2 for length in written) == 1
    assert result.summary["parameters"] == size + 6 * (64 + 1)


def test_seed_s_experts_own_their_last_blocks_and_update_and_export(data, resnet, tmp_path):
    np.savez(tmp_path / "old.npz", x=IMAGES[LABELS < 4], y=LABELS[LABELS < 4])
    np.savez(tmp_path / "new.npz", x=IMAGES[LABELS >= 4], y=LABELS[LABELS >= 4])
    changes = [*resnet, *SHORT, "method.trainable=last", "method.last_blocks=1"]
    updated = update(
        run(tiny("seed", tmp_path / "old.npz"), tmp_path / "a", *changes), tmp_path / "new.npz", tmp_path / "b"
    )
    assert weights(updated) == weights(run(tiny("seed", data), tmp_path / "c", *changes, "scenario.tasks=3"))
    first, second = (of_the_trunk(state_of(updated)[f"network/{k}"]) for k in range(2))
    assert first.keys() == second.keys() and all(name.startswith("layer4") for name in first)
    assert not any(np.array_equal(first[name], second[name]) for name in first)


def test_adapters_are_exported(data, resnet, tmp_path):
    result = run(tiny("seed", data), tmp_path / "run", *resnet, *SHORT, "method.trainable=lora", "data.image_size=8")
    distcl.export(result, tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (probabilities,) = session.run(None, {"images": IMAGES[..., None].repeat(3, 3)})
    confidences = [each.confidence for each in distcl.predict(result, IMAGES)]
    np.testing.assert_allclose(probabilities.max(1), confidences, atol=5e-3)


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        (
            "lwf",
            ["method.trainable=all", "method.pretrained=", "method.pretrained_file="],
            "trainable needs pretrained",
        ),
        ("lwf", ["method.trainable=last", "method.last_blocks=7"], "has 6 blocks"),
        ("lwf", ["method.backbone=resnet20"], "backbone must be mlp; or set trainable"),
        ("evocl", ["method.trainable=lora", "method.selection=truncation"], "trainable must be none"),
        ("cleas", ["method.kernels=[3,3]"], r"kernels must be \[\]"),
    ],
)
def test_what_cannot_work_is_refused(method, changes, message, data, trunk, tmp_path):
    with pytest.raises(distcl.InputError, match=message):
        run(tiny(method, data), tmp_path, *trunk, *changes)


def test_an_update_cannot_turn_features_into_pixels(data, trunk, tmp_path):
    first = run(tiny("finetune", data), tmp_path / "a", *trunk, *SHORT)
    with pytest.raises(distcl.InputError, match="augmentation cannot be turned on or off"):
        update(first, data, tmp_path / "b", "method.train.augment=[flip]")


def test_a_sweep_computes_a_frozen_trunk_s_features_once(data, trunk, tmp_path, monkeypatch):
    alone, embed, counts = run(tiny("fecam", data), tmp_path / "alone", *trunk), Embedder.embed, []
    monkeypatch.setattr(Embedder, "embed", lambda self, images: counts.append(len(images)) or embed(self, images))
    monkeypatch.setattr("distcl.engine.sweep_schedule._schedule", schedule_in_this_process)
    monkeypatch.setattr("distcl.reporting.compare.Comparison.html", lambda _: "")
    for name in ("fecam", "dsal"):
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(tiny(name, data)))
    distcl.sweep(list(tmp_path.glob("*.yaml")), [*trunk, "seed=0,1"], out=tmp_path / "sweep", progress=False)
    assert sum(counts) == len(IMAGES) and not list(tmp_path.glob("sweep/**/*cache"))
    assert weights(tmp_path / "sweep/fecam_seed=0") == weights(alone)


@pytest.mark.parametrize("method", ["seed", "fecam"])
def test_threads_may_share_a_model(method, data, trunk, reference, tmp_path):
    model = distcl.load(reference(method) if method == "seed" else run(tiny(method, data), tmp_path, *trunk))
    batches = np.array_split(IMAGES, 30)
    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(model.predict, batches))
    assert together == list(map(model.predict, batches)) and isinstance(together[0][0], distcl.Prediction)
