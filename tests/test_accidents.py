"""A kill at any write, SIGTERM, a full disk and a moved folder lose nothing."""

import errno
import os
import shutil
import signal
import stat
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml

import distcl
from distcl.methods.baselines.bounds import Finetune
from distcl.models.embedder import Embedder
from distcl.store.checkpoints import Checkpoints
from distcl.store.folder import Folder
from distcl.store.run_folder import RunFolder
from tests.helpers import (
    digits,
    log_of,
    needs_namespaces,
    run,
    schedule_in_this_process,
    tiny,
    update,
    wait_for,
    weights,
)

pytestmark = pytest.mark.usefixtures("every_checkpoint")

IMAGES, LABELS = digits()
EVERY_STEP = "cluster.checkpoint_seconds=0"


def contents(folder):
    paths = [path for path in folder.rglob("*") if path.name != "log.txt"] + [folder] * folder.exists()
    return frozenset((path.relative_to(folder), path.read_bytes() if path.is_file() else None) for path in paths)


@contextmanager
def states_of(folder):
    """Notes what a kill would leave of `folder`, before and after every change to a file or a folder."""
    states = {}

    def watched(change):
        def call(*arguments, **options):
            states[contents(folder)] = None
            try:
                return change(*arguments, **options)
            finally:
                states[contents(folder)] = None

        return call

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in ((os, "fsync"), (os, "replace"), (os, "mkdir"), (os, "unlink"), (Folder, "delete")):
            patch.setattr(owner, name, watched(getattr(owner, name)))
        yield states


def restore(state, folder):
    """A file that was being written is there in half."""
    shutil.rmtree(folder, ignore_errors=True)
    for path, content in sorted(state, key=lambda entry: entry[0]):
        if content is None:
            (folder / path).mkdir()
        else:
            (folder / path).write_bytes(content[: len(content) // 2] if path.suffix == ".partial" else content)


def recover_from_every_write(command, folder, result_of=weights):
    """Returns how many states there were."""
    with states_of(folder) as states:
        command()
    expected = result_of(folder)
    for state in states:
        restore(state, folder)
        if not (folder / "summary.json").exists():
            with pytest.raises(distcl.InputError):
                distcl.load(folder)
        begun = any((folder / name).exists() for name in ("config.yaml", "sweep.json"))
        distcl.resume(folder, progress=False) if begun else command()
        assert result_of(folder) == expected
    return len(states)


def finished(folder):
    summary = RunFolder(folder).summary()
    names = {path.name for path in Path(folder).iterdir()} - {"log.txt"}
    return weights(folder), summary["accuracy_matrix"], names, len(list(Path(folder).glob("checkpoints/*.json")))


def test_a_run_survives_a_kill_at_every_write(data, tmp_path):
    config, changes = tiny("fecam", data, train={"epochs": 1, "batch_size": 32}), [EVERY_STEP, "scenario.tasks=2"]
    assert recover_from_every_write(lambda: run(config, tmp_path / "run", *changes), tmp_path / "run", finished) > 60


def test_an_update_with_a_trunk_survives_a_kill_at_every_write(inputs, trunk, tmp_path):
    first = run("photos", tmp_path / "first", f"data.source={inputs / 'clean'}", *trunk)
    out = tmp_path / "second"
    assert recover_from_every_write(lambda: update(first, inputs / "one-image", out), out, finished) > 30


def test_a_refused_run_survives_a_kill_while_it_clears_its_folder(reference, inputs, tmp_path):
    shutil.copytree(inputs / "two-broken", data := tmp_path / "data")
    with states_of(out := tmp_path / "run") as states, pytest.raises(distcl.InputError, match="these 2 images"):
        update(reference("fecam"), data, out)
    assert not out.exists()
    for broken in data.glob("*/[ab].png"):
        broken.unlink()
    for state in states:
        restore(state, out)
        assert len(update(reference("fecam"), data, out).summary["classes"]) == 9


def test_a_sweep_survives_a_kill_at_every_write(data, tmp_path, monkeypatch):
    monkeypatch.setattr("distcl.engine.sweep_schedule._schedule", schedule_in_this_process)
    monkeypatch.setattr("distcl.reporting.compare.Comparison.html", lambda _: "")
    config, out = tiny("finetune", data, train={"epochs": 1}) | {"scenario": {"tasks": 1}}, tmp_path / "sweep"
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))

    def results(folder):
        return [finished(folder / f"c_seed={seed}") for seed in (0, 1)], (folder / "results.parquet").exists()

    def sweep():
        distcl.sweep(tmp_path / "c.yaml", ["seed=0,1"], out=out, progress=False)

    assert recover_from_every_write(sweep, out, results) > 50


