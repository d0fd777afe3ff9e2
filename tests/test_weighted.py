"""EvoCL's weighted search."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from distcl.common.arrays import weights_of
from distcl.data.inputs import Inputs
from distcl.data.split import Split
from distcl.errors import DistclError, InputError
from distcl.methods.evocl import evolution
from distcl.methods.evocl.families import draw_signs, orthogonal_signs, plan_chunks, plan_families, share_out
from distcl.methods.evocl.individual import Individual
from distcl.methods.evocl.objective import Buffer, Problem
from distcl.methods.evocl.weighted import WeightedPopulation, WeightedSnapshot
from distcl.models.backbones import Architecture
from distcl.runtime.connect import inline_pool
from distcl.runtime.pool import Pool
from distcl.runtime.worker import Worker
from distcl.settings import ClusterConfig
from distcl.settings.config import load_config
from distcl.training.workspace import Workspace
from tests.helpers import CPU, run, state_of, tiny

NETWORKS = {
    "mlp": {"widths": [24, 20]},
    "adapter": {"adapter_width": 6, "alpha": 0.7},
    "frozen": {"adapter_width": 6, "freeze_extractor": True},
    "convnet": {"backbone": "convnet", "widths": [3, 5]},
    "resnet": {"backbone": "resnet10", "widths": [2, 3]},
    "own": {"backbone": "tests.test_weighted:tokens"},
}
ODD_NETWORKS = ["paddings", "in_place", "subclassed_and_tied", "pooled_by_a_vector"]


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8, bias=False), nn.Linear(8, 8)

    def forward(self, rows):
        return rows + self.second(self.first(rows).tanh())


def tokens(architecture):
    """A user's backbone, with layers inside a module of its own that run on each row of an image."""
    return [nn.Flatten(1, 2), Mixer(), nn.Flatten(), nn.Linear(64, architecture.latent)]


def irregular(architecture):
    """One layer runs twice, and one on a batch of image rows."""
    twice, on_rows = nn.Linear(64, 64), [nn.Flatten(0, 2), nn.Linear(8, 8), nn.Unflatten(0, (-1, 8)), nn.Flatten()]
    return [nn.Sequential(*on_rows), twice, nn.Tanh(), twice, nn.Linear(64, architecture.latent)]


def paddings(architecture):
    options = [
        {"kernel_size": 3, "padding": "same", "dilation": 2},
        {"kernel_size": 2, "padding": "same"},
        {"kernel_size": 3, "padding": 1, "padding_mode": "reflect"},
        {"kernel_size": 3, "padding": (2, 1), "padding_mode": "circular", "stride": 2},
        {"kernel_size": 3, "padding": "valid"},
    ]
    return [*(nn.Conv2d(1, 1, **each) for each in options), nn.Flatten(), nn.Linear(6, architecture.latent)]


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.Linear(16, 16)

    def forward(self, values):
        return values.add_(self.branch(values.clone()))


def in_place(architecture):
    return [nn.Flatten(), nn.Linear(64, 16), InPlace(), nn.Linear(16, architecture.latent)]


class Dense(nn.Linear):
    pass


def subclassed_and_tied(architecture):
    first, second = nn.Linear(16, 16), nn.Linear(16, 16)
    second.weight = first.weight
    return [nn.Flatten(), Dense(64, 16), first, nn.Tanh(), second, Dense(16, architecture.latent)]


class VectorPooling(nn.Module):
    def forward(self, rows):
        return F.linear(rows, torch.linspace(0, 1, 8))


def pooled_by_a_vector(architecture):
    return [nn.Flatten(1, 2), nn.Linear(8, 8), VectorPooling(), nn.Linear(8, architecture.latent)]


def partly_frozen(architecture):
    last = nn.Linear(16, architecture.latent)
    last.bias.requires_grad_(False)
    return [nn.Flatten(), nn.Linear(64, 16).requires_grad_(False), nn.ReLU(), last]


def normalised_weights(architecture):
    return [nn.Flatten(), nn.utils.parametrizations.weight_norm(nn.Linear(64, architecture.latent))]


