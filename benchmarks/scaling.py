"""Bytes on the wire and driver time for each step, against workers and population: `python -m benchmarks.scaling`.

The workers are real actors on this machine. The driver's time is its process's CPU time, so it holds however
few cores the workers share. Images, which go to the object store once a task, are not counted.
"""

import pickle
import time

import numpy as np
import torch

from benchmarks import cleas, esgr, evocl
from benchmarks.common import publish
from distcl.common.arrays import weights_of
from distcl.data.inputs import Inputs
from distcl.data.split import Split
from distcl.methods.cleas.rollouts import Rollouts
from distcl.methods.seed.expert import Blueprint, Expert
from distcl.methods.seed.method import vote
from distcl.models.backbones import Architecture
from distcl.runtime.local import start_local_ray
from distcl.runtime.pool import Pool
from distcl.runtime.ray_backend import ActorBackend
from distcl.settings import ClusterConfig
from distcl.settings.config import load_config

WORKERS = (1, 2, 4, 8, 16)


class Metered(ActorBackend):
    counting, bytes = False, 0

    def send(self, worker, request):
        self.bytes += len(pickle.dumps(request)) if self.counting else 0
        super().send(worker, request)

    def receive(self):
        results = super().receive()
        self.bytes += sum(len(pickle.dumps(result)) for _, result in results) if self.counting else 0
        return results


def measure(pool, step, repeats):
    step()
    start = time.process_time()
    for _ in range(repeats):
        step()
    spent = (time.process_time() - start) / repeats
    pool.backend.counting, pool.backend.bytes = True, 0
    step()
    pool.backend.counting = False
    return {"bytes": pool.backend.bytes, "driver_ms": 1000 * spent}


def seed_step(pool, experts):
    """A vote of `experts` on 128 images of 100 classes."""
    config, rng = load_config("seed-digits").method, np.random.default_rng(0)
    blueprint = Blueprint(config, Architecture.of(config, Inputs((1, 8, 8), (0.5,), (0.3,))))
    images = Split(rng.integers(0, 256, (128, 1, 8, 8), np.uint8), np.arange(128) % 100)
    units = [
        pool.host(Expert, blueprint, {}, weights_of(blueprint.build({})), name=f"expert {k}") for k in range(experts)
    ]
    for unit in units:
        unit.tell("know", unit.call("study", images, False, False).result()["gaussians"])
    return lambda: vote(
        [*map(torch.tensor, pool.gather([u.call("log_likelihoods", images) for u in units]))], range(100), 3
    )


def cleas_step(pool, arguments, group, groups):
    """One update's rollouts, with a group of 4 candidates for each of `groups`."""
    key, shared, inputs, data = arguments
    shared.config = shared.config.model_copy(update={"steps": 2})
    rollouts = pool.host(Rollouts, key, shared, inputs, data[:500])
    return lambda: rollouts.map("accuracies", [group] * groups)


def main():
    torch.set_num_threads(1)
    start_local_ray(num_cpus=max(WORKERS))
    backend, rows = Metered(max(WORKERS), 0, ClusterConfig()), []
    backend.start()
    everyone, (arguments, groups), images = list(backend.workers), cleas.middle_task(), esgr.images()
    for workers in WORKERS:
        backend.workers = everyone[:workers]
        pool = Pool(backend)
        steps = {}
        for name, changes in {"evocl, weighted": [], "evocl, truncation": evocl.STEERED}.items():
            for size in (128, 1024):
                steps[name, size] = evocl.generation(*evocl.host(pool, *changes, f"method.offspring={size}"))
        steps["evocl, weighted, 4 times the weights", 128] = evocl.generation(*evocl.host(pool, "method.widths=[2048]"))
        for size in (4, 16):
            steps["seed", size] = seed_step(pool, size)
            steps["esgr", size] = lambda size=size, pool=pool: esgr.through_pool(
                pool, esgr.generator_config(1), images, size
            )
            steps["cleas", 4 * size] = cleas_step(pool, arguments, groups[0], size)
        for (method, size), step in steps.items():
            rows.append(
                {"method": method, "population": size, "workers": workers}
                | measure(pool, step, 8 if size == 128 else 3)
            )
    publish("speed/scaling", {"rows": rows})


if __name__ == "__main__":
    main()
