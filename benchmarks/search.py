"""Accuracy against search time on `evocl-mnist`, for EvoCL's searches and EvoTorch's PGPE.

`python -m benchmarks.search` measures what is not stored yet, and `python -m benchmarks.search tune` tunes PGPE.
Search time is the CPU time of one thread in the four evolved tasks, without the first task, probes and fitted heads.
"""

import logging
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from filelock import FileLock

import distcl
from benchmarks.common import RUNS, load, save
from benchmarks.experiments import SEEDS
from distcl.common.randomness import numpy_rng, reseed
from distcl.methods.evocl.batched import BatchedObjective
from distcl.methods.evocl.individual import Individual
from distcl.methods.evocl.method import EvoCL
from distcl.methods.evocl.space import Space, describe_space
from distcl.training.supervised import warm_cosine

CPU = torch.device("cpu")
EVOLVED_TASKS = 4
OURS = {
    "weighted/20": ["method.generations=20", "method.step=0.02"],
    "weighted/100": ["method.generations=100", "method.step=0.01"],
    "weighted/default": [],
    "truncation/default": ["method.selection=truncation"],
}
PGPE_START = {"popsize": 32, "stdev_init": 1e-3, "rate": 2e-3, "optimizer": "adam", "stdev_learning_rate": 0.1}
PGPE_CHOICES = [
    ("rate", [7e-4, 5e-3]),
    ("popsize", [8, 96]),
    ("stdev_init", [3e-4, 5e-3]),
    ("stdev_learning_rate", [0.01]),
    ("optimizer", ["clipup"]),
    ("rate", [7e-4, 5e-3]),
    ("stdev_init", [2e-2]),
]
PGPE_TIMES = (1, 10)
"""Multiples of the default's search time."""


def pgpe(settings, seconds, method, task_problem, data, start, work):
    """In place of `EvoCL._improve`: the same start, batches and loss, scored by our own batched code."""
    from evotorch import Problem
    from evotorch.algorithms import PGPE

    logging.getLogger("evotorch").setLevel(logging.ERROR)
    begun = time.process_time()
    objective = BatchedObjective(CPU, task_problem, data)
    space = Space(describe_space(Individual.of(CPU, method.architecture, start), method.config, None), CPU)
    rng = numpy_rng(*work.key, "batches")
    reseed(CPU, *work.key)

    def losses(genomes):
        matrices = [
            layer.matrices(genes) for layer, genes in zip(space.layers, space.genes(genomes.as_subclass(torch.Tensor)))
        ]
        return objective.parts(matrices, objective.batch_of(torch.tensor(objective.draw_rows(rng)))).sum(1)

    problem = Problem("min", losses, solution_length=space.size, vectorized=True, store_solution_stats=False)
    settings = dict(settings)
    rate = settings.pop("rate") * (space.size**0.5 if settings["optimizer"] == "clipup" else 1)  # a step's whole length
    searcher = PGPE(problem, center_init=torch.zeros(space.size), center_learning_rate=rate, **settings)
    while (elapsed := (time.process_time() - begun) * EVOLVED_TASKS / seconds) < 1:
        searcher.optimizer.param_groups[0]["lr"] = rate * warm_cosine(int(1000 * elapsed), 1000)
        searcher.step()
    return space.express(searcher.status["center"].as_subclass(torch.Tensor))


def measure(changes, seed, improve=EvoCL._improve):
    spent = []

    def timed(*arguments):
        begun = time.process_time()
        best = improve(*arguments)
        spent.append(time.process_time() - begun)
        return best

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(EvoCL, "_improve", timed):
        changes = [*changes, f"seed={seed}", "cluster.workers=0", "cluster.gpus_per_worker=0"]
        summary = distcl.run("evocl-mnist", changes, out=Path(folder, "run"), progress=False).summary
    found = {"seconds": sum(spent), "test": summary["final_accuracy"]}
    found["validation"] = summary["validation"]["final_accuracy"]
    return {key: round(value, 4) for key, value in found.items()}


def once(file, name, work):
    if name not in load(file):
        result = work()
        with FileLock(RUNS / "results.lock"):
            save(file, load(file) | {name: result})
        print(name, result, flush=True)
    return load(file)[name]


def default_seconds():
    runs = [once("evocl/search", f"weighted/default/{seed}", partial(measure, [], seed)) for seed in SEEDS]
    return sum(run["seconds"] for run in runs) / len(runs)


def tuned_pgpe():
    """One setting after another, by validation accuracy, with twice the default's search time."""

    def accuracy(settings):
        def work():
            found = measure([], 0, partial(pgpe, settings, 2 * default_seconds()))
            return {"seconds": found["seconds"], "validation": found["validation"]}

        name = " ".join(f"{key}={value}" for key, value in settings.items())
        return once("evocl/pgpe-tuning", name, work)["validation"]

    best = PGPE_START
    for key, values in PGPE_CHOICES:
        best = max([best, *(best | {key: value} for value in values)], key=accuracy)
    return best


def main():
    torch.set_num_threads(1)
    RUNS.mkdir(parents=True, exist_ok=True)
    if sys.argv[1:] == ["tune"]:
        print(tuned_pgpe())
        return
    for seed in SEEDS:
        for name, changes in OURS.items():
            once("evocl/search", f"{name}/{seed}", partial(measure, changes, seed))
    settings = tuned_pgpe()
    for seed in SEEDS:
        for times in PGPE_TIMES:
            search = partial(pgpe, settings, times * default_seconds())
            once("evocl/search", f"pgpe/{times}/{seed}", partial(measure, [], seed, search))


if __name__ == "__main__":
    main()
