"""Runs that a release has stored open, whole, in this one."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import distcl
from distcl.store.migrations import upgrade_summary
from distcl.store.run_folder import RunFolder
from tests.helpers import log_of, state_of, update, weights
from tests.released.inputs import write_inputs

ARCHIVE = Path(__file__).parent / "released/format-1.tar.xz"

with tarfile.open(ARCHIVE) as _archive:
    ANSWERS = json.load(_archive.extractfile("runs/answers.json"))
every_run = pytest.mark.parametrize("name", ANSWERS)


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    root = tmp_path_factory.mktemp("released")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(root, filter="data")
    write_inputs(root)
    return root


@pytest.fixture(autouse=True)
def _inside(released, monkeypatch):
    monkeypatch.chdir(released)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@every_run
def test_it_gives_the_same_answers(name):
    before, (task, rows) = contents(f"runs/{name}"), ANSWERS[name].values()
    found = distcl.predict(f"runs/{name}", "inbox", task=task, trust_code=name == "plugged")
    assert [list(each[:2]) for each in found] == [row[:2] for row in rows]
    np.testing.assert_allclose([each.confidence for each in found], [row[2] for row in rows], atol=2e-3)
    assert distcl.resume(f"runs/{name}").summary["classes"] and contents(f"runs/{name}") == before


@every_run
def test_it_exports(name, tmp_path):
    task, rows = ANSWERS[name].values()
    distcl.export(f"runs/{name}", tmp_path / "m.onnx", task=task, trust_code=True)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    plain = [row for row in rows if "plain" in row[0]]
    images = np.stack([Image.open(file) for file, *_ in plain])[..., None].repeat(session.get_inputs()[0].shape[3], 3)
    same = [classes[scores.argmax()] == row[1] for scores, row in zip(session.run(None, {"images": images})[0], plain)]
    assert np.mean(same) >= (0.9 if name == "photos" else 1)  # ONNX scales a little differently


@pytest.mark.parametrize("name", [name for name in ANSWERS if name != "joint"])
def test_it_updates_and_keeps_its_rule_for_pixels(name, tmp_path):
    old = RunFolder(f"runs/{name}")
    data = "known" if name in ("kcema", "permuted", "update") else "new"
    new = update(old.location, data, tmp_path / "new", trust_code=True)
    assert new.summary["classes"] == old.summary()["classes"] + ["6", "7"] * (data == "new")
    assert new.summary["accuracy_matrix"][:-1] == old.summary()["accuracy_matrix"]
    before, after = (distcl.load(each, trust_code=True) for each in (old.location, new))
    assert after.frame == before.frame and after.frame.fit == "crop"
    assert weights(new) != weights(old.location)
    task = len(new.summary["accuracy_matrix"]) - 1 if new.summary["task_ids"] else None
    assert distcl.evaluate(new, data, task=task, trust_code=True)["images"] == 40


def test_its_photos_can_be_described_and_edited(tmp_path):
    first, *others = distcl.info("runs/photos")["classes"]
    edited = distcl.edit("runs/photos", out=tmp_path / "edited", remove=[first])
    assert distcl.info(edited)["classes"] == dict.fromkeys(others)
    assert {each.label for each in distcl.predict(edited, "inbox")} <= set(others)


def test_evocl_keeps_the_search_that_it_was_made_with(tmp_path):
    assert distcl.load(update("runs/evocl", "new", tmp_path / "new")).config.method.selection == "truncation"


def test_it_keeps_its_rule_for_arrays():
    image = np.asarray(Image.open("inbox/plain-00.png")) // 20
    assert distcl.predict("runs/own", image.astype(np.int64)) == distcl.predict("runs/own", image)


def test_an_update_tests_on_nothing_that_the_old_run_may_have_learned(tmp_path):
    assert update("runs/own", "old", tmp_path / "again").summary["test_images"] == 0


@pytest.mark.parametrize("suffix", [".html", ".md", ".csv", ".tex", ".parquet"])
def test_they_report(suffix, tmp_path):
    comparison = distcl.report([*(f"runs/{name}" for name in ANSWERS), "runs/sweep"], tmp_path / f"report{suffix}")
    stored = [json.loads(Path(f"runs/{name}/summary.json").read_text())["final_accuracy"] for name in ANSWERS]
    records = comparison.records()
    assert set(stored) <= {record["final_accuracy"] for record in records} and len(records) == len(ANSWERS) + 1
    assert [record["seeds"] for record in records if record["run"] == "tiny"] == [2]


def test_a_forgetting_without_data_becomes_null():
    stored = json.loads(Path("runs/own/summary.json").read_text())
    stored["validation"]["forgetting"] = 0.0  # as a run of one task had it
    assert upgrade_summary(stored)["validation"]["forgetting"] is None


def test_the_sweep_resumes(tmp_path):
    sweep = shutil.copytree("runs/sweep", tmp_path / "sweep")
    (sweep / "tiny_seed=1/summary.json").unlink()
    resumed, stored = distcl.resume(sweep, progress=False), distcl.report("runs/sweep")
    assert not resumed.failures
    assert resumed.comparison.records()[0]["final_accuracy"] == stored.records()[0]["final_accuracy"]


def test_the_interrupted_run_keeps_its_finished_task_and_its_progress(tmp_path):
    run = shutil.copytree("runs/interrupted", tmp_path / "run")
    with pytest.raises(distcl.InputError, match="not finished"):
        distcl.load(run)
    before = state_of(run)
    summary, whole = distcl.resume(run, progress=False).summary, RunFolder("runs/evocl").summary()
    assert "resuming with 1 of 3" in log_of(run) and log_of(run).count("task 0: 257 images") == 1
    np.testing.assert_equal(state_of(run)["probes/0"], before["probes/0"])
    assert summary["accuracy_matrix"][0] == whole["accuracy_matrix"][0]
    # Another kind of CPU rounds differently.
    assert summary["final_accuracy"] == pytest.approx(whole["final_accuracy"], abs=0.05)


def test_an_interrupted_run_on_own_data_keeps_its_hold_outs(tmp_path):
    run = shutil.copytree("runs/interrupted-own", tmp_path / "run")
    summary = distcl.resume(run, ["data.source=./old"], progress=False).summary
    assert "resuming with 1 of 2" in log_of(run)
    assert [sum(row) for row in summary["confusion_matrix"]] == [4] * 4


def test_a_damaged_run_is_refused_and_repaired(tmp_path):
    run = shutil.copytree("runs/fecam", tmp_path / "run")
    max(run.glob("checkpoints/*.json")).unlink()
    with pytest.raises(distcl.InputError, match="missing or damaged"):
        distcl.load(run)
    distcl.resume(run, progress=False)
    assert np.mean([a.label == b[1] for a, b in zip(distcl.predict(run, "inbox"), ANSWERS["fecam"]["rows"])]) > 0.95
