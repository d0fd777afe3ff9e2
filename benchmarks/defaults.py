"""What a user gets without tuning: `python -m benchmarks.defaults [PART or PRESET...]`. All are whole commands."""

import json
import subprocess
import sys
from contextlib import ExitStack
from functools import partial

from benchmarks.common import RUNS, command_seconds, distcl_seconds, in_turns, load, publish
from benchmarks.inputs import as_folders
from distcl.common.threads import usable_cores
from distcl.settings.config import load_config, presets

OUT = RUNS / "defaults"
SHORT_SECONDS = 60
LAPTOP_PRESETS = [
    *(name for name in presets() if name.startswith("compare/")),
    *("kcema-fashion", "cleas-permuted-mnist", "seed-cifar20"),
]


def run_seconds(*arguments):
    return distcl_seconds("run", *arguments, out=OUT)


def by_hand(preset):
    """The defaults, and each other way to use all cores: without Ray, and with a worker on every core.

    One core alone is tried for a short run, where what it saves in starting may decide.
    """
    cores, times = usable_cores(), {"defaults": run_seconds(preset)}
    chosen = (OUT / "log.txt").read_text().count(": node "), load_config(OUT / "config.yaml").cluster.threads
    settings = [(0, 1)] * (times["defaults"] < SHORT_SECONDS) + [(0, cores), (cores, 1)]
    for workers, threads in settings:
        if (workers, threads) != chosen:
            keys = f"cluster.workers={workers}", f"cluster.cpus_per_worker={threads}"
            times[f"{workers} × {threads}"] = run_seconds(preset, *keys)
    return times | {"chosen": "{} × {}".format(*chosen)}


def sweep():
    """On one core, so that runs do not overlap. A run's own work is the time in its summary."""

    def sweep_seconds(preset, runs):
        seeds = f"seed={','.join(map(str, range(runs)))}"
        whole = distcl_seconds("sweep", preset, seeds, "cluster.max_cpus=1", out=OUT)
        return whole - sum(json.loads(path.read_text())["seconds"] for path in OUT.glob("*/summary.json"))

    return {name: (sweep_seconds(name, 8) - sweep_seconds(name, 2)) / 6 for name in ("finetune-digits", "seed-digits")}


def one_image():
    run_seconds("finetune-digits")
    image = as_folders("fashion-mnist", range(8), 20) / "class 0/0.png"
    contenders = {
        "predict": partial(distcl_seconds, "predict", OUT, image),
        "import torch": partial(command_seconds, "-c", "import torch"),
    }
    return in_turns(contenders, 5)


def beside_busy_processes():
    def crowded(preset):
        with ExitStack() as stack:
            for _ in range(2):
                stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
            return run_seconds(preset)

    return {
        name: {"alone": run_seconds(name), "crowded": crowded(name)} for name in ("compare/finetune", "evocl-digits")
    }


PARTS = {"sweep": sweep, "one image": one_image, "busy": beside_busy_processes}
PARTS |= {preset: partial(by_hand, preset) for preset in LAPTOP_PRESETS}

if __name__ == "__main__":
    run_seconds("compare/finetune")  # the first run on MNIST fills the cache of its pixels
    for part in sys.argv[1:] or [part for part in PARTS if part not in load("speed/defaults")]:
        publish("speed/defaults", load("speed/defaults") | {part: PARTS[part]()})
