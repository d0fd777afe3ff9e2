import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import distcl
from distcl.data.inputs import Inputs
from distcl.data.scenarios import Plan
from distcl.data.split import Split
from distcl.methods.cleas.controller import baseline, search
from distcl.methods.cleas.method import decode
from distcl.methods.cleas.network import Choice, SharedNetwork, widen
from distcl.methods.cleas.rollouts import Rollouts, Training
from distcl.methods.cleas.trained import as_module
from distcl.settings.config import load_config
from tests.helpers import CPU, digits, run, state_of, tiny

NETWORKS = {
    "mlp": {},
    "convolutional": {"widths": [4, 5], "kernels": [3, 4], "head": [7]},
    "growing": {"widths": [4, 5], "kernels": [3, 4], "head": [7], "grow_kernels": True},
}
INPUTS = Inputs((1, 8, 8), (0.3,), (0.3,))


def second_task(**keys):
    shared = SharedNetwork(load_config(tiny("cleas", "digits", **keys)).method, INPUTS.shape)
    shared.commit(shared.addition(shared.network(shared.first_candidate(), 6, np.random.default_rng(0))))
    images, labels = digits()
    return Rollouts(CPU, (0, 1), shared, INPUTS, Split(images[:, None], labels))


@pytest.mark.parametrize("network", NETWORKS)
def test_a_batched_candidate_equals_itself_alone_and_as_a_plain_network(network):
    task = second_task(**NETWORKS[network], lr=1e-3)
    (a, b), grow = task.shared.kernels, network == "growing"
    group = list(enumerate([
        [Choice(np.array([0, 2, 3]), 2, a + grow), Choice(np.array([1]), 3, b)],
        [Choice(np.array([1]), 0, a), Choice(np.array([0, 2, 4]), 1, b + grow)],
        [Choice(np.arange(0), 4, a), Choice(np.array([3, 4]), 0, b)],
    ]))  # fmt: skip
    rows, together = torch.arange(40), Training(CPU, (0, 1, "all"), task, group, 8)
    together.finish()
    for index, member in enumerate(group):
        alone = Training(CPU, (0, 1, "one"), task, [member], 8)
        alone.finish()
        expected = alone.logits(rows)[0].detach()
        np.testing.assert_allclose(together.logits(rows)[index].detach(), expected, atol=1e-4)
        shared = second_task(**NETWORKS[network]).shared
        plain = as_module(shared.commit(shared.addition(together.networks.unpack(index))), INPUTS, network != "mlp")
        np.testing.assert_allclose(plain(task.images[rows] / 255).detach().T, expected, atol=1e-4)


@pytest.mark.parametrize("network", NETWORKS)
def test_earlier_tasks_logits_never_change(network, data, tmp_path):
    config, images = tiny("cleas", data, **NETWORKS[network]), Split.of(digits()[0][:, None])
    runs = [run(config, tmp_path / str(n), "scenario.kind=rotated", f"scenario.tasks={n}") for n in (2, 5)]
    early, late = (distcl.load(each).method for each in runs)
    for task in range(2):
        np.testing.assert_array_equal(early.scores(images, task), late.scores(images, task))
    kernels = [layer["kernel"] for layer in state_of(runs[1])["network/4"]["layers"]]
    assert (kernels > [3, 4]) == (network == "growing")


def test_reused_weights_are_those_that_the_earlier_task_learned(reference):
    method = distcl.load(reference("cleas")).method
    shared = SharedNetwork(method.config, INPUTS.shape)
    first, second = shared.commit(method.additions[0]), shared.commit(method.additions[1])
    below, above = (choice.reused for choice in second.candidate)
    np.testing.assert_array_equal(
        second.layers[1].weight[: len(above), : len(below)], first.layers[1].weight[above][:, below]
    )


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("kernel", [1, 2, 3, 4])
def test_a_widened_kernel_computes_the_same(kernel):
    cells, image = np.random.default_rng(0).random((1, 1, kernel, kernel), np.float32), torch.rand(1, 1, 6, 6)
    narrow, wide = (
        torch.conv2d(image, torch.tensor(each), padding="same") for each in (cells, widen(cells, kernel + 1))
    )
    np.testing.assert_allclose(narrow, wide, atol=1e-6)


def test_a_kernel_grows_by_a_majority_and_not_by_a_tie():
    shared = second_task(**NETWORKS["growing"] | {"widths": [2, 2]}, new=2).shared
    first, second = decode(np.array([3, 2, 1, 0, 2, 3, 3, 1]), shared)
    assert (first.reused.tolist(), first.added, first.kernel) == ([0], 1, 3)
    assert (second.reused.tolist(), second.added, second.kernel) == ([1], 2, 5)


@pytest.mark.parametrize("controller", [{"kind": "cleas"}, {"kind": "cleas", "episode": 2}, {"kind": "nas"}])
def test_the_controller_finds_a_known_mask_and_random_search_does_not(controller):
    best = np.repeat([1, 0, 0, 1], [20, 10, 15, 10])

    def best_reward(settings):
        config = load_config(tiny("cleas", "digits", new=10, candidates=400, rollouts=8, controller=settings)).method
        return search(config, [20, 15], (0,), lambda _, actions: (actions == best).mean(1).tolist())[1].max()

    assert best_reward(controller) > 0.95
    assert best_reward({"kind": "random"}) < 0.8


def test_the_baseline_favours_new_rewards():
    assert baseline([0.0, 1.0], 1) == pytest.approx(np.e / (1 + np.e))


def test_a_larger_alpha_gives_a_smaller_network(data, tmp_path):
    sizes = [
        run(tiny("cleas", data, new=12, candidates=48, alpha=a), tmp_path / str(a)).summary["parameters"]
        for a in (0, 0.2)
    ]
    assert sizes[1] < 0.85 * sizes[0]


@pytest.mark.parametrize("seed", range(3))
def test_candidates_with_an_empty_layer_never_win(seed, data, tmp_path):
    result = run(tiny("cleas", data, widths=[1, 1, 1], new=1, candidates=2), tmp_path, f"seed={seed}")
    for learned in state_of(result).values():
        assert all(len(layer["reused"]) + layer["added"] for layer in learned["layers"])


def test_rewards_never_see_held_out_data(data, reference, tmp_path, monkeypatch):
    read = Plan.scenario

    def read_and_blank(self, *arguments):
        scenario = read(self, *arguments)
        for split in scenario.test + scenario.validation:
            split.images[:] = 0
        return scenario

    def rewards(path):
        return [row for row in pq.read_table(f"{path}/metrics.parquet").to_pylist() if row["name"] == "reward"]

    expected = rewards(reference("cleas").path)
    monkeypatch.setattr(Plan, "scenario", read_and_blank)
    assert rewards(run(tiny("cleas", data), tmp_path).path) == expected != []


def test_prediction_needs_the_task(reference):
    with pytest.raises(distcl.InputError, match="--task, from 0 to 2"):
        distcl.load(reference("cleas")).predict(digits()[0])
