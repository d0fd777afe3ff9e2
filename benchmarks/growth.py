"""How time, memory and files grow with classes, tasks and updates: `python -m benchmarks.growth`.

Each part runs in a fresh process without Ray, on generated images of 8 × 8 pixels, five for each class.
"""

import logging
import multiprocessing
import resource
import shutil
import statistics
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil

import distcl
from benchmarks.common import RUNS, publish, seconds

HERE = RUNS / "growth"


def write_classes(name, count, first=0):
    rng = np.random.default_rng(first)
    images = rng.integers(0, 200, (count, 1, 8, 8)) + rng.integers(0, 56, (count, 5, 8, 8))
    np.savez(HERE / name, x=images.reshape(-1, 8, 8).astype(np.uint8), y=np.arange(first, first + count).repeat(5))
    return HERE / f"{name}.npz"


def learn(preset, name, classes, tasks):
    changes = {"data.source": str(write_classes(name, classes)), "scenario.tasks": tasks, "cluster.workers": 0}
    return distcl.run(preset, changes, out=HERE / name, progress=False)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def many_classes(count):
    time = seconds(lambda: learn("fecam-digits", f"classes-{count}", count, 1))
    summary = (HERE / f"classes-{count}/summary.json").stat().st_size
    return {"seconds": time, "peak_megabytes": peak_megabytes(), "summary_kilobytes": summary / 1000}


def predict_among(count):
    images = np.load(HERE / f"classes-{count}.npz")["x"][:10_000]
    time = seconds(lambda: distcl.predict(HERE / f"classes-{count}", images))
    return {"predict_seconds": time, "predict_peak_megabytes": peak_megabytes()}


def many_tasks():
    learn("fecam-digits", "warm-up", 2, 1)
    return {tasks: seconds(lambda n=tasks: learn("fecam-digits", f"tasks-{n}", 2 * n, n)) for tasks in (20, 100)}


def many_updates():
    last, times = learn("fecam-digits", "update-0", 2, 1), []
    for step in range(1, 303):
        data, out = write_classes("new", 1, step + 1), HERE / f"update-{step}"
        times.append(seconds(lambda: distcl.update(last, data, out=out, progress=False)))  # noqa: B023
        shutil.rmtree(last)
        last = out
    return {step: statistics.median(times[step - 3 : step + 2]) for step in (10, 100, 300)}


def memory_over_tasks():
    class Watcher(logging.Handler):
        def emit(self, record):
            if "accuracy" in record.msg:
                sizes.append(psutil.Process().memory_info().rss / 2**20)

    sizes = []
    logging.getLogger("distcl").addHandler(Watcher())
    learn("finetune-digits", "finetune", 400, 200)
    return {task: sizes[task - 1] for task in (20, 100, 200)}


def alone(part, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(part, *arguments).result()


if __name__ == "__main__":
    shutil.rmtree(HERE, ignore_errors=True)
    HERE.mkdir(parents=True)
    figures = {
        "classes": {count: alone(many_classes, count) | alone(predict_among, count) for count in (1000, 3000, 10_000)},
        "task_seconds": alone(many_tasks),
        "update_seconds": alone(many_updates),
        "finetune_megabytes": alone(memory_over_tasks),
    }
    publish("speed/growth", figures)
