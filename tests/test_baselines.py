"""Each baseline's defining formula."""

import numpy as np
import pytest
import torch
from scipy import spatial, special
from sklearn.linear_model import Ridge
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

from distcl.common.arrays import weights_of
from distcl.data.inputs import Inputs
from distcl.data.split import Split
from distcl.methods.baselines import dgr, dsal, ewc, fecam, fetril, icarl, il2a, lwf, pass_, ranpac, ssre
from distcl.methods.kcema import method as kcema
from distcl.models.backbones import Architecture
from distcl.settings.config import load_config
from tests.helpers import CPU, digits, run, tiny


def setting(name, **keys):
    config = load_config(tiny(name, "digits", **keys), ["method.train.mixed_precision=false"]).method
    return config, Architecture.of(config, Inputs((1, 8, 8), (0.3,), (0.3,)))


def task(*classes):
    images, labels = digits()
    return Split(images[:, None], labels)[np.isin(labels, classes)]


def two_lessons(kind, name, **keys):
    first = kind(CPU, (0, 0, ""), *setting(name, **keys), task(0, 1), [], None)
    first.finish()
    return first, kind(CPU, (0, 1, ""), *setting(name, **keys), task(2, 3, 4), [range(2)], first.result())


def test_lwf_distils_softened_probabilities():
    student, teacher = torch.randn(2, 5, 3)
    expected = -(special.softmax(teacher.numpy() / 2, 1) * special.log_softmax(student.numpy() / 2, 1)).sum(1).mean()
    assert lwf.distillation(student, teacher, 2).item() == pytest.approx(expected, rel=1e-5)


def test_ewc_s_fisher_information_and_penalty():
    first, second = two_lessons(ewc.EwcLesson, "ewc", stiffness=3, train={"epochs": 1})
    first.images, first.labels = first.images[:1].repeat(500, 1, 1, 1), first.labels[:1].repeat(500)
    log_p, bias = first.model(first.images[:1] / 255).log_softmax(1)[0], list(first.network.extractor.parameters())[-1]
    exact = sum(each.exp().item() * torch.autograd.grad(each, bias, retain_graph=True)[0] ** 2 for each in log_p)
    assert exact.max() > 1e-4  # far above the tolerance
    np.testing.assert_allclose(first.remember()[-1], exact, rtol=0.1, atol=1e-7)

    list(second.network.extractor.parameters())[-1].data += 2
    rows = torch.arange(8)
    entropy = F.cross_entropy(second.model(second.images[rows] / 255)[:, 2:], second.labels[rows] - 2)
    penalty = second.loss(second.images[rows] / 255, rows) - entropy
    assert penalty.item() == pytest.approx(3 / 2 * 4 * second.memory[-1].sum(), rel=1e-3)


@pytest.mark.parametrize("name", ["lwf", "ewc"])
def test_a_task_of_one_class_is_learned(name, data, tmp_path):
    matrix = run(tiny(name, data), tmp_path, "scenario.tasks=5", "method.train.epochs=20").summary["accuracy_matrix"]
    assert matrix[1][1] > 0.5


def test_pass_turns_images_and_blurs_prototypes():
    first, second = two_lessons(pass_.PassLesson, "pass")
    image = torch.rand(1, 1, 8, 8)
    images, labels = second.views(image, torch.tensor([3]))
    assert labels.tolist() == [3, 6, 9, 12] and second.network.head.out_features == 14
    assert all(images[turn].equal(image[0].rot90(turn, (1, 2))) for turn in range(4))
    features = first.network.extractor(first.images / 255).detach().numpy()
    radius = np.sqrt(np.mean([features[first.labels == c].var(0).mean() for c in range(2)]))
    second.network.head = nn.Identity()
    drawn = second.replayed(torch.ones(5000, dtype=torch.long))
    np.testing.assert_allclose(drawn.mean(0), features[first.labels == 1].mean(0), atol=0.1 * radius)
    assert drawn.std(0).mean().item() == pytest.approx(radius, rel=0.03)


def test_il2a_s_margins_are_the_gaussian_expectation_and_each_pair_is_a_class():
    weight, root = torch.randn(3, 4) / 2, torch.randn(4, 4) / 3
    sampled = (torch.randn(400_000, 4) @ root @ (weight - weight[0]).T).exp().mean(0).log()
    np.testing.assert_allclose(il2a.semantic_margins(weight, (root.T @ root)[None])[0], sampled, atol=0.02)
    _, second = two_lessons(il2a.Il2aLesson, "il2a")
    labels = torch.arange(2, 5).repeat(50)
    blends, targets = (each[150:] for each in second.views(torch.eye(5)[labels].view(-1, 1, 1, 5), labels))
    found = {(tuple(blend.flatten().nonzero().flatten().tolist()), int(t)) for blend, t in zip(blends, targets)}
    assert found == {((2,), 2), ((3,), 3), ((4,), 4), ((2, 3), 5), ((2, 4), 6), ((3, 4), 7)}


