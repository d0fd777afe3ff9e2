"""Every published preset starts, and takes a few steps, on small generated data."""

import numpy as np
import pytest
import timm
from safetensors.torch import save_file

from distcl.settings.config import load_config, presets
from distcl.settings.parsing import flatten
from tests.helpers import run

SHORT = {"train.epochs": 1, "finetune.epochs": 1, "epochs": 1, "generator.iterations": 1, "generator.critic_steps": 1}
SHORT |= {"generator.batch_size": 2, "candidates": 2, "steps": 2, "first_steps": 2, "offspring": 2, "parents": 2}
SHORT |= {"experts": 1, "batch_size": 8}


@pytest.mark.parametrize("name", [name for name in presets() if name.startswith("paper/")])
def test_a_published_preset_takes_a_few_steps(name, tmp_path, monkeypatch):
    monkeypatch.setattr("distcl.methods.rehearsal.gan.SAMPLE_BATCH", 4)
    monkeypatch.setattr("distcl.methods.esgr.method.SHOWN", 1)
    keys, shape = dict(flatten(load_config(name).method.model_dump())), (28, 28) if "mnist" in name else (32, 32, 3)
    np.savez(
        tmp_path / "a.npz", x=np.random.default_rng(0).integers(0, 256, (12, *shape), np.uint8), y=np.arange(12) % 3
    )
    changes = [f"method.{key}={value}" for key, value in SHORT.items() if key in keys]
    changes += [
        f"data.source={tmp_path / 'a.npz'}",
        "scenario.tasks=2",
        "scenario.class_order=natural",
        *("scenario.classes=0", "scenario.domains=[]"),
        "cluster.workers=0",
    ]
    if keys.get("pretrained"):
        save_file(timm.create_model(keys["pretrained"]).state_dict(), tmp_path / "w.safetensors")
        changes += [f"method.pretrained_file={tmp_path / 'w.safetensors'}"]
    assert len(run(name, tmp_path / "run", *changes).summary["accuracy_matrix"]) == 2
