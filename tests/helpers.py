"""Tiny configs and data sets, and ways to look into a run."""

import io
import os
import shutil
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_digits

import distcl
from distcl.data.frame_choice import choose_frame
from distcl.data.images import decode_all
from distcl.data.scenarios import Plan
from distcl.engine.sweep_schedule import begun
from distcl.settings import DataConfig, ScenarioConfig
from distcl.store.checkpoints import Checkpoints, section
from distcl.store.run_folder import RunFolder
from distcl.store.serialisation import encode

ROOT = Path(__file__).parent.parent
CPU = torch.device("cpu")
VIT = "test_vit.r160_in1k"
HEADLINE = ["evocl", "seed", "esgr", "cleas"]

_TRAIN = {"epochs": 3, "batch_size": 16, "lr": 0.01, "augment": []}
_SMALL = {"backbone": "mlp", "widths": [24], "latent": 12, "train": _TRAIN}
_GAN = {"generator": {"width": 8, "iterations": 6, "batch_size": 8}}
TINY = {
    "evocl": _SMALL
    | {
        "offspring": 14,
        "chunk": 4,
        "generations": 12,
        "round": 5,
        "batch_size": 16,
        "probes": {"draws": 200},
    },
    "seed": _SMALL
    | {"backbone": "resnet10", "widths": [4, 8], "experts": 2, "finetune": _TRAIN | {"augment": ["crop"]}},
    "esgr": _SMALL | _GAN | {"exemplars": 24},
    "cleas": {
        "widths": [12, 8],
        "new": 4,
        "candidates": 8,
        "rollouts": 4,
        "group": 2,
        "steps": 6,
        "first_steps": 30,
        "final_steps": 30,
    },
    "dgr": _SMALL | _GAN,
    **dict.fromkeys(["icarl", "replay", "derpp"], _SMALL | {"exemplars": 24}),
    **dict.fromkeys(["dsal", "ranpac"], _SMALL | {"expansion": 64}),
    **dict.fromkeys(["pass", "il2a", "ssre", "kcema"], _SMALL | {"finetune": _TRAIN}),
}


def tiny(method, source, **method_keys):
    return {
        "data": {"source": str(source)},
        "scenario": {"tasks": 3},
        "method": {"name": method, **TINY.get(method, _SMALL), **method_keys},
        "cluster": {"workers": 0, "gpus_per_worker": 0},
    }


def run(config, out, *overrides):
    return distcl.run(config, overrides, out=out, progress=False)


@cache
def digits(classes=6, each=30):
    """uint8 images [N, 8, 8] and their labels."""
    found = load_digits()
    rows = np.concatenate([np.flatnonzero(found.target == label)[:each] for label in range(classes)])
    return (found.images[rows] * 15).astype(np.uint8), found.target[rows]


def write_folders(root, images, labels):
    for number, (image, label) in enumerate(zip(images, labels)):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / str(label) / f"{number:04}.png")
    return root


def encoded(image, kind="PNG", **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def scenario(source, tasks=1, kind="class", seed=0, order="natural", **data):
    """The tasks that a run on pixels would get."""
    config = DataConfig(source=str(source), **data)
    plan = Plan(config, ScenarioConfig(tasks=tasks, kind=kind, class_order=order), seed)
    plan.check()
    images = decode_all(plan.selections, choose_frame(config, plan.training_selections), config.channels == "auto")
    return plan.scenario(images, by_content=not config.named)


def sizes(found):
    """How many images a one-task scenario has for training, validation and the test."""
    return [len(split) for split in (found.tasks[0].train, *found.validation, *found.test)]


def learn(source, out, *overrides):
    """One task of FeCAM on the pixels, as the docs' first example."""
    return run("fecam-digits", out, f"data.source={source}", "scenario.tasks=1", "cluster.workers=0", *overrides)


def update(source, data, out, *overrides, **options):
    return distcl.update(source, data, overrides, out=out, progress=False, **options)


def schedule_in_this_process(folder, jobs, *_):
    for job in jobs:
        distcl.resume(begun(folder, job.member).address, job.changes, progress=False)
    return {}


def state_of(path):
    return section(Checkpoints(RunFolder(path)).load(), "model")


def weights(path):
    """All of a run's model, in a form that compares bit for bit."""
    return {name: encode(tree) for name, tree in state_of(path).items()}


def cli(*arguments, **options):
    command = [sys.executable, "-m", "distcl", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return found


def log_of(path):
    return (path / "log.txt").read_text() if (path / "log.txt").exists() else ""


@cache
def _can_unshare():
    return subprocess.run("unshare --net --mount ip link", shell=True, capture_output=True).returncode == 0


needs_namespaces = pytest.mark.skipif(not _can_unshare(), reason="needs root, and iproute2, for a network namespace")
needs_lab = pytest.mark.skipif(
    not (_can_unshare() and shutil.which("rsync") and Path("/usr/sbin/sshd").exists()),
    reason="needs root, iproute2, rsync and sshd",
)


def in_lab(hosts, *arguments):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "PYTHONPATH": ""}
    command = [ROOT / "tests/bin/ray-lab", str(hosts), sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return done.stdout


def shell(command):
    done = subprocess.run(command, shell=True, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


def needs_data(name):
    present = "DISTCL_DATA" in os.environ and Path(os.environ["DISTCL_DATA"], name).exists()
    return pytest.mark.skipif(not present, reason=f"needs $DISTCL_DATA/{name}")
