"""Each baseline forgets clearly more without the term that defines it.

Each margin is half of the gap that was measured, or less, so that other CPUs' rounding does not decide a test.
"""

import itertools
from statistics import mean
from typing import NamedTuple

import pytest
import torch
from torch.nn import functional as F

from distcl.methods.baselines import dsal, fecam, fetril, icarl
from tests.helpers import run

SEEDS = (0, 1, 2)
TWO_TASKS = {"tasks": 2}
THREE_TASKS = {"tasks": 3}
WITH_TASK_IDS = {"kind": "task", "tasks": 3}


class Accuracy(NamedTuple):
    """After the last task, as a mean over the seeds. `new` shows that a method did not simply refuse to learn."""

    old: float
    new: float


def training(epochs, lr=3e-3, batch_size=128):
    return {"epochs": epochs, "lr": lr, "batch_size": batch_size, "mixed_precision": False}


@pytest.fixture
def summaries(tmp_path):
    """Trains a method on the digits, once for each seed."""
    folders = (tmp_path / str(number) for number in itertools.count())

    def of(scenario, method):
        config = {
            "data": {"source": "digits"},
            "scenario": scenario,
            "method": method,
            "cluster": {"workers": 0, "gpus_per_worker": 0},
        }
        return [run(config | {"seed": seed}, next(folders)).summary for seed in SEEDS]

    return of


@pytest.fixture
def accuracy(summaries):
    def of(scenario, method):
        rows = [summary["accuracy_matrix"][-1] for summary in summaries(scenario, method)]
        return Accuracy(old=mean(mean(row[:-1]) for row in rows), new=mean(row[-1] for row in rows))

    return of


def test_joint_training_keeps_what_finetuning_loses(accuracy):
    joint = accuracy(THREE_TASKS, {"name": "joint", "train": training(5)})
    finetune = accuracy(THREE_TASKS, {"name": "finetune", "train": training(5)})
    assert joint.old > finetune.old + 0.45
    assert joint.new > 0.8 and finetune.new > 0.8


def test_lwf_s_distillation_keeps_old_tasks(accuracy):
    method = {"name": "lwf", "train": training(5, lr=0.02, batch_size=16)}
    whole = accuracy(WITH_TASK_IDS, method)
    without_distillation = accuracy(WITH_TASK_IDS, method | {"distillation": 0})
    assert whole.old > without_distillation.old + 0.1
    assert whole.new > 0.8


def test_ewc_s_penalty_keeps_old_tasks(accuracy):
    method = {"name": "ewc", "train": training(5, lr=0.02, batch_size=16), "stiffness": 1e5}
    whole = accuracy(WITH_TASK_IDS, method)
    without_penalty = accuracy(WITH_TASK_IDS, method | {"stiffness": 0})
    assert whole.old > without_penalty.old + 0.1
    assert whole.new > 0.8


@pytest.mark.parametrize(
    ("keys", "replay_margin"),
    [
        pytest.param({"name": "pass", "distillation": 3, "finetune": training(20)}, 0.35, id="pass"),
        pytest.param({"name": "il2a", "distillation": 3, "replay": 10, "finetune": training(20)}, 0.35, id="il2a"),
        pytest.param(
            {"name": "ssre", "distillation": 10, "threshold": 0.9, "finetune": training(40, lr=1e-3)}, 0.1, id="ssre"
        ),
    ],
)
def test_replayed_prototypes_and_feature_distillation_each_keep_old_classes(keys, replay_margin, accuracy):
    method = {"train": training(20)} | keys
    whole = accuracy(TWO_TASKS, method)
    without_replay = accuracy(TWO_TASKS, method | {"replay": 0})
    without_distillation = accuracy(TWO_TASKS, method | {"distillation": 0})
    assert whole.old > without_replay.old + replay_margin
    assert whole.old > without_distillation.old + 0.3
    assert whole.new > 0.6


def test_fetril_s_translated_features_keep_old_classes(accuracy, monkeypatch):
    def no_features(old_means, new_means, new):
        return [new[0][:0] for _ in old_means]

    method = {"name": "fetril", "train": training(20)}
    whole = accuracy(THREE_TASKS, method)
    monkeypatch.setattr(fetril, "translate", no_features)
    without_translation = accuracy(THREE_TASKS, method)
    assert whole.old > without_translation.old + 0.35
    assert whole.new > 0.8


