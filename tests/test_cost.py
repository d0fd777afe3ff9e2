"""A job that cannot fit is refused before it allocates, and what a run stores and does grows no faster than the job."""

import gzip
import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.lib import format as npy

import distcl
from distcl.common import memory
from distcl.methods.base import Method
from distcl.store.folder import Folder
from tests.helpers import learn, run, tiny, update

GIB = 2**30


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/job/step",
            {
                "job/memory.max": 3 * GIB,
                "job/memory.current": 3 * GIB,
                "job/memory.stat": f"anon 5\ninactive_file {GIB}",
                "job/step/memory.max": "max",
                "job/step/memory.current": 0,
                "job/step/memory.stat": "",
            },
        ),
        (
            "4:memory:/hidden/from/here\n1:cpu:/",
            {
                "memory/memory.limit_in_bytes": 3 * GIB,
                "memory/memory.usage_in_bytes": 2 * GIB,
                "memory/memory.stat": "",
            },
        ),
    ],
)
def test_a_cgroup_s_limit_counts(membership, files, tmp_path, monkeypatch):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n".lstrip())
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    assert memory.available() == GIB


def npz_header(folder):
    header = io.BytesIO()
    npy.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (10**6, 1000, 1000)})
    with zipfile.ZipFile(folder / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    return [f"data.source={folder / 'a.npz'}"]


def idx_header(folder):
    for name in ("images-idx3", "labels-idx1"):
        header = bytes([0, 0, 8, 3]) + np.array([10**6, 1000, 1000], ">u4").tobytes()
        (folder / f"{name}.gz").write_bytes(gzip.compress(header))
    return [f"data.source={folder}"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda _: ["method.latent=10000000"], "lower method.latent"),
        (lambda _: ["data.image_size=1024", "data.channels=3", "scenario.tasks=1"], "1024 pixels would take 3.8 GiB"),
        (npz_header, "931.3 GiB of memory, but 2.0 GiB is available"),
        (idx_header, "931.3 GiB"),
    ],
)
def test_what_cannot_fit_is_refused_before_anything_is_decoded(changes, message, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "available", lambda: 2 * GIB)
    monkeypatch.setattr("distcl.engine.launch.decode_all", None)
    with pytest.raises(distcl.InputError, match=message):
        run(tiny("fecam", "digits"), tmp_path / "run", *changes(tmp_path))


def classes(path, count, first=0):
    """Five images a class, each near its class's own pattern."""
    rng = np.random.default_rng(first)
    images = rng.integers(0, 240, (count, 1, 8, 8)) + rng.integers(0, 16, (count, 5, 8, 8))
    np.savez(path, x=images.reshape(-1, 8, 8).astype(np.uint8), y=np.arange(first, first + count).repeat(5))
    return path


@pytest.mark.plots
def test_a_run_s_files_grow_with_the_classes_and_not_with_their_square(tmp_path):
    result = learn(classes(tmp_path / "a.npz", 3000), tmp_path / "run", "method.latent=16")
    assert result.summary["confusion_matrix"] is None
    cells = np.array(result.summary["confusion"])
    assert cells[cells[:, 0] == cells[:, 1], 2].sum() / cells[:, 2].sum() == result.summary["final_accuracy"] > 0.9
    assert max(Path(result, name).stat().st_size for name in ("summary.json", "report.html")) < 200_000


def test_many_small_tasks_are_tested_in_few_calls(tmp_path, monkeypatch):
    predict, calls = Method.predict, []
    monkeypatch.setattr(Method, "predict", lambda *arguments: calls.append(1) or predict(*arguments))
    result = learn(classes(tmp_path / "a.npz", 80), tmp_path / "run", "scenario.tasks=40", "method.latent=16")
    assert len(calls) <= 3 * 40 and result.summary["final_accuracy"] > 0.9


def test_an_update_writes_as_many_files_however_many_came_before(tmp_path, monkeypatch):
    write, counts = Folder.write, []
    last = learn(classes(tmp_path / "a.npz", 2), tmp_path / "0")
    monkeypatch.setattr(Folder, "write", lambda *arguments: counts.append(step) or write(*arguments))
    for step in range(1, 8):
        last = update(last, classes(tmp_path / "a.npz", 1, step + 1), tmp_path / str(step))
    assert counts.count(7) == counts.count(2) > 0
