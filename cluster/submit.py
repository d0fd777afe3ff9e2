"""Runs distcl on the cluster that this script was submitted to.

    ray submit cluster/onprem.yaml cluster/submit.py -- evocl-fashion method.offspring=4096
    ray submit cluster/onprem.yaml cluster/submit.py -- resume runs/evocl-fashion
    ray job submit --working-dir . -- python cluster/submit.py sweep seed-fashion seed=0,1,2 --out runs/seeds

Relative output paths are in the head's home.
"""

import os
import sys
from pathlib import Path

ON_CLUSTER = ("run", "resume", "sweep", "update", "predict", "evaluate")
ON_HEAD = ("report", "export", "list")

# A job runs in a copy of the checkout; `ray submit` sends this file alone, and the cluster file mounts the rest.
for checkout in (Path(__file__).resolve().parent.parent, Path.home() / "distcl-checkout"):
    if (checkout / "distcl" / "cli.py").is_file():
        sys.path.insert(0, str(checkout))
        break

from distcl.cli import main  # noqa: E402

arguments = sys.argv[1:] or ["--help"]
if arguments[0] not in (*ON_CLUSTER, *ON_HEAD):
    arguments.insert(0, "run")
if arguments[0] in ON_CLUSTER and not any(argument.startswith("--address") for argument in arguments):
    arguments += ["--address", "auto"]

# A job's folder is deleted after it, so only what is already there is looked for in it.
for position, argument in enumerate(arguments[1:], 1):
    key, equals, value = argument.rpartition("=")
    is_input = key == "data.source" or not (equals or arguments[position - 1].startswith("--out"))
    is_config = arguments[0] in ("run", "sweep") and not equals  # a folder may have a preset's name
    if is_input and value and (Path(value).is_file() if is_config else Path(value).exists()):
        arguments[position] = key + equals + str(Path(value).resolve())
os.chdir(Path.home())
sys.argv[1:] = arguments
main()
