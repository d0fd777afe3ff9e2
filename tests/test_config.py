import re
import subprocess
import sys
from pathlib import Path

import pytest

import distcl
from distcl.settings.config import load_config, presets, resolve_config
from distcl.settings.parsing import parse_config
from distcl.settings.reference import reference
from tests.helpers import ROOT, cli, tiny

CLEAN = "seed: 3\nscenario:\n  class_order: [no, '007', é]\nmethod:\n  name: evocl\n  sgd_lr: 1e-4\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        f"---\n{CLEAN}cluster:\n\n".encode(),
    ],
)
def test_yaml_as_people_save_it(content, tmp_path):
    (tmp_path / "c.yaml").write_bytes(content)
    config = load_config(tmp_path / "c.yaml")
    assert (config.seed, config.method.sgd_lr, config.scenario.class_order) == (3, 1e-4, ["no", "007", "é"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("method.ofspring=4", "method.ofspring: unknown key; did you mean 'offspring'?"),
        ("method.train.epoch=4", "method.train.epoch: unknown key; did you mean 'epochs'?"),
        ("method.offspring=-1", "method.offspring: should be greater than or equal to 1"),
        ("method.offspring=many", "method.offspring: should be a valid integer"),
        ("method.alpha=nan", "method.alpha: should be a finite number"),
        ("method.name=evocll", "did you mean 'evocl'?"),
        ("method.name=nowhere:Thing", "cannot import nowhere:Thing"),
        ("scenario.kind=permuted", "evocl cannot learn 'permuted'"),
        ("seed.x=1", "seed: should be a valid integer"),
        ("seed", "not KEY=VALUE"),
    ],
)
def test_a_bad_change_names_its_key(change, message):
    with pytest.raises(distcl.InputError, match=re.escape(message)):
        load_config("evocl-digits", [change])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2", "line 2: 'seed' appears twice"),
        ("", "holds no config"),
        pytest.param("a: " + "[" * 2000 + "]" * 2000, "nested too deeply", id="deep"),
        pytest.param(
            "a0: &a0 [x,x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)),
            "aliases",
            id="aliases",
        ),
        ("a: &a [*a]", "recursive"),
        ("? [a]\n: 1", "a key must be a name"),
        ("metod: {name: seed}", "did you mean 'method'"),
    ],
)
def test_a_bad_file_names_its_fault(text, message):
    with pytest.raises(distcl.InputError, match=message):
        resolve_config(parse_config(text.encode(), "c.yaml"))


@pytest.mark.parametrize("name", presets())
def test_a_preset_survives_being_stored(name):
    config = load_config(name)
    assert resolve_config(parse_config(config.to_yaml().encode(), name)) == config


def test_a_change_to_an_aliased_section_leaves_its_twin():
    tree = parse_config(b"method: {name: seed, train: &t {epochs: 7}, finetune: *t}", "c.yaml")
    method = load_config(tree, ["method.train.epochs=1"]).method
    assert (method.train.epochs, method.finetune.epochs) == (1, 7)


def test_a_folder_with_a_data_set_s_name_is_never_mistaken_for_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "digits").mkdir()
    for source, changes in (("fecam-digits", ["data.source=digits"]), (tiny("fecam", "digits"), [])):
        with pytest.raises(distcl.InputError, match=r"write \./digits for the folder"):
            load_config(source, changes)
    for folder in ("./digits", "digits/", Path("digits")):
        assert load_config("fecam-digits", {"data.source": folder}).data.source == str(tmp_path / "digits")
    assert load_config("fecam-digits").data.source == "digits"
    monkeypatch.setenv("DISTCL_DATA", str(tmp_path))
    assert load_config("fecam-digits", ["data.source=digits"]).data.source == "digits"


def test_a_change_keeps_the_rest_of_a_method_s_own_defaults():
    train = load_config({"method": {"name": "seed"}}, ["method.train.epochs=1"]).method.train
    assert (train.epochs, train.optimizer) == (1, "sgd")


@pytest.mark.parametrize(
    "arguments", [["--help"], ["list"], ["run", "evocl-digits", "method.x=1"], ["predict", "nowhere", "x"]]
)
def test_help_and_errors_load_neither_torch_nor_ray(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "distcl", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == (2 if len(arguments) > 1 else 0)
    assert not re.search(r"\| +(torch|ray)$|Traceback", done.stderr, re.MULTILINE)


def test_bad_input_leaves_no_folder(tmp_path):
    done = cli("run", "evocl-digits", "scenario.tasks=11", "--out", tmp_path / "run")
    assert (done.returncode, done.stdout) == (2, "") and "11 tasks need as many classes" in done.stderr
    assert not (tmp_path / "run").exists()


def test_the_reference_is_current():
    assert (ROOT / "docs/configuration.md").read_text() == reference(), "run `make docs`"
