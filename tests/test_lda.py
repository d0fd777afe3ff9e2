"""The head of `photos`, and calibration."""

import numpy as np
import pytest
import torch
from scipy import special
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.nn import functional as F

from distcl.common.calibration import Calibration, calibration_error, probabilities
from distcl.methods.baselines.lda import LdaFitter, LdaReadout
from distcl.methods.baselines.leave_one_out import LeaveOneOut, stand_ins
from distcl.methods.baselines.scatter import ClassScatter, PooledScatter
from distcl.settings.config import load_config
from tests.helpers import CPU


def config(**keys):
    return load_config({"method": {"name": "lda", **keys}}).method


def clouds(sizes, dimensions=20, spread=0.5, seed=0):
    """Classes that share one covariance. The same arguments but for `sizes` give the same classes."""
    world, labels = torch.Generator().manual_seed(seed), torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    means = 3 + spread * torch.randn(len(sizes), dimensions, generator=world)
    mixing = torch.randn(dimensions, dimensions, generator=world) / dimensions**0.5
    noise = torch.randn(len(labels), dimensions)
    return means[labels] + noise @ mixing + torch.randn_like(noise) / 2, labels


def fit(features, labels, known=None, **keys):
    return LdaFitter(CPU, config(**keys), known).fit(features, labels, int(labels.max()) + 1, ())


def logits(fitted, features):
    return LdaReadout(CPU, config(), fitted)(features).numpy()


def distances(x, labels, points, ridge):
    """Under the pooled scatter of `x`, with a `ridge` on its diagonal."""
    means = np.stack([x[labels == label].mean(0) for label in np.unique(labels)])
    deviations, gaps = x - means[labels], points[:, None] - means
    return np.einsum(
        "ncd,de,nce->nc", gaps, np.linalg.inv(deviations.T @ deviations + ridge * np.eye(x.shape[1])), gaps
    )


@pytest.mark.parametrize("each", [4, 40])
def test_it_ranks_classes_as_scikit_learn_does_however_the_images_arrive(each):
    features, labels = clouds([each] * 3)
    order = torch.cat([torch.arange(0, len(labels), 2), torch.arange(1, len(labels), 2)]).chunk(2)
    fitted = fit(features[order[1]], labels[order[1]], fit(features[order[0]], labels[order[0]]), shrinkage=1)
    theirs = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.5).fit(F.normalize(features), labels)
    points, _ = clouds([20] * 3)
    ours, expected = -np.exp(-logits(fitted, points)), theirs.decision_function(F.normalize(points))
    ours, expected = ours - ours[:, :1], expected - expected[:, :1]
    np.testing.assert_allclose(ours / np.abs(ours).max(), expected / np.abs(expected).max(), atol=3e-3)


@pytest.mark.parametrize("dimensions", [5, 40])
def test_leaving_out_is_fitting_again_without_the_image(dimensions):
    features, labels = clouds([4, 6, 5], dimensions)
    x = F.normalize(features)
    classes = [ClassScatter.of(x[labels == label]) for label in range(3)]
    trial = LeaveOneOut(classes, pooled := PooledScatter.of(classes, CPU))
    trial.distinct, trial.labels = trial.counts, labels  # the images themselves, in the place of their stand-ins
    trial.deviations = (x - torch.tensor(np.stack([each.mean for each in classes]))[labels]) @ pooled.axes.T
    (ours,), ridge = trial.logits(torch.arange(15), 0.3), float(pooled.ridge(0.3))
    for row in range(15):
        others = np.arange(15) != row
        found = distances(x[others].double().numpy(), labels[others].numpy(), x[row, None].numpy(), ridge)[0]
        expected = -np.log(ridge * found / (1 + 1 / np.bincount(labels[others])) ** 0.75)
        np.testing.assert_allclose(ours[row], expected, atol=0.02)


@pytest.mark.parametrize("count", [5, 50])
def test_stand_ins_spread_as_the_images_do(count):
    images = torch.randn(count, 8) * torch.arange(1, 9)
    drawn = stand_ins(ClassScatter.of(images), len(images), 100_000, torch.eye(8))
    torch.testing.assert_close(drawn.T.cov(), images.T.cov(correction=0), atol=0.6, rtol=0.02)


