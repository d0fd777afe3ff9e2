"""Tuning beside a grid of 27 runs over the same ranges: `python -m benchmarks.tuning`."""

import json

from benchmarks.common import RUNS, distcl_seconds, load, publish

PROTOCOL = ["compare/derpp", "scenario.tasks=10", "method.train.epochs=1"]
DATA_SETS = ("fashion-mnist", "cifar100")
GRID = {"method.train.lr": (1e-4, 1e-3, 1e-2), "method.alpha": (0.03, 0.3, 3.0), "method.beta": (1.0, 3.0, 10.0)}
TRIALS = 12


def sweep(name, *arguments):
    seconds = distcl_seconds("sweep", *PROTOCOL, *arguments, out=RUNS / name)
    summaries = [json.loads(path.read_text()) for path in (RUNS / name).glob("*/summary.json")]
    best = max(each["validation"]["final_accuracy"] for each in summaries)
    return {"seconds": seconds, "finished": len(summaries), "best_validation_accuracy": best}


def measure(data):
    source = f"data.source={data}"
    distcl_seconds("run", *PROTOCOL, source, "--dry-run")  # so that neither side fills the cache of pixels
    grid = sweep("grid", source, *(f"{key}={','.join(map(str, values))}" for key, values in GRID.items()))
    ranges = (f"{key}={low}..{high}" for key, (low, _, high) in GRID.items())
    tuned = sweep("tuned", source, *ranges, "--trials", TRIALS)
    return {"grid": grid | {"runs": 27}, "tuned": tuned | {"runs": TRIALS}}


if __name__ == "__main__":
    for data in [each for each in DATA_SETS if each not in load("speed/tuning")]:
        publish("speed/tuning", load("speed/tuning") | {data: measure(data)})
