"""Which worker gets which call, and what travels with it. The workers here answer at once, in this process."""

import gc
import pickle
import sys
import threading

import numpy as np
import pytest

from distcl.data.split import Split
from distcl.errors import DistclError
from distcl.methods.rehearsal.config import GeneratorConfig
from distcl.methods.rehearsal.gan import GanTraining
from distcl.runtime.pool import Pool, gather
from distcl.runtime.scheduler import LOST
from distcl.runtime.timeline import MOST_SPANS, Span, Timeline
from distcl.runtime.worker import Worker
from distcl.store.checkpoints import Checkpoints
from distcl.store.serialisation import encode
from distcl.training.workspace import Workspace
from tests.helpers import CPU, run, tiny, weights


class Workers:
    """One worker finishes at a time, the one that began first."""

    def __init__(self, count, dead=(), replaces=False):
        self.dead, self.replaces = dead, replaces
        self.workers, self.running, self.sent = list(range(count)), {}, []
        self.real = [Worker(CPU, 1) for _ in self.workers]

    def send(self, requests, together):
        self.running |= requests
        self.sent += requests.items()

    def receive(self):
        worker = next(iter(self.running))
        if worker in self.dead:
            del self.running[worker]
            self.workers.remove(worker)
            if self.replaces:
                self.workers.append(len(self.real))
                self.real.append(Worker(CPU, 1))
            return [(worker, LOST)]
        return [(worker, self.real[worker].run(self.running.pop(worker)))]


class Total:
    def __init__(self, device):
        self.total = 0

    def add(self, amount):
        self.total += amount

    def read(self, _=None):
        return self.total


def test_a_map_s_cost_for_each_worker_does_not_grow_with_the_workers():
    def lines_for_each_worker(count):
        unit, lines = Pool(Workers(count)).host(Total), []
        unit.map(Total.read, range(count))
        unit.tell(Total.add, 1)

        def trace(frame, event, _):
            lines.append(event)
            return trace

        sys.settrace(trace)
        try:
            assert unit.map(Total.read, range(count)) == [1] * count
        finally:
            sys.settrace(None)
        return len(lines) / count

    assert lines_for_each_worker(256) <= lines_for_each_worker(8)


def test_a_method_may_be_given_by_its_name():
    unit = Pool(Workers(2)).host(Total)
    unit.tell(Total.add, 3)
    assert unit.map("read", range(3)) == [3, 3, 3] and unit.call("read").result() == 3


def test_calls_wait_for_their_home_and_others_pass_them():
    pool = Pool(backend := Workers(3))
    first, second = (pool.host(Total).placed(name) for name in "ab")
    futures = [unit.call(Total.read) for unit in (first, first, first, second)] + [pool.host(Total).call(Total.read)]
    gather(futures)
    assert [worker for worker, _ in backend.sent] == [2, 1, 0, 2, 2]


def test_a_node_s_idle_workers_may_die_together_but_a_call_that_kills_ends_the_run():
    assert Pool(Workers(16, dead=range(12))).host(Total).call(Total.read).result() == 0
    with pytest.raises(DistclError, match=r"5 workers died in Total\.read"):
        Pool(Workers(16, dead=range(100), replaces=True)).host(Total).call(Total.read).result()


def test_low_ranks_go_first_and_workers_forget_what_the_driver_drops():
    pool = Pool(backend := Workers(1))
    units = [pool.host(Total).placed(None, rank=(rank,)) for rank in (2, 0, 1)]
    gather([unit.call(Total.read) for unit in units])
    assert [request.unit for _, request in backend.sent] == [units[position].copies.id for position in (1, 2, 0)]
    del units[1:]
    gc.collect()
    units[0].call(Total.read).result()
    assert list(backend.real[0].units) == [units[0].copies.id]


def train_a_generator(backend, between_slices=lambda: None):
    work = Workspace(0, 0, Pool(backend), slice_seconds=0, on_save=between_slices)
    images = Split.of(np.random.default_rng(0).integers(0, 256, (20, 1, 8, 8), np.uint8), 0)
    return work, work.train_in_background("g", GanTraining, GeneratorConfig(width=8, iterations=6), images)


def test_a_slice_s_state_goes_only_to_a_worker_that_lacks_it():
    _, job = train_a_generator(alone := Workers(1))
    expected = job.result()
    assert len(alone.sent) == 6 and max(len(pickle.dumps(request)) for _, request in alone.sent[1:]) < 300

    def occupy_its_worker():
        work.pool.host(Total).placed("g").call(Total.read)

    work, job = train_a_generator(moved := Workers(2), occupy_its_worker)
    assert encode(job.result()) == encode(expected)
    assert any(call.method == "restore" for _, request in moved.sent for call in request.invocations)


@pytest.mark.parametrize("calls", [5_000, 200_000])
def test_the_timeline_stays_small_and_still_covers_every_call(calls):
    timeline = Timeline()
    for call in range(calls):
        timeline.note(Span(call % 4, "ab"[call // 4 % 2], call, call + 0.5))
    assert 8 <= len(timeline.spans) <= MOST_SPANS
    for call in range(0, calls, calls // 50 + 1):
        own = (span for span in timeline.spans if (span.worker, span.work) == (call % 4, "ab"[call // 4 % 2]))
        assert any(span.start <= call < span.stop for span in own)


def test_training_goes_on_while_a_checkpoint_is_being_written(data, reference, tmp_path, monkeypatch):
    expected, save, answer = weights(reference("finetune")), Checkpoints.save, Worker.run
    calls, has_gone_on, waited = [], threading.Event(), []

    def slow_save(self, parts):
        waited.append(has_gone_on.wait(20))
        save(self, parts)

    def counted(self, request):
        calls.append(request)
        if len(calls) == 20:
            has_gone_on.set()
        return answer(self, request)

    monkeypatch.setattr(Checkpoints, "save", slow_save)
    monkeypatch.setattr(Worker, "run", counted)
    assert weights(run(tiny("finetune", data), tmp_path, "cluster.checkpoint_seconds=0")) == expected
    assert waited and all(waited)