def test_ssre_s_branch_is_a_1x1_convolution_and_only_it_trains():
    conv, maps = nn.Conv2d(2, 3, 3, 2, 1), torch.randn(1, 2, 6, 6)
    before, branch = conv(maps), ssre.SideBranch(conv.weight)
    nn.init.normal_(branch.side)
    parametrize.register_parametrization(conv, "weight", branch)
    torch.testing.assert_close(conv(maps), before + F.conv2d(maps, branch.side, stride=2))

    first, second = two_lessons(ssre.SsreLesson, "ssre", backbone="convnet", widths=[4])
    prototype = second.known["means"][0]
    assert torch.stack(second.shares(torch.stack([prototype, -prototype]))).tolist() == [[0, 1], [1, 0]]
    second.finish()
    changed = second.result().network["extractor.1.0.weight"] != first.result().network["extractor.1.0.weight"]
    assert changed.any((0, 1)).tolist() == [[False] * 3, [False, True, False], [False] * 3]


def test_fetril_moves_the_most_similar_class():
    new = [torch.tensor([[4.0, 1], [6, -1]]), torch.tensor([[1.0, 2], [-1, 4]])]
    (moved,) = fetril.translate(torch.tensor([[1.0, 10]]), torch.tensor([[5.0, 0], [0, 3]]), new)
    assert moved.tolist() == [[2, 9], [0, 11]]


def learn_in_parts(kind, config, features, labels, parts):
    known = None
    for rows in parts:
        known = kind(CPU, config, known).fit(features[rows], labels[rows], int(labels[: rows.stop].max()) + 1, (0,))
    return known


@pytest.mark.parametrize("unit_length", [False, True])
@pytest.mark.parametrize("covariance", ["class", "common"])
def test_fecam_is_the_mahalanobis_distance_however_the_images_arrive(covariance, unit_length):
    features, labels = torch.rand(90, 5) + torch.rand(90, 1), torch.arange(90) // 30
    config = setting("fecam", covariance=covariance, shrink_rest=0.1, unit_length=unit_length)[0]
    moments = learn_in_parts(fecam.FecamFitter, config, features, labels, [slice(0, 40), slice(40, 90)])
    x = F.normalize(features.sqrt()).double().numpy()
    covariances, expected = [np.cov((x if unit_length else features.sqrt())[labels == c].T) for c in range(3)], []
    for c in range(3):
        own = covariances[c] if covariance == "class" else np.mean(covariances, 0)
        off = ~np.eye(5, dtype=bool)
        shrunk = own + 3 * own.diagonal().mean() * np.eye(5) + 0.1 * own[off].mean() * off
        if covariance == "class":
            shrunk /= np.sqrt(np.outer(shrunk.diagonal(), shrunk.diagonal()))
        mean = x[labels == c].mean(0) if unit_length else F.normalize(features[labels == c].mean(0).sqrt(), dim=0)
        expected.append([spatial.distance.mahalanobis(row, mean, np.linalg.inv(shrunk)) ** 2 for row in x])
    ours, expected = fecam.FecamReadout(CPU, config, moments)(features).numpy(), -np.array(expected).T
    ours, expected = ours - ours[:, :1], expected - expected[:, :1]
    np.testing.assert_allclose(ours / np.abs(ours).max(), expected / np.abs(expected).max(), atol=1e-3)


def test_dsal_s_main_stream_is_ridge_regression_on_all_the_data():
    features, labels, config = torch.randn(120, 6), torch.arange(120) // 30, setting("dsal")[0]
    streams = learn_in_parts(dsal.DsalFitter, config, features, labels, [slice(0, 45), slice(45, 90), slice(90, 120)])
    expanded = (features @ torch.tensor(streams.expand)).relu().double().numpy()
    expected = Ridge(config.ridge, fit_intercept=False).fit(expanded, np.eye(4)[labels]).coef_.T
    np.testing.assert_allclose(streams.main.weight, expected, atol=1e-4)
    assert np.abs(streams.expand).max() == pytest.approx(6**-0.5, rel=0.02)


def test_ranpac_is_ridge_regression_on_all_the_data():
    features, labels, config = torch.randn(120, 6), torch.arange(120) // 30, setting("ranpac")[0]
    fitted = learn_in_parts(ranpac.RanpacFitter, config, features, labels, [slice(0, 45), slice(45, 120)])
    one_more = ranpac.RanpacFitter(CPU, config, fitted).fit(features[:2], torch.tensor([4, 4]), 5, (1,))
    assert one_more.ridge == pytest.approx(fitted.ridge, rel=0.05)
    expanded = (features @ torch.tensor(fitted.expand)).relu().double().numpy()
    expected = Ridge(fitted.ridge, fit_intercept=False).fit(expanded, np.eye(4)[labels]).predict(expanded)
    np.testing.assert_allclose(ranpac.RanpacReadout(CPU, config, fitted)(features), expected, atol=1e-3)


