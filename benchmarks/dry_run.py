"""What `--dry-run` estimates, beside the time of the real command: `python -m benchmarks.dry_run [PRESET...]`."""

import re
import subprocess
import sys
import time

from benchmarks.common import RUNS, distcl_seconds, load, publish

PRESETS = ["evocl-mnist", "esgr-mnist", "cleas-permuted-mnist", "seed-cifar20"]


def measure(preset):
    begun, command = time.perf_counter(), [sys.executable, "-m", "distcl", "run", preset, "--dry-run"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    taken = time.perf_counter() - begun
    hours, minutes, seconds = map(int, re.search(r"about (\d+):(\d+):(\d+)", output).groups())
    real = distcl_seconds("run", preset, out=RUNS / "dry-run")
    return {"dry run": taken, "estimate": 3600 * hours + 60 * minutes + seconds, "real": real}


if __name__ == "__main__":
    for preset in sys.argv[1:] or [preset for preset in PRESETS if preset not in load("speed/dry-run")]:
        publish("speed/dry-run", load("speed/dry-run") | {preset: measure(preset)})
