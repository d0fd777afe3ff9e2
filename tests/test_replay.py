import numpy as np
import pytest
import torch
from scipy import special, stats

from distcl.common.arrays import weights_of
from distcl.data.inputs import Inputs
from distcl.data.split import Split
from distcl.methods.baselines.derpp import DerppTraining
from distcl.methods.baselines.replay import Reservoir
from distcl.models.backbones import Architecture
from distcl.models.classifier import Classifier, pixels
from distcl.settings.config import load_config
from tests.helpers import CPU, run, state_of, tiny


def reservoir(labels, rng, width=0):
    images, logits = rng.integers(0, 256, (len(labels), 1, 2, 2), np.uint8), rng.normal(size=(len(labels), width))
    return Reservoir(images, np.array(labels), rng.random(len(labels)), logits.astype("f"), np.full(len(labels), width))


def test_every_image_has_the_same_chance_whenever_it_came():
    rng, kept = np.random.default_rng(0), np.zeros(30)
    for _ in range(1000):
        both = reservoir(range(5), rng).joined(reservoir(range(5, 25), rng), 6)
        kept[both.joined(reservoir(range(25, 30), rng), 6).labels] += 1
    assert kept.sum() == 6000 and stats.chisquare(kept).pvalue > 0.01


def test_derpp_s_loss():
    rng, architecture = np.random.default_rng(0), Architecture(Inputs.neutral((1, 2, 2)), "mlp", (5,), 3)
    old = reservoir([0, 1], rng, 2).joined(reservoir([2, 2], rng, 3), 4)
    task = Split(rng.integers(0, 256, (6, 1, 2, 2), np.uint8), np.array([3, 4] * 3))
    config = load_config("derpp-digits", ["method.alpha=0.3", "method.beta=0.7"]).method
    start = weights_of(Classifier(architecture, 3))
    training = DerppTraining(CPU, (0, 2, "classifier"), task, old, config, architecture, 5, start)
    (rows,) = training.batches(0)
    assert sorted(rows[:6].tolist()) == list(range(6)) and len(rows) == 18 and rows[6:].min() >= 6

    images = pixels(training.images[rows])
    with torch.no_grad():
        logits = training.model(images).numpy()
    entropies = -special.log_softmax(logits, 1)[range(18), training.labels[rows]]
    errors = [
        (logits[n][: old.widths[row]] - old.logits[row, : old.widths[row]]) ** 2
        for n, row in enumerate(rows[6:12] - 6, 6)
    ]
    expected = entropies[:6].mean() + 0.3 * np.concatenate(errors).mean() + 0.7 * entropies[12:].mean()
    assert training.loss(images, rows).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("method", ["replay", "derpp"])
def test_a_small_reservoir_stops_most_forgetting(method, data, reference, tmp_path):
    result = run(tiny(method, data, exemplars=30), tmp_path, "method.train.epochs=10")
    assert result.summary["final_accuracy"] > reference("finetune").summary["final_accuracy"] + 0.3
    assert len(state_of(result)["reservoir"]["images"]) == 30
