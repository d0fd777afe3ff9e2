import numpy as np
import pytest
import torch
from scipy import linalg
from sklearn.linear_model import LogisticRegression, Ridge
from torch.nn import functional as F

import distcl
from distcl.common.arrays import weights_of
from distcl.data.inputs import Inputs
from distcl.data.split import Split
from distcl.methods.evocl import evolution, probes
from distcl.methods.evocl.config import ProbeConfig
from distcl.methods.evocl.individual import FirstTask, Individual
from distcl.methods.evocl.objective import Buffer, Problem
from distcl.methods.evocl.space import SHRINKAGE, discriminants
from distcl.methods.evocl.truncation import TruncationPopulation
from distcl.models.backbones import Architecture
from distcl.models.linear import fit_drift, fit_head
from distcl.settings.config import load_config
from tests.helpers import CPU, digits, needs_data, run, state_of, tiny, weights

TRUNCATION = {"selection": "truncation", "parents": 4}
UNSTEERED = {"steer": False, "sigma": 0.02}
INSERT = {"pretrained": "a_vit", "widths": [4], "latent": 64}


def population(**keys):
    config, rng = (
        load_config(tiny("evocl", "digits", **TRUNCATION, generations=10, **keys)).method,
        np.random.default_rng(0),
    )
    architecture = Architecture.of(config, Inputs((1, 8, 8), (0.0,), (1.0,)))
    data = Split(rng.integers(0, 256, (150, 1, 8, 8), np.uint8), np.r_[rng.integers(3, 5, 50), np.arange(100) // 20])
    buffer = Buffer(rng.standard_normal((30, config.latent), np.float32), np.arange(30) % 3)
    previous = Individual(architecture, 3)
    if config.inserts:  # the ViT's own weights, and an insert that has left the identity
        for values in previous.extractor.state_dict().values():
            values.normal_(std=0.2)
    problem = Problem(config, architecture, weights_of(previous), buffer, images=50, old_probes=60)
    unit = TruncationPopulation(CPU, (0, 1), problem, data)
    extractor = {name: value for name, value in problem.previous.items() if name.startswith("extractor")}
    unit.restore(unit.first_snapshot(weights_of(Individual(architecture, 5, config.adapter_width)) | extractor))
    unit.select(0, list(range(4, 8)))  # so that the parents differ
    return unit, Individual.of(CPU, architecture, problem.previous)


def child(unit, generation, number):
    parents = unit.parents
    unit.select(generation, [number])
    built, unit.parents = unit.best(), parents
    return built


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"widths": [16, 12], "mutation": {"rank": 3}},
        {"mutation": {"rank": 0}},
        {"mutation": UNSTEERED},
        {"mutation": UNSTEERED | {"rank": 2}},
        {"mutation": UNSTEERED | {"rank": 0}, "past_loss": False},
        {"backbone": "convnet", "widths": [3, 5]},
        {"freeze_extractor": True},
        {"mutation": UNSTEERED, "weight_penalty": 0.01},
        INSERT | {"backbone": "insert", "mutation": UNSTEERED},
        INSERT | {"backbone": "inner-insert", "mutation": UNSTEERED},
        INSERT | {"backbone": "inner-insert", "mutation": UNSTEERED | {"rank": 0}},
    ],
)
def test_fast_scores_equal_building_each_child_and_running_it(keys):
    unit, previous = population(alpha=0.7, **keys)
    batch, fast = unit.objective.batch_of(unit.objective.rows_of((0, 1), 1)), unit.score(range(18), 1)
    size, plain = len(batch.images), []
    for number in range(18):
        individual = Individual.of(CPU, unit.architecture, child(unit, 1, number))
        features = individual.features(batch.images)
        logits = individual.head(torch.cat([features, individual.adapt(batch.previous.T[size:])]))
        entropy = F.cross_entropy(logits, batch.labels, reduction="none") / len(logits)
        error = (individual.adapt(previous.features(batch.images)) - features).square().sum(1).mean()
        penalty = keys.get("weight_penalty", 0) * sum(w.square().sum() for w in individual.extractor.parameters())
        plain.append([entropy[batch.labels >= 3].sum(), entropy[batch.labels < 3].sum(), 0.7 * error + penalty])
    np.testing.assert_allclose(fast, plain, rtol=1e-3, atol=1e-6)
    assert len(np.unique(fast.sum(1))) == 18


@pytest.mark.parametrize("rank", [0, 1, 4])
def test_a_mutation_has_deviation_sigma_and_its_rank(rank):
    unit, _ = population(offspring=200, mutation={"steer": False, "sigma": 0.1, "first_layer": 1, "rank": rank})
    unit.parents = torch.zeros_like(unit.parents)
    changes = np.array(
        [child(unit, 0, n)["extractor.1.1.weight"] - unit.best()["extractor.1.1.weight"] for n in range(4, 200)]
    )
    assert changes.std() == pytest.approx(0.1, rel=0.05)
    assert np.linalg.matrix_rank(changes[0], tol=1e-4) == (rank or 24)


