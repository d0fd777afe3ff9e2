"""No worker code may assume the CPU."""

import numpy as np
import pytest
import torch

import distcl
from distcl.methods import METHODS
from distcl.runtime.worker import Worker
from distcl.training.loop import Loop
from tests.helpers import digits, run, tiny

STEPS = {"restore", "select", "score", "know", "log_likelihoods", "sample", "logits", "features"}
"""The calls that repeat. The rest, once a task, read values, which `meta` tensors do not have."""
VARIANTS = [
    *((method, {}) for method in METHODS),
    ("evocl", {"backbone": "convnet", "widths": [4]}),
    ("evocl", {"optimizer": "sgd"}),
    ("evocl", {"mutation": {"steer": False}}),
    ("seed", {"train": {"epochs": 1, "augment": ["crop", "flip", "policy", "cutout"]}}),
    ("esgr", {"balance": "v2", "generator": {"kind": "conv", "width": 4, "iterations": 3, "group": 2}}),
    ("esgr", {"generator": {"kind": "conditional", "width": 4, "iterations": 3}}),
    ("cleas", {"widths": [4, 4], "kernels": [3, 3], "grow_kernels": True, "head": [5]}),
]


@pytest.mark.filterwarnings("ignore:for .* copying from a non-meta")
@pytest.mark.parametrize(("method", "keys"), VARIANTS)
def test_worker_steps_run_on_the_meta_device(method, keys, data, tmp_path, monkeypatch):
    requests, answer, cpu = [], Worker.run, torch.Tensor.cpu
    monkeypatch.setattr(Worker, "run", lambda self, request: requests.append(request) or answer(self, request))
    run(tiny(method, data, **keys), tmp_path)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: torch.zeros(x.shape, dtype=x.dtype) if x.is_meta else cpu(x))
    for optimizer in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        monkeypatch.setattr(optimizer, "step", lambda self: None)  # the fused ones know no meta device

    units, steps = {}, 0
    for request in requests:
        if request.recipe:
            units[request.unit] = request.recipe[0](torch.device("meta"), *request.recipe[1])
        unit = units[request.unit]
        if isinstance(unit, Loop):
            assert unit.step(min(1, unit.steps - 1)).is_meta
            steps += 1
        for name, arguments in request.invocations:
            if name in STEPS:
                getattr(unit, name)(*arguments)
    assert steps


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize(("method", "keys"), VARIANTS)
def test_a_run_on_cuda_stops_resumes_and_agrees_with_the_cpu(method, keys, data, tmp_path, monkeypatch):
    advance = Loop.advance

    def forget_and_advance(self, progress, seconds):
        self.done = 0  # so that every slice starts from its saved progress
        return advance(self, progress, 0)

    monkeypatch.setattr("distcl.training.loop.SYNC_STEPS", 2)
    monkeypatch.setattr(Loop, "advance", forget_and_advance)
    result = run(tiny(method, data, **keys), tmp_path, "cluster.gpus_per_worker=1")
    task = 0 if result.summary["task_ids"] else None
    on_gpu = distcl.load(result).predict(digits()[0], task)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    on_cpu = distcl.load(result).predict(digits()[0], task)
    assert np.mean([a.label == b.label for a, b in zip(on_gpu, on_cpu)]) > 0.97
