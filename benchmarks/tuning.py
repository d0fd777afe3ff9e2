"""Tuning beside a grid of 27 runs over the same ranges: `python -m benchmarks.tuning`."""

import json

from benchmarks.common import RUNS, distcl_seconds, publish

PROTOCOL = ["compare/derpp", "data.source=fashion-mnist", "scenario.tasks=10", "method.train.epochs=1"]
GRID = {"method.train.lr": (3e-4, 3e-3, 3e-2), "method.alpha": (0.01, 0.1, 1.0), "method.beta": (0.3, 1.0, 3.0)}
TRIALS = 14


def sweep(name, *arguments):
    seconds = distcl_seconds("sweep", *PROTOCOL, *arguments, out=RUNS / name)
    summaries = [json.loads(path.read_text()) for path in (RUNS / name).glob("*/summary.json")]
    best = max(each["validation"]["final_accuracy"] for each in summaries)
    return {"seconds": seconds, "finished": len(summaries), "best_validation_accuracy": best}


if __name__ == "__main__":
    grid = sweep("grid", *(f"{key}={','.join(map(str, values))}" for key, values in GRID.items()))
    tuned = sweep("tuned", *(f"{key}={low}..{high}" for key, (low, _, high) in GRID.items()), "--trials", TRIALS)
    publish("speed/tuning", {"grid": grid | {"runs": 27}, "tuned": tuned | {"runs": TRIALS}})