def test_while_the_head_alone_mutates_its_noise_is_boosted():
    mutation = {"steer": False, "sigma": 0.01, "final": 1, "head": 2, "head_only": 0.5, "head_only_boost": 10}
    unit, _ = population(offspring=200, mutation=mutation)
    unit.parents = torch.zeros_like(unit.parents)

    def deviation(generation, name):
        return np.std([child(unit, generation, n)[name] - unit.best()[name] for n in range(4, 200)])

    assert [deviation(4, "head.weight"), deviation(5, "head.weight")] == pytest.approx([0.2, 0.02], rel=0.1)
    assert deviation(4, "extractor.2.weight") == 0 < deviation(5, "extractor.2.weight")


def test_without_noise_a_child_lies_between_two_parents():
    unit, _ = population(mutation={"head_only": 1})
    parents = unit.space.genes(unit.parents)[0].flatten(1) + torch.randn(4, 24 * 6)
    unit.space.genes(unit.parents)[0].copy_(parents.view(4, 24, -1))
    unit.select(1, list(range(4, 18)))
    shares = linalg.lstsq(parents.T.double(), unit.space.genes(unit.parents)[0].flatten(1).T.double())[0].T
    np.testing.assert_allclose(shares.sum(1), 1, atol=1e-3)
    assert ((shares > 1e-3).sum(1) <= 2).all() and shares.min() > -1e-3


def test_the_published_past_batch_grows_with_the_old_classes():
    unit, _ = population(probes={"clusters": 0}, mutation=UNSTEERED)
    unit.objective.old_probes = 0
    labels = unit.objective.batch_of(unit.objective.rows_of((0, 1), 0)).labels
    assert ((labels >= 3).sum(), (labels < 3).sum()) == (16, 24)


@pytest.mark.parametrize("images", [200, 10])
def test_steering_directions_are_ridge_regression(images):
    inputs, labels = torch.randn(images, 20), torch.arange(images) % 3
    damping = SHRINKAGE * float((inputs - inputs.mean(0)).square().sum(0).mean())
    expected, ours = (
        Ridge(damping).fit(inputs.numpy(), np.eye(3)[labels]).coef_,
        discriminants(inputs, torch.eye(3)[labels])[:3, :20],
    )
    np.testing.assert_allclose(ours / ours.norm(), expected / np.linalg.norm(expected), atol=1e-4)


def test_mirrored_probes_have_the_exact_mean_and_jitter_adds_its_share_of_variance():
    images = (torch.randn(4000, 16) @ torch.randn(16, 16)).view(-1, 1, 4, 4)
    mixture = probes.fit_mixture(images, 1, 2)
    rest = probes.fit_shared_variation(left := probes.residues(images, mixture), None, 16)
    config = ProbeConfig(shared_rank=16, jitter=0.5, mirrored=True)
    drawn = probes.draw(mixture, rest, 40000, config, np.random.default_rng(0), CPU).flatten(1)
    np.testing.assert_allclose(drawn.mean(0), mixture[0].mean.flatten(), atol=1e-4)
    expected = images.flatten(1).T.cov() + 0.5 * left.var(0).mean() * torch.eye(16)
    assert (drawn.T.cov() - expected).norm() < 0.04 * expected.norm()


def test_rotations_are_classes_of_their_own_in_the_first_task_alone():
    images, labels = digits(3)
    data = Split(images[:, None], labels)
    keys = {"rotations": True, "temperature": 0.125, "widths": [64], "train": {"epochs": 40, "batch_size": 16}}
    config = load_config(tiny("evocl", "digits", **keys)).method
    architecture = Architecture.of(config, data.measure())
    training = FirstTask(CPU, (0, 0, "first task"), data, config, architecture, 3, {})
    training.finish()
    for turns in range(4):
        turned = torch.tensor(np.rot90(data.images, turns, (2, 3)) / 255).float()
        assert np.mean(training.model(turned).argmax(1).numpy() == labels + 3 * turns) > 0.85
    upright, kept = torch.tensor(data.images) / 255, Individual.of(CPU, architecture, training.result())
    torch.testing.assert_close(kept(upright), 8 * training.model(upright)[:, :3])


@pytest.mark.parametrize(
    "keys", [{"step": 0.03}, TRUNCATION | {"mutation": {"steer": False, "sigma": 0.05, "head": 5}}]
)
def test_an_evolved_first_task_learns_without_a_gradient(keys, data, tmp_path, monkeypatch):
    monkeypatch.delattr(torch.Tensor, "backward")
    keys = {"evolve_first_task": True, "refit": False, "adapter_width": 4, "generations": 60, **keys}
    assert run(tiny("evocl", data, **keys), tmp_path).summary["accuracy_matrix"][0][0] > 0.9


def test_probes_have_their_class_s_mean_and_main_axes():
    images = (0.5 + torch.randn(4000, 2) @ torch.randn(2, 16) * 0.03).view(-1, 1, 4, 4)
    drawn = probes.draw(
        probes.fit_mixture(images, 1, 2), None, 20000, ProbeConfig(), np.random.default_rng(0), CPU
    ).flatten(1)
    np.testing.assert_allclose(drawn.mean(0), images.flatten(1).mean(0), atol=3e-3)
    np.testing.assert_allclose(drawn.T.cov(), probes.SPREAD**2 * images.flatten(1).T.cov(), atol=4e-4)


