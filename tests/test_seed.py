import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.distributions import MultivariateNormal, kl_divergence

from distcl.common.randomness import numpy_rng
from distcl.data.inputs import Inputs
from distcl.methods.seed.method import Seed, vote
from distcl.methods.shared import predictor
from distcl.models.backbones import Architecture
from distcl.models.classifier import fold_batch_norm
from distcl.models.gaussians import Gaussians, LogLikelihoods
from distcl.settings.config import load_config
from distcl.training.workspace import Workspace
from tests.helpers import log_of, run, scenario, state_of, tiny, weights


def random_gaussians(size, classes, seed):
    torch.manual_seed(seed)
    labels = torch.arange(40 * classes) % classes
    features = torch.randn(len(labels), size) @ torch.randn(size, size) + 3 * labels[:, None] + 20
    return Gaussians.fit(features, labels, 0.01), features


def test_folding_batch_norm_changes_no_feature():
    network = Architecture(Inputs((1, 8, 8), (0.3,), (0.3,)), "resnet10", (4, 8), 6).build()
    images = torch.rand(16, 1, 8, 8)
    network(images)  # moves the statistics
    expected = network.eval()(images)
    torch.testing.assert_close(fold_batch_norm(network)(images), expected)
    assert "BatchNorm" not in str(network)


@given(st.integers(1, 12), st.integers(1, 5), st.integers(0, 100))
def test_log_likelihoods_agree_with_scipy(size, classes, seed):
    gaussians, features = random_gaussians(size, classes, seed)
    expected = [stats.multivariate_normal(m, c).logpdf(features) for m, c in zip(*gaussians)]
    np.testing.assert_allclose(LogLikelihoods(gaussians)(features), np.array(expected).T, rtol=1e-3, atol=1e-3)


@given(st.integers(1, 12), st.integers(2, 5), st.integers(0, 100))
def test_divergences_agree_with_torch(size, classes, seed):
    gaussians, _ = random_gaussians(size, classes, seed)
    each = [MultivariateNormal(m.double(), c.double()) for m, c in zip(*gaussians)]
    expected = [[kl_divergence(p, q) for q in each] for p in each]
    np.testing.assert_allclose(gaussians.divergences(), expected, rtol=1e-3, atol=1e-3)


def test_a_fit_is_the_sample_covariance_and_moves_with_its_features():
    features, labels, matrix = torch.randn(5000, 3) * torch.tensor([1, 2, 3]), torch.zeros(5000), torch.randn(3, 3)
    fitted = Gaussians.fit(features, labels, 0)
    np.testing.assert_allclose(fitted.covariances[0], np.cov(features.T), atol=2e-3)
    for ours, expected in zip(fitted.moved(matrix, torch.ones(3), 0), Gaussians.fit(features @ matrix + 1, labels, 0)):
        np.testing.assert_allclose(ours, expected, atol=2e-2)
    assert Gaussians.fit(features, labels, 0, "diagonal").covariances[0].count_nonzero() == 3
    assert Gaussians.fit(features, labels, 0, "none").covariances[0].equal(torch.eye(3))


def test_the_vote_on_a_worked_example():
    # At τ = 2 the first expert says (0.1, 0.2, 0.3, 0.4); the second knows two classes, and says (0.75, 0.25).
    experts = [2 * torch.tensor([[1.0, 2, 3, 4]]).log() - 900, 2 * torch.tensor([[3.0, 1]]).log()]
    np.testing.assert_allclose(vote(experts, range(4), 2).exp(), [[0.1, 0.2, 0.525, 0.325]], rtol=1e-3)
    np.testing.assert_allclose(
        vote(experts, range(2, 4), 2).exp(), [[0, 0, (3 / 7 + 0.75) / 2, (4 / 7 + 0.25) / 2]], rtol=1e-3
    )
    np.testing.assert_allclose(vote(experts[:1], range(2), 2).exp(), [[1 / 3, 2 / 3, 0, 0]], rtol=1e-3)


