"""Pretrained trunks, updates that mix classes, predict, evaluate and export."""

import csv
import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from sklearn.metrics.pairwise import cosine_similarity

import distcl
from distcl.common.arrays import tensors_of
from distcl.data.inputs import Inputs
from distcl.data.split import Split
from distcl.methods.evocl.individual import Individual
from distcl.models import pretrained
from distcl.models.backbones import Architecture, InnerInsert
from distcl.models.embedder import Embedder, embedding_network
from distcl.models.trunk import Trunk
from distcl.store.serialisation import arrays_in
from tests.helpers import CPU, HEADLINE, cli, digits, run, state_of, tiny, weights, write_folders

IMAGES, LABELS = digits()


@pytest.fixture(scope="module")
def photos(trunk, tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    names = np.array(["=1+1", '<b>&"é', "2", "3"])[LABELS[LABELS < 4]]
    return run(
        "photos", root / "run", f"data.source={write_folders(root / 'january', IMAGES[LABELS < 4], names)}", *trunk
    )


def test_photos_keeps_nothing_of_single_images(photos):
    model = distcl.load(photos)
    pixels = np.stack([model.frame.decode(image, "").pixels for image in IMAGES[LABELS < 4]])
    features = Embedder(CPU, model.method.trunk).embed(Split.of(pixels)).reshape(120, -1)
    deviations = features - np.repeat(features.reshape(4, 30, -1).mean(1), 30, 0)
    stored = np.vstack(list(arrays_in(state_of(photos)["readout"])))
    assert np.median(np.abs(cosine_similarity(deviations, stored)).max(1)) < 0.9
    assert len(photos.summary["accuracy_matrix"]) == 1 and not Path(photos, "cache").exists()


def test_an_update_with_known_and_new_classes_needs_no_weights_file(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "fetch", None)
    write_folders(tmp_path / "february", IMAGES[LABELS >= 3], LABELS[LABELS >= 3])
    second = distcl.update(photos, tmp_path / "february", out=tmp_path / "b", progress=False)
    assert second.summary["classes"] == [*photos.summary["classes"], "4", "5"]
    third = distcl.update(second, tmp_path / "february", out=tmp_path / "c", progress=False)
    first, once, twice = (list(distcl.info(each)["classes"].values()) for each in (photos, second, third))
    assert np.subtract(twice, once).tolist() == [0, first[1], 0, 0, *once[4:]] and once[1] == 2 * first[1]
    assert distcl.evaluate(third, tmp_path / "february")["accuracy"] > 0.6


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        ("evocl", [], "can only learn new classes, and already knows '0'"),
        ("joint", [], "needs the old data"),
        ("fecam", ["method.latent=5"], "method.latent cannot change"),
    ],
)
def test_an_update_that_cannot_work_says_so(method, changes, message, data, reference, tmp_path):
    with pytest.raises(distcl.InputError, match=message):
        distcl.update(reference(method), data, changes, out=tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_kcema_takes_more_images_of_its_classes(data, reference, tmp_path):
    updated = distcl.update(reference("kcema"), data, out=tmp_path, progress=False)
    assert weights(updated) != weights(reference("kcema")) and updated.summary["promotion"] is None


def test_each_image_is_embedded_once_even_if_the_run_is_stopped(data, trunk, tmp_path, monkeypatch):
    embed, counts = Embedder.embed, []

    def counting(self, images):
        counts.append(len(images))
        return embed(self, images)

    monkeypatch.setattr(Embedder, "embed", counting)
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr("distcl.engine.driver.Driver.learn", None)
        run(tiny("seed", data, backbone="mlp", finetune={"epochs": 1}, train={"epochs": 20}), tmp_path, *trunk)
    assert distcl.resume(tmp_path, progress=False).summary["final_accuracy"] > 0.4
    assert sum(counts) == len(IMAGES)


def test_the_inserted_mlp_starts_as_the_vit_itself_and_alone_evolves(data, tmp_path):
    name, file = "vit_tiny_patch16_224", tmp_path / "vit.safetensors"
    save_file(timm.create_model(name).state_dict(), file)
    config = tiny("evocl", data, pretrained=name, pretrained_file=str(file), backbone="insert", widths=[4], latent=192)
    state = state_of(run(config, tmp_path / "run", "data.image_size=16"))
    tree, images = state["network/trunk"], torch.rand(3, 3, 16, 16)
    architecture = Architecture(Inputs((192, 1, 1), (0,), (1,)), "insert", (4,), 192)
    extractor = Individual.of(CPU, architecture, state["network"]).extractor
    uncut = embedding_network(Trunk(**tree | {"insert": False}))
    cut, whole = embedding_network(Trunk(**tree))(images), uncut(images).flatten(1)
    torch.testing.assert_close(extractor[2](cut.flatten(1)), whole, atol=1e-4, rtol=1e-4)
    assert not extractor(cut).allclose(whole)

    inner = InnerInsert(192, 4)
    inner.load_state_dict(tensors_of(pretrained.last_feed_forward(Trunk(**tree))), strict=False)
    uncut[1].network.norm = torch.nn.Identity()
    torch.testing.assert_close(inner(cut.flatten(1)), uncut(images).flatten(1), atol=1e-4, rtol=1e-4)


def test_predict_goes_on_past_an_unreadable_file_and_keeps_names_as_text(photos, tmp_path):
    inbox = write_folders(tmp_path / "inbox", IMAGES[LABELS < 2], LABELS[LABELS < 2])
    (inbox / "0/bad.png").write_bytes(b"")
    done = cli("predict", photos.path, inbox, "--output", tmp_path / "labels.csv")
    assert done.returncode == 2 and "bad.png is empty" in done.stderr
    rows = list(csv.DictReader((tmp_path / "labels.csv").read_text().splitlines()))
    assert len(rows) == 60 and {"'=1+1", '<b>&"é'} <= {row["label"] for row in rows}


def test_evaluate_agrees_with_the_run(tmp_path):
    result = run("fetril-digits", tmp_path / "run", "cluster.workers=0")
    found = distcl.evaluate(result, "digits")
    assert found["accuracy"] == result.summary["final_accuracy"]
    assert found["per_class"]["3"]["images"] == sum(result.summary["confusion_matrix"][3])


def exported(result, path, images, task=None):
    distcl.export(result, path, task=task)
    session = onnxruntime.InferenceSession(path)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert str(Path(distcl.__file__).parent).encode() not in path.read_bytes()
    (probabilities,) = session.run(None, {"images": images})
    return [classes[row.argmax()] for row in probabilities], probabilities.max(1)


@pytest.mark.parametrize("method", [*HEADLINE, "kcema", "icarl", "dsal"])
def test_onnxruntime_gives_the_same_labels(method, data, reference, tmp_path):
    task = 1 if method == "cleas" else None
    result = run(tiny(method, data), tmp_path / "run", "scenario.kind=permuted") if task else reference(method)
    labels, confidences = exported(result, tmp_path / "m.onnx", IMAGES[..., None], task)
    ours = distcl.predict(result, IMAGES, task=task)
    assert labels == [each.label for each in ours]
    np.testing.assert_allclose(confidences, [each.confidence for each in ours], atol=2e-3)


def test_an_exported_model_scales_and_crops_by_itself(photos, tmp_path):
    images = np.stack([Image.fromarray(image).convert("RGB").resize((90, 72)) for image in IMAGES[LABELS < 4]])
    labels, _ = exported(photos, tmp_path / "m.onnx", images)
    assert np.mean([a == b.label for a, b in zip(labels, distcl.predict(photos, images))]) > 0.9