def test_each_rename_is_followed_by_a_sync_of_its_folder(data, tmp_path, monkeypatch):
    events, replace, fsync = [], os.replace, os.fsync
    monkeypatch.setattr(os, "replace", lambda a, b: (replace(a, b), events.append(("rename", Path(b).parent.stat()))))
    monkeypatch.setattr(os, "fsync", lambda file: (fsync(file), events.append(("sync", os.fstat(file)))))
    distcl.report(run(tiny("fecam", data), tmp_path / "run"), tmp_path / "table.md")
    renames = [position for position, (kind, _) in enumerate(events) if kind == "rename"]
    assert len(renames) > 10
    for position in renames:
        before, renamed, after = events[position - 1 : position + 2]
        assert before[0] == after[0] == "sync" and stat.S_ISREG(before[1].st_mode)
        assert after[1].st_ino == renamed[1].st_ino


def test_sigterm_in_python_saves_the_work_in_hand(data, reference, tmp_path, monkeypatch):
    learn = Finetune.learn

    def learn_and_be_stopped(self, task, work):
        learn(self, task, work)
        if task.index == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Finetune, "learn", learn_and_be_stopped)
        run(tiny("finetune", data), tmp_path)
    assert "work/1/classifier" in Checkpoints(RunFolder(tmp_path)).load()
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    assert weights(distcl.resume(tmp_path, progress=False)) == weights(reference("finetune"))


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGKILL])
def test_a_sweep_s_runs_stop_with_it(sent, data, tmp_path):
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(tiny("evocl", data, generations=10**6)))
    command = [sys.executable, "-m", "distcl", "sweep", tmp_path / "c.yaml", "--out", tmp_path / "sweep"]
    sweep, member = psutil.Popen(command, stderr=subprocess.PIPE), tmp_path / "sweep/c"
    wait_for(lambda: "task 1:" in log_of(member))
    (child,) = sweep.children()
    try:
        sweep.send_signal(sent)
        assert b"Traceback" not in sweep.communicate()[1]
        wait_for(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, 20)
    finally:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    assert ("saved a checkpoint" in log_of(member)) == (sent == signal.SIGTERM)


@pytest.mark.parametrize("again", ["resume", "the same command"])
def test_all_broken_images_are_named_at_once_and_no_feature_is_computed_twice(
    again, inputs, trunk, tmp_path, monkeypatch
):
    embed, counts = Embedder.embed, []
    monkeypatch.setattr(Embedder, "embed", lambda self, images: counts.append(len(images)) or embed(self, images))
    monkeypatch.chdir(tmp_path)
    data = shutil.copytree(inputs / "two-broken", tmp_path / "data")
    (data / "ring/0cut.png").write_bytes((data / "ring/0.png").read_bytes()[:70])
    with pytest.raises(distcl.InputError, match=r"(?s)box/a.png.*line/b.png.*ring/0cut.png"):
        run("photos", None, f"data.source={data}", *trunk)
    computed = sum(counts)
    for name in ("box/a.png", "line/b.png", "ring/0cut.png"):
        (data / name).unlink()
    result = distcl.resume("runs/photos") if again == "resume" else run("photos", None, f"data.source={data}", *trunk)
    assert result.path == "runs/photos" and sum(counts) == computed > 50 and not Path(result, "cache").exists()


def test_a_full_disk_leaves_the_old_output(reference, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    result, output = reference("fecam"), tmp_path / "table.csv"
    output.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(distcl.DistclError, match="No space left"):
        distcl.report(result, output)
    assert output.read_text() == "old" and list(tmp_path.iterdir()) == [output]


@needs_namespaces
def test_a_full_disk_and_a_read_only_one_give_a_message_and_the_run_resumes(data, reference, tmp_path):
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(tiny("finetune", data)))
    script = """
        mkdir disk; mount -t tmpfs -o size=48k none disk
        "$0" -m distcl run c.yaml --out disk/run; echo status $?
        mount -o remount,ro disk; "$0" -m distcl resume disk/run; echo status $?
        mount -o remount,rw,size=9m disk; "$0" -m distcl resume disk/run > /dev/full; echo status $?
        cp -r disk/run .
    """
    command = ["unshare", "--mount", "sh", "-c", script, sys.executable]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout.split()[1::2] == ["1", "2", "1"] and "Traceback" not in done.stderr, done.stderr
    assert "resuming with 1 of 3" in done.stderr and weights(tmp_path / "run") == weights(reference("finetune"))


def test_moved_data_is_accepted_if_it_is_the_same(reference, tmp_path, monkeypatch):
    learn = Finetune.learn
    np.savez(tmp_path / "a.npz", x=IMAGES, y=LABELS)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Finetune, "learn", lambda self, task, work: 1 / 0 if task.index else learn(self, task, work))
        run(tiny("finetune", tmp_path / "a.npz"), tmp_path / "run")
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    (tmp_path / "a.npz").rename(tmp_path / "b.npz")
    np.savez(tmp_path / "other.npz", x=255 - IMAGES, y=LABELS)
    with pytest.raises(distcl.InputError, match="not the data that this run began with"):
        distcl.resume(moved, [f"data.source={tmp_path / 'other.npz'}"])
    assert weights(distcl.resume(moved, [f"data.source={tmp_path / 'b.npz'}"])) == weights(reference("finetune"))
    assert "b.npz" in (moved / "config.yaml").read_text()