def arguments(**keys):
    torch.manual_seed(0)
    config, rng = load_config(tiny("evocl", "digits", **keys)).method, np.random.default_rng(0)
    architecture = Architecture.of(config, Inputs((1, 8, 8), (0.5,), (0.3,)))
    data = Split(rng.integers(0, 256, (150, 1, 8, 8), np.uint8), np.r_[rng.integers(3, 5, 50), np.arange(100) // 20])
    buffer = Buffer(rng.standard_normal((30, config.latent), np.float32), np.arange(30) % 3)
    problem = Problem(config, architecture, weights_of(Individual(architecture, 3)), buffer, images=50, old_probes=60)
    start = Individual(architecture, 5, config.adapter_width)
    if config.adapter_width:
        nn.init.normal_(start.adapter[2].weight, std=0.3)
    return ((0, 1), problem, data), weights_of(start)


def estimate_and_gradient(**keys):
    """For each evolving layer's weights. The loss is written out afresh here, for autograd."""
    given, start = arguments(**keys)
    population = WeightedPopulation(CPU, *given)
    config, architecture = population.config, population.architecture
    population.restore(population.first_snapshot(start))
    scores = population.score(0, 1, 0)
    batches = [trace.batch for trace in population._generation(0).traces]
    population.select(0, scores.changes[scores.children.argsort()])

    network = Individual.of(CPU, architecture, start).requires_grad_()
    for batch in batches:
        size, previous = len(batch.images), batch.previous.T
        features = previous[:size] if config.freeze_extractor else F.normalize(network.extractor[1:](batch.images))
        loss = 0
        if config.adapts:
            loss = config.alpha * (network.adapt(previous[:size]) - features).square().sum(1).mean()
            features = torch.cat([features, network.adapt(previous[size:])])
        ((loss + F.cross_entropy(network.head(features), batch.labels)) / len(batches)).backward()
    modules = population.parent.individual.named_modules()
    layers = {name: layer for name, layer in modules if layer in population.layers}
    pairs = {name: zip(layer.parameters(), network.get_submodule(name).parameters()) for name, layer in layers.items()}
    return {
        name: [torch.cat([each.grad.flatten() for each in side]) for side in zip(*own)] for name, own in pairs.items()
    }


def test_the_estimate_comes_ever_closer_to_autograd():
    def cosine(offspring):
        layers = estimate_and_gradient(widths=[256], latent=32, offspring=offspring)
        ours, exact = (torch.cat(side) for side in zip(*layers.values()))
        return F.cosine_similarity(ours, exact, 0).item()

    cosines = [cosine(offspring) for offspring in (4, 16, 64, 160, 296)]
    assert cosines == sorted(cosines) and cosines[0] < 0.6 and cosines[-1] > 0.999


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("network", [*NETWORKS, *ODD_NETWORKS])
def test_with_all_orthogonal_children_it_is_the_gradient_of_every_layer(network):
    keys = NETWORKS.get(network, {"backbone": f"tests.test_weighted:{network}"})
    given, start = arguments(**keys, offspring=64)
    probe = WeightedPopulation(CPU, *given)
    probe.restore(probe.first_snapshot(start))
    sizes = [outputs[0].numel() for outputs in probe._generation(0).traces[0].layer_outputs.values()]
    everyone = 2 * sum(2 ** int(np.ceil(np.log2(size))) for size in sizes)  # two batches' worth
    layers = estimate_and_gradient(**keys, offspring=everyone, noise=1e-3)
    modules = probe.parent.individual.named_modules()
    weighted = [name for name, layer in modules if isinstance(layer, nn.Linear | nn.Conv2d)]
    assert set(layers) == {name for name in weighted if network != "frozen" or "extractor" not in name}
    for ours, exact in layers.values():
        assert (ours - exact).norm() < 0.06 * exact.norm()  # a ReLU's kink, and rounding
        assert 0.98 < (ours @ exact) / (exact @ exact) < 1.02


def test_layers_without_one_row_for_each_image_stay_as_they_are():
    layers = estimate_and_gradient(backbone="tests.test_weighted:irregular", offspring=24, noise=3e-4)
    assert set(layers) == {"extractor.5", "head"}
    assert all((ours - exact).norm() < 0.06 * exact.norm() for ours, exact in layers.values())


@pytest.mark.parametrize("size", [1, 5, 16, 27])
def test_noise_is_orthogonal_and_unbiased(size):
    def signs(seed, count):
        rows, flips = draw_signs(np.random.default_rng(seed), count, size)
        return orthogonal_signs(torch.tensor(rows), torch.tensor(flips).long())

    everything = signs(0, 100).numpy()
    np.testing.assert_array_equal(everything.T @ everything, len(everything) * np.eye(size))
    single = np.concatenate([signs(seed, 1) for seed in range(2000)])
    np.testing.assert_allclose([*single.mean(0), *(single.T @ single / 2000 - np.eye(size)).flat], 0, atol=0.1)


def test_children_go_to_the_wide_layers_and_none_is_wasted():
    assert share_out(16, [512, 64, 10]) == [12, 3, 1] and share_out(592, [512, 64, 10]) == [512, 64, 16]


def test_two_workers_get_the_same_number_of_costly_children():
    chunks = plan_chunks(plan_families(1024, [512, 64, 10]), 32)
    costly = [sum(len(members) for family, members in chunks[worker::2] if family.layer == 0) for worker in range(2)]
    assert costly == [432, 432]


@pytest.mark.parametrize("keys", [*NETWORKS.values(), {"backbone": "convnet", "widths": [3, 5], "frozen_stages": 1}])
def test_no_gradient_passes_through_the_extractor_after_the_first_task(keys, data, tmp_path, monkeypatch):
    """Only the head's convex fit, on fixed features, uses autograd."""
    build, tracked = Architecture.build, []

    def watched(self, *arguments):
        network = build(self, *arguments)
        for layer in network.modules():
            layer.register_forward_hook(lambda _, __, outputs: tracked.append(outputs.requires_grad))
        return network

    def marking(*arguments):
        tracked.append("evolving")
        return evolve(*arguments)

    evolve = evolution.Search.evolve
    monkeypatch.setattr(Architecture, "build", watched)
    monkeypatch.setattr(evolution.Search, "evolve", marking)
    run(tiny("evocl", data, offspring=24, generations=3, refit="freeze_extractor" not in keys, **keys), tmp_path)
    first_task, later = tracked[: tracked.index("evolving")], tracked[tracked.index("evolving") :]
    assert True in first_task and False in later and True not in later


@pytest.mark.parametrize("optimizer", ["evolution", "adam"])
def test_weights_that_a_backbone_freezes_stay(optimizer, data, tmp_path):
    config = tiny("evocl", data, backbone="tests.test_weighted:partly_frozen", optimizer=optimizer)
    first = state_of(run(config, tmp_path / "a", "scenario.tasks=1", "scenario.class_order=[0,1]"))["network"]
    last = state_of(run(config, tmp_path / "b"))["network"]
    moved = {name for name, weight in first.items() if not np.array_equal(weight, last[name])}
    assert moved == {"extractor.4.weight", "head.weight", "head.bias"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"offspring": 2}, "has 3 layers, and each needs a child"),
        ({"frozen_stages": 9}, "after method.frozen_stages=9 the extractor has no"),
        ({"frozen_stages": 9, "optimizer": "adam"}, "after method.frozen_stages=9 the extractor has no"),
        ({"backbone": "tests.test_weighted:normalised_weights"}, "no plain nn.Linear"),
    ],
)
def test_a_search_that_cannot_work_is_refused_before_any_training(keys, message, data, tmp_path, monkeypatch):
    monkeypatch.setattr(Worker, "run", lambda *_: pytest.fail("it began to train"))
    with pytest.raises(InputError, match=message):
        run(tiny("evocl", data, **keys), tmp_path)


