import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import distcl
from distcl.data.split import Split
from distcl.engine import driver
from distcl.engine.metrics import class_figures
from distcl.methods.esgr.replay import PooledTraining, new_portion, old_portion
from distcl.methods.rehearsal.exemplars import herd
from distcl.models import generators
from distcl.settings.config import load_config
from distcl.store.checkpoints import section
from distcl.store.run_folder import RunFolder
from distcl.training import workspace
from tests.helpers import CPU, digits, run, scenario, state_of, tiny, weights


def published(**keys):
    return load_config("paper/esgr-cifar100", {f"method.{key}": value for key, value in keys.items()}).method


def test_the_gradient_penalty_by_hand():
    # D(x) = x₁² + 2·x₂ has the slope (2·x₁, 2): of length 2 at x₁ = 0, and 2.5 at x₁ = 0.75.
    x = torch.tensor([[0.0, 5], [0.75, -1]], requires_grad=True)
    penalty = generators.gradient_penalty((x[:, 0] ** 2 + 2 * x[:, 1])[:, None], x)
    assert penalty.item() == pytest.approx((1**2 + 1.5**2) / 2)


def test_the_published_networks_have_the_published_sizes():
    sizes = [
        sum(p.numel() for p in build((3, 32, 32), 128, 1).parameters())
        for build in (generators.conv_generator, generators.conv_critic)
    ]
    assert sizes == [5_179_907, 4_114_689]


