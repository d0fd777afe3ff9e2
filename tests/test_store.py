import errno
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import distcl
from distcl.engine.metrics import accuracy_figures
from distcl.store import lease
from distcl.store.checkpoints import Checkpoints
from distcl.store.migrations import FORMAT
from distcl.store.run_folder import RunFolder
from tests import test_large_data
from tests.helpers import ROOT, digits, needs_namespaces, run, tiny, weights


def saved_three_times(path):
    (folder := RunFolder(path)).make("checkpoints")
    checkpoints, constant = Checkpoints(folder), {"w": np.arange(3)}
    for step in range(3):
        checkpoints.save({"constant": constant, "step": [step, np.float32([step])]})
    return folder


def test_two_checkpoints_are_kept_and_share_what_did_not_change(tmp_path):
    folder = saved_three_times(tmp_path)
    assert sorted(Path(name).suffix for name in folder.list("checkpoints")) == [".json"] * 2 + [".safetensors"] * 3
    assert Checkpoints(folder).load()["step"][0] == 2


@pytest.mark.parametrize("damage", ["flip", "cut", "delete", "manifest"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(damage, tmp_path):
    folder, manifest = saved_three_times(tmp_path), tmp_path / "checkpoints/000003.json"
    file = manifest if damage == "manifest" else manifest.with_name(json.loads(manifest.read_text())["parts"]["step"])
    file.unlink() if damage == "delete" else file.write_bytes(file.read_bytes()[:-4] + b"abcd" * (damage == "flip"))
    assert Checkpoints(folder).load()["step"][0] == 1


def test_a_checkpoint_that_cannot_be_read_just_now_is_not_taken_for_damaged(tmp_path, monkeypatch):
    folder, read = saved_three_times(tmp_path), RunFolder.read

    def flaky(self, name):
        if name.endswith("3.json"):
            raise OSError(errno.ESTALE, "Stale file handle")
        return read(self, name)

    monkeypatch.setattr(RunFolder, "read", flaky)
    with pytest.raises(OSError, match="Stale"):
        Checkpoints(folder).load()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_disk_without_locks_admits_one_writer_and_outlives_a_dead_host(code, data, reference, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    expected = weights(reference("finetune"))
    monkeypatch.setattr("fcntl.flock", refuse)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.2)
    result = run(tiny("finetune", data), tmp_path)
    (tmp_path / "summary.json").unlink()
    with RunFolder(result).locked(), pytest.raises(distcl.InputError, match="another process"):
        distcl.resume(result)
    (tmp_path / "checkpoints/lock").write_text("4711\na-dead-host\n")
    assert weights(distcl.resume(result, progress=False)) == expected


def test_a_writer_that_has_lost_its_lease_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("distcl.store.folder.has_locks", lambda _: False)
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)
    folder = saved_three_times(tmp_path)
    with folder.locked():
        (tmp_path / "checkpoints/lock").write_text("another")
        for change in (Checkpoints(folder).prune, lambda: folder.write("summary.json", b"")):
            with pytest.raises(distcl.DistclError, match="taken over"):
                change()
    assert Checkpoints(folder).load()["step"][0] == 2 and (tmp_path / "checkpoints/lock").read_text() == "another"


def test_a_newer_format_is_refused(tmp_path):
    folder = saved_three_times(tmp_path)
    folder.write_json("checkpoints/000004.json", {"format": FORMAT + 1})
    with pytest.raises(distcl.InputError, match="upgrade distcl"):
        Checkpoints(folder).load()


def test_nothing_is_overwritten(data, reference, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out, message in (
        (reference("finetune"), "already holds a run"),
        (tmp_path, "not empty"),
        (tmp_path / "notes.txt", "is a file"),
    ):
        with pytest.raises(distcl.InputError, match=message):
            run(tiny("finetune", data), out)
    assert (tmp_path / "notes.txt").read_text() == "mine" and distcl.load(reference("finetune")).classes
    with pytest.raises(distcl.InputError, match="not a run folder"):
        distcl.resume(tmp_path)


def test_resuming_takes_the_same_data_one_writer_and_cluster_keys_only(tmp_path):
    images, labels = digits()
    np.savez(tmp_path / "a.npz", x=images, y=labels)
    result = run(tiny("finetune", tmp_path / "a.npz"), tmp_path / "run")
    (tmp_path / "run/summary.json").unlink()
    with pytest.raises(distcl.InputError, match="only cluster"):
        distcl.resume(result, ["seed=1"])
    with RunFolder(result).locked(), pytest.raises(distcl.InputError, match="another process"):
        distcl.resume(result)
    np.savez(tmp_path / "a.npz", x=images[::-1], y=labels)
    with pytest.raises(distcl.InputError, match="not the data that this run began with"):
        distcl.resume(result)


def test_a_diverging_network_stops_at_once(data, tmp_path):
    with pytest.raises(distcl.DistclError, match=r"in task 0, classifier, step [12];"):
        run(tiny("finetune", data), tmp_path, "method.train.lr=1e30")


def test_the_summary_s_figures_on_a_worked_example():
    figures = accuracy_figures([[[[8, 10]]], [[[9, 10]], [[30, 30]]], [[[5, 10]], [[24, 30]], [[1, 10]]]])
    assert figures["accuracy_matrix"] == [[0.8], [0.9, 1], [0.5, 0.8, 0.1]]
    assert figures["final_accuracy"] == 0.6
    assert figures["average_incremental_accuracy"] == pytest.approx((0.8 + 39 / 40 + 0.6) / 3)
    assert figures["forgetting"] == pytest.approx((0.4 + 0.2) / 2)


def test_a_lease_admits_one_writer_and_outlives_a_dead_one(monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)
    file = [b""]
    first, second = (lease.Lease("f", lambda: file[0], lambda content: file.__setitem__(0, content)) for _ in range(2))
    first.acquire()
    with pytest.raises(distcl.InputError, match="another process"):
        second.acquire()
    first._released.set()  # it stops beating, as if dead
    second.acquire()
    with pytest.raises(distcl.DistclError, match="taken over"):
        first.check()
    second.release()
    assert file == [b""]


def through_s3(data, local, scratch):
    """Kills a run in a bucket, resumes it, updates it, and sweeps beside it."""
    from moto.server import ThreadedMotoServer
    from pyarrow import fs

    from distcl.methods.baselines.bounds import Finetune

    (server := ThreadedMotoServer("127.0.0.1", 9000, verbose=False)).start()
    fs.S3FileSystem(endpoint_override="http://127.0.0.1:9000", allow_bucket_creation=True).create_dir("bucket")
    lease.BEAT_SECONDS, learn = 0.3, Finetune.learn
    Finetune.learn = lambda self, task, work: 1 / 0 if task.index else learn(self, task, work)
    with pytest.raises(ZeroDivisionError):
        run(tiny("finetune", data), "s3://bucket/run")
    Finetune.learn, folder = learn, RunFolder("s3://bucket/run")
    folder.write(folder.lock_name, b"a driver that died")

    def learn_in_an_outage(self, task, work):
        if task.index == 1:  # for longer than Arrow itself tries
            server.stop()
            threading.Timer(9, ThreadedMotoServer("127.0.0.1", 9000, verbose=False).start).start()
        learn(self, task, work)

    Finetune.learn = learn_in_an_outage
    assert weights(distcl.resume("s3://bucket/run", progress=False)) == weights(local)
    Finetune.learn = learn
    assert b"does not answer" in folder.read("log.txt") and b"damaged" not in folder.read("log.txt")
    with pytest.raises(distcl.InputError, match="no-bucket"):
        run(tiny("finetune", data), "s3://no-bucket/run")
    assert b"resuming with 1 of 3" in folder.read("log.txt") and b"ZeroDivisionError" in folder.read("log.txt")
    with pytest.raises(distcl.InputError, match="already holds a run"):
        run(tiny("finetune", data), "s3://bucket/run")
    assert len(distcl.load(distcl.update("s3://bucket/run", data, out="s3://bucket/more", progress=False)).classes) == 6
    assert not distcl.sweep("fecam-digits", ["cluster.workers=0"], out="s3://bucket/sweep", progress=False).failures
    assert len(distcl.report(["s3://bucket/sweep", "s3://bucket/run"]).rows) == 2
    test_large_data.through_s3(Path(scratch))


@needs_namespaces
def test_a_run_lives_in_an_object_store(data, reference, tmp_path):
    keys = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b", "AWS_DEFAULT_REGION": "us-east-1"}
    keys |= {"AWS_ENDPOINT_URL": "http://127.0.0.1:9000", "AWS_EC2_METADATA_DISABLED": "true", "no_proxy": "*"}
    code = "import sys, tests.test_store as t; t.through_s3(*sys.argv[1:])"
    command = [ROOT / "tests/bin/sealed", sys.executable, "-c", code, data, reference("finetune").path, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | keys)
    assert done.returncode == 0, done.stderr[-3000:]
