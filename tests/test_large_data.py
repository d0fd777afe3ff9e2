"""Data that stays encoded: it gives the same model, and only the task at hand is ever decoded."""

import gc
import io
import shutil
import tracemalloc
import weakref

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from pyarrow import fs

import distcl
from distcl.data import scenarios, split, spool
from distcl.data.encoded import Encoded
from distcl.data.formats import Request
from distcl.data.sources import open_source
from distcl.engine.driver import Driver
from distcl.settings import DataConfig, registered_methods
from tests.helpers import digits, encoded, run, tiny, weights, write_folders

IMAGES, LABELS = digits()


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("folders"), IMAGES, LABELS)


@pytest.fixture
def never_in_memory(monkeypatch):
    monkeypatch.setattr(scenarios, "IN_MEMORY_BYTES", 0)


@pytest.mark.parametrize("method", registered_methods())
def test_encoded_images_give_the_same_model(method, folders, reference, never_in_memory, tmp_path, monkeypatch):
    decode, decoded = Encoded.decode, []
    monkeypatch.setattr(Encoded, "decode", lambda self: decoded.append(1) or decode(self))
    result = run(tiny(method, folders), tmp_path)
    assert decoded and weights(result) == weights(reference(method))
    for key in ("accuracy_matrix", "data_hash"):
        assert result.summary[key] == reference(method).summary[key]


def test_distorted_tasks_stay_encoded_and_can_be_joined(data, folders, never_in_memory, tmp_path):
    in_memory, from_files = (
        run(tiny("joint", source), tmp_path / source.name, "scenario.kind=rotated") for source in (data, folders)
    )
    assert weights(from_files) == weights(in_memory)


def test_nothing_stays_decoded_after_its_task(folders, never_in_memory, tmp_path, monkeypatch):
    images, learn, decoded, alive = split.Split.images.func, Driver.learn, [], []

    def noting(self):
        array = images(self)
        decoded.append(weakref.ref(array))
        return array

    def learn_and_count(self, task, work):
        gc.collect()
        alive.append(sum(len(array) for array in (each() for each in decoded) if array is not None))
        learn(self, task, work)

    monkeypatch.setattr(split.Split.images, "func", noting)
    monkeypatch.setattr(Driver, "learn", learn_and_count)
    run(tiny("lwf", folders), tmp_path)
    assert len(decoded) > 6 and alive == [0, 0, 0]


def test_shards_travel_once_through_real_actors(folders, reference, never_in_memory, local_ray, tmp_path, monkeypatch):
    for_workers, shipped = Encoded.for_workers, []
    monkeypatch.setattr(split, "SHARD_VALUES", 10 * 64)
    monkeypatch.setattr(split.Split, "measure", lambda self: distcl.load(reference("seed")).method.inputs)
    monkeypatch.setattr("distcl.engine.evaluation.LEAST_BATCH", 1)
    monkeypatch.setattr(Encoded, "for_workers", lambda self: shipped.append(self.origin) or for_workers(self))
    result = run(tiny("seed", folders), tmp_path, "cluster.workers=2")
    assert weights(result) == weights(reference("seed"))
    assert len(shipped) == len(set(shipped)) == len(IMAGES)


def test_broken_and_colour_images_are_named_before_any_training(folders, never_in_memory, tmp_path, monkeypatch):
    monkeypatch.setattr(Driver, "learn", None)
    copy = shutil.copytree(folders, tmp_path / "data")
    (copy / "5/cut.png").write_bytes(encoded(IMAGES[0])[:60])
    with pytest.raises(distcl.InputError, match=r"5/cut\.png"):
        run(tiny("finetune", copy), tmp_path / "a")
    Image.new("RGB", (8, 8), "red").save(copy / "5/cut.png")
    with pytest.raises(distcl.InputError, match=r"5/cut\.png is in colour"):
        run(tiny("finetune", copy), tmp_path / "b")


def test_a_file_that_changes_during_a_run_is_refused(folders, never_in_memory, tmp_path, monkeypatch):
    copy, learn = shutil.copytree(folders, tmp_path / "data"), Driver.learn

    def learn_and_overwrite(self, task, work):
        learn(self, task, work)
        (copy / "5/0160.png").write_bytes(encoded(IMAGES[0]))

    monkeypatch.setattr(Driver, "learn", learn_and_overwrite)
    with pytest.raises(distcl.InputError, match=r"0160\.png has changed since the run began"):
        run(tiny("finetune", copy), tmp_path / "run")


def test_parquet_is_read_a_row_group_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 2**16)
    noise = np.random.default_rng(0).integers(0, 256, (400, 128, 128), np.uint8)
    table = pa.table({"image": [{"bytes": encoded(image)} for image in noise], "label": np.arange(400) % 2})
    pq.write_table(table, tmp_path / "train.parquet", row_group_size=20)
    tracemalloc.start()
    pictures = open_source(Request(DataConfig(source=str(tmp_path)))).splits["train"]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < noise.nbytes / 3
    np.testing.assert_array_equal(Image.open(io.BytesIO(pictures.items[333].read())), noise[333])


def through_s3(root):
    """Called inside `test_store`'s sealed process: each layout gives from a bucket what it gives from a disk."""
    write_folders(root / "folders", IMAGES, LABELS)
    (root / "folders/.DS_Store").write_text("x")
    shutil.make_archive(root / "packed", "zip", root / "folders")
    rows = [f"{path.relative_to(root / 'folders')},{path.parent.name}" for path in root.glob("folders/*/*.png")]
    shutil.copytree(root / "folders", root / "listed")
    (root / "listed/labels.csv").write_text("\n".join(["file,label", *rows]))
    pq.write_table(pa.table({"image": list(map(encoded, IMAGES)), "label": LABELS}), root / "shard.parquet")
    np.savez(root / "arrays.npz", x=IMAGES, y=LABELS)
    fs.copy_files(str(root), "s3://bucket/data")

    expected = weights(run(tiny("fecam", root / "folders"), root / "runs/local"))
    for name in ("folders/", "packed.zip", "listed/labels.csv", "shard.parquet", "arrays.npz"):
        result = run(tiny("fecam", f"s3://bucket/data/{name}"), root / "runs" / name)
        assert weights(result) == expected, name
    assert distcl.evaluate(result, "s3://bucket/data/folders") == distcl.evaluate(result, root / "folders")
    with pytest.raises(distcl.InputError, match="s3://bucket/data/nothing does not exist"):
        run(tiny("fecam", "s3://bucket/data/nothing"), root / "runs/nothing")
