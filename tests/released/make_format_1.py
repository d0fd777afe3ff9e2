"""Writes format-1.tar.xz: tiny runs, and their answers, as release 0.1.0 stores them. It runs on that release only:

git worktree add /tmp/release b37405c
PYTHONPATH=/tmp/release python tests/released/make_format_1.py
"""

import json
import os
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import timm
import torch
import yaml
from inputs import write_inputs
from safetensors.torch import save_file

import distcl
from distcl.methods import METHODS
from distcl.store.checkpoints import FORMAT, Checkpoints
from tests.helpers import tiny

ARCHIVE = Path(__file__).absolute().with_name("format-1.tar.xz")
WORK = Path("/tmp/distcl-format-1")
SIX = {"scenario.class_order": list("012345")}


def run(name, config, changes):
    return distcl.run(config, changes, out=f"runs/{name}", progress=False)


def interrupt(name, config, changes):
    """Stops at the first checkpoint that holds some of the second task's training."""
    save = Checkpoints.save

    def save_and_stop(self, parts):
        save(self, parts)
        if any(part.startswith("work/1/") for part in parts):
            raise KeyboardInterrupt

    with mock.patch.object(Checkpoints, "save", save_and_stop):
        try:
            run(name, config, changes | {"cluster.checkpoint_seconds": 0})
        except KeyboardInterrupt:
            return
    raise AssertionError(f"{name} was never stopped")


def trunk():
    """Random weights, rounded to a few values, which compress well."""
    torch.manual_seed(0)
    weights = timm.create_model("test_vit").state_dict()
    coarse = {name: (value / 0.03).round() * 0.03 if value.ndim > 1 else value for name, value in weights.items()}
    save_file(coarse, "vit.safetensors")
    return {"method.pretrained": "test_vit.r160_in1k", "method.pretrained_file": "vit.safetensors"}


def anonymous(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def main():
    assert FORMAT == 1
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir()
    os.chdir(WORK)
    write_inputs(WORK)

    finished = [run(method, tiny(method, "digits"), SIX) for method in METHODS]
    finished.append(run("permuted", tiny("finetune", "digits"), SIX | {"scenario.kind": "permuted", "seed": 3}))
    finished.append(run("plugged", tiny("fecam", "digits", backbone="plugged:thin"), SIX))
    finished.append(run("own", tiny("fecam", "old"), {"scenario.tasks": 2, "data.validation": 0}))
    small = {"data.source": "old", "data.image_size": 32, "cluster.workers": 0}
    finished.append(run("photos", "photos", small | trunk()))
    finished.append(distcl.update("runs/own", "new", out="runs/update", progress=False))

    Path("tiny.yaml").write_text(yaml.safe_dump(tiny("fetril", "digits")))
    distcl.sweep("tiny.yaml", {"seed": [0, 1]}, out="runs/sweep", progress=False)
    interrupt("interrupted", tiny("evocl", "digits"), SIX)
    interrupt("interrupted-own", tiny("finetune", "old"), {"scenario.tasks": 2})

    answers = {}
    for each in finished:
        task = 1 if each.summary["task_ids"] else None
        answers[Path(each.path).name] = {"task": task, "rows": distcl.predict(each, "inbox", task=task)}
    Path("runs/answers.json").write_text(json.dumps(answers))
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        archive.add("runs", filter=anonymous)


if __name__ == "__main__":
    main()