@pytest.mark.parametrize("choice", ["divergence", "round_robin", "random"])
def test_only_the_chosen_expert_changes(choice, data, tmp_path):
    config = tiny("seed", data, choice=choice)
    before = run(config, tmp_path / "a", "scenario.tasks=2", "scenario.class_order=[0,1,2,3]")
    after = run(config, tmp_path / "b")
    rows = [row for row in pq.read_table(tmp_path / "b/metrics.parquet").to_pylist() if row["task"] == 2]
    scores = [row["value"] for row in rows if row["name"] == "divergence"]
    (chosen,) = (int(row["value"]) for row in rows if row["unit"] == "selection")
    assert len(scores) == 2
    drawn = numpy_rng(0, 2, "choice").integers(2)  # keyed by the seed and the task
    assert chosen == {"divergence": np.argmax(scores), "round_robin": 0, "random": drawn}[choice]
    assert f"fine-tuning expert {chosen}" in log_of(tmp_path / "b")
    assert [weights(before)[f"network/{k}"] != weights(after)[f"network/{k}"] for k in range(2)] == [
        chosen == 0,
        chosen == 1,
    ]
    old, new = state_of(before), state_of(after)
    assert [len(new[f"gaussians/{k}"][0]) for k in range(2)] == [6, 4]
    np.testing.assert_array_equal(old[f"gaussians/{1 - chosen}"][1], new[f"gaussians/{1 - chosen}"][1][:-2])
    statistics = [name for name in old[f"network/{chosen}"] if "running" in name]
    assert statistics
    for name in statistics:
        np.testing.assert_array_equal(old[f"network/{chosen}"][name], new[f"network/{chosen}"][name])


@pytest.mark.parametrize("choice", ["divergence", "round_robin", "random"])
def test_each_rule_s_choices_over_many_tasks(choice):
    config = load_config(tiny("seed", "digits", experts=3, choice=choice)).method
    method = Seed(config, Inputs((1, 8, 8), (0.3,), (0.3,)), pool=None)

    def choices(seed):
        return [method._choose([1.0, 5.0, 2.0], Workspace(seed, task, None, 1)) for task in range(3, 303)]

    chosen = choices(seed=0)
    if choice == "divergence":
        assert chosen == [1] * 300
    elif choice == "round_robin":
        assert chosen == [0, 1, 2] * 100
    else:
        np.testing.assert_allclose(np.bincount(chosen), [100, 100, 100], atol=30)
        assert chosen == choices(seed=0)
        assert chosen != choices(seed=1)


def test_shared_stages_are_stored_once_and_never_change(data, reference, tmp_path):
    first = run(tiny("seed", data, shared=2), tmp_path / "a", "scenario.tasks=1", "scenario.class_order=[0,1]")
    last = run(tiny("seed", data, shared=2), tmp_path / "b")
    assert weights(first)["network/shared"] == weights(last)["network/shared"]
    shared = state_of(last)["network/shared"]
    size = sum(value.size for value in shared.values() if value.dtype.kind == "f")
    assert size and last.summary["parameters"] == reference("seed").summary["parameters"] - size


@pytest.mark.parametrize(("method", "passes"), [("seed", 3), ("fecam", 1)])
def test_a_network_that_stays_sees_each_test_image_once(method, passes, data, tmp_path, monkeypatch):
    """SEED has two experts, and fine-tunes one. Task ids keep each task's images in a batch of their own."""
    infer, seen = predictor.infer, []
    monkeypatch.setattr(predictor, "infer", lambda *arguments: seen.append(arguments[1]) or infer(*arguments))
    run(tiny(method, data), tmp_path, "scenario.kind=task")
    first, second, _ = scenario(data, 3, "task").test
    assert sum(np.array_equal(images, second.images) for images in seen) == passes
    assert sum(np.array_equal(images, first.images) for images in seen) <= 2