@pytest.mark.parametrize("kind", ["mlp", "conv"])
def test_classes_in_one_batched_model_do_not_affect_each_other(kind):
    generator, critic = (getattr(generators, f"{kind}_{part}")((1, 10, 7), 4, 3) for part in ("generator", "critic"))
    noise = torch.randn(5, 3, generators.NOISE, requires_grad=True)
    (slopes,) = torch.autograd.grad(critic(generator(noise.flatten(1)))[:, 1].square().sum(), noise)
    assert slopes.abs().sum((0, 2)).bool().tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("task", "m", "g", "old_in_batch", "steps"),
    list(zip(
        range(2, 11),
        [200, 100, 66, 50, 40, 33, 28, 25, 22],
        [750, 2000, 3287, 4500, 5750, 7075, 8428, 9500, 10863],
        [64, 85, 96, 102, 106, 109, 112, 113, 115],
        [79, 118, 157, 197, 236, 276, 313, 354, 392],
    )),
)  # fmt: skip
def test_balance_v2_has_the_published_sizes(task, m, g, old_in_batch, steps, monkeypatch):
    config, old = published(balance="v2"), 10 * (task - 1)
    assert old_portion(config, 500, 2000 // old) == (m, m, 500 - m)
    assert new_portion(config, 500, old) == (500, 500, g)
    labels = np.concatenate([np.arange(old).repeat(500), np.arange(old, old + 10).repeat(500 + g)])
    monkeypatch.setattr("distcl.training.supervised.ClassifierTraining.__init__", lambda *_: None)
    loop = PooledTraining(CPU, (), Split(labels, labels), config, None, range(old, old + 10), None)
    loop.key, loop.device, loop.config = (), CPU, config.train
    batches = loop.batches(0)
    assert (len(batches), len(batches[0].unique()), (labels[batches[0]] < old).sum()) == (steps, 128, old_in_batch)


@pytest.mark.parametrize(
    ("variant", "balance", "old", "new"),
    [
        ("gens", "none", (0, 0, 500), (500, 500, 0)),
        ("reals", "none", (200, 500, 0), (500, 500, 0)),
        ("mix", "none", (200, 200, 300), (500, 500, 0)),
        ("gens", "v1", (0, 0, 500), (0, 0, 500)),
        ("mix", "v1", (200, 200, 300), (200, 200, 300)),
    ],
)
def test_each_variant_s_training_set(variant, balance, old, new):
    config = published(variant=variant, balance=balance)
    assert (old_portion(config, 500, 200), new_portion(config, 500, 10)) == (old, new)


@pytest.mark.parametrize(
    ("final", "adaptation", "rate"),
    [
        (4611, 5437, 15.19),
        (3388, 6393, 47.00),
        (3597, 4624, 22.21),
        (3576, 6243, 42.72),
        (3803, 5082, 25.17),
        (3560, 4865, 26.82),
    ],
)
def test_the_forget_rate_of_the_published_rows(final, adaptation, rate):
    history = [[[[adaptation, 10_000]]], [[[2 * final - adaptation, 10_000]], [[adaptation, 10_000]]]]
    figures = class_figures(history)
    assert (figures["final"], figures["adaptation"]) == pytest.approx((final / 10_000, adaptation / 10_000))
    assert 100 * figures["forget_rate"] == pytest.approx(rate, abs=0.006)


@given(st.integers(2, 30), st.integers(0, 100))
def test_herding_greedily_approaches_the_mean(count, seed):
    features = np.random.default_rng(seed).standard_normal((count + 1, 5))
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    chosen = []
    for _ in range(count):
        rest = set(range(count + 1)) - set(chosen)
        chosen.append(min(rest, key=lambda row: np.linalg.norm(features[[*chosen, row]].mean(0) - features.mean(0))))
    assert herd(features, count).tolist() == chosen


@pytest.mark.parametrize(("budget", "selection"), [(3, "random"), (13, "confident"), (1000, "herding")])
def test_exemplars_are_real_images_within_the_budget(budget, selection, data, tmp_path, monkeypatch):
    learn, counts = driver.Driver.learn, []

    def learn_and_count(self, *arguments):
        learn(self, *arguments)
        counts.append(sum(len(each.images) for each in section(self.method.state, "exemplars").values()))

    monkeypatch.setattr(driver.Driver, "learn", learn_and_count)
    state = state_of(run(tiny("esgr", data, exemplars=budget, selection=selection), tmp_path))
    learned = np.bincount(scenario(data).tasks[0].train.labels)
    assert counts == [learned[:classes].clip(max=budget // classes).sum() for classes in (2, 4, 6)]
    images, labels = digits()
    assert {x.tobytes() for x in state["exemplars/1"]["images"]} <= {x.tobytes() for x in images[labels == 1]}


@pytest.mark.parametrize(
    "generator", [{"group": 1}, {"group": 2}, {"kind": "conditional", "width": 8, "iterations": 150}]
)
def test_a_shuffled_order_replays_the_right_classes(generator, tmp_path):
    shades = np.arange(4).repeat(30)
    images = (40 + 55 * shades[:, None, None] + np.random.default_rng(0).integers(0, 8, (120, 4, 4))).astype(np.uint8)
    np.savez(tmp_path / "shades.npz", x=images, y=shades)
    generator = {"width": 16, "iterations": 250, "batch_size": 16, "critic_steps": 1, "lr": 5e-3} | generator
    config = tiny("esgr", tmp_path / "shades.npz", variant="gens", generator=generator)
    result = run(config, tmp_path / "run", "scenario.tasks=2", "scenario.class_order=[3,0,1,2]")
    brightness = distcl.load(result).method.pictures()["samples"].mean((1, 2, 3, 4))
    assert brightness.argsort().tolist() == [1, 2, 3, 0]
    assert (tmp_path / "run/samples.png").exists()


def test_icarl_needs_an_exemplar_for_each_class_before_it_trains(data, tmp_path):
    with pytest.raises(distcl.InputError, match="6 classes need one each"):
        run(tiny("icarl", data, exemplars=5), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_generator_is_written_once(data, every_checkpoint, tmp_path, monkeypatch):
    write, names = RunFolder.write, []
    monkeypatch.setattr(
        RunFolder, "write", lambda self, name, content: (names.append(content), write(self, name, content))
    )
    stored = weights(run(tiny("esgr", data), tmp_path, "cluster.checkpoint_seconds=0"))
    assert [names.count(stored[f"generator {label}"]) for label in range(6)] == [1] * 6


@pytest.mark.parametrize("keys", [{"balance": "v2"}, {"variant": "gens"}])
def test_a_variant_can_borrow_generators(keys, data, reference, tmp_path, monkeypatch):
    reference("esgr")
    own, train, jobs = run(tiny("esgr", data, **keys), tmp_path / "a"), workspace.Workspace._job, set()
    monkeypatch.setattr(
        workspace.Workspace, "_job", lambda self, name, *a, **k: jobs.add(name) or train(self, name, *a, **k)
    )
    config = tiny("esgr", data, generators_from=reference("esgr").path, **keys)
    assert weights(run(config, tmp_path / "b")) == weights(own)
    assert jobs == {"classifier"}
    for change, cause in (("seed=1", "same data"), ("method.generator.lr=0.5", "other method.generator")):
        with pytest.raises(distcl.InputError, match=cause):
            run(config, tmp_path / "c", change)
