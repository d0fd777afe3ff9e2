"""What a call costs the driver, against the number of workers: `python -m benchmarks.driver`.

The workers do nothing, and the driver's time is its process's CPU time, so it holds however few cores they share.
"""

import itertools
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil

from benchmarks.common import in_turns, publish
from distcl.methods.evocl import evolution
from distcl.methods.evocl.weighted import Scores
from distcl.runtime import ray_backend
from distcl.runtime.capacity import Allotment
from distcl.runtime.local import start_local_ray
from distcl.runtime.pool import Pool, gather
from distcl.runtime.timeline import coarsened
from distcl.settings import ClusterConfig
from distcl.settings.config import load_config
from distcl.store.serialisation import encode
from distcl.training.workspace import Workspace

CHUNK, BATCH, PARENTS = 32, 128, 16
ACTOR_BYTES = 400 * 2**20


class NoBackend:
    """It gives one result at a time, which is the scheduler's worst case."""

    def __init__(self, count):
        self.workers, self.busy = list(range(count)), []

    def send(self, requests, together):
        self.busy += requests

    def receive(self):
        return [(self.busy.pop(), None)]


class Idle:
    """A population that answers with arrays of the right size."""

    def __init__(self, device, *_):
        pass

    def select(self, generation, selection):
        pass

    def score(self, share, *_):
        if isinstance(share, range):
            return np.zeros((len(share), 3), np.float32)
        children = np.arange(share * CHUNK, (share + 1) * CHUNK)
        return Scores(children, np.zeros((CHUNK, BATCH), np.float32), np.zeros(3, np.float32))


class AlsoIdle(Idle):
    pass


def microseconds(step, workers, repeats):
    begun = time.process_time()
    for _ in range(repeats):
        step()
    return 1e6 * (time.process_time() - begun) / repeats / workers


def map_cost(workers):
    unit = Pool(NoBackend(workers)).host(Idle)

    def step():
        unit.map(Idle.score, range(workers))
        unit.tell(Idle.select, 0, None)

    step()
    return microseconds(step, workers, 2**18 // workers)


def timeline_bytes():
    """What a checkpoint holds of the calls so far. Two kinds of work take turns, so no spans join by themselves."""
    pool, sizes, calls = Pool(NoBackend(64)), {}, 0
    units = itertools.cycle([pool.host(Idle), pool.host(AlsoIdle)])
    for goal in (10**5, 10**6, 10**7):
        while calls < goal:
            unit = next(units)
            calls += len(gather([unit.call(Idle.score, 0) for _ in range(64)]))
        spans = coarsened(pool.scheduler.timeline.spans)
        sizes[goal] = len(encode([(span.worker, span.work, span.start, span.stop) for span in spans]))
    return sizes


def generation(pool, selection):
    """With one chunk of individuals for each worker."""
    offspring = CHUNK * pool.size - (PARENTS if selection == "truncation" else 0)
    changes = {"method.selection": selection, "method.offspring": offspring, "method.chunk": CHUNK}
    problem = SimpleNamespace(config=load_config("evocl-mnist", changes).method, generations=0)
    search = evolution.SEARCHES[selection](problem, None, Workspace(0, 1, pool, 1))
    search.population = pool.host(Idle)
    search.advance(0)
    return lambda: search.advance(0)


def generation_costs(pool):
    def without_relays(step):
        with mock.patch.object(ray_backend, "RELAY_FROM", 2**30):
            return microseconds(step, pool.size, 20)

    costs = {}
    for selection in evolution.SEARCHES:
        step = generation(pool, selection)
        contenders = {
            "relayed": lambda step=step: microseconds(step, pool.size, 20),
            "direct": lambda step=step: without_relays(step),
        }
        costs[selection] = in_turns(contenders, 5)
    return costs


def with_actors():
    most = min(64, psutil.virtual_memory().available // ACTOR_BYTES // 8 * 8)
    start_local_ray(num_cpus=most, object_store_memory=2**30)
    backend = ray_backend.ActorBackend(Allotment(most, 1, 0), ClusterConfig())
    backend.start()
    everyone, costs = sorted(backend.workers), {}
    for count in sorted({2, 8, 16, 32, most}):
        backend.workers = everyone[:count]
        costs[count] = generation_costs(Pool(backend))
    return costs


def main():
    figures = {"map_microseconds": {workers: map_cost(workers) for workers in (64, 256, 1024, 4096)}}
    publish("speed/driver", figures | {"timeline_bytes": timeline_bytes(), "generation_microseconds": with_actors()})


if __name__ == "__main__":
    main()