def test_its_estimates_hold_for_new_images():
    fitted, (features, labels) = fit(*clouds([60] * 8, spread=0.35)), clouds([500] * 8, spread=0.35)
    found = probabilities(logits(fitted, features), fitted.estimates.calibration.temperature)
    right = found.argmax(1) == labels.numpy()
    assert 0.5 < right.mean() < 0.9 and np.mean(fitted.estimates.accuracy) == pytest.approx(right.mean(), abs=0.05)
    assert calibration_error(found.max(1), right) < 0.05


@pytest.mark.parametrize("difference", [0, 0.1])
def test_copies_and_bursts_do_not_make_new_images_look_strange(difference):
    (features, labels), (fresh, _) = clouds([10] * 6, 200, 0.3), clouds([100] * 6, 200, 0.3)
    fitted = fit(features + difference * torch.randn_like(features), labels, fit(features, labels))
    calibration = fitted.estimates.calibration
    assert (
        calibration.images == 60 and np.mean(calibration.novelty(logits(fitted, fresh)) > calibration.threshold) < 0.15
    )


def test_it_shrinks_more_where_the_covariance_tells_less():
    labels = torch.arange(6).repeat_interleave(40)
    means, noise = 5 + 0.25 * torch.randn(6, 100), torch.randn(240, 100)
    along_a_few_axes = 0.3 * noise + torch.randn(240, 30) @ torch.randn(30, 100) / 2
    assert fit(means[labels] + noise, labels).shrinkage >= 3
    assert fit(means[labels] + along_a_few_axes, labels).shrinkage <= 0.3


def test_a_class_of_three_images_is_not_crushed_by_classes_of_eighty(monkeypatch):
    def accuracy_of_the_small():
        features, labels = clouds([200] * 8, 100, 0.4)
        right = logits(fit(*clouds([3] * 4 + [80] * 4, 100, 0.4)), features).argmax(1) == labels.numpy()
        return right[labels < 4].mean(), right[labels >= 4].mean()

    small, large = accuracy_of_the_small()
    monkeypatch.setattr("distcl.methods.baselines.scatter.SMALL_CLASS_POWER", 0)
    assert small > accuracy_of_the_small()[0] + 0.2 and large > 0.9


@pytest.mark.parametrize("sizes", [[1], [5], [1, 1], [2, 1]])
@pytest.mark.parametrize("identical", [False, True])
def test_tiny_classes_are_told_apart(sizes, identical):
    features, labels = clouds(sizes, spread=3)
    features = features[labels * sizes[0]] if identical else features
    found = logits(fit(features, labels), features)
    assert np.isfinite(found).all() and (found.argmax(1) == labels.numpy()).all()


@pytest.mark.parametrize("temperature", [0.01, 0.7, 50])
def test_calibration_finds_the_temperature_that_the_labels_were_drawn_at(temperature):
    rng = np.random.default_rng(0)
    scores = 2 * rng.standard_normal((5000, 6), np.float32)
    labels = (special.softmax(scores, 1).cumsum(1) < rng.random((5000, 1))).sum(1)
    first, second = (
        Calibration.fit(temperature * scores[rows], labels[rows], len(rows))
        for rows in np.split(np.arange(5000), [1000])
    )
    assert first.joined(second).temperature == pytest.approx(temperature, rel=0.08)
    whole = Calibration.fit(temperature * scores, labels, 5000)
    assert first.joined(second).temperature == pytest.approx(whole.temperature, rel=0.01)
    assert np.mean(whole.novelty(temperature * scores) > whole.threshold) == pytest.approx(0.05, abs=0.002)


def test_a_few_right_answers_do_not_make_a_model_certain():
    scores = np.eye(2, dtype=np.float32)[[0, 1] * 4]
    temperature = Calibration.fit(scores, scores.argmax(1), 8).temperature
    assert probabilities(scores, temperature).max() == pytest.approx(9 / 10, abs=0.01)


def test_the_calibration_error_weighs_each_bin_by_its_images():
    confidences, right = np.array([0.9, 0.9, 0.9, 0.9, 0.3]), np.array([1, 1, 0, 0, 1], bool)
    assert calibration_error(confidences, right) == pytest.approx(0.8 * 0.4 + 0.2 * 0.7)
