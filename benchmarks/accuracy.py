"""Runs the experiments whose names match: `python -m benchmarks.accuracy 'evocl/*' [cluster.KEY=VALUE ...]`.

A seed whose result is stored with the same config is skipped, and an interrupted run is resumed.
"""

import fnmatch
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

from filelock import FileLock, Timeout

import distcl
from benchmarks.common import RUNS, load, machine, save
from benchmarks.experiments import EXPERIMENTS
from distcl.engine.reading import FeatureCache
from distcl.settings.config import load_config, resolve_config
from distcl.store.run_folder import RunFolder

LEFT_OUT = (
    "classes",
    "data_hash",
    "confusion",
    "confusion_matrix",
    "format",
    "test_images",
    "model_hash",
    "accuracy_matrix",
)


def essence(config):
    """What decides a result, but for the seed."""
    tree = config.for_device(gpu=False).model_dump(include={"data", "scenario", "method"})
    tree["data"]["source"] = Path(config.data.source).name
    for key in ("generators_from", "chunk"):  # a chunk's size changes rounding alone, as hardware does
        tree["method"].pop(key, None)
    if tree["method"].get("optimizer") == "evolution":
        del tree["method"]["sgd_lr"]
    return tree


def stored_essence(stored):
    """With the defaults of keys that have been added since."""
    return essence(resolve_config(stored["config"])) if stored else None


def small(summary):
    if isinstance(summary, dict):
        return {key: small(value) for key, value in summary.items() if key not in LEFT_OUT}
    if isinstance(summary, list):
        return [small(value) for value in summary]
    return round(summary, 4) if isinstance(summary, float) else summary


def is_stored(name, seed):
    experiment, stored = EXPERIMENTS[name], load(name)
    return f"seed {seed}" in stored and stored_essence(stored) == essence(
        load_config(experiment.preset, experiment.changes)
    )


def shared_features(folder, frame, trunk):
    """A pretrained trunk's features are computed once for all experiments."""
    return FeatureCache(RunFolder(RUNS / "features"), frame, trunk)


@mock.patch("distcl.engine.reading.FeatureCache", shared_features)
def run_seed(name, seed, cluster):
    experiment, folder = EXPERIMENTS[name], RunFolder(RUNS / name / f"seed-{seed}")
    changes = [*experiment.changes, f"seed={seed}", *cluster]
    config = load_config(experiment.preset, changes)
    if folder.has("config.yaml") and essence(folder.described_config()) != essence(config):
        shutil.rmtree(folder.location)
    if folder.has("config.yaml"):
        return distcl.resume(folder.location, cluster, progress=False)
    if experiment.lender:
        lender = RUNS / experiment.lender / f"seed-{seed}"
        if not (lender / "summary.json").exists():
            run_seed(experiment.lender, seed, cluster)
        changes.append(f"method.generators_from={lender}")
    return distcl.run(experiment.preset, changes, out=folder.location, progress=False)


def record(name, seed, run):
    config = RunFolder(run.path).described_config()
    with FileLock(RUNS / "results.lock"):
        stored = load(name)
        kept = stored if stored_essence(stored) == essence(config) else {"config": essence(config)}
        workers = config.cluster.workers if config.cluster.workers != "auto" else f"auto of {os.cpu_count()}"
        where = {"machine": machine(), "workers": workers, "threads": config.cluster.cpus_per_worker}
        save(name, dict(sorted((kept | {f"seed {seed}": where | small(run.summary)}).items())))


def main(arguments):
    cluster = [argument for argument in arguments if "=" in argument]
    patterns = [argument for argument in arguments if "=" not in argument] or ["*"]
    RUNS.mkdir(parents=True, exist_ok=True)
    jobs = [(name, seed) for name, experiment in EXPERIMENTS.items() for seed in experiment.seeds]
    for pattern in patterns:
        for name, seed in jobs:
            if fnmatch.fnmatch(name, pattern) or fnmatch.fnmatch(f"{name}:{seed}", pattern):
                try:  # so that several of these commands can share the list
                    with FileLock(RUNS / f"{name.replace('/', '-')}-{seed}.lock", timeout=0):
                        if not is_stored(name, seed):
                            record(name, seed, run := run_seed(name, seed, cluster))
                            print(name, f"seed {seed}", small(run.summary["final_accuracy"]), flush=True)
                except Timeout:
                    continue


if __name__ == "__main__":
    main(sys.argv[1:])
