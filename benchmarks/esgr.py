"""Generators side by side: `python -m benchmarks.esgr`. On a GPU, it compares the two ways of sharing one."""

from functools import partial

import numpy as np
import torch

from benchmarks.common import Independent, in_turns, publish, seconds
from distcl.data.split import Split
from distcl.methods.rehearsal.gan import GanTraining
from distcl.runtime.connect import open_pool
from distcl.runtime.pool import gather
from distcl.settings import ClusterConfig
from distcl.settings.config import load_config
from distcl.training.workspace import Workspace

CLASSES = 10


def generator_config(iterations, preset="esgr-mnist"):
    return load_config(preset, {"method.generator.iterations": iterations}).method.generator


def images(classes=1, shape=(1, 28, 28)):
    labels = np.arange(classes).repeat(500)
    return Split(np.random.default_rng(0).integers(0, 256, (len(labels), *shape), np.uint8), labels)


def through_pool(pool, config, data, jobs):
    """As in a run: in slices, whose progress comes back to the driver."""
    work = Workspace(0, 0, pool, ClusterConfig().checkpoint_interval(remote=False) / 3)
    gather([work.train_in_background(f"generator {n}", GanTraining, config, data) for n in range(jobs)])


def five_alone(iterations, number):
    config, data = generator_config(iterations), images()
    GanTraining(torch.device("cpu"), (0, 0, "warm"), generator_config(2), data).finish()
    return lambda: [GanTraining(torch.device("cpu"), (0, 0, n), config, data).finish() for n in range(CLASSES // 2)]


def on_cpus(iterations=100):
    config, data, apart = generator_config(iterations), images(), Independent(partial(five_alone, iterations))
    with open_pool(ClusterConfig(workers=2), 2) as pool:
        through_pool(pool, generator_config(2), data, 2)
        together = partial(seconds, lambda: through_pool(pool, config, data, CLASSES))
        times = in_turns({"two_workers": together, "independent": apart.seconds}, 3)
    return {
        "iterations": iterations,
        "seconds": times,
        "share_of_independent": times["independent"] / times["two_workers"],
    }


def on_a_gpu():
    """Seconds for 10 classes: one after another, five workers with a fifth of the GPU each, or one batched model."""
    cases = {"small": ("esgr-mnist", 200, (1, 28, 28)), "published": ("paper/esgr-cifar100", 30, (3, 32, 32))}
    figures = {name: {"iterations": case[1]} for name, case in cases.items()}
    for workers, ways in ((1, {"in_turn": 1, "batched": CLASSES}), (5, {"fractional": 1})):
        with open_pool(ClusterConfig(workers=workers, gpus_per_worker=1 / workers), workers) as pool:
            for name, (preset, iterations, shape) in cases.items():
                for way, group in ways.items():
                    data, jobs = images(group, shape), CLASSES // group
                    through_pool(pool, generator_config(3, preset), data, workers)
                    figures[name][way] = seconds(
                        partial(through_pool, pool, generator_config(iterations, preset), data, jobs)
                    )
    return figures


if __name__ == "__main__":
    torch.set_num_threads(1)
    publish("speed/esgr", on_a_gpu() if torch.cuda.is_available() else on_cpus())
