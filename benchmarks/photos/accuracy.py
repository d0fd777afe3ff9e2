"""Accuracy, calibration, strangers and expected losses, through the verbs that a user would call."""

import shutil
from itertools import pairwise

import numpy as np
from scipy.stats import pearsonr

import distcl
from benchmarks.photos.features import HERE, Features, flat, images_of, probe, some_of_cifar, write_folders

UPDATES = 9
INLINE = ["cluster.workers=0"]


def teach(preset, classes, root):
    """A run and its updates. Each step's images replace the last's."""
    shutil.rmtree(root, ignore_errors=True)
    runs = []
    for step, names in enumerate(np.array_split(np.random.default_rng(0).permutation(list(classes)), 1 + UPDATES)):
        data, out = write_folders(root / "data", {name: classes[name] for name in names}), root / f"run-{step}"
        if runs:
            runs.append(distcl.update(runs[-1], data, INLINE, out=out, progress=False))
        else:
            runs.append(distcl.run(preset, [f"data.source={data}", *INLINE], out=out, progress=False))
    return runs


def follow(runs, checked):
    """The last run's figures, and how each old class's expected loss agrees with the measured one."""
    found, pairs = [distcl.evaluate(run, checked) for run in runs], []
    for run, (before, after) in zip(runs[1:], pairwise(each["per_class"] for each in found)):
        for name, expected in run.summary["changes"]["expected_loss"].items():
            pairs.append((expected, before[name]["accuracy"] - after[name]["accuracy"]))
    expected, measured = np.array(pairs).T
    figures = {
        key: found[-1][key] for key in ("accuracy", "images", "mean_confidence", "calibration_error", "rejected")
    }
    losses = {"pairs": len(pairs), "expected_loss": expected.mean(), "measured_loss": measured.mean()}
    return figures | losses | {"correlation": pearsonr(expected, measured).statistic}


def held_out(preset, classes, every, root):
    learned = {name: [file for i, file in enumerate(files) if i % every] for name, files in classes.items()}
    runs = teach(preset, learned, root)
    return follow(runs, write_folders(root / "checked", {name: files[::every] for name, files in classes.items()}))


def measure(preset):
    """Only the default preset is put through all of it."""
    train, test, trunk, root = images_of("grocery"), images_of("grocery", "test"), Features(preset), HERE / preset
    (train_files, labels), (test_files, truth) = flat(train), flat(test)
    cifar = some_of_cifar() if preset == "photos" else {}
    figures = {
        "logistic": probe(trunk.last_class_token(train_files), labels, trunk.last_class_token(test_files), truth)
    }
    with trunk.remembered(train_files + test_files + flat(cifar)[0] if cifar else train_files + test_files):
        runs = teach(preset, train, root)
        figures["test"] = follow(runs, checked := write_folders(root / "checked", test))
        figures["stored_bytes"] = runs[-1].summary["stored_bytes"]
        fewer = distcl.edit(runs[-1], out=root / "fewer", remove=list(train)[3::4])
        figures["near_auroc"] = distcl.evaluate(fewer, checked)["novelty_auroc"]
        if cifar:
            mixed = distcl.evaluate(runs[-1], write_folders(root / "mixed", test | {"CIFAR": flat(cifar)[0]}))
            figures["far_auroc"], figures["far_rejected"] = (
                mixed["novelty_auroc"],
                mixed["unknown_classes"]["CIFAR"]["rejected"],
            )
            figures["held_out"] = held_out(preset, train, 5, root / "held-out")
            figures["cifar100"] = held_out(preset, cifar, 2, root / "cifar100")
    return figures


def other_methods():
    """The calibration error on MNIST's test images: after a run, and when its last task comes as an update."""
    root, figures = HERE / "calibration", {}
    shutil.rmtree(root, ignore_errors=True)
    for name in ("finetune", "lwf", "icarl", "seed", "fecam", "dsal"):
        preset, old = f"compare/{name}", ["scenario.class_order=[0,1,2,3,4,5,6,7]", "scenario.tasks=4"]
        whole = distcl.load(distcl.run(preset, INLINE, out=root / name, progress=False))
        first = distcl.run(preset, old + INLINE, out=root / f"{name}-0", progress=False)
        second = distcl.update(first, "mnist", ["scenario.class_order=[8,9]"], out=root / f"{name}-1", progress=False)
        figures[name] = {"run": whole.evaluate("mnist"), "update": distcl.evaluate(second, "mnist")}
        whole.temperature = 1.0
        figures[name]["uncalibrated"] = whole.evaluate("mnist")
    return {name: {kind: each["calibration_error"] for kind, each in row.items()} for name, row in figures.items()}