def test_fecam_s_covariances_keep_old_classes_better_than_their_means_alone(accuracy, monkeypatch):
    def identity(covariances, *_):
        return torch.eye(covariances.shape[1], dtype=covariances.dtype).expand_as(covariances)

    method = {"name": "fecam", "train": training(20)}
    whole = accuracy({"tasks": 5}, method)
    monkeypatch.setattr(fecam, "shrunk", identity)
    euclidean = accuracy({"tasks": 5}, method)
    assert whole.old > euclidean.old + 0.1
    assert whole.new > 0.55


def test_dsal_s_gram_matrices_keep_old_classes(accuracy, monkeypatch):
    fit = dsal.DsalFitter.fit

    def fit_and_drop_the_gram_matrices(self, *arguments):
        streams = fit(self, *arguments)
        for stream in (streams.main, streams.second):
            stream.gram[:] = self.config.ridge * torch.eye(self.config.expansion)
        return streams

    method = {"name": "dsal", "train": training(10), "expansion": 256}
    whole = accuracy(THREE_TASKS, method)
    monkeypatch.setattr(dsal.DsalFitter, "fit", fit_and_drop_the_gram_matrices)
    without_gram_matrices = accuracy(THREE_TASKS, method)
    assert whole.old > without_gram_matrices.old + 0.3
    assert whole.new > 0.8


def test_icarl_s_distillation_keeps_old_classes(accuracy, monkeypatch):
    def loss_on_labels_alone(self, images, rows):
        logits = self.model(images)
        return F.binary_cross_entropy_with_logits(logits, F.one_hot(self.labels[rows], logits.shape[1]).float())

    method = {"name": "icarl", "backbone": "mlp", "train": training(10, lr=0.02, batch_size=64), "exemplars": 10}
    whole = accuracy(TWO_TASKS, method)
    monkeypatch.setattr(icarl.DistilledTraining, "loss", loss_on_labels_alone)
    without_distillation = accuracy(TWO_TASKS, method)
    assert whole.old > without_distillation.old + 0.12
    assert whole.new > 0.6


def test_icarl_s_rehearsal_keeps_old_classes(accuracy, monkeypatch):
    """The exemplars still give the classes' means; they are only left out of training."""
    start = icarl.DistilledTraining.__init__

    def start_without_exemplars(self, device, key, data, config, architecture, classes, weights):
        old_classes = len(weights["head.bias"]) if weights else 0
        start(self, device, key, data[data.labels >= old_classes], config, architecture, classes, weights)

    method = {"name": "icarl", "backbone": "mlp", "train": training(10, lr=0.02, batch_size=64), "exemplars": 200}
    whole = accuracy({"tasks": 5}, method)
    monkeypatch.setattr(icarl.DistilledTraining, "__init__", start_without_exemplars)
    without_rehearsal = accuracy({"tasks": 5}, method)
    assert whole.old > without_rehearsal.old + 0.1
    assert whole.new > 0.6


def test_dgr_s_generated_images_keep_old_classes(accuracy):
    scenario = {"tasks": 2, "class_order": ["0", "1", "2", "3"]}
    method = {"name": "dgr", "backbone": "mlp", "train": training(10, batch_size=64)}
    whole = accuracy(scenario, method | {"generator": {"width": 32, "iterations": 200}})
    # `real_weight` must stay below 1; this near to it the generated images count for nothing, so need no training.
    without_replay = accuracy(scenario, method | {"generator": {"iterations": 1}, "real_weight": 1 - 1e-9})
    assert whole.old > without_replay.old + 0.35
    assert whole.new > 0.8


def test_kcema_s_average_keeps_the_base_images(summaries):
    """Phases of about 20 images, at a high learning rate, make a student on its own forget."""
    scenario = {"kind": "instance", "tasks": 30}
    method = {"name": "kcema", "train": training(10), "finetune": training(3, lr=0.04)}
    method |= {"fused_labels": False, "dust": 0}  # the teacher then acts through the average alone
    averaged = mean(summary["base_forgetting"] for summary in summaries(scenario, method))
    student_alone = mean(summary["base_forgetting"] for summary in summaries(scenario, method | {"average": "none"}))
    assert averaged < student_alone - 0.05
