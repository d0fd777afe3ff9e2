"""In a user's own data, an image's side follows from its content and the seed."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import distcl
from distcl.data import holdouts
from tests.helpers import digits, learn, scenario, sizes, state_of, update

NOISE = np.random.default_rng(0).integers(0, 256, (300, 8, 8), np.uint8)
LABELS = np.arange(300) % 3


def saved(path, images, labels):
    np.savez(path, x=images, y=labels)
    return path


def sides(found):
    splits = {"train": found.tasks[0].train, "validation": found.validation[0], "test": found.test[0]}
    return {(image.tobytes(), side) for side, split in splits.items() for image in split.images}


def test_the_shares_are_met():
    digests = np.random.default_rng(0).integers(0, 2**63, 20_000).astype(np.uint64)
    found, _ = holdouts.by_content(digests, holdouts.Shares(0.3, 0.2), 1)
    assert sorted(np.concatenate(found)) == list(range(20_000))
    np.testing.assert_allclose([len(rows) / 20_000 for rows in found], [0.56, 0.14, 0.3], atol=0.01)


def test_a_side_depends_on_neither_the_seed_nor_the_other_images(tmp_path):
    whole = saved(tmp_path / "whole.npz", NOISE, LABELS)
    part = saved(tmp_path / "part.npz", NOISE[:100][::-1], LABELS[:100] + 5)
    assert sides(scenario(part)) < sides(scenario(whole))
    assert sides(scenario(whole, seed=1)) == sides(scenario(whole))


def test_copies_share_a_side_so_noise_cannot_be_learned(tmp_path):
    twice = saved(tmp_path / "a.npz", np.tile(NOISE, (3, 1, 1)), np.tile(LABELS, 3))
    assert len(sides(scenario(twice))) == 300 and sum(sizes(scenario(twice))) == 900
    assert learn(twice, tmp_path / "run").summary["final_accuracy"] < 0.5


def test_an_update_never_tests_on_what_was_learned(tmp_path):
    data = saved(tmp_path / "a.npz", NOISE, LABELS)
    first = learn(data, tmp_path / "first")
    again = update(first, data, tmp_path / "again", "data.test=0.9")
    assert again.summary["test_images"] == sum(sizes(scenario(data))[1:])
    everything = learn(data, tmp_path / "everything", "data.test=0", "data.validation=0")
    assert update(everything, data, tmp_path / "later", "data.test=0.2").summary["test_images"] == 0


@given(st.lists(st.tuples(st.lists(st.integers(0, 12), min_size=1), st.floats(0, 0.9), st.floats(0, 0.9)), max_size=6))
def test_a_class_learns_from_each_update_and_never_holds_out_what_it_has_learned(updates):
    learned, limit = set(), 1
    for images, test, validation in updates:
        digests = np.array(images, np.uint64)
        found, limit = holdouts.by_content(digests, holdouts.Shares(test, validation), limit)
        learned |= {*digests[found.train]}
        assert len(found.train) and not learned & {*digests[found.test], *digests[found.validation]}


def test_classes_of_one_image_are_learned(tmp_path):
    first = learn(saved(tmp_path / "small.npz", NOISE[:20], range(20)), tmp_path / "first")
    assert state_of(first)["readout"]["counts"].tolist() == [1] * 20


@pytest.mark.plots
def test_one_image_is_learned_and_its_figures_are_null(inputs, tmp_path):
    first = learn(inputs / "clean", tmp_path / "first")
    second = update(first, inputs / "one-image", tmp_path / "second")
    assert (state_of(second)["readout"]["counts"] - state_of(first)["readout"]["counts"]).tolist() == [0, 0, 1]
    assert second.summary["accuracy_matrix"][-1] == [None, None] and second.summary["forgetting"] is None
    assert "no test images</h1>" in (tmp_path / "second/report.html").read_text()
    assert distcl.report([first, second], tmp_path / "report.html").rows


@pytest.mark.plots
@pytest.mark.parametrize("tasks", [1, 3])
def test_without_held_out_images_every_figure_is_null(tasks, tmp_path):
    changes = "data.test=0", "data.validation=0", f"scenario.tasks={tasks}"
    result = learn(saved(tmp_path / "a.npz", *digits(3, 10)), tmp_path / "run", *changes)
    assert state_of(result)["readout"]["counts"].tolist() == [10] * 3
    for figures in (result.summary, result.summary["validation"]):
        assert [figures[key] for key in ("final_accuracy", "average_incremental_accuracy", "forgetting")] == [None] * 3


def test_a_named_data_set_keeps_the_splits_of_release_0_1_0():
    assert [scenario("digits", 5, seed=seed).fingerprint.of_pixels()[:16] for seed in (0, 1)] == [
        "6f729002136baaa8",
        "6022aeb91aaddc67",
    ]