def test_copies_that_drift_apart_end_the_run(data, tmp_path, monkeypatch):
    monkeypatch.setattr(Pool, "size", 2)
    monkeypatch.setattr(WeightedPopulation, "checksum", lambda self, worker: np.array([1 + worker / 100]))
    with pytest.raises(DistclError, match="drifted apart"):
        run(tiny("evocl", data), tmp_path)


def test_a_generation_s_bytes_do_not_depend_on_the_weights(monkeypatch):
    answer, sizes = Worker.run, []

    def counted(self, request):
        result = answer(self, request)
        sizes.append(len(pickle.dumps((request.invocations, result))))
        return result

    monkeypatch.setattr(Worker, "run", counted)
    last = []
    for widths in ([24], [400, 300]):
        given, start = arguments(widths=widths)
        search = evolution.WeightedSearch(*given[1:], Workspace(0, 1, inline_pool(ClusterConfig(gpus_per_worker=0)), 1))
        search.population.tell(WeightedPopulation.restore, WeightedSnapshot(start, {}))
        for generation in range(2):
            search.advance(generation)
        last.append(sizes[-1])
    assert last[0] == last[1] < 4000


def test_frozen_stages_stay_and_the_probes_describe_their_outputs(data, tmp_path):
    config = tiny(
        "evocl", data, backbone="convnet", widths=[3, 5], frozen_stages=1, probes={"shared_rank": 4, "draws": 200}
    )
    first = state_of(run(config, tmp_path / "a", "scenario.tasks=1", "scenario.class_order=[0,1]"))
    last = state_of(run(config, tmp_path / "b"))
    stayed = {name: np.array_equal(weight, last["network"][name]) for name, weight in first["network"].items()}
    assert {name for name, same in stayed.items() if same} == {"extractor.1.0.weight", "extractor.1.0.bias"}
    assert last["probes/5"][0]["mean"].shape == (3, 4, 4) and last["probes/rest"]["axes"].shape == (4, 48)