def test_the_head_is_logistic_regression_and_the_drift_least_squares():
    labels = torch.arange(600) % 3
    features = torch.randn(600, 4) + torch.eye(4)[labels]
    weight, bias = fit_head(features, labels, 3, 0)
    expected = LogisticRegression(C=1e8, tol=1e-8).fit(features.numpy(), labels).predict_proba(features.numpy())
    np.testing.assert_allclose(F.linear(features, weight, bias).softmax(1), expected, atol=2e-3)
    matrix = torch.randn(4, 4)
    found, shift = fit_drift(features, features @ matrix + 2, 0)
    np.testing.assert_allclose(torch.cat([found, shift[None]]), torch.cat([matrix, torch.full((1, 4), 2)]), atol=1e-4)


@pytest.mark.parametrize(
    ("keys", "changes"),
    [
        ({}, True),
        (TRUNCATION, True),
        ({"optimizer": "sgd"}, True),
        ({"optimizer": "adam"}, True),
        ({"refit": False, "adapter_width": 4, "probes": {"clusters": 0}}, True),
        (TRUNCATION | {"refit": False, "mutation": UNSTEERED, "probes": {"clusters": 0}}, True),
        (TRUNCATION | {"backbone": "convnet", "widths": [4]}, True),
        (TRUNCATION | {"freeze_extractor": True, "refit": False}, False),
        ({"freeze_extractor": True, "refit": False, "adapter_width": 4, "optimizer": "sgd"}, False),
    ],
)
def test_every_layer_of_the_extractor_changes_unless_frozen(keys, changes, data, tmp_path):
    first = state_of(run(tiny("evocl", data, **keys), tmp_path / "a", "scenario.tasks=1", "scenario.class_order=[0,1]"))
    last = state_of(run(tiny("evocl", data, **keys), tmp_path / "b"))
    for name in (name for name in first["network"] if name.startswith("extractor")):
        moved = np.abs(first["network"][name] - last["network"][name]).max()
        assert moved > 1e-5 if changes else moved == 0


@pytest.mark.parametrize("keys", [{}, TRUNCATION, TRUNCATION | {"mutation": UNSTEERED}])
def test_resuming_after_a_snapshot(keys, data, every_checkpoint, tmp_path, monkeypatch):
    whole, advance = run(tiny("evocl", data, **keys), tmp_path / "a"), evolution.Search.advance
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(evolution.Search, "advance", lambda *a: 1 / 0 if a[1] == 8 else advance(*a))
        run(tiny("evocl", data, **keys), tmp_path / "b", "cluster.checkpoint_seconds=0")
    assert weights(distcl.resume(tmp_path / "b", progress=False)) == weights(whole)


@pytest.mark.parametrize("change", ["method.mutation.sigma=0.1", "method.parents=16", "method.weight_penalty=1"])
def test_the_poster_s_keys_choose_its_search(change):
    chosen = load_config("evocl-mnist", [change]).method
    assert chosen.selection == "truncation" and chosen.buffer == 1024


def test_the_weighted_search_refuses_the_poster_s_keys():
    with pytest.raises(distcl.InputError, match="parents belongs to selection 'truncation'"):
        load_config("evocl-mnist", ["method.selection=weighted", "method.parents=8"])


def test_another_backbone_does_not_inherit_the_mlp_s_width():
    assert load_config("evocl-mnist", ["method.backbone=resnet20"]).method.widths == []


def test_gradient_descent_has_the_weight_penalty_too(data, tmp_path):
    def size(penalty):
        config = tiny("evocl", data, **TRUNCATION, optimizer="sgd", weight_penalty=penalty)
        return np.linalg.norm(state_of(run(config, tmp_path / str(penalty)))["network"]["extractor.1.1.weight"])

    assert size(10) < 0.7 * size(0)


def test_a_loss_that_is_not_finite_stops_the_run_and_leaves_the_last_model(data, tmp_path):
    with pytest.raises(distcl.DistclError, match="task 1, generation 0"):
        run(tiny("evocl", data, **TRUNCATION, mutation={"sigma": 1e35}), tmp_path)
    assert state_of(tmp_path)["buffer"]["labels"].max() == 1


@needs_data("mnist")
def test_evolving_beats_freezing_on_mnist(tmp_path):
    short = [
        "cluster.workers=0",
        "scenario.tasks=2",
        "method.widths=[128]",
        "method.latent=16",
        "method.generations=60",
        "method.probes.draws=10000",
    ]
    evolved = run("evocl-mnist", tmp_path / "a", *short).summary["validation"]["final_accuracy"]
    frozen = run("evocl-mnist", tmp_path / "b", *short, "method.freeze_extractor=true").summary["validation"]
    assert evolved > frozen["final_accuracy"] + 0.01
