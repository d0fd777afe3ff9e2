import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.common import RUNS, in_turns, load, publish, seconds
from benchmarks.inputs import as_npz
from distcl.settings.config import load_config

RESNET = ["method.backbone=resnet20", "method.widths=[]", "method.train.epochs=2", "method.train.augment=[crop,flip]"]
CASES = {
    **{f"{name}-mlp": (name, "fashion-mnist", 10, [], 3) for name in ("finetune", "lwf", "ewc")},
    **{f"{name}-resnet20": (name, "cifar100", 20, RESNET, 1) for name in ("finetune", "lwf", "ewc")},
}
"""The method, the data set and how many of its classes, changes to `compare/METHOD`, and the rounds."""


def measure(name, data, classes, changes, rounds):
    root = RUNS / "peer"
    config = load_config(f"compare/{name}", [*changes, f"data.source={as_npz(data, classes)}", "data.validation=0"])
    root.mkdir(parents=True, exist_ok=True)
    (root / "config.json").write_text(json.dumps(config.model_dump()))
    (root / "config.yaml").write_text(config.to_yaml())

    def timed(*arguments):
        shutil.rmtree(root / "run", ignore_errors=True)
        return seconds(partial(subprocess.run, [sys.executable, *arguments], capture_output=True, check=True))

    contenders = {
        "distcl": partial(timed, "-m", "distcl", "run", root / "config.yaml", "--out", root / "run"),
        "avalanche": partial(timed, Path(__file__).with_name("with_avalanche.py"), root / "config.json"),
    }
    return in_turns(contenders, rounds)


for case in sys.argv[1:] or [case for case in CASES if case not in load("speed/peer")]:
    publish("speed/peer", load("speed/peer") | {case: measure(*CASES[case])})
