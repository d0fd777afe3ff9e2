"""Stored results, and how they are put in a cell."""

import json
import statistics
from pathlib import Path

from distcl.reporting.wording import duration

ROOT = Path(__file__).parents[2]
COSTS = ["Seeds", "Time", "Parameters", "Stored bytes"]


def stored(name):
    return json.loads((ROOT / f"benchmarks/results/{name}.json").read_text())


def both_precisions(name):
    """The names of a result's two files, by the CPU that each was measured on."""
    return {"With bfloat16": f"{name}-bfloat16", "Without": name}


def values(name, key):
    """One for each seed."""
    return [summary[key] for seed, summary in stored(name).items() if seed.startswith("seed")]


def mean(name, key):
    return statistics.fmean(values(name, key))


def figure(name, *keys, form=".1f"):
    """Percent or points, as mean ± standard deviation."""

    def one(key):
        percents = [100 * value for value in values(name, key)]
        spread = f" ± {statistics.stdev(percents):{form.lstrip('+')}}" if percents[1:] else ""
        return f"{statistics.fmean(percents):{form}}{spread}"

    return " / ".join(map(one, keys))


def costs(name):
    times, sizes = values(name, "seconds"), (f"{mean(name, key):,.0f}" for key in ("parameters", "stored_bytes"))
    return [str(len(times)), duration(min(times)), *sizes]
