"""Every method's steps on a GPU, with and without CUDA graphs: `python -m benchmarks.gpu`. It needs no data and no Ray.

Each preset runs briefly on generated images. The last training job of each kind is then built again, and timed.
"""

import itertools
import os
import statistics
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import distcl
from benchmarks.common import in_turns, publish, seconds
from distcl.methods.evocl import evolution
from distcl.runtime.requests import Invocation, Request
from distcl.runtime.worker import Worker
from distcl.settings.config import load_config
from distcl.settings.parsing import flatten
from distcl.training.loop import Loop
from distcl.training.updates import SWITCH

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
GREY, COLOUR = (28, 28), (32, 32, 3)
SHORT = {"train.epochs": 1, "finetune.epochs": 1, "generator.iterations": 2, "epochs": 0, "generations": 30}
SHORT |= {"candidates": 1, "rollouts": 1, "steps": 2, "first_steps": 2, "experts": 1, "fisher_images": 2}
TRAINING = {
    "paper/seed-cifar100": COLOUR,
    "paper/esgr-cifar100": COLOUR,
    "paper/icarl-cifar100": COLOUR,
    "paper/kcema-cifar100": COLOUR,
    "paper/cleas-cifar100": COLOUR,
    "paper/cleas-permuted-mnist": GREY,
    "esgr-mnist": GREY,
    "esgr-mnist method.generator.group=10": GREY,
    "paper/esgr-cifar100 method.generator.group=10": COLOUR,
    **{f"compare/{name}": GREY for name in ("finetune", "lwf", "ewc", "pass", "il2a", "ssre", "dgr")},
}
EVOLUTION = {
    "evocl-mnist": GREY,
    "evocl-mnist method.chunk=128": GREY,
    "evocl-mnist method.offspring=1024 method.chunk=1024": GREY,
    "evocl-mnist method.offspring=16384 method.chunk=1024": GREY,
    "paper/evocl-mnist": GREY,
    "paper/evocl-cifar100": COLOUR,
}


def short_run(case, shape):
    """Two tasks of 10 classes, with 128 images a class."""
    preset, *changes = case.split()
    keys = dict(flatten(load_config(preset).method.model_dump()))
    changes += [f"method.{key}={value}" for key, value in SHORT.items() if key in keys]
    changes += ["scenario.tasks=2", "scenario.class_order=natural", "data.validation=0", "cluster.workers=0"]
    with tempfile.TemporaryDirectory() as folder, mock.patch("distcl.reporting.results.run_page", return_value=""):
        images, source = np.random.default_rng(0).integers(0, 256, (3200, *shape), np.uint8), Path(folder, "data.npz")
        np.savez(source, images=images, labels=np.arange(3200) % 20)
        distcl.run(preset, [*changes, f"data.source={source}"], out=Path(folder, "run"), progress=False)


def training_jobs(case, shape):
    """The recipe of the last job of each class."""
    jobs, answer = {}, Worker.run

    def noting(worker, request):
        if request.recipe and issubclass(request.recipe.make, Loop):
            jobs[request.recipe.make] = request.recipe
        return answer(worker, request)

    with mock.patch.object(Worker, "run", noting):
        short_run(case, shape)
    return jobs


def step_timer(recipe, graphs):
    """A function that gives the seconds of a step, through a worker's own loop."""
    worker = Worker(DEVICE, 1)
    loop = worker.units[0] = recipe.make(DEVICE, *with_room(recipe.arguments), **recipe.keywords)

    def measure(steps):
        loop.steps = loop.done + steps
        with mock.patch.dict(os.environ, {SWITCH: str(int(graphs))}):
            return seconds(partial(worker.run, Request(0, None, [Invocation("finish", (), {})], []))) / steps

    measure(10)
    return partial(measure, int(np.clip(0.2 / measure(4), 4, 200)))


def with_room(arguments):
    """KC-EMA keeps a row for each epoch, and the timing takes more epochs than the short run did."""
    for argument in arguments:
        if getattr(argument, "name", "") == "kcema":
            argument = argument.model_copy(update={"finetune": argument.finetune.model_copy(update={"epochs": 1000})})
        yield argument


def training(case, shape):
    figures = {}
    for kind, recipe in training_jobs(case, shape).items():
        timers = {"plain": step_timer(recipe, False), "graphs": step_timer(recipe, True)}
        times = in_turns(timers, 3)
        figures[kind.__name__] = {way: 1000 * time for way, time in times.items()}
    return figures


def generation(case, shape):
    times, advance = [], evolution.Search.advance

    def timed(*arguments):
        outcome = []
        times.append(seconds(lambda: outcome.append(advance(*arguments))))
        return outcome[0]

    with mock.patch.object(evolution.Search, "advance", timed):
        short_run(case, shape)
    return 1000 * statistics.median(times)


def main():
    if DEVICE.type != "cuda":
        raise SystemExit("This benchmark needs a GPU.")
    torch.set_num_threads(1)
    steps = dict(zip(TRAINING, itertools.starmap(training, TRAINING.items())))
    generations = dict(zip(EVOLUTION, itertools.starmap(generation, EVOLUTION.items())))
    publish("speed/steps", {"step_milliseconds": steps, "generation_milliseconds": generations})


if __name__ == "__main__":
    main()
