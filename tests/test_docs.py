"""Runs the commands in the docs, from a wheel that is installed outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import timm
from safetensors.torch import save_file

from benchmarks import tables
from tests.helpers import ROOT, digits, write_folders


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    root = tmp_path_factory.mktemp("installed")
    shutil.copytree(ROOT, root / "source", ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info"))
    options = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", root / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, root / "source"], check=True)
    shutil.rmtree(root / "source")
    return os.environ | {"PYTHONPATH": str(root / "site"), "PATH": f"{root / 'site/bin'}:{os.environ['PATH']}"}


def blocks(page, language="sh"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def follow(commands, folder, environment):
    done = subprocess.run(["bash", "-ec", commands], capture_output=True, text=True, cwd=folder, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def accuracy(run):
    return json.loads((run / "summary.json").read_text())["final_accuracy"]


def test_the_readme(installed, tmp_path):
    assert str(ROOT) not in follow(
        f"{sys.executable} -c 'import distcl.settings.config as c; print(c.PRESETS)'", tmp_path, installed
    )
    assert "paper/seed-cifar100" in follow(blocks("README.md")[1], tmp_path, installed)
    assert accuracy(tmp_path / "runs/first") > 0.85 and "fecam-digits" in (tmp_path / "report.html").read_text()
    assert blocks("README.md")[2] in blocks("docs/own-data.md")[0]


def test_the_own_data_and_upkeep_pages(installed, tmp_path):
    """With a tiny backbone from a file, so that nothing is downloaded."""
    images, labels = digits(4, 10)
    for name, rows in (
        ("january", labels < 3),
        ("february", labels > 1),
        ("inbox", labels >= 0),
        ("checked", labels >= 0),
    ):
        write_folders(tmp_path / name, images[rows], labels[rows])
    save_file(timm.create_model("test_vit").state_dict(), tmp_path / "w.safetensors")
    first, *rest = blocks("docs/own-data.md")[0].splitlines()
    first += " method.pretrained=test_vit method.pretrained_file=w.safetensors data.image_size=32"
    upkeep = blocks("docs/upkeep.md")[0].replace("kiwi", "0").replace("gala", "1")
    output = follow("\n".join([first, "rm -r january w.safetensors", *rest, upkeep]), tmp_path, installed)
    assert json.loads((tmp_path / "runs/tidy/summary.json").read_text())["classes"] == ["apple", "2", "3"]
    assert float(re.search(r"All images +([\d.]+)%", output)[1]) > 70
    assert len((tmp_path / "labels.csv").read_text().splitlines()) == 41 and (tmp_path / "model.onnx").exists()


def test_the_extending_page(installed, tmp_path):
    method, check, *others = blocks("docs/extending.md", "python")
    (tmp_path / "mine.py").write_text("\n".join([method, *others]))
    (tmp_path / "check.py").write_text(check)
    output = follow("".join(blocks("docs/extending.md")) + f"{sys.executable} check.py", tmp_path, installed)
    assert min(accuracy(run) for run in (tmp_path / "runs").iterdir()) > 0.75 and output.count("passed  ") == 6


def test_the_python_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(blocks("docs/python.md", "python")[0], {})
    first, second = capsys.readouterr().out.splitlines()
    assert first.split() == ["runs/digits", second.split()[-1]]


@pytest.mark.parametrize("page", tables.pages(), ids=lambda page: page.name)
def test_tables_are_current_and_links_lead_somewhere(page):
    text = page.read_text()
    assert tables.filled(text) == text, "run `make docs`"
    assert [link for link in re.findall(r"\]\((?!http)([^)#]+)", text) if not (page.parent / link).exists()] == []
