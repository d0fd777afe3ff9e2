"""Every verb for every method, through the CLI and through Python: `python -m benchmarks.verbs [METHOD...]`.

Each method's `-digits` preset learns folders of PNG files, and makes one pass over the large input.
"""

import shutil
import sys

import distcl
from benchmarks.common import RUNS, distcl_seconds, load, publish, seconds
from benchmarks.inputs import as_folders
from distcl.settings import registered_methods
from distcl.settings.config import load_config

SIZES = {"small": 20, "large": 1000}
"""Images of a class. A run learns eight classes, and an update two more."""
ROOT = RUNS / "verbs"


def verbs(method, size):
    """For each verb, its arguments and its options; both ways take the same."""
    config, run, out = load_config(f"{method}-digits"), ROOT / "run", ROOT / "out"
    first, later = (as_folders("fashion-mnist", classes, SIZES[size]) for classes in (range(8), range(8, 10)))
    changes = [f"data.source={first}", "scenario.tasks=4"]
    if size == "large":
        changes += [f"method.{key}.epochs=1" for key in ("train", "finetune") if hasattr(config.method, key)]
    task = {"task": 0} if config.scenario.task_ids else {}
    yield "run", [f"{method}-digits", changes], {"out": run}
    (run / "summary.json").unlink()
    yield "resume", [run], {}
    if not config.method.sees_old_data:
        yield "update", [run, later if config.scenario.kind in ("class", "task") else first], {"out": out / "update"}
    yield "predict", [run, first], task
    yield "evaluate", [run, first], task
    yield "info", [run], {}
    yield "edit", [run], {"out": out / "edit", "rename": "class 0=first"}
    yield "export", [run], {"output": out / "model.onnx"} | task
    yield "report", [run], {"output": out / "report.html"}


def through_python(verb, arguments, options):
    quiet = {"progress": False} if verb in ("run", "resume", "update") else {}
    return seconds(lambda: getattr(distcl, verb)(*arguments, **options, **quiet))


def through_the_cli(verb, arguments, options):
    words = [word for each in arguments for word in (each if isinstance(each, list) else [each])]
    return distcl_seconds(verb, *words, *(f"--{name}={value}" for name, value in options.items()))


def measure(method, size, way):
    shutil.rmtree(ROOT, ignore_errors=True)
    (ROOT / "out").mkdir(parents=True)
    return {verb: way(verb, arguments, options) for verb, arguments, options in verbs(method, size)}


def main(methods):
    measure("finetune", "small", through_python)  # a Python program pays for its imports once
    for method in methods or [name for name in registered_methods() if name not in load("speed/verbs")]:
        ways = {"python": through_python, "cli": through_the_cli}
        found = {size: {name: measure(method, size, way) for name, way in ways.items()} for size in SIZES}
        publish("speed/verbs", load("speed/verbs") | {method: found})


if __name__ == "__main__":
    main(sys.argv[1:])