@pytest.mark.parametrize("noise", [0.01, 1, 10])
@pytest.mark.parametrize("width", [30, 60])
def test_ranpac_takes_the_penalty_with_the_least_held_out_error(noise, width):
    x = torch.randn(50, width).double()
    y = x @ torch.randn(width, 2).double() + noise * torch.randn(50, 2)

    def error(ridge):
        return np.square(Ridge(ridge, fit_intercept=False).fit(x[:40], y[:40]).predict(x[40:]) - y[40:].numpy()).mean()

    assert error(ranpac.choose_ridge(x, y)) == pytest.approx(min(map(error, ranpac.RIDGES)), rel=1e-3)


def test_icarl_s_targets_and_dgr_s_weights():
    config, architecture = setting("icarl")
    first = icarl.DistilledTraining(CPU, (0, 0, ""), task(0, 1), config, architecture, 2, None)
    loop = icarl.DistilledTraining(CPU, (0, 1, ""), task(1, 2), config, architecture, 3, first.result())
    loop.model.head.bias.data += 1  # at first it is a copy of its teacher, and either would do for the targets
    rows = torch.tensor([0, 59])
    images = loop.images[rows] / 255
    p, targets = loop.model(images).sigmoid(), torch.cat([first.model(images).sigmoid(), torch.tensor([[0], [1]])], 1)
    torch.testing.assert_close(loop.loss(images, rows), -(targets * p.log() + (1 - targets) * (1 - p).log()).mean())

    loop = dgr.WeightedTraining(
        CPU, (0, 1, ""), task(1, 2), *setting("dgr", real_weight=0.8, dropout=0), range(2, 3), None
    )
    log_p = loop.model(images).log_softmax(1)
    torch.testing.assert_close(loop.loss(images, rows), -(0.2 * log_p[0, 1] + 0.8 * log_p[1, 2]) / 2)


def test_kcema_s_labels_dust_and_merges():
    fused = kcema.fuse(torch.tensor([2]), torch.tensor([[0.6, 0.3, 0.1]]).log())
    np.testing.assert_allclose(fused, [[0.3, 0.15, 0.55]], rtol=1e-6)
    dusted = kcema.dust(torch.rand(4, 3, 8, 8), 5)
    np.testing.assert_allclose([dusted.mean((2, 3)), dusted.std((2, 3), correction=0) - 1], 0, atol=1e-4)
    shares = [kcema.teacher_share(load_config("paper/kcema-cifar100").method, epoch) for epoch in range(1, 61)]
    assert sum(share < 1 for share in shares) == 10
    assert (shares[14], shares[59], np.prod(shares)) == pytest.approx((0.971, 0.893, 0.487), abs=1e-3)


def test_kcema_keeps_the_average_of_teacher_and_student():
    config, architecture = setting("kcema", freeze=2, warm_up=3, backbone="resnet10", widths=[4])
    start = weights_of(kcema.Classifier(architecture, 2))
    phase = kcema.Phase(CPU, (0, 1, ""), config, architecture, task(0, 1), start)
    phase.finish()
    student, kept = weights_of(phase.student), phase.result().network
    for name in (name for name in start if "tracked" not in name):
        np.testing.assert_allclose(kept[name], (start[name] + student[name]) / 2, atol=1e-6)
    assert student["extractor.1.1.num_batches_tracked"] == phase.steps  # none for dusted batches


def test_the_instance_scenario_s_figures(reference):
    summary = reference("kcema").summary
    assert [len(row) for row in summary["accuracy_matrix"]] == [1, 1, 1] and not summary["task_ids"]


def test_base_forgetting_and_promotion_compare_the_first_phase_with_the_last(tmp_path, monkeypatch):
    learn, phases, accuracies = kcema.KcEma.learn, [], []

    def learn_and_test_on_the_base(self, task, work):
        learn(self, task, work)
        phases.append(task.train)
        logits = self.classifier().build(CPU)(torch.tensor(phases[0].images) / 255)
        accuracies.append(np.mean(logits.argmax(1).numpy() == phases[0].labels))

    monkeypatch.setattr(kcema.KcEma, "learn", learn_and_test_on_the_base)
    forgetful = tiny("kcema", "digits", average="none", finetune={"epochs": 1, "lr": 0.05})
    summary = run(
        forgetful, tmp_path, "method.train.mixed_precision=false", "method.finetune.mixed_precision=false"
    ).summary
    first, middle, last = accuracies
    assert first > last + 0.05 and middle not in (first, last)  # so that a wrong sign or phase would show
    assert summary["base_forgetting"] == pytest.approx(first - last)
    (first_on_test,), _, (last_on_test,) = summary["accuracy_matrix"]
    assert summary["promotion"] == last_on_test - first_on_test < 0


def test_joint_bounds_finetune(tmp_path):
    lower, upper = (
        run(f"{name}-digits", tmp_path / name, "cluster.workers=0").summary for name in ("finetune", "joint")
    )
    assert lower["final_accuracy"] < 0.5 < 0.9 < upper["final_accuracy"]
