import json
import sys
from functools import partial
from pathlib import Path

from benchmarks.common import RUNS, by_precision, command_seconds, distcl_seconds, in_turns, load, publish
from benchmarks.inputs import as_npz
from distcl.settings.config import load_config

RESNET = ["method.backbone=resnet20", "method.widths=[]", "method.train.epochs=2", "method.train.augment=[crop,flip]"]
CASES = {
    **{f"{name}-mlp": (name, "fashion-mnist", 10, []) for name in ("finetune", "lwf", "ewc")},
    **{f"{name}-resnet20": (name, "cifar100", 20, RESNET) for name in ("finetune", "lwf", "ewc")},
}
"""The method, the data set and how many of its classes, and changes to `compare/METHOD`."""


def measure(name, data, classes, changes):
    root = RUNS / "peer"
    config = load_config(f"compare/{name}", [*changes, f"data.source={as_npz(data, classes)}", "data.validation=0"])
    root.mkdir(parents=True, exist_ok=True)
    (root / "config.json").write_text(json.dumps(config.model_dump()))
    (root / "config.yaml").write_text(config.to_yaml())
    script = Path(__file__).with_name("with_avalanche.py")
    contenders = {
        "distcl": partial(distcl_seconds, "run", root / "config.yaml", out=root / "run"),
        "avalanche": partial(command_seconds, script, root / "config.json"),
    }
    return in_turns(contenders, 1)


RESULT = by_precision("speed/peer")
for case in sys.argv[1:] or [case for case in CASES if case not in load(RESULT)]:
    publish(RESULT, load(RESULT) | {case: measure(*CASES[case])})
