"""What a user sees before and during a run."""

import itertools
import logging

import pytest

import distcl
from distcl.engine.dry_run import Cost, _seconds
from distcl.engine.progress import RunProgress
from distcl.reporting import trackers
from distcl.training import dry
from distcl.training.loop import Loop
from tests.helpers import HEADLINE, log_of, run, tiny


def test_a_live_run_reports_what_it_has_so_far(data, reference, tmp_path, every_checkpoint):
    seen, finished = [], reference("lda")

    def look(report):
        seen.append(distcl.report([tmp_path, finished]))

    summary = distcl.run(tiny("finetune", data), out=tmp_path, progress=False, on_task_end=look).summary
    assert [each.records()[1]["final_accuracy"] for each in seen] == summary["incremental_accuracy"]
    done, live = seen[1].tables
    assert "unfinished" not in done and "4 classes in 2 tasks so far (unfinished)" in live


def test_the_run_s_progress_moves_inside_tasks(monkeypatch, caplog):
    now = [0]
    monkeypatch.setattr("distcl.engine.progress.time.monotonic", lambda: now[0])
    progress = RunProgress(1, 5)
    with caplog.at_level(logging.INFO, "distcl"):
        now[0] = 10
        progress.note(30)
        now[0] = 60
        progress.finish_task()
        now[0] = 90
        progress.note(1)
    assert [record.progress for record in caplog.records] == [(1.25, 5, 30 + 3 * 40), (2.5, 5, 30 + 2 * 60)]


LONG = {
    "evocl": ["method.generations=1000000"],
    "seed": ["method.train.epochs=1000000"],
    "esgr": ["method.generator.iterations=1000000"],
    "cleas": ["method.first_steps=1000000", "method.candidates=400"],
}


@pytest.mark.parametrize("method", HEADLINE)
def test_a_dry_run_cuts_long_work_short_and_writes_nothing(method, data, tmp_path, monkeypatch):
    monkeypatch.setattr(dry, "TIMED_SECONDS", 0.02)
    monkeypatch.chdir(tmp_path)
    forecast = distcl.run(tiny(method, data), LONG[method], dry_run=True, progress=False)
    assert [task.classes for task in forecast.tasks] == [["0", "1"], ["2", "3"], ["4", "5"]]
    assert forecast.seconds > 100 and forecast.memory["the images"] == 180 * 64
    assert "working in this process" in str(forecast) and not list(tmp_path.iterdir())


def test_a_dry_run_reads_few_images_of_a_slow_data_set(data, trunk, monkeypatch):
    from distcl.engine.reading import Reader

    counts, read = [], Reader.read

    def counting(self, shard):
        counts.append(len(shard))
        return read(self, shard)

    counting.__name__ = "read"
    monkeypatch.setattr(Reader, "read", counting)
    forecast = distcl.run(tiny("lda", data), trunk, dry_run=True, progress=False)
    assert sum(counts) == 33 and 100 < sum(task.images for task in forecast.tasks) < 160


def test_skipped_steps_are_counted_at_the_measured_pace(monkeypatch):
    import torch

    class Ticking(Loop):
        steps = 1000

        def step(self, index):
            now[0] += 50 if index == 0 else 2
            return torch.zeros(())

        def result(self):
            return self.done

    now = [0]
    monkeypatch.setattr("distcl.training.loop.time.monotonic", lambda: now[0])
    finished, left = Ticking(torch.device("cpu"), (0, 0, "")).cut_short(10)
    assert (finished.result, left) == (7, 2 * 993)
    costs = [Cost(1, 10, [30, 30])] * 4
    assert [_seconds(costs, workers) for workers in (1, 2, 100)] == [4 + 280, 4 + 140, 4 + 40 + 30]


def test_a_tracker_that_fails_does_not_cost_the_run(data, tmp_path, monkeypatch):
    calls = itertools.count()
    monkeypatch.setattr(trackers.TensorBoard, "log", lambda *_: 1 / (next(calls) - 1))
    assert run(tiny("lda", data), tmp_path, "tensorboard=true").summary["final_accuracy"] > 0.5
    assert log_of(tmp_path).count("tensorboard failed") == 1 and next(calls) == 3
