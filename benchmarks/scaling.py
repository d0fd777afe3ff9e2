"""Bytes on the wire and driver time for each step, against workers and population: `python -m benchmarks.scaling`.

The workers are real actors on this machine. The driver's time is its process's CPU time, so it holds however
few cores the workers share. Images, which go to the object store once, are not counted.
"""

import io
import pickle
import time
from collections import Counter

import numpy as np
import torch

from benchmarks import cleas, esgr, evocl
from benchmarks.common import publish
from distcl.common.arrays import weights_of
from distcl.data.inputs import Inputs
from distcl.data.split import Split
from distcl.methods.base import create_method
from distcl.methods.cleas.rollouts import Rollouts
from distcl.methods.rehearsal.gan import GanTraining
from distcl.methods.seed.expert import StoredGaussians
from distcl.runtime.capacity import Allotment
from distcl.runtime.local import start_local_ray
from distcl.runtime.pool import Pool, gather
from distcl.runtime.ray_backend import ActorBackend
from distcl.runtime.requests import Bulky
from distcl.settings import ClusterConfig
from distcl.settings.config import load_config
from distcl.training.loop import Progress
from distcl.training.workspace import Workspace

WORKERS = (1, 2, 4, 8, 16)
SLICES = 6


def size_of(message):
    pickler = pickle.Pickler(file := io.BytesIO(), 5)
    pickler.persistent_id = lambda value: 0 if isinstance(value, Bulky) else None
    pickler.dump(message)
    return file.tell()


class Metered(ActorBackend):
    """While `exchanges` is a list, it notes there each request with its result."""

    exchanges, requests = None, {}

    def send(self, requests, together):
        self.requests |= requests
        super().send(requests, together)

    def receive(self):
        results = super().receive()
        if self.exchanges is not None:
            self.exchanges += [(self.requests[worker], result) for worker, result in results]
        return results


def exchanges_of(pool, step):
    pool.backend.exchanges = exchanges = []
    step()
    pool.backend.exchanges = None
    return exchanges


def total_bytes(exchanges):
    return Counter(
        sent=sum(size_of(request) for request, _ in exchanges), received=sum(size_of(each) for _, each in exchanges)
    )


def measure(pool, step, repeats):
    step()
    start = time.process_time()
    for _ in range(repeats):
        step()
    spent = (time.process_time() - start) / repeats
    return {**total_bytes(exchanges_of(pool, step)), "driver_ms": 1000 * spent}


def measure_slices(pool, generators):
    """One slice for each generator: the mean of those in the middle of its training, with weights and moments."""
    work, config, images = Workspace(0, 0, pool, slice_seconds=0), esgr.generator_config(SLICES), esgr.images()
    jobs = [work.train_in_background(f"generator {n}", GanTraining, config, images) for n in range(generators)]
    start = time.process_time()
    exchanges = exchanges_of(pool, lambda: gather(jobs))
    spent = (time.process_time() - start) / SLICES
    middle = [
        (request, result) for request, result in exchanges if isinstance(result, Progress) and result.losses[1:].size
    ]
    sizes = {way: size * generators // len(middle) for way, size in total_bytes(middle).items()}
    return sizes | {"driver_ms": 1000 * spent}


def seed_step(pool, experts):
    """A vote of `experts` on 128 images of 100 classes."""
    config = load_config("seed-digits", {"method.experts": experts}).method
    method = create_method(config, Inputs((1, 8, 8), (0.5,), (0.3,)), pool, {}, [range(100)] * experts)
    method.shared_stages, covariances = {}, np.tile(np.eye(config.latent, dtype=np.float32), (100, 1, 1))
    for k in range(experts):
        method.experts[k] = weights_of(method.architecture.build())
        method.gaussians[k] = StoredGaussians(np.zeros((100, config.latent), np.float32), covariances)
    images = Split.of(np.random.default_rng(0).integers(0, 256, (128, 1, 8, 8), np.uint8))
    return lambda: method.scores(images, None)


def cleas_step(pool, arguments, group, groups):
    """One update's rollouts, with a group of 4 candidates for each of `groups`."""
    key, shared, inputs, data = arguments
    shared.config = shared.config.model_copy(update={"steps": 2})
    rollouts = pool.host(Rollouts, key, shared, inputs, data[:500])
    return lambda: rollouts.map(Rollouts.accuracies, [group] * groups)


def main():
    torch.set_num_threads(1)
    start_local_ray(num_cpus=max(WORKERS))
    backend, rows = Metered(Allotment(max(WORKERS), 1, 0), ClusterConfig()), []
    backend.start()
    everyone, (arguments, groups) = list(backend.workers), cleas.middle_task()
    for workers in WORKERS:
        backend.workers = everyone[:workers]
        pool, steps = Pool(backend), {}
        for name, changes in {"evocl, weighted": [], "evocl, truncation": evocl.STEERED}.items():
            for size in (128, 1024):
                steps[name, size] = evocl.generation(evocl.host(pool, *changes, f"method.offspring={size}"))
        steps["evocl, weighted, 4 times the weights", 128] = evocl.generation(evocl.host(pool, "method.widths=[2048]"))
        for size in (4, 16):
            steps["seed", size] = seed_step(pool, size)
            steps["cleas", 4 * size] = cleas_step(pool, arguments, groups[0], size)
        figures = {key: measure(pool, step, 8 if key[1] == 128 else 3) for key, step in steps.items()}
        figures |= {("esgr", size): measure_slices(pool, size) for size in (4, 16)}
        rows += [
            {"method": name, "population": size, "workers": workers} | row for (name, size), row in figures.items()
        ]
    publish("speed/scaling", {"rows": rows})


if __name__ == "__main__":
    main()
