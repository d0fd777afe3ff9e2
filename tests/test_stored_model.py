"""A stored model is whole or refused, carries what it depends on, is what was tested, and runs no code unasked."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import distcl
from distcl.models.pretrained import TimmTrunk
from distcl.models.trunk import Trunk
from distcl.store.checkpoints import Checkpoints
from tests.helpers import cli, digits, learn, run, state_of, tiny, update, weights

IMAGES, LABELS = digits()

IN_PLACE = """
import numpy as np

from distcl.methods.base import Method
from distcl.settings import MethodConfig


class Config(MethodConfig):
    entry: str = "array"


class Means(Method[Config]):
    def learn(self, task, work):
        means = self.state.setdefault("means", np.full((10, 64), 1e4))
        for label in task.classes:
            means[label] = task.train.of_class(label).images.mean(0).ravel()
            work.save("label", label)
        self.state.setdefault("seen", []).append(np.int64(len(task.classes)))
        self.state["odd"] = {"array": means, "set": {1}, "key": {1: 2}}[self.config.entry]

    def scores(self, images, task):
        means = self.state["means"][: sum(self.state["seen"])]
        return -np.square(images.images.reshape(-1, 1, 64) - means).sum(2)
"""


def manifest_of(run):
    (manifest,) = Path(run).glob("checkpoints/*.json")
    return manifest


def part(name):
    return lambda run: Path(run, "checkpoints", json.loads(manifest_of(run).read_text())["parts"][name])


DAMAGE = {
    "manifest gone": lambda run: manifest_of(run).unlink(),
    "manifest cut": lambda run: manifest_of(run).write_text(manifest_of(run).read_text()[:50]),
    "model gone": lambda run: part("model/readout")(run).unlink(),
    "model changed": lambda run: part("model/readout")(run).write_bytes(
        b"\1" + part("model/readout")(run).read_bytes()
    ),
    "config gone": lambda run: part("config")(run).unlink(),
    "checkpoints gone": lambda run: shutil.rmtree(run / "checkpoints"),
    "summary empty": lambda run: (run / "summary.json").write_text("{}"),
    "summary a list": lambda run: (run / "summary.json").write_text("[" * 100_000),
    "unfinished": lambda run: (run / "summary.json").unlink(),
}


@pytest.fixture(scope="module")
def updated(reference, tmp_path_factory):
    root = tmp_path_factory.mktemp("updated")
    images, labels = digits(8)
    np.savez(root / "new.npz", x=images[labels > 5], y=labels[labels > 5])
    return update(reference("fecam"), root / "new.npz", root / "run")


@pytest.mark.parametrize("kind", ["run", "update"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_run_is_refused_and_resume_repairs_it(kind, damage, data, reference, updated, tmp_path):
    whole = reference("fecam") if kind == "run" else updated
    DAMAGE[damage](copy := shutil.copytree(whole, tmp_path / "run"))
    for verb in (
        lambda: distcl.predict(copy, IMAGES),
        lambda: distcl.evaluate(copy, data),
        lambda: distcl.export(copy, tmp_path / "m.onnx"),
        lambda: update(copy, data, tmp_path / "next"),
    ):
        with pytest.raises(distcl.InputError, match="`distcl resume`"):
            verb()
    assert distcl.resume(copy, progress=False).summary["accuracy_matrix"] == whole.summary["accuracy_matrix"]
    assert weights(copy) == weights(whole) and distcl.predict(copy, IMAGES) == distcl.predict(whole, IMAGES)


def test_a_repair_from_other_data_is_refused_and_costs_nothing(tmp_path):
    np.savez(tmp_path / "a.npz", x=IMAGES, y=LABELS)
    result = learn(tmp_path / "a.npz", tmp_path / "run")
    manifest_of(result).unlink()
    np.savez(tmp_path / "a.npz", x=255 - IMAGES, y=LABELS)
    with pytest.raises(distcl.InputError, match="not the data that this run began with"):
        distcl.resume(result, progress=False)
    assert distcl.report(result).rows


@pytest.mark.parametrize("name", ["summary.json", "sweep.json"])
def test_an_emptied_file_is_named_in_a_report(name, reference, tmp_path):
    (shutil.copytree(reference("fecam"), tmp_path / "run") / name).write_text("{}")
    with pytest.raises(distcl.InputError, match=f"{name} is damaged"):
        distcl.report(tmp_path / "run")


def test_a_finished_run_holds_its_final_model_alone(reference, updated):
    for each in (reference("fecam"), updated):
        listed = json.loads(manifest_of(each).read_text())["parts"].values()
        assert {path.name for path in Path(each).glob("checkpoints/*.safetensors")} == set(listed)


def test_an_edited_config_changes_no_answer(data, tmp_path):
    result = run(tiny("finetune", data), tmp_path / "run", "scenario.kind=permuted")
    before, file = distcl.predict(result, IMAGES, task=2), tmp_path / "run/config.yaml"
    file.write_text(file.read_text().replace("seed: 0", "seed: 5").replace("latent: 12", "latent: 3"))
    assert distcl.predict(result, IMAGES, task=2) == before
    assert distcl.report(result).rows[0].entries[0].config["seed"] == 0
    with pytest.raises(distcl.InputError, match="was edited: set seed back to 0"):
        update(result, data, tmp_path / "next")
    (tmp_path / "run/summary.json").unlink()
    with pytest.raises(distcl.InputError, match="was edited: set seed back to 0"):
        distcl.resume(result)


@pytest.mark.parametrize("change", ["seed=5", "method.latent=3", "scenario.kind=task", "data.image_size=4"])
def test_a_stored_model_takes_no_other_settings(change, data, reference):
    with pytest.raises(distcl.InputError, match="can change for a stored model"):
        distcl.evaluate(reference("fecam"), data, [change])
    with pytest.raises(distcl.InputError, match="can change for a stored model"):
        distcl.predict(reference("fecam"), IMAGES, overrides=[change])


def test_known_classes_cannot_update_a_task_scenario(data, tmp_path):
    with pytest.raises(distcl.InputError, match="a class belongs to one task"):
        update(run(tiny("fecam", data), tmp_path / "run", "scenario.kind=task"), data, tmp_path / "next")


@pytest.fixture
def in_place(data, tmp_path, monkeypatch):
    (tmp_path / "in_place.py").write_text(IN_PLACE)
    monkeypatch.chdir(tmp_path)
    return tiny("fecam", data) | {"method": {"name": "in_place:Means"}}


def test_a_method_that_changes_its_state_in_place_is_stored_as_it_was_tested(in_place, every_checkpoint, monkeypatch):
    result = run(in_place, "whole", "data.source=digits")
    assert distcl.evaluate(result, "digits", trust_code=True)["accuracy"] == result.summary["final_accuracy"] > 0.8

    save = Checkpoints.save

    def save_and_stop(self, parts):
        save(self, parts)
        assert "work/1/label" not in parts

    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(Checkpoints, "save", save_and_stop)
        run(in_place, "stopped", "data.source=digits", "cluster.checkpoint_seconds=0")
    assert weights(distcl.resume("stopped", progress=False, trust_code=True)) == weights(result)


@pytest.mark.parametrize(("entry", "message"), [("set", "a set cannot be stored"), ("key", "would come back as text")])
def test_a_state_that_cannot_be_stored_is_refused(entry, message, in_place):
    with pytest.raises(distcl.InputError, match=message):
        run(in_place, "run", f"method.entry={entry}")


def test_somebody_s_run_imports_nothing_without_trust(in_place, data, tmp_path):
    distcl.sweep(written(in_place, tmp_path), {"seed": 1}, out="sweep", progress=False)
    run(in_place, "run")
    (tmp_path / "in_place.py").write_text("open('imported', 'w')\n" + IN_PLACE)
    shutil.copytree("run", "unfinished", ignore=shutil.ignore_patterns("summary.json"))
    for command in (
        ["predict", "run", "x.png"],
        ["evaluate", "run", data],
        ["export", "run", "--output", "m.onnx"],
        ["update", "run", data, "--out", "next"],
        ["resume", "unfinished"],
        ["resume", "sweep"],
    ):
        done = cli(*command)
        assert done.returncode == 2 and "--trust-code" in done.stderr
    assert cli("report", "run", "sweep").stdout.count("in_place:Means") == 1 and not Path("imported").exists()
    assert cli("evaluate", "run", data, "--trust-code").returncode == 0 and Path("imported").exists()


def test_a_dotted_key_cannot_hide_the_code(reference, tmp_path, monkeypatch):
    run = shutil.copytree(reference("fecam"), tmp_path / "run", ignore=shutil.ignore_patterns("*.json"))
    (run / "config.yaml").write_text("method: {name: 'hidden:X'}\nmethod.name: fecam")
    monkeypatch.setattr("distcl.settings.config.import_own", None)
    with pytest.raises(distcl.InputError, match="--trust-code"):
        distcl.resume(run)


def test_another_run_s_checkpoint_is_refused_and_a_lost_config_is_not_needed(data, reference, tmp_path):
    other = run(tiny("fecam", data), tmp_path / "other", "seed=1")
    (tmp_path / "other/config.yaml").unlink()
    assert distcl.load(other).config.seed == 1
    shutil.rmtree(tmp_path / "other/checkpoints")
    shutil.copytree(Path(reference("fecam"), "checkpoints"), tmp_path / "other/checkpoints")
    with pytest.raises(distcl.InputError, match="missing or damaged"):
        distcl.load(other)


def written(config, folder):
    (folder / "mine.yaml").write_text(json.dumps(config))
    return folder / "mine.yaml"


def test_workers_import_nothing_from_somebody_s_folder(reference, tmp_path):
    run = shutil.copytree(reference("finetune"), tmp_path / "run", ignore=shutil.ignore_patterns("*.json"))
    for module in ("torch", "yaml"):
        (run / f"{module}.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    # Ray's sockets cannot lie below a path this long.
    (temporary := tmp_path / ("t" * 65)).mkdir()
    command = [Path(sys.executable).with_name("distcl"), "resume", ".", "cluster.workers=1"]
    done = subprocess.run(command, cwd=run, capture_output=True, text=True, env=os.environ | {"TMPDIR": str(temporary)})
    assert done.returncode == 0, done.stderr
    assert not (tmp_path / "imported").exists() and weights(run) == weights(reference("finetune"))


@pytest.mark.parametrize("change", [{"name": "hf-hub:somebody/model"}, {"options": {"checkpoint_path": "theirs.pth"}}])
def test_a_stored_trunk_cannot_make_timm_fetch_anything(change, inputs, trunk, tmp_path, monkeypatch):
    stored = state_of(run("photos", tmp_path, f"data.source={inputs / 'clean'}", *trunk))["network/trunk"]
    monkeypatch.setattr("timm.create_model", None)
    with pytest.raises(distcl.InputError, match="not a plain model"):
        TimmTrunk(Trunk(**stored | change))


@pytest.mark.parametrize("wrap", [np.asarray, Image.fromarray])
def test_a_generator_may_refill_one_image(wrap, reference):
    def camera():
        frame = wrap(IMAGES[0].copy())
        for image in IMAGES:
            if isinstance(frame, np.ndarray):
                frame[:] = image
            else:
                frame.paste(Image.fromarray(image))
            yield frame

    expected = distcl.predict(reference("lda"), IMAGES)
    assert len({each.label for each in expected}) == 6 and distcl.predict(reference("lda"), camera()) == expected


def test_a_rename_keeps_the_pictures(reference, tmp_path):
    renamed = distcl.edit(reference("esgr"), out=tmp_path / "renamed", rename={"0": "zero"})
    assert Path(renamed, "samples.png").read_bytes() == Path(reference("esgr"), "samples.png").read_bytes()
