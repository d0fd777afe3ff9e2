"""`info`, `edit`, what an update says, confidences, and `evaluate`."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import distcl
from distcl.cli import app
from distcl.common.calibration import calibration_error
from distcl.data.frames import Frame
from distcl.data.split import Split
from distcl.engine import recorder
from distcl.models.embedder import Embedder
from distcl.models.products import FastAttention
from distcl.store.serialisation import arrays_in
from tests.helpers import digits, encoded, run, state_of, tiny, update, weights, write_folders

IMAGES, LABELS = digits(8, 40)
NAMES = np.array(["zero", "secret", "a=b", "<b>", "=4", "five", "six", "seven"])


def command(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("data"), IMAGES[LABELS < 5], NAMES[LABELS[LABELS < 5]])


@pytest.fixture(scope="module")
def first(data, trunk, tmp_path_factory):
    return run("photos", tmp_path_factory.mktemp("first"), f"data.source={data}", *trunk)


def test_photos_measures_on_held_out_images_and_then_learns_them(first, data, trunk, tmp_path):
    found = json.loads(command("info", first.path, "--json"))
    assert found["classes"] == dict.fromkeys(sorted(NAMES[:5]), 40)
    assert (found["method"], found["tasks"], found["image_size"], found["calibrated"]) == ("lda", 1, 32, True)
    held_back = run("photos", tmp_path / "a", f"data.source={data}", *trunk, "data.learn_held_out=false")
    assert sum(distcl.info(held_back)["classes"].values()) < 170
    assert held_back.summary["confusion"] == first.summary["confusion"]
    at_once = run("photos", tmp_path / "b", f"data.source={data}", *trunk, "data.test=0", "data.validation=0")
    ours, theirs = ([each.confidence for each in distcl.predict(model, IMAGES)] for model in (first, at_once))
    assert np.corrcoef(ours, theirs)[0, 1] > 0.99
    assert update(first, data, tmp_path / "again").summary["test_images"] == 0


def test_a_test_split_of_the_data_s_own_is_never_learned(trunk, tmp_path):
    write_folders(tmp_path / "data/train", IMAGES[::2], LABELS[::2])
    write_folders(tmp_path / "data/test", IMAGES[1::2], LABELS[1::2])
    result = run("photos", tmp_path / "run", f"data.source={tmp_path / 'data'}", *trunk)
    assert set(distcl.info(result)["classes"].values()) == {20}


def test_a_named_set_s_learned_images_are_not_held_out_again(tmp_path):
    first = run(tiny("lda", "digits"), tmp_path / "a", "data.learn_held_out=true")
    assert update(first, "digits", tmp_path / "b").summary["validation"]["accuracy_matrix"][-1][-1] is None


def test_evaluate_takes_other_tasks_classes_for_unknown(data, tmp_path):
    found = distcl.evaluate(run(tiny("lda", data), tmp_path, "scenario.kind=task"), data, task=0)
    assert len(found["per_class"]) == 2 and len(found["unknown_classes"]) == 3 and found["accuracy"] > 0.9


def test_held_out_images_are_learned_once_whenever_a_run_stops(first, data, trunk, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(recorder, "write_results", lambda *_: 1 / 0)
        run("photos", tmp_path, f"data.source={data}", *trunk)
    resumed = distcl.resume(tmp_path, progress=False)
    assert weights(resumed) == weights(first) and resumed.summary | {"seconds": 0} == first.summary | {"seconds": 0}


@pytest.mark.plots
@pytest.mark.parametrize("method", [[], ["method.name=fecam"]])
def test_a_removed_class_leaves_no_trace(method, data, trunk, tmp_path):
    changes = [*method, *trunk, "scenario.class_order=[zero,secret,a=b]", "scenario.tasks=1"]
    whole = run("photos", tmp_path / "whole", f"data.source={data}", *changes)
    edited = distcl.edit(whole, out=tmp_path / "edited", remove=["secret"])
    never = run("photos", tmp_path / "never", f"data.source={data}", *changes, "scenario.class_order=[zero,a=b]")
    for ours, theirs in zip(arrays_in(state_of(edited)), arrays_in(state_of(never)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
    assert distcl.load(edited).method.estimates == distcl.load(never).method.estimates
    assert distcl.info(edited)["classes"] == {"zero": 40, "a=b": 40}
    assert not [path for path in Path(edited).rglob("*") if path.is_file() and b"secret" in path.read_bytes()]
    assert distcl.load(edited).method.inputs.mean[0] == 0
    assert distcl.report(edited).rows


def test_an_edited_run_updates_and_repairs_without_the_old_data(first, tmp_path):
    edited = distcl.edit(first, out=tmp_path / "edited", remove=["secret"], rename=["a=b=two"])
    Path(edited, "summary.json").write_text("{")
    assert distcl.resume(edited, progress=False).summary == edited.summary
    again = update(edited, write_folders(tmp_path / "new", IMAGES[LABELS == 1], ["secret"] * 40), tmp_path / "again")
    assert again.summary["classes"] == ["<b>", "=4", "two", "zero", "secret"]
    assert {each.label for each in distcl.predict(again, IMAGES[LABELS == 1])} == {"secret"}
    shutil.rmtree(Path(edited, "checkpoints"))
    with pytest.raises(distcl.InputError, match="cannot be repaired: edit again"):
        distcl.resume(edited, progress=False)


@pytest.mark.parametrize(
    "method",
    [[], ["method.name=fecam"], ["method.name=fecam", "method.covariance=common", "method.unit_length=false"]],
)
def test_merging_gives_the_model_that_learned_the_two_as_one(method, data, trunk, tmp_path):
    apart = run("photos", tmp_path / "apart", f"data.source={data}", *method, *trunk)
    command("edit", apart.path, "--out", tmp_path / "merged", "--rename", "secret=zero")
    joined = write_folders(tmp_path / "data", IMAGES[LABELS < 5], NAMES[[0, 0, 2, 3, 4]][LABELS[LABELS < 5]])
    as_one = run("photos", tmp_path / "one", f"data.source={joined}", *method, *trunk)
    assert distcl.info(tmp_path / "merged")["classes"] == distcl.info(as_one)["classes"]
    ours, theirs = (distcl.predict(each, IMAGES) for each in (tmp_path / "merged", as_one))
    assert np.mean([a.label == b.label for a, b in zip(ours, theirs)]) > 0.99


@pytest.mark.parametrize("method", ["lda", "dsal", "ranpac"])
def test_a_method_that_keeps_a_trace_says_so(method, data, tmp_path, caplog):
    whole = run(tiny(method, data), tmp_path / "whole")
    edited = distcl.edit(whole, out=tmp_path / "edited", remove=["<b>", "=4"])
    assert "have left a trace" in caplog.text
    again = update(edited, write_folders(tmp_path / "new", IMAGES[-40:], LABELS[-40:]), tmp_path / "again")
    assert distcl.info(again)["trace_of_removed_classes"] and not distcl.info(whole)["trace_of_removed_classes"]
    assert distcl.load(edited).method.tasks == [range(0), range(2), range(2, 3)]
    before, after = (distcl.evaluate(each, data)["per_class"]["zero"]["accuracy"] for each in (whole, edited))
    assert after >= before > 0.5


def test_any_method_renames_but_not_every_one_removes(data, tmp_path):
    whole = run(tiny("lwf", data), tmp_path / "whole")
    swap = {"zero": "secret", "secret": "zero"}
    edited = distcl.edit(whole, out=tmp_path / "edited", rename=swap)
    assert edited.summary["final_accuracy"] == whole.summary["final_accuracy"]
    expected = [(swap.get(label, label), confidence) for _, label, confidence in distcl.predict(whole, IMAGES)]
    assert [each[1:] for each in distcl.predict(edited, IMAGES)] == expected
    with pytest.raises(distcl.InputError, match="neither remove nor merge"):
        distcl.edit(whole, out=tmp_path / "refused", remove=["zero"])
    assert not (tmp_path / "refused").exists()


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({}, "nothing to do"),
        ({"remove": ["zeor"]}, "did you mean 'zero'"),
        ({"remove": NAMES[:5]}, "no class would be left"),
        ({"rename": ["zero"]}, "OLD=NEW"),
        ({"rename": ["zero= "]}, "is empty"),
        ({"rename": ["zero=Secret"]}, "nearly the same name"),
        ({"rename": ["zero=a", "zero=b"]}, "both 'a' and 'b'"),
        ({"rename": ["zero=a"], "remove": ["zero"]}, "both removed and renamed"),
    ],
)
def test_a_mistaken_edit_is_refused(edits, message, first, tmp_path):
    with pytest.raises(distcl.InputError, match=message):
        distcl.edit(first, out=tmp_path / "edited", **edits)


@pytest.mark.plots
def test_an_update_names_the_old_class_that_a_twin_will_cost(first, tmp_path):
    twins = digits(1, 120)[0]
    write_folders(tmp_path / "new", twins[40:80], ["twin"] * 40)
    shown = command("update", first.path, tmp_path / "new", "--out", tmp_path / "second")
    changes = distcl.resume(tmp_path / "second").summary["changes"]
    assert [(each["name"], each["resembles"]) for each in changes["new_classes"]] == [("twin", "zero")]
    losses = changes["expected_loss"]
    assert losses.pop("zero") > 0.1 > max(map(abs, losses.values()))
    assert "Expected loss" in shown and "Expected loss" in (tmp_path / "second/report.html").read_text()

    write_folders(tmp_path / "checked", twins[80:], ["zero"] * 40)
    against = distcl.evaluate(tmp_path / "second", tmp_path / "checked", against=first)["against"]
    assert against["before"] == distcl.evaluate(first, tmp_path / "checked")["accuracy"] > against["after"] + 0.1
    assert "Change" in command("evaluate", tmp_path / "second", tmp_path / "checked", "--against", first.path)


@pytest.mark.parametrize("method", ["finetune", "dsal", "seed"])
def test_confidences_are_calibrated_on_validation_images(method, tmp_path):
    model = distcl.load(run(tiny(method, "digits"), tmp_path, "data.validation=0.3"))
    calibrated, model.temperature = model.evaluate("digits"), 1.0
    plain = model.evaluate("digits")
    assert calibrated["accuracy"] == plain["accuracy"]
    assert calibrated["calibration_error"] < min(0.12, plain["calibration_error"])


def test_an_update_adds_its_validation_images_to_the_calibration(data, tmp_path):
    old = run(tiny("fecam", data), tmp_path / "old")
    write_folders(tmp_path / "new", IMAGES[LABELS > 4], LABELS[LABELS > 4])
    more, same = (update(old, tmp_path / "new", tmp_path / share, f"data.validation={share}") for share in ("0.2", "0"))
    assert distcl.load(more).calibration.images > distcl.load(old).calibration.images
    assert distcl.load(same).calibration == distcl.load(old).calibration
    with pytest.raises(distcl.InputError, match="--reject needs a model that was calibrated"):
        distcl.predict(run(tiny("fecam", data), tmp_path / "none", "data.validation=0"), IMAGES, reject=True)


def test_top_k_and_reject(first, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (10, 8, 8), np.uint8)
    write_folders(tmp_path, [*IMAGES[:10], *noise], ["known"] * 10 + ["noise"] * 10)
    rows = list(csv.DictReader(io.StringIO(command("predict", first.path, tmp_path, "--top-k", 2, "--reject"))))
    assert list(rows[0]) == ["input", "label", "confidence", "label_2", "confidence_2", "novelty"]
    assert [row["label"] for row in rows] == ["zero"] * 10 + [""] * 10
    assert max(float(row["novelty"]) for row in rows[:10]) < min(float(row["novelty"]) for row in rows[10:])
    (answer,) = distcl.predict(first, IMAGES[0], top_k=99)
    confidences = [confidence for _, confidence in answer.top]
    assert confidences == sorted(confidences, reverse=True) and sum(confidences) == pytest.approx(1)
    assert len(confidences) == 5 and answer.top[0] == answer[1:]


def test_rows_come_before_the_last_image_is_read(first):
    images = iter(IMAGES)
    assert next(distcl.load(first).stream(images)).label == "zero" and len(list(images)) > 200


def test_evaluate_takes_unknown_classes_and_writes_the_mistakes(first, tmp_path):
    names = NAMES[LABELS]
    names[:3] = "<b>"
    data = write_folders(tmp_path / "data", IMAGES, names)
    found = distcl.evaluate(first, data, output=tmp_path / "wrong.csv")
    assert found["images"] == 200 and found["unknown_classes"].keys() == {"five", "six", "seven"}
    assert found["confused"][0] == {"class": "<b>", "label": "zero", "images": 3} and found["novelty_auroc"] > 0.8
    known = [each for each in distcl.predict(first, data) if Path(each.input).parent.name in NAMES[:5]]
    right = np.array([each.label == Path(each.input).parent.name for each in known])
    assert found["accuracy"] == right.mean()
    assert found["calibration_error"] == pytest.approx(
        calibration_error(np.array([each[2] for each in known]), right), abs=1e-3
    )
    rows = list(csv.DictReader((tmp_path / "wrong.csv").read_text().splitlines()))
    assert len(rows) == (~right).sum() and {Path(row["input"]).name for row in rows[:3]} == {
        "0000.png",
        "0001.png",
        "0002.png",
    }
    assert "Unknown class" in command("evaluate", first.path, data, "--output", tmp_path / "wrong.html")
    page = (tmp_path / "wrong.html").read_text()
    assert page.count("data:image/jpeg") == len(rows) and "<b>" not in page and "&lt;b&gt;, taken for zero: 3" in page
    only_strangers = write_folders(tmp_path / "strangers", IMAGES[-5:], ["x"] * 5)
    assert distcl.evaluate(first, only_strangers)["accuracy"] is None


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_jpeg_is_decoded_at_a_smaller_scale_to_the_same_pixels(orientation, monkeypatch):
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)).resize((2800, 2100))
    exif, frame, sizes, fitted = Image.Exif(), Frame((3, 64, 64), "crop"), [], Frame._fitted
    exif[0x0112] = orientation
    content = encoded(photo, "JPEG", exif=exif)
    monkeypatch.setattr(Frame, "_fitted", lambda self, image: sizes.append(min(image.size)) or fitted(self, image))
    reduced, whole = frame.decode(content, ""), frame.decode(Image.open(io.BytesIO(content)), "")
    assert sizes == [263, 2100] and np.abs(reduced.pixels.astype(int) - whole.pixels).mean() < 1.5


@pytest.mark.parametrize("options", [{}, {"scale": 2.0}, {"is_causal": True}, {"attn_mask": torch.eye(5)}])
def test_the_faster_attention_is_torch_s(options):
    given = torch.randn(3, 2, 4, 5, 8, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.scaled_dot_product_attention(*given, **options)
    with FastAttention():
        torch.testing.assert_close(torch.nn.functional.scaled_dot_product_attention(*given, **options), expected)


def test_features_in_bfloat16_are_close_to_those_in_float32(first, monkeypatch):
    trunk, images = distcl.load(first).method.trunk, Split.of(torch.randint(256, (4, 3, 32, 32)).byte().numpy())
    features = []
    for has_it in (False, True):
        monkeypatch.setattr("distcl.models.embedder.has_bfloat16", lambda _, has_it=has_it: has_it)
        features.append(Embedder(torch.device("cpu"), trunk).embed(images))
    assert features[1].dtype == np.float32 and 0 < np.abs(features[0] - features[1]).max() < 0.02
